"""Rows that are still to be gathered, so that they can be written straight to where they go."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distinput.pipeline.core.columns import Index, Irregular, gather, is_numeric, to_column
from distinput.ragged import Ragged

LARGE_ROW_BYTES = 1 << 14  # A smaller row is quicker to copy twice than to look at.
_CACHED_BYTES = 1 << 17  # A copy this small stays in the processor's cache.


class Gather:
    """The rows `index` of a column."""

    def __init__(self, column: np.ndarray, index: Index):
        self.column = column
        self.index = index
        self.dtype = column.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.index), *self.column.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.column.nbytes * len(self.index) // (len(self.column) or 1)

    def array(self, out: np.ndarray | None = None) -> np.ndarray:
        return gather(self.column, self.index, out)


class JoinedGather(Gather):
    """Rows of several short arrays laid end to end.

    They are joined only now, since picking rows at random is far quicker while the copy is in the cache.
    """

    def __init__(self, pieces: Sequence[np.ndarray], index: Index):
        super().__init__(pieces[0], index)
        self.pieces = pieces

    def array(self, out: np.ndarray | None = None) -> np.ndarray:
        return gather(np.concatenate(self.pieces), self.index, out)


class OrderedGather(Gather):
    """Rows of one array after another. A pick is an array and some of its rows."""

    def __init__(self, picks: Sequence[tuple[np.ndarray, Index]], index: Index):
        super().__init__(picks[0][0], index)
        self._picks = picks

    def array(self, out: np.ndarray | None = None) -> np.ndarray:
        out, stop = np.empty(self.shape, self.dtype) if out is None else out, 0
        for column, rows in self._picks:
            start, stop = stop, stop + len(rows)
            gather(column, rows, out[start:stop])
        return out


class ScatteredGather(Gather):
    """Long rows of several arrays. A pick is an array, some of its rows, and their places in the result."""

    def __init__(self, picks: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]], index: Index):
        super().__init__(picks[0][0], index)
        self._picks = picks

    def array(self, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype) if out is None else out
        step = _CACHED_BYTES // max(1, self.column[0].nbytes) + 1
        for column, rows, places in self._picks:
            for start in range(0, len(rows), step):
                out[places[start : start + step]] = gather(column, rows[start : start + step])
        return out


class StackedGather(Gather):
    """Large arrays of one shape and dtype, a row each."""

    def __init__(self, arrays: Sequence[np.ndarray]):
        super().__init__(arrays[0][None], range(len(arrays)))
        self._arrays = arrays

    def array(self, out: np.ndarray | None = None) -> np.ndarray:
        return np.stack(self._arrays, out=np.empty(self.shape, self.dtype) if out is None else out)


def to_gather(values: Sequence[Any]) -> Gather:
    """One leaf of many rows that stack. Large arrays are left to be copied once, to where they go."""
    first = values[0]
    if set(map(type, values)) == {np.ndarray} and is_numeric(first) and first.nbytes >= LARGE_ROW_BYTES:
        if len({(each.shape, each.dtype) for each in values}) > 1:
            raise Irregular("The arrays differ.")
        return StackedGather(values)
    if isinstance(column := to_column(values), Ragged):
        raise Irregular("The lengths differ.")
    return Gather(column, range(len(values)))


def copy_all(copies: Iterable[tuple[Gather | np.ndarray, np.ndarray]]) -> None:
    """Write each pair's rows to its array. Pieces that several replicas draw on are joined once."""
    by_pieces = defaultdict(list)
    for rows, out in copies:
        if isinstance(rows, JoinedGather):
            by_pieces[id(rows.pieces)].append((rows, out))
        elif isinstance(rows, Gather):
            rows.array(out)
        else:
            out[...] = rows
    for alike in by_pieces.values():
        column = np.concatenate(alike[0][0].pieces)
        for rows, out in alike:
            gather(column, rows.index, out)
