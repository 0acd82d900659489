"""Blocks whose rows lie with the workers that computed them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import (
    ROW_BYTES,
    Block,
    Concrete,
    Joined,
    begun,
    join_indices,
    join_origins,
)
from distinput.pipeline.core.columns import Index, Selection, as_array, grouped, inverse, select
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.origins import Origins, nowhere
from distinput.ragged import offsets_of
from distinput.sharding.encoding import Encoded, encode

_SPARSE = 8  # With fewer than one in so many rows wanted, picking them beats copying their runs.


class Pick(NamedTuple):
    """Some rows of a part."""

    rows: Index
    edges: np.ndarray | None = None  # if only a run of each row is wanted, the starts and the stops

    def of(self, part: Encoded, origins: Origins) -> Concrete:
        block = part.decode(self.rows, origins)
        return block if self.edges is None else block.cut(np.arange(len(block)), *self.edges).force()

    def to_send(self, part: Encoded) -> Encoded:
        return part.take(self.rows) if self.edges is None else encode(self.of(part, nowhere(len(self.rows))))


class Storage(ABC):
    """Where a job's workers keep the parts that they have computed."""

    @abstractmethod
    def write(self, encoded: Encoded) -> tuple[Any, int]:
        """The location of a copy in this worker's memory, and its size."""

    @abstractmethod
    def free(self, location: Any) -> None: ...

    @abstractmethod
    def open(self, location: Any, lease: object) -> Encoded | None:
        """The part in place, if it is on this machine. Its arrays keep `lease` alive."""

    @abstractmethod
    def fetch(self, wanted: Sequence[tuple[Any, Pick]]) -> list[Encoded]:
        """What `Pick.to_send` makes of each part, from its owner."""


@dataclass(eq=False)
class Stored:
    """One part. Its owner keeps it for as long as any worker holds a lease."""

    storage: Storage
    location: Any
    rows: int
    nbytes: int
    failures: list[int]
    lease: object
    _opened: Encoded | None = None

    def open(self) -> Encoded | None:
        self._opened = self._opened or self.storage.open(self.location, self.lease)
        return self._opened


class Run(NamedTuple):
    part: Stored
    start: int
    stop: int


class Exchanged(Block):
    """Rows `index` of `runs` laid end to end."""

    def __init__(self, runs: Sequence[Run], index: Index, origins: Origins):
        if len(runs) == 1 and isinstance(index, range) and index.step == 1:
            part, start, _ = runs[0]
            runs, index = [Run(part, start + index.start, start + index.stop)], range(len(index))
        self._runs = runs
        self._index = index
        self.origins = origins

    def __len__(self) -> int:
        return len(self._index)

    def take(self, selection: Selection) -> "Exchanged":
        return Exchanged(self._runs, select(self._index, selection), self.origins.take(selection))

    def failures(self) -> list[int]:
        if not any(run.part.failures for run in self._runs):
            return []
        failed = [
            first + row - run.start
            for run, first in zip(self._runs, self._bounds().tolist(), strict=False)
            for row in run.part.failures
            if run.start <= row < run.stop
        ]
        return np.flatnonzero(np.isin(as_array(self._index), failed)).tolist()

    def volume(self) -> int:
        part = self._runs[0].part
        return max(len(self), len(self) * part.nbytes // part.rows // ROW_BYTES)

    def force(self) -> Concrete:
        return (len(self._runs) > 1 and self._as_one_table()) or self._gathered(None)

    def advance(self, limit: Limit) -> tuple[Block, int]:
        part = self._runs[0].part
        count = max(limit.least, min(len(self), limit.nbytes * part.rows / part.nbytes))
        if count >= len(self):
            return self.force(), len(self)
        return begun(self.take(slice(int(count))).force(), self.take(slice(int(count), None))), int(count)

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        return self.take(elements)._gathered(np.array([starts, stops]))

    def _gathered(self, edges: np.ndarray | None) -> Concrete:
        order, rows = self._rows_by_part()
        bounds = offsets_of([len(each) for _, each in rows])
        places: list[Any] = [slice(None)] if order is None else np.split(order, bounds[1:-1])
        picks = [
            (part, Pick(each, None if edges is None else edges[:, at]))
            for (part, each), at in zip(rows, places, strict=True)
        ]
        far = [(part.location, pick) for part, pick in picks if not part.open()]
        fetched = iter(rows[0][0].storage.fetch(far) if far else ())
        pieces = []
        for (part, pick), at in zip(picks, places, strict=True):
            origins, opened = self.origins.take(at), part.open()
            pieces.append(
                pick.of(opened, origins) if opened else next(fetched).decode(range(len(pick.rows)), origins)
            )
        return pieces[0] if order is None else Joined(pieces, inverse(order), bounds, self.origins).force()

    def _as_one_table(self) -> Concrete | None:
        """All runs in one array for each column, from which a shuffled batch is a single gather."""
        if len(self) * _SPARSE < sum(run.stop - run.start for run in self._runs):
            return None
        leaves, first = [], self._runs[0].part.open()
        for part, start, stop in self._runs:
            opened = part.open()
            if not (first and opened and opened.is_numeric_table and opened.model.data == first.model.data):  # type: ignore[union-attr]
                return None
            leaves.append([column.data[start:stop] for column in opened.columns])
        assert first is not None
        try:
            return first.table(
                list(map(columns.concatenate, zip(*leaves, strict=True))), self._index, self.origins
            )
        except columns.Irregular:
            return None

    def _bounds(self) -> np.ndarray:
        return offsets_of([run.stop - run.start for run in self._runs])

    def _rows_by_part(self) -> tuple[np.ndarray | None, list[tuple[Stored, Index]]]:
        """The rows wanted of each part, and unless there is only one, their positions in this block."""
        if len(self._runs) == 1 or not len(self):
            part, start, stop = self._runs[0]
            return None, [(part, select(range(start, stop), columns.as_selection(self._index)))]
        bounds, index = self._bounds(), as_array(self._index)
        owners = bounds.searchsorted(index, "right") - 1
        order, counts = grouped(owners, len(self._runs))
        rows, edges = (index - bounds[owners])[order], offsets_of(counts)
        return order, [
            (self._runs[run].part, rows[edges[run] : edges[run + 1]] + self._runs[run].start)
            for run in counts.nonzero()[0].tolist()
        ]

    @classmethod
    def merge(cls, blocks: Sequence["Exchanged"]) -> Block:
        runs: list[Run] = []
        indices, total = [], 0
        for block in blocks:
            own, index = block._used_runs()
            indices.append(select(range(total, 1 << 62), columns.as_selection(index)))
            runs += own
            total += sum(run.stop - run.start for run in own)
        return Exchanged(runs, join_indices(indices), join_origins(blocks))

    def _used_runs(self) -> tuple[Sequence[Run], Index]:
        """Without the runs that no row comes from, which joining again and again would hold for ever."""
        bounds = self._bounds()
        if len(self._runs) == 1 or (isinstance(self._index, range) and len(self) == bounds[-1]):
            return self._runs, self._index
        index = as_array(self._index)
        owners = bounds.searchsorted(index, "right") - 1
        is_used = np.bincount(owners, minlength=len(self._runs)) > 0
        dropped = np.cumsum(np.diff(bounds) * ~is_used)
        return [self._runs[run] for run in is_used.nonzero()[0].tolist()], index - dropped[owners]
