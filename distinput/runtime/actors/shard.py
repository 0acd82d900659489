"""One shard in a worker: a thread that makes chunks while there is room for them."""

import asyncio
import copy
import threading
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from distinput.errors import DataError, DistinputError
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.exchange import ALONE, Exchange
from distinput.pipeline.core.meter import Cancelled, Meter
from distinput.runtime.actors.peers import Peers
from distinput.runtime.actors.user_code import UserCodeLock
from distinput.runtime.actors.waiting import Signal
from distinput.runtime.protocol.host import Gone
from distinput.runtime.protocol.messages import NEVER, Chunk, Job, Order, Part, Pull, Pulled, Region
from distinput.runtime.protocol.outbox import Outbox
from distinput.runtime.transport.serialization import pack
from distinput.runtime.transport.shared_memory import SlotPool
from distinput.sharding.dealer import Dealer, Values
from distinput.sharding.exchange import Abandoned, WorkerExchange

_STOPPED = 2**63  # as an incarnation


def _never() -> bool:
    return False


class Shard:
    def __init__(
        self,
        job: Job,
        worker: int,
        pool: SlotPool,
        peers: Peers,
        user_code: UserCodeLock,
        make_dealer: Callable[..., Dealer],
    ):
        self._job = job
        self._worker = worker
        self._pool = pool
        self._peers = peers
        self._user_code = user_code
        self._make_dealer = make_dealer
        self._loop = asyncio.get_running_loop()
        self._produced = Signal()
        self._lock = threading.Condition()
        self.outbox = Outbox(job, self._retire)
        self._due = NEVER  # when the chunks that are ready are to be sent
        self._awaited: Callable[[], bool] | None = _never  # what the thread is waiting for, if anything
        self._full = False  # whether that is room
        self._lent_bytes = 0  # as of the last pull, since nothing else wakes the thread
        self._iteration = (0, 0)  # the one being made, and what was skipped before it
        self.meter = Meter()
        self._order: Order | None = None  # that the thread has yet to take up
        self._is_running = False
        # One thread for all orders, since user code may hold what belongs to a thread, as SQLite does.
        self.thread = threading.Thread(target=self._serve, name="distinput-shard", daemon=True)
        self.thread.start()

    @property
    def _pull(self) -> Pull:
        return self.outbox.pull

    @property
    def waiting(self) -> bool:
        with self._lock:
            return self._awaited is not None and not self._awaited()

    @property
    def skipped(self) -> int:
        """What `ignore_errors` has dropped, less what it dropped while reading ahead into the next epoch."""
        iteration, before = self._iteration
        return self.meter.skipped if iteration < self._pull.terms.begun else before

    def stop(self) -> None:
        with self._lock:
            self.outbox.pull, self._awaited = self._pull._replace(incarnation=_STOPPED), _never
            self.meter.cancel()
            self._lock.notify_all()
        self._produced.notify()

    async def pull(self, request: Pull) -> Pulled:
        """The chunks made since the last pull, as soon as they are worth a message."""
        with self._lock:
            if request.incarnation < self._pull.incarnation:
                return Pulled([], waiting=True)
            if request.incarnation > self._pull.incarnation:
                self._restart(request)
            self.outbox.accept(request)
            self._lent_bytes = self._pool.lent_bytes
            self._lock.notify_all()
        self._produced.notify()

        def interrupted(due: float) -> bool:
            return self._pull is not request or self._due != due or self.waiting

        while self._pull is request and not self.waiting and (due := self._due) > monotonic():
            await self._produced.until(partial(interrupted, due), None if due == NEVER else due - monotonic())
        with self._lock:
            if self._pull is not request:
                return Pulled([], waiting=True)
            # If each file is noted as it is opened, a name in this reply could arrive after a newer one.
            file = None if self.meter.on_open else self.meter.file
            self._due = NEVER
            return Pulled(self.outbox.send(), self.waiting, self.waiting and self._full, file)

    def _restart(self, request: Pull) -> None:
        self._due, self._full = NEVER, False
        # With no order, the shard is not in this incarnation, or this worker has died and missed it.
        self._awaited = None if request.order else _never
        self._order = request.order
        if self._is_running:
            self.meter.cancel()

    def _retire(self, chunk: Chunk) -> None:
        for part in chunk.parts:
            self._pool.retire(part.region)

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._order or self._pull.incarnation == _STOPPED)
                if (order := self._order) is None or self._pull.incarnation == _STOPPED:
                    return
                self._order, self._is_running = None, True
            with suppress(Cancelled):  # There is a newer order, or the job has been removed.
                self._run(order, self._pull.shard, self.meter)
            with self._lock:
                self._is_running = False
                self.meter.reset()

    def _run(self, order: Order, shard: int, meter: Meter) -> None:
        assert order.position and order.layout
        iteration, position = order.iteration, order.position
        workers = len(self._job.layout.routes)
        # An eighth is left for slots that readers have finished with, but not yet said so.
        budget = self._job.buffer_bytes * 7 // 8 // len(order.layout.routes[self._worker :: workers])
        self.outbox.budget = budget
        goes_on = self._job.reads_ahead and order.layout == self._job.layout
        dealer = partial(self._make_dealer, order.layout, shard, position.seeds, meter, budget)
        while True:
            self._iteration, exchange = (iteration, meter.skipped), ALONE
            if order.layout.method.one_sequence and workers > 1:
                wait = partial(self._await, order.incarnation)
                exchange = self._peers.exchange((order.incarnation, iteration), budget // 3, wait)
            with self._user_code.held(self._job.id):
                is_complete = self._run_epoch(dealer, exchange, order.incarnation, iteration, position)
                if isinstance(exchange, WorkerExchange) and (exchange.is_used or not is_complete):
                    with suppress(Abandoned):  # The job is ending, so no worker waits to hear it.
                        exchange.leave()
            meter.close()
            iteration, position = iteration + 1, position.next_epoch()
            self._wait(order.incarnation, partial(self._may_begin, iteration) if goes_on else _never)

    def _may_begin(self, iteration: int) -> bool:
        return iteration <= self._pull.terms.begun

    def _run_epoch(
        self,
        make_dealer: Callable[[], Dealer],
        exchange: Exchange,
        incarnation: int,
        iteration: int,
        position: Position,
    ) -> bool:
        """Returns whether it came to the epoch's end."""
        step = position.step

        def stopped() -> bool:
            return not self._pull.terms.wants(iteration, step)

        def may_go_on() -> bool:
            # A lent slot is soon free again, and a new one in its place would be slow to fill.
            return self.outbox.has_room(exchanged + self._lent_bytes) or stopped()

        def wait_for_room() -> None:
            with self._user_code.released(self._job.id):
                self._wait(incarnation, may_go_on, for_room=True)

        error: DistinputError | None = None
        exchanged, dealer = 0, None
        try:
            wait_for_room()
            dealer = make_dealer()
            for dealing in () if stopped() else dealer.run(position, exchange):
                with dealer.meter.stage("delivery"):
                    regions = pack([values.block for values in dealing.values], self._pool.allocate)
                    parts = tuple(map(_part, dealing.values, regions, strict=True))
                error = dealing.failure.error(self._worker) if dealing.failure else None
                size = sum(part.region.size for part in parts)
                end = max((part.last + 1 for part in parts), default=step)
                chunk = Chunk((incarnation, 0), iteration, step, dealing.stop, dealing.snapshot, parts)
                self._offer(chunk._replace(nbytes=size, end=end))
                step, exchanged = int(dealing.stop), exchange.nbytes
                del dealing  # Its rows are in the slots now.
                wait_for_room()
                if stopped():
                    break
        except Cancelled:
            raise
        except Abandoned:  # The worker that left has told the readers why, or its death will.
            return False
        except BaseException as cause:  # Whatever happens, the readers hear of it.
            message = f"worker {self._worker} failed: {cause!r}\n\n{traceback.format_exc()}"
            is_placed = isinstance(cause, DataError) and cause.worker is not None
            error = copy.copy(cause) if is_placed else DataError(message, worker=self._worker)  # type: ignore[assignment]
            # Without this worker, the others may never make the steps before its own.
            if dealer and exchange.size > 1 and dealer.route.turns > 1:
                step = position.step
        if error or not stopped():
            self._offer(Chunk((incarnation, 0), iteration, step, step if error else NEVER, None, (), error))
        return not (error or stopped())

    def _await(self, incarnation: int, call: Coroutine[Any, Any, Any]) -> Any:
        """The result of a call to another actor, which the event loop makes."""

        def wake(_: Any) -> None:
            with self._lock:
                self._lock.notify_all()

        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        future.add_done_callback(wake)
        with self._user_code.released(self._job.id), self._lock:
            self._lock.wait_for(lambda: future.done() or self._pull.incarnation != incarnation)
        if self._pull.incarnation != incarnation:
            future.cancel()
            raise Cancelled
        if isinstance(future.exception(), DistinputError | Gone):  # The job is ending.
            raise Abandoned
        return future.result()

    def _offer(self, chunk: Chunk) -> None:
        with self._lock:
            if not self.outbox.add(chunk):
                raise Cancelled
            if (due := monotonic() + self.outbox.patience()) < self._due:
                self._due = due
                self._loop.call_soon_threadsafe(self._produced.notify)

    def _wait(self, incarnation: int, condition: Callable[[], bool], for_room: bool = False) -> None:
        with self._lock:
            if self._pull.incarnation == incarnation and not condition():
                self._awaited, self._full = condition, for_room
                self._loop.call_soon_threadsafe(self._produced.notify)
                self._lock.wait_for(lambda: self._pull.incarnation != incarnation or condition())
                if self._pull.incarnation == incarnation:
                    self._awaited = None
            if self._pull.incarnation != incarnation:
                raise Cancelled


def _part(values: Values, region: Region) -> Part:
    entries = np.array([values.steps, values.rows, values.counts], float).tobytes()
    return Part(values.replica, int(values.steps[0]), int(values.steps[-1]), entries, region)
