"""A loader's worker actors, as each rank sees them. Rank 0 owns their strategy, and every epoch is a job."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from torch import distributed

from distinput.errors import DistinputError
from distinput.pipeline.core.node import Node
from distinput.pipeline.dataset import Dataset
from distinput.runtime.cluster import embedded
from distinput.runtime.cluster.rendezvous import Ranks, meet
from distinput.torch.plan import Delivery
from distinput.torch.ranks import is_distributed
from distinput.torch.sampling import Order
from distinput.torch.supply import Cargo

if TYPE_CHECKING:  # These import Ray, which is best done while its node is starting.
    from distinput.runtime.dataset import DistributedDataset
    from distinput.runtime.strategy import Strategy
    from distinput.torch.parcel import Parcel
    from distinput.torch.shipped import Shipment

_WORKER_MODULES = ("distinput.torch.shipped",)
_POLL_SECONDS = 0.1
_SILENT_SECONDS = 10.0  # A rank that reads tells the buffers so much more often than this.

_open: weakref.WeakSet[Workers] = weakref.WeakSet()


@dataclass
class _Job:
    dist: DistributedDataset
    shipment: Shipment  # whose files last while this holds them
    reading: weakref.ref[_Reading] | None = None
    taken: int = 0  # steps


class _Reading:
    """Deliveries, each with the sum of its step's counts. It is no generator, which a stall would end."""

    def __init__(self, job: _Job, rank: int):
        self._job = job
        self._steps = iter(job.dist.replica(rank).steps())
        job.reading = weakref.ref(self)

    def __iter__(self) -> _Reading:
        return self

    def __next__(self) -> tuple[Delivery, Any]:
        delivery, _, count = next(self._steps)
        self._job.taken += 1
        return delivery, count


class Workers:
    def __init__(self, ranks: Ranks, count: int, timeout: float, buffer_bytes: int):
        """All ranks must make one together. `count` is for each rank."""
        self.count = count
        self._ranks = ranks
        self._timeout = timeout
        self._strategy: Strategy | None = None
        self._jobs: dict[int, _Job] = {}
        self._begun = 0
        self._cargo: Parcel | None = None
        nodes: list[str] = []
        if ranks.size > 1:
            for other in list(_open):  # A process can be in one Ray, and theirs may be this rank's alone.
                if other._ranks.size == 1 and not other.jobs_in_use():
                    other.close()
            nodes = meet(ranks, modules=_WORKER_MODULES)
        # The other ranks need this one's process if it has started their Ray, or a node of it.
        self._is_needed = bool(nodes) and nodes.index(nodes[ranks.rank]) == ranks.rank

        def start() -> None:
            embedded.acquire(modules=_WORKER_MODULES)
            try:
                from distinput.runtime.strategy import Strategy

                options: dict[str, Any] = {"timeout": timeout, "buffer_bytes": buffer_bytes}
                self._strategy = Strategy(
                    ranks.size, ranks.size * count, replica_nodes=nodes or None, **options
                )
            finally:
                embedded.release()

        ranks.first(start)
        self._closing: SimpleQueue[None] = SimpleQueue()
        # Not a daemon: Python waits for it even where it skips `atexit`, as under `mp.spawn`.
        self._thread = threading.Thread(target=self._close_when_told, name="distinput-loader", daemon=False)
        self._thread.start()
        _open.add(self)

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    def ship(self, cargo: Cargo, order: Order | None, reports_rank: bool) -> Shipment:
        from distinput.torch.parcel import Parcel
        from distinput.torch.shipped import Shipment

        self._cargo = Parcel.of(cargo, self._cargo)
        return Shipment(self._cargo, order and Parcel.of(order), _rank_variables(reports_rank))

    def jobs_in_use(self) -> set[int]:
        return {number for number, job in self._jobs.items() if job.reading and job.reading()}

    def run(self, make_plan: Callable[[], Node], shipment: Shipment, in_use: set[int]) -> Iterator[Any]:
        """This rank's deliveries of the plan that rank 0 makes. Earlier jobs end, unless `in_use`."""

        def distribute() -> DistributedDataset:
            assert self._strategy is not None
            steps = Dataset(make_plan()).batch(self._ranks.size, collate_fn=_only)
            return self._strategy.distribute_dataset(
                steps.with_options(auto_shard_policy="DATA"), count=_count
            )

        for number in self._jobs.keys() - in_use:
            self._jobs.pop(number).dist.close()
        self._jobs[self._begun] = job = _Job(self._ranks.first(distribute), shipment)
        self._begun += 1
        return _Reading(job, self._ranks.rank)

    def stats(self) -> Any:
        """Of the latest epoch, if there has been one."""
        job = self._jobs.get(self._begun - 1)
        return job and job.dist.stats()

    def close(self) -> None:
        self.close_soon()
        self._thread.join()

    def close_soon(self) -> None:
        """Safe in a finalizer."""
        self._closing.put(None)

    def _close_when_told(self) -> None:
        while threading.main_thread().is_alive():
            with suppress(Empty):
                self._closing.get(timeout=_POLL_SECONDS)
                break
        try:
            while self._jobs:
                _, job = self._jobs.popitem()
                if self._is_needed:
                    self._await_others(job)
                job.dist.close()
        finally:
            self._cargo = None
            if self._strategy:
                self._strategy.close()

    def _await_others(self, job: _Job) -> None:
        """Until they have taken as many steps as this rank. A barrier would hang a job that is failing."""
        heard, began, heard_at = None, monotonic(), monotonic()
        with suppress(DistinputError):
            while monotonic() < min(heard_at + _SILENT_SECONDS, began + self._timeout):
                readers = job.dist.stats()["readers"].values()
                behind = [each["seconds"] for each in readers if each["steps"] < job.taken]
                if not job.taken or (not behind and len(readers) in (0, self._ranks.size)):
                    return
                heard, heard_at = behind, heard_at if behind == heard else monotonic()
                sleep(_POLL_SECONDS)


def _only(deliveries: list[Delivery]) -> Delivery:
    return deliveries[0]


def _count(delivery: Delivery) -> float:
    return delivery.counted


def _rank_variables(reports_rank: bool) -> dict[str, str]:
    """Workers that share a stream are those of one large rank, or a dataset might split it again."""
    if not is_distributed():
        return {}
    if not reports_rank:
        return {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    local = {name: os.environ[name] for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE") if name in os.environ}
    return local | {"RANK": str(distributed.get_rank()), "WORLD_SIZE": str(distributed.get_world_size())}
