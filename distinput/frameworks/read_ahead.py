"""A thread that reads an iterator ahead of its consumer, and the state as of what was consumed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from queue import SimpleQueue
from types import GeneratorType
from typing import Any, NamedTuple

from distinput.frameworks.convert import Transfer
from distinput.threads import Consumer, run_beside_caller

# How long a consumer that leaves waits for a read in progress. The thread ends with that read anyway.
GRACE_SECONDS = 1.0
PAUSED = object()


class _Read(NamedTuple):
    """The outcome of one `next()`, and the source's state after it."""

    claim: Callable[[], Any] | BaseException
    state: Any


class ReadAhead:
    """Reads up to `depth` batches ahead.

    The thread ends at a pause and at any exception, `StopIteration` too, and starts again once what it
    read is used up. So what follows an error is up to the source, as if there were no thread.
    """

    def __init__(self, source: Iterable[Any], transfer: Transfer, depth: int):
        self._iterator: Iterator[Any] = iter(source)
        self._stateful: Any = self._iterator if hasattr(self._iterator, "state_dict") else source
        self._source_name = type(source).__name__
        self._transfer = transfer
        self._depth = depth
        # Unlike a lock, these queues may be used by a finalizer that interrupts their user.
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._reads: SimpleQueue[_Read | None] = SimpleQueue()
        self._taken: list[_Read | None] = []  # one read, until it has been handed over
        self._consumer = Consumer()
        self._thread: threading.Thread | None = None
        self._running = False
        self._state = self._snapshot()
        self.exhausted = False

    def take(self) -> Any:
        """The next batch, or `PAUSED` once for each call of `pause`."""
        if not (taken := self._taken):
            if not self._running and self._reads.empty():
                self._join()
                if self._reads.empty():
                    self._start()
            self._requests.put(None)
            self._consumer.receive(self._reads, taken)
        [read] = taken
        if read is None:
            self._taken = []
            self._stop_thread(keeps=True)  # A pause from another thread may have crossed the start above.
            return PAUSED
        self.exhausted = isinstance(read.claim, StopIteration)
        if not isinstance(read.claim, BaseException):
            batch = read.claim()
            self._state, self._taken = read.state, []
            return batch
        self._state, self._taken = read.state if self.exhausted else self._state, []
        raise read.claim

    def state_dict(self) -> Any:
        if isinstance(self._state, Exception):
            raise self._state
        self._require("state_dict", self._state is not None)
        return deepcopy(self._state)

    def load_state_dict(self, state: Any, **options: Any) -> None:
        self._require("load_state_dict", hasattr(self._stateful, "load_state_dict"))
        self.pause()
        self._join()
        self._stateful.load_state_dict(state, **options)
        self._reads, self._taken = SimpleQueue(), []
        self._state = self._snapshot()
        self.exhausted = False

    def pause(self) -> None:
        """End the thread, and keep what it has read."""
        self._stop_thread(keeps=True)
        self._reads.put(None)
        self._join(GRACE_SECONDS)

    def close(self) -> None:
        """End the thread and the source's iterator. Only the state is kept."""
        self._stop_thread(keeps=False)
        # The queue is swapped to free its batches. A consumer in another thread may wait on either one.
        unread, self._reads, self._taken = self._reads, SimpleQueue(), []
        unread.put(None)
        self._reads.put(None)
        # A generator refuses to close while it runs, and closes itself once it is dropped.
        closable = not self.exhausted and not isinstance(self._iterator, GeneratorType)
        if closable and hasattr(self._iterator, "close"):
            self._iterator.close()
        self._join(GRACE_SECONDS)
        self._iterator, self._stateful = iter(()), None

    def _require(self, method: str, available: bool) -> None:
        if not available:
            raise TypeError(f"Neither the {self._source_name} of batches nor its iterator has {method}().")

    def _stop_thread(self, keeps: bool) -> None:
        """A read in progress that it `keeps` must still be seeded."""
        self._running = False
        self._consumer.leave(waits=keeps)
        self._requests.put(None)

    def _join(self, timeout: float | None = None) -> None:
        # The garbage collector can run a finalizer on the reading thread itself.
        if self._thread and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _start(self) -> None:
        self._requests, self._consumer = SimpleQueue(), Consumer()
        for _ in range(self._depth):
            self._requests.put(None)
        self._thread = threading.Thread(target=self._serve, name="distinput-prefetch", daemon=True)
        self._running = True
        self._thread.start()

    def _serve(self) -> None:
        requests, reads, consumer = self._requests, self._reads, self._consumer
        if self._depth:
            run_beside_caller(consumer)
        while self._running:
            requests.get()
            if self._running:
                consumer.send(reads, self._read())

    def _read(self) -> _Read:
        try:
            return _Read(self._transfer(next(self._iterator)), self._snapshot())
        except BaseException as error:
            self._running = False
            return _Read(error, self._snapshot())

    def _snapshot(self) -> Any:
        try:
            return self._stateful.state_dict() if hasattr(self._stateful, "state_dict") else None
        except Exception as error:  # It matters only to someone who asks for this state.
            return error
