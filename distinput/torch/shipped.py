"""The supply of a worker actor, which makes that process look like one of torch's workers."""

import gc
import os
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import distributed

from distinput.runtime.transport.failed import Failed
from distinput.torch import stacking
from distinput.torch.parcel import Parcel
from distinput.torch.sampling import Order
from distinput.torch.supply import Cargo, Copy, Supply, set_worker_info

# The copies that outlast an epoch under `persistent_workers`, by their parcel. A worker serves one loader.
_kept: dict[str, dict[tuple[int, int], Copy]] = {}


class Shipment(NamedTuple):
    """What one rank sends to its workers."""

    cargo: Parcel
    order: Parcel | None
    variables: dict[str, str]  # the rank that they are to report, as torchrun's variables


class Shipped(Supply):
    def __init__(self, seed: int, shipments: Sequence[Shipment], workers: int, presharded: bool, keeps: bool):
        """`workers` is for each rank."""
        super().__init__(seed)
        self._shipments = shipments
        self._workers = workers
        self._presharded = presharded
        self._keeps = keeps

    def enter(self, worker: int) -> None:
        self._worker = worker
        rank, own = divmod(worker, self._workers)
        ranks, self._shipment = len(self._shipments), self._shipments[rank]
        if self._presharded:
            self._seat, self._first_worker = (own, self._workers), rank * self._workers
        else:
            self._seat = own * ranks + rank, self._workers * ranks
        if self._keeps:
            self._copies = _kept.get(self._shipment.cargo.path, {})
            _kept.clear()
            _kept[self._shipment.cargo.path] = self._copies
        _prepare_process()
        _report_rank(self._shipment.variables)

    @cached_property
    def cargo(self) -> Cargo:
        cargo, info = self.copy(*self._seat)
        set_worker_info(info)
        return cargo if cargo.count_fn else cargo._replace(collate_fn=stacking.deferring(cargo.collate_fn))

    def order(self) -> Order | None:
        return self._shipment.order.open() if self._shipment.order else None

    def portable(self, error: BaseException) -> BaseException:
        return Failed.of(error, f"worker {self._worker}").error

    def _fresh(self) -> Cargo:
        return self._shipment.cargo.open()


@cache
def _prepare_process() -> None:
    torch.set_num_threads(1)
    stacking.stack_privately()
    gc.freeze()  # The end of each epoch's job sets off a collection, which would go through all of torch.


def _report_rank(variables: dict[str, str]) -> None:
    """A forked worker can ask `torch.distributed` for its rank. This group answers that, and no more."""
    os.environ.update(variables)
    if variables:
        rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
        distributed.GroupMember.WORLD = distributed.ProcessGroup(distributed.HashStore(), rank, size)
