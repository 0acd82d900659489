"""Turning values into leaves and leaves into columns, and picking rows from columns."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core.copies import with_own_cells
from distinput.ragged import Ragged, offsets_of
from distinput.values import as_numpy

Column = np.ndarray | Ragged  # The first axis is the row. A `Ragged` holds cells of varying length.
Index = range | np.ndarray
Selection = slice | np.ndarray

_TEXT = frozenset({str, bytes, NoneType, np.str_, np.bytes_})
_NUMBERS: dict[type, Any] = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}
_LEAVES = _TEXT | {np.ndarray, Ragged, *np.sctypeDict.values()}


class Irregular(ValueError):
    """The values do not fit one column."""


def select(index: Index, selection: Selection) -> Index:
    if isinstance(selection, slice):
        return index[selection]
    if isinstance(index, np.ndarray):
        return index[selection]
    scaled = selection if index.step == 1 else selection * index.step
    return scaled + index.start if index.start else scaled


def as_array(index: Index) -> np.ndarray:
    return (
        np.arange(index.start, index.stop, index.step, dtype=np.int64) if isinstance(index, range) else index
    )


def as_selection(index: Index) -> Selection:
    return slice(index.start, index.stop, index.step) if isinstance(index, range) else index


def inverse(order: np.ndarray) -> np.ndarray:
    """The permutation that undoes `order`."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def grouped(labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of labels below `count`, label by label, and how many there are of each."""
    narrow = labels.astype(np.uint16) if count <= 1 << 16 else labels  # NumPy sorts these in linear time.
    return narrow.argsort(kind="stable"), np.bincount(labels, minlength=count)


def by_part(
    bounds: np.ndarray, index: np.ndarray
) -> tuple[np.ndarray, list[tuple[int, np.ndarray, np.ndarray]]]:
    """Sorts rows `index` of parts that lie end to end, with these `bounds`, by their parts.

    Returns the positions in `index`, part by part; and each part that has any, with its rows and theirs.
    """
    owners = bounds.searchsorted(index, "right") - 1
    order, counts = grouped(owners, len(bounds) - 1)
    rows, edges = (index - bounds[owners])[order], offsets_of(counts)
    ranges = [(part, slice(edges[part], edges[part + 1])) for part in counts.nonzero()[0].tolist()]
    return order, [(part, rows[span], order[span]) for part, span in ranges]


def objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def as_leaf(value: Any) -> Any:
    """Numbers, lists and tensors become NumPy values. Other objects pass, for a later function to use."""
    kind = type(value)
    if kind in _LEAVES:
        return value
    if kind in _NUMBERS:
        return value if kind is int and not -(2**63) <= value < 2**63 else _NUMBERS[kind](value)
    if isinstance(value, list):
        return _from_list(value)
    try:
        return as_numpy(value) if hasattr(value, "__dlpack__") else value
    except TypeError, RuntimeError:  # such as a tensor on a GPU, or one that needs gradients
        return value


def as_elements(values: list[Any]) -> list[Nest]:
    """`values` with every leaf passed through `as_leaf`."""
    kinds = set(map(type, values))
    if kinds == {dict}:
        kinds = set(map(type, chain.from_iterable(map(dict.values, values))))
    elif kinds == {tuple} and values[0] and len(set(map(len, values))) == 1:
        return list(zip(*(as_elements(list(part)) for part in zip(*values, strict=True)), strict=True))
    elif kinds == {int} or kinds == {float}:
        with suppress(OverflowError):
            return list(np.array(values, _NUMBERS[type(values[0])]))
    return values if kinds <= _LEAVES else [nest.map_leaves(as_leaf, value) for value in values]


def _cells_of(column: Column) -> np.ndarray:
    return column.values if isinstance(column, Ragged) else column


def as_column(value: Any) -> Column:
    """An array-like whose first axis is the row, with text as objects."""
    if isinstance(value, Ragged):
        return value
    column = as_ndarray(value)
    if isinstance(value, list) and column.dtype == object and set(map(type, column.flat)) == {np.ndarray}:
        return to_column(column.tolist(), promote=True)
    return column


def as_ndarray(value: Any) -> np.ndarray:
    leaf = as_leaf(value)
    try:
        array = np.array(leaf, object) if type(leaf) in _TEXT else np.asarray(leaf)
    except RuntimeError as error:
        raise Irregular(str(error)) from error
    return array.astype(object) if array.dtype.kind in "SU" else array


