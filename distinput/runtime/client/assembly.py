"""Turning what the buffers have served into the items that a loop yields."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.client.handle import Handle
from distinput.runtime.client.parked import Parked
from distinput.runtime.client.parts import Loader
from distinput.runtime.protocol.messages import ChunkId, Ending, Part, Reader, Region, Served
from distinput.sharding.timetable import Layout
from distinput.spec import zeros_of
from distinput.values import pad

_NO_SNAPSHOT = "[null,0]"

# Makes the items to yield, from each replica's values, each replica's real rows, and the counts.
Build = Callable[[list[list[Nest]], np.ndarray, list[Any]], list[Any]]
# Gives each part's values, or `None` for one that went with its worker.
Load = Callable[[Sequence[Part], Callable[[], bool]], list[list[Nest] | None]]


class Assignment(NamedTuple):
    """One reader's part in one iteration."""

    handle: Handle
    reader: Reader | None
    iteration: int
    start: Position
    loader: Loader
    load: Load
    build: Build


class Segment(NamedTuple):
    """Consecutive steps, ready to be yielded."""

    items: list[Any]
    steps: list[int]  # of each item, and last where the next segment starts
    base: Position  # as of its start
    changes: list[tuple[int, int, str]]  # newer snapshots: from which step, for which shard
    nbytes: int = 0  # the room that consuming it makes in the workers
    dropped: int = 0  # rows
    ending: Ending | None = None

    def position(self, left: int) -> Position:
        """With `left` items left. Its snapshots are from before its step, as a changed resume needs."""
        step, snapshots = self.steps[~left], list(self.base.snapshots)
        for since, shard, snapshot in self.changes:
            if since < step:
                snapshots[shard] = snapshot
        return self.base._replace(step=step, snapshots=tuple(snapshots))


class Lost(Exception):
    """Parts of this incarnation went with their worker."""

    def __init__(self, incarnation: int):
        self.incarnation = incarnation


class Assembler:
    def __init__(self, assignment: Assignment, layout: Layout, cancelled: Callable[[], bool]):
        handle, reader, start = assignment.handle, assignment.reader, assignment.start
        shards = 1 if layout.method.one_sequence else len(layout.routes)
        self.position = start._replace(
            snapshots=start.snapshots or (_NO_SNAPSHOT,) * shards, layout=layout.to_json()
        )
        self.loaded: dict[Region, list[Nest]] = {}  # A part is loaded once, and may span segments.
        self._handle = handle
        self._replicas = range(handle.replicas) if reader is None else range(reader[0], reader[0] + 1)
        self._load = assignment.load
        self._build = assignment.build
        self._cancelled = cancelled

    def segments(self, replies: list[Served], segment_bytes: int) -> Iterator[Segment]:
        """The steps that all replies have."""
        served = min(replies, key=lambda reply: reply.stop)
        start, count = self.position.step, served.stop - self.position.step
        parts = [(chunk, part) for reply in replies for chunk, part in reply.parts]
        step_bytes = sum(reply.nbytes / max(1, reply.stop - start) for reply in replies)
        nbytes = int(step_bytes * count)
        pieces = min(1 + nbytes // (segment_bytes + 1), 8)
        stops = {start + math.ceil(count * piece / pieces) for piece in range(1, pieces + 1)}
        for stop in sorted(stops):
            begin = self.position.step
            own = [(chunk, part) for chunk, part in parts if part.first < stop and part.last >= begin]
            changes = [change for change in served.snapshots if begin <= change[0] < stop]
            segment = self._segment(own, served.totals[:, begin - start : stop - start], changes)
            self.position = segment.position(0)
            ending = served.ending if stop == served.stop else None
            yield segment._replace(nbytes=int(step_bytes * (stop - begin)), ending=ending)

    def _segment(self, parts: list[tuple[ChunkId, Part]], totals: np.ndarray, changes: list[Any]) -> Segment:
        new = [part for _, part in parts if part.region not in self.loaded]
        for part, values in zip(new, self._load(new, self._cancelled), strict=True):
            if values is not None:
                self.loaded[part.region] = values
        if lost := [chunk[0] for chunk, part in parts if part.region not in self.loaded]:
            raise Lost(max(lost))
        has_value, total_rows, counts = totals
        wanted = has_value > 0
        if self._handle.remainder == "drop":
            wanted &= total_rows >= self._handle.full_step
        steps, stop = np.flatnonzero(wanted) + self.position.step, self.position.step + len(wanted)
        items = self._build(*self._arrange([part for _, part in parts], steps), _numbers(counts[wanted]))
        self.loaded = {part.region: self.loaded[part.region] for _, part in parts if part.last >= stop}
        dropped = int(total_rows[~wanted].sum())
        return Segment(items, [*steps.tolist(), stop], self.position, changes, dropped=dropped)

    def _arrange(self, parts: list[Part], steps: np.ndarray) -> tuple[list[list[Nest]], np.ndarray]:
        """Each replica's value at each of `steps`, and its real rows."""
        values: list[list[Nest]] = [[None] * len(steps) for _ in self._replicas]
        rows = np.full((len(values), len(steps)), -1)
        for part in parts if len(steps) else ():
            own, loaded = part.replica - self._replicas.start, self.loaded[part.region]
            own_steps, own_rows, _ = part.ledger
            targets: Any = steps.searchsorted(own_steps)
            [sources] = (steps.take(targets, mode="clip") == own_steps).nonzero()
            if not len(sources):
                continue
            targets = targets[sources]
            rows[own, targets] = own_rows[sources]
            if targets[-1] - targets[0] == sources[-1] - sources[0] == len(sources) - 1:
                values[own][targets[0] : targets[-1] + 1] = loaded[sources[0] : sources[-1] + 1]
            else:
                for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
                    values[own][target] = loaded[source]
        pad_to = self._handle.pad_to
        for own, target in np.argwhere(rows < (pad_to or 0)).tolist():
            value = self._dry_value() if rows[own, target] < 0 else values[own][target]
            if pad_to:
                value = value._replace(pad_to=pad_to) if type(value) is Parked else pad(value, pad_to)
            values[own][target] = value
        return values, np.maximum(rows, 0)

    def _dry_value(self) -> Nest:
        spec = self._handle.spec(self._cancelled)
        if spec is None or not all(leaf.shape for leaf in nest.leaves(spec)):
            return None
        return zeros_of(nest.map_leaves(lambda leaf: leaf.with_rows(0), spec), 0)


def _numbers(counts: np.ndarray) -> list[Any]:
    """As ints where they are whole."""
    if not (counts % 1).any():
        return counts.astype(np.int64).tolist()
    return [int(count) if count.is_integer() else count for count in counts.tolist()]
