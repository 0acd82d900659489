"""Rewriting a plan so that each shard runs over its own share of the sources."""

from dataclasses import replace

from distinput.errors import ShardingError
from distinput.pipeline.core.node import Node
from distinput.pipeline.ops import order
from distinput.pipeline.ops.file_source import FileRecords, Files
from distinput.pipeline.ops.grouping import Unbatch
from distinput.pipeline.ops.nested import FlatMap
from distinput.pipeline.ops.pack import Pack
from distinput.sharding.nodes import Dealt


def by_shares(node: Node, workers: int, by_size: bool = False) -> Node:
    """`node` for a shard, cut as near the sources as keeps the examples.

    `by_size` says that a listed file will become many examples, so that its size is its weight.
    """
    if isinstance(node, Files):
        if (by_size or isinstance(node, FileRecords)) and node.divides_among(workers):
            return replace(node, deal="bytes")
    elif node.inputs and node.order_free and not opens_too_few(node, workers):
        by_size = by_size or _opens(node) or isinstance(node, Pack)
        return node.with_inputs([by_shares(each, workers, by_size) for each in node.inputs])
    return Dealt(inputs=(node,))


def opens_too_few(node: Node, workers: int) -> bool:
    return _opens(node) and node.input.size is not None and node.input.size < workers


def _opens(node: Node) -> bool:
    """Whether each element of its input holds any number of examples, as a loaded file does."""
    return isinstance(node, FlatMap) or (isinstance(node, Unbatch) and not node.input.batch_axes)


def by_files(node: Node, workers: int, number: int = 0) -> Node:
    """`node` for shard `number` under FILE, or a `ShardingError`."""
    if isinstance(node, FlatMap) and _repeats_a_listing(node.input) and not opens_too_few(node, workers):
        # tf.data deals the repeated names, so that few files can still serve many workers.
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
    inputs = [by_files(each, workers, number) for each in node.inputs]
    if not node.order_free:
        raise ShardingError(f"FILE would change which examples {node.describe()} keeps. Use AUTO.")
    return node.with_inputs(inputs)


def _repeats_a_listing(node: Node) -> bool:
    return isinstance(node, order.Repeat) and type(node.input) is Files
