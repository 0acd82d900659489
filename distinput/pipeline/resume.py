"""Fitting a checkpoint to a plan with other weights, further sources or another batch size.

Operations resume by making their open windows again, so a mix must keep its earlier weights for every
element that went into those. Which elements they are is found by running the earlier plan from the
checkpoint, an element at a time. The answer then depends on the step alone, and on no block size.
"""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from distinput.errors import CheckpointError
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import Cursor, Mark, moved
from distinput.pipeline.core.exchange import ALONE, Exchange
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, State, drawn_seeds, with_seeds
from distinput.pipeline.ops.bucket import BatchBySize
from distinput.pipeline.ops.combine import Enumerate
from distinput.pipeline.ops.dropping import Dropping
from distinput.pipeline.ops.file_source import Files
from distinput.pipeline.ops.functions import Map, RandomMap
from distinput.pipeline.ops.grouping import Batch
from distinput.pipeline.ops.mix import Sample, Weights
from distinput.pipeline.ops.order import Repeat, Take

_END = 2**53  # past every element


def load(plan: Node, state: Any, strict: bool) -> Position:
    """The position in `state`, from which `plan` can go on."""
    position, identities = checkpoint.parse(state)
    if state["version"] < 3:
        former = plan.rewrite(lambda node: node.without_idle() if isinstance(node, Sample) else node)
        listed = former.rewrite(lambda node: node.as_listed_before(True) if isinstance(node, Files) else node)
        if json.loads(checkpoint.identify(listed)) == identities:
            former = listed
    else:
        former = plan
    saved = former if strict else _as_saved(former, list(identities), is_last_batch=True)
    checkpoint.check_fit(identities, checkpoint.identify(saved), strict)
    seeds = dict(zip(drawn_seeds(saved), position.seeds, strict=False))
    is_changed, saved = saved is not former, with_seeds(saved, position.seeds)
    # Every process that loads the checkpoint must give a new source the same seeds.
    key = mix(position.global_seed, position.epoch, position.step, *position.seeds)
    position = position._replace(
        seeds=tuple(seeds.get(seed, mix(key, number) >> 11) for number, seed in enumerate(drawn_seeds(plan)))
    )
    if not is_changed or not (position.step or position.old_order):
        return position
    if position.old_order or position.layout:
        raise CheckpointError(
            "strict=False does not apply in an epoch that a checkpoint of format 1 or 2 began, nor in one "
            "whose workers have data of their own. Make the change when the next epoch begins."
        )
    plan = with_seeds(plan, position.seeds)
    pairs = list(_paired(saved, plan))
    if mixes := [then for then, now in pairs if isinstance(then, Sample) and _differ(then, now)]:
        position = _keep_weights(saved, mixes, position)
    for then, now in pairs:
        if isinstance(then, Batch | BatchBySize) and _differ(then, now):
            position = _resized(plan, then, now, position)
    return position


def _as_saved(node: Node, identities: list[Any], is_last_batch: bool) -> Node:
    """`node` with the settings that may change as they were. Takes its `identities` from their end."""
    saved = identities.pop() if identities and node.identity() is not None else None
    text = saved if isinstance(saved, str) and saved != node.identity() else ""
    if isinstance(node, Sample) and (found := re.match(r"sample_from_datasets\(weights=(.*[]}])", text)):
        node = _with_weights(node, json.loads(found[1]))
    elif is_last_batch and isinstance(node, Batch) and (found := re.match(r"\w*batch\((\d+)", text)):
        node = replace(node, sizes=(int(found[1]),)) if len(node.sizes) == 1 else node
    elif is_last_batch and isinstance(node, BatchBySize) and (found := re.search(r", (\d+), window=", text)):
        node = replace(node, max_total=int(found[1]))
    is_last_batch &= saved is None or isinstance(node, Map | Dropping | Repeat | Take | Enumerate)
    inputs = [_as_saved(each, identities, is_last_batch) for each in reversed(node.inputs)]
    return node.with_inputs(inputs[::-1])


def _with_weights(node: Sample, saved: Any) -> Sample:
    if isinstance(saved, list):
        fits = not node.names and len(saved) == len(node.inputs)
        return replace(node, weights=tuple(saved)) if fits else node
    if gone := [name for name in saved if name not in (node.names or ())]:
        raise CheckpointError(
            f"The checkpoint has a source named {gone[0]!r}, and this dataset has none. "
            "To stop drawing from a source, give it a weight of 0."
        )
    return node.with_weights(saved)


