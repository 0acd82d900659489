"""Input for a Ray Train loop: every rank asks for its stream, and rank 0 runs the strategy."""

from collections.abc import Callable
from typing import Any

import ray
import ray.train
from ray.train.collective import barrier, broadcast_from_rank_zero

from distinput.errors import check_int
from distinput.pipeline.dataset import Dataset
from distinput.runtime.cluster import ray_private
from distinput.runtime.cluster.rendezvous import Ranks, meet
from distinput.runtime.dataset import DistributedDataset, ReplicaStream
from distinput.runtime.strategy import Strategy

__all__ = ["get_stream"]


# Rank 0 never closes these, since other ranks may still read after its loop has returned. Ray Train ends
# its process once all ranks are done, or one has failed, and Ray then ends the actors that it made.
_strategies: list[tuple[dict[str, Any], Strategy]] = []
_gathered: dict[int, Any] = {}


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
    ranks = _TrainRanks()
    nodes = meet(ranks)

    def distribute() -> list[ReplicaStream]:
        replicas, spare = divmod(ranks.size, check_int("readers", readers, 1))
        if spare:
            raise ValueError(f"readers={readers} does not divide the world size, {ranks.size}.")
        strategy = _shared_strategy(num_replicas=replicas, replica_nodes=nodes[::readers], **strategy_options)
        dist = strategy.distribute_dataset(dataset, remainder=remainder, count=count, readers=readers)
        _restore(dist, state)
        return [dist.replica(*divmod(each, readers)) for each in range(ranks.size)]

    return ranks.first(distribute)[ranks.rank]


class _TrainRanks(Ranks):
    def __init__(self) -> None:
        context = ray.train.get_context()
        self.rank, self.size = context.get_world_rank(), context.get_world_size()

    def broadcast[T](self, value: T) -> T:
        # By reference, since Ray Train's broadcast is meant for less than a kilobyte.
        [stored] = broadcast_from_rank_zero([] if self.rank else [ray.put([value])])
        return ray.get(stored)[0] if self.rank else value

    def gather[T](self, value: T) -> list[T]:
        first = self.broadcast(ray.get_runtime_context().current_actor)
        ray.get(ray_private.call_in(first, _note, self.rank, value))
        barrier()
        return self.broadcast([] if self.rank else [_gathered.pop(rank) for rank in range(self.size)])


def _note(actor: object, rank: int, value: Any) -> None:
    """Runs in rank 0's process: Ray Train has a broadcast, but no gather."""
    _gathered[rank] = value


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
