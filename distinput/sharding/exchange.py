"""One worker's end of the exchange. It runs in the worker's own thread, and knows no transport.

Why nobody waits for ever: all workers pass the same calls in the same order, and an owner that needs a
part computes it, whatever its budget. So the worker that is furthest behind can always go on. Running
ahead while waiting is only for speed.
"""

import math
import pickle
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heapreplace
from time import perf_counter
from typing import Any, NamedTuple

from distinput.pipeline.core.exchange import Exchange, Part, Task
from distinput.pipeline.core.origins import nowhere
from distinput.sharding.board import PartId, Session, Sync, Synced
from distinput.sharding.encoding import encode
from distinput.sharding.exchanged import Exchanged, Run, Runs, Storage, Stored

_POST_SECONDS = 0.03  # Parts that come quicker than this share a message, except at the start.
_MOST_PARTS_AHEAD = 64


class _Fact(NamedTuple):
    """What all workers learn of a part, or of a task's end."""

    task: int
    number: int
    stage: str
    seconds: float
    is_end: bool = False
    facts: Any = None
    location: Any = None
    rows: int = 0
    nbytes: int = 0
    failures: tuple[int, ...] = ()


class _Lease:
    """While anything holds it, this worker may read a part."""


class Abandoned(BaseException):
    """A worker that this one needs has left the session, as the epoch has failed or been stopped."""


class Transport(Storage):
    @abstractmethod
    def sync(self, sync: Sync) -> Synced:
        """Call the board."""

    @abstractmethod
    def dumps(self, facts: Any) -> bytes:
        """A pickle that may hold the user's own classes and functions."""


@dataclass
class Holdings:
    """The locations of a worker's parts. Other workers may read them after it has left their session."""

    sessions: dict[Session, dict[PartId, Any]] = field(default_factory=dict)
    unkept: deque[Any] = field(default_factory=deque)  # those that a cache has let go


class _Stream(Iterator[Part]):
    """A task's parts as they arrive. Dropping it drops the task."""

    def __init__(self, exchange: WorkerExchange, number: int, stage: str, owner: int, keep: bool):
        self.exchange = exchange
        self.number = number
        self.stage = stage
        self.owner = owner
        self.keep = keep
        self.arrived: deque[tuple[_Fact, Part]] = deque()
        self.parts: Iterator[Part] | None = None  # in the owner, until the last has been drawn
        self.made = 0

    def __next__(self) -> Part:
        return self.exchange._next(self)


