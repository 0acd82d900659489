"""The worker actor, which runs shards for a strategy's jobs."""

import asyncio
import gc
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray

from distinput.errors import DataError, DistinputError, StallError
from distinput.nest import Nest
from distinput.pipeline import progress, resume
from distinput.pipeline.core import node
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Pace
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Node, with_seeds, with_seeds_from
from distinput.pipeline.core.seeds import seed_caches
from distinput.runtime.actors.actor import Restartable, returns_errors
from distinput.runtime.actors.building import Builder, Built
from distinput.runtime.actors.heap import keep_freed_memory
from distinput.runtime.actors.peers import Peers
from distinput.runtime.actors.shard import Shard
from distinput.runtime.actors.user_code import HeldUp, UserCodeLock
from distinput.runtime.actors.waiting import RayHost
from distinput.runtime.metrics import Gauges
from distinput.runtime.protocol.messages import POLL_SECONDS, Job, Pull, Pulled, Region
from distinput.runtime.transport.arena import Location
from distinput.runtime.transport.client import Client
from distinput.runtime.transport.shared_memory import SlotPool
from distinput.sharding import planner
from distinput.sharding.context import InputContext
from distinput.sharding.dealer import Dealer, padded_rows
from distinput.sharding.encoding import Encoded
from distinput.sharding.exchanged import Pick
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Layout
from distinput.threads import in_thread

_CHUNK_SECONDS = 0.1  # Making and sending a chunk costs about a millisecond, whatever it holds.
_CHUNK_BYTES = 48 << 20
_LAST_CALL_SECONDS = 10.0
_PATIENCE = 0.9  # of the timeout: a call that another job holds up says so before its caller gives up


class WorkerStatus(NamedTuple):
    stages: dict[int, str | None]  # what each busy shard is in
    file: str | None
    seconds: dict[str, float]
    skipped: int
    nbytes: int


@dataclass
class Installed:
    job: Job
    builder: Builder
    pool: SlotPool
    peers: Peers
    gauges: Gauges
    shards: dict[tuple[int, int], Shard] = field(default_factory=dict)
    stage: str = ""  # of the user code that last ran outside a shard
    # Kept from epoch to epoch, with what their caches hold and what their pace has learnt.
    dealers: dict[int, tuple[Any, Node, Pace]] = field(default_factory=dict)
    # The last answer of each kind that runs user code, with its question. Every rank may ask the same.
    answers: dict[str, tuple[Any, asyncio.Future[Any]]] = field(default_factory=dict)


