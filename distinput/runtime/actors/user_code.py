"""Letting one thread at a time into a worker's user code."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class UserCodeLock:
    """One for all of a worker's jobs, which share modules and global generators. Threads get it in turn."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[str, int]] = deque()  # each job and thread; the first holds the lock

    @contextmanager
    def held(self, job: str) -> Iterator[None]:
        self._acquire(job)
        try:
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
            if self._queue and self._queue[0][0] == job:
                self._queue.popleft()
                self._changed.notify_all()

    def _acquire(self, job: str) -> None:
        ticket = job, threading.get_ident()
        with self._changed:
            self._queue.append(ticket)
            self._changed.wait_for(lambda: ticket not in self._queue or self._queue[0] == ticket)

    def _release(self, job: str) -> None:
        with self._changed:
            if (ticket := (job, threading.get_ident())) in self._queue:
                self._queue.remove(ticket)
                self._changed.notify_all()
