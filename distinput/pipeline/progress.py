"""How far each named source has been consumed, worked out from a position without reading anything."""

import math
from collections.abc import Iterator

import numpy as np

from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import Mark, moved
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Node
from distinput.pipeline.ops.bucket import BatchBySize, Bucket
from distinput.pipeline.ops.combine import Concatenate, Enumerate
from distinput.pipeline.ops.dropping import Filter, IgnoreErrors
from distinput.pipeline.ops.functions import Map
from distinput.pipeline.ops.grouping import Batch, Unbatch, UndoBatch
from distinput.pipeline.ops.mix import Sample, SampleBySize, draw
from distinput.pipeline.ops.nested import FlatMap
from distinput.pipeline.ops.order import Repeat, Stride, Take
from distinput.pipeline.ops.pack import Pack, PackWhole
from distinput.pipeline.ops.shuffle import Shuffle
from distinput.pipeline.ops.window import Window

_START: Mark = [None, 0]


def sources(plan: Node, position: Position) -> dict[str, dict[str, float]]:
    """The `examples` and `passes` of each named source, in this pass of its mix."""
    if position.layout:
        return {}
    earlier = position.context(Meter()).earlier
    found = {}
    for node, (state, skip) in _marks(plan, position.mark(0, position.step)):
        if isinstance(node, Sample) and node.names:
            draws, saved = node.restored(state)
            examples = np.array([saved[name][1] if name in saved else 0 for name in node.names])
            if isinstance(state, dict):
                weights = next(each for _, stop, each in node.phases(earlier, state["key"]) if draws < stop)
                _count_on(examples, node, [weights.get(name, 0) for name in node.names], state, skip)
            for name, source, count in zip(node.names, node.inputs, examples.tolist(), strict=True):
                mark = saved[name][0] if name in saved else _START
                found[name] = {"examples": count, "passes": _passes(source, mark, count, node.ends.get(name))}
    return found


def _count_on(examples: np.ndarray, node: Sample, weights: list[float], state: dict, count: int) -> None:
    """Adds the `count` draws that follow a state. Sizes are not at hand, so by size this is an estimate."""
    ends = np.array([node.ends.get(name, math.inf) for name in node.weights_by_label])
    odds, position = np.array(weights, float), state["draws"]
    if isinstance(node, SampleBySize):
        odds = np.where(odds > 0, examples + 1, 0)
    while count and (odds := np.where(examples < ends, odds, 0)).any():
        drawn = np.bincount(draw(state["key"], odds, position, count), minlength=len(odds))
        added = np.minimum(drawn, ends - examples).astype(int)
        examples += added
        position, count = position + added.sum(), count - added.sum()


def _passes(source: Node, mark: Mark, examples: int, end: int | None) -> float:
    """With a fraction if the length of a pass is known, and otherwise the passes that have ended."""
    for node, (state, _) in _marks(source, mark):
        if isinstance(node, Repeat):
            length = node.input.size
            is_in_step = all(isinstance(each, Map | Shuffle | Take) for each in _above(source, node))
            return examples / length if length and is_in_step else float(state[0] if state else 0)
    length = source.size or end
    return examples / length if length else 0.0


def _above(node: Node, below: Node) -> Iterator[Node]:
    while node is not below and node.inputs:
        yield node
        node = node.input


def _marks(node: Node, mark: Mark) -> Iterator[tuple[Node, Mark]]:
    """Each operation whose place its state tells, with that place, from the last towards the sources."""
    yield node, mark
    state, skip = mark
    below: Mark | None = None
    match node:
        case Sample():
            saved = node.restored(state)[1]
            for label, source in zip(node.weights_by_label, node.inputs, strict=True):
                yield from _marks(source, saved[label][0] if label in saved else _START)
        case Concatenate():
            number, inner = state or (0, None)
            yield from _marks(node.inputs[number], [inner, skip])
        case UndoBatch():
            yield from _marks(node.input.input, moved(state[0] if state else _START, skip))
        case Batch():
            below = moved(state[0] if state else _START, skip * sum(node.sizes) // len(node.sizes))
        case Shuffle() | Enumerate() | IgnoreErrors():
            below = moved(state[0] if state else _START, skip)
        case Filter():
            below = moved(state or _START, skip)
        case PackWhole() | Window() | Unbatch():
            below = state or _START
        case Pack() | Bucket() | BatchBySize() | FlatMap():
            below = state[0] if state else _START
        case Repeat():
            below = [state and state[1], skip]
        case Take():
            below = [state and state[0], skip]
        case Stride():
            inner, first = state or (None, node.first)
            below = [inner, first + skip * node.step]
        case _ if isinstance(node, Map) or (node.inputs and node.identity() is None):
            below = mark
    if below:
        yield from _marks(node.input, below)
