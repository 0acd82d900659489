"""Permuting windows of elements, or all of them."""

import math
from dataclasses import dataclass

from distinput.pipeline.core.cursor import Cursor
from distinput.pipeline.core.hashing import permutation
from distinput.pipeline.core.node import Blocks, Context, Node, Seed, State


@dataclass(frozen=True, eq=False)
class Shuffle(Node):
    window: int | None
    seed: Seed
    reshuffle: bool

    def run(self, context: Context, state: State) -> Blocks:
        if context.probing:
            yield from self.input.run(context, state)
            return
        start, position = state or (None, 0)
        key = context.order_key(self.seed.value, self.reshuffle)
        cursor = Cursor(self.input, context._replace(file_order=(self.seed.value, self.reshuffle)), start)
        while count := cursor.groups(self.window) if self.window else cursor.fill(math.inf):
            before = [cursor.mark(), position]
            with context.meter.stage("shuffle"):
                block = cursor.take(count).take(permutation(key, count, self.window, position))
            yield before, block
            position += count

    def describe(self) -> str:
        seed = "" if self.seed.drawn else f", seed={self.seed.value}"
        return f"shuffle({self.window}{seed}{'' if self.reshuffle else ', reshuffle_each_iteration=False'})"
