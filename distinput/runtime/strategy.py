"""The entry point of distributed input: it owns the actors, and hands out distributed datasets."""

import atexit
import numbers
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray

from distinput.errors import DistinputError, check_int
from distinput.locks import Lock
from distinput.nest import Nest
from distinput.pipeline.dataset import Dataset
from distinput.runtime import jobs
from distinput.runtime.actors.collective import DEFAULT_BACKEND
from distinput.runtime.actors.placement import MIN_START_SECONDS, remote_class
from distinput.runtime.actors.supervisor import Supervisor, new_client
from distinput.runtime.client.handle import Handle
from distinput.runtime.client.reader import end_readings
from distinput.runtime.cluster import embedded
from distinput.runtime.dataset import DistributedDataset, Owner
from distinput.runtime.leases import Lease
from distinput.runtime.replicas import reductions
from distinput.runtime.replicas.actor import Replica
from distinput.runtime.replicas.group import Replicas
from distinput.runtime.transport.client import CLOSED
from distinput.runtime.transport.forks import is_forked
from distinput.sharding.context import InputContext
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Group, Layout, even_groups
from distinput.tf_compat.devices import InputWorkers
from distinput.values import PerReplica

_RESERVED_OPTIONS = {"name", "namespace", "lifetime", "max_restarts", "max_task_retries", "max_concurrency"}


class Strategy:
    """Workers that feed replicas. It joins the running Ray, or the one in `RAY_ADDRESS`, or starts its own.

    Use it as a context manager, or call `close()`. One that is dropped, with its datasets, is closed too.
    """

    _supervisor: Supervisor
    _replicas: Replicas
    _closer: _Closer
    _lease: Lease

    def __init__(
        self,
        num_replicas: int = 1,
        num_workers: int | None = None,
        *,
        input_workers: InputWorkers | None = None,
        worker_options: Mapping[str, Any] | None = None,
        replica_options: Mapping[str, Any] | None = None,
        replica_nodes: Sequence[str] | None = None,
        collective: str | None = None,
        timeout: float = 600.0,
        buffer_bytes: int = 256 << 20,
        max_restarts: int = 3,
    ):
        self._groups = _groups(num_replicas, num_workers, input_workers)
        self.num_replicas = self.num_replicas_in_sync = sum(group.replicas for group in self._groups)
        self.num_workers = sum(group.shards for group in self._groups)
        self._buffer_bytes = check_int("buffer_bytes", buffer_bytes, 1)
        max_restarts, backend = check_int("max_restarts", max_restarts, -1), _backend(collective)
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
        if not timeout > 0:
            raise ValueError("timeout must be greater than zero.")
        timeout = min(float(timeout), 1e6)  # Waits refuse an infinite one.
        for_workers, for_replicas = (
            _options("worker_options", worker_options),
            _options("replica_options", replica_options),
        )
        if replica_nodes is not None and len(replica_nodes) != self.num_replicas:
            raise ValueError(
                f"replica_nodes must hold a Ray node id for each of {self.num_replicas} replicas."
            )

        with ExitStack() as undo:
            embedded.acquire(max(timeout, MIN_START_SECONDS))
            undo.callback(embedded.release)
            client = new_client(self.num_workers, len(self._groups), timeout)
            self._supervisor = Supervisor(client, backend, max_restarts)
            undo.callback(self._supervisor.close)
            nodes = replica_nodes or [ray.get_runtime_context().get_node_id()] * self.num_replicas
            self._replicas = Replicas(client, self.num_replicas, for_replicas, nodes)
            undo.callback(self._replicas.close)
            undo.callback(end_readings, client.name)
            undo.callback(setattr, client, "failure", DistinputError(CLOSED))
            # Without options, it is known where replicas would be, and they start with the first `run`.
            if for_replicas:
                self._replicas.start()
            self._supervisor.start(Layout(Method.ROWS, self._groups), self._replicas.nodes, for_workers)
            undo.callback(self._supervisor.update_schedules)  # so that `state_dict()` is right afterwards too
            self._closer = _Closer(undo.pop_all())
        self._lease = Lease(partial(self._supervisor.soon, self._closer.close_beside))

    def distribute_dataset(
        self,
        dataset: Dataset | Callable[[], Dataset],
        *,
        remainder: str = "partial",
        count: Callable[[Any], Any] | None = None,
        readers: int = 1,
    ) -> DistributedDataset:
        """Shard `dataset` over the workers, and split each of its global batches among the replicas.

        A short step is delivered as it is (`remainder="partial"`), filled up (`"pad"`) or left out
        (`"drop"`). A step's count is its rows, or the sum of `count(value)` over the replicas.
        """
        delivery = jobs.Delivery(self._groups, self._buffer_bytes, remainder, count, readers)
        dataset = dataset() if callable(dataset) else dataset
        if not isinstance(dataset, Dataset):
            raise TypeError(f"distribute_dataset needs a Dataset, not {type(dataset).__name__}.")
        return self._own(jobs.split_batches(self._supervisor, dataset.plan, delivery))

    def distribute_datasets_from_function(
        self,
        fn: Callable[[InputContext], Dataset],
        *,
        remainder: str = "partial",
        count: Callable[[Any], Any] | None = None,
        readers: int = 1,
    ) -> DistributedDataset:
        """Each worker calls `fn(context)`, and deals the elements to its replicas in turn, whole."""
        delivery = jobs.Delivery(self._groups, self._buffer_bytes, remainder, count, readers)
        if not callable(fn):
            raise TypeError(f"distribute_datasets_from_function needs a function, not {type(fn).__name__}.")
        return self._own(jobs.deal_elements(self._supervisor, fn, delivery))

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> PerReplica:
        """Call `fn` in every replica's actor.

        A `PerReplica` argument becomes that replica's value, and a `DistributedDataset` its stream.
        """
        if not callable(fn):
            raise TypeError(f"run needs a function, not {type(fn).__name__}.")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, such as args=(step,), not {type(args).__name__}.")
        return self._replicas.run(fn, tuple(args), dict(kwargs or {}))

    def reduce(self, op: str, value: PerReplica, axis: int | None = None) -> Nest:
        """The "sum", "mean", "min" or "max" over replicas, and with `axis=0` over their real rows too."""
        return reductions.reduce(op, value, axis)

    def gather(self, value: PerReplica, axis: int = 0) -> Nest:
        """The replicas' values joined along `axis`, without padding rows."""
        return reductions.gather(value, axis)

    def close(self) -> None:
        """End the actors, and the embedded Ray if no other strategy uses it."""
        self._closer.close()

    def __enter__(self) -> Strategy:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Strategy(num_replicas={self.num_replicas}, num_workers={self.num_workers})"

    def _deal(self, dataset: Dataset, depth: int) -> DistributedDataset:
        """For `MultiDeviceIterator`: whole elements, counted, and made no earlier than their restart."""
        delivery = jobs.Delivery(self._groups, self._buffer_bytes, count=_one, reads_ahead=False, depth=depth)
        return self._own(jobs.deal_elements(self._supervisor, dataset.plan, delivery))

    def _own(self, handle: Handle) -> DistributedDataset:
        return DistributedDataset(handle, owner=Owner(self._supervisor, self._replicas, self._lease))


