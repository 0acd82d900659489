"""A reader's background thread: it fetches steps from the buffers, and builds what the loop will yield."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np
from ray.exceptions import RayError

from distinput import nest
from distinput.errors import DistinputError
from distinput.nest import Nest
from distinput.pipeline.checkpoint import Position
from distinput.runtime.handout import Handout
from distinput.runtime.link import Call, Cancelled
from distinput.runtime.messages import (
    POLL_SECONDS,
    ChunkId,
    Ending,
    Fetch,
    Missing,
    Order,
    Part,
    Reader,
    Region,
    Served,
    Stop,
    Timing,
    identity,
)
from distinput.runtime.parts import Loader, Parked, pad
from distinput.spec import zeros_of

_NO_SNAPSHOT = "[null,0]"
_CATCH_UP_SECONDS = 0.003

# Makes the items to yield, from each replica's values, each replica's real rows, and the counts.
Build = Callable[[list[list[Nest]], np.ndarray, list[Any]], list[Any]]


class Parking(Protocol):
    def __call__(self, job: str, parts: Sequence[Part], cancelled: Callable[[], bool]) -> list[Any]:
        """A reference to each part's values on its replica's node, or `None` if the part is lost."""


class Segment(NamedTuple):
    """Consecutive steps, ready to be yielded."""

    items: list[Any]
    steps: list[int]  # of each item, and last where the next segment starts
    base: Position  # as of its start
    changes: list[tuple[int, int, str]]  # newer snapshots: from which step, for which lane
    nbytes: int = 0
    dropped: int = 0  # rows
    ending: Ending | None = None


class Fetcher:
    def __init__(
        self,
        handout: Handout,
        reader: Reader | None,
        turn: int,
        start: Position,
        loader: Loader,
        build: Build,
        parking: Parking | None,
        timing: Callable[[], Timing],
    ):
        self.segments: SimpleQueue[Segment | BaseException | None] = SimpleQueue()
        self.consumed = self.acknowledged = start.step
        self.caught_up = threading.Event()  # set while the consumer waits
        self.caught_up.set()
        self._handout = handout
        self._link = handout.link
        self._reader = reader
        self._turn = turn
        self._start = start
        self._loader = loader
        self._build = build
        self._parking = parking
        self._timing = timing
        self._layout = layout = handout.layout_of(start)
        self._replicas = range(handout.replicas) if reader is None else range(reader[0], reader[0] + 1)
        self._workers: dict[int, list[int]] = {}  # behind each buffer that is read from
        for route in layout.routes:
            if reader is None or reader[0] in route.replicas:
                self._workers.setdefault(route.group, []).append(route.lane % self._link.workers)
        lanes = 1 if layout.method.one_sequence else len(layout.routes)
        self._position = start._replace(
            snapshots=start.snapshots or (_NO_SNAPSHOT,) * lanes, layout=layout.to_json()
        )
        self._incarnation = 0
        self._nbytes = handout.job.buffer_bytes * 3 // 8
        self.spent: list[Any] = []  # for this thread to free, which takes a while
        self._loaded: dict[tuple[ChunkId, Region], list[Nest]] = {}
        self._wake: SimpleQueue[None] = SimpleQueue()  # Putting is safe even in a finalizer.
        self._farewell: Callable[[], None] | None = None
        self.thread = threading.Thread(target=self._run, name="distinput-fetcher", daemon=True)

    def wake(self) -> None:
        self._wake.put(None)

    def stop(self, farewell: Callable[[], None]) -> None:
        """End the thread, which calls `farewell` last: Ray must not be called from a finalizer."""
        self._farewell = farewell
        self.wake()

    def acknowledge(self) -> list[Any]:
        """Tell the buffers what has been consumed, without asking for more."""
        return [call() for call in self._request(None)]

    def _stopped(self) -> bool:
        return self._farewell is not None

    def _run(self) -> None:
        more = True
        try:
            while not self._stopped():
                self.spent = []
                if more and self.segments.empty():
                    # A quick consumer is done with its segment in a moment, and then one message says both.
                    self.caught_up.wait(_CATCH_UP_SECONDS)
                    if segment := self._fetch():
                        self.caught_up.clear()
                        self.segments.put(segment)
                        more = segment.ending is None
                    del segment
                    continue
                try:
                    self._wake.get(timeout=POLL_SECONDS)
                except Empty:
                    self.acknowledge()  # A buffer that has been restarted does not know.
        except Cancelled:
            pass
        except BaseException as error:
            self.segments.put(error)
        self._loaded, self.spent = {}, []
        if self._farewell:
            with suppress(DistinputError, RayError):
                self._farewell()

    def _request(self, step: int | None) -> list[Call]:
        calls, timing = list[Call](), self._timing()
        self.acknowledged = self.consumed
        for group, workers in self._workers.items():
            released = self._loader.released(workers)
            request = Fetch(
                self._handout.job.id,
                self._reader,
                self._turn,
                identity(self._start),
                self.acknowledged,
                step,
                self._nbytes,
                self._incarnation,
                released,
                Timing() if calls else timing,
            )
            calls.append(self._link.call("buffer", group, "fetch", request))
        return calls

    def _fetch(self) -> Segment | None:
        replies = self._link.get(self._request(self._position.step), None, self._stopped)
        if all(type(reply) is Served for reply in replies):
            return self._assemble(replies)
        answer = next((reply for kind in (Stop, Missing) for reply in replies if type(reply) is kind), None)
        if isinstance(answer, Missing):
            order = Order(answer.incarnation, self._turn, self._start, self._position, self._layout)
            answer = self._link.ask(
                "demand", self._handout.job.id, self._reader, order, cancelled=self._stopped
            )
        if isinstance(answer, Stop):
            step = self._position.step
            return Segment(
                [], [step], self._position, [], ending=Ending(step, left_error(answer, self._start), True)
            )
        self._incarnation = answer or self._incarnation
        return None

    def _assemble(self, replies: list[Served]) -> Segment | None:
        base = self._position
        first = min(replies, key=lambda reply: reply.stop)
        stop = first.stop
        parts = {
            (chunk, part.region): part
            for reply in replies
            for chunk, part in reply.parts
            if part.ledger[0, 0] < stop
        }
        if not self._load(parts):
            return None
        has_value, total_rows, counts = first.totals
        wanted = has_value > 0
        if self._handout.remainder == "drop":
            wanted &= total_rows >= self._handout.full_step
        steps = np.flatnonzero(wanted) + base.step
        values, rows = self._arrange(parts, steps)
        whole = (counts % 1 == 0).all()
        totals = (
            counts[wanted].astype(np.int64).tolist()
            if whole
            else [int(c) if c % 1 == 0 else c for c in counts[wanted].tolist()]
        )
        items = self._build(values, rows, totals)

        self._loaded = {key: self._loaded[key] for key, part in parts.items() if part.ledger[0, -1] >= stop}
        snapshots = list(base.snapshots)
        for _, lane, snapshot in first.snapshots:
            snapshots[lane] = snapshot
        self._position = base._replace(step=stop, snapshots=tuple(snapshots))
        nbytes = sum(part.region.size for part in parts.values())
        dropped = int(total_rows[~wanted].sum())
        return Segment(items, [*steps.tolist(), stop], base, first.snapshots, nbytes, dropped, first.ending)

    def _load(self, parts: dict[tuple[ChunkId, Region], Part]) -> bool:
        new = {key: part for key, part in parts.items() if key not in self._loaded}
        job, loaded = self._handout.job.id, []
        if not self._parking:
            loaded = self._loader.load([part.region for part in new.values()], self._stopped)
        else:
            for part, ref in zip(
                new.values(), self._parking(job, list(new.values()), self._stopped), strict=True
            ):
                loaded.append(ref and [Parked(ref, position) for position in range(part.ledger.shape[1])])
                self._loader.release(part.region)
        self._loaded |= {key: values for key, values in zip(new, loaded, strict=True) if values is not None}
        if lost := [chunk[0] for chunk, region in new if (chunk, region) not in self._loaded]:
            self._incarnation = self._link.ask("reset", job, max(lost), cancelled=self._stopped)
        return not lost

    def _arrange(
        self, parts: dict[tuple[ChunkId, Region], Part], steps: np.ndarray
    ) -> tuple[list[list[Nest]], np.ndarray]:
        """Each replica's value at each of `steps`, and its real rows."""
        values: list[list[Nest]] = [[None] * len(steps) for _ in self._replicas]
        rows = np.full((len(values), len(steps)), -1)
        for key, part in parts.items() if len(steps) else ():
            own, loaded = part.replica - self._replicas.start, self._loaded[key]
            targets = np.searchsorted(steps, part.ledger[0])
            sources = np.flatnonzero(steps[np.minimum(targets, len(steps) - 1)] == part.ledger[0])
            if not len(sources):
                continue
            targets = targets[sources]
            rows[own, targets] = part.ledger[1, sources]
            if targets[-1] - targets[0] == sources[-1] - sources[0] == len(sources) - 1:
                values[own][targets[0] : targets[-1] + 1] = loaded[sources[0] : sources[-1] + 1]
            else:
                for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
                    values[own][target] = loaded[source]
        pad_to = self._handout.pad_to
        for own, target in np.argwhere(rows < (pad_to or 0)).tolist():
            value = self._dry_value() if rows[own, target] < 0 else values[own][target]
            if pad_to:
                value = value._replace(pad_to=pad_to) if type(value) is Parked else pad(value, pad_to)
            values[own][target] = value
        return values, np.maximum(rows, 0)

    def _dry_value(self) -> Nest:
        spec = self._handout.spec(self._stopped)
        if spec is None or not all(leaf.shape for leaf in nest.leaves(spec)):
            return None
        return zeros_of(nest.map_leaves(lambda leaf: leaf.with_rows(0), spec), 0)


def left_error(stop: Stop, start: Position) -> DistinputError:
    if stop.who == "a newer iterator":
        return DistinputError(f"Epoch {start.epoch} was left, and ended by a newer iterator.")
    return DistinputError(
        f"{stop.who} left epoch {start.epoch} at step {stop.step}, so no replica can read past that step. "
        "All replicas must leave a loop at the same step."
    )
