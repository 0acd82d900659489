"""Choosing where a plan is sharded, and rewriting it for each worker."""

import enum
from dataclasses import dataclass, replace

from distinput.errors import ShardingError, check_index, check_int
from distinput.pipeline.core.explain import explain
from distinput.pipeline.core.node import Node, Shard
from distinput.pipeline.dataset import Dataset
from distinput.pipeline.ops import order
from distinput.pipeline.ops.dropping import Filter
from distinput.pipeline.ops.file_source import Files
from distinput.pipeline.ops.grouping import Grouping
from distinput.pipeline.ops.window import Window
from distinput.pipeline.options import AutoShardPolicy
from distinput.sharding.nodes import Dealt, Sharded
from distinput.sharding.reasons import division, obstacles, repeated_work
from distinput.sharding.shares import by_files, by_shares


class Method(enum.Enum):
    """How workers divide a pipeline. Checkpoints hold these values."""

    ROWS = "rows"  # Every worker follows the one-process order, and computes its replicas' rows.
    BATCHES = "batches"  # The same order, but workers take turns to compute a whole batch.
    SHARES = "shares"  # Every worker runs the pipeline over its own share of each source.
    FILES = "files"
    HINT = "hint"
    OFF = "off"
    FUNCTION = "function"  # Every worker builds its own pipeline.

    @property
    def one_sequence(self) -> bool:
        return self in (Method.ROWS, Method.BATCHES)

    @property
    def by_user(self) -> bool:
        return self in (Method.HINT, Method.OFF, Method.FUNCTION)


_MEANINGS = {
    Method.ROWS: "by rows, at the source: each worker computes only its own part of the one-process order",
    Method.BATCHES: "by batches, at the source: workers take turns, because a function needs whole batches",
    Method.SHARES: "at the sources: each worker runs the pipeline over its own share",
    Method.FILES: "by files: worker i reads files i, i + n, ...",
    Method.HINT: "at the SHARD_HINT",
    Method.OFF: "nowhere: every worker delivers everything",
}


@dataclass(frozen=True)
class Sharding:
    policy: AutoShardPolicy
    method: Method
    reasons: str


def auto_shard(
    dataset: Dataset, num_workers: int, index: int, policy: AutoShardPolicy = AutoShardPolicy.AUTO
) -> Dataset:
    """The part of `dataset` that worker `index` of `num_workers` gets. Reads no data."""
    if not isinstance(dataset, Dataset):
        raise TypeError(f"auto_shard needs a Dataset, not {type(dataset).__name__}.")
    num_workers = check_int("num_workers", num_workers, 1)
    index = check_index("index", index, num_workers)
    sharding = choose(dataset.plan, num_workers, AutoShardPolicy.of(policy), splits_batches=False)
    shard = Shard(index, (1,) * num_workers)
    plan = rewrite(dataset.plan, sharding.method, shard)
    if sharding.method.one_sequence and num_workers > 1:
        plan = order.shard(plan, num_workers, index)
    title = f"auto_shard({num_workers}, {index}, {sharding.policy.name})"
    if isinstance(plan, Sharded):
        return Dataset(replace(plan, title=title, reasons=sharding.reasons))
    return Dataset(Sharded(None, title, sharding.reasons, inputs=(plan,)))


def choose(plan: Node, workers: int, policy: AutoShardPolicy, splits_batches: bool) -> Sharding:
    """The method for `plan`, or a `ShardingError` that says why `policy` cannot be followed."""
    chosen = [node.policy for node in plan.walk() if isinstance(node, order.Options)]
    policy = chosen[-1] if chosen and chosen[-1] is not AutoShardPolicy.AUTO else policy
    if workers == 1:
        return Sharding(policy, Method.ROWS, "Not sharded: there is one worker.")
    _check_hints(plan, policy)
    notes: list[str] = []
    if policy is AutoShardPolicy.AUTO and _shares_save_work(shares := by_shares(plan, workers)):
        method, notes = Method.SHARES, division(shares, workers)
    elif policy in (AutoShardPolicy.AUTO, AutoShardPolicy.DATA):
        method = in_sequence(plan) if splits_batches else Method.ROWS
        notes = repeated_work(plan) + (obstacles(plan, workers) if policy is AutoShardPolicy.AUTO else [])
    elif policy is AutoShardPolicy.FILE:
        method = Method.FILES
        by_files(plan, workers)
    else:
        method = Method[policy.name]
    summary = f"Sharded over {workers} workers under {policy.name}, {_MEANINGS[method]}."
    return Sharding(policy, method, "\n".join([summary, *dict.fromkeys(notes)]))


def in_sequence(plan: Node) -> Method:
    """How replicas get their rows when the one-process order is kept."""
    return Method.BATCHES if _needs_whole_batches(plan) else Method.ROWS


def rewrite(plan: Node, method: Method, shard: Shard) -> Node:
    """The plan that `shard` runs."""
    count = len(shard.weights)
    if method is Method.SHARES:
        return Sharded(shard._replace(rotates=True), "", "", inputs=(by_shares(plan, count),))
    if method is Method.FILES:
        return Sharded(shard, "", "", inputs=(by_files(plan, count, shard.number),))
    count, number = (count, shard.number) if method is Method.HINT else (1, 0)
    return plan.rewrite(lambda n: order.shard(n.input, count, number) if isinstance(n, order.Hint) else n)


def describe(plan: Node, sharding: Sharding) -> str:
    return f"{explain(plan)}\n\n{sharding.reasons}"


def _check_hints(plan: Node, policy: AutoShardPolicy) -> None:
    def hints_on_each_path(node: Node) -> set[int]:
        below = set().union(*map(hints_on_each_path, node.inputs)) or {0}
        return {count + isinstance(node, order.Hint) for count in below}

    counts = hints_on_each_path(plan)
    if policy is not AutoShardPolicy.HINT:
        if counts != {0}:
            raise ShardingError(
                f"The pipeline has a SHARD_HINT, so the policy must be HINT, not {policy.name}."
            )
    elif counts == {0}:
        raise ShardingError(
            "HINT needs shard(di.SHARD_HINT, di.SHARD_HINT) in the pipeline, and there is none."
        )
    elif max(counts) > 1:
        raise ShardingError("The pipeline has two hints in a row, so most examples would reach no worker.")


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


def _needs_whole_batches(node: Node) -> bool:
    """Whether a user function would run on every worker if each computed its own rows of a batch."""
    if isinstance(node, Grouping) and not isinstance(node, Window):
        return False
    if node.inputs and node.keeps_rows and node.batch_axes:
        return any(map(_needs_whole_batches, node.inputs))
    return any(each.calls_user for each in _lazy_part(node))
