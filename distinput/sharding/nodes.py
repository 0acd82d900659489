"""The operations that sharding adds to a plan."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distinput.pipeline.core.cursor import Cursor
from distinput.pipeline.core.hashing import scramble
from distinput.pipeline.core.node import Blocks, Context, Node, Shard, Size, State, is_endless
from distinput.ragged import offsets_of


@dataclass(frozen=True, eq=False)
class Dealt(Node):
    """A shard's share of elements that every shard reads in the same order."""

    order_free = False

    def run(self, context: Context, state: State) -> Blocks:
        if context.shard is None:  # The spec is learnt outside any shard.
            yield from self.input.run(context, state)
            return
        mark, position = state or (None, 0)
        share, weights, key = context.share()
        *_, first, stop = offsets_of(weights[: share + 1])
        cursor = Cursor(self.input, context._replace(shard=None, rotation=0), mark)
        while count := cursor.ready():
            before, block = [cursor.mark(), position], cursor.take(count)
            # Each round starts at a random shard, or a filter such as "even" could starve one for ever.
            rounds, seats = np.divmod(np.arange(position, position + count), sum(weights))
            seats = (seats + (scramble(key or 0, rounds) >> 32).astype(np.int64)) % sum(weights)
            if len(mine := np.flatnonzero((first <= seats) & (seats < stop))):
                yield before, block.take(mine)
            position += count

    def identity(self) -> str:
        return "shard: elements are dealt among the workers"

    @cached_property
    def size(self) -> Size:
        return self.input.size if is_endless(self.input) else None


@dataclass(frozen=True, eq=False)
class Sharded(Node):
    """The top of one worker's plan."""

    shard: Shard | None
    title: str
    reasons: str

    order_free = False

    def run(self, context: Context, state: State) -> Blocks:
        return self.input.run(self.upstream(context)._replace(shard=self.shard, rotation=0), state)

    def describe(self) -> str:
        return f"{self.title}\n{self.reasons}"

    def identity(self) -> Any:
        return self.title
