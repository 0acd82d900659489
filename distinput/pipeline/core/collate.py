"""How the rows of one leaf become batches: stacked, padded or ragged.

Each way handles many batches in a few array operations, and leaves them end to end as a `Cut`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.columns import Column, Index, Irregular
from distinput.pipeline.core.gathers import Gather
from distinput.ragged import offsets_of
from distinput.spec import ArraySpec

_MANY_BATCHES = 64


@dataclass(eq=False, slots=True)
class Cut:
    """One leaf of many batches. With `widths`, `rows` holds each batch's rows flattened by one axis."""

    rows: Any
    bounds: np.ndarray
    widths: np.ndarray | None = None

    def batches(self) -> Iterable[Any]:
        rows = self.rows.array() if isinstance(self.rows, Gather) else self.rows
        bounds = self.bounds
        if self.widths is not None:
            sizes, rest = bounds[1:] - bounds[:-1], rows.shape[1:]
            shapes = zip(sizes.tolist(), self.widths.tolist(), strict=True)
            flat = zip(pairwise(offsets_of(sizes * self.widths).tolist()), shapes, strict=True)
            return [rows[start:stop].reshape(shape + rest) for (start, stop), shape in flat]
        if len(bounds) > _MANY_BATCHES and type(rows) is np.ndarray:
            count, size = len(bounds) - 2, int(bounds[1])
            if (bounds[:-1] == size * np.arange(count + 1)).all():  # Iterating is twice as quick as slicing.
                even = rows[: count * size].reshape(count, size, *rows.shape[1:])
                return [*even, rows[count * size : bounds[-1]]]
        return [rows[start:stop] for start, stop in pairwise(bounds.tolist())]


@dataclass(frozen=True, eq=False)
class Stack:
    """Rows of one shape, stacked. Subclasses take an option for each leaf."""

    def options(self, structure: Nest) -> list[Any]:
        return [None] * len(nest.leaves(structure))

    def apply(self, fn: Callable[[Any, Any], Any], structure: Nest) -> Nest:
        options = iter(self.options(structure))
        return nest.map_leaves(lambda leaf: fn(leaf, next(options)), structure)

    def many(self, column: Column, index: Index, bounds: np.ndarray, option: Any) -> Cut:
        if isinstance(column, np.ndarray):
            return Cut(Gather(column, index), bounds)
        cells = columns.gather(column, index)
        lengths = cells.lengths
        widths = lengths[bounds[:-1]]
        if (lengths != np.repeat(widths, np.diff(bounds))).any():
            raise Irregular(columns.shapes_differ([cell.shape for cell in cells]))
        return Cut(cells.values, bounds, widths)

    def one(self, values: Sequence[Any], option: Any) -> Any:
        """A single batch, from rows that may not fit one column with their neighbours."""
        column = columns.to_column(values, promote=True)
        [batch] = self.many(column, range(len(values)), np.array([0, len(values)]), option).batches()
        return batch

    def spec(self, row: ArraySpec, size: int | None, option: Any) -> ArraySpec:
        return ArraySpec((size, *row.shape), row.dtype)


@dataclass(frozen=True, eq=False)
class Listed(Stack):
    """Rows left as they are, in a list, for a `collate_fn`."""


@dataclass(frozen=True, eq=False)
class KeepRagged(Stack):
    """Rows end to end, for every leaf whose length is not known to be fixed."""

    known: Nest  # the rows' spec, or `None` if it could only be guessed

    def options(self, structure: Nest) -> list[Any]:
        return _per_leaf(self.known, structure, "The spec")

    def many(self, column: Column, index: Index, bounds: np.ndarray, option: Any) -> Cut:
        if _is_fixed(column.shape[1:], option):
            return super().many(column, index, bounds, option)
        return Cut(columns.as_ragged(columns.gather(column, index)), bounds)

    def spec(self, row: ArraySpec, size: int | None, option: Any) -> ArraySpec:
        if _is_fixed(row.shape, option):
            return super().spec(row, size, option)
        return ArraySpec((size, None, *row.shape[1:]), row.dtype, ragged=True)


