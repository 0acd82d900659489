"""The device-buffer actor. It holds references to chunks, never their data.

There is one for each group of replicas. The first also leads: it keeps each job's schedule, gives the
orders, and is the hub of the all-reduce.
"""

import asyncio
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distinput.errors import DistinputError
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.actors.actor import Restartable, returns_errors
from distinput.runtime.actors.collective import Collective
from distinput.runtime.actors.feeder import BufferStatus, Feeder
from distinput.runtime.actors.waiting import Hub
from distinput.runtime.protocol.messages import (
    POLL_SECONDS,
    Fetch,
    Job,
    News,
    Order,
    Reader,
    Release,
    Stop,
    Timing,
)
from distinput.runtime.protocol.schedule import Consumed, Exit, Schedule
from distinput.runtime.transport.client import Client, raised

_INCARNATIONS_A_LIFE = 1 << 32


@dataclass
class Installed:
    feeder: Feeder
    schedule: Schedule
    hub: Hub
    flushed: int = 0  # the last incarnation that dropped everything


@returns_errors
class DeviceBuffer(Restartable[Installed]):
    role = "buffer"

    def __init__(self, client: Client, number: int, backend: str):
        super().__init__(client, number)
        self._backend = backend
        self._files: dict[int, str] = {}  # what each worker was last known to read
        self._incarnation = 0
        self._unsaved: dict[str, int] = {}  # the version at which each schedule last changed
        self._version = self._saved = 0

    # For the driver

    async def restore(self, jobs: list[tuple[Job, bytes | None]], restarts: int) -> str:
        self._incarnation = restarts * _INCARNATIONS_A_LIFE
        for job, schedule in jobs:
            await self.install(job, schedule)
        return self._finish_restoring()

    async def install(self, job: Job, schedule: bytes | None = None) -> None:
        await self._install_once(job.id, lambda: self._install(job, schedule))

    async def remove(self, job: str) -> None:
        if installed := await self._uninstall(job):
            self._end(installed, DistinputError("The distributed dataset is closed."))

    async def fail(self, error: DistinputError) -> None:
        self._client.failure = error
        for installed in self._jobs.values():
            self._end(installed, error)
        self._changed.notify()

    async def changes(self, life: str, version: int) -> tuple[str, int, dict[str, bytes]]:
        """The schedules that have changed since `version`, which the driver has saved."""
        if life == self._life:
            self._saved = version
            self._unsaved = {job: changed for job, changed in self._unsaved.items() if changed > version}
            self._changed.notify()
            await self._changed.until(lambda: self._unsaved)
        jobs = self._unsaved.keys() & self._jobs.keys()
        return self._life, self._version, {job: pickle.dumps(self._jobs[job].schedule) for job in jobs}

    async def saved(self) -> None:
        """Waits until the driver has its copy of the schedules, as they are now."""
        version = self._version
        await self._changed.until(lambda: self._saved >= version or self._client.failure)

    async def file_of(self, worker: int) -> str | None:
        return self._files.get(worker)

    async def status(self, job: str) -> BufferStatus:
        return (await self._job(job)).feeder.status()

    # For workers, other buffers and readers

    async def failure(self, seconds: float) -> DistinputError | None:
        return await self._changed.until(lambda: self._client.failure, seconds)

    async def note_file(self, worker: int, file: str) -> None:
        self._files[worker] = file

    async def hear(self, job: str, news: News, order: Order | None) -> None:
        feeder = (await self._job(job)).feeder
        feeder.timeline.hear(news)
        if order:
            feeder.obey(order)

    async def fetch(self, request: Fetch, released: list[Release], timing: Timing) -> Any:
        return await (await self._job(request.job)).feeder.fetch(request, released, timing)

    # As the leader

    async def exchange(self, job: str, key: tuple[float, int], member: int, vector: np.ndarray) -> np.ndarray:
        return await (await self._job(job)).hub.exchange(key, member, vector, sum)

    async def begin(
        self, job: str, reader: Reader | None, exit: Exit | None, token: str
    ) -> tuple[int, Position]:
        tracks = (await self._job(job)).feeder.timeline.tracks

        def begin(schedule: Schedule) -> tuple[int, Position]:
            if exit:
                schedule.leave(reader, exit)
            track = tracks.get(schedule.next_iteration(reader) - 1)
            return schedule.begin(reader, token, track.released if track else None)

        return await self._update(job, begin)

    async def leave(self, job: str, reader: Reader | None, exit: Exit, timing: Timing) -> Stop | None:
        """Returns where another reader left the iteration, if one did."""
        installed = await self._job(job)
        installed.feeder.record(reader, timing)
        if reader is None and exit.position is None:
            installed.schedule.leave(reader, exit)  # The driver knows that itself.
        else:
            await self._update(job, lambda schedule: schedule.leave(reader, exit))
        return installed.schedule.stops.get(exit.iteration)

    async def confirm(self, job: str, reader: Reader | None, exit: Exit) -> None:
        await self._left(job, reader, exit)
        await self.saved()

    async def set_start(self, job: str, reader: Reader | None, exit: Exit | None, start: Position) -> None:
        await self._left(job, reader, exit)
        await self._update(job, lambda schedule: schedule.set_start(reader, start), durable=True)

    async def end_all(self, job: str) -> None:
        await self._update(job, Schedule.end_all, durable=True)

    async def upcoming(
        self, job: str, reader: Reader | None, exit: Exit | None, token: str | None
    ) -> Position:
        return (await self._left(job, reader, exit)).upcoming(reader, token)

    async def consumed(self, job: str, reader: Reader | None, exit: Exit | None) -> Consumed:
        return (await self._left(job, reader, exit)).consumed(reader)

    async def demand(self, job: str, reader: Reader | None, order: Order) -> int | Stop:
        """Give `order`, unless there has been another since its incarnation. Returns the one now in force."""
        installed = await self._job(job)
        timeline, start = installed.feeder.timeline, order.start
        assert start is not None
        await self._update(job, lambda schedule: schedule.recall(reader, order.iteration, start))
        free = await timeline.changed.until(lambda: not timeline.busy_before(order.iteration), POLL_SECONDS)
        if order.iteration < installed.schedule.next_iteration(reader) - 1:
            return Stop(0)
        if free and order.incarnation == timeline.order.incarnation:
            self._announce(installed, order)
        return timeline.order.incarnation

    async def reset(self, job: str, lost: float) -> int:
        """Drop all that the buffers hold, unless that was done after incarnation `lost`."""
        installed = await self._job(job)
        if lost >= installed.flushed:
            self._announce(installed, Order(0))
            installed.flushed = self._incarnation
        return installed.feeder.timeline.order.incarnation

    async def _install(self, job: Job, saved: bytes | None) -> None:
        collective = Collective(f"distinput-{job.id}", self._backend, self._number, self._client.buffers)
        await collective.join(
            partial(self._exchange, asyncio.get_running_loop(), job.id), self._client.timeout
        )
        schedule = Schedule.of(job, saved)
        schedule.version += self._incarnation  # Its last news may not have been saved.
        feeder = Feeder(job, self._client, collective, self._files)
        self._jobs[job.id] = Installed(feeder, schedule, Hub(self._client.buffers, "buffer"))

    def _exchange(
        self, loop: asyncio.AbstractEventLoop, job: str, key: tuple[float, int], vector: np.ndarray
    ) -> Any:
        if self._number == 0:
            return raised(asyncio.run_coroutine_threadsafe(self.exchange(job, key, 0, vector), loop).result())
        return self._client.ask(
            "exchange", job, key, self._number, vector, cancelled=lambda: job not in self._jobs
        )

    async def _left(self, job: str, reader: Reader | None, exit: Exit | None) -> Schedule:
        """The schedule, once it knows how the reader left its last iteration; its `leave` may be late."""
        schedule = (await self._job(job)).schedule
        if exit and exit.iteration > schedule.exits.get(reader, -1):
            await self._update(job, lambda schedule: schedule.leave(reader, exit))
        return schedule

    def _end(self, installed: Installed, error: DistinputError) -> None:
        installed.feeder.fail(error)
        installed.hub.supersede(float("inf"))

    async def _update(self, job: str, change: Callable[[Schedule], Any], durable: bool = False) -> Any:
        """A `durable` change is one that no reader could recall, so it waits for the driver's copy."""
        installed = await self._job(job)
        before = installed.schedule.version
        result = change(installed.schedule)
        if installed.schedule.version != before:
            self._announce(installed, None)
        self._unsaved[job] = self._version = self._version + 1
        self._changed.notify()
        if durable:
            await self.saved()
        return result

    def _announce(self, installed: Installed, order: Order | None) -> None:
        news = installed.schedule.news()
        installed.feeder.timeline.hear(news)
        if order:
            self._incarnation += 1
            order = order._replace(incarnation=self._incarnation)
            installed.hub.supersede(order.incarnation)
            installed.feeder.obey(order)
        for number in range(1, self._client.buffers):
            installed.feeder.tell(
                self._client.call("buffer", number, "hear", installed.feeder.timeline.job.id, news, order)
            )
