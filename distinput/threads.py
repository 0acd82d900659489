"""Running user code beside the caller."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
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
