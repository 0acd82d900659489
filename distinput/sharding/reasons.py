"""What `explain()` says about a sharded plan: what is divided, what is repeated, and why."""

from distinput.pipeline.core.node import Node
from distinput.pipeline.ops import order
from distinput.pipeline.ops.cache import Cache
from distinput.pipeline.ops.file_source import FileRecords, Files
from distinput.pipeline.ops.grouping import Grouping
from distinput.pipeline.ops.sources import FromGenerator
from distinput.sharding.nodes import Dealt
from distinput.sharding.shares import opens_too_few


def repeated_work(node: Node, obstacle: Node | None = None) -> list[str]:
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
    return [note for each in node.inputs for note in repeated_work(each, below)] + notes


def obstacles(node: Node, workers: int) -> list[str]:
    """Why no share can be cut further toward the sources."""
    if isinstance(node, FileRecords) and not node.divides_among(workers):
        return [f"{node.describe()} has fewer files (or row groups) than workers, and they cannot be cut."]
    if opens_too_few(node, workers):
        return [f"{node.describe()} is in the way: its input has fewer elements than there are workers."]
    if node.inputs and not node.order_free:
        if not repeated_work(node):
            return []
        note = f"{node.describe()} is in the way: on a share of its input it would keep other examples."
        if isinstance(node, Grouping) and node.drop_remainder:
            note += ' To read less, leave out drop_remainder and distribute with remainder="pad" or "drop".'
        return [note]
    return [note for each in node.inputs for note in obstacles(each, workers)]


def division(node: Node, workers: int, endless: bool = False) -> list[str]:
    """How a plan that `by_shares` made is divided."""
    if isinstance(node, Files):
        is_cut = any(map(node.can_cut if len(node.files) < workers else node.can_divide, node.files))
        unit = "runs of bytes, cut between records" if is_cut else "whole files"
        return [f"{node.describe()} is divided evenly by size, into {unit}."]
    if isinstance(node, Dealt):
        dealt = f"The elements of {node.input.describe()} are dealt among the workers."
        return [dealt, *repeated_work(node.input), *obstacles(node.input, workers)]
    endless = endless or (isinstance(node, order.Repeat) and node.count is None)
    notes = [note for each in node.inputs for note in division(each, workers, endless)]
    if endless and isinstance(node, Cache):
        notes.append("Shares move on with each pass of repeat(), so every worker comes to cache everything.")
    return notes
