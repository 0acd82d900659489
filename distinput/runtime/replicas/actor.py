"""The actor behind `strategy.run`, and what a function can ask of it."""

import asyncio
import gc
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np
import ray

from distinput import nest
from distinput.errors import DistinputError
from distinput.nest import Nest
from distinput.pipeline.core.memory import size_of
from distinput.ragged import Ragged
from distinput.runtime import leases
from distinput.runtime.actors.actor import returns_errors
from distinput.runtime.actors.waiting import Signal
from distinput.runtime.client.parked import OutOfReach, Parked
from distinput.runtime.client.parts import Loader
from distinput.runtime.client.reader import all_reduce_seconds, readings
from distinput.runtime.protocol.hub import Hub, Key
from distinput.runtime.protocol.messages import POLL_SECONDS, Part
from distinput.runtime.replicas import reductions
from distinput.runtime.settings import Settings
from distinput.runtime.transport.client import Client, allow_blocking_calls
from distinput.runtime.transport.failed import Failed
from distinput.runtime.transport.local_calls import Listener, small_pickle

_PARK_BYTES = 100_000  # Ray sends a smaller result inside its reply anyway.

Outcome = tuple[Any, float]  # a function's result, and the seconds of work that it took

_context: ReplicaContext | None = None


class ReplicaContext:
    def __init__(self, client: Client, replica_id: int, num_replicas: int):
        self.replica_id = replica_id
        self.num_replicas = num_replicas
        self.state: dict[Any, Any] = {}  # lasts from one `run` to the next
        self._client = client
        self._key = (0, 0)

    def all_reduce(self, op: str, value: Nest) -> Nest:
        """The "sum", "mean", "min" or "max" of a nest over all replicas, each of which must call this."""
        op, start = reductions.check_op(op), perf_counter()
        arrays = None if value is None else nest.map_leaves(reductions.to_numpy, value)
        try:
            call = self._client.call("replica", 0, "all_reduce", self._key, self.replica_id, op, arrays)
            [result] = self._client.get([call], lambda _: "replica 0, in all_reduce", grace=5.0, large=True)
        finally:
            all_reduce_seconds[0] += perf_counter() - start
        self._key = (self._key[0], self._key[1] + 1)
        if value is None:
            return result
        return nest.map_across(lambda pair: _like(*pair), [value, result])


def get_replica_context() -> ReplicaContext:
    """Inside a function that `strategy.run` has called: which replica this is."""
    if _context is None:
        raise DistinputError(
            "get_replica_context() works only inside a function that strategy.run has called."
        )
    return _context


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with `replace` applied inside its tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)([substitute(each, replace) for each in value])
    if isinstance(value, tuple) and hasattr(value, "_make") and type(value) is not Parked:
        return value._make([substitute(each, replace) for each in value])
    if type(value) is dict:
        return {key: substitute(each, replace) for key, each in value.items()}
    return replace(value)


@returns_errors
class Replica:
    def __init__(self, client: Client, number: int, count: int):
        global _context
        allow_blocking_calls()
        _context = ReplicaContext(client, number, count)
        self._context = _context
        self._client = client
        self._hub = Hub(count, "replica", Signal())
        self._listener: Listener | None = None
        self._kept: dict[int, Outcome] = {}
        self._given_up = 0
        # Always the same thread, since frameworks keep settings for each. The loop stays free for the hub.
        self._thread = ThreadPoolExecutor(1, "distinput-replica")

    async def start(self) -> str:
        """Returns its node."""
        self._listener = self._listener or self._client.listen(self, "replica", self._context.replica_id)
        return ray.get_runtime_context().get_node_id()

    async def adopt(self, settings: Settings) -> None:
        with settings.adopted():
            pass  # The function is unpickled with its own call.

    async def let_go(self, job: str) -> None:
        """Returns once no stream of `job` is left here. A function may have kept one for a later `run`."""
        if leases.is_in_use(job):
            gc.collect()
        while leases.is_in_use(job):
            await asyncio.sleep(POLL_SECONDS)

    async def run(
        self, number: int, fn: Callable[..., Any], args: Any, kwargs: Any, far: bool
    ) -> Outcome | Failed | bytes | None:
        """A driver on this node may have called over a socket. It gets a pickle, or else asks for `kept`."""
        outcome = await asyncio.wrap_future(self._thread.submit(self._run, number, fn, args, kwargs, far))
        if far:
            return outcome
        if not (pickled := small_pickle(outcome)) and number != self._given_up:
            self._kept[number] = outcome
        return pickled

    async def kept(self, number: int) -> Outcome:
        return self._kept.pop(number)

    async def all_reduce(self, key: Key, member: int, op: str, value: Nest) -> Nest:
        return await self._hub.meet(key, member, (op, value), _combine, self._client.timeout)

    async def give_up(self, number: int) -> None:
        self._hub.supersede(number + 0.5)
        self._kept.pop(number, None)
        self._given_up = number

    async def park(self, job: str, parts: list[Part]) -> list[Any]:
        """Keep values on this node for the driver. This actor is never restarted, so they last."""
        loaded = await asyncio.to_thread(Loader(self._client, job, None).load, parts, None)
        return [None if values is None else ray.put(values) for values in loaded]

    def _run(self, number: int, fn: Callable[..., Any], args: Any, kwargs: Any, far: bool) -> Any:
        self._context._key = (number, 0)
        try:
            args, kwargs = substitute((args, kwargs), _own)
        except OutOfReach:
            return OutOfReach, 0.0
        start, earlier = perf_counter() - all_reduce_seconds[0], readings()
        try:
            result = fn(*args, **kwargs)
        except BaseException as error:
            for reading in readings() - earlier:  # The traceback keeps their iterators alive.
                reading.close()
            return Failed.of(error, f"replica {self._context.replica_id}")
        finally:
            for reading in readings():
                reading.confirm_exit()
        seconds = perf_counter() - all_reduce_seconds[0] - start
        return Parked(ray.put([result]), 0) if far and size_of(result) > _PARK_BYTES else result, seconds


def _own(argument: Any) -> Any:
    """An argument that the function may change: arrays come out of Ray read-only."""
    if type(argument) is Parked:
        return substitute(argument.get(), _own)
    array = argument.values if isinstance(argument, Ragged) else argument
    return argument.copy() if isinstance(array, np.ndarray) and not array.flags.writeable else argument


def _combine(calls: Sequence[tuple[str, Nest]]) -> Nest:
    if len(ops := {op for op, _ in calls}) > 1:
        raise ValueError(f"The replicas called all_reduce with different ops: {sorted(ops)}.")
    return reductions.across(ops.pop(), [value for _, value in calls])


def _like(given: Any, result: Any) -> Any:
    """`result` as the caller's own: writable, and a torch tensor on its device if it gave one."""
    torch = sys.modules.get("torch")
    return torch.tensor(result, device=given.device) if torch and torch.is_tensor(given) else result.copy()
