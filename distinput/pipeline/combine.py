"""Operations over several inputs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distinput import nest
from distinput.errors import DataError
from distinput.nest import Nest
from distinput.pipeline.blocks import Table, Zipped, join
from distinput.pipeline.columns import grouped, inverse
from distinput.pipeline.feed import Feed
from distinput.pipeline.hashing import mix, scramble
from distinput.pipeline.node import Blocks, Context, Node, Seed, Size, State, describe_spec
from distinput.pipeline.order import Positional
from distinput.spec import ArraySpec

_MAX_DRAWS = 16_384


@dataclass(frozen=True, eq=False)
class Zip(Positional):
    structure: Nest  # with each input's number as a leaf

    keeps_rows = False

    def run(self, context: Context, state: State) -> Blocks:
        marks = state or [None] * len(self.inputs)
        feeds = [
            Feed(node, self.upstream(context), mark) for node, mark in zip(self.inputs, marks, strict=True)
        ]
        while all(feed.ready() for feed in feeds):
            before, count = [feed.mark() for feed in feeds], min(feed.ready() for feed in feeds)
            blocks = [feed.take(count) for feed in feeds]
            yield before, Zipped(nest.map_leaves(blocks.__getitem__, self.structure), blocks[0].origins)

    def describe(self) -> str:
        return f"zip({nest.describe(self.structure)})"

    @cached_property
    def spec(self) -> Nest:
        specs = [node.spec for node in self.inputs]
        return None if None in specs else nest.map_leaves(specs.__getitem__, self.structure)

    @cached_property
    def size(self) -> Size:
        known = [node.size for node in self.inputs if node.size is not None]
        return min(known) if len(known) == len(self.inputs) or 0 in known else None

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        axes = {node.batch_axes for node in self.inputs}
        return axes.pop() if len(axes) == 1 else ()


@dataclass(frozen=True, eq=False)
class Enumerate(Positional):
    start: int

    keeps_rows = False
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        mark, number = state or (None, self.start)
        feed = Feed(self.input, self.upstream(context), mark)
        while count := feed.ready():
            before, block = [feed.mark(), number], feed.take(count)
            numbers = Table(np.arange(number, number + count), range(count), block.origins)
            yield before, Zipped((numbers, block), block.origins)
            number += count

    def describe(self) -> str:
        return f"enumerate({self.start})"

    @cached_property
    def spec(self) -> Nest:
        return None if self.input.spec is None else (ArraySpec((), np.dtype(np.int64)), self.input.spec)


@dataclass(frozen=True, eq=False)
class Union(Node):
    """Every element of every input."""

    def check(self) -> "Union":
        with suppress(DataError):  # A bad first element is reported when it is read.
            _ = self.spec
        return self

    def branch(self, context: Context, number: int) -> Context:
        return context._replace(branch=mix(context.branch, number))

    @cached_property
    def spec(self) -> Nest:
        specs = [node.spec for node in self.inputs if node.spec is not None]
        try:
            return nest.map_across(_common_spec, specs) if specs else None
        except ValueError:
            described = " and ".join(dict.fromkeys(map(describe_spec, specs)))
            raise StructureError(
                f"{self.describe()} needs elements that are alike, not {described}."
            ) from None

    @cached_property
    def size(self) -> Size:
        known = [node.size for node in self.inputs if node.size is not None]
        return sum(known) if len(known) == len(self.inputs) or math.inf in known else None

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        axes = zip(*(node.batch_axes for node in self.inputs), strict=False)
        return tuple(tuple(sorted(set().union(*sizes))) for sizes in axes)


class StructureError(TypeError, ValueError):
    """Datasets whose elements differ were combined."""


def _common_spec(specs: Sequence[ArraySpec]) -> ArraySpec:
    if len({(len(spec.shape), spec.dtype, spec.ragged) for spec in specs}) > 1:
        raise ValueError
    axes = zip(*(spec.shape for spec in specs), strict=True)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
    return ArraySpec(shape, specs[0].dtype, specs[0].ragged)


@dataclass(frozen=True, eq=False)
class Concatenate(Union):
    def run(self, context: Context, state: State) -> Blocks:
        first, inner = state or (0, None)
        for number in range(first, len(self.inputs)):
            for start, block in self.inputs[number].run(self.branch(context, number), inner):
                yield [number, start], block
            inner = None

    def describe(self) -> str:
        return "concatenate"


@dataclass(frozen=True, eq=False)
class Sample(Union):
    weights: tuple[float, ...]
    seed: Seed

    def run(self, context: Context, state: State) -> Blocks:
        position, marks = state or (0, [None] * len(self.inputs))
        feeds = [Feed(node, self.branch(context, i), marks[i]) for i, node in enumerate(self.inputs)]
        key = context.order_key(mix(self.seed.value, context.branch), True)
        while (ready := np.array([feed.ready() for feed in feeds])).any():
            before = [position, [feed.mark() for feed in feeds]]
            edges = np.where(ready, self.weights, 0).cumsum()
            draws = scramble(key, np.arange(position, position + self._worth_drawing(ready.tolist()))) >> 11
            choices = (edges / edges[-1]).searchsorted(draws / 2.0**53, "right")
            by_input, counts = grouped(choices, len(feeds))
            if (emptied := (ready > 0) & (counts >= ready)).any():
                # Stop at the draw that empties a block: if its input has ended, the odds change there.
                choices = choices[: by_input[(counts.cumsum() - counts + ready - 1)[emptied]].min() + 1]
                by_input, counts = grouped(choices, len(feeds))
            block = join(
                [feed.take(count) for feed, count in zip(feeds, counts.tolist(), strict=True) if count]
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
