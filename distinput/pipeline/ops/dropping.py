"""Operations that drop elements: by a predicate, or because they failed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from distinput import nest
from distinput.errors import DataError
from distinput.nest import Nest
from distinput.pipeline.core.blocks import Block, Concrete, Rows, Table, join, without
from distinput.pipeline.core.calls import call_each, call_vectorized, rowwise
from distinput.pipeline.core.columns import is_numeric
from distinput.pipeline.core.cursor import Pace, forced, learn_spec
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, size_if_certain
from distinput.pipeline.core.origins import Loss
from distinput.pipeline.ops.functions import Function
from distinput.spec import spec_of

logger = logging.getLogger("distinput")

_PREDICATE_BLOCK = 1024  # A restore runs a predicate again on up to one block.
_LOGGED_SKIPS = 5


@dataclass(frozen=True, eq=False)
class Dropping(Node):
    """An operation that must compute its input to know which elements to keep."""

    eager: ClassVar[bool] = True

    @property
    def order_free(self) -> bool:
        return not self.batch_axes  # Which examples go with a batch depends on how batches were made.

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)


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
            block = _for_predicate(block)
            verdicts = call_each(self.fn, block, self.stage)
        if isinstance(verdicts, Table):
            return block.take(np.flatnonzero(verdicts.gathered()))
        listed = verdicts.rows()
        if not set(map(type, listed.items)) <= {bool, np.bool_}:
            listed = call_each(bool, Rows(listed.items, block.origins, True), self.stage, unpack=False)
        keep = np.flatnonzero(np.fromiter(listed.items, bool, len(listed)))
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
            if block.failures():
                kept = self._without_failures(block.rows(), self.max_errors - skipped, context.meter)
                skipped += len(block) - len(kept)
            if len(kept):
                yield before, kept

    def _without_failures(self, block: Rows, allowed: int, meter: Meter) -> Rows:
        items = list(block.elements())
        dropped: list[int] = []
        for position in block.failures():
            failure = items[position]
            if failure.loss is Loss.UNKNOWN:
                note = " (ignore_errors cannot tell what skipping would lose)"
                items[position] = replace(failure, note=note)
            elif len(dropped) >= allowed:
                note = f" (ignore_errors has already skipped its max_errors={self.max_errors})"
                items[position] = replace(failure, note=note)
            else:
                if failure.loss is Loss.REST:
                    logger.warning("ignore_errors skipped the rest of a source: %s", failure.summary())
                elif meter.skipped < _LOGGED_SKIPS:
                    logger.warning("ignore_errors skipped an element: %s", failure.summary())
                dropped.append(position)
                meter.skipped += 1
        return block.with_items(items).take(without(len(block), dropped))

    @cached_property
    def spec(self) -> Nest:
        try:
            return self.input.spec
        except DataError:  # Its first elements all fail.
            return learn_spec(self)

    def describe(self) -> str:
        return f"ignore_errors({self.max_errors})"

    def identity(self) -> Any:
        return "ignore_errors"  # The limit may be raised for a resume.


def _for_predicate(block: Concrete) -> Concrete:
    """`block` in a form that keeps what a predicate changes in its elements: as columns, if that does."""
    if isinstance(block, Table):
        leaves = block.data if type(block.data) is tuple else [block.data]
        if all(map(is_numeric, leaves)):
            return Table(block.gathered(), range(len(block)), block.origins)
    return block.rows()


def _as_mask(predicate: Callable[..., Any]) -> Callable[..., np.ndarray]:
    def mask(*arguments: Any) -> np.ndarray:
        result = np.asarray(predicate(*arguments))
        if result.ndim != 1 or result.dtype != bool:
            raise ValueError(f"A vectorized filter must return one bool a row, not {spec_of(result)}.")
        return result

    return mask