@dataclass(frozen=True, eq=False)
class Pad(Stack):
    """Rows padded to `shapes`, and where those leave a size open, to `width` or the longest row."""

    shapes: Nest
    values: Nest
    exact: bool  # whether sizes in the rows' spec can be trusted
    width: int | None = None

    def options(self, structure: Nest) -> list[Any]:
        shapes = _per_leaf(self.shapes, structure, "padded_shapes")
        return list(zip(shapes, _per_leaf(self.values, structure, "padding_values"), strict=True))

    def many(self, column: Column, index: Index, bounds: np.ndarray, option: Any) -> Cut:
        target = self._target(column.shape[1:], option[0])
        if isinstance(column, np.ndarray) and not any(target):
            return Cut(Gather(column, index), bounds)
        if any(target[1:]):
            raise Irregular("Only the first axis is padded in bulk.")
        cells = columns.as_ragged(columns.gather(column, index))
        lengths = cells.lengths
        widths = np.maximum.reduceat(lengths, bounds[:-1])
        if target[0] is not None:
            _check_fits((int(widths.max()),), target[:1])
            widths[:] = target[0]
        runs = np.empty((len(lengths), 2), np.int64)
        runs[:, 0] = lengths
        runs[:, 1] = np.repeat(widths, bounds[1:] - bounds[:-1]) - lengths
        real = np.repeat(np.tile([True, False], len(lengths)), runs.reshape(-1))
        padded = _filled((len(real), *cells.values.shape[1:]), cells.dtype, option[1], cells.values)
        padded[real] = cells.values
        return Cut(padded, bounds, widths)

    def one(self, values: Sequence[Any], option: Any) -> Any:
        rows = list(map(columns.as_ndarray, values))
        if len({row.ndim for row in rows}) > 1:
            raise Irregular(f"Cannot pad rows of different ranks: {sorted({row.shape for row in rows})}.")
        if rows[0].ndim == 0:
            self._target((), option[0])
            return columns.to_column(values, promote=True)
        largest = tuple(map(max, zip(*(row.shape for row in rows), strict=True)))
        target = self._target(largest, option[0])
        _check_fits(largest, target)
        shape = [size if fixed is None else fixed for size, fixed in zip(largest, target, strict=True)]
        padded = _filled((len(rows), *shape), columns.common_dtype(rows), option[1], max(rows, key=np.size))
        for position, row in enumerate(rows):
            padded[position][tuple(slice(size) for size in row.shape)] = row
        return padded

    def spec(self, row: ArraySpec, size: int | None, option: Any) -> ArraySpec:
        pairs = zip(row.shape, self._target(row.shape, option[0]), strict=True)
        shape = [known if fixed is None and self.exact else fixed for known, fixed in pairs]
        return ArraySpec((size, *shape), row.dtype, seen=row.shape)

    def _target(self, shape: tuple[Any, ...], wanted: Any) -> tuple[int | None, ...]:
        sizes = [None] * len(shape) if wanted is None else [wanted] if np.ndim(wanted) == 0 else list(wanted)
        if len(sizes) != len(shape):
            raise Irregular(f"padded_shapes has {wanted!r} for a leaf with {len(shape)} axes.")
        target = [None if size is None or size < 0 else int(size) for size in sizes]
        if target and target[0] is None:
            target[0] = self.width
        return tuple(target)


def _is_fixed(shape: tuple[Any, ...], known: ArraySpec | None) -> bool:
    return not shape or (known is not None and known.shape[0] is not None)


def _check_fits(shape: tuple[int, ...], target: tuple[int | None, ...]) -> None:
    if any(fixed is not None and size > fixed for size, fixed in zip(shape, target, strict=True)):
        raise Irregular(f"A row of shape {shape} is larger than the padded shape {target}.")


def _filled(shape: tuple[int, ...], dtype: np.dtype, value: Any, sample: np.ndarray) -> np.ndarray:
    if dtype.kind == "O":
        if not isinstance(value, str | bytes):
            value = b"" if sample.size and isinstance(sample.flat[0], bytes) else ""
    elif value is None:
        return np.zeros(shape, dtype)
    elif dtype.kind in "iu" and not (value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
        raise Irregular(f"The padding value {value!r} does not fit {dtype}.")
    padded = np.empty(shape, dtype)
    padded.fill(value)
    return padded


def _per_leaf(options: Nest, structure: Nest, name: str) -> list[Any]:
    """An option for each leaf of `structure`. One given for a branch holds for all its leaves."""
    if isinstance(structure, Mapping) and isinstance(options, Mapping) and options.keys() <= structure.keys():
        pairs = [(options.get(key), child) for key, child in structure.items()]
    elif isinstance(structure, tuple) and isinstance(options, tuple) and len(options) == len(structure):
        pairs = list(zip(options, structure, strict=True))
    elif isinstance(options, Mapping) or (nest.family(type(structure)) and isinstance(options, tuple)):
        raise Irregular(f"{name} does not match the elements' structure, {nest.describe(structure)}.")
    else:
        return [options] * len(nest.leaves(structure))
    return [option for pair in pairs for option in _per_leaf(*pair, name)]
