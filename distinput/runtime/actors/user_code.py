"""Letting one thread at a time into a worker's user code."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from distinput.runtime.settings import Settings


class UserCodeLock:
    """One for all of a worker's jobs, which share modules and global generators. Threads get it in turn.

    Whoever gets it finds the process in the settings of its job.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Settings] = {}
        self._changed = threading.Condition()
        self._queue: deque[tuple[str, int]] = deque()  # each job and thread; the first holds the lock

    @property
    def holder(self) -> str | None:
        with self._changed:
            return self._queue[0][0] if self._queue else None

    @contextmanager
    def held(self, job: str) -> Iterator[None]:
        try:
            self._acquire(job)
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
        """A function of a closed job may never return, and must not hold up the others."""
        with self._changed:
            self.settings.pop(job, None)
            if self._queue and self._queue[0][0] == job:
                self._queue.popleft()
                self._changed.notify_all()

    def _acquire(self, job: str) -> None:
        ticket = job, threading.get_ident()
        with self._changed:
            self._queue.append(ticket)
            self._changed.wait_for(lambda: ticket not in self._queue or self._queue[0] == ticket)
        if settings := self.settings.get(job):
            settings.apply()

    def _release(self, job: str) -> None:
        with self._changed:
            if (ticket := (job, threading.get_ident())) in self._queue:
                self._queue.remove(ticket)
                self._changed.notify_all()
