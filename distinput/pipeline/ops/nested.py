"""Operations whose function returns a dataset for each element."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core.blocks import Block, Rows, join
from distinput.pipeline.core.calls import call
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Cursor, Mark, forced, learn_spec, moved
from distinput.pipeline.core.hashing import mix, scramble
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import (
    Blocks,
    Context,
    Node,
    Seed,
    Size,
    State,
    size_if_certain,
    with_seeds_from,
)
from distinput.pipeline.core.origins import Failure, Origins
from distinput.pipeline.ops.functions import Function
from distinput.ragged import spans


class Outer(NamedTuple):
    """An element that a dataset is made from."""

    mark: Mark
    element: Any
    origins: Origins  # of its block
    position: int
    passes: int  # its dataset's `Context.passes`


@dataclass(frozen=True, eq=False)
class Failed(Node):
    """In place of a dataset that the function could not make."""

    block: Rows

    def run(self, context: Context, state: State) -> Blocks:
        yield None, self.block

    def describe(self) -> str:
        return "failed"


@dataclass(frozen=True, eq=False, kw_only=True)
class FlatMap(Function):
    seed: Seed  # for unseeded operations in the inner datasets, which must repeat on a restore

    operation: ClassVar[str] = "flat_map"
    eager: ClassVar[bool] = True
    exact = False
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        start, inner_state = state or (None, None)
        for outer in self._outers(context, start):
            plan, inner_context = self._open(outer, context)
            for inner, block in plan.run(inner_context, inner_state):
                yield [outer.mark, inner], block
            inner_state = None

    def at_once(self, meter: Meter) -> int:
        return meter.parallel_calls

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)

    @cached_property
    def spec(self) -> Nest:
        return learn_spec(self)

    def _outers(self, context: Context, start: Mark | None) -> Iterator[Outer]:
        for mark, block in forced(self.input, context, start):
            origins = block.origins
            passes = scramble(mix(context.passes), origins.resolved.keys).tolist()
            for position, element in enumerate(block.elements()):
                yield Outer(moved(mark, position), element, origins, position, passes[position])

    def _open(self, outer: Outer, context: Context) -> tuple[Node, Context]:
        inner = Context(context.meter, context.epoch, outer.passes, probing=context.probing)
        failure = outer.element
        if type(failure) is not Failure:
            try:
                with context.meter.stage(self.stage):
                    dataset = call(self.fn, outer.element)
                if not isinstance(plan := getattr(dataset, "plan", None), Node):
                    raise TypeError(f"The function must return a Dataset, not {type(dataset).__name__}.")
                return with_seeds_from(plan, self.seed.value), inner
            except Exception as error:
                failure = outer.origins.failure(outer.position, self.stage, error)
        origins = outer.origins.take(slice(outer.position, outer.position + 1))
        return Failed(Rows([failure], origins, failed=True)), inner


class Slot(NamedTuple):
    number: int  # of its outer element
    mark: Mark
    cursor: Cursor


@dataclass(frozen=True, eq=False, kw_only=True)
class Interleave(FlatMap):
    cycle_length: int
    block_length: int

    operation: ClassVar[str] = "interleave"

    def identity(self) -> Any:
        return f"{super().identity()} by {self.cycle_length} x {self.block_length}"

    def run(self, context: Context, state: State) -> Blocks:
        start, first, opened, turn, taken, saved = state or (None, 0, 0, 0, 0, dict[str, Any]())
        outers = enumerate(self._outers(context, start), first)
        slots: list[Slot | None] = [None] * self.cycle_length

        def open_slot(number: int, outer: Outer, mark: Mark | None) -> Slot:
            return Slot(number, outer.mark, Cursor(*self._open(outer, context), mark))

        def refill() -> bool:
            """Open the next dataset, if there is one, in the slot whose turn it is."""
            nonlocal opened
            if following := next(outers, None):
                slots[turn], opened = open_slot(*following, None), opened + 1
            return following is not None

        for _, (number, outer) in zip(range(first, opened), outers, strict=False):
            if str(number) in saved:
                position, mark = saved[str(number)]
                slots[position] = open_slot(number, outer, mark)
        more = True
        while more or any(slots):
            slot = slots[turn]
            if slot is None and more:
                more = refill()
            elif slot is None or not slot.cursor.ready():
                slots[turn] = None
                # Slots are refilled in the order they emptied, so the only empty one need not wait its turn.
                if more and slots.count(None) == 1:
                    more = refill()
                turn, taken = (turn + 1) % len(slots), 0
            else:
                live = {position: each for position, each in enumerate(slots) if each}
                oldest = min(live.values(), key=lambda each: each.number)
                saved = {str(each.number): [position, each.cursor.mark()] for position, each in live.items()}
                before = [oldest.mark, oldest.number, opened, turn, taken, saved]
                queue = [at for at in (*range(turn, len(slots)), *range(turn)) if more or at in live]
                block, last, taken = self._weave([slots[at] for at in queue], taken)
                turn = queue[last]
                yield before, block

    def _weave(self, slots: list[Slot | None], taken: int) -> tuple[Block, int, int]:
        """Elements from `slots` in turn, until one that is not at hand is due.

        The first slot has given `taken` elements in this turn already. Also returns which slot's turn it
        is afterwards, and how many elements it has given in that turn.
        """
        length, most = self.block_length, max(1, MAX_BLOCK_ROWS // len(slots))
        # A slot's places count from the start of this round, so place `p` is due in round `p // length`.
        starts, ends = [taken] + [0] * (len(slots) - 1), []
        for slot, start in zip(slots, starts, strict=True):
            ends.append(start + (slot.cursor.ready(most) if slot else 0))
            if ends[-1] < length:
                break
        rounds, last = min((end // length, number) for number, end in enumerate(ends))
        stops = [(rounds + 1) * length] * last + [ends[last]] + [rounds * length] * (len(ends) - last - 1)
        counts = [stop - start for start, stop in zip(starts, stops, strict=False)]
        taking = zip(slots, counts, strict=False)
        block = join([slot.cursor.take(count) for slot, count in taking if slot and count])
        if rounds:
            places = spans(np.array(starts), np.array(counts))
            block = block.take((places // length).argsort(kind="stable"))
        return block, last, ends[last] % length
