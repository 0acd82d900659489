"""One job in one buffer: pulling from its lanes, agreeing with the other buffers, and serving its readers."""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ray.exceptions import ActorUnavailableError, RayActorError

from distinput.errors import DistinputError
from distinput.runtime.agreement import agree, say_goodbye
from distinput.runtime.collective import Collective
from distinput.runtime.link import Call, Cancelled, Link, raised
from distinput.runtime.messages import (
    NEVER,
    POLL_SECONDS,
    Fetch,
    Job,
    Missing,
    News,
    Order,
    Pull,
    Reader,
    Release,
    Served,
    Stop,
    Terms,
    Timing,
    identity,
)
from distinput.runtime.metrics import Gauges
from distinput.runtime.track import Track
from distinput.runtime.waiting import Signal, Superseded

_MAX_ROUNDS = 4096  # bounds what a buffer with no data keeps for a reader that has paused
_KEEP_ALIVE_SECONDS = 60.0  # GLOO gives up on an all-reduce after half an hour.


class BufferStatus(NamedTuple):
    awaited_lanes: list[int]
    awaited_readers: list[Reader]
    timings: dict[Reader | None, Timing]


class Feeder:
    def __init__(self, job: Job, link: Link, collective: Collective, files: dict[int, str]):
        self.job = job
        self.order = Order(0)
        self.changed = Signal()
        self.tracks: dict[int, Track] = {}
        self._link = link
        self._collective = collective
        self._group = collective.rank
        self._files = files
        self._news = News()
        self._agreeing: Track | None = None
        self._cursors: dict[Reader | None, tuple[int, int]] = {}
        self._timings: dict[Reader | None, Timing] = defaultdict(Timing)
        self._released: dict[int, list[Release]] = defaultdict(list)
        self._pullers: dict[int, asyncio.Task[None]] = {}
        self._full: dict[int, bool] = {}
        self._gauges = Gauges(job.id, f"buffer {self._group}")
        self._failure: DistinputError | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._agree())

    def fail(self, error: DistinputError) -> None:
        self._failure = self._failure or error
        for puller in self._pullers.values():
            puller.cancel()
        self.tracks, self._agreeing = {}, None
        self.changed.notify()

    def obey(self, order: Order) -> None:
        if order.incarnation <= self.order.incarnation or self._failure:
            return
        self.order, self._agreeing = order, None
        # Earlier turns stay for readers that are a few steps behind.
        self.tracks = {
            turn: track for turn, track in self.tracks.items() if order.layout and turn < order.turn
        }
        if order.layout and order.start and order.position:
            track = Track(order.turn, identity(order.start), order.layout, self._group, order.position.step)
            self._agreeing = self.tracks[order.turn] = track
            for lane in track.chunks.keys() - self._pullers.keys():
                self._pullers[lane] = self._spawn(self._pull(lane))
        self.changed.notify()

    def hear(self, news: News) -> None:
        if news.version > self._news.version:
            self._news = news
            self._trim()

    def tell(self, call: Call) -> None:
        self._spawn(self._link.deliver(call))

    def record(self, reader: Reader | None, timing: Timing) -> None:
        self._timings[reader] = self._timings[reader].plus(timing)
        if self._gauges.due():
            for each, total in self._timings.items():
                self._gauges.record_reader(f"replica {each[0]}" if each else "driver", total)

    def busy_before(self, turn: int) -> bool:
        """Whether a new order would cut off an earlier turn that somebody may still be reading."""
        track = self._agreeing
        return track is not None and track.turn < turn and track.ending is None and not self._failure

    async def fetch(self, request: Fetch) -> Served | Missing | Stop | None:
        self._cursors[request.reader] = max(
            self._cursors.get(request.reader, (0, 0)), (request.turn, request.consumed)
        )
        for release in request.released:
            self._released[release[0]].append(release)
        self.record(request.reader, request.timing)
        self._trim()
        answer = None

        def answered() -> bool:
            nonlocal answer
            answer = self._answer(request)
            return answer is not None

        if request.step is not None:
            await self.changed.until(answered, POLL_SECONDS)
        return answer

    def status(self) -> BufferStatus:
        track = self._agreeing
        lanes = [lane for lane, edge in track.frontiers.items() if edge <= track.released] if track else []
        readers: list[Reader] = []
        if any(self._full.get(lane) for lane in lanes) or (track and len(track.rounds) >= _MAX_ROUNDS):
            cursors = {
                reader: self._cursor(reader)
                for each in self.tracks.values()
                for reader in self._readers(each)
            }
            readers = [reader for reader, cursor in cursors.items() if cursor == min(cursors.values())]
        return BufferStatus(
            [lane for lane in lanes if not self._full.get(lane)], readers, dict(self._timings)
        )

    def _answer(self, request: Fetch) -> Served | Missing | Stop | None:
        assert request.step is not None
        if self._failure:
            raise self._failure
        if self.order.incarnation < request.incarnation:
            return None
        stop = self._news.stop(request.turn)
        track = self.tracks.get(request.turn)
        if track is None and self._agreeing and self._goes_on and request.turn > self._agreeing.turn:
            start = self._agreeing.start
            if request.start == start._replace(
                epoch=start.epoch + request.turn - self._agreeing.turn, step=0, layout=None
            ):
                return None
        if stop and request.step >= stop.step:
            ending = track.ending if track and request.step >= track.first else None
            if not (track and ending) or ending.left or track.totals(request.step, int(ending.step))[0].any():
                return stop
            stop = None  # Nothing but the end was left.
        if track is None or track.start != request.start or request.step < track.first:
            return Missing(self.order.incarnation)
        if request.step < track.released or (track.ending and not track.ending.left):
            replica = request.reader and request.reader[0]
            served = track.serve(
                request.step, stop.step if stop else NEVER, replica, self.job.buffer_bytes * 3 // 8
            )
            return served._replace(ending=None) if served.ending and served.ending.left else served
        return None if track.ending or track.turn >= self.order.turn else Missing(self.order.incarnation)

    @property
    def _goes_on(self) -> bool:
        return self.job.reads_ahead and self.order.layout == self.job.layout

    def _track(self, turn: int) -> Track | None:
        """The track of a turn in this incarnation, unless every reader is past it."""
        if self._agreeing and turn >= self._agreeing.turn:
            for later in range(self._agreeing.turn + 1, turn + 1):
                if later not in self.tracks:
                    start = self.tracks[later - 1].start.next_epoch()
                    self.tracks[later] = Track(later, start, self.job.layout, self._group, 0)
        return self.tracks.get(turn)

    def _readers(self, track: Track) -> list[Reader]:
        replicas = track.layout.replicas_of(self._group)
        return [(replica, reader) for replica in replicas for reader in range(self.job.readers)]

    def _cursor(self, reader: Reader) -> tuple[int, int]:
        return max(self._cursors.get(reader, (0, 0)), self._cursors.get(None, (0, 0)))

    def _left_at(self, turn: int) -> float:
        return stop.step if (stop := self._news.stop(turn)) else NEVER

    def _trim(self) -> None:
        for turn, track in list(self.tracks.items()):
            slowest = min(map(self._cursor, self._readers(track)), default=(NEVER, 0))
            passed = slowest[0] > turn
            # A turn that is only old waits for its readers' next fetch, which says which slots are free.
            stop = self._news.stops.get(turn)
            track.trim(
                NEVER if passed else slowest[1] if slowest[0] == turn else 0, stop.step if stop else NEVER
            )
            if passed and track is not self._agreeing and (track.ending or turn < self.order.turn):
                del self.tracks[turn]
        self.changed.notify()

    async def _pull(self, lane: int) -> None:
        """Keeps one request with the lane's worker, and the worker told of what may be dropped."""
        number = lane % self._link.workers
        order = None
        while True:
            begins = order is not self.order and self._agreeing is not None and lane in self._agreeing.chunks
            order = self.order
            request = Pull(
                self.job.id,
                self._group,
                lane,
                order.incarnation,
                order if begins else None,
                [
                    (run[0].id, run[-1].id)
                    for track in self.tracks.values()
                    if (run := track.chunks.get(lane))
                ],
                self._released.pop(number, []),
                self._terms(),
            )
            held, self._full[lane] = self._held(lane), False
            reply = asyncio.wrap_future(self._link.actor("worker", number).pull.remote(request).future())
            reply.add_done_callback(self._wake)
            await self.changed.until(partial(self._replied, reply, order))
            if self.order is not order:
                continue
            try:
                pulled = raised(reply.result())
            except ActorUnavailableError:  # Chunks may have gone with the reply, so all must start again.
                await self._link.deliver(self._link.call("worker", number, "ready"))
                await self._link.deliver(
                    self._link.call("buffer", 0, "reset", self.job.id, order.incarnation)
                )
                await self.changed.until(partial(self._replaced, order))
                continue
            if pulled.file:
                self._files[number] = pulled.file
            self._full[lane] = pulled.full
            for chunk in pulled.chunks:
                if (track := self._track(chunk.turn)) and not track.ending:
                    track.add(lane, chunk)
            self.changed.notify()
            if pulled.waiting:  # Asking again helps only once a chunk has gone, or the terms have changed.
                held += len(pulled.chunks)
                await self.changed.until(partial(self._has_news, request, order, held, pulled.full))

    def _wake(self, reply: asyncio.Future[Any]) -> None:
        reply.exception()  # A superseded pull's error is of no interest, and asyncio would log it.
        self.changed.notify()

    def _replaced(self, order: Order) -> bool:
        return self.order is not order

    def _replied(self, reply: asyncio.Future[Any], order: Order) -> bool:
        return reply.done() or self.order is not order

    def _has_news(self, request: Pull, order: Order, held: int, full: bool) -> bool:
        terms = self._terms()
        if self.order is not order or (terms.begun, terms.stops) != (
            request.terms.begun,
            request.terms.stops,
        ):
            return True
        return full and (self._held(request.lane) < held or terms.first != request.terms.first)

    def _held(self, lane: int) -> int:
        return sum(len(track.chunks.get(lane, ())) for track in self.tracks.values())

    def _terms(self) -> Terms:
        first = self._agreeing.turn if self._agreeing else NEVER
        return Terms(first, self._news.begun, {turn: stop.step for turn, stop in self._news.stops.items()})

    async def _agree(self) -> None:
        collective = self._collective
        try:
            while not self._failure:
                await self.changed.until(
                    self._can_agree, None if collective.can_give_up else _KEEP_ALIVE_SECONDS
                )
                order, track = self.order, self._agreeing if self._can_agree() else None
                if self._failure:
                    break
                try:
                    await agree(
                        collective, order.incarnation, track, self._left_at(track.turn) if track else NEVER
                    )
                except Superseded:
                    await self.changed.until(lambda: self.order is not order or self._failure)  # noqa: B023
                if track and track.ending and track is self._agreeing:
                    self._agreeing = self._track(track.turn + 1) if self._goes_on else None
                self._trim()
            if not collective.can_give_up:
                await say_goodbye(collective)
        finally:
            collective.leave()

    def _can_agree(self) -> bool:
        track = self._agreeing
        if self._failure or track is None:
            return bool(self._failure)
        has_steps = track.frontier > track.released and len(track.rounds) < _MAX_ROUNDS
        return has_steps or track.failed or self._left_at(track.turn) <= track.released

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                with suppress(
                    RayActorError, DistinputError, Cancelled
                ):  # The driver will close or fail the job.
                    await work
            except Exception as error:
                self.fail(DistinputError(f"buffer {self._group} failed: {error}\n\n{traceback.format_exc()}"))

        task = asyncio.create_task(guarded())
        self._tasks.add(task)  # The loop keeps only a weak reference.
        task.add_done_callback(self._tasks.discard)
        return task
