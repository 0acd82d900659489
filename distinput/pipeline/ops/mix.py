"""Drawing each element from one of several inputs."""

from dataclasses import dataclass

import numpy as np

from distinput.pipeline.core.blocks import join
from distinput.pipeline.core.columns import grouped, inverse
from distinput.pipeline.core.cursor import Cursor
from distinput.pipeline.core.hashing import mix, scramble
from distinput.pipeline.core.node import Blocks, Context, Seed, State
from distinput.pipeline.ops.combine import Union

_MAX_DRAWS = 16_384


@dataclass(frozen=True, eq=False)
class Sample(Union):
    weights: tuple[float, ...]
    seed: Seed

    def run(self, context: Context, state: State) -> Blocks:
        position, marks = state or (0, [None] * len(self.inputs))
        cursors = [Cursor(node, self.branch(context, i), marks[i]) for i, node in enumerate(self.inputs)]
        key = context.order_key(mix(self.seed.value, context.branch), True)
        while (ready := np.array([cursor.ready() for cursor in cursors])).any():
            before = [position, [cursor.mark() for cursor in cursors]]
            edges = np.where(ready, self.weights, 0).cumsum()
            draws = scramble(key, np.arange(position, position + self._worth_drawing(ready.tolist()))) >> 11
            choices = (edges / edges[-1]).searchsorted(draws / 2.0**53, "right")
            by_input, counts = grouped(choices, len(cursors))
            if (emptied := (ready > 0) & (counts >= ready)).any():
                # Stop at the draw that empties a block: if its input has ended, the odds change there.
                choices = choices[: by_input[(counts.cumsum() - counts + ready - 1)[emptied]].min() + 1]
                by_input, counts = grouped(choices, len(cursors))
            block = join(
                [cursor.take(count) for cursor, count in zip(cursors, counts.tolist(), strict=True) if count]
            )
            yield before, block.take(inverse(by_input))
            position += len(choices)

    def _worth_drawing(self, ready: list[int]) -> int:
        """A few more draws than are likely to empty one of the blocks at hand. Later ones are wasted."""
        live = [(count, weight) for count, weight in zip(ready, self.weights, strict=True) if count]
        total = sum(weight for _, weight in live)
        likely = min(count * (total / weight) for count, weight in live)
        return int(min(likely * 1.25 + 8, _MAX_DRAWS))

    def describe(self) -> str:
        seed = "" if self.seed.drawn else f", seed={self.seed.value}"
        return f"sample_from_datasets(weights={list(self.weights)}{seed})"
