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
from distinput.pipeline.core.blocks import Table, Zipped
from distinput.pipeline.core.cursor import Cursor, Mark
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, describe_spec
from distinput.pipeline.core.seeds import forked
from distinput.pipeline.ops.order import Positional
from distinput.spec import ArraySpec


@dataclass(frozen=True, eq=False)
class Zip(Positional):
    structure: Nest  # with each input's number as a leaf

    keeps_rows = False

    def run(self, context: Context, state: State) -> Blocks:
        marks = state or [None] * len(self.inputs)
        # Two views of one source have the same keys, and must still be augmented differently.
        cursors = [
            Cursor(
                node, self.upstream(context)._replace(global_seed=forked(context.global_seed, number)), mark
            )
            for number, (node, mark) in enumerate(zip(self.inputs, marks, strict=True))
        ]
        while all(cursor.ready() for cursor in cursors):
            before, count = [cursor.mark() for cursor in cursors], min(cursor.ready() for cursor in cursors)
            blocks = [cursor.take(count) for cursor in cursors]
            yield before, Zipped(nest.map_leaves(blocks.__getitem__, self.structure), blocks[0].origins)

    def seek(self, count: int) -> Mark | None:
        marks = [node.seek(count) for node in self.inputs]
        return [marks, 0] if all(marks) else None

    def identity(self) -> str:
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
        cursor = Cursor(self.input, self.upstream(context), mark)
        while count := cursor.ready():
            before, block = [cursor.mark(), number], cursor.take(count)
            numbers = Table(np.arange(number, number + count), range(count), block.origins)
            yield before, Zipped((numbers, block), block.origins)
            number += count

    def seek(self, count: int) -> Mark | None:
        mark = self.input.seek(count)
        return mark and [[mark, self.start + count], 0]

    def identity(self) -> str:
        return f"enumerate({self.start})"

    @cached_property
    def spec(self) -> Nest:
        return None if self.input.spec is None else (ArraySpec((), np.dtype(np.int64)), self.input.spec)


@dataclass(frozen=True, eq=False)
class Union(Node):
    """Every element of every input."""

    def check(self) -> Union:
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
                del block
            inner = None

    def seek(self, count: int) -> Mark | None:
        for number, node in enumerate(self.inputs):
            if (mark := node.seek(count)) is None or node.size is None:
                return None
            if count < node.size:
                return [[number, mark[0]], mark[1]]
            count -= int(node.size)
        return [[len(self.inputs), None], 0]

    def identity(self) -> str:
        return "concatenate"
