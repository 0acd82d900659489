"""What one buffer holds of one iteration: its shards' chunks, and the steps that all have agreed on."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distinput.errors import DistinputError
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.protocol.messages import NEVER, Chunk, Ending, Served
from distinput.sharding.timetable import Layout

_MAX_SERVED_STEPS = 8192


class Round(NamedTuple):
    start: int
    totals: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + self.totals.shape[1]


class Notes(NamedTuple):
    """What every buffer must learn from the others, beside the totals."""

    snapshots: list[tuple[int, int, str]]
    errors: list[tuple[int, int, DistinputError]]  # each with its step and its shard


class Track:
    def __init__(self, iteration: int, start: Position, layout: Layout, group: int, first: int):
        self.iteration = iteration
        self.start = start
        self.layout = layout
        self.first = self.released = self.last = first
        self.ending: Ending | None = None
        self.chunks: dict[int, deque[Chunk]] = {r.shard: deque() for r in layout.routes if r.group == group}
        self.frontiers: dict[int, float] = dict.fromkeys(self.chunks, first)
        self.rounds: deque[Round] = deque()
        self.unshared = Notes([], [])
        self.shared = Notes([], [])

    @property
    def frontier(self) -> float:
        """This buffer has all its values for the steps before this one."""
        return min(self.frontiers.values(), default=NEVER)

    @property
    def failed(self) -> bool:
        return any(step <= self.released for step, _, _ in self.unshared.errors + self.shared.errors)

    def add(self, shard: int, chunk: Chunk) -> None:
        self.frontiers[shard] = chunk.stop
        if chunk.snapshot:  # A chunk with no parts is held too, or its shard would run on without bound.
            self.chunks[shard].append(chunk)
            self.last = max(self.last, chunk.end)
        if chunk.error:
            self.unshared.errors.append((chunk.start, shard, chunk.error))
        if chunk.snapshot and (shard == 0 or not self.layout.method.one_sequence):
            self.unshared.snapshots.append((chunk.start, shard, chunk.snapshot))

    def ledger(self, count: int) -> np.ndarray:
        """This buffer's part of the totals for the next `count` steps."""
        totals, stop = np.zeros((3, count)), self.released + count
        ledgers = [part.ledger for chunk in self._overlapping(self.released, stop) for part in chunk.parts]
        if ledgers:
            steps, rows, counts = np.concatenate(ledgers, axis=1)
            offsets = steps.astype(np.int64) - self.released
            due = (offsets >= 0) & (offsets < totals.shape[1])
            for total, weights in zip(totals, (None, rows[due], counts[due]), strict=True):
                total += np.bincount(offsets[due], weights, len(total))
        return totals

    def release(self, totals: np.ndarray) -> None:
        if totals.shape[1]:
            self.rounds.append(Round(self.released, totals))
            self.released += totals.shape[1]

    def serve(self, step: int, limit: float, replica: int | None) -> Served:
        """The released steps from `step`, before `limit`."""
        stop = max(step, int(min(self.released, limit, step + _MAX_SERVED_STEPS)))
        chunks = list(self._overlapping(step, stop))
        parts = [
            (chunk.id, part)
            for chunk in chunks
            for part in chunk.parts
            if replica in (None, part.replica) and part.first < stop and part.last >= step
        ]
        snapshots = sorted(each for each in self.shared.snapshots if step <= each[0] < stop)
        ending = self.ending if self.ending and stop >= self.ending.step and not self.ending.left_by else None
        return Served(stop, self.totals(step, stop), parts, snapshots, ending, sum(c.nbytes for c in chunks))

    def has_only_its_end_from(self, step: int) -> bool:
        """Whether the iteration is complete, or has failed, with no value at `step` or after it."""
        ending = self.ending
        return bool(
            ending
            and not ending.left_by
            and step >= self.first
            and not self.totals(step, self.released)[0].any()
        )

    def totals(self, start: int, stop: int) -> np.ndarray:
        rounds = [each for each in self.rounds if each.stop > start and each.start < stop]
        pieces = [each.totals[:, max(0, start - each.start) : stop - each.start] for each in rounds]
        return np.concatenate([np.empty((3, 0)), *pieces], axis=1)

    def trim(self, consumed: float, left_at: float) -> None:
        """Forget the steps that every reader has consumed, and those that none may read."""
        self.first = max(self.first, int(min(consumed, self.released)))
        for chunks in self.chunks.values():
            while chunks and chunks[0].end <= self.first:
                chunks.popleft()
            while (
                chunks and self.ending and chunks[-1].start >= max(self.first, min(left_at, self.ending.step))
            ):
                chunks.pop()
            if self.ending and self.first >= min(left_at, self.ending.step):
                chunks.clear()
        while self.rounds and self.rounds[0].stop <= self.first:
            self.rounds.popleft()
        self.shared.snapshots[:] = [each for each in self.shared.snapshots if each[0] >= self.first]

    def _overlapping(self, start: int, stop: int) -> Iterator[Chunk]:
        for chunks in self.chunks.values():
            yield from (chunk for chunk in chunks if chunk.start < stop and chunk.stop > start)
