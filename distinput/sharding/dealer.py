"""Running one shard: computing each replica's values for the coming steps, a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.blocks import NO_AXIS, Block, Concrete
from distinput.pipeline.core.calls import call_each
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import Cursor, Pace
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context, Node, stage_name
from distinput.pipeline.core.origins import Failure
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Pieces, Route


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

    def run(self, position: Position) -> Iterator[Dealing]:
        """From `position` to the end of its epoch, or to a failure."""
        route = self.route
        element = route.element_at(position.step)
        mark = position.mark(0 if route.method.one_sequence else route.shard, element)
        cursor = Cursor(self.plan, Context(self.meter, position.epoch), mark)
        snapshot, unit = None, route.period_elements
        while cursor.fill(1):
            threads = self.plan.at_once(self.meter)
            least = unit * threads * (route.turns if threads > 1 and route.method.one_sequence else 1)
            count = cursor.groups(least, self.pace.count(least))
            # Taken before any elements that were other shards': a checkpoint may fall among them.
            snapshot, start = snapshot or checkpoint.snapshot(cursor.mark(), element), perf_counter()
            numbers, block = np.arange(element, element + count), cursor.take(count)
            if (owned := route.owned(element)) is not None:
                numbers, block = numbers[owned], block.take(owned)
            element += -(-count // unit) * unit
            if not len(numbers):
                continue
            values, failed = self._deal(block, numbers, position.step)
            if failed:
                step, failure = min(failed, key=lambda pair: pair[0])
                step = max(step, position.step)
                yield Dealing(
                    snapshot, [_before(each, step) for each in values if each.steps[0] < step], step, failure
                )
                return
            self.pace.update(count, perf_counter() - start, sum(each.block.nbytes() for each in values))
            yield Dealing(snapshot, values, route.step_of(element))
            snapshot = None

    def _deal(
        self, block: Block, numbers: np.ndarray, first: int
    ) -> tuple[list[Values], list[tuple[int, Failure]]]:
        failed: list[tuple[int, Failure]] = []
        if self.route.cuts:
            block, sizes = self._sized(block)
            if sizes.min() == NO_AXIS:
                bad = int(sizes.argmin())
                failed.append((self.route.step_of(int(numbers[bad])), _failure_at(block.force(), bad)))
                sizes = np.maximum(sizes, 0)
        else:
            sizes = np.ones(len(numbers), np.int64)
        values = []
        dealt = self.route.deal(numbers, sizes, self._full_batch())
        for replica, pieces in zip(self.route.replicas, dealt, strict=True):
            due = pieces.where((pieces.starts < pieces.stops) & (pieces.steps >= first))
            if len(due.steps):
                own, failure = self._compute(block, due, replica)
                values += [own] if len(own.steps) else []
                failed += failure
        return values, failed

    def _full_batch(self) -> int:
        """The rows of a full batch, or 0 if there is no one such number."""
        sizes = set(self.plan.batch_axes[0]) if self.plan.batch_axes and self.route.cuts else set()
        return sizes.pop() if len(sizes) == 1 else 0

    def _sized(self, block: Block) -> tuple[Block, np.ndarray]:
        if isinstance(block, Concrete) or (sizes := block.sizes()) is None:
            block = block.force().rows()
            return block, block.sizes()
        return block, sizes

    def _compute(
        self, block: Block, pieces: Pieces, replica: int
    ) -> tuple[Values, list[tuple[int, Failure]]]:
        steps = pieces.steps
        if self.route.cuts:
            made = block.cut(pieces.elements, pieces.starts, pieces.stops).force()
            rows = pieces.stops - pieces.starts
        else:
            made = (block if len(steps) == len(block) else block.take(pieces.elements)).force()
            rows = np.abs(made.sizes())  # An element with no batch axis counts as one row.
            if self.plan.batch_axes and not rows.all():
                kept = np.flatnonzero(rows)
                made, steps, rows = made.take(kept).force(), steps[kept], rows[kept]
        checked, counts = made, rows
        if self.count:
            stage = stage_name("count", self.count)
            with self.meter.stage(stage):
                checked = call_each(self._count, made, stage, unpack=False)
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


def _failure_at(block: Concrete, position: int) -> Failure:
    if type(element := block.elements()[position]) is Failure:
        return element
    cause = "The element has no batch axis to split among replicas. End the pipeline with batch()."
    return block.origins.failure(position, "distribute_dataset", cause)


def _before(values: Values, step: int) -> Values:
    kept = slice(0, int(np.searchsorted(values.steps, step)))
    block = values.block.take(kept).force()
    return Values(values.replica, values.steps[kept], values.rows[kept], values.counts[kept], block)
