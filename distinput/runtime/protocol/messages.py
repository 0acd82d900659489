"""What the driver, buffers, workers and readers tell each other.

A *job* is one distributed dataset. An *iteration* is one `iter()` of it, by every reader; iterations
only count up, while epochs can be set. An *incarnation* is one run of the shards from some position. Actors
keep nothing that cannot be made again: after a death, readers ask for a new incarnation from where they are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distinput.errors import DistinputError
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.node import Node
from distinput.sharding.timetable import Layout

Reader = tuple[int, int]  # a replica, and which of its readers
ChunkId = tuple[int, int]  # an incarnation, and a serial number
Release = tuple[int, str, int | None]  # a worker, one use of a slot, and which reader is done (`None`: all)

POLL_SECONDS = 1.0
NEVER = math.inf
NEWER_ITERATOR = "a newer iterator"
DATASET_CLOSED = "The distributed dataset is closed."
_MAX_LINGER_SECONDS = 0.15


class Recipe(NamedTuple):
    """The user's part of a job. It goes into the object store once, and only workers open it."""

    source: Node | Callable[..., Any]
    counter: Callable[[Any], Any] | None


@dataclass(frozen=True)
class Job:
    id: str
    layout: Layout
    readers: int
    buffer_bytes: int
    seeds: tuple[int, ...]
    pads: bool
    reads_ahead: bool  # into the next epoch
    depth: int | None = None  # the most steps that a shard makes ahead, if not as many as fit
    global_seed: int = 0


class Order(NamedTuple):
    """Run the shards from `position`, in the iteration begun at `start`. With no layout, drop all."""

    incarnation: int
    iteration: int = 0
    start: Position | None = None
    position: Position | None = None
    layout: Layout | None = None
    flushed: int = 0  # the last incarnation that dropped all, for a buffer where this overtakes it


class Ending(NamedTuple):
    """Why an iteration has no steps from `step` on: it is complete, or it failed, or it was left."""

    step: float
    error: DistinputError | None = None
    left_by: str | None = None

    def error_in(self, epoch: int) -> DistinputError | None:
        """What to raise at `step`, unless the iteration is complete."""
        if self.error or not self.left_by:
            return self.error
        if self.left_by == NEWER_ITERATOR:
            return DistinputError(f"Epoch {epoch} was left, and ended by {NEWER_ITERATOR}.")
        return DistinputError(
            f"{self.left_by} left epoch {epoch} at step {self.step}, so no replica can read past that step. "
            "All replicas must leave a loop at the same step."
        )


@dataclass(frozen=True)
class News:
    """What the schedule says about iterations."""

    version: int = 0
    begun: int = 0  # how many iterations
    oldest: int = 0  # Nobody may read the iterations before this one.
    stops: dict[int, Ending] = field(default_factory=dict)  # where iterations were left

    def stop(self, iteration: int) -> Ending | None:
        return Ending(0, left_by=NEWER_ITERATOR) if iteration < self.oldest else self.stops.get(iteration)


class Region(NamedTuple):
    """Bytes in a worker's shared memory."""

    worker: int
    node: str
    path: str
    slot: str
    use: int  # 0 if the slot is shared by many regions, and never reused
    offset: int
    size: int


class Part(NamedTuple):
    """One replica's values in a chunk."""

    replica: int
    first: int  # step
    last: int
    entries: bytes  # Ray is slow to send many small arrays.
    region: Region

    @property
    def ledger(self) -> np.ndarray:
        """A row each for the values' steps, rows and counts."""
        return np.frombuffer(self.entries).reshape(3, -1)


class Chunk(NamedTuple):
    """All that one shard has for the steps from `start` to `stop`, which is infinite at the epoch's end."""

    id: ChunkId
    iteration: int
    start: int
    stop: float
    snapshot: str | None
    parts: tuple[Part, ...]
    error: DistinputError | None = None  # at `stop`
    nbytes: int = 0
    end: int = 0  # one past its last step that has a value, or else `start`


class Terms(NamedTuple):
    """Which steps a shard is to make."""

    first: float  # The iterations before this one have ended.
    begun: int  # A shard may run one iteration ahead of those that have begun.
    stops: dict[int, float]  # where iterations were left

    def wants(self, iteration: int, step: int) -> bool:
        return iteration >= self.first and step < self.stops.get(iteration, NEVER)


class Pull(NamedTuple):
    job: str
    buffer: int
    shard: int
    incarnation: int
    order: Order | None  # in the first pull of an incarnation
    held: list[tuple[ChunkId, ChunkId]]  # the runs of chunks that readers may still want
    released: list[Release]
    terms: Terms


class Pulled(NamedTuple):
    chunks: list[Chunk]
    waiting: bool = False  # The shard can make nothing more until the pull changes.
    full: bool = False  # whether the shard waits for room
    file: str | None = None


class Timing(NamedTuple):
    """How a reader has spent its time since it last said."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # for input
    synced: float = 0.0  # for other replicas, in all_reduce

    def plus(self, other: Timing, sign: int = 1) -> Timing:
        return Timing(*(mine + sign * theirs for mine, theirs in zip(self, other, strict=True)))  # type: ignore[arg-type]


class Report(NamedTuple):
    """What a reader tells its buffer for `stats()`."""

    timing: Timing = Timing()
    reached: tuple[int, Position] | None = None  # an iteration and its last consumed step, if that is wanted


class Fetch(NamedTuple):
    job: str
    reader: Reader | None  # `None` is the driver, which stands for all readers.
    iteration: int
    start: Position
    consumed: int
    step: int | None  # the first that is wanted, if any is
    incarnation: int  # Wait for at least this one.


class Served(NamedTuple):
    """The steps from the one that was asked for up to `stop`."""

    stop: int
    totals: np.ndarray  # over all replicas: a row each for how many have a value, rows and counts
    parts: list[tuple[ChunkId, Part]]
    snapshots: list[tuple[int, int, str]]  # from which step, for which shard
    ending: Ending | None
    nbytes: int  # that these steps hold in the workers, for all the buffer's replicas


class Missing(NamedTuple):
    """The buffer's incarnation does not cover what was asked for."""

    incarnation: int


def linger(sent: int) -> float:
    """How long steps may wait to share a message, after `sent` messages. The first few go almost at once."""
    return min(_MAX_LINGER_SECONDS, 0.001 * (2 ** min(sent, 16) - 1))


def identity(start: Position) -> Position:
    """What tells two starts apart. Replicas that load the same step may hold different snapshots."""
    return start._replace(snapshots=(), earlier="{}")
