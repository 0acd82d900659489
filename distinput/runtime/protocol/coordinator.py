"""The one place that decides for a job: it keeps the schedule, gives orders, and is the all-reduce's hub.

It runs in the process of the first buffer, and dies with it. The supervisor's copy of the schedule lets the
next one go on.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.protocol.agreement import Share, combine
from distinput.runtime.protocol.feeder import Feeder
from distinput.runtime.protocol.host import Host
from distinput.runtime.protocol.hub import Hub, Key
from distinput.runtime.protocol.messages import (
    NEVER,
    NEWER_ITERATOR,
    POLL_SECONDS,
    Ending,
    Order,
    Reader,
    Report,
)
from distinput.runtime.protocol.schedule import Consumed, Exit, Schedule

_INCARNATIONS_A_LIFE = 1 << 32


class Changes(NamedTuple):
    life: str
    version: int
    schedules: dict[str, bytes]
    progress: int  # how many incarnations have fed a reader, in this life


class Journal:
    """What the supervisor has yet to copy from the coordinators of all jobs."""

    def __init__(self, host: Host, life: str):
        self._life = life
        self._changed = host.signal()
        self._unsaved: dict[str, tuple[int, Schedule]] = {}  # each with the version of its last change
        self._version = self._progress = 0
        self._saved: float = 0

    def note(self, job: str, schedule: Schedule, progress: bool = False) -> None:
        self._version += 1
        self._progress += progress
        self._unsaved[job] = self._version, schedule
        self._changed.notify()

    async def changes(self, life: str, version: int) -> Changes:
        """What has changed since `version` of `life`, which the supervisor has saved."""
        if life == self._life:
            self._saved = max(self._saved, version)
            self._unsaved = {job: each for job, each in self._unsaved.items() if each[0] > version}
            self._changed.notify()
            await self._changed.until(lambda: self._unsaved)
        schedules = {job: pickle.dumps(schedule) for job, (_, schedule) in self._unsaved.items()}
        return Changes(self._life, self._version, schedules, self._progress)

    async def saved(self) -> None:
        """Waits until the supervisor has its copy of the schedules, as they are now."""
        version = self._version
        await self._changed.until(lambda: self._saved >= version)

    def close(self) -> None:
        """The supervisor has given up, so nobody is to wait for it."""
        self._saved = NEVER
        self._changed.notify()


class Coordinator:
    """Readers repeat calls that were not answered, so every method is safe to repeat."""

    def __init__(self, host: Host, feeder: Feeder, journal: Journal, saved: bytes | None, restarts: int):
        self._host = host
        self._feeder = feeder  # the first buffer's, which hears every order first
        self._timeline = feeder.timeline
        self._job = feeder.timeline.job
        self._journal = journal
        self._hub = Hub(host.buffers, "buffer", host.signal())
        # Numbers start above all that an earlier life may have given out and not saved.
        self._incarnation = restarts * _INCARNATIONS_A_LIFE
        self._schedule = Schedule.of(self._job, saved)
        self._schedule.version += self._incarnation
        self._flushed = self._incarnation  # the last incarnation that dropped everything
        self._fruitful = 0  # the last incarnation from which a reader has consumed a step

    def close(self) -> None:
        self._hub.supersede(NEVER)

    def note_consumed(self, iteration: int, step: int) -> None:
        order = self._timeline.order
        is_new = order.position and (iteration, step) > (order.iteration, order.position.step)
        if is_new and order.incarnation > self._fruitful:
            self._fruitful = order.incarnation
            self._journal.note(self._job.id, self._schedule, progress=True)

    async def all_reduce(self, key: Key, member: int, share: Share) -> Share:
        return await self._hub.meet(key, member, share, combine)

    async def begin(self, reader: Reader | None, exit: Exit | None, token: str) -> tuple[int, Position]:
        self._left(reader, exit)
        track = self._timeline.tracks.get(self._schedule.next_iteration(reader) - 1)
        return self._change(Schedule.begin, reader, token, track.released if track else None)

    async def leave(self, reader: Reader | None, exit: Exit, report: Report) -> Ending | None:
        """Returns where another reader left the iteration, if one did."""
        self._feeder.record(reader, report)
        if reader is None and exit.position is None:
            self._schedule.leave(reader, exit)  # The driver needs no copy of its own exit.
        else:
            self._change(Schedule.leave, reader, exit)
        return self._schedule.stops.get(exit.iteration)

    async def confirm(self, reader: Reader | None, exit: Exit) -> None:
        self._left(reader, exit)
        await self._journal.saved()

    async def set_start(self, reader: Reader | None, exit: Exit | None, start: Position) -> None:
        self._left(reader, exit)
        self._change(Schedule.set_start, reader, start)
        await self._journal.saved()  # No reader could remind a later coordinator of this change.

    async def end_all(self) -> None:
        self._change(Schedule.end_all)
        await self._journal.saved()

    async def upcoming(self, reader: Reader | None, exit: Exit | None, token: str | None) -> Position:
        self._left(reader, exit)
        return self._schedule.upcoming(reader, token)

    async def consumed(self, reader: Reader | None, exit: Exit | None) -> Consumed:
        self._left(reader, exit)
        return self._schedule.consumed(reader)

    async def demand(self, reader: Reader | None, order: Order) -> int | Ending:
        """Give `order`, unless there has been another since its incarnation. Returns the one now in force."""
        timeline = self._timeline
        self._change(Schedule.recall, reader, order.iteration, order.start)
        is_free = await self._feeder.changed.until(
            lambda: not timeline.busy_before(order.iteration), POLL_SECONDS
        )
        if order.iteration < self._schedule.next_iteration(reader) - 1:
            return Ending(0, left_by=NEWER_ITERATOR)
        if is_free and order.incarnation == timeline.order.incarnation:
            self._announce(order)
        return timeline.order.incarnation

    async def reset(self, lost: float) -> int:
        """Drop all that the buffers hold, unless that was done after incarnation `lost`."""
        if lost >= self._flushed or not self._timeline.order.incarnation:
            self._flushed = self._incarnation + 1
            self._announce(Order(0))
        return self._timeline.order.incarnation

    def _left(self, reader: Reader | None, exit: Exit | None) -> None:
        """Every call says how the reader left its last iteration, since its `leave` may be late or lost."""
        if exit and exit.iteration > self._schedule.exits.get(reader, -1):
            self._change(Schedule.leave, reader, exit)

    def _change(self, change: Callable[..., Any], *arguments: Any) -> Any:
        before = self._schedule.version
        result = change(self._schedule, *arguments)
        if self._schedule.version != before:
            self._announce(None)
        self._journal.note(self._job.id, self._schedule)
        return result

    def _announce(self, order: Order | None) -> None:
        news = self._schedule.news()
        if order:
            self._incarnation += 1
            order = order._replace(incarnation=self._incarnation, flushed=self._flushed)
            self._hub.supersede(order.incarnation)
        self._feeder.hear(news, order)
        for number in range(1, self._host.buffers):
            self._feeder.spawn(self._host.deliver("buffer", number, "hear", self._job.id, news, order))
