"""Choosing where a plan is sharded, and rewriting it for each worker."""

import enum
from dataclasses import dataclass

from distinput.errors import ShardingError
from distinput.pipeline.core.explain import explain
from distinput.pipeline.core.node import Node, Shard
from distinput.pipeline.ops import order
from distinput.pipeline.ops.cache import Cache
from distinput.pipeline.ops.file_source import DEFAULT_INTERLEAVE, FileRecords
from distinput.pipeline.ops.grouping import Grouping
from distinput.pipeline.ops.nested import FlatMap
from distinput.pipeline.ops.sources import FromGenerator
from distinput.pipeline.options import AutoShardPolicy
from distinput.sharding.nodes import Sharded
from distinput.sharding.shares import by_files, by_shares


class Method(enum.Enum):
    """How workers divide a pipeline. Checkpoints hold these values."""

    ROWS = "rows"  # Every worker follows the one-process order, and computes its replicas' rows.
    BATCHES = "batches"  # The same order, but workers take turns to compute a whole batch.
    SHARES = (
        "shares"  # Each has its own share of each source: `auto_shard`, and checkpoints of format 1 or 2.
    )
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
    Method.ROWS: "by rows: each worker computes only its own part of the one-process order",
    Method.BATCHES: "by batches: workers take turns, because batches are made or changed whole",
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


def choose(plan: Node, workers: int, policy: AutoShardPolicy, splits_batches: bool) -> Sharding:
    """The method for `plan`, or a `ShardingError` that says why `policy` cannot be followed."""
    chosen = [node.policy for node in plan.walk() if isinstance(node, order.Options)]
    policy = chosen[-1] if chosen and chosen[-1] is not AutoShardPolicy.AUTO else policy
    if workers == 1:
        return Sharding(policy, Method.ROWS, "Not sharded: there is one worker.")
    _check_hints(plan, policy)
    notes: list[str] = []
    if policy in (AutoShardPolicy.AUTO, AutoShardPolicy.DATA):
        method = in_sequence(plan) if splits_batches else Method.ROWS
        notes = [note for node in plan.walk() if (note := _exchanged(node))]
    elif policy is AutoShardPolicy.FILE:
        method = Method.FILES
        by_files(plan, workers)
    else:
        method = Method[policy.name]
    return Sharding(policy, method, summary(workers, policy, method, notes))


def summary(workers: int, policy: AutoShardPolicy, method: Method, notes: list[str]) -> str:
    headline = f"Sharded over {workers} workers under {policy.name}, {_MEANINGS[method]}."
    return "\n".join([headline, *dict.fromkeys(notes)])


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


def _exchanged(node: Node) -> str | None:
    """How the work of `node` is divided, if its results pass between workers."""
    if isinstance(node, FileRecords):
        if all(node.can_divide(file) for file in node.files):
            return f"{node.describe()}: each piece is read by one worker."
        readers = node.interleave or f"{DEFAULT_INTERLEAVE} under a shuffle, and otherwise 1"
        return (
            f"{node.describe()}: a file that cannot be cut is read by one worker, so there are about as many "
            f"readers as interleave ({readers}). What follows is spread over all workers."
        )
    if isinstance(node, FromGenerator):
        return f"{node.describe()} runs on one worker. What follows is spread over all workers."
    if isinstance(node, FlatMap):
        return f"{node.describe()}: each inner dataset runs on one worker, with its functions."
    if node.eager or isinstance(node, Cache):
        return f"{node.describe()}: one worker computes each element, and the one that needs it fetches it."
    return None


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


def _needs_whole_batches(node: Node) -> bool:
    """Whether every worker would compute or fetch all of a batch, only to take its own rows of it."""
    if isinstance(node, Grouping):
        return False
    if node.inputs and node.keeps_rows and node.batch_axes:
        return any(map(_needs_whole_batches, node.inputs))
    return any(each.calls_user or _exchanged(each) for each in node.walk())
