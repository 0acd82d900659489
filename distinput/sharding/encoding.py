"""A block as arrays of plain data, from which another worker can take any rows and leave the rest alone.

Rows that are alike become columns, which is many times quicker than a pickle for each. Either way a row
comes back with the types that it had.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from distinput import nest
from distinput.formats.base import Lines
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Concrete, Rows, Table
from distinput.pipeline.core.columns import Index, as_selection
from distinput.pipeline.core.origins import Loss, Origins, Place
from distinput.ragged import Ragged, offsets_of, take_spans
from distinput.tensors import reduce_tensor, tensor_type

_LONG_TEXT = 256  # Longer texts are not joined: one emoji would widen every character of all.


class Column(NamedTuple):
    read: Callable[[Any, Index], Any]  # the values of some rows of `data`
    data: Any  # an array, a `Ragged`, or a list of columns

    def at(self, index: Index) -> Any:
        return self.read(self.data, index)

    def take(self, index: Index) -> Column:
        """Only these rows, for sending to another machine."""
        data = self.data
        if isinstance(data, list):
            return Column(self.read, [column.take(index) for column in data])
        return Column(self.read, data[as_selection(index)])


class Encoded(NamedTuple):
    """A table, whose `structure` has the number of a column for each leaf; or a list, in one column."""

    columns: list[Column]
    structure: Nest = None
    model: dict[str, Any] | None = None  # the other fields of a list's `Rows`
    layout: str = ""  # the same for tables of plain arrays that can be joined

    @property
    def is_numeric_table(self) -> bool:
        return all(column.read is columns.gather for column in self.columns)

    def take(self, index: Index) -> Encoded:
        return self._replace(columns=[column.take(index) for column in self.columns])

    def nested(self, leaves: Sequence[Any]) -> Nest:
        return nest.map_leaves(leaves.__getitem__, self.structure)

    def decode(self, index: Index, origins: Origins) -> Concrete:
        if self.is_numeric_table:
            return Table(self.nested([column.data for column in self.columns]), index, origins)
        values = [column.at(index) for column in self.columns]
        if self.model is None:
            return Table(self.nested(values), range(len(index)), origins)
        return Rows(values[0], origins, **self.model)


def encode(block: Concrete) -> Encoded:
    """An element that cannot be pickled becomes a failure."""
    try:
        return _encode(block)
    except Exception:  # A class's own pickling may raise anything.
        rows = block.rows()
        items = [_if_portable(item, position, rows.origins) for position, item in enumerate(rows.items)]
        return _encode(replace(rows, items=items, failed=True))


def _if_portable(item: Any, position: int, origins: Origins) -> Any:
    try:
        _RowPickler().dumps(item)
    except Exception as error:
        cause = f"Elements pass between workers here, so they must be picklable. {error}"
        return replace(origins.failure(position, "distribute_dataset", cause), loss=Loss.UNKNOWN)
    return item


def _encode(block: Concrete) -> Encoded:
    if isinstance(block, Table) and all(map(_is_flat, leaves := nest.leaves(block.data))):
        is_whole = isinstance(block.index, range) and block.index == range(len(leaves[0]))
        data, numbers = block.data if is_whole else block.gathered(), count()
        leaves, structure = nest.leaves(data), nest.map_leaves(lambda _: next(numbers), data)
        is_plain = all(isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OV" for leaf in leaves)
        layout = repr([structure, *((leaf.dtype.str, leaf.shape[1:]) for leaf in leaves)]) if is_plain else ""
        return Encoded(list(map(_of_leaf, leaves)), structure, layout=layout)
    rows = block.rows()
    return Encoded(
        [_of_values(rows.items)], model={"failed": rows.failed, "raw": rows.raw, "ragged": rows.ragged}
    )


def _is_flat(leaf: Any) -> bool:
    return not leaf.dtype.hasobject or (leaf.dtype == object and len(leaf.shape) == 1)


def _of_leaf(leaf: Any) -> Column:
    if leaf.dtype == object:
        return Column(_objects, [_of_values(leaf.tolist())])
    return Column(columns.gather, leaf if isinstance(leaf, Ragged) else np.ascontiguousarray(leaf))


def _of_values(values: Sequence[Any] | Lines) -> Column:
    if isinstance(values, Lines):
        return _of_text(values.text, "\n")
    first = values[0]
    kind: Any = type(first) if len(set(map(type, values))) == 1 else object
    if kind is str:
        with suppress(UnicodeEncodeError):  # half a surrogate pair
            if sum(map(len, values)) > _LONG_TEXT * len(values):
                return Column(_long_texts, _joined(list(map(str.encode, values))))
            if len((column := _of_text("\0".join([*values, ""]), "\0")).data) == len(values):
                return column
    elif kind is bytes:
        return Column(_blobs, _joined(values))
    elif kind in (int, float, bool):
        with suppress(OverflowError):
            return Column(_numbers, np.array(values, kind))
    elif issubclass(kind, np.generic) and first.dtype.kind in "biufc":
        return Column(_scalars, np.array(values, kind))
    elif kind is np.ndarray:
        alike = len({(each.dtype, each.ndim, each.shape[1:]) for each in values}) == 1
        if alike and first.ndim and columns.is_numeric(first):
            return Column(_arrays, Ragged(np.concatenate(values), _offsets(values)))
    elif kind is tuple and first and len(set(map(len, values))) == 1:
        return Column(_tuples, list(map(_of_values, zip(*values, strict=True))))
    elif kind is dict and first and len(set(map(tuple, values))) == 1:
        fields = zip(*map(dict.values, values), strict=True)
        return Column(partial(_dicts, tuple(first)), list(map(_of_values, fields)))
    pickler = _RowPickler()
    pickles = list(map(pickler.dumps, values))
    return Column(partial(_unpickled, pickler.common), _joined(pickles))


def _of_text(text: str, end: str) -> Column:
    """A cell for each `end` in `text`."""
    data = np.frombuffer(text.encode(), np.uint8)
    return Column(partial(_texts, end), Ragged(data, np.append(0, np.flatnonzero(data == ord(end)) + 1)))


def _joined(blobs: Sequence[bytes]) -> Ragged:
    return Ragged(np.frombuffer(b"".join(blobs), np.uint8), _offsets(blobs))


def _offsets(cells: Sequence[Any]) -> np.ndarray:
    return offsets_of(np.fromiter(map(len, cells), np.int64, len(cells)))


def _edges(cells: Ragged, index: Index) -> Iterator[tuple[int, int]]:
    rows = as_selection(index)
    return zip(cells.offsets[:-1][rows].tolist(), cells.offsets[1:][rows].tolist(), strict=True)


def _blobs(cells: Ragged, index: Index) -> list[bytes]:
    memory = cells.values.data
    return [memory[start:stop].tobytes() for start, stop in _edges(cells, index)]


def _texts(end: str, cells: Ragged, index: Index) -> list[str]:
    """Each has its `end`, so neighbours are copied, decoded and split at one stroke."""
    rows = as_selection(index)
    starts, stops = cells.offsets[:-1][rows], cells.offsets[1:][rows]
    edges = np.ones(len(starts) + 1, bool)
    edges[1:-1] = starts[1:] != stops[:-1]
    starts, stops = starts[edges[:-1]], stops[edges[1:]]
    return str(take_spans(cells.values, starts, stops - starts).values.data, "utf-8").split(end)[:-1]


def _long_texts(cells: Ragged, index: Index) -> list[str]:
    memory = cells.values.data
    return [str(memory[start:stop], "utf-8") for start, stop in _edges(cells, index)]


def _numbers(array: np.ndarray, index: Index) -> list[Any]:
    return array[as_selection(index)].tolist()


def _scalars(array: np.ndarray, index: Index) -> list[Any]:
    return list(array[as_selection(index)])


def _arrays(cells: Ragged, index: Index) -> list[np.ndarray]:
    return [cells.values[start:stop].copy() for start, stop in _edges(cells, index)]


def _objects(inner: list[Column], index: Index) -> np.ndarray:
    return columns.objects(inner[0].at(index))


def _tuples(fields: list[Column], index: Index) -> list[tuple[Any, ...]]:
    return list(zip(*(field.at(index) for field in fields), strict=True))


def _dicts(keys: tuple[Any, ...], fields: list[Column], index: Index) -> list[dict[Any, Any]]:
    return [dict(zip(keys, row, strict=True)) for row in _tuples(fields, index)]


def _unpickled(common: list[Any], cells: Ragged, index: Index) -> list[Any]:
    blobs = _blobs(cells, index)
    return (
        [_RowUnpickler(blob, common).load() for blob in blobs] if common else list(map(pickle.loads, blobs))
    )


def _common(number: int) -> None:
    """Stands for an entry of the column's `common` objects."""


class _RowPickler(pickle.Pickler):
    """Leaves classes and functions to the column, since a script's own must be sent whole."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self.common: list[Any] = []
        self._numbers: dict[int, int] = {}

    def dumps(self, value: Any) -> bytes:
        self._stream.seek(0)
        self._stream.truncate()
        self.clear_memo()
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | Place) and value is not _common:
            if (number := self._numbers.setdefault(id(value), len(self.common))) == len(self.common):
                self.common.append(value)
            return _common, (number,)
        return reduce_tensor(value) if type(value) is tensor_type() else NotImplemented


class _RowUnpickler(pickle.Unpickler):
    def __init__(self, blob: bytes, common: list[Any]):
        super().__init__(io.BytesIO(blob))
        self._common = common

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _common.__name__):
            return self._common.__getitem__
        return super().find_class(module, name)
