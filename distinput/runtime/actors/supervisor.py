"""A strategy's workers and buffers: placing them, giving them jobs, and bringing them back when they die."""

import functools
import logging
import operator
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distinput.errors import DistinputError, WorkerError
from distinput.pipeline.core.node import function_name
from distinput.runtime.actors.buffer import DeviceBuffer
from distinput.runtime.actors.collective import DEFAULT_BACKEND
from distinput.runtime.actors.worker import Built, InputWorker
from distinput.runtime.cluster import embedded
from distinput.runtime.metrics import Gauges
from distinput.runtime.protocol.messages import NEVER, Job, Recipe
from distinput.runtime.protocol.schedule import Schedule
from distinput.runtime.settings import Settings
from distinput.runtime.transport.client import RETRY_SECONDS, Call, Cancelled, Client, answers
from distinput.sharding.timetable import Layout

logger = logging.getLogger("distinput")

_PLACING_OPTIONS = {"resources", "num_gpus", "accelerator_type", "label_selector", "placement_group"}
_RESOURCE_OPTIONS = ("num_cpus", "memory", *sorted(_PLACING_OPTIONS))
_MAX_CONCURRENT_CALLS = 100_000
MIN_START_SECONDS = 30.0  # for processes to start and import, however short the timeout for a step

remote_class: Any = functools.cache(ray.remote)


def actor_options(options: dict[str, Any], node: str) -> dict[str, Any]:
    """Ray's options for an actor that sits on `node`, unless the user's `options` place it.

    It takes no CPU slot: trainers that hold them all would wait for ever for its input.
    """
    placed: Any = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
    if _PLACING_OPTIONS & options.keys():
        placed = "DEFAULT" if "placement_group" in options else "SPREAD"
    defaults = {"num_cpus": 0, "scheduling_strategy": placed, "enable_task_events": False}
    # Ray puts an actor that asks for nothing on a random node. A bundle may have no memory to ask for.
    if "placement_group" not in options and not hasattr(
        options.get("scheduling_strategy"), "placement_group"
    ):
        defaults["memory"] = 1
    return defaults | options | {"max_concurrency": _MAX_CONCURRENT_CALLS}


def start_grace(options: dict[str, Any]) -> float:
    """An actor that asks for nothing is sure to be scheduled, so a short timeout is not held against it."""
    return 0.0 if any(map(options.get, (*_RESOURCE_OPTIONS, "scheduling_strategy"))) else MIN_START_SECONDS


def unscheduled(names: Sequence[str], options: dict[str, Any]) -> str:
    asked = {name: options[name] for name in _RESOURCE_OPTIONS if options.get(name)}
    if not asked:
        return f"{', '.join(names)} to start"
    free = {
        name: amount for name, amount in ray.available_resources().items() if not name.startswith("node:")
    }
    return f"{', '.join(names)} to be scheduled. Each asks for {asked}, and the cluster has {free} free"


def new_client(workers: int, buffers: int, timeout: float) -> Client:
    name = f"distinput-{secrets.token_hex(6)}"
    return Client(embedded.address(), name, workers, buffers, timeout, joined=True)


@dataclass(eq=False)
class Member:
    role: str
    number: int
    handle: Any
    max_restarts: float
    life: str = ""
    restarts: int = 0

    def call(self, method: str, *arguments: Any) -> Call:
        return functools.partial(getattr(self.handle, method).remote, *arguments)

    def __str__(self) -> str:
        return f"{self.role} {self.number}"


@dataclass
class _WithSettings:
    """Unpickles as the recipe, once the settings have been adopted."""

    settings: Settings | None
    recipe: Recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Adopted(self.settings), self.recipe), 1)


class _Adopted:
    def __init__(self, settings: Any):
        self.settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings.adopt, (self.settings,)


class Lease:
    """Removes a job when nothing in this process can read it any more."""

    def __init__(self, supervisor: "Supervisor", job: str):
        self._finalizer = weakref.finalize(
            self, supervisor.unwanted.append, job
        )  # Ray must not be called from it.

    def keep(self) -> None:
        """A copy has left this process, so only `close()` can tell when the job is done."""
        self._finalizer.detach()