class _Closer:
    """Closes a strategy once: when asked, when it is dropped, or at exit. It does not keep it alive."""

    def __init__(self, undo: ExitStack):
        self._undo = undo
        self._lock = Lock()
        atexit.register(self.close)

    def close(self) -> None:
        if not is_forked():  # A forked child must leave its parent's actors alone.
            with self._lock:
                self._undo.close()
                atexit.unregister(self.close)

    async def close_beside(self) -> None:
        """For the supervisor's thread, which closing waits for."""
        threading.Thread(target=self.close, name="distinput-close", daemon=True).start()


def _one(element: Nest) -> int:
    return 1


def _groups(
    num_replicas: int, num_workers: int | None, input_workers: InputWorkers | None
) -> tuple[Group, ...]:
    replicas = check_int("num_replicas", num_replicas, 1)
    workers = replicas if num_workers is None else check_int("num_workers", num_workers, 1)
    if input_workers is None:
        return even_groups(replicas, workers)
    if not isinstance(input_workers, InputWorkers):
        raise TypeError(f"input_workers must be an InputWorkers, not {type(input_workers).__name__}.")
    counts = [len(input_workers.compute_devices_for_worker(i)) for i in range(input_workers.num_workers)]
    if replicas not in (1, sum(counts)) or num_workers not in (None, len(counts)):
        raise ValueError(
            f"input_workers has {len(counts)} workers and {sum(counts)} replicas: leave both numbers out."
        )
    return tuple(Group(count, 1) for count in counts)


def _backend(collective: str | None) -> str:
    if collective is None:
        return DEFAULT_BACKEND
    if not isinstance(collective, str) or collective.upper() not in (DEFAULT_BACKEND, "GLOO"):
        raise ValueError(
            f'collective must be None or "gloo", not {collective!r}: the flags are summed on CPUs.'
        )
    return collective.upper()


def _options(name: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{name} must be a dict of Ray actor options, not {type(options).__name__}.")
    if reserved := _RESERVED_OPTIONS & (options or {}).keys():
        raise ValueError(f"{name} may not set {', '.join(sorted(reserved))}: the strategy does.")
    remote_class(Replica).options(**options or {})  # Ray checks them without being connected.
    return dict(options or {})
