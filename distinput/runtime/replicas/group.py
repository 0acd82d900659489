"""The driver's side of the replica actors."""

import itertools
import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError

from distinput.errors import DistinputError, WorkerError
from distinput.runtime import leases
from distinput.runtime.actors.placement import actor_options, remote_class, start_grace, unscheduled
from distinput.runtime.actors.waiting import RayHost
from distinput.runtime.client.parked import OutOfReach, Parked, ParkedPerReplica, opened, unparked
from distinput.runtime.client.parts import Loader
from distinput.runtime.dataset import DistributedDataset
from distinput.runtime.protocol.host import Gone, Unreachable
from distinput.runtime.protocol.messages import Part
from distinput.runtime.replicas.actor import Outcome, Replica, substitute
from distinput.runtime.settings import Settings
from distinput.runtime.transport.client import ANSWER_SECONDS, CLOSED, Client, finished, reply_to
from distinput.runtime.transport.failed import raised
from distinput.runtime.transport.local_calls import ConnectionLost
from distinput.values import PerReplica


class Replicas:
    def __init__(self, client: Client, count: int, options: dict[str, Any], nodes: Sequence[str]):
        self.nodes = list(nodes)
        self.seconds = [0.0] * count
        # A client of their own: once the input has failed, the user can still save what they hold.
        self._client = replace(client, handles={}, restarts=False)
        self._options = options
        self._actors: list[Any] = []
        self._started = False
        self._functions: dict[int, Any] = {}  # the code that has been run, by its id
        self._runs = itertools.count(1)
        self._abandoned: list[Any] = []  # values from failed runs, whose slots a replica may yet read
        self._far: weakref.WeakSet[ParkedPerReplica] = weakref.WeakSet()

    @property
    def are_far(self) -> bool:
        """Whether some run on another node than the driver."""
        return self._started and set(self.nodes) != {ray.get_runtime_context().get_node_id()}

    def start(self) -> None:
        if self._started:
            return
        client = self._client
        for number in range(len(self._actors), len(self.nodes)):
            options = actor_options(self._options, self.nodes[number]) | {"max_restarts": 0}
            name = client.actor_name("replica", number)
            actor = (
                remote_class(Replica)
                .options(**options, name=name)
                .remote(replace(client, restarts=True), number, len(self.nodes))
            )
            self._actors.append(client.handles.setdefault(name, actor))
        calls = [actor.start.remote for actor in self._actors]
        self.nodes = client.get(
            calls,
            lambda late: unscheduled([f"replica {n}" for n in late], self._options),
            grace=start_grace(self._options),
        )
        self._started = True

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> PerReplica:
        self._client.check()
        self.start()
        self._send_settings(fn)
        run = next(self._runs)
        datasets: set[DistributedDataset] = set()
        masks = None

        def share(number: int, value: Any) -> Any:
            nonlocal masks
            if isinstance(value, DistributedDataset):
                if value._handle.replicas != len(self._actors):
                    raise ValueError("The distributed dataset was made for another number of replicas.")
                datasets.add(value)
                return value.replica(number)
            if not isinstance(value, PerReplica):
                return value
            values = value.parked if isinstance(value, ParkedPerReplica) else value.values
            if len(values) != len(self._actors):
                raise ValueError(
                    f"A PerReplica has {len(values)} values, and there are {len(self._actors)} replicas."
                )
            masks = value.masks if value.padded else masks
            return values[number]

        far = self.are_far
        shares = [substitute((args, kwargs), lambda value: share(n, value)) for n in range(len(self._actors))]  # noqa: B023
        for dataset in datasets:
            dataset._end_reading()
        try:
            with leases.lending():
                results, seconds = zip(*self._call_all(run, fn, shares, far), strict=True)
        except BaseException:
            substitute(shares, lambda value: self._abandoned.append(value) if type(value) is Parked else None)
            # Others may be waiting for the one that failed, in all_reduce or for a step.
            with suppress(DistinputError):  # The first error is the one to raise.
                self._client.check()
                for actor in self._actors:
                    actor.give_up.remote(run)
                for dataset in datasets:
                    dataset._handle.client.coordinate(dataset._handle.job.id, "end_all")
            raise
        self._abandoned.clear()
        self.seconds = [before + spent for before, spent in zip(self.seconds, seconds, strict=True)]
        return (self.far_value if far else PerReplica)(results, None, masks)

    async def let_go(self, job: str) -> None:
        """Returns once no replica has a stream of `job`."""
        for number in range(len(self._actors)):
            with suppress(Unreachable, Gone, DistinputError):  # A dead replica has none.
                await RayHost(self._client).call("replica", number, "let_go", job)

    def far_value(self, *arguments: Any) -> ParkedPerReplica:
        value = ParkedPerReplica(*arguments)
        self._far.add(value)
        return value

    def park(
        self, job: str, loader: Loader, parts: Sequence[Part], cancelled: Callable[[], bool]
    ) -> list[list[Any] | None]:
        """Like `loader.load`, but the values stay on their replicas' nodes."""
        by_replica = defaultdict(list)
        for part in parts:
            by_replica[part.replica].append(part)
        calls = [partial(self._actors[replica].park.remote, job, own) for replica, own in by_replica.items()]
        refs = dict(zip(by_replica, map(iter, self._client.get(calls, None, cancelled)), strict=True))
        loaded = []
        for part in parts:
            ref = next(refs[part.replica])
            loaded.append(ref and [Parked(ref, position) for position in range(part.ledger.shape[1])])
            loader.release(part.region)
        return loaded

    def close(self) -> None:
        self._client.failure = DistinputError(CLOSED)
        self._client.handles.clear()
        actors, self._actors, self._abandoned = self._actors, [], []
        if ray.is_initialized():
            for value in list(self._far):  # What the user still holds must outlast the actors.
                with suppress(RayError):  # A value that died with its replica raises when it is read.
                    _ = value.values
            opened.cache_clear()
            for actor in actors:
                ray.kill(actor)

    def _send_settings(self, fn: Callable[..., Any]) -> None:
        """With a function's first `run`. They take too long to gather for every step."""
        while isinstance(fn, partial):
            fn = fn.func
        code = getattr(fn, "__code__", type(fn))
        if id(code) not in self._functions:
            stored = ray.put(Settings())
            for number, ref in enumerate([actor.adopt.remote(stored) for actor in self._actors]):
                raised(self._reply(number, ref))
            self._functions[id(code)] = code

    def _call_all(self, run: int, fn: Callable[..., Any], shares: list[Any], far: bool) -> list[Outcome]:
        """All outcomes, or the first error as soon as there is one."""

        def send(number: int, share: Any) -> Any:
            if far:  # The result may be a reference.
                return self._actors[number].run.remote(run, fn, *share, far)
            return self._client.call("replica", number, "run", run, fn, *share, far)()

        outcomes: list[Any] = [None] * len(shares)
        left = {send(number, share): number for number, share in enumerate(shares)}
        while left:
            for ref in finished(list(left)):
                number = left.pop(ref)
                outcomes[number] = self._outcome(run, number, ref)
                if outcomes[number][0] is OutOfReach:
                    left[send(number, substitute(shares[number], unparked))] = number
        return outcomes

    def _outcome(self, run: int, number: int, ref: Any) -> Outcome:
        outcome = self._reply(number, ref) or self._reply(number, self._actors[number].kept.remote(run))
        return raised(pickle.loads(outcome) if type(outcome) is bytes else outcome)

    def _reply(self, number: int, ref: Any) -> Any:
        try:
            try:
                return reply_to(ref)
            except ConnectionLost:
                self._client.check()
                with suppress(TimeoutError):  # Ray's error says why, but a forked child can hold it up.
                    ray.get(self._actors[number].start.remote(), timeout=ANSWER_SECONDS)
                raise
        except (RayActorError, OutOfMemoryError) as error:
            self._client.check()
            raise WorkerError(f"replica {number} died, and its state with it.\n\n{error}") from None
