"""Computing an operation's input, a run of elements to each task."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from distinput.pipeline.core.blocks import Block, Concrete
from distinput.pipeline.core.cursor import Mark, forced
from distinput.pipeline.core.node import Context, Node

Work = Callable[[Concrete], tuple[Concrete, Any]]


class Computed(NamedTuple):
    mark: Mark  # of the first element
    block: Block  # lazy, but its `failures()` are all known
    facts: Any


def computed(node: Node, context: Context, mark: Mark | None, work: Work | None = None) -> Iterator[Computed]:
    """A node's elements, each computed by one worker.

    That worker also calls `work`, which returns a block with an element for each that it was given, and
    the facts that the operation steers by, such as lengths.
    """
    for start, block in forced(node, context, mark):
        yield Computed(start, *(work(block) if work else (block, None)))
