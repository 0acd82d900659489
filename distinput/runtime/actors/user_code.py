"""Letting one thread at a time into a worker's user code."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from distinput.runtime.settings import Settings


class HeldUp(Exception):
    """The lock did not come free in time. The arguments are the job and the thread that hold it."""


class UserCodeLock:
    """One for all of a worker's jobs, which share modules and global generators. Threads get it in turn.

    Whoever gets it finds the process in the settings of its job.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Settings] = {}
        self._changed = threading.Condition()
        self._queue: deque[tuple[str, int]] = deque()  # each job and thread; the first holds the lock

    def ahead_of(self, job: str) -> tuple[str, int] | None:
        """The job and thread that hold the lock, if `job` is waiting for it."""
        with self._changed:
            return self._queue[0] if any(each == job for each, _ in islice(self._queue, 1, None)) else None

    @contextmanager
    def held(self, job: str, timeout: float | None = None) -> Iterator[None]:
        try:
            self._acquire(job, timeout)
            yield
        finally:
            self._release(job)

    @contextmanager
    def released(self, job: str) -> Iterator[None]:
        """For its holder, while that waits for something else."""
        self._release(job)
        try:
            yield
        finally:
            self._acquire(job)

    def evict(self, job: str) -> None:
        """A function of a closed job may never return, and must not hold up the others for ever."""
        with self._changed:
            if self._queue and self._queue[0][0] == job:
                self._queue.popleft()
                self._changed.notify_all()

    def _acquire(self, job: str, timeout: float | None = None) -> None:
        ticket = job, threading.get_ident()
        with self._changed:
            self._queue.append(ticket)
            if not self._changed.wait_for(
                lambda: ticket not in self._queue or self._queue[0] == ticket, timeout
            ):
                raise HeldUp(*self._queue[0])
        if settings := self.settings.get(job):
            settings.apply()

    def _release(self, job: str) -> None:
        with self._changed:
            if (ticket := (job, threading.get_ident())) in self._queue:
                self._queue.remove(ticket)
                self._changed.notify_all()