def _paired(then: Node, now: Node) -> Iterator[tuple[Node, Node]]:
    """Each operation of the earlier plan, and what has become of it."""
    if isinstance(now, Sample):
        assert isinstance(then, Sample)
        inputs = now.with_weights(then.weights_by_label).inputs
    else:
        inputs = now.inputs
    pairs = [list(_paired(*pair)) for pair in zip(then.inputs, inputs, strict=True)]
    if isinstance(then, Sample):
        for weight, below in zip(then.weights, pairs, strict=True):
            if not weight and any(_differ(*pair) for pair in below):
                raise CheckpointError("A mix inside a source whose weight was 0 cannot be changed.")
    if isinstance(now, RandomMap) and _random_maps(then) != _random_maps(now):
        raise CheckpointError(
            f"A new source with a random_map would change what {now.describe()} has drawn. "
            "Use map in the new source."
        )
    yield from (pair for below in pairs for pair in below)
    yield then, now


def _differ(then: Node, now: Node) -> bool:
    return then.identity() != now.identity()


def _random_maps(plan: Node) -> int:
    return sum(isinstance(node, RandomMap) for node in plan.walk())


def _keep_weights(saved: Node, changed: list[Sample], position: Position) -> Position:
    """`position`, with the earlier weights of the `changed` mixes for all that its steps have drawn."""
    draws: dict[int, _Draws] = {}

    def stepwise(node: Node) -> Node:
        if not any(isinstance(each, Sample) for each in node.walk()):
            return _Hurried(inputs=(node,))
        inputs = [stepwise(each) for each in node.inputs]
        if isinstance(node, Sample):
            single = replace(node, inputs=tuple(inputs), most_draws=1)
            return _Counted(node.weights_by_label if node in changed else None, draws, inputs=(single,))
        return (replace(node, parallel_calls=1) if isinstance(node, Map) else node).with_inputs(inputs)

    state, consumed = position.mark(0, position.step)
    _next_mark(stepwise(saved), position, [state, max(consumed - 1, 0)])
    earlier = json.loads(position.earlier)
    for key, (first, stop, weights) in draws.items():
        if weights is not None:
            held = [phase for phase in earlier.get(str(key), ()) if phase[0] >= first]
            earlier[str(key)] = [*held, [stop, weights]] if all(end < stop for end, _ in held) else held
    return position._replace(earlier=json.dumps(earlier, separators=(",", ":")))


def _resized(plan: Node, then: Batch | BatchBySize, now: Node, position: Position) -> Position:
    """`position`, with a state from which `now` can go on where `then` stopped."""

    def as_it_was(node: Node) -> Node:
        if node is not now:
            return node.with_inputs([as_it_was(node.input)])
        inputs = (_Hurried(inputs=now.inputs),)
        if isinstance(then, BatchBySize):
            return then.with_inputs(inputs)
        return _SingleBatches(then.collate, then.drop_remainder, then.sizes, then.operation, inputs=inputs)

    # A batch's state begins at its very row. A window's must be that of the last batch consumed.
    mark = position.mark(0, position.step)
    back = int(isinstance(then, BatchBySize) and mark[1] > 0)
    mark = moved(_next_mark(as_it_was(plan), position, moved(mark, -back)), back)
    return position._replace(snapshots=(checkpoint.snapshot(mark, position.step),))


def _next_mark(plan: Node, position: Position, mark: Mark) -> Mark:
    """Runs `plan` just far enough to have the element at `mark`, and gives the latest mark for that."""
    with closing(Meter()) as meter:
        cursor = Cursor(plan, position.context(meter)._replace(exchange=_Unhurried()), mark)
        return cursor.mark() if cursor.fill(1) else moved(mark, _END)


class _Unhurried(Exchange):
    """By its clock everything is slow, so operations take one element at a time, and read none ahead."""

    def __init__(self) -> None:
        self._hours = count()

    def clock(self) -> float:
        return next(self._hours) * 3600.0


@dataclass(frozen=True, eq=False)
class _Hurried(Node):
    """Runs its input at the usual pace."""

    def run(self, context: Context, state: State) -> Blocks:
        return self.input.run(context._replace(exchange=ALONE), state)

    def identity(self) -> str:
        return "hurried"


_Draws = tuple[int, int, Weights | None]  # the first, the one after the last, and the weights to keep


@dataclass(frozen=True, eq=False)
class _Counted(Node):
    """Notes the draws that are taken from each pass of a mix."""

    weights: Weights | None
    draws: dict[int, _Draws]

    def run(self, context: Context, state: State) -> Blocks:
        assert isinstance(self.input, Sample)
        key, first = self.input.key(context), state["draws"] if state else 0
        if key in self.draws and (self.weights or self.draws[key][2]):
            raise CheckpointError("Mixes that have one seed and are read side by side cannot be changed.")
        for start, block in self.input.run(context, state):
            self.draws[key] = first, start["draws"] + len(block), self.weights
            yield start, block
        self.draws[key] = first, _END, self.weights

    def identity(self) -> str:
        return "counted"


@dataclass(frozen=True, eq=False)
class _SingleBatches(Batch):
    """Yields each batch with a state of its own."""

    def run(self, context: Context, state: State) -> Blocks:
        for (mark, phase), block in super().run(context, state):
            for number in range(len(block)):
                yield [moved(mark, number * self.sizes[0]), phase], block.take(slice(number, number + 1))
