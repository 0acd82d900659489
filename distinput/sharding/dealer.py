"""Running one shard: computing each replica's values for the coming steps, a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.batches import cuttable
from distinput.pipeline.core.blocks import NO_AXIS, Block, Concrete, Rows
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.calls import call_each
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import Cursor, Pace
from distinput.pipeline.core.exchange import ALONE, Exchange
from distinput.pipeline.core.limit import NO_LIMIT, Limit
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context, Node, stage_name
from distinput.pipeline.core.origins import Failure
from distinput.pipeline.core.seeds import of_shard
from distinput.pipeline.core.tasks import agreed_threads, split
from distinput.pipeline.ops.functions import is_collated
from distinput.pipeline.ops.shuffle import Shuffle
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Pieces, Route

_SCALE_BYTES = 2 << 20  # of a chunk's budget, for each step up in a cursor's scale
_MOST_SCALE = 16  # for each worker

Failed = list[tuple[int, Failure]]  # each with its step


class Values(NamedTuple):
    """One replica's values at some steps."""

    replica: int
    steps: np.ndarray
    rows: np.ndarray
    counts: np.ndarray
    block: Concrete


class Dealing(NamedTuple):
    snapshot: str  # from before this chunk
    values: list[Values]
    stop: float  # The shard has dealt all it has for the steps before this one.
    failure: Failure | None = None  # at step `stop`


