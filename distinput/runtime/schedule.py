"""Which turn each reader is in, and where each turn starts.

The first buffer keeps the schedule, and the driver a copy: it is the one thing that cannot be made
again after a death.
"""

import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

from distinput.errors import CheckpointError
from distinput.pipeline.checkpoint import Position
from distinput.runtime.messages import Job, News, Reader, Stop, identity


class Exit(NamedTuple):
    """How a reader left a turn. `position` is `None` if it read to the end."""

    turn: int
    start: Position
    position: Position | None


class Consumed(NamedTuple):
    """Of the latest turn. `position` is its checkpoint, or `None` while it is being read."""

    turn: int
    start: Position
    position: Position | None


def name_of(reader: Reader | None, readers: int = 1) -> str:
    if reader is None:
        return "the driver"
    return f"replica {reader[0]}" + (f" (reader {reader[1]})" if readers > 1 else "")


@dataclass
class Schedule:
    starts: dict[int, Position]  # of the turns begun, and of the next if it was set
    readers: int  # over all replicas
    begun: int = 0
    oldest: int = 0
    version: int = 0
    floor: int = 0  # the next turn of a reader that is not in `turns`
    turns: dict[Reader, int] = field(default_factory=dict)  # each reader's next
    tokens: dict[Reader | None, str] = field(
        default_factory=dict
    )  # of the last `begin`, which may be retried
    exits: dict[Reader | None, int] = field(default_factory=dict)
    stops: dict[int, Stop] = field(default_factory=dict)
    last_exit: Exit | None = None

    @classmethod
    def of(cls, job: Job, copy: bytes | None) -> "Schedule":
        """From the driver's `copy`, which it has once the schedule has changed."""
        if copy:
            return pickle.loads(copy)
        return cls({0: Position(0, job.seeds)}, job.readers * job.layout.routes[0].total)

    def news(self) -> News:
        return News(self.version, self.begun, self.oldest, dict(self.stops))

    def next_turn(self, reader: Reader | None) -> int:
        return self.begun if reader is None else self.turns.get(reader, self.floor)

    def start_of(self, turn: int) -> Position:
        return self.starts.get(turn) or self.starts[turn - 1].next_epoch()

    def begin(self, reader: Reader | None, token: str, reached: int | None) -> tuple[int, Position]:
        """The reader's next turn. If it never said where it left the last, that was before step `reached`."""
        if self.tokens.get(reader) != token:
            turn = self.next_turn(reader)
            self.tokens[reader], self.starts[turn] = token, self.start_of(turn)
            if reader is None:
                self.end_all()
                self.floor = turn + 1
            else:
                if reached is not None and turn > self.oldest and self.exits.get(reader, -1) < turn - 1:
                    self._stop(turn - 1, Stop(reached, name_of(reader)))
                self.turns[reader] = turn + 1
                if len(self.turns) == self.readers:
                    self._forget_before(min(self.turns.values()) - 1)
            if turn == self.begun:
                self.begun, self.version = turn + 1, self.version + 1
        turn = self.next_turn(reader) - 1
        return turn, self.starts[turn]

    def recall(self, reader: Reader | None, turn: int, start: Position) -> None:
        """`reader` has begun `turn`, which this schedule has missed if its buffer died just afterwards."""
        while (missed := self.next_turn(reader)) <= turn:
            self.starts[turn] = start
            self.begin(reader, f"recalled {missed}", None)

    def leave(self, reader: Reader | None, exit: Exit) -> None:
        self.recall(reader, exit.turn, exit.start)
        if exit.turn <= self.exits.get(reader, -1) or exit.turn < self.oldest:
            return
        self.exits[reader] = exit.turn
        if exit.position:
            self._stop(exit.turn, Stop(exit.position.step, name_of(reader)))
        if self.last_exit is None or _rank(exit) > _rank(self.last_exit):
            self.last_exit = exit

    def set_start(self, reader: Reader | None, start: Position) -> None:
        turn = self.next_turn(reader)
        if turn == self.begun:
            self.starts[turn] = start
        elif identity(begun := self.starts[turn]) != identity(start):
            raise CheckpointError(
                f"{name_of(reader)} is to start at step {start.step} of epoch {start.epoch}, but another "
                f"replica has started at step {begun.step} of epoch {begun.epoch}. "
                "Give every replica the same state and epoch."
            )

    def end_all(self) -> None:
        """No turn that has begun may be read further, and all readers meet in the next."""
        self.floor, self.turns = self.begun, {}
        self._forget_before(self.begun)

    def upcoming(self, reader: Reader | None, token: str | None) -> Position:
        """Where the reader will start. With a `token`, it has asked to begin and has had no answer yet."""
        has_begun = token is not None and self.tokens.get(reader) == token
        return self.start_of(self.next_turn(reader) - has_begun)

    def consumed(self, reader: Reader | None) -> Consumed:
        turn = self.next_turn(reader)
        if turn in self.starts:
            return Consumed(turn, self.starts[turn], self.starts[turn])
        exit, position = self.last_exit, None
        if exit and exit.turn == turn - 1:
            position = exit.position or self.start_of(turn)
        return Consumed(turn - 1, self.starts[turn - 1], position)

    def _stop(self, turn: int, stop: Stop) -> None:
        if turn not in self.stops or stop.step < self.stops[turn].step:
            self.stops[turn] = stop
            self.version += 1

    def _forget_before(self, turn: int) -> None:
        if turn > self.oldest:
            self.oldest, self.version = turn, self.version + 1
            self.starts = {each: start for each, start in self.starts.items() if each >= turn - 1}
            self.stops = {each: stop for each, stop in self.stops.items() if each >= turn}


def _rank(exit: Exit) -> tuple[int, float]:
    """The latest turn counts, and in it the reader that left first."""
    return exit.turn, -exit.position.step if exit.position else -float("inf")
