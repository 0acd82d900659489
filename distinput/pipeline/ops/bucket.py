"""Batches of elements of similar length."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core.batches import Batched, Batcher
from distinput.pipeline.core.blocks import Block, Concrete, join
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.collate import Pad
from distinput.pipeline.core.cursor import Mark, moved
from distinput.pipeline.core.node import (
    Blocks,
    Context,
    Size,
    State,
    function_name,
    size_if_certain,
    stage_name,
)
from distinput.pipeline.core.sizes import SizedCursor, as_columns, in_windows, measure
from distinput.pipeline.core.tasks import Work, computed
from distinput.pipeline.ops.grouping import Grouping


@dataclass(frozen=True, eq=False)
class SizedGrouping(Grouping):
    """Makes padded batches, and chooses their rows by a function of each element."""

    collate: Pad
    size_fn: Callable[..., Any]

    operation: ClassVar[str]
    eager: ClassVar[bool] = True
    calls_user: ClassVar[bool] = True
    keeps_rows = True

    @cached_property
    def stage(self) -> str:
        return stage_name(self.operation, self.size_fn)

    def sizing(self, context: Context, too_large: Callable[[Any], Any], problem: str) -> Work:
        caller = Caller(self, context)

        def work(block: Concrete) -> tuple[Concrete, np.ndarray]:
            with context.meter.stage(self.stage):
                rows, sizes = measure(self.size_fn, block, self.stage, caller, too_large, problem)
                return as_columns(rows), sizes

        return work

    @cached_property
    def spec(self) -> Nest:
        return self.batch_spec(None)

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)


@dataclass
class _Open:
    """A bucket that is filling."""

    mark: Mark  # of its first element
    first: int
    pieces: list[Block] = field(default_factory=list)
    count: int = 0


@dataclass(frozen=True, eq=False)
class Bucket(SizedGrouping):
    boundaries: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    to_boundary: bool

    operation: ClassVar[str] = "bucket_by_sequence_length"

    def run(self, context: Context, state: State) -> Blocks:
        # The state names each open bucket's first element; a restore reads on from the oldest.
        start, number, firsts, resume_at = state or (None, 0, [None] * len(self.batch_sizes), 0)
        widths = [edge - 1 if self.to_boundary else None for edge in self.boundaries] + [None]
        batchers = [
            Batcher(self.stage, replace(self.collate, width=width), context.meter, None, self.shares_json)
            for width in widths
        ]
        batchers = batchers if self.to_boundary else batchers[:1] * len(batchers)
        buckets: list[_Open | None] = [None] * len(batchers)

        def position(mark: Mark) -> State:
            oldest = min(filter(None, buckets), key=lambda each: each.first, default=_Open(mark, number))
            return [oldest.mark, oldest.first, [each and each.first for each in buckets], number]

        def close(which: int) -> Block:
            bucket, buckets[which] = buckets[which], None
            assert bucket is not None
            return Batched(join(bucket.pieces), np.array([0, bucket.count]), batchers[which])

        limit = max(self.boundaries, default=0) if self.to_boundary else np.inf
        problem = "With pad_to_bucket_boundary, a length of {:.15g} has no boundary above it."
        work = self.sizing(context, lambda lengths: lengths >= limit, problem)
        end: Mark = start or [None, 0]
        for mark, block, lengths in computed(self.input, self.upstream(context), start, work):
            before = state if number < resume_at else position(mark)
            with context.meter.stage(self.stage):
                choices, failed = np.searchsorted(self.boundaries, lengths, "right"), block.failures()
                choices[failed] = -1
                # Each goes out at the position of the element that completes it.
                ready = {row: block.take(slice(row, row + 1)) for row in failed if number + row >= resume_at}
                for which, size in enumerate(self.batch_sizes):
                    rows = np.flatnonzero(choices == which)
                    # Earlier rows had gone out when the state was saved.
                    since: Any = resume_at if firsts[which] is None else firsts[which]
                    rows = rows[number + rows >= since]
                    while len(rows):
                        first = int(rows[0])
                        bucket = buckets[which] = buckets[which] or _Open(moved(mark, first), number + first)
                        taken, rows = rows[: size - bucket.count], rows[size - bucket.count :]
                        bucket.pieces.append(block.take(taken))
                        bucket.count += len(taken)
                        if bucket.count == size:
                            ready[int(taken[-1])] = close(which)
            number, end = number + len(block), moved(mark, len(block))
            if ready:
                yield before, join([ready[row] for row in sorted(ready)])
        if not self.drop_remainder and any(buckets):
            before = position(end)
            yield before, join([close(which) for which, bucket in enumerate(buckets) if bucket])

    def identity(self) -> str:
        padding = ", pad_to_bucket_boundary=True" if self.to_boundary else ""
        arguments = f"{function_name(self.size_fn)}, {list(self.boundaries)}, {list(self.batch_sizes)}"
        return f"{self.operation}({arguments}{padding}{self.dropping()})"

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        return (self.batch_sizes, *self.input.batch_axes)


@dataclass(frozen=True, eq=False)
class BatchBySize(SizedGrouping):
    """Sorts each `window` elements by size, and cuts them into the largest batches that the budget allows."""

    max_total: int
    window: int

    operation: ClassVar[str] = "batch_by_size"

    def run(self, context: Context, state: State) -> Blocks:
        mark, budget = state or (None, self.max_total)
        if budget != self.max_total:  # A changed resume: the open window keeps the budget that it had.
            cursor, windows = replace(self, max_total=budget)._windows(context, mark)
            yield from islice(windows, 1)
            mark = cursor.mark()
        yield from self._windows(context, mark)[1]

    def _windows(self, context: Context, mark: Mark | None) -> tuple[SizedCursor, Blocks]:
        batcher = Batcher(self.stage, self.collate, context.meter, None, self.shares_json)

        def group(block: Block, sizes: np.ndarray) -> tuple[Block, np.ndarray]:
            order, bounds = np.argsort(-sizes, kind="stable"), [0]
            while (first := bounds[-1]) < len(order):
                largest = sizes[order[first]]
                bounds.append(int(min(len(order), first + self.max_total // (largest or 1))))
            return Batched(block.take(order), np.array(bounds), batcher), order[bounds[:-1]]

        problem = f"A size of {{:.15g}} is more than max_total={self.max_total}."
        work = self.sizing(context, lambda sizes: sizes > self.max_total, problem)
        cursor = SizedCursor(self.input, self.upstream(context), mark, work)
        return cursor, (
            ([start, self.max_total], block) for start, block in in_windows(cursor, self.window, group)
        )

    def identity(self) -> str:
        return f"{self.operation}({function_name(self.size_fn)}, {self.max_total}, window={self.window})"

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        return ((1, self.window), *self.input.batch_axes)  # No batch counts as short.
