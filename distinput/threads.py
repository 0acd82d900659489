"""Running user code beside the caller, and hearing from other threads."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

_local = threading.local()


def in_thread(fn: Callable[[], Any], name: str, beside_caller: bool = False) -> Future[Any]:
    """User code may never return, so it gets a daemon thread of its own and not one of a pool."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        if beside_caller:
            run_beside_caller()
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"distinput-{name}", daemon=True).start()
    return future


def run_beside_caller() -> None:
    """Marks a thread that works while the user's own code goes on, and so must not seed its generators."""
    _local.beside_caller = True


def is_beside_caller() -> bool:
    return hasattr(_local, "beside_caller")


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def receive(queue: SimpleQueue[Any], into: list[Any], timeout: float | None = None) -> None:
    """Move an item in one call to C. Ctrl-C strikes as a call returns, and would drop a returned item."""
    into.extend(map(queue.get, [True], [timeout]))
