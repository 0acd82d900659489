"""Batches of elements of similar length."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core.batches import Batched, Batcher
from distinput.pipeline.core.blocks import Block, Rows, join
from distinput.pipeline.core.calls import call_each
from distinput.pipeline.core.collate import Pad
from distinput.pipeline.core.cursor import Mark, forced, moved
from distinput.pipeline.core.node import (
    Blocks,
    Context,
    Size,
    State,
    function_name,
    size_if_certain,
    stage_name,
)
from distinput.pipeline.ops.grouping import Grouping


@dataclass
class _Open:
    """A bucket that is filling."""

    mark: Mark  # of its first element
    first: int
    pieces: list[Block] = field(default_factory=list)
    count: int = 0


@dataclass(frozen=True, eq=False)
class Bucket(Grouping):
    collate: Pad
    length_fn: Callable[..., Any]
    boundaries: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    to_boundary: bool

    eager: ClassVar[bool] = True
    calls_user: ClassVar[bool] = True
    keeps_rows = True

    def run(self, context: Context, state: State) -> Blocks:
        # The state names each open bucket's first element; a restore reads on from the oldest.
        start, number, firsts, resume_at = state or (None, 0, [None] * len(self.batch_sizes), 0)
        stage = stage_name("bucket_by_sequence_length", self.length_fn)
        widths = [edge - 1 if self.to_boundary else None for edge in self.boundaries] + [None]
        batchers = [Batcher(stage, replace(self.collate, width=width), context.meter) for width in widths]
        batchers = batchers if self.to_boundary else batchers[:1] * len(batchers)
        buckets: list[_Open | None] = [None] * len(batchers)

        def position(mark: Mark) -> State:
            oldest = min(filter(None, buckets), key=lambda each: each.first, default=_Open(mark, number))
            return [oldest.mark, oldest.first, [each and each.first for each in buckets], number]

        def close(which: int) -> Block:
            bucket, buckets[which] = buckets[which], None
            assert bucket is not None
            return Batched(join(bucket.pieces), np.array([0, bucket.count]), batchers[which])

        end: Mark = start or [None, 0]
        for mark, block in forced(self.input, self.upstream(context), start):
            before = state if number < resume_at else position(mark)
            with context.meter.stage(stage):
                block = block.rows()
                choices, failures = self._choose(block, stage)
                # Each goes out at the position of the element that completes it.
                ready = {row: failed for row, failed in failures.items() if number + row >= resume_at}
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

    def _choose(self, block: Rows, stage: str) -> tuple[np.ndarray, dict[int, Block]]:
        """Each element's bucket, which is -1 for those that failed, and their failures."""
        lengths = call_each(self.length_fn, block, stage)
        plain = set(map(type, lengths.items)) == {int}
        if plain and not (self.to_boundary and max(lengths.items) >= max(self.boundaries, default=0)):
            return np.searchsorted(self.boundaries, lengths.items, "right"), {}
        choices = call_each(self._bucket_of, lengths, stage, unpack=False)
        failures: dict[int, Block] = {row: choices.take(slice(row, row + 1)) for row in choices.failures()}
        chosen = [-1 if row in failures else which for row, which in enumerate(choices.items)]
        return np.array(chosen), failures

    def _bucket_of(self, length: Any) -> int:
        which = bisect_right(self.boundaries, length)
        if self.to_boundary and which == len(self.boundaries):
            raise ValueError(f"With pad_to_bucket_boundary, a length of {length} has no boundary above it.")
        return which

    def describe(self) -> str:
        padding = ", pad_to_bucket_boundary=True" if self.to_boundary else ""
        arguments = f"{function_name(self.length_fn)}, {list(self.boundaries)}, {list(self.batch_sizes)}"
        return f"bucket_by_sequence_length({arguments}{padding}{self.dropping()})"

    @cached_property
    def spec(self) -> Nest:
        return self.batch_spec(None)

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        return (self.batch_sizes, *self.input.batch_axes)
