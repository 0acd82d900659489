"""A strategy's workers and buffers: starting them, giving them jobs, and a thread that brings them back."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray

from distinput.errors import DistinputError, WorkerError
from distinput.pipeline.core.node import function_name
from distinput.runtime.actors.buffer import DeviceBuffer
from distinput.runtime.actors.building import Built
from distinput.runtime.actors.collective import DEFAULT_BACKEND
from distinput.runtime.actors.placement import (
    MIN_START_SECONDS,
    actor_options,
    remote_class,
    start_grace,
    unscheduled,
)
from distinput.runtime.actors.waiting import RayHost
from distinput.runtime.actors.worker import InputWorker
from distinput.runtime.cluster import embedded
from distinput.runtime.metrics import Gauges
from distinput.runtime.protocol.messages import NEVER, Job, Recipe
from distinput.runtime.protocol.recovery import Installed, Member, Recovery
from distinput.runtime.protocol.schedule import Schedule
from distinput.runtime.settings import Settings
from distinput.runtime.transport.client import ANSWER_SECONDS, Call, Client, answers
from distinput.sharding.timetable import Layout

logger = logging.getLogger("distinput")


def new_client(workers: int, buffers: int, timeout: float) -> Client:
    name = f"distinput-{secrets.token_hex(6)}"
    return Client(embedded.address(), name, workers, buffers, timeout, joined=True)


class Supervisor:
    def __init__(self, client: Client, backend: str, max_restarts: int):
        self.client = client
        self._backend = backend
        self._max_restarts = NEVER if max_restarts < 0 else max_restarts
        self._host = RayHost(client)
        self._recovery = Recovery(self._host, self._report_restart)
        self.members = self._recovery.members
        self._handles: dict[Member, Any] = {}
        self._sources: dict[str, list[str]] = {}  # of each job, to say what a dead worker was reading
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run()), name="distinput-supervisor", daemon=True
        )

    def start(self, layout: Layout, nodes: Sequence[str], worker_options: dict[str, Any]) -> None:
        """`nodes` has each replica's node."""
        for route in layout.routes:
            self._add(
                "worker", route.shard, InputWorker, actor_options(worker_options, nodes[route.replicas[0]])
            )
        for group in range(self.client.buffers):
            options = actor_options({}, nodes[layout.replicas_of(group)[0]])
            self._add("buffer", group, DeviceBuffer, options, self._backend)

        def stalled(positions: list[int]) -> str:
            late = [self.members[position] for position in positions]
            workers = [str(member) for member in late if member.role == "worker"]
            return unscheduled(workers, worker_options) if workers else unscheduled(list(map(str, late)), {})

        calls = [
            self._call(each, "restore", *self._recovery.restore_arguments(each)) for each in self.members
        ]
        lives = self.client.get(calls, stalled, grace=start_grace(worker_options))
        for member, life in zip(self.members, lives, strict=True):
            member.life = life
        self.client.supervised = True
        self._thread.start()
        self._loop.result()

    def install(self, job: Job, recipe: Recipe) -> list[Built | None]:
        """What each worker has built."""
        self.client.check()
        stored = [ray.put(Settings()), ray.put(recipe)]
        installed = self._recovery.jobs[job.id] = Installed(job, stored)
        nodes = () if callable(recipe.source) else recipe.source.walk()
        self._sources[job.id] = [node.describe() for node in nodes if not node.inputs]
        arguments = {"worker": (job, stored), "buffer": (job,)}
        stage, grace = "loading the pipeline", MIN_START_SECONDS

        def stalled(late: list[int]) -> str:
            return f"{', '.join(str(self.members[position]) for position in late)}, in {stage}"

        try:
            if callable(recipe.source):
                workers = self.members[: self.client.workers]
                self.client.get(
                    [self._call(each, "load", job, stored) for each in workers], stalled, grace=grace
                )
                stage, grace = function_name(recipe.source), 0
            calls = [self._call(member, "install", *arguments[member.role]) for member in self.members]
            installed.built = built = self.client.get(calls, stalled, grace=grace)[: self.client.workers]
            return built
        except BaseException:
            self.remove(job.id)
            raise

    def schedule_of(self, job: Job) -> Schedule:
        """This process's copy, which may be a moment behind."""
        installed = self._recovery.jobs.get(job.id)
        return Schedule.of(job, installed.schedule if installed else None)

    def update_schedules(self) -> None:
        """Wait for the copies to catch up, if the actors are still there."""
        if ray.is_initialized() and not self.client.failure:
            try:
                answers([self.client.call("buffer", 0, "saved")()])
            except DistinputError:
                return  # The actors have just gone, and the copies are all that there is.

    def remove(self, job: str) -> None:
        self._sources.pop(job, None)
        if self._recovery.jobs.pop(job, None) and not self.client.failure and ray.is_initialized():
            for member in reversed(self.members):
                self._call(member, "remove", job)()

    def soon(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have the supervisor's thread do `work`. Unlike a call to Ray, this is safe in a finalizer."""
        if not self._closing.is_set():
            self._loop.result().call_soon_threadsafe(lambda: self._host.spawn(work()))

    def close(self) -> None:
        """The client must have been failed first, so that nothing takes this for a death."""
        if ray.is_initialized():
            for handle in self._handles.values():
                ray.kill(handle)
        if self._thread.is_alive():
            self._loop.result().call_soon_threadsafe(self._closing.set)
            self._thread.join()
        self.members.clear()
        self._handles.clear()
        self.client.handles.clear()
        for installed in self._recovery.jobs.values():
            installed.recipe, installed.built = None, ()  # The schedule stays, for `state_dict()`.

    def _add(
        self, role: str, number: int, actor_class: type, options: dict[str, Any], *arguments: Any
    ) -> None:
        # A member of any other backend's group cannot come back into it.
        is_restorable = role == "worker" or self._backend == DEFAULT_BACKEND
        member = Member(role, number, self._max_restarts if is_restorable else 0)
        name = self.client.actor_name(role, number)
        # Ray would count all deaths, so the limit is kept here.
        remote = remote_class(actor_class).options(**options, name=name, max_restarts=-1)
        self._handles[member] = self.client.handles[name] = remote.remote(self.client, number, *arguments)
        self.members.append(member)

    def _call(self, member: Member, method: str, *arguments: Any) -> Call:
        return partial(getattr(self._handles[member], method).remote, *arguments)

    async def _run(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        for work in (self._recovery.copy_schedules(), *map(self._supervise, self.members)):
            self._host.spawn(self._guarded(work))
        await self._closing.wait()
        # Ray must have answered every call before it shuts down.
        if self._host.tasks and ray.is_initialized():
            await asyncio.wait(self._host.tasks, timeout=ANSWER_SECONDS)

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        """Without the supervisor, the next death would be a hang. So its own failure is everybody's."""
        try:
            await work
        except Exception as error:
            self._fail(WorkerError(f"The actors can no longer be supervised: {error!r}"))

    async def _supervise(self, member: Member) -> None:
        await self._recovery.supervise(member)
        self._give_up(member)

    def _report_restart(self, member: Member) -> None:
        limit = "" if member.max_restarts == NEVER else f" of {member.max_restarts}"
        logger.warning(
            "%s died; resuming from what was consumed (restart %d%s).", member, member.streak, limit
        )
        Gauges(self.client.name, str(member)).record_restarts(member.restarts)

    def _give_up(self, member: Member) -> None:
        if self.client.failure or not ray.is_initialized():
            return
        reading = ""
        if member.role == "worker":
            files = list(filter(None, self._tell_buffers("file_of", member.number)))[:1]
            sources = files or [source for each in list(self._sources.values()) for source in each]
            reading = f" It was reading {' and '.join(dict.fromkeys(sources))}." if sources else ""
        used_up = f"its {member.max_restarts} restarts are used up" + " without progress" * bool(
            member.max_restarts
        )
        self._fail(WorkerError(f"{member} died, and {used_up}.{reading}\n\n{member.cause}"))
        if member.role == "worker":  # A buffer stays, to tell readers why.
            ray.kill(self._handles[member])

    def _fail(self, failure: WorkerError) -> None:
        if not self.client.failure and ray.is_initialized():
            self._tell_buffers("fail", failure)
        self.client.failure = self.client.failure or failure

    def _tell_buffers(self, method: str, argument: Any) -> list[Any]:
        return answers(
            [self._call(each, method, argument)() for each in self.members if each.role == "buffer"]
        )
