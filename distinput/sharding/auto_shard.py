"""One worker's own dataset, with no Ray and no exchange: it has a share of the data, and not of the work."""

from dataclasses import replace

from distinput.errors import check_index, check_int
from distinput.pipeline.core.node import Node, Shard
from distinput.pipeline.dataset import Dataset
from distinput.pipeline.ops import order
from distinput.pipeline.ops.dropping import Filter
from distinput.pipeline.ops.file_source import Files
from distinput.pipeline.options import AutoShardPolicy
from distinput.sharding.nodes import Dealt, Sharded
from distinput.sharding.planner import Method, Sharding, choose, rewrite, summary
from distinput.sharding.reasons import division, obstacles, repeated_work
from distinput.sharding.shares import by_shares


def auto_shard(
    dataset: Dataset, num_workers: int, index: int, policy: AutoShardPolicy = AutoShardPolicy.AUTO
) -> Dataset:
    """The part of `dataset` that worker `index` of `num_workers` gets. Reads no data."""
    if not isinstance(dataset, Dataset):
        raise TypeError(f"auto_shard needs a Dataset, not {type(dataset).__name__}.")
    num_workers = check_int("num_workers", num_workers, 1)
    index = check_index("index", index, num_workers)
    sharding = _choose(dataset.plan, num_workers, AutoShardPolicy.of(policy))
    shard = Shard(index, (1,) * num_workers)
    plan = rewrite(dataset.plan, sharding.method, shard)
    if sharding.method.one_sequence and num_workers > 1:
        plan = order.shard(plan, num_workers, index)
    title = f"auto_shard({num_workers}, {index}, {sharding.policy.name})"
    if isinstance(plan, Sharded):
        return Dataset(replace(plan, title=title, reasons=sharding.reasons))
    return Dataset(Sharded(None, title, sharding.reasons, inputs=(plan,)))


def _choose(plan: Node, workers: int, policy: AutoShardPolicy) -> Sharding:
    sharding = choose(plan, workers, policy, splits_batches=False)
    if workers == 1 or not sharding.method.one_sequence:
        return sharding
    policy, is_auto = sharding.policy, sharding.policy is AutoShardPolicy.AUTO
    if is_auto and _shares_save_work(shares := by_shares(plan, workers)):
        method, notes = Method.SHARES, division(shares, workers)
    else:
        method, notes = Method.ROWS, repeated_work(plan) + (obstacles(plan, workers) if is_auto else [])
    return Sharding(policy, method, summary(workers, policy, method, notes))


def _shares_save_work(shares: Node) -> bool:
    """Whether `shares` divides work that every worker would do in full to follow the one-process order."""
    divided = _within_share(shares)
    if any(isinstance(node, Files) for node in divided):
        return True
    # An eager operation computes all its input, and so runs the functions that would have been lazy.
    eager = [node for node in divided if node.eager]
    forced = [each for node in eager for upstream in node.inputs for each in _lazy_part(upstream)]
    # A predicate straight over cheap rows is repeated, for the sake of the order. Nothing else is.
    return any(node.calls_user and not isinstance(node, Filter) for node in eager + forced)


def _within_share(node: Node) -> list[Node]:
    """The operations that see only the shard's share."""
    below = () if isinstance(node, Dealt) else node.inputs
    return [node, *(each for upstream in below for each in _within_share(upstream))]


def _lazy_part(node: Node) -> list[Node]:
    """The operations from `node` up that run only for the elements that are picked."""
    return [] if node.eager else [node, *(each for below in node.inputs for each in _lazy_part(below))]
