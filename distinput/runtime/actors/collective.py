"""The buffers' group in `ray.util.collective`, and the torch-free backend that is its default."""

import asyncio
import functools
import ipaddress
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ray

from distinput.runtime.cluster import ray_private
from distinput.runtime.protocol.agreement import Share
from distinput.runtime.protocol.hub import Key
from distinput.runtime.protocol.track import Notes

DEFAULT_BACKEND = "DISTINPUT"
_IMPORT_LOCK = threading.Lock()

Meet = Callable[[Key, Share], Share]  # with the other buffers, at the coordinator


class Collective:
    """One member's end of a job's all-reduce. The library's calls block, so they get a thread."""

    def __init__(self, name: str, backend: str, rank: int, size: int):
        self.rank = rank
        self.size = size
        self._name = name
        self._backend = backend
        self._thread = ThreadPoolExecutor(1, "distinput-collective")
        self._api: Any = None
        self._group: Any = None

    @property
    def can_give_up(self) -> bool:
        return self._backend == DEFAULT_BACKEND

    async def join(self, meet: Meet, timeout: float) -> None:
        def join() -> None:
            with _IMPORT_LOCK:
                self._api = _library(self._backend == DEFAULT_BACKEND)
            if self._backend == "GLOO":
                _keep_gloo_private(self._name, self.rank, self.size)
            self._api.init_collective_group(
                self.size, self.rank, self._backend, self._name, int(timeout * 1000)
            )
            self._group = self._api.get_group_handle(self._name)
            self._group.meet = meet

        if self.size > 1:
            await asyncio.wrap_future(self._thread.submit(join))

    async def all_reduce(self, key: Key, share: Share) -> Share:
        if self.size == 1:
            return share
        return await asyncio.wrap_future(self._thread.submit(self._all_reduce, key, *share))

    def leave(self) -> None:
        if self._group:
            self._thread.submit(self._api.destroy_collective_group, self._name)
        self._thread.shutdown(wait=False)

    def _all_reduce(self, key: Key, vector: np.ndarray, notes: list[Notes]) -> Share:
        self._group.key, self._group.notes = key, notes
        self._api.allreduce(vector, self._name)
        return vector, self._group.notes if self._backend == DEFAULT_BACKEND else self._all_gather(notes)

    def _all_gather(self, notes: list[Notes]) -> list[Notes]:
        own, lengths = pickle.dumps(notes), np.zeros(self.size, np.int64)
        lengths[self.rank] = len(own)
        self._api.allreduce(lengths, self._name)
        gathered = list(np.zeros((self.size, lengths.max()), np.uint8))
        self._api.allgather(
            gathered, np.frombuffer(bytearray(own.ljust(lengths.max())), np.uint8), self._name
        )
        return [each for pickled in gathered for each in pickle.loads(pickled.tobytes())]


def _keep_gloo_private(name: str, rank: int, size: int) -> None:
    """On a Ray that is confined to loopback, meet through a file: torch's TCP store listens everywhere."""
    from torch import distributed

    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback and not distributed.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        folder = ray_private.session_folder()
        distributed.init_process_group("gloo", f"file://{folder}/{name}", world_size=size, rank=rank)


@functools.cache
def _library(own_backend: bool) -> Any:
    """`ray.util.collective`, which would spend a second and 260 MB on torch wherever that is installed."""
    hidden = [name for name in ("torch", "cupy") if own_backend and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        from ray.util import collective
        from ray.util.collective.collective_group.base_collective_group import BaseGroup
    finally:
        for name in hidden:
            del sys.modules[name]

    class HubGroup(BaseGroup):
        """Sums at the coordinator. Rounds are keyed by incarnation, so a restarted buffer joins the next."""

        meet: Meet
        key: Key
        notes: list[Notes]  # This member's go with its vector, and all members' come back with the sum.

        @classmethod
        def backend(cls) -> str:
            return DEFAULT_BACKEND

        @classmethod
        def check_backend_availability(cls) -> bool:
            return True

        def allreduce(self, tensors: Any, allreduce_options: Any = None) -> None:
            tensors[0][...], self.notes = self.meet(self.key, (tensors[0], self.notes))

        def _unsupported(self, *arguments: Any, **keywords: Any) -> None:
            raise NotImplementedError("This backend only sums.")

        barrier = reduce = allgather = broadcast = reducescatter = send = recv = _unsupported

    collective.register_collective_backend(DEFAULT_BACKEND, HubGroup)
    return collective
