"""One job's work in one buffer: pulling from its shards, and agreeing with the other buffers."""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Coroutine
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from ray.exceptions import ActorUnavailableError, RayActorError

from distinput.errors import DistinputError
from distinput.runtime.actors.collective import Collective
from distinput.runtime.actors.waiting import Superseded
from distinput.runtime.metrics import Gauges
from distinput.runtime.protocol.agreement import agree, say_goodbye
from distinput.runtime.protocol.messages import (
    NEVER,
    POLL_SECONDS,
    Fetch,
    Job,
    Missing,
    Order,
    Pull,
    Pulled,
    Reader,
    Release,
    Served,
    Stop,
    Timing,
    linger,
)
from distinput.runtime.protocol.schedule import name_of
from distinput.runtime.protocol.timeline import Timeline
from distinput.runtime.transport.client import Call, Cancelled, Client, raised

_KEEP_ALIVE_SECONDS = 60.0  # GLOO gives up on an all-reduce after half an hour.
_MAX_HEAD_START_SECONDS = 0.005


class BufferStatus(NamedTuple):
    awaited_shards: list[int]
    awaited_readers: list[Reader]
    timings: dict[Reader | None, Timing]


class Feeder:
    def __init__(self, job: Job, client: Client, collective: Collective, files: dict[int, str]):
        self.timeline = Timeline(job, collective.rank)
        self._job = job
        self._client = client
        self._collective = collective
        self._files = files
        self._changed = self.timeline.changed
        self._timings: dict[Reader | None, Timing] = defaultdict(Timing)
        self._released: dict[int, list[Release]] = defaultdict(list)
        self._pullers: dict[int, asyncio.Task[None]] = {}
        self._full: set[int] = set()  # shards that have no room
        self._gauges = Gauges(job.id, f"buffer {collective.rank}")
        self._ordered_at = 0.0
        self._failure: DistinputError | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        self._spawn(self._agree())

    def fail(self, error: DistinputError) -> None:
        self._failure = self._failure or error
        for puller in self._pullers.values():
            puller.cancel()
        self.timeline.obey(Order(self.timeline.order.incarnation))

    def obey(self, order: Order) -> None:
        if order.incarnation > self.timeline.order.incarnation and not self._failure:
            self.timeline.obey(order)
            self._ordered_at = monotonic()
            for shard in set(self.timeline.awaited_shards()) - self._pullers.keys():
                self._pullers[shard] = self._spawn(self._pull(shard))

    def tell(self, call: Call) -> None:
        self._spawn(self._client.deliver(call))

    def record(self, reader: Reader | None, timing: Timing) -> None:
        self._timings[reader] = self._timings[reader].plus(timing)
        if self._gauges.due():
            self._publish()

    async def fetch(
        self, request: Fetch, released: list[Release], timing: Timing
    ) -> Served | Missing | Stop | None:
        for release in released:
            self._released[release[0]].append(release)
        self.record(request.reader, timing)
        self.timeline.move(request.reader, request.iteration, request.consumed)
        if (step := request.step) is None:
            return None
        answer = await self._changed.until(
            lambda: self._failure or self.timeline.answer(request, step), POLL_SECONDS
        )
        return raised(answer)

    def status(self) -> BufferStatus:
        self._publish()
        shards = set(self.timeline.awaited_shards())
        readers = self.timeline.slowest_readers() if shards & self._full or self.timeline.is_clogged() else []
        return BufferStatus(sorted(shards - self._full), readers, dict(self._timings))

    def _publish(self) -> None:
        for reader, timing in self._timings.items():
            self._gauges.record_reader(name_of(reader, self._job.readers), timing)

    async def _pull(self, shard: int) -> None:
        """Keeps one request with the shard's worker, and the worker told of what may be dropped."""
        timeline, worker, order = self.timeline, shard % self._client.workers, None
        while True:
            begins = order is not timeline.order and timeline.current and shard in timeline.current.chunks
            order, (runs, held) = timeline.order, timeline.held(shard)
            released, terms = self._released.pop(worker, []), timeline.terms()
            request = Pull(
                self._job.id,
                timeline.group,
                shard,
                order.incarnation,
                order if begins else None,
                runs,
                released,
                terms,
            )
            self._full.discard(shard)
            if (pulled := await self._ask(worker, request, order)) is None:
                continue
            if pulled.file:
                self._files[worker] = pulled.file
            if pulled.full:
                self._full.add(shard)
            for chunk in pulled.chunks:
                if (track := timeline.track(chunk.iteration)) and not track.ending:
                    track.add(shard, chunk)
            self._changed.notify()
            if pulled.waiting:
                await self._rest(request, order, held + len(pulled.chunks))

    async def _ask(self, worker: int, request: Pull, order: Order) -> Pulled | None:
        """The worker's reply, or `None` once there is a new order."""

        def wake(reply: asyncio.Future[Any]) -> None:
            reply.exception()  # A superseded pull's error is of no interest, and asyncio would log it.
            self._changed.notify()

        def replaced() -> bool:
            return self.timeline.order is not order

        reply = asyncio.ensure_future(self._client.call("worker", worker, "pull", request)())
        reply.add_done_callback(wake)
        await self._changed.until(lambda: reply.done() or replaced())
        try:
            return None if replaced() else raised(reply.result())
        except ActorUnavailableError:  # Chunks may have gone with the reply, so all must start again.
            await self._client.deliver(self._client.call("worker", worker, "ready"))
            await self._client.deliver(
                self._client.call("buffer", 0, "reset", self._job.id, order.incarnation)
            )
            await self._changed.until(replaced)
            return None

    async def _rest(self, request: Pull, order: Order, held: int) -> None:
        """Until a shard that is waiting can go on."""
        start = monotonic()
        await self._changed.until(partial(self._has_news, request, order, held))
        # It is ahead, so the reader that has woken it gets the processor first.
        head_start = min((monotonic() - start) / 4, _MAX_HEAD_START_SECONDS)
        if head_start > 0.001:  # The loop's timers are no finer.
            await self._changed.until(lambda: self.timeline.order is not order, head_start)

    def _has_news(self, request: Pull, order: Order, held: int) -> bool:
        """Whether a shard that is waiting could go on if it were asked again."""
        now, then = self.timeline.terms(), request.terms
        if self.timeline.order is not order or now.begun != then.begun or now.stops != then.stops:
            return True
        return request.shard in self._full and (self.timeline.held(request.shard)[1] < held or now != then)

    async def _agree(self) -> None:
        keep_alive = None if self._collective.can_give_up else _KEEP_ALIVE_SECONDS
        try:
            while True:
                await self._changed.until(lambda: self._failure or self.timeline.can_agree(), keep_alive)
                if self._failure:
                    break
                await self._round()
            if not self._collective.can_give_up:
                await say_goodbye(self._collective)
        finally:
            self._collective.leave()

    async def _round(self) -> None:
        timeline = self.timeline
        order, track = timeline.order, timeline.current if timeline.can_agree() else None
        frontier = track.frontier if track else NEVER
        try:
            await agree(
                self._collective,
                order.incarnation,
                track,
                timeline.left_at(track.iteration) if track else NEVER,
            )
        except Superseded:
            await self._changed.until(lambda: timeline.order is not order)
        timeline.after_round()

        def is_worth_a_round() -> bool:
            if track is None or track is not timeline.current or timeline.must_end():
                return True
            return bool(self._full) or frontier == NEVER or track.frontier > frontier

        # Or there would be a round for each shard that sends, and so messages by the square.
        await self._changed.until(is_worth_a_round, linger(self._ordered_at) / 2)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await work
            except (RayActorError, DistinputError, Cancelled):
                pass  # The driver is about to close or fail the job.
            except Exception as error:
                group = self._collective.rank
                self.fail(DistinputError(f"buffer {group} failed: {error}\n\n{traceback.format_exc()}"))

        task = asyncio.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
