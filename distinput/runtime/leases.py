"""Knowing when nothing can use a strategy or a job any more, so that dropping one frees it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_lending = ContextVar("distinput_lending", default=False)
_copies: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # here, each with its job
_passed_on: set[str] = set()  # jobs of which a copy here has been copied again


class Lease:
    """Calls `end` once nothing refers to it. That is in a finalizer, where Ray must not be called."""

    def __init__(self, end: Callable[[], None]):
        self._finalizer = weakref.finalize(self, end)
        self._finalizer.atexit = False

    def keep(self) -> None:
        self._finalizer.detach()


@contextmanager
def lending() -> Iterator[None]:
    """What is pickled inside goes to replicas, which can be asked whether they still have it."""
    token = _lending.set(True)
    try:
        yield
    finally:
        _lending.reset(token)


def note_pickled(job: str, leases: tuple[Lease, ...]) -> None:
    """After a copy has left for an unknown process, only `close()` can tell when the job is done."""
    if not leases:
        _passed_on.add(job)
    elif not _lending.get():
        for lease in leases:
            lease.keep()


def note_unpickled(job: str, copy: Any) -> None:
    _copies[copy] = job


def is_in_use(job: str) -> bool:
    """Whether a copy that came to this process may still be read."""
    return job in _passed_on or any(
        _copies.get(copy) == job for ref in _copies.keyrefs() if (copy := ref()) is not None
    )
