"""Windows that slide over the elements."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core.batches import Batched, Batcher
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, ForcedCursor
from distinput.pipeline.core.node import Blocks, Context, Size, State
from distinput.pipeline.ops.grouping import Grouping
from distinput.ragged import offsets_of, spans


@dataclass(frozen=True, eq=False)
class Window(Grouping):
    length: int
    shift: int
    stride: int

    eager: ClassVar[bool] = True
    order_free = False
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        cursor = ForcedCursor(self.input, self.upstream(context), state)
        batcher = Batcher("window", self.collate, context.meter)
        span = (self.length - 1) * self.stride + 1
        reach = max(span, self.shift)
        most = max(1, MAX_BLOCK_ROWS // self.length) * self.shift
        while ready := cursor.ready(most):
            before, count = cursor.mark(), cursor.fill(ready + reach - 1)
            rows = cursor.look(count)
            failed = np.array(rows.failures(), np.int64)
            if count >= span:
                stop = max(1, count - reach + 1)
            elif not self.drop_remainder:  # The input has ended, so the windows that are left are short.
                stop = count
            elif len(failed):  # Those that hold a failure are not dropped.
                stop = failed[-1] + 1
            else:
                return
            starts = np.arange(0, min(stop, most), self.shift)
            sizes = np.minimum(self.length, -((starts - count) // self.stride))
            index = spans(starts, sizes, self.stride)
            if len(failed):
                index, sizes = _with_failures(index, sizes, starts, reach, failed)
            yield before, Batched(rows.take(index), offsets_of(sizes), batcher)
            cursor.advance(cursor.fill(len(starts) * self.shift))

    def describe(self) -> str:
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


def _with_failures(
    index: np.ndarray, sizes: np.ndarray, starts: np.ndarray, reach: int, failed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each window also takes in the failures that it steps over, so that none passes in silence."""
    firsts = np.searchsorted(failed, starts)
    counts = np.searchsorted(failed, starts + reach) - firsts
    ends = np.repeat(np.cumsum(sizes), counts)
    return np.insert(index, ends, failed[spans(firsts, counts)]), sizes + counts
