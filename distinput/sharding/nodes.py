"""The operations that sharding adds to a plan."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distinput.pipeline.feed import Feed
from distinput.pipeline.hashing import scramble
from distinput.pipeline.node import Blocks, Context, Lane, Node, Size, State, is_endless
from distinput.ragged import offsets_of


@dataclass(frozen=True, eq=False)
class Dealt(Node):
    """A lane's share of elements that every lane reads in the same order."""

    order_free = False

    def run(self, context: Context, state: State) -> Blocks:
        if context.lane is None:  # The spec is learnt outside any lane.
            yield from self.input.run(context, state)
            return
        mark, position = state or (None, 0)
        share, weights, key = context.share()
        *_, first, stop = offsets_of(weights[: share + 1])
        feed = Feed(self.input, context._replace(lane=None, rotation=0), mark)
        while count := feed.ready():
            before, block = [feed.mark(), position], feed.take(count)
            # Each round starts at a random lane, or a filter such as "even" could starve one for ever.
            rounds, seats = np.divmod(np.arange(position, position + count), sum(weights))
            seats = (seats + (scramble(key or 0, rounds) >> 32).astype(np.int64)) % sum(weights)
            if len(mine := np.flatnonzero((first <= seats) & (seats < stop))):
                yield before, block.take(mine)
            position += count

    def describe(self) -> str:
        return "shard: elements are dealt among the workers"

    @cached_property
    def size(self) -> Size:
        return self.input.size if is_endless(self.input) else None


@dataclass(frozen=True, eq=False)
class Shard(Node):
    """The top of one worker's plan."""

    lane: Lane | None
    title: str
    reasons: str

    order_free = False

    def run(self, context: Context, state: State) -> Blocks:
        return self.input.run(self.upstream(context)._replace(lane=self.lane, rotation=0), state)

    def describe(self) -> str:
        return f"{self.title}\n{self.reasons}"

    def identity(self) -> Any:
        return self.title
