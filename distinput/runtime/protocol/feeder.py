"""One job's work in one buffer: pulling from its shards, agreeing with the other buffers, serving readers."""

import traceback
from collections import defaultdict
from collections.abc import Coroutine
from functools import partial
from typing import Any, NamedTuple

from distinput.errors import DistinputError
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.protocol.agreement import Agreement, Group
from distinput.runtime.protocol.host import Gone, Host, Unreachable
from distinput.runtime.protocol.hub import Superseded
from distinput.runtime.protocol.messages import (
    NEVER,
    POLL_SECONDS,
    Ending,
    Fetch,
    Job,
    Missing,
    News,
    Order,
    Pull,
    Reader,
    Release,
    Report,
    Served,
    Timing,
    linger,
)
from distinput.runtime.protocol.timeline import Timeline

_KEEP_ALIVE_SECONDS = 60.0  # GLOO gives up on an all-reduce after half an hour.


class BufferStatus(NamedTuple):
    awaited_shards: list[int]
    awaited_readers: list[Reader]
    timings: dict[Reader | None, Timing]
    reached: Position | None


class Feeder:
    def __init__(self, job: Job, host: Host, group: Group, files: dict[int, str]):
        self.timeline = Timeline(job, group.rank)
        self.changed = host.signal()
        self.timings: dict[Reader | None, Timing] = defaultdict(Timing)
        self.failure: DistinputError | None = None
        self._reached: tuple[int, Position] | None = None  # by the reader that is furthest on
        self._job = job
        self._host = host
        self._group = group
        self._agreement = Agreement(group)
        self._files = files  # what each worker was last known to read
        self._released: dict[int, list[Release]] = defaultdict(list)
        self._pulling: set[int] = set()  # shards that have had an order, and so must be told of later ones
        self._full: set[int] = set()  # shards that have no room
        self._rounds = 0  # in this incarnation
        self.spawn(self._agree())

    def fail(self, error: DistinputError) -> None:
        self.failure = self.failure or error
        self.timeline.obey(Order(self.timeline.order.incarnation))
        self.changed.notify()

    def hear(self, news: News, order: Order | None) -> None:
        """From the coordinator. Messages may come late, twice or out of order."""
        self.timeline.hear(news)
        if order and order.incarnation > self.timeline.order.incarnation and not self.failure:
            self.timeline.obey(order)
            self._rounds = 0
            for shard in set(self.timeline.awaited_shards()) - self._pulling:
                self._pulling.add(shard)
                self.spawn(self._pull(shard))
        self.changed.notify()

    def record(self, reader: Reader | None, report: Report) -> None:
        self.timings[reader] = self.timings[reader].plus(report.timing)
        reached = filter(None, (self._reached, report.reached))
        self._reached = max(reached, key=lambda each: (each[0], each[1].step), default=None)

    async def fetch(
        self, request: Fetch, released: list[Release], report: Report
    ) -> Served | Missing | Ending | None:
        """`None` if the reader wanted no step, or if its step is not there yet."""
        for release in released:
            self._released[release[0]].append(release)
        self.record(request.reader, report)
        self.timeline.move(request.reader, request.iteration, request.consumed)
        self.changed.notify()
        if (step := request.step) is None:
            return None
        answer = await self.changed.until(
            lambda: self.failure or self.timeline.answer(request, step), POLL_SECONDS
        )
        if isinstance(answer, DistinputError):
            raise answer
        return answer

    def status(self) -> BufferStatus:
        shards = set(self.timeline.awaited_shards())
        readers = self.timeline.slowest_readers() if shards & self._full or self.timeline.is_clogged() else []
        return BufferStatus(
            sorted(shards - self._full), readers, dict(self.timings), self._reached and self._reached[1]
        )

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        """Nobody awaits `work`, so an error in it fails the job on every buffer, and readers hear of it."""

        async def guarded() -> None:
            try:
                await work
                return
            except Gone:
                return  # The supervisor is about to fail every job, and knows the cause.
            except DistinputError as error:
                failure = error
            except Exception as error:
                failure = DistinputError(
                    f"buffer {self._group.rank} failed: {error}\n\n{traceback.format_exc()}"
                )
            if not self.failure:
                self.fail(failure)
                for number in set(range(self._host.buffers)) - {self._group.rank}:
                    self.spawn(self._host.deliver("buffer", number, "fail_job", self._job.id, failure))

        self._host.spawn(guarded())

    async def _pull(self, shard: int) -> None:
        """Keeps one request with the shard's worker, and the worker told of what may be dropped."""
        timeline, worker, order = self.timeline, shard % self._host.workers, None
        while not self.failure:
            begins = order is not timeline.order and timeline.current and shard in timeline.current.chunks
            order, (runs, held) = timeline.order, timeline.held(shard)
            request = Pull(
                self._job.id,
                timeline.group,
                shard,
                order.incarnation,
                order if begins else None,
                runs,
                self._released.pop(worker, []),
                timeline.terms(),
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
            self.changed.notify()
            if pulled.waiting:
                await self.changed.until(partial(self._may_go_on, request, order, held + len(pulled.chunks)))

    async def _ask(self, worker: int, request: Pull, order: Order) -> Any:
        """The worker's reply, or `None` once there is a new order."""
        replies = []

        async def ask() -> None:
            try:
                replies.append(await self._host.call("worker", worker, "pull", request))
                self.changed.notify()
            except Unreachable:  # Chunks may have been lost with the reply, so all must start again.
                if self.timeline.order is order:
                    await self._host.deliver("worker", worker, "ready")
                    await self._host.deliver(
                        "buffer", 0, "coordinate", self._job.id, "reset", order.incarnation
                    )

        self.spawn(ask())
        await self.changed.until(lambda: replies or self.timeline.order is not order)
        return replies[0] if self.timeline.order is order else None

    def _may_go_on(self, request: Pull, order: Order, held: int) -> bool:
        """Whether a shard that is waiting could go on if it were asked again."""
        now, then = self.timeline.terms(), request.terms
        if self.timeline.order is not order or now.begun != then.begun or now.stops != then.stops:
            return True
        return request.shard in self._full and (self.timeline.held(request.shard)[1] < held or now != then)

    async def _agree(self) -> None:
        keep_alive = None if self._group.can_give_up else _KEEP_ALIVE_SECONDS
        try:
            while True:
                await self.changed.until(lambda: self.failure or self.timeline.can_agree(), keep_alive)
                if self.failure:
                    break
                await self._round()
            if not self._group.can_give_up:
                await self._agreement.say_goodbye()
        finally:
            self._group.leave()

    async def _round(self) -> None:
        timeline = self.timeline
        order, track = timeline.order, timeline.current if timeline.can_agree() else None
        frontier, left_at = (track.frontier, timeline.left_at(track.iteration)) if track else (NEVER, NEVER)
        try:
            await self._agreement.round(order.incarnation, track, left_at)
        except Superseded:
            await self.changed.until(lambda: timeline.order is not order)
        timeline.after_round()
        self.changed.notify()
        self._rounds += 1

        def is_worth_a_round() -> bool:
            if track is None or track is not timeline.current or timeline.must_end():
                return True
            return bool(self._full) or frontier == NEVER or track.frontier > frontier

        # The next round waits for new chunks. Without this pause, each shard's message would set off a round
        # among all buffers, and messages would grow with the square of the workers.
        await self.changed.until(is_worth_a_round, linger(self._rounds) / 2)
