"""Which iteration each reader is in, and where each iteration starts.

The coordinator keeps the schedule, and the supervisor a copy: it is the one thing that cannot be made
again after a death.
"""

import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

from distinput.errors import CheckpointError, DistinputError
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.protocol.messages import Ending, Job, News, Reader, identity


class Exit(NamedTuple):
    """How a reader left an iteration. `position` is `None` if it read to the end."""

    iteration: int
    start: Position
    position: Position | None
    error: DistinputError | None = None  # that stopped it, which the others must get even after a death


class Consumed(NamedTuple):
    """Of the latest iteration. `position` is its checkpoint, or `None` while it is being read."""

    iteration: int
    start: Position
    position: Position | None


def name_of(reader: Reader | None, readers: int = 1) -> str:
    if reader is None:
        return "the driver"
    return f"replica {reader[0]}" + (f" (reader {reader[1]})" if readers > 1 else "")


@dataclass
class Schedule:
    starts: dict[int, Position]  # of the iterations begun, and of the next if it was set
    readers: int  # over all replicas
    begun: int = 0
    oldest: int = 0
    version: int = 0
    floor: int = 0  # the next iteration of a reader that is not in `iterations`
    iterations: dict[Reader, int] = field(default_factory=dict)  # each reader's next
    # Of each reader's last `begin`, which may be repeated.
    tokens: dict[Reader | None, str] = field(default_factory=dict)
    exits: dict[Reader | None, int] = field(default_factory=dict)
    stops: dict[int, Ending] = field(default_factory=dict)
    last_exit: Exit | None = None

    @classmethod
    def of(cls, job: Job, copy: bytes | None) -> Schedule:
        """From the driver's `copy`, which it has once the schedule has changed."""
        if copy:
            return pickle.loads(copy)
        start = Position(0, job.seeds, global_seed=job.global_seed)
        return cls({0: start}, job.readers * job.layout.routes[0].total)

    def news(self) -> News:
        return News(self.version, self.begun, self.oldest, dict(self.stops))

    def next_iteration(self, reader: Reader | None) -> int:
        return self.begun if reader is None else self.iterations.get(reader, self.floor)

    def start_of(self, iteration: int) -> Position:
        return self.starts.get(iteration) or self.starts[iteration - 1].next_epoch()

    def begin(self, reader: Reader | None, token: str, reached: int | None) -> tuple[int, Position]:
        """The reader's next iteration. If it left the last in silence, that was before step `reached`."""
        if self.tokens.get(reader) != token:
            iteration = self.next_iteration(reader)
            self.tokens[reader], self.starts[iteration] = token, self.start_of(iteration)
            if reader is None:
                self.end_all()
                self.floor = iteration + 1
            else:
                if (
                    reached is not None
                    and iteration > self.oldest
                    and self.exits.get(reader, -1) < iteration - 1
                ):
                    self._stop(iteration - 1, Ending(reached, left_by=name_of(reader)))
                self.iterations[reader] = iteration + 1
                if len(self.iterations) == self.readers:
                    self._forget_before(min(self.iterations.values()) - 1)
            if iteration == self.begun:
                self.begun, self.version = iteration + 1, self.version + 1
        iteration = self.next_iteration(reader) - 1
        return iteration, self.starts[iteration]

    def recall(self, reader: Reader | None, iteration: int, start: Position) -> None:
        """`reader` has begun `iteration`, which is news if the coordinator died just afterwards."""
        while (missed := self.next_iteration(reader)) <= iteration:
            self.starts[iteration] = start
            self.begin(reader, f"recalled {missed}", None)

    def leave(self, reader: Reader | None, exit: Exit) -> None:
        self.recall(reader, exit.iteration, exit.start)
        if exit.iteration <= self.exits.get(reader, -1) or exit.iteration < self.oldest:
            return
        self.exits[reader] = exit.iteration
        if exit.position:
            self._stop(exit.iteration, Ending(exit.position.step, exit.error, name_of(reader)))
        if self.last_exit is None or _rank(exit) > _rank(self.last_exit):
            self.last_exit = exit

    def set_start(self, reader: Reader | None, start: Position) -> None:
        iteration = self.next_iteration(reader)
        if iteration == self.begun:
            self.starts[iteration] = start
        elif identity(begun := self.starts[iteration]) != identity(start):
            raise CheckpointError(
                f"{name_of(reader)} is to start at step {start.step} of epoch {start.epoch}, but another "
                f"replica has started at step {begun.step} of epoch {begun.epoch}. "
                "Give every replica the same state and epoch."
            )

    def end_all(self) -> None:
        """No iteration that has begun may be read further, and all readers meet in the next."""
        self.floor, self.iterations = self.begun, {}
        self._forget_before(self.begun)

    def upcoming(self, reader: Reader | None, token: str | None) -> Position:
        """Where the reader will start. With a `token`, it has asked to begin and has had no answer yet."""
        has_begun = token is not None and self.tokens.get(reader) == token
        return self.start_of(self.next_iteration(reader) - has_begun)

    def consumed(self, reader: Reader | None) -> Consumed:
        iteration = self.next_iteration(reader)
        if iteration in self.starts:
            return Consumed(iteration, self.starts[iteration], self.starts[iteration])
        exit, position = self.last_exit, None
        if exit and exit.iteration == iteration - 1:
            position = exit.position or self.start_of(iteration)
        return Consumed(iteration - 1, self.starts[iteration - 1], position)

    def _stop(self, iteration: int, stop: Ending) -> None:
        if iteration not in self.stops or stop.step < self.stops[iteration].step:
            self.stops[iteration] = stop
            self.version += 1

    def _forget_before(self, iteration: int) -> None:
        if iteration > self.oldest:
            self.oldest, self.version = iteration, self.version + 1
            self.starts = {each: start for each, start in self.starts.items() if each >= iteration - 1}
            self.stops = {each: stop for each, stop in self.stops.items() if each >= iteration}


def _rank(exit: Exit) -> tuple[int, float]:
    """The latest iteration counts, and in it the reader that left first."""
    return exit.iteration, -exit.position.step if exit.position else -float("inf")