def to_column(values: Sequence[Any], promote: bool = False) -> Column:
    """One leaf of many rows. Without `promote`, mixed dtypes are `Irregular`."""
    kinds = set(map(type, values))
    if kinds <= _TEXT:
        return objects(values)
    kind = next(iter(kinds)) if len(kinds) == 1 else None
    try:
        if kind in _NUMBERS or (kind and issubclass(kind, np.number | np.bool_)):
            return np.array(values, _NUMBERS.get(kind, kind))
        if kind is list:
            flat = list(chain.from_iterable(values))
            dtype = _NUMBERS.get(inner.pop()) if len(inner := set(map(type, flat))) == 1 else None
            if dtype is np.int64 or (dtype and all(values)):  # `[]` must not take its neighbours' dtype.
                return _cells(np.array(flat, dtype), values)
    except OverflowError:
        pass
    if Ragged in kinds:
        raise Irregular("A Ragged value cannot be batched again.")
    return _from_arrays(values if kind is np.ndarray else list(map(as_ndarray, values)), promote)


def common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    """What the arrays promote to. An empty one has no say: `[]` has no dtype of its own."""
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    textual = {dtype.kind in "OSU" for dtype in dtypes}
    if len(textual) > 1:
        raise Irregular(f"Cannot batch text or None with numbers: {', '.join(sorted(map(str, dtypes)))}.")
    return np.dtype(object) if textual.pop() else np.result_type(*dtypes)


def concatenate(columns: Sequence[Any]) -> Column:
    """Join columns of one kind, dtype and row shape."""
    if len({(type(column), column.dtype, column.shape[1:]) for column in columns}) > 1:
        raise Irregular("Columns differ.")
    if isinstance(columns[0], Ragged):
        lengths = np.concatenate([column.lengths for column in columns])
        return Ragged(np.concatenate([column.values for column in columns]), offsets_of(lengths))
    return np.concatenate(columns)


def is_numpy(value: Nest) -> bool:
    """Whether every leaf is as `as_leaf` would make it."""
    return set(map(type, nest.leaves(value))) <= _LEAVES


def is_numeric(column: Column) -> bool:
    """Whether it is an array of numbers, which its rows would stack to again."""
    return isinstance(column, np.ndarray) and column.dtype.kind in "biufc" and column.dtype.isnative


def as_ragged(column: Column) -> Ragged:
    if isinstance(column, Ragged):
        return column
    rows, length, *rest = column.shape
    return Ragged(column.reshape(rows * length, *rest), np.arange(rows + 1) * length)


def borrowed(column: Column) -> Column:
    """A read-only view, which `gather` will copy rather than hand out."""
    if isinstance(column, Ragged):
        return Ragged(borrowed(column.values), column.offsets)
    view = column.view()
    view.flags.writeable = False
    return view


def gather(column: Column, index: Index, out: np.ndarray | None = None) -> Any:
    """The rows at `index`, writable and safe to change."""
    is_borrowed = not _cells_of(column).flags.writeable
    is_plain = isinstance(column, np.ndarray) and column.flags.c_contiguous and column.flags.aligned
    rows: Any
    if is_plain and not isinstance(index, range):
        # `take` would copy any other column whole, and under mode "raise" it would buffer `out`.
        rows = _cells_of(column).take(index, axis=0, out=out, mode="clip")
    elif out is not None:
        out[...], rows = column[as_selection(index)], out
    else:
        rows = column[as_selection(index)]
        rows = rows if _cells_of(rows).flags.writeable else rows.copy()
    return with_own_cells(rows) if is_borrowed else rows


def _from_list(values: list[Any]) -> np.ndarray:
    if not values:
        return np.empty(0, np.int64)  # Most often a line with no tokens.
    if isinstance(values[0], str | bytes) or nest.family(type(values[0])) is dict:
        return objects(values)
    try:
        array = np.array(list(map(as_leaf, values)) if hasattr(values[0], "__dlpack__") else values)
    except ValueError, TypeError, RuntimeError:
        return objects(list(map(as_leaf, values)))
    return np.array(values, object) if array.dtype.kind in "SU" else array


def _from_arrays(arrays: Sequence[np.ndarray], promote: bool) -> Column:
    first = arrays[0]
    rule: dict[str, Any] = {"casting": "no"}
    if promote or first.dtype.kind in "SU":
        rule = {"dtype": common_dtype(arrays), "casting": "unsafe"}
    try:
        if first.ndim == 0:
            return np.stack(arrays, **rule)
        return _cells(np.concatenate(arrays, **rule), arrays)
    except TypeError, ValueError:
        raise Irregular(shapes_differ([array.shape for array in arrays])) from None


def _cells(flat: np.ndarray, rows: Sequence[Any]) -> Column:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if (lengths == lengths[0]).all():
        return flat.reshape(len(rows), lengths[0], *flat.shape[1:])
    return Ragged(flat, offsets_of(lengths))


def shapes_differ(shapes: Sequence[tuple[int, ...]]) -> str:
    distinct = " and ".join(map(str, list(dict.fromkeys(shapes))[:2]))
    return (
        f"Cannot stack shapes {distinct}. For lengths that vary, use padded_batch or ragged_batch. "
        "For values such as chat turns, use batch(n, collate_fn=...)."
    )
