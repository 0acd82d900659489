"""One reader's way through one iteration: what it has consumed, and the waits in between."""

import copy
import logging
import weakref
from contextlib import suppress
from operator import length_hint
from queue import Empty
from time import perf_counter
from typing import Any

from distinput.errors import DistinputError, StallError
from distinput.locks import Lock
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.client import diagnosis
from distinput.runtime.client.assembly import Assignment, Segment
from distinput.runtime.client.prefetcher import Prefetcher
from distinput.runtime.protocol.messages import Report, Timing
from distinput.runtime.protocol.schedule import Exit
from distinput.runtime.transport.forks import check_not_forked, is_forked
from distinput.threads import receive

logger = logging.getLogger("distinput")

_readings: weakref.WeakSet[Reading] = weakref.WeakSet()
_readings_lock = Lock()
all_reduce_seconds = [0.0]  # that this process has waited for other replicas


class Reading:
    def __init__(self, assignment: Assignment):
        self.handle, self.iteration, start = assignment.handle, assignment.iteration, assignment.start
        self.exit: Exit | None = None
        self.source_closed = False
        self._is_confirmed = False
        self._error: DistinputError | None = None  # from the data, once it has been raised
        self._reader = assignment.reader
        self._start = start
        self._segment = Segment([], [start.step], start, [])
        self.items: Any = iter([])  # over the rest of the segment
        self._taken: list[Segment | BaseException | None] = []  # from the prefetcher, until it is the segment
        self._last = start.step - 1  # the last step that has been yielded, as of the segment's end
        self._began, self._synced = perf_counter(), all_reduce_seconds[0]
        self._ended: float | None = None
        self._steps = self._dropped = 0
        self._waited = 0.0
        self._reached: Position | None = None  # once it has left: its last step, even at the epoch's end
        self._reported = Timing()
        self._lock = Lock()
        self.prefetcher = Prefetcher(assignment, self.unreported)
        self.prefetcher.thread.start()
        with _readings_lock:
            _readings.add(self)

    def position(self) -> Position:
        """As of the last value yielded."""
        segment, left = self._segment, length_hint(self.items)
        if self.exit:  # Looked at after `left` was, since leaving empties the segment.
            return self.exit.position or self._start.next_epoch()
        return segment.position(left)

    def advance(self) -> Any:
        """The next value, when `items` has run out."""
        while True:
            self._refill()
            for item in self.items:  # Last of all, so that Ctrl-C cannot drop it.
                return item

    def close(self) -> None:
        """Leave the iteration where it is. Safe in any thread, and in a finalizer."""
        if not is_forked():  # In a child, the lock may be held by a thread that is not there.
            self._leave(finished=False)

    def confirm_exit(self) -> None:
        """Make sure that the driver has it, for a reader that may not be there to tell a new coordinator."""
        if self.exit and not self._is_confirmed:
            self._is_confirmed = True
            self.prefetcher.thread.join()
            with suppress(DistinputError):  # A job that is closed or has failed has no next iteration.
                self.handle.client.coordinate(self.handle.job.id, "confirm", self._reader, self.exit)

    def unreported(self) -> Report:
        with self._lock:
            seconds = (self._ended or perf_counter()) - self._began
            total = Timing(
                self._steps - length_hint(self.items),
                seconds,
                self._waited,
                all_reduce_seconds[0] - self._synced,
            )
            delta, self._reported = total.plus(self._reported, -1), total
            reached = self._reached or self._segment.position(length_hint(self.items))
        return Report(delta, (self.iteration, reached) if self.handle.names_sources else None)

    def _refill(self) -> None:
        start = perf_counter()
        check_not_forked()
        try:
            while not self.exit:
                self.prefetcher.finished(self._segment)
                self._segment = self._segment._replace(items=[], nbytes=0)
                if ending := self._segment.ending:
                    if error := ending.error_in(self._start.epoch):
                        self._error = ending.error
                        # A traceback on the one kept here would hold the iterator.
                        raise copy.copy(error)
                    self._finish()
                else:
                    self._next_segment(start)
                    if self._segment.items:
                        return
            if self.source_closed and self.exit.position:  # Closing must not look like the epoch's end.
                raise DistinputError("The distributed dataset, or its strategy, is closed.")
            raise StopIteration
        finally:
            self._waited += perf_counter() - start if not self.exit else 0

    def _next_segment(self, start: float) -> None:
        prefetcher, timeout = self.prefetcher, self.handle.client.timeout
        try:
            if not self._taken:
                receive(prefetcher.segments, self._taken, max(0, start + timeout - perf_counter()))
        except Empty:
            self.handle.client.check()
            raise StallError(f"Waited {timeout:g} s for a step. {diagnosis.of_stall(self.handle)}") from None
        with self._lock:
            [segment] = self._taken or [None]
            if segment is None or self.exit:
                self._taken = []
                return
            if isinstance(segment, BaseException):
                raise segment
            prefetcher.wake()
            items, steps = iter(segment.items), self._steps + len(segment.items)
            # One statement, so that Ctrl-C or a signal handler's checkpoint cannot come in between.
            self._segment, self.items, self._taken, self._steps = segment, items, [], steps
            self._last = segment.steps[-2] if segment.items else self._last
            self._dropped += segment.dropped

    def _finish(self) -> None:
        if self._reader:  # Steps that were fetched early may lie past where another replica has left since.
            exit = Exit(self.iteration, self._start, None)
            stop = self.handle.client.coordinate(
                self.handle.job.id, "leave", self._reader, exit, self.unreported()
            )
            if stop and stop.step <= self._last:
                raise stop.error_in(self._start.epoch)
        if self._dropped:
            logger.warning('remainder="drop" left out %d rows of epoch %d.', self._dropped, self._start.epoch)
        self._leave(finished=True)

    def _leave(self, finished: bool) -> None:
        with self._lock:
            if self.prefetcher.stopped():  # Ctrl-C may have struck after `exit` was set and before the stop.
                return
            position = None if finished else self.position()
            self.exit = exit = self.exit or Exit(self.iteration, self._start, position, self._error)
            self._reached = self._reached or self._segment.position(length_hint(self.items))
            self._steps -= length_hint(self.items)
            self._segment.items.clear()  # in place, which ends `items` too
            self._taken = []
            self._ended = perf_counter()
        client, job, segments = self.handle.client, self.handle.job.id, self.prefetcher.segments

        def farewell() -> None:
            while not segments.empty():
                segments.get()
            segments.put(None)
            if exit.position or not self._reader:
                client.coordinate(job, "leave", self._reader, exit, self.unreported())

        segments.put(None)
        self.prefetcher.stop(farewell)


def readings() -> set[Reading]:
    """All in this process."""
    with _readings_lock:
        return set(_readings)


def readings_of(name: str) -> list[Reading]:
    """Those in this process of a job, or of all a strategy's jobs."""
    return [each for each in readings() if name in (each.handle.job.id, each.handle.client.name)]


def end_readings(name: str) -> None:
    ending = readings_of(name)
    for reading in ending:
        reading.source_closed = True
        reading.close()
    for reading in ending:
        reading.prefetcher.thread.join()
