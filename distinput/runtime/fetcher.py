"""A reader's background thread: it fetches steps from the buffers, and says what has been consumed."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from ray.exceptions import RayError

from distinput.errors import DistinputError
from distinput.pipeline.checkpoint import Position
from distinput.runtime.assembly import Assembler, Build, Load, Lost, Segment
from distinput.runtime.handout import Handout
from distinput.runtime.link import Call, Cancelled
from distinput.runtime.messages import (
    POLL_SECONDS,
    Ending,
    Fetch,
    Missing,
    Order,
    Reader,
    Served,
    Stop,
    Timing,
    identity,
)
from distinput.runtime.parts import Loader

_CATCH_UP_SECONDS = 0.003


class Fetcher:
    def __init__(
        self,
        handout: Handout,
        reader: Reader | None,
        turn: int,
        start: Position,
        loader: Loader,
        load: Load,
        build: Build,
        timing: Callable[[], Timing],
    ):
        self.segments: SimpleQueue[Segment | BaseException | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="distinput-fetcher", daemon=True)
        self._handout = handout
        self._link = handout.link
        self._reader = reader
        self._turn = turn
        self._start = start
        self._loader = loader
        self._timing = timing
        self._layout = handout.layout_of(start)
        self._workers: dict[int, list[int]] = {}  # behind each buffer that is read from
        for route in self._layout.routes:
            if reader is None or reader[0] in route.replicas:
                self._workers.setdefault(route.group, []).append(route.lane % self._link.workers)
        replicas = range(handout.replicas) if reader is None else range(reader[0], reader[0] + 1)
        self._assembler = Assembler(handout, replicas, start, load, build, self._stopped)
        self._incarnation = 0
        self._consumed = start.step
        self._untold_bytes = 0  # consumed since the buffers last heard
        self._spent: list[Any] = []  # for this thread to free, which takes a while
        self._caught_up = threading.Event()  # set while the consumer waits
        self._caught_up.set()
        self._wake: SimpleQueue[None] = SimpleQueue()  # Putting is safe even in a finalizer.
        self._farewell: Callable[[], None] | None = None

    def finished(self, segment: Segment) -> None:
        """The consumer has yielded all of `segment`, and wants the next."""
        self._consumed = segment.steps[-1]
        self._untold_bytes += segment.nbytes
        if self.segments.empty() and not segment.ending:
            segment.items.clear()  # so that its slots are known to be free with the same message
            self._caught_up.set()
        else:
            self._spent.append(segment.items)

    def wake(self) -> None:
        self._wake.put(None)

    def stop(self, farewell: Callable[[], None]) -> None:
        """End the thread, which calls `farewell` last: Ray must not be called from a finalizer."""
        self._farewell = farewell
        self.wake()

    def acknowledge(self) -> list[Any]:
        """Tell the buffers what has been consumed, without asking for more."""
        return [call() for call in self._request(None)]

    def make_room(self) -> None:
        """Acknowledge, if so much has been consumed that the workers may be waiting for it."""
        if self._untold_bytes * 16 >= self._handout.job.buffer_bytes * len(self._workers):
            self.acknowledge()

    def _stopped(self) -> bool:
        return self._farewell is not None

    def _run(self) -> None:
        more = True
        try:
            while not self._stopped():
                if more and self.segments.empty():
                    # A quick consumer is done with its segment in a moment, and then one message says both.
                    self._caught_up.wait(_CATCH_UP_SECONDS)
                    more = self._fetch()
                    continue
                try:
                    self._wake.get(timeout=POLL_SECONDS)
                except Empty:
                    self.acknowledge()  # A buffer that has been restarted does not know.
                else:
                    if self._wake.empty() and more and not self._caught_up.wait(_CATCH_UP_SECONDS):
                        self.make_room()
        except Cancelled:
            pass
        except BaseException as error:
            self.segments.put(error)
        self._spent.clear()
        self._assembler.loaded.clear()
        if self._farewell:
            with suppress(DistinputError, RayError):
                self._farewell()

    def _request(self, step: int | None) -> list[Call]:
        consumed, self._untold_bytes = self._consumed, 0
        self._spent.clear()
        job, start, timing = self._handout.job.id, identity(self._start), self._timing()
        calls = []
        for group, workers in self._workers.items():
            released = self._loader.released(workers)
            fetch = Fetch(
                job, self._reader, self._turn, start, consumed, step, self._incarnation, released, timing
            )
            calls.append(self._link.call("buffer", group, "fetch", fetch))
            timing = Timing()
        return calls

    def _fetch(self) -> bool:
        """Ask once, and queue what comes. Returns whether there is more to ask for."""
        position = self._assembler.position
        replies = self._link.get(self._request(position.step), None, self._stopped)
        if all(type(reply) is Served for reply in replies):
            return self._queue(replies)
        answer = next((reply for kind in (Stop, Missing) for reply in replies if type(reply) is kind), None)
        if isinstance(answer, Missing):
            order = Order(answer.incarnation, self._turn, self._start, position, self._layout)
            answer = self._ask("demand", self._reader, order)
        if isinstance(answer, Stop):
            ending = Ending(position.step, answer.error(self._start.epoch), left=True)
            self.segments.put(Segment([], [position.step], position, [], ending=ending))
            return False
        self._incarnation = answer or self._incarnation
        return True

    def _queue(self, replies: list[Served]) -> bool:
        try:
            for segment in self._assembler.segments(replies):
                waiting = self._caught_up.is_set()
                self._caught_up.clear()
                self.segments.put(segment)
                if segment.ending:
                    return False
                if waiting:
                    time.sleep(0.0001)  # Lets the consumer have the interpreter before the next is built.
        except Lost as lost:
            self._incarnation = self._ask("reset", lost.incarnation)
        return True

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._link.ask(method, self._handout.job.id, *arguments, cancelled=self._stopped)
