"""Windows that slide over the elements."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core.batches import Batched, Batcher
from distinput.pipeline.core.blocks import Block, Concrete
from distinput.pipeline.core.columns import Index, Selection, as_array, as_selection, select
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Cursor, Mark
from distinput.pipeline.core.node import Blocks, Context, Size, State
from distinput.pipeline.core.tasks import computed
from distinput.pipeline.ops.grouping import Grouping
from distinput.ragged import offsets_of, spans


@dataclass(frozen=True, eq=False)
class Window(Grouping):
    length: int
    shift: int
    stride: int

    eager: ClassVar[bool] = True
    order_free = False
    steers = False
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        # Windows may overlap, so a function must have run before its results are picked.
        if any(node.calls_user for node in self.input.walk()):
            blocks = computed(self.input, self.upstream(context), state)
            cursor = Cursor.over((mark, block) for mark, block, _ in blocks)
        else:
            cursor = Cursor(self.input, self.upstream(context), state)
        batcher = Batcher("window", self.collate, context.meter)
        span = (self.length - 1) * self.stride + 1
        reach = max(span, self.shift)
        while ready := cursor.ready(sys.maxsize):
            # Blocks are joined only for the windows that lie across them, since one may be a whole source.
            before, count = cursor.mark(), ready if ready >= reach else cursor.fill(ready + reach - 1)
            rows = cursor.look(count)
            failed = np.array(rows.failures(), np.int64)
            if count >= span:
                stop = max(1, count - reach + 1)
            elif not self.drop_remainder:  # The input has ended, so the windows that are left are short.
                stop = count
            elif len(failed):  # Those that hold a failure are not dropped.
                stop = int(failed[-1]) + 1
            else:
                return
            starts = range(0, stop, self.shift)
            if len(failed):
                starts = starts[: max(1, MAX_BLOCK_ROWS // self.length)]
                index, sizes = _with_failures(*self.members(starts, count), as_array(starts), reach, failed)
                yield before, Batched(rows.take(index), offsets_of(sizes), batcher)
            else:
                yield before, Windows(rows, starts, self, batcher)
            cursor.advance(cursor.fill(len(starts) * self.shift))

    def seek(self, count: int) -> Mark | None:
        mark = self.input.seek(count * self.shift)
        return mark and [mark, 0]

    def members(self, starts: Index, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the windows that begin at `starts` among `count` rows, and how many each has."""
        sizes = np.minimum(self.length, -((as_array(starts) - count) // self.stride))
        return spans(as_array(starts), sizes, self.stride), sizes

    def identity(self) -> str:
        return f"window({self.length}, shift={self.shift}, stride={self.stride}{self.dropping()})"

    @cached_property
    def spec(self) -> Nest:
        return self.batch_spec(self.length if self.drop_remainder else None)

    @cached_property
    def size(self) -> Size:
        rows = self.input.size
        if rows is None or rows == math.inf:
            return rows
        last = (self.length - 1) * self.stride if self.drop_remainder else 0
        return len(range(0, int(rows) - last, self.shift))


class Windows(Block):
    """The windows that begin at rows `starts`. They take no room until they are forced."""

    def __init__(self, rows: Block, starts: Index, node: Window, batcher: Batcher):
        self._rows = rows
        self._starts = starts
        self._node = node
        self._batcher = batcher
        self.origins = rows.origins.take(as_selection(starts))

    def __len__(self) -> int:
        return len(self._starts)

    def volume(self) -> int:
        return len(self) * self._node.length

    def take(self, selection: Selection) -> Block:
        return Windows(self._rows, select(self._starts, selection), self._node, self._batcher)

    def force(self) -> Concrete:
        index, sizes = self._node.members(self._starts, len(self._rows))
        return Batched(self._rows.take(index), offsets_of(sizes), self._batcher, self.origins).force()


def _with_failures(
    index: np.ndarray, sizes: np.ndarray, starts: np.ndarray, reach: int, failed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each window also takes in the failures that it steps over, so that none passes in silence."""
    firsts = np.searchsorted(failed, starts)
    counts = np.searchsorted(failed, starts + reach) - firsts
    ends = np.repeat(np.cumsum(sizes), counts)
    return np.insert(index, ends, failed[spans(firsts, counts)]), sizes + counts
