"""Blocks whose rows lie with the workers that computed them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core.blocks import (
    ROW_BYTES,
    Block,
    Concrete,
    Joined,
    Table,
    begun,
    join_indices,
    join_origins,
)
from distinput.pipeline.core.columns import (
    Index,
    Selection,
    as_array,
    as_selection,
    grouped,
    select,
)
from distinput.pipeline.core.gathers import JoinedGather, OrderedGather
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.origins import Origins, nowhere
from distinput.ragged import offsets_of
from distinput.sharding.encoding import Encoded, encode

_SPARSE = 32  # With fewer than one in so many rows wanted, picking them beats copying their runs.
_CACHED_BYTES = 4 << 20  # of a column that is copied whole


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


class Runs:
    """Runs of parts laid end to end. The blocks that are taken from one block share it."""

    def __init__(self, runs: Sequence[Run]):
        self.each = runs
        self.bounds = offsets_of([run.stop - run.start for run in runs])
        self.rows = int(self.bounds[-1])

    def locate(self, index: Index) -> np.ndarray:
        """The number of each row's run."""
        return self.bounds.searchsorted(as_array(index), "right") - 1

    @cached_property
    def row_bytes(self) -> float:
        return max(part.nbytes / part.rows for part, _, _ in self.each)

    @cached_property
    def failures(self) -> list[int]:
        return [
            first + row - run.start
            for run, first in zip(self.each, self.bounds.tolist(), strict=False)
            for row in run.part.failures
            if run.start <= row < run.stop
        ]

    @cached_property
    def columns(self) -> Nest:
        """For each leaf, a list of its runs, if they are alike and at hand. Else `None`."""
        parts = [run.part.open() for run in self.each]
        tables = [part for part in parts if part and part.layout]
        if len(tables) < len(parts) or any(each.layout != tables[0].layout for each in tables):
            return None
        leaves = [
            [column.data[run.start : run.stop] for column in table.columns]
            for table, run in zip(tables, self.each, strict=True)
        ]
        return tables[0].nested(list(map(list, zip(*leaves, strict=True))))

    @cached_property
    def fit_cache(self) -> bool:
        """Whether each leaf's runs are small together."""
        leaves = nest.leaves(self.columns) if self.columns is not None else []
        return all(pieces[0][:1].nbytes * self.rows <= _CACHED_BYTES for pieces in leaves)


class Exchanged(Block):
    """Rows `index` of `runs`."""

    def __init__(self, runs: Runs, index: Index, origins: Origins):
        self._runs = runs
        self._index = index
        self.origins = origins

    def __len__(self) -> int:
        return len(self._index)

    def take(self, selection: Selection) -> Exchanged:
        return Exchanged(self._runs, select(self._index, selection), self.origins.take(selection))

    def failures(self) -> list[int]:
        failed = self._runs.failures
        return np.flatnonzero(np.isin(as_array(self._index), failed)).tolist() if failed else []

    def volume(self) -> int:
        return int(len(self) * max(1, self._runs.row_bytes / ROW_BYTES))

    def gathers(self) -> Nest:
        if not self._can_gather:
            return None
        runs, index = self._runs, as_array(self._index)
        if not self._is_ordered:
            return nest.map_leaves(lambda pieces: JoinedGather(pieces, index), runs.columns)
        edges = pairwise(index.searchsorted(runs.bounds).tolist())
        rows = {run: index[a:b] - runs.bounds[run] for run, (a, b) in enumerate(edges) if a < b}
        return nest.map_leaves(
            lambda pieces: OrderedGather([(pieces[run], rows[run]) for run in rows], index), runs.columns
        )

    @property
    def _can_gather(self) -> bool:
        runs = self._runs
        if len(runs.each) == 1 or not len(self):
            return False
        is_worth_it = self._is_ordered or (len(self) * _SPARSE >= runs.rows and runs.fit_cache)
        return is_worth_it and runs.columns is not None

    @cached_property
    def _is_ordered(self) -> bool:
        index = as_array(self._index)
        return bool((index[:-1] < index[1:]).all())

    def force(self) -> Concrete:
        if (gathers := self.gathers()) is None:
            return self._gathered(None)
        return Table(nest.map_leaves(lambda rows: rows.array(), gathers), range(len(self)), self.origins)

    def advance(self, limit: Limit) -> tuple[Block, int]:
        count = limit.fitting(len(self), self._runs.row_bytes)
        if self._can_gather:  # Gathering is cheap, and best left until the rows' place is known.
            return self, count
        if count >= len(self):
            return self.force(), len(self)
        return begun(self.take(slice(count)).force(), self.take(slice(count, None))), count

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
        pieces: list[Block] = []
        for (part, pick), at in zip(picks, places, strict=True):
            origins, opened = self.origins.take(at), part.open()
            pieces.append(
                pick.of(opened, origins) if opened else next(fetched).decode(range(len(pick.rows)), origins)
            )
        return (pieces[0] if order is None else Joined.of_pieces(pieces, order, self.origins)).force()

    def _rows_by_part(self) -> tuple[np.ndarray | None, list[tuple[Stored, Index]]]:
        """The rows wanted of each part, and unless there is only one, their positions in this block."""
        runs = self._runs
        if len(runs.each) == 1 or not len(self):
            part, start, stop = runs.each[0]
            return None, [(part, select(range(start, stop), as_selection(self._index)))]
        owners = runs.locate(self._index)
        order, counts = grouped(owners, len(runs.each))
        rows, edges = (as_array(self._index) - runs.bounds[owners])[order], offsets_of(counts)
        return order, [
            (runs.each[run].part, rows[edges[run] : edges[run + 1]] + runs.each[run].start)
            for run in counts.nonzero()[0].tolist()
        ]

    @classmethod
    def merge(cls, blocks: Sequence[Exchanged]) -> Block:
        origins = join_origins(blocks)
        if all(block._runs is blocks[0]._runs for block in blocks):
            return Exchanged(blocks[0]._runs, join_indices([block._index for block in blocks]), origins)
        runs: list[Run] = []
        indices, total = [], 0
        for block in blocks:
            own, index = block._used_runs()
            indices.append(select(range(total, 1 << 62), as_selection(index)))
            runs += own
            total += sum(run.stop - run.start for run in own)
        return Exchanged(Runs(runs), join_indices(indices), origins)

    def _used_runs(self) -> tuple[Sequence[Run], Index]:
        """Without what no row comes from, which joining again and again would hold for ever."""
        runs, index = self._runs, self._index
        if len(runs.each) == 1 and isinstance(index, range) and index.step == 1:
            part, start, _ = runs.each[0]
            return [Run(part, start + index.start, start + index.stop)], range(len(index))
        if len(runs.each) == 1 or (isinstance(index, range) and len(index) == runs.rows):
            return runs.each, index
        owners = runs.locate(index)
        is_used = np.bincount(owners, minlength=len(runs.each)) > 0
        dropped = np.cumsum(np.diff(runs.bounds) * ~is_used)
        return [runs.each[run] for run in is_used.nonzero()[0].tolist()], as_array(index) - dropped[owners]
