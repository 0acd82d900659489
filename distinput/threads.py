"""Running user code beside the caller, and hearing from other threads."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

from distinput.locks import Lock

_local = threading.local()
_locks: WeakValueDictionary[Any, Any] = WeakValueDictionary()
os.register_at_fork(after_in_child=_locks.clear)  # The threads that hold them are gone there.


def in_thread(fn: Callable[[], Any], name: str) -> Future[Any]:
    """User code may never return, so it gets a daemon thread of its own and not one of a pool."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"distinput-{name}", daemon=True).start()
    return future


class Unwanted(BaseException):
    """Ends the work of a thread whose consumer has left."""


class Consumer:
    """Whoever takes the results of a thread that works ahead. The thread can wait until that is idle."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._signals: SimpleQueue[None] = SimpleQueue()  # A finalizer may use a queue, but not a lock.
        self._is_idle = self._has_left = False
        self._served: Consumer | None = None  # if it works ahead of another in turn

    def receive(self, results: SimpleQueue[Any], into: list[Any]) -> None:
        try:
            with self._lock:
                self._served, self._is_idle = consumer_here(), results.empty()
            self._wake()
            receive(results, into)
        finally:
            self._is_idle = False

    def leave(self, waits: bool = False) -> None:
        """It takes no more results. If it `waits` for the thread to end, it counts as idle from now on."""
        if not self._has_left:
            self._served, self._is_idle, self._has_left = None, waits, True
            self._wake()

    def send(self, results: SimpleQueue[Any], result: Any) -> None:
        with self._lock:
            self._is_idle = False
            results.put(result)

    def is_idle(self, wait: bool) -> bool:
        """For the thread. Once true, it holds until the next `send`."""
        while wait and not self._is_idle:
            if self._has_left and not self._is_idle:
                raise Unwanted
            self._signals.get()
        return self._is_idle and (self._served is None or self._served.is_idle(wait))

    def _wake(self) -> None:
        if self._signals.empty():
            self._signals.put(None)


class _Busy(Consumer):
    def is_idle(self, wait: bool) -> bool:
        return False


def run_beside_caller(consumer: Consumer | None = None) -> None:
    """Marks a thread that works while other code goes on. Without a `consumer`, that is never idle."""
    _local.consumer = consumer or _Busy()


def consumer_here() -> Consumer | None:
    """`None` unless this thread runs beside its caller."""
    return getattr(_local, "consumer", None)


def lock_for(code: Any) -> AbstractContextManager[Any]:
    """The same lock for all who call a function, or index a sequence, for as long as any holds on to both."""
    key = (id(code.__self__), id(code.__func__)) if isinstance(code, MethodType) else id(code)
    return _locks.setdefault(key, Lock())


def usable_cores() -> int:
    """The cores that this process may run on."""
    return os.process_cpu_count() or 1


def receive(queue: SimpleQueue[Any], into: list[Any], timeout: float | None = None) -> None:
    """Move an item in one call to C. Ctrl-C strikes as a call returns, and would drop a returned item."""
    into.extend(map(queue.get, [True], [timeout], strict=True))
