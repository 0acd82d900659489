"""Permuting windows of elements, or all of them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distinput.pipeline.core.blocks import Block, Concrete
from distinput.pipeline.core.columns import Selection, as_array, select
from distinput.pipeline.core.cursor import Cursor, Mark, skipping
from distinput.pipeline.core.hashing import mix, permutation, permuted
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.node import Blocks, Context, FileOrder, Node, Seed, State
from distinput.pipeline.core.origins import IndexedOrigins
from distinput.pipeline.ops.grouping import Grouping
from distinput.pipeline.ops.pack import Pack

_LONG_WINDOW = 1 << 20  # The permutation of a longer one is computed as it is needed.


@dataclass(frozen=True, eq=False)
class Shuffle(Node):
    window: int | None
    seed: Seed
    reshuffle: bool

    def run(self, context: Context, state: State) -> Blocks:
        start, position = state or (None, 0)
        if context.probing:
            inner, skip = start or (None, 0)
            yield from skipping(self.input.run(context, inner), skip)
            return
        key = context.order_key(self.seed.value, self.reshuffle)
        order = FileOrder(self.seed.value, self.reshuffle, self.window, self._keeps_neighbours)
        cursor, window = Cursor(self.input, context._replace(file_order=order), start), self.window
        while count := cursor.groups(window) if window else cursor.fill(math.inf):
            before, block = [cursor.mark(), position], cursor.take(count)
            with context.meter.stage("shuffle"):
                if count <= _LONG_WINDOW or context.old_order:
                    block = block.take(permutation(key, count, window, position))
                else:
                    block = Permuted(block, mix(key, position), range(count))
            yield before, block
            del block
            position += count

    def seek(self, count: int) -> Mark | None:
        start = count - count % self.window if self.window else 0
        mark = self.input.seek(start)
        return mark and [[mark, start], count - start]

    @cached_property
    def _keeps_neighbours(self) -> bool:
        """Whether records are put together on the way here, as the lines of a text are in a pack."""
        return any(isinstance(node, Grouping | Pack) for node in self.input.walk())

    def identity(self) -> str:
        seed = "" if self.seed.drawn else f", seed={self.seed.value}"
        return f"shuffle({self.window}{seed}{'' if self.reshuffle else ', reshuffle_each_iteration=False'})"


class Permuted(Block):
    """Places `index` of a permutation of `block`. Slicing it costs nothing, however long it is."""

    def __init__(self, block: Block, key: int, index: range):
        self._block = block
        self._key = key
        self._index = index
        origins, count = block.origins, len(block)
        self.origins = IndexedOrigins(lambda places: origins.take(permuted(key, count, places)), index)

    def __len__(self) -> int:
        return len(self._index)

    def take(self, selection: Selection) -> Block:
        index = select(self._index, selection)
        if isinstance(index, range):
            return Permuted(self._block, self._key, index)
        return self._at(index)

    def force(self) -> Concrete:
        return self._picked.force()

    def advance(self, limit: Limit) -> tuple[Block, int]:
        return self._picked.advance(limit)

    def failures(self) -> list[int]:
        return self._picked.failures() if self._block.failures() else []

    def sizes(self) -> np.ndarray | None:
        return self._picked.sizes()

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        return self._picked.cut(elements, starts, stops)

    @cached_property
    def _picked(self) -> Block:
        return self._at(as_array(self._index))

    def _at(self, places: np.ndarray) -> Block:
        return self._block.take(permuted(self._key, len(self._block), places))