class Supervisor:
    def __init__(self, client: Client, backend: str, max_restarts: int):
        self.client = client
        self.members: list[Member] = []
        self.unwanted: deque[str] = deque()  # jobs for the supervisor to remove
        self._backend = backend
        self._max_restarts = max_restarts
        self._jobs: dict[str, tuple[Job, Any]] = {}
        self._sources: dict[str, list[str]] = {}
        self._schedules: dict[str, bytes] = {}
        self._threads: list[threading.Thread] = []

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

        lives = self.client.get(
            list(map(self._restore, self.members)), stalled, grace=start_grace(worker_options)
        )
        for member, life in zip(self.members, lives, strict=True):
            member.life = life
        self.client.supervised = True
        for name, work in {"supervisor": self._supervise, "schedules": self._save_schedules}.items():
            self._threads.append(threading.Thread(target=work, name=f"distinput-{name}", daemon=True))
            self._threads[-1].start()

    def install(self, job: Job, recipe: Recipe) -> list[Built | None]:
        """What each worker has built."""
        self.client.check()
        stored = ray.put(_WithSettings(Settings(), recipe))
        self._jobs[job.id] = job, stored
        nodes = () if callable(recipe.source) else recipe.source.walk()
        self._sources[job.id] = [node.describe() for node in nodes if not node.inputs]
        arguments = {"worker": (job, [stored]), "buffer": (job,)}
        stage, grace = "loading the pipeline", MIN_START_SECONDS

        def stalled(late: list[int]) -> str:
            return f"{', '.join(str(self.members[position]) for position in late)}, in {stage}"

        try:
            if callable(recipe.source):
                workers = self.members[: self.client.workers]
                self.client.get([worker.call("load", [stored]) for worker in workers], stalled, grace=grace)
                stage, grace = function_name(recipe.source), 0
            calls = [member.call("install", *arguments[member.role]) for member in self.members]
            return self.client.get(calls, stalled, grace=grace)[: self.client.workers]
        except BaseException:
            self.remove(job.id)
            raise

    def schedule_of(self, job: Job) -> Schedule:
        """This process's copy, which may be a moment behind."""
        return Schedule.of(job, self._schedules.get(job.id))

    def update_schedules(self) -> None:
        """Wait for the copies to catch up, if the actors are still there."""
        if ray.is_initialized():
            with suppress(DistinputError):
                answers([self.client.call("buffer", 0, "saved")()])

    def remove(self, job: str) -> None:
        self._schedules.pop(job, None)
        self._sources.pop(job, None)
        if self._jobs.pop(job, None) and not self.client.failure and ray.is_initialized():
            for member in reversed(self.members):
                member.handle.remove.remote(job)

    def close(self) -> None:
        """The client must have been failed first, so that nothing takes this for a death."""
        members, self.members = self.members, []
        if ray.is_initialized():
            for member in members:
                ray.kill(member.handle)
        for thread in self._threads:
            thread.join()
        self._jobs.clear()
        self.client.handles.clear()

    def _add(
        self, role: str, number: int, actor_class: type, options: dict[str, Any], *arguments: Any
    ) -> None:
        # A member of any other backend's group cannot come back into it.
        restarts = self._max_restarts if role == "worker" or self._backend == DEFAULT_BACKEND else 0
        name = self.client.actor_name(role, number)
        options = options | {"name": name, "max_restarts": restarts}
        handle = remote_class(actor_class).options(**options).remote(self.client, number, *arguments)
        self.client.handles[name] = handle
        self.members.append(Member(role, number, handle, NEVER if restarts < 0 else restarts))

    def _restore(self, member: Member) -> Call:
        def send() -> Any:
            jobs = list(self._jobs.values())
            if member.role == "worker":
                return member.handle.restore.remote(jobs, member.restarts >= member.max_restarts)
            saved = [(job, self._schedules.get(job.id)) for job, _ in jobs]
            return member.handle.restore.remote(saved, member.restarts)

        return send

    def _supervise(self) -> None:
        pending: dict[Any, tuple[Member, Call]] = {}

        def send(member: Member, call: Call) -> None:
            pending[call()] = member, call

        with suppress(RayError, DistinputError):
            for member in self.members:
                send(member, member.call("watch", member.life))
            while not self._has_ended():
                while self.unwanted:
                    self.remove(self.unwanted.popleft())
                for ref in ray.wait(list(pending), timeout=0.1)[0]:
                    member, call = pending.pop(ref)
                    try:
                        answer = ray.get(ref)
                    except ActorUnavailableError:
                        time.sleep(RETRY_SECONDS)
                        send(member, call)
                    except RayActorError as error:
                        self._give_up(member, error)
                    else:
                        send(member, self._follow(member, answer))

    def _save_schedules(self) -> None:
        life, version = "", 0
        with suppress(RayError, DistinputError, Cancelled):
            while not self._has_ended():
                life, version, changed = self.client.ask("changes", life, version, cancelled=self._has_ended)
                self._schedules.update({job: each for job, each in changed.items() if job in self._jobs})

    def _has_ended(self) -> bool:
        return self.client.failure is not None or not ray.is_initialized()

    def _follow(self, member: Member, life: str) -> Call:
        """Act on a member's answer, and return the next call to it."""
        if life != member.life:
            member.life = life
            member.restarts += 1
            limit = "" if member.max_restarts == NEVER else f" of {member.max_restarts}"
            logger.warning(
                "%s died; resuming from what was consumed (restart %d%s).", member, member.restarts, limit
            )
            Gauges(self.client.name, str(member)).record_restarts(member.restarts)
            return self._restore(member)
        # It has been restored. If the first buffer is down and misses this, its own return will do it.
        for job in list(self._jobs):
            self.client.actor("buffer", 0).reset.remote(job, NEVER)
        return member.call("watch", life)

    def _give_up(self, member: Member, error: RayActorError) -> None:
        if self.client.failure:
            return
        buffers = [each.handle for each in self.members if each.role == "buffer" and each is not member]
        reading = ""
        if member.role == "worker":
            files = answers([buffer.file_of.remote(member.number) for buffer in buffers])
            reading = next((f" It was reading {file}." for file in files if file), "")
            if not reading:
                sources = [source for each in list(self._sources.values()) for source in each]
                reading = f" It was reading {' and '.join(dict.fromkeys(sources))}." if sources else ""
        failure = WorkerError(
            f"{member} died, and its {member.max_restarts} restarts are used up.{reading}\n\n{error}"
        )
        answers([buffer.fail.remote(failure) for buffer in buffers])
        self.client.failure = self.client.failure or failure
