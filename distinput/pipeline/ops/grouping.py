"""Operations that make batches, and take them apart."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.batches import Batched, Batcher
from distinput.pipeline.core.blocks import NO_AXIS, Concrete, Rows, Table
from distinput.pipeline.core.collate import Listed, Pad, Stack
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Cursor, Mark
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, is_endless, size_if_certain
from distinput.pipeline.core.origins import Failure, Origins, Resolved, nowhere
from distinput.pipeline.core.seeds import runs_user_code
from distinput.pipeline.core.tasks import computed
from distinput.pipeline.ops.file_source import FileRecords
from distinput.pipeline.ops.nested import FlatMap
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

    @cached_property
    def shares_json(self) -> bool:
        """See `Batcher`. What an inner dataset reads is not known beforehand."""
        may_be_json = any(
            isinstance(node, FlatMap) or (isinstance(node, FileRecords) and node.format.is_json)
            for node in self.input.walk()
        )
        is_deferred = not self.eager and _defers_user_code(self.input)
        return may_be_json and not is_deferred and not isinstance(self.collate, Listed)

    def dropping(self) -> str:
        return ", drop_remainder=True" if self.drop_remainder else ""


def _defers_user_code(node: Node) -> bool:
    return not node.eager and (runs_user_code(node) or any(map(_defers_user_code, node.inputs)))


@dataclass(frozen=True, eq=False)
class Batch(Grouping):
    sizes: tuple[int, ...]  # in a cycle
    operation: str

    def run(self, context: Context, state: State) -> Blocks:
        mark, phase = state or (None, 0)
        cursor = Cursor(self.input, self.upstream(context), mark)
        batcher = Batcher(self.operation, self.collate, context.meter, self._empty, self.shares_json)
        while True:
            cycle = self.sizes[phase:] + self.sizes[:phase]
            need = next(size for size in cycle if size)
            count = max(cursor.ready(max(need, MAX_BLOCK_ROWS)), cursor.fill(need))
            if len(cycle) == 1:
                bounds = np.arange(0, count + 1, need)
            else:
                bounds = offsets_of(np.tile(cycle, count // sum(cycle) + 1))
                bounds = bounds[bounds <= count]
            if 0 < count < need and (not self.drop_remainder or cursor.look(count).failures()):
                bounds = np.append(bounds, count)
            if len(bounds) > 1:
                before = [cursor.mark(), phase]
                rows = cursor.take(int(bounds[-1])) if bounds[-1] else Rows([], nowhere(0))
                yield before, Batched(rows, bounds, batcher)
                del rows
            if count < need:
                return
            phase = (phase + len(bounds) - 1) % len(cycle)

    def seek(self, count: int) -> Mark | None:
        mark = self.input.seek(count * self.sizes[0]) if len(self.sizes) == 1 else None
        return mark and [[mark, 0], 0]

    def at_once(self, meter: Meter) -> int:
        return -(-self.input.at_once(meter) // max(self.sizes))

    def _empty(self) -> Nest:
        return zeros_of(self.batch_spec(0), 0)

    def identity(self) -> str:
        sizes = self.sizes[0] if len(self.sizes) == 1 else list(self.sizes)
        return f"{self.operation}({sizes}{self.dropping()})"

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
    """Computes its input to find the rows, so it suits any elements."""

    eager: ClassVar[bool] = True

    def run(self, context: Context, state: State) -> Blocks:
        for mark, rows, _ in computed(self.input, self.upstream(context), state, _rows_of, _origins_of_rows):
            yield mark, rows

    def identity(self) -> str:
        return "unbatch"

    @cached_property
    def spec(self) -> Nest:
        batches = self.input.spec
        if batches is not None and not all(leaf.shape for leaf in nest.leaves(batches)):
            raise ValueError("The elements have no batch axis to take apart.")
        return batches and nest.map_leaves(lambda leaf: ArraySpec(leaf.shape[1:], leaf.dtype), batches)

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        return self.input.batch_axes[1:]


@dataclass(frozen=True, eq=False)
class UndoBatch(Unbatch):
    """Straight after a `Batch` that does not pad, the rows are at hand and need not be computed."""

    eager: ClassVar[bool] = False

    def run(self, context: Context, state: State) -> Blocks:
        for start, block in self.input.run(context, state):
            assert isinstance(block, Batched)
            if len(block.rows):
                yield start, block.rows

    def seek(self, count: int) -> Mark | None:
        batches, rows = divmod(count, self.input.batch_axes[0][0] or 1)
        mark = self.input.seek(batches)
        return mark and [mark[0], rows]

    def at_once(self, meter: Meter) -> int:
        return self.input.input.at_once(meter)

    @cached_property
    def size(self) -> Size:
        batch = self.input
        if not isinstance(batch, Batch) or (batch.drop_remainder and len(batch.sizes) > 1):
            return size_if_certain(batch)
        return batch.size and batch.size * batch.sizes[0] if batch.drop_remainder else batch.input.size


def unbatch(plan: Node) -> Node:
    at_hand = isinstance(plan, Batch) and not isinstance(plan.collate, Pad)
    return (UndoBatch if at_hand else Unbatch)(inputs=(plan,))


def _rows_of(block: Concrete) -> tuple[Concrete, np.ndarray]:
    """The rows, and how many each element had."""
    sizes = block.sizes()
    origins = _origins_of_rows(block.origins, sizes)
    # The rows of a list or a tensor are passed on as what they are.
    if NO_AXIS not in sizes and (isinstance(block, Table) or all(map(columns.is_numpy, block.values()))):
        try:
            if isinstance(block, Table):
                data = nest.map_leaves(lambda column: columns.as_ragged(column).values, block.gathered())
            else:
                data = nest.map_across(columns.concatenate, block.elements())
            return Table(nest.map_leaves(columns.as_column, data), range(sizes.sum()), origins), sizes
        except ValueError:
            pass
    items: list[Any] = []
    for position, (element, size) in enumerate(zip(block.values(), sizes.tolist(), strict=True)):
        if size != NO_AXIS:
            items += nest.unzip(iter, element)
        elif type(element) is Failure:
            items.append(element)
        else:
            items.append(block.origins.failure(position, "unbatch", "The leaves share no first axis."))
    return Rows(items, origins, failed=True, raw=True), sizes


def _origins_of_rows(origins: Origins, sizes: np.ndarray) -> Origins:
    def resolve() -> Resolved:
        counts = np.abs(sizes)  # An element with no batch axis becomes one failure.
        parents = np.repeat(np.arange(len(counts)), counts)
        return origins.take(parents).derive(spans(np.zeros_like(counts), counts)).resolved

    return Origins(resolve)
