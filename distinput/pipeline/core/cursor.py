"""Reading an input by exact counts, with a position that can be saved between any two elements."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core.blocks import Block, Concrete, advanced, join
from distinput.pipeline.core.generators import Loan, Scope
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, State
from distinput.pipeline.core.origins import Failure
from distinput.pipeline.core.probe import disposable
from distinput.spec import spec_of

Mark = list[Any]  # a block's state, and how many elements on from it

MAX_BLOCK_ROWS = 65_536  # bounds the index arrays that an operation makes at once
_SMALL_BLOCK_ROWS = 1024
_MERGED_ROWS = 4096
_MERGE_SECONDS = 0.002
_PROBE_FAILURES = 100


class Pace:
    """How many elements to compute at once: one at first, then as many as fit a time and a size."""

    def __init__(self, seconds: float = 0.02, nbytes: int = 1 << 20, most: int = MAX_BLOCK_ROWS):
        self._seconds = seconds
        self.nbytes = nbytes
        self._most = most
        self._by_time = 1
        self._by_size = most

    @property
    def limit(self) -> Limit:
        """Stops a block whose elements turn out slower or larger than those that `count` is based on."""
        return Limit(5 * self._seconds, 2 * self.nbytes)

    def count(self, multiple: int = 1) -> int:
        """With threads, a `multiple` of their number."""
        count = max(1, min(self._by_time, self._by_size))
        return count if multiple == 1 else multiple * max(count // multiple, 1 + (self._by_time > 1))

    def update(self, count: int, seconds: float, nbytes: int) -> None:
        wanted = count * self._seconds / max(seconds, 1e-9)
        self._by_time = int(min(wanted, max(count * 8, self._by_time), self._most))
        self._by_size = count * self.nbytes // max(nbytes, 1)


class Cursor:
    """A node's elements, still lazy. Small blocks are joined, into runs that grow with `scale`."""

    def __init__(self, node: Node, context: Context, mark: Mark | None = None, scale: int = 1):
        start, skip = mark or (None, 0)
        runs = small_runs(node.run(context, start), context.exchange.clock, scale)
        self._start(skipping(map(_as_one, runs), skip), mark)

    @staticmethod
    def over(blocks: Iterator[tuple[Mark, Block]], mark: Mark | None = None) -> Cursor:
        """A cursor over blocks that have their marks already, and begin at `mark`."""
        cursor = Cursor.__new__(Cursor)
        cursor._start(blocks, mark)
        return cursor

    def _start(self, blocks: Iterator[tuple[Mark, Block]], mark: Mark | None) -> None:
        self._blocks = blocks
        self._held: deque[tuple[Mark, Block, int]] = deque()  # each with its length
        self._used = 0
        self._available = 0
        self._end: Mark = mark or [None, 0]

    def fill(self, count: float) -> int:
        """Read on until `count` elements are at hand. Returns how many of them there are."""
        while self._available < count:
            if (read := next(self._blocks, None)) is None:
                return self._available
            self._held.append((*read, length := len(read[1])))
            self._available += length
        return int(count)

    def ready(self, most: int = MAX_BLOCK_ROWS) -> int:
        """How many elements can be had without joining blocks; 0 at the end."""
        return min(most, self._held[0][2] - self._used) if self._available or self.fill(1) else 0

    def look(self, count: int) -> Block:
        """The next `count` elements, which must be at hand."""
        pieces, start = [], self._used
        for _, block, length in self._held:
            stop = min(length, start + count)
            pieces.append(block if stop - start == length else block.take(slice(start, stop)))
            count -= stop - start
            start = 0
            if not count:
                break
        return join(pieces)

    def advance(self, count: int) -> None:
        self._available -= count
        self._used += count
        while self._held and self._used >= self._held[0][2]:
            mark, _, length = self._held.popleft()
            self._used -= length
            self._end = moved(mark, length)

    def take(self, count: int) -> Block:
        block = self.look(count)
        self.advance(count)
        return block

    def mark(self) -> Mark:
        """The position of the next element."""
        return moved(self._held[0][0], self._used) if self._held else self._end

    def groups(self, size: int, most: int = MAX_BLOCK_ROWS) -> int:
        """The next count that is whole groups of `size`, or what is left if that is less than one."""
        ready = self.ready(max(size, most))
        return ready - ready % size or self.fill(size)


def skipping(blocks: Blocks, skip: int) -> Iterator[tuple[Mark, Block]]:
    """The blocks without the first `skip` elements."""
    for state, block in blocks:
        if skip and skip >= len(block):
            skip -= len(block)
        else:
            yield [state, skip], block.take(slice(skip, None)) if skip else block
            skip = 0
        del block


def small_runs(
    blocks: Blocks, clock: Callable[[], float], scale: int = 1
) -> Iterator[list[tuple[State, Block]]]:
    """Each block, with those after it if they are small and quick to come."""
    wanted, large, small = 1, None, _SMALL_BLOCK_ROWS * scale
    while True:
        deadline = clock() + _MERGE_SECONDS * scale
        first, large = large or next(blocks, None), None
        if first is None:
            return
        run, rows = [first], first[1].volume()
        if rows < small:
            while rows < wanted and clock() < deadline and (more := next(blocks, None)):
                if (volume := more[1].volume()) >= small:
                    large = more
                    break
                run.append(more)
                rows += volume
        wanted = min(2 * (wanted if scale == 1 else max(wanted, rows)), _MERGED_ROWS * scale)
        yield run
        run, first, more = [], None, None


def _as_one(run: list[tuple[State, Block]]) -> tuple[State, Block]:
    return run[0][0], join([block for _, block in run])


def forced(
    node: Node, context: Context, mark: Mark | None, pace: Pace | None = None
) -> Iterator[tuple[Mark, Concrete]]:
    """A node's elements, computed a block at a time."""
    cursor, pace, clock = Cursor(node, context, mark), pace or Pace(), context.exchange.clock
    pending: list[Block] = []  # what a limit left over, the next last
    position: Mark = []
    while True:
        with Scope(), Loan():
            if not pending and not cursor.fill(1):
                return
            threads = 1 if context.probing else node.at_once(context.meter)
            count = pace.count(threads)
            if not pending:
                count = cursor.groups(threads, count)
                position, pending = cursor.mark(), [cursor.take(count)]
            elif len(pending[-1]) > count:
                pending[-1:] = pending[-1].take(slice(count, None)), pending[-1].take(slice(count))
            start = clock()
            head, rest = advanced(pending.pop(), pace.limit)
            block = head.force()
        pace.update(len(block), clock() - start, block.nbytes())
        pending += [] if rest is None else [rest]
        yield position, block
        position = moved(position, len(block))


def moved(mark: Mark, count: int) -> Mark:
    return [mark[0], mark[1] + count]


def learn_spec(node: Node) -> Nest:
    """The spec of the first element that can be made, or `None` if there are no elements."""
    failures: list[Failure] = []
    blocks = forced(disposable(node), Context(Meter(), probing=True), None)
    for element in islice((each for _, block in blocks for each in block.elements()), _PROBE_FAILURES):
        if type(element) is not Failure:
            return nest.map_leaves(spec_of, element)
        failures.append(element)
    if failures:
        raise failures[0].error()
    return None
