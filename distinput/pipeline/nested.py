"""Operations whose function returns a dataset for each element."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.blocks import Rows, join
from distinput.pipeline.calls import call
from distinput.pipeline.feed import Feed, Mark, forced, learn_spec, moved
from distinput.pipeline.functions import Function
from distinput.pipeline.hashing import mix
from distinput.pipeline.meter import Meter
from distinput.pipeline.node import Blocks, Context, Node, Seed, Size, State, size_if_certain, with_seeds_from
from distinput.pipeline.origins import Failure, Origins


class Outer(NamedTuple):
    """An element that a dataset is made from."""

    mark: Mark
    element: Any
    origins: Origins  # of its block
    position: int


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
            for position, element in enumerate(block.elements()):
                yield Outer(moved(mark, position), element, block.origins, position)

    def _open(self, outer: Outer, context: Context) -> tuple[Node, Context]:
        key = int(outer.origins.resolved.keys[outer.position])
        inner = Context(context.meter, context.epoch, mix(context.passes, key), probing=context.probing)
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
    feed: Feed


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
            return Slot(number, outer.mark, Feed(*self._open(outer, context), mark))

        for _, (number, outer) in zip(range(first, opened), outers, strict=False):
            if str(number) in saved:
                position, mark = saved[str(number)]
                slots[position] = open_slot(number, outer, mark)
        more = True
        while more or any(slots):
            if slots[turn] is None and more:
                if more := (following := next(outers, None)) is not None:
                    slots[turn] = open_slot(*following, None)
                    opened += 1
                continue
            slot = slots[turn]
            if slot is None or not slot.feed.ready():
                slots[turn], turn, taken = None, (turn + 1) % len(slots), 0
                continue
            live = {position: each for position, each in enumerate(slots) if each}
            oldest = min(live.values(), key=lambda each: each.number)
            saved = {str(each.number): [position, each.feed.mark()] for position, each in live.items()}
            before = [oldest.mark, oldest.number, opened, turn, taken, saved]
            feeds = [each.feed for each in (*slots[turn:], *slots[:turn]) if each]
            settled = taken == 0 and (len(feeds) == len(slots) or not more)
            if settled and (rounds := min(feed.ready() for feed in feeds) // self.block_length):
                block = join([feed.take(rounds * self.block_length) for feed in feeds])
                order = np.arange(len(block)).reshape(len(feeds), rounds, -1).swapaxes(0, 1)
                yield before, block.take(order.reshape(-1))
                continue
            count = slot.feed.ready(self.block_length - taken)
            yield before, slot.feed.take(count)
            taken = (taken + count) % self.block_length
            turn = turn if taken else (turn + 1) % len(slots)
