"""The lock for code that may run in the main thread, where Ctrl-C strikes."""

from _thread import RLock


class Lock(RLock):  # type: ignore[misc]
    """A reentrant lock that a `with` statement always releases.

    Python 3.14 runs signal handlers between a built-in `__enter__` and its block, so Ctrl-C there leaves a
    built-in lock held. It runs none after reading a property, or on returning from a Python method.
    """

    _acquired = property(RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._acquired
