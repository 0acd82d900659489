"""Rows of varying length, stored end to end."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

_LONG_SPAN = 192  # From here on, slicing each span is quicker than indexing each item.


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`. Offsets run from 0 to `len(values)`."""

    values: Any
    offsets: Any

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (len(self), None, *self.values.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        values = self.values
        return iter([values[start:stop] for start, stop in pairwise(self.offsets.tolist())])

    def __getitem__(self, rows: Any) -> Any:
        """One row for an integer; a `Ragged` for a slice, a mask or an array of row numbers."""
        if isinstance(rows, int | np.integer):
            row = range(len(self))[rows]
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[:-1][rows]
        lengths = self.offsets[1:][rows] - starts
        return take_spans(self.values, starts, lengths)

    def copy(self) -> Ragged:
        return Ragged(self.values.copy(), self.offsets.copy())


def offsets_of(lengths: Any) -> np.ndarray:
    """Where runs of these lengths start when laid end to end, and where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def spans(starts: np.ndarray, lengths: np.ndarray, step: int = 1) -> np.ndarray:
    """So many numbers from each start, `step` apart, joined."""
    offsets = offsets_of(lengths)
    positions = np.arange(offsets[-1])
    if step != 1:
        positions *= step
        offsets *= step
    positions += (starts - offsets[:-1]).repeat(lengths)
    return positions


def take_spans(values: Any, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
    """A copy of so many of `values` from each start, as a row each."""
    offsets = offsets_of(lengths)
    if isinstance(values, np.ndarray) and offsets[-1] > _LONG_SPAN * len(lengths):
        edges = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return Ragged(
            np.concatenate([values[start:stop] for start, stop in edges], dtype=values.dtype), offsets
        )
    return Ragged(values.take(spans(starts, lengths), axis=0), offsets)
