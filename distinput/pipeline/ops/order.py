"""Operations that reorder, repeat or pick elements without looking at them."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count as count_from
from typing import Any

import numpy as np

from distinput.errors import ShardingError
from distinput.pipeline.core.blocks import Block
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.cursor import Mark
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, is_endless
from distinput.pipeline.core.origins import Origins, Resolved, SourceOrigins
from distinput.pipeline.ops.sources import Indexable, Indexed
from distinput.pipeline.options import AutoShardPolicy

# A share may come up empty by chance. After this many turns through all shares, it is not chance.
_EMPTY_TURNS = 32
_FEW_ROWS = 512
_TILE_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Repeat(Node):
    count: int | None

    def run(self, context: Context, state: State) -> Blocks:
        first, inner = state or (0, None)
        if isinstance(self.input, Indexable) and 0 < (self.input.size or 0) <= _FEW_ROWS:
            yield from self._many_passes(self.input, context, first)
            return
        shard = context.shard
        rotates = self.count is None and shard is not None and shard.rotates
        patience = _EMPTY_TURNS * len(shard.weights) if shard and shard.rotates else 1
        empty = 0
        for number in count_from(first) if self.count is None else range(first, self.count):
            rotation = number if rotates else context.rotation
            upstream = context._replace(passes=mix(context.passes, number), rotation=rotation)
            empty += inner is None  # A pass that was resumed may just have had nothing left.
            for start, block in self.input.run(upstream, inner):
                empty = 0
                yield [number, start], block
                del block
            inner = None
            if empty >= patience and (self.count is None or self.input.size == 0):
                return

    def seek(self, count: int) -> Mark | None:
        size = self.input.size
        if not size or size == math.inf:
            return None
        number, rest = divmod(count, int(size))
        mark = self.input.seek(rest)
        return mark and [[number, mark[0]], mark[1]]

    def _many_passes(self, source: Indexable, context: Context, first: int) -> Blocks:
        """A source of a few rows, many passes to a block."""
        rows = np.arange(int(source.size or 0))

        def origins_of(passes: range) -> Resolved:
            places = (source.place(context._replace(passes=mix(context.passes, number))) for number in passes)
            return Origins.join([SourceOrigins(place, rows) for place in places]).resolved

        while passes := range(first, int(min(first + _TILE_ROWS // len(rows), self._passes))):
            origins = Origins(partial(origins_of, passes))
            yield [first, None], Indexed(source, np.tile(rows, len(passes)), origins, Caller(source, context))
            first = passes.stop

    @property
    def _passes(self) -> float:
        return math.inf if self.count is None else self.count

    def identity(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"

    @cached_property
    def size(self) -> Size:
        size = self.input.size
        if size == 0 or self.count == 0:
            return 0
        return math.inf if self.count is None else None if size is None else size * self.count


@dataclass(frozen=True, eq=False)
class Positional(Node):
    """Keeps elements by their position, so it must see the whole input in its own order."""

    order_free = False


@dataclass(frozen=True, eq=False)
class Take(Positional):
    count: int

    def run(self, context: Context, state: State) -> Blocks:
        inner, left = state or (None, self.count)
        if not left:
            return
        for start, block in self.input.run(self.upstream(context), inner):
            yield [start, left], block.take(slice(None, left)) if left < len(block) else block
            left -= len(block)
            del block
            if left <= 0:
                return

    def seek(self, count: int) -> Mark | None:
        count = min(count, self.count)
        mark = self.input.seek(count)
        return mark and [[mark[0], self.count - count + mark[1]], mark[1]]

    def identity(self) -> str:
        return f"take({self.count})"

    @cached_property
    def size(self) -> Size:
        size = self.input.size
        return min(size, self.count) if size is not None else None if self.count else 0


@dataclass(frozen=True, eq=False)
class Stride(Positional):
    """Elements `first`, `first + step`, ...: `skip` and `shard`."""

    first: int
    step: int
    call: str

    def run(self, context: Context, state: State) -> Blocks:
        inner, first = state or self.input.seek(self.first) or (None, self.first)
        for start, block in self.input.run(self.upstream(context), inner):
            if len(kept := _pick(block, first, self.step)):
                yield [start, first], kept
            first = first - len(block) if first >= len(block) else (first - len(block)) % self.step

    def seek(self, count: int) -> Mark | None:
        mark = self.input.seek(self.first + count * self.step)
        return mark and [mark, 0]

    def identity(self) -> str:
        return self.call

    @cached_property
    def size(self) -> Size:
        size = self.input.size
        return (
            size if size is None or is_endless(self.input) else len(range(self.first, int(size), self.step))
        )


def shard(plan: Node, num_shards: int, index: int) -> Node:
    return Stride(index, num_shards, f"shard({num_shards}, {index})", inputs=(plan,))


def _pick(block: Block, first: int, step: int) -> Block:
    # A failed read may stand for the rest of a file, so it is never passed over in silence.
    if failed := block.failures():
        return block.take(np.union1d(np.arange(first, len(block), step), failed))
    return block.take(slice(min(first, len(block)), None, step if step > 1 else None))


@dataclass(frozen=True, eq=False)
class Hint(Positional):
    size = None

    def run(self, context: Context, state: State) -> Blocks:
        if context.probing:
            return self.input.run(context, state)
        raise ShardingError("This pipeline has a SHARD_HINT, so it runs only under AutoShardPolicy.HINT.")

    def identity(self) -> str:
        return "shard(SHARD_HINT, SHARD_HINT)"


@dataclass(frozen=True, eq=False)
class Annotation(Node):
    """Changes no element, and is read by whoever runs the plan."""

    def run(self, context: Context, state: State) -> Blocks:
        return self.input.run(context, state)

    def seek(self, count: int) -> Mark | None:
        return self.input.seek(count)

    def identity(self) -> Any:
        return None


@dataclass(frozen=True, eq=False)
class Prefetch(Annotation):
    count: int

    def describe(self) -> str:
        return f"prefetch({self.count})"


@dataclass(frozen=True, eq=False)
class Options(Annotation):
    policy: AutoShardPolicy

    def describe(self) -> str:
        return f"with_options(auto_shard_policy={self.policy.name})"
