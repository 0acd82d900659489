"""Drawing each element from one of several inputs."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from distinput.pipeline.core.blocks import Block, Concrete, join
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.columns import grouped, inverse
from distinput.pipeline.core.cursor import Cursor, Mark
from distinput.pipeline.core.hashing import mix, scramble
from distinput.pipeline.core.node import Blocks, Context, Node, Seed, Size, State, function_name, stage_name
from distinput.pipeline.core.sizes import SizedCursor, measure
from distinput.pipeline.ops.combine import Concatenate, Union

Weights = Mapping[str, float]  # by label, in the order of the draw

_FEW_DRAWS = 128


@dataclass
class _Source:
    """How far an input has been drawn. One that has a weight of 0 is not opened."""

    label: str
    open: Callable[[Mark | None], Any]
    mark: Mark | None = None
    examples: int = 0
    total: float = 0  # of their sizes, since the weights last changed

    @cached_property
    def cursor(self) -> Any:
        return self.open(self.mark)


class _ByCount:
    """Draws a source at random for each element, among those that have not ended."""

    def __init__(self, sources: list[_Source], weights: list[float], key: int):
        self._sources = sources
        self._weights = np.array(weights)
        self._key = key
        self._block_sizes = np.array([source.cursor.ready() for source in sources])  # 0 once it has ended
        self._reach = math.inf  # Draws past a source's end are wasted, so after one they start few again.

    def choose(self, position: int, most: int) -> np.ndarray:
        """The sources of the next elements, which are then at hand; none at the end."""
        live = self._block_sizes > 0
        if not live.any():
            return np.empty(0, np.int64)
        weights = np.where(live, self._weights, 0)
        # So many draws read about one more block from each source, at the most.
        count = int(min(most, self._reach, (self._block_sizes[live] * (weights.sum() / weights[live])).min()))
        choices = draw(self._key, weights, position, count)
        by_source, counts = grouped(choices, len(live))
        firsts = counts.cumsum() - counts
        for number in counts.nonzero()[0].tolist():
            if (left := self._sources[number].cursor.fill(counts[number] + 1)) <= counts[number]:
                count = min(count, by_source[firsts[number] + left - 1] + 1)  # The odds change where it ends.
        self._reach = 2 * count + _FEW_DRAWS
        return choices[:count]

    def take(self, number: int, count: int) -> Block:
        cursor = self._sources[number].cursor
        block, ready = cursor.take(count), cursor.ready()
        self._block_sizes[number] = ready and max(ready, self._block_sizes[number])
        return block


class _BySize:
    """Lays each source along a time line, on which an element lasts its size over the weight.

    An element is due at a random moment of its stretch, and elements come in the order that they are due.
    """

    def __init__(self, sources: list[_Source], weights: list[float], key: int):
        self._sources = sources
        self._weights = weights
        self._key = key
        # For the elements at hand: when they are due, and the source's total after each.
        self._due = [np.empty(0)] * len(sources)
        self._totals = [np.empty(0)] * len(sources)
        self._block_times = np.zeros(len(sources))
        self._next = np.array([self._read_past(number, -1)[0] for number in range(len(sources))])

    def choose(self, position: int, most: int) -> np.ndarray:
        horizon = (self._next + (self._block_times if most > 1 else 0)).min()
        if horizon == math.inf:
            return np.empty(0, np.int64)
        numbers = np.flatnonzero(self._next <= horizon)
        times = [self._read_past(number, horizon)[:most] for number in numbers.tolist()]
        times = [due[: due.searchsorted(horizon, "right")] for due in times]
        return numbers.repeat(list(map(len, times)))[np.concatenate(times).argsort(kind="stable")[:most]]

    def take(self, number: int, count: int) -> Block:
        source = self._sources[number]
        source.total = float(self._totals[number][count - 1])
        self._due[number], self._totals[number] = self._due[number][count:], self._totals[number][count:]
        self._next[number] = self._due[number][0]
        return source.cursor.take(count)

    def _read_past(self, number: int, horizon: float) -> np.ndarray:
        """When a source's elements are due, up to one after `horizon`. Its end is due at infinity."""
        source, weight = self._sources[number], self._weights[number]
        while not len(due := self._due[number]) or due[-1] <= horizon:
            if source.cursor.fill(len(due) + 1) == len(due):
                self._due[number] = np.append(due, math.inf)
                continue
            sizes = source.cursor.sizes()
            sizes = np.where(sizes > 0, sizes, 1)  # Or a source of empty elements would stop all others.
            totals = np.append(source.total, sizes).cumsum()
            moments = _uniform(mix(self._key, _number_of(source.label)), source.examples, len(sizes))
            self._due[number], self._totals[number] = (totals[:-1] + moments * sizes) / weight, totals[1:]
            self._block_times[number] = (totals[-1] - totals[len(due)]) / weight
        return due


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(Union):
    """Its state has a `key` for this pass, the number of `draws` so far, and the `sources` by label."""

    weights: tuple[float, ...]
    names: tuple[str, ...] | None
    seed: Seed
    most_draws: int = 16_384  # for one block
    ends: dict[str, int] = field(default_factory=dict)  # the examples of each source that was seen to end

    order: ClassVar[type[_ByCount | _BySize]] = _ByCount

    @cached_property
    def weights_by_label(self) -> Weights:
        return dict(zip(self.names or map(str, range(len(self.inputs))), self.weights, strict=True))

    def run(self, context: Context, state: State) -> Blocks:
        key, labels = self.key(context), list(self.weights_by_label)
        position, saved = self.restored(state)
        sources = {
            label: _Source(label, self._opener(context, number), *saved.get(label, ()))
            for number, label in enumerate(labels)
        }
        for first, stop, weights in self.phases(context.earlier, key):
            if position >= stop:
                continue
            if position == first:
                saved = {label: [mark, examples, 0] for label, (mark, examples, _) in saved.items()}
                for source in sources.values():
                    source.total = 0
            drawn = [sources[label] for label, weight in weights.items() if weight]
            order = self.order(drawn, [weight for weight in weights.values() if weight], key)
            while position < stop:
                if not len(choices := order.choose(position, int(min(self.most_draws, stop - position)))):
                    return
                before, blocks = {"key": key, "draws": position, "sources": saved.copy()}, []
                by_source, counts = grouped(choices, len(drawn))
                for number in counts.nonzero()[0].tolist():
                    source, count = drawn[number], int(counts[number])
                    blocks.append(order.take(number, count))
                    source.examples += count
                    saved[source.label] = [source.cursor.mark(), source.examples, source.total]
                    if not source.cursor.fill(1):
                        self.ends[source.label] = source.examples
                yield before, join(blocks).take(inverse(by_source))
                position += len(choices)

    def key(self, context: Context) -> int:
        return context.order_key(mix(self.seed.value, context.branch), True)

    def phases(self, earlier: Mapping[str, Any], key: int) -> Iterator[tuple[float, float, Weights]]:
        """From which draw to which each set of weights holds. A changed resume leaves earlier ones."""
        first: float = 0
        for stop, weights in [*earlier.get(str(key), ()), (math.inf, self.weights_by_label)]:
            yield first, stop, weights
            first = stop

    def without_idle(self) -> Sample:
        """Without its sources of weight 0, as formats 1 and 2 have it."""
        return self.with_weights({label: weight for label, weight in self.weights_by_label.items() if weight})

    def with_weights(self, weights: Weights) -> Sample:
        """Over the sources that `weights` has."""
        inputs = dict(zip(self.weights_by_label, self.inputs, strict=True))
        chosen = tuple(inputs[label] for label in weights)
        return replace(
            self, inputs=chosen, weights=tuple(weights.values()), names=self.names and tuple(weights)
        )

    def restored(self, state: State) -> tuple[int, dict[str, Any]]:
        """The draws so far, and for each source that had any: its mark, examples and total size."""
        if isinstance(state, dict):
            return state["draws"], dict(state["sources"])
        position, marks = state or (0, [])  # Formats 1 and 2 have a mark for each source with a weight.
        labels = [label for label, weight in self.weights_by_label.items() if weight]
        return position, {label: [mark, 0, 0] for label, mark in zip(labels, marks, strict=False)}

    def _opener(self, context: Context, number: int) -> Callable[[Mark | None], Cursor]:
        if self.names:  # A source keeps its randomness when others are added before it.
            branch = _number_of(self.names[number])
        else:
            branch = number - self.weights[:number].count(0) if context.old_order else number
        upstream = self.branch(context, branch)._replace(open_streams=context.open_streams * len(self.inputs))
        return partial(self._cursor, self.inputs[number], upstream)

    def _cursor(self, source: Node, context: Context, mark: Mark | None) -> Cursor:
        return Cursor(source, context, mark)

    def identity(self) -> Any:
        return f"sample_from_datasets({self._arguments()})"

    def _arguments(self) -> str:
        weights = json.dumps(self.weights_by_label if self.names else self.weights, ensure_ascii=False)
        return f"weights={weights}{'' if self.seed.drawn else f', seed={self.seed.value}'}"

    @cached_property
    def size(self) -> Size:
        return Concatenate(inputs=self.without_idle().inputs).size


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleBySize(Sample):
    """The weights are shares of the elements' total size."""

    size_fn: Callable[..., Any]

    order = _BySize
    eager: ClassVar[bool] = True
    calls_user: ClassVar[bool] = True

    def _cursor(self, source: Node, context: Context, mark: Mark | None) -> Cursor:
        stage, caller = stage_name("sample_from_datasets", self.size_fn), Caller(self, context)

        def work(block: Concrete) -> tuple[Concrete, np.ndarray]:
            with context.meter.stage(stage):
                rows, sizes = measure(self.size_fn, block, stage, caller)
            return rows if rows.failures() else block, sizes

        return SizedCursor(source, self.upstream(context), mark, work)

    def _arguments(self) -> str:
        return f"{super()._arguments()}, size={function_name(self.size_fn)}"


def draw(key: int, weights: np.ndarray, position: int, count: int) -> np.ndarray:
    """The sources of `count` elements from `position` on."""
    edges = weights.cumsum()
    return (edges / edges[-1]).searchsorted(_uniform(key, position, count), "right")


def _uniform(key: int, position: int, count: int) -> np.ndarray:
    return (scramble(key, np.arange(position, position + count)) >> 11) / 2.0**53


def _number_of(label: str) -> int:
    return zlib.crc32(label.encode())
