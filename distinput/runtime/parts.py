"""Getting a part's values into the process that needs them."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import ray

from distinput import nest
from distinput.nest import Nest
from distinput.ragged import Ragged
from distinput.runtime.link import Link
from distinput.runtime.messages import Part, Region, Release
from distinput.runtime.packing import unpack
from distinput.runtime.slots import key_of, open_region
from distinput.values import PerReplica


@lru_cache(maxsize=64)
def _released_in(job: str) -> defaultdict[int, deque[Release]]:
    """By worker. They outlast a stream, since each `run` gets a new copy that can pass them on."""
    return defaultdict(deque)


class Loader:
    """Maps regions on this node, and copies the others here through the object store, once."""

    def __init__(self, link: Link, job: str, reader: int | None):
        self._link = link
        self._job = job
        self._reader = reader
        self._released = _released_in(job)

    def load(self, parts: Sequence[Part], cancelled: Callable[[], bool]) -> list[list[Nest] | None]:
        """Each part's values, or `None` if it went with its worker."""
        regions, node = [part.region for part in parts], ray.get_runtime_context().get_node_id()
        memories = [open_region(r, partial(self.release, r)) if r.node == node else None for r in regions]
        far = defaultdict(list)
        for position, region in enumerate(regions):
            if memories[position] is None:
                far[region.worker].append(position)
        calls = [self._link.call("worker", w, "read", self._job, [regions[p] for p in far[w]]) for w in far]
        for positions, copies in zip(
            far.values(), self._link.get(calls, None, cancelled, large=True), strict=True
        ):
            for position, copy in zip(positions, copies, strict=True):
                if copy is not None:
                    memories[position] = bytearray(copy)  # The store's is read-only, and would fill it up.
                    self.release(regions[position])
        return [None if memory is None else unpack(memory) for memory in memories]

    def release(self, region: Region) -> None:
        if region.use:
            self._released[region.worker].append((region.worker, key_of(region), self._reader))

    def released(self, workers: Sequence[int]) -> list[Release]:
        """The slots of `workers` whose last view here has gone since this was last asked."""
        taken = []
        for queue in [self._released[worker] for worker in workers]:
            try:
                while True:
                    taken.append(queue.popleft())
            except IndexError:
                pass
        return taken


def pad(value: Nest, rows: int) -> Nest:
    """`value` filled to `rows` with copies of its last row, or with zeros if it has none."""

    def fill(leaf: Any) -> Any:
        if len(leaf):
            return leaf[np.minimum(np.arange(rows), len(leaf) - 1)]
        if isinstance(leaf, Ragged):
            return Ragged(leaf.values, np.zeros(rows + 1, np.int64))
        shape = (rows, *leaf.shape[1:])
        return np.full(shape, "", object) if leaf.dtype == object else np.zeros(shape, leaf.dtype)

    return nest.map_leaves(fill, value)


@lru_cache(maxsize=8)
def opened(ref: Any) -> list[Nest]:
    """Consecutive steps share a list, which is worth unpickling only once."""
    return ray.get(ref)


class Parked(NamedTuple):
    """A value that is kept on its replica's node, so that it need not pass through the driver."""

    ref: Any  # to a list of values
    position: int
    pad_to: int | None = None

    def get(self) -> Nest:
        value = opened(self.ref)[self.position]
        return pad(value, self.pad_to) if self.pad_to else value


class FarPerReplica(PerReplica):
    """Its values come to this process only if they are looked at."""

    __slots__ = ("__weakref__", "parked")

    def __init__(self, values: Sequence[Any], count: Any = None, masks: tuple[Any, ...] | None = None):
        self.parked = tuple(values)
        self.count = count
        self._masks = masks

    def __getattr__(self, name: str) -> Any:
        if name != "values":
            raise AttributeError(name)
        self.values = self.parked = tuple(
            each.get() if type(each) is Parked else each for each in self.parked
        )
        return self.values

    def __reduce__(self) -> tuple[Any, ...]:
        return PerReplica, (self.values, self.count, self._masks)
