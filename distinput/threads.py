"""Running user code beside the caller, and hearing from other threads."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any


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


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def receive(queue: SimpleQueue[Any], into: list[Any], timeout: float | None = None) -> None:
    """Move an item in one call to C. Ctrl-C strikes as a call returns, and would drop a returned item."""
    into.extend(map(queue.get, [True], [timeout]))
