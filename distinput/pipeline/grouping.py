"""Operations that make batches, and take them apart."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline import columns
from distinput.pipeline.batches import Batched, Batcher
from distinput.pipeline.blocks import NO_AXIS, Block, Concrete, Rows, Table, join
from distinput.pipeline.calls import call_each
from distinput.pipeline.collate import Pad, Stack
from distinput.pipeline.feed import MAX_BLOCK_ROWS, Feed, ForcedFeed, Mark, forced, moved
from distinput.pipeline.node import Blocks, Context, Node, Size, State, function_name, is_endless, stage_name
from distinput.pipeline.origins import Failure, Origins, Place, SourceOrigins
from distinput.ragged import offsets_of, spans
from distinput.spec import ArraySpec, zeros_of


@dataclass(frozen=True, eq=False)
class Grouping(Node):
    collate: Stack
    drop_remainder: bool

    def batch_spec(self, size: int | None) -> Nest:
        rows = self.input.spec
        return rows and self.collate.apply(lambda row, option: self.collate.spec(row, size, option), rows)

    @property
    def order_free(self) -> bool:
        # Each worker would drop a remainder of its own, and have its own short batches to stack.
        return is_endless(self.input) or not (self.drop_remainder or self.input.batch_axes)

    def upstream(self, context: Context) -> Context:
        return context._replace(file_order=None) if not self.order_free else context

    def _dropping(self) -> str:
        return ", drop_remainder=True" if self.drop_remainder else ""


@dataclass(frozen=True, eq=False)
class Batch(Grouping):
    sizes: tuple[int, ...]  # in a cycle
    operation: str

    def run(self, context: Context, state: State) -> Blocks:
        mark, phase = state or (None, 0)
        feed = Feed(self.input, self.upstream(context), mark)
        batcher = Batcher(self.operation, self.collate, context.meter, self._empty)
        while True:
            cycle = self.sizes[phase:] + self.sizes[:phase]
            need = next(size for size in cycle if size)
            count = max(feed.ready(max(need, MAX_BLOCK_ROWS)), feed.fill(need))
            if len(cycle) == 1:
                bounds = np.arange(0, count + 1, need)
            else:
                bounds = offsets_of(np.tile(cycle, count // sum(cycle) + 1))
                bounds = bounds[bounds <= count]
            if 0 < count < need and (not self.drop_remainder or feed.look(count).failures()):
                bounds = np.append(bounds, count)
            if len(bounds) > 1:
                before = [feed.mark(), phase]
                rows = (
                    feed.take(int(bounds[-1])) if bounds[-1] else Rows([], SourceOrigins(Place(0), range(0)))
                )
                yield before, Batched(rows, bounds, batcher)
            if count < need:
                return
            phase = (phase + len(bounds) - 1) % len(cycle)

    def _empty(self) -> Nest:
        return zeros_of(self.batch_spec(0), 0)

    def describe(self) -> str:
        sizes = self.sizes[0] if len(self.sizes) == 1 else list(self.sizes)
        return f"{self.operation}({sizes}{self._dropping()})"

    @cached_property
    def spec(self) -> Nest:
        fixed = len(set(self.sizes)) == 1 and self.drop_remainder
        return self.batch_spec(self.sizes[0] if fixed else None)

    @cached_property
    def size(self) -> Size:
        rows = self.input.size
        if rows is None or rows == math.inf or len(self.sizes) > 1:
            return math.inf if rows == math.inf else None
        return rows // self.sizes[0] if self.drop_remainder else -(-rows // self.sizes[0])

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        return (self.sizes, *self.input.batch_axes)


@dataclass(frozen=True, eq=False)
class Unbatch(Node):
    @property
    def eager(self) -> bool:  # type: ignore[override]
        return not (isinstance(self.input, Batch) and not isinstance(self.input.collate, Pad))

    def run(self, context: Context, state: State) -> Blocks:
        pairs: Iterator[tuple[State, Any]]
        if self.eager:
            pairs = ((mark, _rows_of(block)) for mark, block in forced(self.input, context, state))
        else:
            pairs = ((start, block.rows) for start, block in self.input.run(context, state))  # type: ignore[attr-defined]
        return (pair for pair in pairs if len(pair[1]))

    def describe(self) -> str:
        return "unbatch"

    @cached_property
    def spec(self) -> Nest:
        batches = self.input.spec
        if batches is not None and not all(leaf.shape for leaf in nest.leaves(batches)):
            raise ValueError("The elements have no batch axis to take apart.")
        return batches and nest.map_leaves(lambda leaf: ArraySpec(leaf.shape[1:], leaf.dtype), batches)

    @cached_property
    def size(self) -> Size:
        if not self.eager and isinstance(self.input, Batch) and not self.input.drop_remainder:
            return self.input.input.size
        return self.input.size if self.input.size in (0, math.inf) else None

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        return self.input.batch_axes[1:]


def _rows_of(block: Concrete) -> Block:
    sizes = block.sizes()
    parents = np.repeat(np.arange(len(block)), np.abs(sizes))
    origins = block.origins.take(parents).derive(spans(np.zeros_like(sizes), np.abs(sizes)))
    if NO_AXIS not in sizes:
        try:
            if isinstance(block, Table):
                data = nest.map_leaves(lambda column: columns.as_ragged(column).values, block.gathered())
            else:
                data = nest.map_across(lambda leaves: columns.concatenate(leaves), block.elements())
            return Table(nest.map_leaves(columns.as_column, data), range(len(parents)), origins)
        except ValueError:
            pass
    items: list[Any] = []
    for position, (element, size) in enumerate(zip(block.elements(), sizes.tolist(), strict=True)):
        if size != NO_AXIS:
            items += nest.unzip(iter, element)
        elif type(element) is Failure:
            items.append(element)
        else:
            items.append(block.origins.failure(position, "unbatch", "The leaves share no first axis."))
    return Rows(items, origins, failed=True, raw=True)


@dataclass(frozen=True, eq=False)
class Window(Grouping):
    length: int
    shift: int
    stride: int

    eager: ClassVar[bool] = True
    order_free = False
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        feed = ForcedFeed(self.input, self.upstream(context), state)
        batcher = Batcher("window", self.collate, context.meter)
        span = (self.length - 1) * self.stride + 1
        while feed.fill(1):
            before = feed.mark()
            most = max(1, MAX_BLOCK_ROWS // self.length) * self.shift
            count = feed.fill(feed.ready(most) + span - 1)
            starts = np.arange(0, max(1, count - span + 1), self.shift)
            sizes = np.minimum(self.length, -((starts - count) // self.stride))
            rows = feed.look(count)
            if count >= span or not self.drop_remainder or rows.failures():
                index = np.repeat(starts, sizes) + spans(np.zeros_like(sizes), sizes) * self.stride
                yield before, Batched(rows.take(index), offsets_of(sizes), batcher)
            feed.advance(feed.fill(len(starts) * self.shift))

    def describe(self) -> str:
        return f"window({self.length}, shift={self.shift}, stride={self.stride}{self._dropping()})"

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

        end = start
        for mark, block in forced(self.input, self.upstream(context), start):
            before, full = state if number < resume_at else position(mark), []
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
        return f"bucket_by_sequence_length({arguments}{padding}{self._dropping()})"

    @cached_property
    def spec(self) -> Nest:
        return self.batch_spec(None)

    @cached_property
    def size(self) -> Size:
        return self.input.size if self.input.size in (0, math.inf) else None

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        return (self.batch_sizes, *self.input.batch_axes)
