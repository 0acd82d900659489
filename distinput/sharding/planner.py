"""Choosing where a plan is sharded, and rewriting it for each worker."""

import enum
from dataclasses import dataclass, replace

from distinput.errors import ShardingError, check_int
from distinput.pipeline import order
from distinput.pipeline.cache import Cache
from distinput.pipeline.dataset import Dataset
from distinput.pipeline.explain import explain
from distinput.pipeline.file_source import FileRecords, Files
from distinput.pipeline.functions import Filter
from distinput.pipeline.grouping import Grouping, Window
from distinput.pipeline.nested import FlatMap
from distinput.pipeline.node import Lane, Node
from distinput.pipeline.options import AutoShardPolicy
from distinput.pipeline.sources import FromGenerator
from distinput.sharding.nodes import Dealt, Shard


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
    num_workers, index = check_int("num_workers", num_workers, 1), check_int("index", index)
    if not 0 <= index < num_workers:
        raise ValueError(f"index must be between 0 and {num_workers - 1}")
    sharding = choose(dataset.plan, num_workers, AutoShardPolicy.of(policy), splits_batches=False)
    lane = Lane(index, (1,) * num_workers)
    plan = rewrite(dataset.plan, sharding.method, lane)
    if sharding.method.one_sequence and num_workers > 1:
        plan = order.shard(plan, num_workers, index)
    title = f"auto_shard({num_workers}, {index}, {sharding.policy.name})"
    if isinstance(plan, Shard):
        return Dataset(replace(plan, title=title, reasons=sharding.reasons))
    return Dataset(Shard(None, title, sharding.reasons, inputs=(plan,)))


def choose(plan: Node, workers: int, policy: AutoShardPolicy, splits_batches: bool) -> Sharding:
    """The method for `plan`, or a `ShardingError` that says why `policy` cannot be followed."""
    chosen = [node.policy for node in plan.walk() if isinstance(node, order.Options)]
    policy = chosen[-1] if chosen and chosen[-1] is not AutoShardPolicy.AUTO else policy
    if workers == 1:
        return Sharding(policy, Method.ROWS, "Not sharded: there is one worker.")
    _check_hints(plan, policy)
    notes: list[str] = []
    if policy is AutoShardPolicy.AUTO and _pays(shares := _shares(plan, workers)):
        method, notes = Method.SHARES, _notes(shares, workers)
    elif policy in (AutoShardPolicy.AUTO, AutoShardPolicy.DATA):
        method = in_sequence(plan) if splits_batches else Method.ROWS
        notes = _repeated(plan, None) + (_obstacles(plan, workers) if policy is AutoShardPolicy.AUTO else [])
    elif policy is AutoShardPolicy.FILE:
        method = Method.FILES
        _files(plan, workers)
    else:
        method = Method[policy.name]
    summary = f"Sharded over {workers} workers under {policy.name}, {_MEANINGS[method]}."
    return Sharding(policy, method, "\n".join([summary, *dict.fromkeys(notes)]))


def in_sequence(plan: Node) -> Method:
    """How replicas get their rows when the one-process order is kept."""
    return Method.BATCHES if _needs_whole_batches(plan) else Method.ROWS


def rewrite(plan: Node, method: Method, lane: Lane) -> Node:
    """The plan that `lane` runs."""
    count = len(lane.weights)
    if method is Method.SHARES:
        return Shard(lane._replace(rotates=True), "", "", inputs=(_shares(plan, count),))
    if method is Method.FILES:
        return Shard(lane, "", "", inputs=(_files(plan, count, lane.number),))
    count, number = (count, lane.number) if method is Method.HINT else (1, 0)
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


def _shares(node: Node, workers: int, opened: bool = False) -> Node:
    """`node` for a lane, cut as near the sources as keeps the examples. `opened` is below a flat_map."""
    if isinstance(node, Files):
        if (opened or isinstance(node, FileRecords)) and _divides(node, workers):
            return replace(node, deal="bytes")
    elif node.inputs and node.order_free and not _opens_too_few(node, workers):
        opened = opened or isinstance(node, FlatMap)
        return node.with_inputs([_shares(each, workers, opened) for each in node.inputs])
    return Dealt(inputs=(node,))


