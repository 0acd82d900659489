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
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.calls import call_each, call_on_batches, call_vectorized
from distinput.pipeline.core.columns import is_numeric
from distinput.pipeline.core.cursor import learn_spec
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, size_if_certain
from distinput.pipeline.core.origins import Failure, Loss, Origins
from distinput.pipeline.core.tasks import computed
from distinput.pipeline.ops.functions import Function
from distinput.spec import spec_of

logger = logging.getLogger("distinput")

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
        caller, keep = (
            Caller(self, context),
            self._keep_rows if self.vectorized and self.batch_axes else self._keep,
        )

        def work(block: Concrete) -> tuple[Concrete | None, np.ndarray]:
            with context.meter.stage(self.stage):
                judged, kept = keep(block, caller)
                return judged.take(kept).force() if len(kept) else None, kept

        for mark, block, _ in computed(self.input, self.upstream(context), state, work, Origins.take):
            yield mark, block

    def _keep(self, block: Concrete, caller: Caller) -> tuple[Block, np.ndarray]:
        """The elements, with a failure in place of each that the predicate failed on, and which to keep."""
        if self.vectorized:
            verdicts = call_vectorized(_as_mask(self.fn), block, self.stage, caller=caller)
        else:
            block = _for_predicate(block)
            verdicts = call_each(self.fn, block, self.stage, caller=caller)
        if isinstance(verdicts, Table):
            return block, np.flatnonzero(verdicts.gathered())
        listed = verdicts.rows()
        if not set(map(type, listed.items)) <= {bool, np.bool_}:
            listed = call_each(bool, Rows(listed.items, block.origins, True), self.stage, unpack=False)
        kept, failed = np.flatnonzero(np.fromiter(listed.items, bool, len(listed))), listed.failures()
        return _replaced(block, {position: listed.items[position] for position in failed}), kept

    def _keep_rows(self, block: Concrete, caller: Caller) -> tuple[Block, np.ndarray]:
        def keep(batch: Nest, mask: Any) -> Nest:
            return mask if type(mask) is Failure else nest.map_leaves(lambda leaf: leaf[mask], batch)

        masks = call_on_batches(_as_mask(self.fn), block := block.rows(), self.stage, caller=caller)
        kept = Rows(list(map(keep, block.elements(), masks.items, strict=True)), block.origins, failed=True)
        return kept, np.flatnonzero(kept.sizes())


@dataclass(frozen=True, eq=False)
class IgnoreErrors(Dropping):
    max_errors: int

    def run(self, context: Context, state: State) -> Blocks:
        start, skipped = state or (None, 0)
        for mark, block, losses in computed(self.input, self.upstream(context), start, _with_losses):
            before, kept = [mark, skipped], block
            if losses:
                kept = self._without_failures(block, losses, self.max_errors - skipped, context)
                skipped += len(block) - len(kept)
            if len(kept):
                yield before, kept

    def _without_failures(
        self, block: Block, losses: dict[int, Loss], allowed: int, context: Context
    ) -> Block:
        dropped = [position for position, loss in losses.items() if loss is not Loss.UNKNOWN][
            : max(allowed, 0)
        ]
        noted = {}
        for position in sorted(losses.keys() - dropped):
            note = f" (ignore_errors has already skipped its max_errors={self.max_errors})"
            if losses[position] is Loss.UNKNOWN:
                note = " (ignore_errors cannot tell what skipping would lose)"
            noted[position] = replace(_failure_at(block, position), note=note)
        for position in dropped if context.exchange.worker == 0 else ():  # One worker speaks for all.
            if losses[position] is Loss.REST:
                summary = _failure_at(block, position).summary()
                logger.warning("ignore_errors skipped the rest of a source: %s", summary)
            elif context.meter.skipped < _LOGGED_SKIPS:
                logger.warning("ignore_errors skipped an element: %s", _failure_at(block, position).summary())
            context.meter.skipped += 1
        return _replaced(block, noted).take(without(len(block), dropped))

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


def _with_losses(block: Concrete) -> tuple[Concrete, dict[int, Loss]]:
    return block, {position: _failure_at(block, position).loss for position in block.failures()}


def _failure_at(block: Block, position: int) -> Failure:
    return block.take(slice(position, position + 1)).force().values()[0]


def _replaced(block: Block, failures: dict[int, Failure]) -> Block:
    """`block` with `failures` at their positions."""
    if not failures:
        return block
    places, positions = np.array(list(failures)), np.arange(len(block))
    positions[places] = len(block) + np.arange(len(places))
    return join([block, Rows(list(failures.values()), block.origins.take(places), failed=True)]).take(
        positions
    )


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
