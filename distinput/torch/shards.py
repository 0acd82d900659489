"""Streams that only a certain worker can read, woven into one that every worker follows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count as count_from
from time import perf_counter
from typing import ClassVar

import numpy as np

from distinput.pipeline.core.blocks import join
from distinput.pipeline.core.cursor import Cursor, Mark, Pace
from distinput.pipeline.core.exchange import ALONE, Part
from distinput.pipeline.core.node import Blocks, Context, Node, State
from distinput.pipeline.core.origins import Place, SourceOrigins


@dataclass(frozen=True, eq=False, kw_only=True)
class Woven(Node):
    """A run of examples from each shard in turn. Its state is the number of the round."""

    name: str
    plan_of: Callable[[int], Node]  # called by that shard's owner
    owners: Sequence[int]
    run_length: int
    key: int = 0  # tells apart the randomness of different ranks' shares
    is_split: bool = True  # Otherwise all shards have the same plan, and take its runs in turn.

    eager: ClassVar[bool] = True
    exact = False
    size = None

    def run(self, context: Context, state: State) -> Blocks:
        """Not a generator: all owners are to start now, and not as their turns come."""
        first, cursors = state or 0, []
        for shard, owner in enumerate(self.owners):
            task = partial(self._read, shard, context._replace(exchange=ALONE), first)
            parts = context.exchange.submit(self.name, task, owner)
            cursors.append(Cursor(_Running(self._blocks(parts, shard, first)), context))
        return self._rounds(cursors, first)

    def identity(self) -> str:
        return self.name

    def _rounds(self, cursors: list[Cursor], first: int) -> Blocks:
        for number in count_from(first):
            runs = [cursor.take(count) for cursor in cursors if (count := cursor.fill(self.run_length))]
            if not runs:
                return
            yield number, join(runs)

    def _blocks(self, parts: Iterator[Part], shard: int, first: int) -> Blocks:
        place, start = Place((self.key, shard)), first * self.run_length
        for part in parts:
            assert part.block is not None
            part.block.origins = SourceOrigins(place, range(start, start := start + len(part.block)))
            yield None, part.block

    def _read(self, shard: int, context: Context, first: int) -> Iterator[Part]:
        turn, turns = (0, 1) if self.is_split else (shard, len(self.owners))
        context = context._replace(passes=self.key, branch=shard - turn)
        period, pace = self.run_length * turns, Pace()
        cursor = Cursor(self.plan_of(shard), context, [None, first * period])
        while count := cursor.groups(period, pace.count() * period):
            began, own = perf_counter(), np.flatnonzero(np.arange(count) % period // self.run_length == turn)
            block = cursor.take(count)
            if len(own):
                made = block.take(own).force()
                pace.update(-(-count // period), perf_counter() - began, made.nbytes())
                yield Part(made)


@dataclass(frozen=True, eq=False)
class _Running(Node):
    blocks: Blocks

    def run(self, context: Context, state: State) -> Blocks:
        return self.blocks

    def identity(self) -> str:
        return "running"


def started(node: Node, context: Context, mark: Mark | None) -> Cursor:
    """A cursor that runs `node` at once, where a plain one would wait to be read."""
    return Cursor(_Running(node.run(context, mark and mark[0])), context, mark)
