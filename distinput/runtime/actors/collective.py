"""The buffers' group in `ray.util.collective`, and the torch-free backend that is its default."""

import asyncio
import functools
import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ray

DEFAULT_BACKEND = "DISTINPUT"
_IMPORT_LOCK = threading.Lock()

Exchange = Callable[[tuple[float, int], np.ndarray], np.ndarray]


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
        """Whether a pending all-reduce ends when its incarnation does. If not, all must join every one."""
        return self._backend == DEFAULT_BACKEND

    async def join(self, exchange: Exchange, timeout: float) -> None:
        def join() -> None:
            with _IMPORT_LOCK:
                self._api = _library(self._backend == DEFAULT_BACKEND)
            if self._backend == "GLOO":
                _keep_gloo_private(self._name, self.rank, self.size)
            self._api.init_collective_group(
                self.size, self.rank, self._backend, self._name, int(timeout * 1000)
            )
            self._group = self._api.get_group_handle(self._name)
            self._group.exchange = exchange

        if self.size > 1:
            await asyncio.wrap_future(self._thread.submit(join))

    async def sum(self, vector: np.ndarray, incarnation: int) -> np.ndarray:
        if self.size > 1:
            self._group.incarnation = incarnation
            await asyncio.wrap_future(self._thread.submit(self._api.allreduce, vector, self._name))
        return vector

    def leave(self) -> None:
        if self._group:
            self._thread.submit(self._api.destroy_collective_group, self._name)
        self._thread.shutdown(wait=False)


def _keep_gloo_private(name: str, rank: int, size: int) -> None:
    """On a Ray that is confined to loopback, meet through a file: torch's TCP store listens everywhere."""
    from torch import distributed

    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback and not distributed.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        folder = ray._private.worker.global_worker.node.get_session_dir_path()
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
        """Sums through the first member. Keyed by incarnation, so a restarted member just joins the next."""

        exchange: Exchange
        incarnation = 0
        _key = (0, 0)

        @classmethod
        def backend(cls) -> str:
            return DEFAULT_BACKEND

        @classmethod
        def check_backend_availability(cls) -> bool:
            return True

        def allreduce(self, tensors: Any, allreduce_options: Any = None) -> None:
            self._key = (self.incarnation, self._key[1] + 1 if self._key[0] == self.incarnation else 0)
            tensors[0][...] = self.exchange(self._key, tensors[0])

        def _unsupported(self, *arguments: Any, **keywords: Any) -> None:
            raise NotImplementedError("This backend only sums.")

        barrier = reduce = allgather = broadcast = reducescatter = send = recv = _unsupported

    collective.register_collective_backend(DEFAULT_BACKEND, HubGroup)
    return collective
