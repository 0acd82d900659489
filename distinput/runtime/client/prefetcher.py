"""A reader's background thread: it fetches steps from the buffers, and says what has been consumed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from distinput.errors import DistinputError
from distinput.runtime.client.assembly import Assembler, Assignment, Lost, Segment
from distinput.runtime.protocol.fetcher import Fetcher
from distinput.runtime.protocol.messages import (
    NEVER,
    POLL_SECONDS,
    Order,
    Report,
    Served,
)
from distinput.runtime.transport.client import Call, Cancelled

_SEGMENTS = 4  # to a budget. Workers get room only as whole segments are consumed.


class Prefetcher:
    """Keeps one segment ahead of the consumer."""

    def __init__(self, assignment: Assignment, report: Callable[[], Report]):
        self.segments: SimpleQueue[Segment | BaseException | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="distinput-prefetcher", daemon=True)
        self._assignment = assignment
        self._client, self._job = assignment.handle.client, assignment.handle.job
        self._report = report
        handle, reader, iteration, start = assignment[:4]
        layout = handle.layout_of(start)
        self._fetcher = Fetcher(self._job.id, reader, iteration, start, layout)
        self._workers = {  # behind each buffer that is read from
            group: {shard % self._client.workers for shard in shards}
            for group, shards in self._fetcher.shards.items()
        }
        self._budget = self._job.buffer_bytes * sum(map(len, self._workers.values()))
        self._assembler = Assembler(assignment, layout, self.stopped)
        self._consumed = assignment.start.step
        self._untold_bytes = 0  # consumed since the buffers last heard
        self._spent: list[Any] = []  # for this thread to free, which takes a while
        self._wake: SimpleQueue[None] = SimpleQueue()  # Putting is safe even in a finalizer.
        self._farewell: Callable[[], None] | None = None

    def finished(self, segment: Segment) -> None:
        """The consumer has yielded all of `segment`, and wants the next."""
        self._consumed = segment.steps[-1]
        self._untold_bytes += segment.nbytes
        self._spent.append(segment.items)
        # The thread is waiting for steps, which the workers may have no room to make until they hear this.
        if self.segments.empty() and not segment.ending:
            self._make_room()

    def wake(self) -> None:
        """The consumer has taken a segment."""
        self._wake.put(None)

    def stop(self, farewell: Callable[[], None]) -> None:
        """End the thread, which calls `farewell` last: Ray must not be called from a finalizer."""
        self._farewell = farewell
        self.wake()

    def stopped(self) -> bool:
        return self._farewell is not None

    def acknowledge(self) -> list[Any]:
        """Tell the buffers what has been consumed, without asking for more."""
        return [call() for call in self._request(None)]

    def _make_room(self) -> None:
        """Acknowledge, if so much has been consumed that the workers may be waiting for it."""
        if self._untold_bytes * 16 >= self._budget or (self._job.depth and self._untold_bytes):
            self.acknowledge()

    def _run(self) -> None:
        try:
            for segment in self._fetch_all():
                self.segments.put(segment)
                self._wait()
            while True:
                self._wait()
        except Cancelled:
            pass
        except BaseException as error:
            self.segments.put(error)
        self._spent.clear()
        self._assembler.loaded.clear()
        self._assignment.loader.pins.pass_step(NEVER)
        if self._farewell:
            with suppress(DistinputError):  # The reader's next call says how it left, if there is one.
                self._farewell()

    def _wait(self) -> None:
        """Until the consumer has taken a segment."""
        while not self.stopped():
            try:
                self._wake.get(timeout=POLL_SECONDS)
            except Empty:
                self.acknowledge()  # A restarted buffer does not know what has been consumed.
            else:
                if not self.stopped():
                    return self._make_room()
        raise Cancelled

    def _fetch_all(self) -> Iterator[Segment]:
        fetcher = self._fetcher
        while not self.stopped():
            position = self._assembler.position
            replies = self._client.get(self._request(position.step), None, self.stopped)
            if all(type(reply) is Served for reply in replies):
                try:
                    self._assignment.loader.pins.pass_step(self._consumed)
                    for segment in self._assembler.segments(replies, self._budget // _SEGMENTS):
                        yield segment
                        if segment.ending:
                            return
                except Lost as lost:
                    fetcher.hear(self._ask("reset", lost.incarnation))
                continue
            obstacle = fetcher.obstacle(replies, position)
            if isinstance(obstacle, Order):
                obstacle = fetcher.hear(self._ask("demand", self._assignment.reader, obstacle))
            if obstacle:
                yield Segment([], [position.step], position, [], ending=obstacle)
                return

    def _request(self, step: int | None) -> list[Call]:
        consumed, self._untold_bytes = self._consumed, 0
        with suppress(IndexError):  # The consumer's thread may be emptying the list too.
            while True:
                self._spent.pop().clear()  # so that its slots are known to be free with the same message
        own, report, calls = self._assignment, self._report(), []
        fetch = self._fetcher.request(consumed, step)
        for group, workers in self._workers.items():
            calls.append(
                self._client.call("buffer", group, "fetch", fetch, own.loader.released(workers), report)
            )
            report = Report()
        return calls

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._client.coordinate(self._job.id, method, *arguments, cancelled=self.stopped)
