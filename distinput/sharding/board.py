"""The channel for facts: a log that a job's workers post to and read. It has no threads and no clock.

A *session* is one run of the workers through an epoch. A worker is in one at a time, and only moves on.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

Session = tuple[int, int]  # an incarnation, and an iteration
PartId = tuple[int, int]  # the number of its task in the session, and its number in the task
NO_SESSION = (-1, -1)


class Sync(NamedTuple):
    worker: int
    session: Session
    serial: int  # A call that is made again must not post again.
    post: bytes | None
    released: list[tuple[int, PartId]]  # parts that it has finished with, each after its owner
    read: int  # how much of the log it has
    used: int  # how many parts it has used
    awaits: float = 0  # Hold the reply until there is a post, or all workers have used so many parts.
    awaited: int | None = None  # or until this worker has left


class Synced(NamedTuple):
    posts: list[bytes]
    read: int
    freed: list[PartId]  # its own parts, which nobody will read again
    slowest: float  # the fewest parts that a worker in the session has used
    left: list[int]  # the workers that are in a later session
    oldest: Session  # Every worker has left the sessions before this one.


@dataclass
class _Log:
    latest: dict[int, Sync] = field(default_factory=dict)
    posts: list[tuple[int, bytes]] = field(default_factory=list)
    first: int = 0  # All workers have the posts before this one.
    releases: Counter[PartId] = field(default_factory=Counter)
    freed: dict[int, list[PartId]] = field(default_factory=dict)
    slowest: float = 0
    left: list[int] = field(default_factory=list)

    def trim(self, workers: int) -> None:
        present = [sync for worker, sync in self.latest.items() if worker not in self.left]
        if present and len(present) + len(self.left) == workers:
            self.slowest = min(each.used for each in present)
            passed = max(0, min(each.read for each in present) - self.first)
            del self.posts[:passed]
            self.first += passed


class Board:
    def __init__(self, workers: int):
        self._sessions = [NO_SESSION] * workers
        self._logs: dict[Session, _Log] = {}

    def post(self, sync: Sync) -> None:
        workers = len(self._sessions)
        if sync.session > self._sessions[sync.worker]:
            self._sessions[sync.worker] = sync.session
            self._logs.setdefault(sync.session, _Log())
            oldest = min(self._sessions)
            self._logs = {session: log for session, log in self._logs.items() if session >= oldest}
            for session, earlier in self._logs.items():
                earlier.left = [worker for worker, now in enumerate(self._sessions) if now > session]
                earlier.trim(workers)
        log = self._logs.get(sync.session)
        if log is None or ((last := log.latest.get(sync.worker)) and last.serial >= sync.serial):
            return
        log.latest[sync.worker] = sync._replace(post=None, released=[])
        if sync.post:
            log.posts.append((sync.worker, sync.post))
        for owner, part in sync.released:
            log.releases[part] += 1
            if log.releases[part] == workers:
                del log.releases[part]
                log.freed.setdefault(owner, []).append(part)
        log.trim(workers)

    def reply(self, sync: Sync) -> Synced | None:
        """What is new for a worker that has posted `sync`, or `None` while it would rather wait."""
        log = self._logs.get(sync.session) or _Log()
        posts = [post for worker, post in log.posts[max(0, sync.read - log.first) :] if worker != sync.worker]
        if not posts and log.slowest < sync.awaits and sync.awaited not in log.left:
            return None
        freed = log.freed.pop(sync.worker, [])
        return Synced(posts, log.first + len(log.posts), freed, log.slowest, log.left, min(self._sessions))
