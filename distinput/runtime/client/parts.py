"""Getting a part's values into the process that needs them."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from mmap import mmap
from typing import Any

import ray

from distinput.nest import Nest
from distinput.runtime.client.parked import Mapped, Parked, ParkedPerReplica
from distinput.runtime.protocol.messages import Part, Region, Release
from distinput.runtime.transport.client import Client
from distinput.runtime.transport.serialization import unpack
from distinput.runtime.transport.shared_memory import Copy, key_of, open_region
from distinput.values import PerReplica

_LARGE_BYTES = 1 << 18  # A smaller value is quicker to send than to map again.
_MAX_PINNED_BYTES = 128 << 20


@lru_cache(maxsize=64)
def _released_in(job: str) -> defaultdict[int, deque[Release]]:
    """By worker. They outlast a stream, since each `run` gets a new copy that can pass them on."""
    return defaultdict(deque)


class _Pins:
    """The regions that a user keeps alive, by keeping values from steps that are long past.

    A value is a view of a region of many steps. Once much is pinned so, values are made as copies instead.
    """

    nbytes = 0  # in this process
    _LAG = 8  # steps, for a loop that reads ahead

    def __init__(self) -> None:
        self._current: list[tuple[int, weakref.ref[Any]]] = []  # each region with its last step

    def add(self, last: int, memory: Any) -> None:
        self._current.append((last, weakref.ref(memory)))

    def pass_step(self, step: float) -> None:
        current, self._current = self._current, []
        for last, ref in current:
            if (memory := ref()) is None:
                continue
            if last + self._LAG >= step:
                self._current.append((last, ref))
            else:
                self._count(len(memory))
                weakref.finalize(memory, self._count, -len(memory)).atexit = False

    @classmethod
    def _count(cls, nbytes: int) -> None:
        cls.nbytes += nbytes


class Loader:
    """Maps regions on this node, and copies the others here through the object store, once."""

    def __init__(self, client: Client, job: str, reader: int | None):
        self._client = client
        self._job = job
        self._reader = reader
        self._released = _released_in(job)
        self.pins = _Pins()
        self.step_type: Callable[..., PerReplica] = PerReplica  # quicker, until values are parked

    def load(self, parts: Sequence[Part], cancelled: Callable[[], bool] | None) -> list[list[Nest] | None]:
        """Each part's values, or `None` if it went with its worker."""
        return [values for values, _ in self._unpack(parts, cancelled)]

    def park(self, parts: Sequence[Part], cancelled: Callable[[], bool] | None) -> list[list[Nest] | None]:
        """Like `load`, but large values are `Parked` in their slots, where `run` can leave them."""
        loaded = []
        for part, (values, memory) in zip(parts, self._unpack(parts, cancelled), strict=True):
            if values and isinstance(memory, mmap) and len(memory) > _LARGE_BYTES * len(values):
                mapped, self.step_type = Mapped(part.region, memory, values), ParkedPerReplica
                values = [Parked(mapped, position) for position in range(len(values))]
            loaded.append(values)
        return loaded

    def _unpack(
        self, parts: Sequence[Part], cancelled: Callable[[], bool] | None
    ) -> Iterator[tuple[Any, Any]]:
        """Each part's values, and the memory that they are views of, if they are."""
        for part, memory in zip(parts, self._open(parts, cancelled), strict=True):
            if memory is None:
                yield None, None
            elif self.pins.nbytes > _MAX_PINNED_BYTES:
                yield list(map(deepcopy, unpack(memory))), None
            else:
                self.pins.add(part.last, memory)
                yield unpack(memory), memory

    def _open(self, parts: Sequence[Part], cancelled: Callable[[], bool] | None) -> list[Any]:
        regions, node = [part.region for part in parts], ray.get_runtime_context().get_node_id()
        memories = [open_region(r, partial(self.release, r)) if r.node == node else None for r in regions]
        far = defaultdict(list)
        for position, region in enumerate(regions):
            if memories[position] is None:
                far[region.worker].append(position)
        calls = [self._client.call("worker", w, "read", self._job, [regions[p] for p in far[w]]) for w in far]
        for positions, copies in zip(
            far.values(), self._client.get(calls, None, cancelled, large=True), strict=True
        ):
            for position, copy in zip(positions, copies, strict=True):
                if copy is not None:
                    memories[position] = Copy(copy)  # The store's is read-only, and would fill it up.
                    self.release(regions[position])
        return memories

    def release(self, region: Region) -> None:
        if region.use:
            self._released[region.worker].append((region.worker, key_of(region), self._reader))

    def released(self, workers: Iterable[int]) -> list[Release]:
        """The slots of `workers` whose last view here has gone since this was last asked."""
        taken = []
        for queue in [self._released[worker] for worker in workers]:
            try:
                while True:
                    taken.append(queue.popleft())
            except IndexError:
                pass
        return taken