class WorkerExchange(Exchange):
    def __init__(
        self, worker: int, size: int, session: Session, transport: Transport, holdings: Holdings, budget: int
    ):
        self.worker, self.size, self.session = worker, size, session
        self.memo = {}
        self._holdings = holdings
        self._transport = transport
        self._budget = budget
        self._submitted = self._serial = self._read = self._used = 0
        self._slowest = 0.0
        self._seconds = 0.0
        self._left: list[int] = []
        self._loads: dict[str, list[tuple[int, int, int]]] = {}  # for each stage, a heap of the workers
        self._streams: weakref.WeakValueDictionary[int, _Stream] = weakref.WeakValueDictionary()
        self._own: weakref.WeakValueDictionary[int, _Stream] = weakref.WeakValueDictionary()
        self._early: dict[int, list[tuple[int, _Fact]]] = {}  # of tasks that only others have come to
        self._released: deque[tuple[int, PartId]] = deque()
        self._unused_by_others: deque[tuple[int, int]] = deque()  # own parts: which use it was, and bytes

    @property
    def nbytes(self) -> int:
        return self._bytes_ahead() + self._bytes_behind()

    def clock(self) -> float:
        return self._seconds

    def submit(
        self, stage: str, task: Task, owner: int | None = None, keep: bool = False, weight: int = 1
    ) -> Iterator[Part]:
        if owner is None:
            if stage not in self._loads:  # Each stage begins with another worker, as it may have one task.
                first = len(self._loads)
                self._loads[stage] = [(0, turn, (first + turn) % self.size) for turn in range(self.size)]
            load, turn, owner = self._loads[stage][0]
            heapreplace(self._loads[stage], (load + weight, turn, owner))
        number, self._submitted = self._submitted, self._submitted + 1
        stream = self._streams[number] = _Stream(self, number, stage, owner % self.size, keep)
        if stream.owner == self.worker:
            stream.parts, self._own[number] = task(), stream
        for sender, fact in self._early.pop(number, ()):
            self._receive(sender, fact)
        return stream

    @property
    def is_used(self) -> bool:
        return self._submitted > 0

    def leave(self) -> None:
        """Tell the other workers that this one will neither post nor read in this session again."""
        incarnation, iteration = self.session
        self._transport.sync(Sync(self.worker, (incarnation, iteration + 1), 0, None, [], 0, 0))

    def _next(self, stream: _Stream) -> Part:
        while not stream.arrived:
            if stream.owner != self.worker:
                if stream.owner in self._left:
                    raise Abandoned
                if ahead := self._worth_running_ahead():
                    self._run(ahead)
                else:
                    self._sync(awaits=math.inf, awaited=stream.owner)
            elif self._slowest < self._used and self._bytes_behind() > self._budget:
                self._sync(awaits=self._unused_by_others[len(self._unused_by_others) // 2][0])
            else:
                self._run(stream)
        fact, part = stream.arrived[0]
        if fact.stage != stream.stage:
            raise RuntimeError(
                f"The workers have parted ways: one is in {fact.stage}, one in {stream.stage}."
            )
        if fact.is_end:
            raise StopIteration
        stream.arrived.popleft()
        self._used += 1
        self._seconds += fact.seconds
        if stream.owner == self.worker and fact.nbytes:
            self._unused_by_others.append((self._used, fact.nbytes))
        return part

    def _bytes_ahead(self) -> int:
        return sum(fact.nbytes for stream in list(self._own.values()) for fact, _ in list(stream.arrived))

    def _bytes_behind(self) -> int:
        return sum(nbytes for _, nbytes in list(self._unused_by_others))

    def _worth_running_ahead(self) -> _Stream | None:
        """The task of its own that has least ready, if there is room for more."""
        running = [stream for stream in self._own.values() if stream.parts]
        stream = min(running, key=lambda each: len(each.arrived), default=None)
        if stream and len(stream.arrived) < _MOST_PARTS_AHEAD and self.nbytes < self._budget:
            return stream
        return None

    def _run(self, stream: _Stream) -> None:
        """Compute and post the next parts of a task of its own."""
        facts, began = list[_Fact](), perf_counter()
        deadline, nbytes = began + min(_POST_SECONDS, 0.002 + self._seconds / 2), 0
        while stream.parts:
            start, part = perf_counter(), next(stream.parts, None)
            fact = _Fact(stream.number, stream.made, stream.stage, perf_counter() - start, part is None)
            stream.made += 1
            if part is None:
                stream.parts = None
            facts.append(self._store(fact, part, stream.keep) if part else fact)
            nbytes += facts[-1].nbytes
            if part and not part.is_last and (perf_counter() >= deadline or nbytes * 8 >= self._budget):
                break
        post = self._transport.dumps((self.worker, facts))
        for fact in facts:
            self._receive(self.worker, fact)
        self._sync(post)

    def _store(self, fact: _Fact, part: Part, keep: bool) -> _Fact:
        block = part.block
        if block is None or not len(block):
            return fact._replace(facts=part.facts)
        failures = tuple(block.failures() if part.failures is None else part.failures)
        location, nbytes = self._transport.write(encode(block.force()))
        if not keep:
            self._holdings.sessions.setdefault(self.session, {})[fact.task, fact.number] = location
        return fact._replace(
            facts=part.facts, location=location, rows=len(block), nbytes=nbytes, failures=failures
        )

    def _sync(self, post: bytes | None = None, awaits: float = 0, awaited: int | None = None) -> None:
        released = [self._released.popleft() for _ in range(len(self._released))]
        self._serial += 1
        sync = Sync(
            self.worker, self.session, self._serial, post, released, self._read, self._used, awaits, awaited
        )
        synced, holdings = self._transport.sync(sync), self._holdings
        self._read, self._slowest, self._left = synced.read, synced.slowest, synced.left
        while self._unused_by_others and self._unused_by_others[0][0] <= self._slowest:
            self._unused_by_others.popleft()
        own = holdings.sessions.setdefault(self.session, {})
        for part in synced.freed:
            if part in own:
                self._transport.free(own.pop(part))
        while holdings.unkept:  # A worker that is still in an earlier session may be reading them.
            location = holdings.unkept.popleft()
            own[-1, id(location)] = location
        for session in [each for each in holdings.sessions if each < synced.oldest]:
            for location in holdings.sessions.pop(session).values():
                self._transport.free(location)
        for each in synced.posts:
            sender, facts = pickle.loads(each)
            for fact in facts:
                self._receive(sender, fact)

    def _receive(self, sender: int, fact: _Fact) -> None:
        if fact.task >= self._submitted:
            self._early.setdefault(fact.task, []).append((sender, fact))
            return
        stream, block = self._streams.get(fact.task), None
        if fact.rows:
            lease = _Lease()
            if not (stream and stream.keep):
                weakref.finalize(lease, self._released.append, (sender, (fact.task, fact.number)))
            elif sender == self.worker:
                weakref.finalize(lease, self._holdings.unkept.append, fact.location)
            part = Stored(self._transport, fact.location, fact.rows, fact.nbytes, [*fact.failures], lease)
            block = Exchanged(Runs([Run(part, 0, fact.rows)]), range(fact.rows), nowhere(0))
        if stream:
            stream.arrived.append((fact, Part(block, fact.facts)))