@returns_errors
class InputWorker(Restartable[Installed]):
    role = "worker"

    def __init__(self, client: Client, number: int):
        super().__init__(client, number)
        self._last_life = False
        self._user_code = UserCodeLock()
        self._stopped: list[threading.Thread] = []  # of removed jobs' shards
        self._collector: asyncio.Task[None] | None = None
        # A shard that runs Python holds up every step of an incoming call by this long.
        sys.setswitchinterval(0.001)
        keep_freed_memory()
        gc.freeze()  # Each full collection would go through all of Ray's modules.

    async def _restore(self, jobs: list[tuple[Job, list[Any], Built | None]], last_life: bool) -> None:
        """Plans are built when they are first needed, where a failure has a reader to go to."""
        self._last_life = last_life
        for job, stored, built in jobs:
            await self._install_once(job.id, partial(self._install, job, stored, built))

    async def load(self, job: Job, stored: list[Any]) -> None:
        """Import what the recipe needs, which may be slow without being stuck."""
        await self._install_once(job.id, partial(self._install, job, stored, None))
        builder = self._jobs[job.id].builder
        await self._as_user(job.id, "the imports", lambda: builder.recipe)

    async def install(self, job: Job, stored: list[Any]) -> Built | None:
        await self._install_once(job.id, partial(self._install, job, stored, None))
        builder = self._jobs[job.id].builder
        if job.layout.method is Method.FUNCTION:
            return await self._as_user(job.id, "the building", builder.describe)
        await self._as_user(job.id, "the imports", builder.build)
        return None

    async def remove(self, job: str) -> None:
        if installed := await self._uninstall(job):
            installed.pool.close()
            for shard in installed.shards.values():
                shard.stop()
                self._stopped.append(shard.thread)
            self._user_code.settings.pop(job, None)
            # A call in progress gets time to end, since the next job may well call the same function.
            grace = min(_LAST_CALL_SECONDS, self._client.timeout / 2)
            asyncio.get_running_loop().call_later(grace, self._user_code.evict, job)
            self._collector = self._collector or asyncio.create_task(self._collect())

    async def pull(self, request: Pull) -> Pulled:
        installed = await self._job(request.job)
        for _, key, reader in request.released:
            installed.pool.release(key, reader)
        if (shard := (request.buffer, request.shard)) not in installed.shards:
            make_dealer = partial(self._make_dealer, installed, request.buffer)
            installed.shards[shard] = Shard(
                installed.job, self._number, installed.pool, installed.peers, self._user_code, make_dealer
            )
        pulled = await installed.shards[shard].pull(request)
        if installed.gauges.due():
            installed.gauges.record_worker(_status(installed))
        return pulled

    async def read(self, job: str, regions: list[Region]) -> list[np.ndarray | None]:
        """For a reader on another node, through the object store."""
        views = map((await self._job(job)).pool.read, regions)
        return [None if view is None else np.frombuffer(view, np.uint8) for view in views]

    async def rows(self, job: str, wanted: list[tuple[Location, Pick]]) -> list[Encoded] | None:
        """For a worker on another node."""
        return (await self._job(job)).peers.serve(wanted)

    async def spec(self, job: str) -> Nest:
        installed = await self._job(job)
        return await self._once(installed, "spec", None, lambda plan: plan.spec)

    async def fit_checkpoint(self, job: str, state: Any, strict: bool) -> Position:
        """For a checkpoint whose pipeline differs from this one in ways that may be allowed."""
        installed = await self._job(job)
        return await self._once(
            installed, "fit", (state, strict), partial(resume.load, state=state, strict=strict)
        )

    async def sources(self, job: str, position: Position) -> dict[str, dict[str, float]]:
        installed = await self._job(job)
        plan = next((plan for _, plan, _ in installed.dealers.values()), installed.builder.plan)
        return progress.sources(plan, position) if plan else {}

    async def status(self, job: str) -> WorkerStatus:
        installed = await self._job(job)
        installed.gauges.record_worker(status := _status(installed))
        if (holder := self._user_code.ahead_of(job)) is None:
            return status
        stages: dict[int, str | None] = dict.fromkeys(status.stages, self._culprit(job, *holder))
        return status._replace(stages=stages, file=status.file if holder[0] == job else None)

    def _culprit(self, job: str, holder: str, thread: int) -> str:
        """The stage of the thread that keeps `job` out of the user's code."""
        stage = None
        if installed := self._jobs.get(holder):
            meters = [
                shard.meter for shard in list(installed.shards.values()) if shard.thread.ident == thread
            ]
            stage = meters[0].current if meters else installed.stage
        return f"{stage or 'the pipeline'} of {'this' if holder == job else 'another'} dataset"

    async def _install(self, job: Job, stored: list[Any], built: Built | None) -> None:
        settings = self._user_code.settings[job.id] = await stored[0]
        context = InputContext(self._client.workers, self._number, job.layout.routes[0].total)
        here = ray.get_runtime_context().get_node_id()
        self._jobs[job.id] = Installed(
            job,
            Builder(settings, stored[1], context, built),
            SlotPool(self._number, here, job.readers, job.buffer_bytes),
            Peers(RayHost(self._client), job.id, self._number, here),
            Gauges(job.id, f"worker {self._number}"),
        )

    async def _collect(self) -> None:
        """A removed job's plan, caches and slots are in reference cycles, which an idle worker would keep."""
        has_ended = True
        while has_ended or self._stopped:
            await asyncio.sleep(POLL_SECONDS)  # Jobs that are removed meanwhile share the collection.
            running = [thread for thread in self._stopped if thread.is_alive()]
            if has_ended or running != self._stopped:
                gc.collect()
            self._stopped, has_ended = running, False
        self._collector = None

    def _as_user(
        self, job: str, stage: str, fn: Callable[[], Any], waits: bool = False
    ) -> asyncio.Future[Any]:
        """Run user code, which may never return, beside the event loop. It `waits` for its turn for ever."""

        installed = self._jobs[job]

        def guarded() -> Any:
            try:
                with self._user_code.held(job, None if waits else _PATIENCE * self._client.timeout):
                    installed.stage = stage
                    return fn()
            except HeldUp as error:
                culprit = self._culprit(job, *error.args)
                raise StallError(f"Waited for worker {self._number}, which is in {culprit}.") from None
            except (SystemExit, KeyboardInterrupt, StopIteration) as error:  # A loop cannot pass these on.
                raise DataError(f"A worker was stopped by {error!r}.\n\n{traceback.format_exc()}") from None

        return asyncio.wrap_future(in_thread(guarded, "user-code"))

    def _plan(self, installed: Installed) -> Node:
        def pause(seconds: float) -> None:
            with self._user_code.released(installed.job.id):
                time.sleep(seconds)

        return installed.builder.rebuild(self._client.timeout, pause)

    def _once(self, installed: Installed, kind: str, question: Any, fn: Callable[[Node], Any]) -> Any:
        """The future of `fn` of the unsharded plan. Only a failure is worked out again."""

        def work() -> Any:
            return fn(planner.rewrite(self._plan(installed), Method.ROWS, node.Shard(0, (1,))))

        asked, answer = installed.answers.get(kind, (None, None))
        if answer is None or asked != question or (answer.done() and answer.exception()):
            # A reader's thread may be asking, for which a stall would be final.
            answer = self._as_user(installed.job.id, "the first element", work, waits=True)
            installed.answers[kind] = question, answer
        return installed.answers[kind][1]

    def _make_dealer(
        self,
        installed: Installed,
        buffer: int,
        layout: Layout,
        shard: int,
        seeds: tuple[int, ...],
        meter: Meter,
        budget: int,
    ) -> Dealer:
        key = (layout.method, layout.weights, seeds)
        if installed.dealers.get(shard, [None])[0] != key:
            plan = installed.builder.plan
            if plan is None:
                with meter.stage("building its pipeline again"):
                    plan = self._plan(installed)
            if layout.method is Method.FUNCTION:
                seed_caches(plan := with_seeds_from(plan, seeds[0]), 0)
            else:
                plan = planner.rewrite(
                    with_seeds(plan, seeds), layout.method, node.Shard(shard, layout.weights)
                )
            pace = Pace(
                _CHUNK_SECONDS,
                nbytes=min(_CHUNK_BYTES, budget // 4),
                most=1 if installed.job.depth else MAX_BLOCK_ROWS,
            )
            installed.dealers[shard] = key, plan, pace
        _, plan, pace = installed.dealers[shard]
        if self._last_life:  # If this file kills the worker, the error can name it.
            meter.on_open = lambda file: self._note(buffer, file)
        route = layout.routes[shard]
        max_rows = padded_rows(plan.batch_axes, route) if installed.job.pads else None
        return Dealer(plan, route, meter, pace, installed.builder.recipe.counter, max_rows or math.inf)

    def _note(self, buffer: int, file: str) -> None:
        with suppress(DistinputError):  # The strategy is closing, so no error will need the name.
            self._client.get([self._client.call("buffer", buffer, "note_file", self._number, file)])


def _status(installed: Installed) -> WorkerStatus:
    shards = installed.shards
    seconds: dict[str, float] = {}
    for shard in shards.values():
        for stage, spent in shard.meter.so_far().items():
            seconds[stage] = seconds.get(stage, 0) + spent
    return WorkerStatus(
        {number: shard.meter.current for (_, number), shard in shards.items() if not shard.waiting},
        next((shard.meter.file for shard in shards.values() if shard.meter.file and not shard.waiting), None),
        seconds,
        sum(shard.skipped for shard in shards.values()),
        sum(shard.outbox.nbytes for shard in shards.values()),
    )
