"""Batches of elements of similar length."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.batches import Batched, Batcher
from distinput.pipeline.blocks import Block, Rows, join
from distinput.pipeline.calls import call_each
from distinput.pipeline.collate import Pad
from distinput.pipeline.feed import Mark, forced, moved
from distinput.pipeline.grouping import Grouping
from distinput.pipeline.node import (
    Blocks,
    Context,
    Size,
    State,
    function_name,
    size_if_certain,
    stage_name,
)
from distinput.pipeline.origins import Failure, Origins


class _Open:
    """A bucket that is filling."""

    def __init__(self, mark: Mark, first: int):
        self.mark = mark
        self.first = first
        self.items: list[Any] = []
        self.origins: list[tuple[Origins, int]] = []

    def rows(self) -> Rows:
        origins = self.origins

        def resolve() -> Any:
            return Origins.join([block.take(slice(row, row + 1)) for block, row in origins]).resolved

        return Rows(self.items, Origins(resolve))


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
            return Batched(bucket.rows(), np.array([0, len(bucket.items)]), batchers[which])

        end: Mark = start or [None, 0]
        for mark, block in forced(self.input, self.upstream(context), start):
            before = state if number < resume_at else position(mark)
            full: list[Block] = []
            with context.meter.stage(stage):
                block = block.rows()
                lengths = call_each(self._bucket_of, block, stage).items
                for row, (element, which) in enumerate(zip(block.elements(), lengths, strict=True)):
                    number += 1
                    if type(which) is Failure:
                        if number > resume_at:
                            full.append(Rows([which], block.origins.take(slice(row, row + 1)), failed=True))
                        continue
                    if number <= resume_at and (firsts[which] is None or number <= firsts[which]):
                        continue
                    bucket = buckets[which] = buckets[which] or _Open(moved(mark, row), number - 1)
                    bucket.items.append(element)
                    bucket.origins.append((block.origins, row))
                    if len(bucket.items) == self.batch_sizes[which]:
                        full.append(close(which))
            end = moved(mark, len(block))
            if full:
                yield before, join(full)
        if not self.drop_remainder and any(buckets):
            before = position(end)
            yield before, join([close(which) for which, bucket in enumerate(buckets) if bucket])

    def _bucket_of(self, *arguments: Any) -> int:
        length = self.length_fn(*arguments)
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