def _divides(source: Files, workers: int) -> bool:
    return len(source.files) >= workers or any(map(source.can_cut, source.files))


def _opens_too_few(node: Node, workers: int) -> bool:
    return isinstance(node, FlatMap) and node.input.size is not None and node.input.size < workers


def _pays(node: Node, computed: bool = False) -> bool:
    """Whether shares save work over keeping the one-process order. `computed` is below an eager operation."""
    if isinstance(node, Files):
        return True
    if isinstance(node, Dealt):
        return computed and any(each.calls_user for each in _lazy_part(node.input))
    # A predicate straight over cheap rows is repeated, for the sake of the order. Nothing else is.
    if node.calls_user and (computed or node.eager) and not isinstance(node, Filter):
        return True
    return any(_pays(each, computed or node.eager) for each in node.inputs)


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


def _repeated(node: Node, obstacle: Node | None) -> list[str]:
    """The work that every worker does in full, when elements are picked above `node`."""
    notes = []
    if isinstance(node, FileRecords):
        notes.append(f"Every worker reads all of {node.describe()}.")
    elif isinstance(node, FromGenerator):
        notes.append(f"Every worker runs all of {node.describe()}: a generator cannot skip ahead.")
    elif node.calls_user and (node.eager or obstacle):
        cause = obstacle or node
        notes.append(f"Every worker runs all of {node.describe()}: {cause.describe()} is in the way.")
    below = obstacle or (node if node.eager else None)
    return [note for each in node.inputs for note in _repeated(each, below)] + notes


def _obstacles(node: Node, workers: int) -> list[str]:
    """Why no share can be cut further toward the sources."""
    if isinstance(node, FileRecords) and not _divides(node, workers):
        return [f"{node.describe()} has fewer files than workers, and they cannot be cut."]
    if _opens_too_few(node, workers):
        return [f"{node.describe()} is in the way: it opens fewer datasets than there are workers."]
    if node.inputs and not node.order_free:
        if not _repeated(node, None):
            return []
        note = f"{node.describe()} is in the way: on a share of its input it would keep other examples."
        if isinstance(node, Grouping) and node.drop_remainder:
            note += ' To read less, leave out drop_remainder and distribute with remainder="pad" or "drop".'
        return [note]
    return [note for each in node.inputs for note in _obstacles(each, workers)]


def _notes(node: Node, workers: int, endless: bool = False) -> list[str]:
    if isinstance(node, Files):
        unit = "runs of bytes, cut between records" if any(map(node.can_cut, node.files)) else "whole files"
        return [f"{node.describe()} is divided evenly by size, into {unit}."]
    if isinstance(node, Dealt):
        dealt = f"The elements of {node.input.describe()} are dealt among the workers."
        return [dealt, *_repeated(node.input, None), *_obstacles(node.input, workers)]
    endless = endless or (isinstance(node, order.Repeat) and node.count is None)
    notes = [note for each in node.inputs for note in _notes(each, workers, endless)]
    if endless and isinstance(node, Cache):
        notes.append("Shares move on with each pass of repeat(), so every worker comes to cache everything.")
    return notes


def _files(node: Node, workers: int, number: int = 0) -> Node:
    if isinstance(node, FlatMap) and _repeats_a_listing(node.input):
        # tf.data deals the repeated names, so that few files can still serve many workers.
        if node.input.size is None or node.input.size >= workers:
            return node.with_inputs([order.shard(node.input, workers, number)])
    if isinstance(node, Files):
        if len(node.files) < workers:
            raise ShardingError(
                f"FILE needs a file for each of {workers} workers, but {node.describe()} has "
                f"{len(node.files)}. AUTO can cut files."
            )
        return replace(node, deal="files")
    if not node.inputs:
        raise ShardingError(f"FILE needs sources that are files, and {node.describe()} is not. Use AUTO.")
    inputs = [_files(each, workers, number) for each in node.inputs]
    if not node.order_free:
        raise ShardingError(f"FILE would change which examples {node.describe()} keeps. Use AUTO.")
    return node.with_inputs(inputs)


def _repeats_a_listing(node: Node) -> bool:
    return isinstance(node, order.Repeat) and type(node.input) is Files
