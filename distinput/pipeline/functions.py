"""Operations that apply a function to each element, or drop elements."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.blocks import Block, Concrete, Rows, Table, join, without
from distinput.pipeline.calls import call_each, call_vectorized, rowwise
from distinput.pipeline.columns import Selection
from distinput.pipeline.feed import Pace, forced, learn_spec
from distinput.pipeline.hashing import mix
from distinput.pipeline.meter import Meter
from distinput.pipeline.node import (
    Blocks,
    Context,
    Node,
    Seed,
    Size,
    State,
    function_name,
    is_endless,
    stage_name,
)
from distinput.pipeline.origins import Failure, Place, SourceOrigins
from distinput.spec import spec_of, zeros_of

logger = logging.getLogger("distinput")

_PREDICATE_BLOCK = 1024  # A restore runs a predicate again on up to one block.
_LOGGED_SKIPS = 5


@dataclass(frozen=True, eq=False)
class Function(Node):
    fn: Callable[..., Any]
    vectorized: bool = False

    operation: ClassVar[str]
    calls_user: ClassVar[bool] = True

    @cached_property
    def stage(self) -> str:
        return stage_name(self.operation, self.fn)

    def describe(self) -> str:
        return self.stage

    def identity(self) -> Any:
        return f"{self.operation}({function_name(self.fn)})"


@dataclass(frozen=True, eq=False)
class Map(Function):
    threads: int = 1

    operation: ClassVar[str] = "map"
    exact = False

    def run(self, context: Context, state: State) -> Blocks:
        context.meter.parallel_calls = max(context.meter.parallel_calls, self.threads)
        return ((start, Mapped(block, self, context)) for start, block in self.input.run(context, state))

    def apply(self, block: Concrete, context: Context) -> Concrete:
        if not self.vectorized:
            return call_each(self.fn, block, self.stage, self.threads)
        if self.batch_axes:
            return call_each(partial(rowwise, self.fn), block, self.stage, self.threads, unpack=False)
        return call_vectorized(self.fn, block, self.stage)

    @property
    def keeps_rows(self) -> bool:
        return self.vectorized

    @cached_property
    def spec(self) -> Nest:
        spec = learn_spec(self)
        if spec is None and self.input.spec is not None:
            # With no element to learn from, zeros still give the structure of an empty batch.
            zeros = Rows([zeros_of(self.input.spec, 1)], SourceOrigins(Place(0), range(1)))
            [result] = self.apply(zeros, Context(Meter())).elements()
            spec = None if type(result) is Failure else nest.map_leaves(spec_of, result)
        if spec is not None and self.batch_axes:
            # The first batch cannot tell whether the last is as long.
            spec = nest.map_leaves(lambda leaf: leaf.with_rows(None), spec)
        return spec


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomMap(Map):
    seed: Seed
    depth: int  # tells apart two operations with one seed

    operation: ClassVar[str] = "random_map"

    def apply(self, block: Concrete, context: Context) -> Concrete:
        key = mix(self.seed.value, self.depth, context.epoch)
        generators = (
            {"rng": np.random.Generator(np.random.PCG64(_Keys(key, row)))}
            for row in block.origins.resolved.keys.tolist()
        )
        return call_each(self.fn, block, self.stage, self.threads, generators)

    def identity(self) -> Any:
        return super().identity() + ("" if self.seed.drawn else f" with seed {self.seed.value}")


class _Keys(np.random.bit_generator.ISeedSequence):
    """Seeds a generator with keys that are well mixed already, at a fraction of the usual cost."""

    def __init__(self, operation: int, row: int):
        self._words = [row, operation, operation ^ row, row]

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.array(self._words, np.uint64).view(dtype)[:n_words]


class Mapped(Block):
    def __init__(self, parent: Block, node: Map, context: Context):
        self._parent = parent
        self._node = node
        self._context = context
        self.origins = parent.origins

    def __len__(self) -> int:
        return len(self._parent)

    def take(self, selection: Selection) -> Block:
        return Mapped(self._parent.take(selection), self._node, self._context)

    def force(self) -> Concrete:
        block = self._parent.force()
        with self._context.meter.stage(self._node.stage):
            return self._node.apply(block, self._context)

    def failures(self) -> list[int]:
        return self._parent.failures()

    def volume(self) -> int:
        return self._parent.volume()

    def sizes(self) -> np.ndarray | None:
        by_rows = self._node.vectorized and self._node.batch_axes and not isinstance(self._parent, Concrete)
        return self._parent.sizes() if by_rows else None

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        return Mapped(self._parent.cut(elements, starts, stops), self._node, self._context)

    @classmethod
    def merge(cls, blocks: Sequence["Mapped"]) -> Block | None:
        first = blocks[0]
        if any(b._node is not first._node or b._context.epoch != first._context.epoch for b in blocks):
            return None
        return Mapped(join([block._parent for block in blocks]), first._node, first._context)


@dataclass(frozen=True, eq=False)
class Dropping(Node):
    """An operation that must compute its input to know which elements to keep."""

    eager: ClassVar[bool] = True

    @property
    def order_free(self) -> bool:
        return not self.batch_axes  # Which examples go with a batch depends on how batches were made.

    @cached_property
    def size(self) -> Size:
        return self.input.size if is_endless(self.input) or self.input.size == 0 else None


@dataclass(frozen=True, eq=False)
class Filter(Function, Dropping):
    operation: ClassVar[str] = "filter"

    @property
    def order_free(self) -> bool:
        return self.vectorized or not self.batch_axes

    def run(self, context: Context, state: State) -> Blocks:
        pace = Pace() if self.vectorized else Pace(most=_PREDICATE_BLOCK)
        for mark, block in forced(self.input, self.upstream(context), state, pace):
            with context.meter.stage(self.stage):
                kept = self._keep_rows(block) if self.vectorized and self.batch_axes else self._keep(block)
            if len(kept):
                yield mark, kept

    def _keep(self, block: Concrete) -> Block:
        if self.vectorized:
            verdicts = call_vectorized(_as_mask(self.fn), block, self.stage)
        else:
            block = block.rows()
            verdicts = call_each(self.fn, block, self.stage)
        if isinstance(verdicts, Table):
            return block.take(np.flatnonzero(verdicts.gathered()))
        listed = verdicts.rows()
        if not set(map(type, listed.items)) <= {bool, np.bool_}:
            listed = call_each(bool, Rows(listed.items, block.origins, True), self.stage, unpack=False)
        keep = np.flatnonzero(np.fromiter(map(bool, listed.items), bool, len(listed)))
        if not (failed := listed.failures()):
            return block.take(keep)
        positions = np.arange(len(block))
        positions[failed] = len(block) + np.arange(len(failed))
        return join([block, listed.take(np.array(failed))]).take(positions[keep])

    def _keep_rows(self, block: Concrete) -> Block:
        def keep(batch: Nest) -> Nest:
            mask = rowwise(_as_mask(self.fn), batch)
            return nest.map_leaves(lambda leaf: leaf[mask], batch)

        kept = call_each(keep, block, self.stage, unpack=False)
        return kept.take(np.flatnonzero(kept.sizes()))


@dataclass(frozen=True, eq=False)
class IgnoreErrors(Dropping):
    max_errors: int

    def run(self, context: Context, state: State) -> Blocks:
        start, skipped = state or (None, 0)
        for mark, block in forced(self.input, self.upstream(context), start):
            before, kept = [mark, skipped], block
            if failed := block.failures():
                items = list(block.elements())
                dropped = failed[: max(0, self.max_errors - skipped)]
                for position in dropped[: max(0, _LOGGED_SKIPS - context.meter.skipped)]:
                    logger.warning("ignore_errors skipped an element: %s", items[position].summary())
                note = f" (ignore_errors has already skipped its max_errors={self.max_errors})"
                for position in failed[len(dropped) :]:
                    items[position] = replace(items[position], note=note)
                skipped += len(dropped)
                context.meter.skipped += len(dropped)
                kept = Rows(items, block.origins, failed=True).take(without(len(block), dropped))
            if len(kept):
                yield before, kept

    def describe(self) -> str:
        return f"ignore_errors({self.max_errors})"

    def identity(self) -> Any:
        return "ignore_errors"  # The limit may be raised for a resume.


def _as_mask(predicate: Callable[..., Any]) -> Callable[..., np.ndarray]:
    def mask(*arguments: Any) -> np.ndarray:
        result = np.asarray(predicate(*arguments))
        if result.ndim != 1 or result.dtype != bool:
            raise ValueError(f"A vectorized filter must return one bool a row, not {spec_of(result)}.")
        return result

    return mask
