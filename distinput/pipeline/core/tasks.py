"""Computing an operation's input, a run of elements to each task."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distinput.pipeline.core.blocks import ROW_BYTES, Block, Concrete, advanced, join
from distinput.pipeline.core.columns import Index
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Cursor, Mark, Pace, forced, moved
from distinput.pipeline.core.exchange import Part
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.node import Context, Node
from distinput.pipeline.core.origins import Origins

Work = Callable[[Concrete], tuple[Concrete | None, Any]]
# The origins of a work's result, from those of its input and its facts.
Trace = Callable[[Origins, Any], Origins]

_TASK_SECONDS = 0.02
_TASK_BYTES = 2 << 20
_PART = Limit(0.1, 4 << 20)
_OPEN_BYTES = 16 << 20  # for the blocks of all open streams together
_LEAST_BYTES = 1 << 12
_FEW_WORKERS = 8  # With more, tasks grow, so that each worker has no more facts to follow.


class Computed(NamedTuple):
    mark: Mark  # of the first element
    block: Block  # lazy, but its `failures()` are all known
    facts: Any


class Span(NamedTuple):
    """The input of one task."""

    mark: Mark
    number: int  # of its first element, from where reading began
    block: Block
    threads: int  # how many elements to compute together


def computed(
    node: Node, context: Context, mark: Mark | None, work: Work | None = None, trace: Trace | None = None
) -> Iterator[Computed]:
    """A node's elements, each computed by one worker.

    That worker also calls `work`, which returns a block and the facts that the operation steers by, such as
    lengths. Without `trace`, the block has an element for each that `work` was given. It may be empty.
    """
    if context.exchange.size == 1:
        for start, block in forced(node, context, mark, Pace(nbytes=share_of(_TASK_BYTES / 2, context))):
            made, facts = work(block) if work else (block, None)
            if made is not None and len(made):
                yield Computed(start, made, facts)
        return

    def task(span: Span) -> Iterator[Part]:
        for first, block in in_pieces(span.block, span.threads):
            made, facts = work(block) if work else (block, None)
            yield Part(made, (first, first + len(block), facts))

    for span, (result, (first, stop, told), *_) in spread(node, context, mark, task):
        if result is not None:
            origins = span.block.origins.take(slice(first, stop))
            result.origins = trace(origins, told) if trace else origins
            yield Computed(moved(span.mark, first), result, told)


def spread(
    node: Node,
    context: Context,
    mark: Mark | None,
    task: Callable[[Span], Iterator[Part]],
    keep: bool = False,
    stays_small: Callable[[Part], bool] | None = None,
) -> Iterator[tuple[Span, Part]]:
    """The parts of `task` of each run of a node's elements. Runs are sized by how earlier ones went."""
    exchange, cursor, stage = context.exchange, Cursor(node, context, mark), node.describe()
    scale = max(1.0, exchange.size / _FEW_WORKERS)
    pace = exchange.memo.setdefault(
        (node, Pace), Pace(_TASK_SECONDS * scale, share_of(_TASK_BYTES * scale, context))
    )
    threads, number = agreed_threads(node, context), 0
    pending: deque[tuple[Span, Iterator[Part]]] = deque()
    while True:
        while len(pending) < max(1, 2 * exchange.size // context.open_streams) and cursor.fill(1):
            count = cursor.groups(threads, pace.count(threads))
            span = Span(cursor.mark(), number, cursor.take(count), threads)
            pending.append((span, exchange.submit(stage, partial(task, span), keep=keep)))
            number += count
        if not pending:
            return
        (span, parts), seconds, nbytes, may_grow = pending.popleft(), 0.0, 0, True
        while True:
            start, part = exchange.clock(), next(parts, None)
            seconds += exchange.clock() - start
            if part is None:
                break
            nbytes += (
                part.block.volume() * ROW_BYTES if part.block and part.block.volume() > len(part.block) else 0
            )
            may_grow = may_grow and not (stays_small and stays_small(part))
            yield span, part
        pace.update(len(span.block), seconds if may_grow else float("inf"), nbytes)


def share_of(nbytes: float, context: Context) -> int:
    """`nbytes`, or less if so many streams are open that they would hold too much together."""
    return int(min(nbytes, max(_OPEN_BYTES // context.open_streams, _LEAST_BYTES)))


def agreed_threads(node: Node, context: Context) -> int:
    """`node.at_once`, which may differ by machine, as one number for all workers."""
    exchange = context.exchange
    if exchange.size == 1:
        return node.at_once(context.meter)
    if node not in exchange.memo:
        is_threaded = any(
            getattr(each, "parallel_calls", 1) != 1 if each.inputs else each.at_once(context.meter) > 1
            for each in node.walk()
        )
        exchange.memo[node] = (
            max(exchange.gather("threads", node.at_once(context.meter))) if is_threaded else 1
        )
    return exchange.memo[node]


def split(block: Block, limit: Limit, edges: np.ndarray | None = None) -> Iterator[tuple[int, Block]]:
    """`block` as runs whose costly work is done, each with its offset. They end only at `edges`, if given."""
    first, total = 0, len(block)
    rest: Block | None = block
    while rest:
        head, rest = advanced(rest, limit)
        if rest and edges is not None:
            at = edges.searchsorted(first + len(head))
            if missing := (int(edges[at]) if at < len(edges) else total) - first - len(head):
                head, rest = join([head, rest.take(slice(missing))]), rest.take(slice(missing, None))
        yield first, head
        first += len(head)


def in_pieces(block: Block, threads: int) -> Iterator[tuple[int, Concrete]]:
    """A block of any length, computed a part's worth at a time."""
    for start in range(0, len(block), MAX_BLOCK_ROWS):
        some = block.take(slice(start, start + MAX_BLOCK_ROWS)) if len(block) > MAX_BLOCK_ROWS else block
        for first, head in split(some, _PART._replace(least=threads)):
            yield start + first, head.force()


def deferred(block: Block, threads: int) -> Iterator[Part]:
    """`block` as parts, with their offsets as facts.

    One process would not have computed it yet, so a failure that only computing shows is not yet known.
    """
    known = np.array(block.failures(), np.int64)
    for first, piece in in_pieces(block, threads):
        yield Part(piece, first, (known[(known >= first) & (known < first + len(piece))] - first).tolist())


def compact(positions: np.ndarray) -> Index:
    """Rising positions, as a small fact if they are consecutive."""
    first = int(positions[0])
    return range(first, first + len(positions)) if positions[-1] - first == len(positions) - 1 else positions
