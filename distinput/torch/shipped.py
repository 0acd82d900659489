"""The supply of a worker actor, which makes that process look like one of torch's workers."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.utils.data._utils import collate

from distinput.runtime.transport.failed import Failed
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
        torch.set_num_threads(1)
        collate.default_collate_fn_map[torch.Tensor] = _stack
        _report_rank(self._shipment.variables)

    @cached_property
    def cargo(self) -> Cargo:
        cargo, info = self.copy(*self._seat)
        set_worker_info(info)
        return cargo

    def order(self) -> Order | None:
        return self._shipment.order.open() if self._shipment.order else None

    def portable(self, error: BaseException) -> BaseException:
        return Failed.of(error, f"worker {self._worker}").error

    def _fresh(self) -> Cargo:
        return self._shipment.cargo.open()


def _stack(batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    """In a worker, torch's own would make a shared-memory file for every batch, which nobody reads."""
    is_plain = batch[0].layout is torch.strided and not batch[0].is_nested
    return torch.stack(batch) if is_plain else collate.collate_tensor_fn(batch)


def _report_rank(variables: dict[str, str]) -> None:
    """A forked worker can ask `torch.distributed` for its rank. This group answers that, and no more."""
    os.environ.update(variables)
    if variables:
        rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
        distributed.GroupMember.WORLD = distributed.ProcessGroup(distributed.HashStore(), rank, size)
