"""Input for a Ray Train loop: every rank asks for its stream, and rank 0 runs the strategy."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray
import ray.train
from ray.train.collective import barrier, broadcast_from_rank_zero

from distinput.errors import check_int
from distinput.pipeline.dataset import Dataset
from distinput.runtime.dataset import DistributedDataset, ReplicaStream
from distinput.runtime.strategy import Strategy
from distinput.runtime.transport.failed import Failed

__all__ = ["get_stream"]

T = TypeVar("T")

# Rank 0 never closes these, since other ranks may still read after its loop has returned. Ray Train ends
# its process once all ranks are done, or one has failed, and Ray then ends the actors that it made.
_strategies: list[tuple[dict[str, Any], Strategy]] = []
_node_of_rank: dict[int, str] = {}


def get_stream(
    dataset: Dataset | Callable[[], Dataset],
    state: dict[str, Any] | None = None,
    *,
    remainder: str = "partial",
    count: Callable[[Any], Any] | None = None,
    readers: int = 1,
    **strategy_options: Any,
) -> ReplicaStream:
    """This rank's stream of `dataset`, going on from `state`, which any world size may have saved.

    Every rank must call this, and rank 0's arguments count. `readers` consecutive ranks share a replica.
    `strategy_options`, such as `num_workers`, go to `Strategy`; calls that agree on them share its actors.
    """
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()

    def distribute() -> list[ReplicaStream]:
        replicas, spare = divmod(world_size, check_int("readers", readers, 1))
        if spare:
            raise ValueError(f"readers={readers} does not divide the world size, {world_size}.")
        nodes = [_node_of_rank[first] for first in range(0, world_size, readers)]
        strategy = _shared_strategy(num_replicas=replicas, replica_nodes=nodes, **strategy_options)
        dist = strategy.distribute_dataset(dataset, remainder=remainder, count=count, readers=readers)
        _restore(dist, state)
        return [dist.replica(*divmod(each, readers)) for each in range(world_size)]

    first_rank = _from_rank_zero(rank, lambda: ray.get_runtime_context().current_actor)
    ray.get(first_rank.__ray_call__.remote(_note_node, rank, ray.get_runtime_context().get_node_id()))
    barrier()
    return _from_rank_zero(rank, distribute)[rank]


def _note_node(actor: object, rank: int, node: str) -> None:
    """Runs in rank 0's process: Ray Train has a broadcast, but no gather."""
    _node_of_rank[rank] = node


def _shared_strategy(**options: Any) -> Strategy:
    for earlier, strategy in _strategies:
        if earlier == options:
            return strategy
    _strategies.append((options, Strategy(**options)))
    return _strategies[-1][1]


def _restore(dist: DistributedDataset, state: dict[str, Any] | None) -> None:
    try:
        if state is not None:
            dist.load_state_dict(state)
    except BaseException:
        dist.close()
        raise


def _from_rank_zero(rank: int, make: Callable[[], T]) -> T:
    """What `make` returns or raises on rank 0, on every rank."""

    def share(outcome: Any) -> Any:
        # By reference, since Ray Train's broadcast is meant for less than a kilobyte.
        return broadcast_from_rank_zero([ray.put([outcome])])

    if rank:
        [outcome] = ray.get(broadcast_from_rank_zero([])[0])
        if type(outcome) is Failed:
            raise outcome.error
        return outcome
    try:
        outcome = make()
    except Exception as error:
        share(Failed.of(error, "rank 0"))
        raise
    share(outcome)
    return outcome
