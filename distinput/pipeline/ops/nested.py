"""Operations whose function returns a dataset for each element."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core.blocks import Block, Concrete, Rows, join
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.calls import call, call_each
from distinput.pipeline.core.cursor import Cursor, Mark, forced, learn_spec, moved, skipping, small_runs
from distinput.pipeline.core.exchange import ALONE, Part
from distinput.pipeline.core.generators import Loan, Scope
from distinput.pipeline.core.hashing import mix, scramble
from distinput.pipeline.core.limit import Limit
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
from distinput.pipeline.core.seeds import forked
from distinput.pipeline.core.tasks import Span, deferred, in_pieces, spread
from distinput.pipeline.ops.functions import Function
from distinput.pipeline.ops.interleaving import Cycle, Slot

# A function that is quick is called for several elements at once. One that loads a file is not.
_OPENING = Limit(seconds=0.002)
_OPENED_AT_ONCE = 64
_SHORT = 1024  # An inner dataset that is no longer shares its task with others.
_PEEK_SECONDS = 0.002  # to find that out, if its length is not known


class Inner(NamedTuple):
    """The dataset that was made from an element."""

    number: int  # of the element
    mark: Mark
    plan: Node
    context: Context

    def blocks(self, resume: Mark | None = None) -> Iterator[tuple[Mark, Block]]:
        state, skip = resume or (None, 0)
        return skipping(self.plan.run(self.context, state), skip)


@dataclass(frozen=True, eq=False)
class Failed(Node):
    """In place of a dataset that the function could not make."""

    block: Rows

    size = 1

    def run(self, context: Context, state: State) -> Blocks:
        yield None, self.block

    def identity(self) -> str:
        return "failed"


@dataclass(frozen=True, eq=False, kw_only=True)
class FlatMap(Function):
    seed: Seed  # for unseeded operations in the inner datasets, which must repeat on a restore

    operation: ClassVar[str] = "flat_map"
    eager: ClassVar[bool] = True
    exact = False
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        # The state is an element's mark, its dataset's state, and how many elements on from that.
        start, inner_state, *skip = state or (None, None)
        resume = [inner_state, sum(skip)]  # Formats 1 and 2 have no count.

        def blocks(outers: Iterable[tuple[Mark, Concrete]], first: int) -> Iterator[tuple[State, Block]]:
            for inner in self._inners(outers, first, context):
                for (state, skip), block in inner.blocks(None if inner.number else resume):
                    yield [inner.mark, state, skip], block

        def task(span: Span) -> Iterator[Part]:
            return _lent(_parts(blocks(_outers(span), span.number), context))

        if context.exchange.size == 1:
            return blocks(forced(self.input, self.upstream(context), start), 0)
        return (_received(part) for _, part in spread(self.input, context, start, task))

    def at_once(self, meter: Meter) -> int:
        return meter.parallel_calls

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)

    @cached_property
    def spec(self) -> Nest:
        return learn_spec(self)

    def _inners(
        self,
        outers: Iterable[tuple[Mark, Concrete]],
        number: int,
        context: Context,
        wants: Callable[[int], bool] | None = None,
    ) -> Iterator[Inner]:
        """The datasets of the elements that it `wants`. The first element has the given `number`."""
        caller, most = Caller(self, context), 1
        seed = forked(context.global_seed, caller.depth)
        base = context._replace(
            branch=0, shard=None, rotation=0, file_order=None, exchange=ALONE, global_seed=seed
        )
        for mark, block in outers:
            rows = block.rows()
            passes = scramble(mix(context.passes), rows.origins.resolved.keys).tolist()
            wanted, done = [at for at in range(len(rows)) if not wants or wants(number + at)], 0
            while some := wanted[done : done + most]:
                with context.meter.stage(self.stage):
                    given = rows.take(np.array(some))
                    made = call_each(
                        self._plan_of, given, self.stage, unpack=False, caller=caller, limit=_OPENING
                    )
                for row, (at, plan) in enumerate(zip(some, made.items, strict=False)):
                    plan = Failed(made.take(slice(row, row + 1))) if type(plan) is Failure else plan
                    yield Inner(number + at, moved(mark, at), plan, base._replace(passes=passes[at]))
                done, most = done + len(made), min(2 * len(made), _OPENED_AT_ONCE)
            number += len(rows)

    def _plan_of(self, element: Nest) -> Node:
        dataset = call(self.fn, element)
        if not isinstance(plan := getattr(dataset, "plan", None), Node):
            raise TypeError(f"The function must return a Dataset, not {type(dataset).__name__}.")
        return with_seeds_from(plan, self.seed.value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Interleave(FlatMap):
    cycle_length: int
    block_length: int

    operation: ClassVar[str] = "interleave"

    def identity(self) -> Any:
        return f"{super().identity()} by {self.cycle_length} x {self.block_length}"

    def run(self, context: Context, state: State) -> Blocks:
        cycle = Cycle.of(state)
        slots = (self._alone if context.exchange.size == 1 else self._exchanged)(cycle, context)
        return cycle.run(slots, self.cycle_length, self.block_length, context.exchange.clock)

    def _opened(self, outers: Any, number: int, cycle: Cycle, context: Context) -> Iterator[Inner]:
        beside = context._replace(open_streams=context.open_streams * self.cycle_length)
        return self._inners(outers, cycle.first + number, beside, cycle.wants)

    def _alone(self, cycle: Cycle, context: Context) -> Iterator[Slot]:
        for inner in self._opened(forced(self.input, self.upstream(context), cycle.mark), 0, cycle, context):
            resume = cycle.resume(inner.number)
            yield Slot(inner.number, inner.mark, Cursor.over(inner.blocks(resume), resume))

    def _exchanged(self, cycle: Cycle, context: Context) -> Iterator[Slot]:
        """A task opens some datasets, lists them, and gives the short ones whole. A long one gets another."""
        exchange, held = context.exchange, dict[int, Iterator[tuple[Mark, Block]]]()

        def begin(span: Span) -> Iterator[Part]:
            listed: list[_Listed] = []
            short: list[Block] = []
            may_peek = True  # until one turns out long, since what was read of it must be held
            for inner in self._opened(_outers(span), span.number, cycle, context):
                size, resume, length = inner.plan.size, cycle.resume(inner.number), None
                blocks, is_short = inner.blocks(resume), size is not None and size <= _SHORT and not resume
                if size is None and may_peek and not resume:
                    blocks, is_short = _peek(blocks)
                    may_peek = is_short
                if is_short:
                    short += (own := [block for _, block in blocks])
                    length = sum(map(len, own))
                else:
                    held[inner.number] = blocks
                listed.append(_Listed(inner.number, inner.mark, length, exchange.worker))
            yield Part(None, listed)
            yield from _parts(iter([([None, 0], join(short))] if short else []), context)

        def go_on(number: int) -> Iterator[Part]:
            return _lent(_parts(held.pop(number), context))

        def has_long(part: Part) -> bool:
            """Then tasks stay small, so that open datasets have different owners."""
            return part.block is None and any(each.length is None for each in part.facts)

        tasks = spread(self.input, context, cycle.mark, lambda span: _lent(begin(span)), stays_small=has_long)
        parts = (part for _, part in tasks)
        for _, listing, *_ in parts:
            short = Cursor.over(map(_received, parts))
            for number, mark, length, owner in listing:
                if length is None:
                    blocks: Any = map(_received, exchange.submit(self.stage, partial(go_on, number), owner))
                else:
                    blocks = iter([([None, 0], short.take(short.fill(length)))] if length else [])
                yield Slot(number, mark, Cursor.over(blocks, cycle.resume(number)))


class _Listed(NamedTuple):
    number: int
    mark: Mark
    length: int | None  # of a short dataset
    owner: int


def _peek(blocks: Iterator[tuple[Mark, Block]]) -> tuple[Iterator[tuple[Mark, Block]], bool]:
    """The same blocks, and whether they soon end."""
    read, rows, deadline = [], 0, perf_counter() + _PEEK_SECONDS
    for mark, block in blocks:
        read.append((mark, block))
        if (rows := rows + block.volume()) > _SHORT or perf_counter() > deadline:
            return chain(iter(read), blocks), False  # An iterator lets go of its list when it ends.
    return iter(read), True


def _lent(parts: Iterator[Part]) -> Iterator[Part]:
    """The functions of all the datasets in a part borrow the global generators just once."""
    while True:
        with Scope(), Loan():
            part = next(parts, None)
        if part is None:
            return
        yield part


def _outers(span: Span) -> Iterator[tuple[Mark, Concrete]]:
    return ((moved(span.mark, first), block) for first, block in in_pieces(span.block, span.threads))


def _parts(blocks: Iterator[tuple[list[Any], Block]], context: Context) -> Iterator[Part]:
    """Inner datasets' blocks, computed. Each has a position that ends in a count of elements to skip."""
    for run in small_runs(blocks, perf_counter):
        starts = [0, *accumulate(len(block) for _, block in run)]
        for block, first, failures, _ in deferred(
            join([block for _, block in run]), context.meter.parallel_calls
        ):
            assert block is not None
            *position, skip = run[(at := bisect_right(starts, first) - 1)][0]
            yield Part(block, ([*position, skip + first - starts[at]], block.origins.resolved), failures)


def _received(part: Part) -> tuple[list[Any], Block]:
    block, (position, origins), *_ = part
    assert block is not None
    block.origins = Origins(lambda: origins)
    return position, block