@dataclass
class Dealer:
    plan: Node
    route: Route
    meter: Meter
    pace: Pace
    count: Callable[[Nest], Any] | None = None
    max_rows: float = math.inf  # what a value is padded to

    def run(self, position: Position, exchange: Exchange = ALONE) -> Iterator[Dealing]:
        """From `position` to the end of its epoch, or to a failure."""
        route = self.route
        element, context = route.element_at(position.step), position.context(self.meter)
        context = context._replace(exchange=exchange)
        if not route.method.one_sequence:  # Shards that have data of their own must not draw alike.
            context = context._replace(global_seed=of_shard(context.global_seed, route.shard))
        mark = position.mark(0 if route.method.one_sequence else route.shard, element)
        cursor = Cursor(self.plan, context, mark, self._scale(exchange))
        snapshot, unit, start_element = None, route.period_elements, element
        while cursor.fill(1):
            # Workers read on only when they have dealt the same elements, or one could wait for ever for
            # another that has no room left. So `least` is the same on all.
            threads = agreed_threads(self.plan, context)
            least = unit * threads * (exchange.size if threads > 1 else 1)
            count = cursor.groups(least, self.pace.count(least))
            # Taken before any elements that were other shards': a checkpoint may fall among them.
            snapshot = snapshot or checkpoint.snapshot(cursor.mark(), element)
            numbers, block, first = np.arange(element, element + count), cursor.take(count), element
            if (owned := route.owned(element)) is not None:
                numbers, block = numbers[owned], block.take(owned)
            element += -(-count // unit) * unit
            if not len(numbers):
                # The steps before its first turn must not wait for it. If one of them fails, the worker
                # that leaves takes its tasks along, and the turn never comes.
                if first == start_element:
                    yield Dealing(snapshot, [], route.step_of(element))
                continue
            start = perf_counter()
            for last, values, failed in self._chunks(block, numbers, position.step, threads, context):
                if failed:
                    step, failure = min(failed, key=lambda pair: pair[0])
                    step = max(step, position.step)
                    earlier = [_before(each, step) for each in values if each.steps[0] < step]
                    yield Dealing(snapshot, earlier, step, failure)
                    return
                reached = element if last == numbers[-1] else last + 1
                nbytes = sum(each.block.nbytes() for each in values)
                self.pace.update(reached - first, perf_counter() - start, nbytes)
                yield Dealing(snapshot, values, route.step_of(reached))
                del values  # The last chunk's rows would stay in memory while the next is made.
                first, start = reached, perf_counter()
            snapshot = None
            del block  # It may keep a whole window of a shuffle in memory.

    def _scale(self, exchange: Exchange) -> int:
        """Each worker deals a fraction of a block, so blocks are joined until that is worth a chunk.

        A restore begins where the joined blocks do, which must not cost more windows, or calls of a function.
        """
        if exchange.size == 1 or any(node.eager or isinstance(node, Shuffle) for node in self.plan.walk()):
            return 1
        return exchange.size * min(self.pace.nbytes // _SCALE_BYTES, _MOST_SCALE) or 1

    def _chunks(
        self, block: Block, numbers: np.ndarray, first: int, threads: int, context: Context
    ) -> Iterator[tuple[int, list[Values], Failed]]:
        """The values of whole periods, each time with the last element's number.

        That is one chunk, unless the elements turn out slower or larger than the pace took them to be.
        """
        limit, unit = self.pace.limit._replace(least=threads), self.route.period_elements
        sizes = None if isinstance(block, Concrete) else block.sizes()
        if not self.route.cuts or (sizes is not None and sizes.min() != NO_AXIS):
            yield from self._deal(block, numbers, sizes, first, limit, context)
            return
        for done, ready in split(cuttable(block), limit, np.arange(unit, len(block), unit)):
            rows = ready.force().rows()
            yield from self._deal(
                rows, numbers[done : done + len(rows)], rows.sizes(), first, NO_LIMIT, context
            )

    def _deal(
        self,
        block: Block,
        numbers: np.ndarray,
        sizes: np.ndarray | None,
        first: int,
        limit: Limit,
        context: Context,
    ) -> Iterator[tuple[int, list[Values], Failed]]:
        route, failed = self.route, Failed()
        if route.cuts and sizes is not None and sizes.min() == NO_AXIS:
            bad = int(sizes.argmin())
            failed.append((route.step_of(int(numbers[bad])), block.force().elements()[bad]))
        extents = (
            np.maximum(sizes, 0) if route.cuts and sizes is not None else np.ones(len(numbers), np.int64)
        )
        pieces, seats = _in_order(route.deal(numbers, extents, self._full_batch()), first)
        if not len(seats):
            yield int(numbers[-1]), [], failed
            return
        if route.cuts:
            work, rows = block.cut(pieces.elements, pieces.starts, pieces.stops), pieces.stops - pieces.starts
        else:
            work = block if len(seats) == len(block) else block.take(pieces.elements)
            rows = sizes[pieces.elements] if self._is_collated and sizes is not None else None
        periods = pieces.elements // route.period_elements
        # All replicas' rows are computed, or fetched, together. Each is then gathered by itself.
        for done, ready in split(work, limit, np.flatnonzero(np.diff(periods)) + 1):
            stop, values = done + len(ready), []
            for seat, replica in enumerate(route.replicas):
                if len(own := np.flatnonzero(seats[done:stop] == seat)):
                    made = (ready if len(own) == len(ready) else ready.take(own)).force()
                    steps, known = pieces.steps[own + done], None if rows is None else rows[own + done]
                    finished, failure = self._values(made, steps, known, replica, context)
                    values += [finished] if len(finished.steps) else []
                    failed += failure
            last = len(numbers) if stop == len(work) else int(periods[stop]) * route.period_elements
            yield int(numbers[last - 1]), values, failed

    def _full_batch(self) -> int:
        """The rows of a full batch, or 0 if there is no one such number."""
        sizes = set(self.plan.batch_axes[0]) if self.plan.batch_axes and self.route.cuts else set()
        return sizes.pop() if len(sizes) == 1 else 0

    @cached_property
    def _is_collated(self) -> bool:
        return is_collated(self.plan)

    def _values(
        self, made: Concrete, steps: np.ndarray, rows: np.ndarray | None, replica: int, context: Context
    ) -> tuple[Values, Failed]:
        if rows is None:
            rows = np.abs(made.sizes())  # An element with no batch axis counts as one row.
            if self.plan.batch_axes and not rows.all():
                kept = np.flatnonzero(rows)
                made, steps, rows = made.take(kept).force(), steps[kept], rows[kept]
        checked, counts = made, rows
        if self.count:
            stage, given = (
                stage_name("count", self.count),
                Rows(made.elements(), made.origins, bool(made.failures())),
            )
            with self.meter.stage(stage):
                checked = call_each(
                    self._count, given, stage, unpack=False, caller=Caller(self.plan, context, -1)
                )
            counts = np.array([0 if type(count) is Failure else count for count in checked.items], float)
        failed = [(int(steps[at]), checked.elements()[at]) for at in checked.failures()[:1]]
        if self.max_rows < math.inf and (too_long := rows > self.max_rows).any():
            at = int(too_long.argmax())
            cause = f"A value of {rows[at]} rows cannot be padded to {self.max_rows}."
            failed.append((int(steps[at]), made.origins.failure(at, 'remainder="pad"', cause)))
        return Values(replica, steps, rows, counts, made), failed

    def _count(self, value: Nest) -> float:
        assert self.count is not None
        return float(self.count(value))


def padded_rows(batch_axes: tuple[tuple[int, ...], ...], route: Route) -> int | None:
    """The rows of a replica's value in a full step, if the pipeline has a batch size."""
    parts = 1 if route.method is Method.FUNCTION else route.total
    return -(-max(batch_axes[0]) // parts) if batch_axes else None


def _in_order(dealt: list[Pieces], first: int) -> tuple[Pieces, np.ndarray]:
    """All replicas' pieces that have rows, from step `first` on, element by element; and whose each is."""
    pieces = Pieces(*map(np.concatenate, zip(*dealt, strict=True)))
    seats = np.repeat(np.arange(len(dealt)), [len(each.steps) for each in dealt])
    due = np.flatnonzero((pieces.starts < pieces.stops) & (pieces.steps >= first))
    order = due[pieces.elements[due].argsort(kind="stable")]
    return Pieces(*(each[order] for each in pieces)), seats[order]


def _before(values: Values, step: int) -> Values:
    kept = slice(0, int(np.searchsorted(values.steps, step)))
    block = values.block.take(kept).force()
    return Values(values.replica, values.steps[kept], values.rows[kept], values.counts[kept], block)
