"""The device-buffer actor. It holds references to chunks, never their data.

There is one for each group of replicas. The first also hosts each job's coordinator.
"""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distinput.errors import DistinputError
from distinput.runtime.actors.actor import Restartable, returns_errors
from distinput.runtime.actors.collective import Collective
from distinput.runtime.actors.waiting import RayHost, Signal
from distinput.runtime.metrics import Gauges
from distinput.runtime.protocol.agreement import Share
from distinput.runtime.protocol.coordinator import Changes, Coordinator, Journal
from distinput.runtime.protocol.feeder import BufferStatus, Feeder
from distinput.runtime.protocol.hub import Key
from distinput.runtime.protocol.messages import (
    DATASET_CLOSED,
    POLL_SECONDS,
    Fetch,
    Job,
    News,
    Order,
    Release,
    Report,
)
from distinput.runtime.protocol.schedule import name_of
from distinput.runtime.transport.client import Client
from distinput.sharding.board import Board, Sync, Synced


@dataclass
class Installed:
    feeder: Feeder
    coordinator: Coordinator | None
    gauges: Gauges
    board: Board  # The workers use the first buffer's.
    posted: Signal = field(default_factory=Signal)

    def end(self, error: DistinputError) -> None:
        self.feeder.fail(error)
        if self.coordinator:
            self.coordinator.close()

    def publish(self) -> None:
        for reader, timing in self.feeder.timings.items():
            self.gauges.record_reader(name_of(reader, self.feeder.timeline.job.readers), timing)


@returns_errors
class DeviceBuffer(Restartable[Installed]):
    role = "buffer"

    def __init__(self, client: Client, number: int, backend: str):
        super().__init__(client, number)
        self._backend = backend
        self._host = RayHost(client)
        self._journal = Journal(self._host, self._life)
        self._files: dict[int, str] = {}  # what each worker was last known to read
        self._restarts = 0

    # For the supervisor

    async def _restore(self, jobs: list[tuple[Job, bytes | None]], restarts: int) -> None:
        self._restarts = restarts
        for job, schedule in jobs:
            await self._install_once(job.id, partial(self._install, job, schedule))

    async def install(self, job: Job) -> None:
        await self._install_once(job.id, partial(self._install, job, None))

    async def remove(self, job: str) -> None:
        if installed := await self._uninstall(job):
            installed.end(DistinputError(DATASET_CLOSED))

    async def fail(self, error: DistinputError) -> None:
        self._client.failure = error
        self._journal.close()
        for installed in self._jobs.values():
            installed.end(error)
        self._changed.notify()

    async def changes(self, life: str, version: int) -> Changes:
        return await self._journal.changes(life, version)

    async def saved(self) -> None:
        await self._journal.saved()

    async def file_of(self, worker: int) -> str | None:
        return self._files.get(worker)

    async def status(self, job: str) -> BufferStatus:
        installed = await self._job(job)
        installed.publish()
        return installed.feeder.status()

    # For workers, other buffers and readers

    async def failure(self, seconds: float) -> DistinputError | None:
        return await self._changed.until(lambda: self._client.failure, seconds)

    async def fail_job(self, job: str, error: DistinputError) -> None:
        (await self._job(job)).end(error)

    async def note_file(self, worker: int, file: str) -> None:
        self._files[worker] = file

    async def hear(self, job: str, news: News, order: Order | None) -> None:
        (await self._job(job)).feeder.hear(news, order)

    async def fetch(self, request: Fetch, released: list[Release], report: Report) -> Any:
        installed = await self._job(request.job)
        if installed.coordinator:
            installed.coordinator.note_consumed(request.iteration, request.consumed)
        return await self._counted(installed, installed.feeder.fetch(request, released, report))

    async def sync(self, job: str, sync: Sync) -> Synced | None:
        """Post to the workers' board. `None` says that there is nothing new yet."""
        installed = await self._job(job)
        installed.board.post(sync)
        installed.posted.notify()
        return await installed.posted.until(partial(installed.board.reply, sync), POLL_SECONDS)

    async def coordinate(self, job: str, method: str, *arguments: Any) -> Any:
        """Call a method of the job's `Coordinator`."""
        return await self._coordinate(job, method, *arguments)

    async def _coordinate(self, job: str, method: str, *arguments: Any) -> Any:
        installed = await self._job(job)
        return await self._counted(installed, getattr(installed.coordinator, method)(*arguments))

    async def _counted(self, installed: Installed, call: Any) -> Any:
        """A reader's calls bring its timings."""
        result = await call
        if installed.feeder.timings and installed.gauges.due():
            installed.publish()
        return result

    async def _install(self, job: Job, saved: bytes | None) -> None:
        collective = Collective(f"distinput-{job.id}", self._backend, self._number, self._client.buffers)
        await collective.join(partial(self._meet, asyncio.get_running_loop(), job.id), self._client.timeout)
        feeder = Feeder(job, self._host, collective, self._files)
        coordinator = None
        if self._number == 0:
            coordinator = Coordinator(self._host, feeder, self._journal, saved, self._restarts)
        gauges = Gauges(job.id, f"buffer {self._number}")
        self._jobs[job.id] = Installed(feeder, coordinator, gauges, Board(self._client.workers))

    def _meet(self, loop: asyncio.AbstractEventLoop, job: str, key: Key, share: Share) -> Share:
        """The transport of the default backend. It is called in the collective's thread."""
        if self._number == 0:
            meeting = self._coordinate(job, "all_reduce", key, 0, share)
        else:
            meeting = self._host.deliver(
                "buffer", 0, "coordinate", job, "all_reduce", key, self._number, share
            )
        return asyncio.run_coroutine_threadsafe(meeting, loop).result()
