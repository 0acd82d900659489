"""Taking elements in turn from several open streams: inner datasets, or pieces of files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heapreplace
from typing import Any, NamedTuple

import numpy as np

from distinput.pipeline.core.blocks import Block, join
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Cursor, Mark
from distinput.pipeline.core.node import Blocks, State
from distinput.ragged import spans

_LONG_TURN = 256  # A turn of so many elements is a block of its own, which saves a copy.
_WOVEN_ROWS = 1024
_WEAVE_SECONDS = 0.002


class Slot(NamedTuple):
    number: int  # of its stream
    mark: Mark | None  # that finds the stream again
    cursor: Cursor


@dataclass
class Cycle:
    """Where an interleaving is. Its fields are, in this order, the state that checkpoints hold."""

    mark: Mark | None = None  # of the oldest open stream
    first: int = 0  # its number
    opened: int = 0
    turn: int = 0
    taken: int = 0  # in this turn
    saved: dict[str, Any] = field(default_factory=dict)  # each open stream's slot and mark, by its number

    @classmethod
    def of(cls, state: State) -> Cycle:
        return cls(*state or ())

    def wants(self, number: int) -> bool:
        return number >= self.opened or str(number) in self.saved

    def resume(self, number: int) -> Mark | None:
        return self.saved[str(number)][1] if number < self.opened else None

    def run(
        self, streams: Iterator[Slot], cycle_length: int, block_length: int, clock: Callable[[], float]
    ) -> Blocks:
        """`streams` are those that it `wants`, each opened where it is to `resume`."""
        ring, turn, taken = _Ring(streams, cycle_length, block_length, self.opened), self.turn, self.taken
        for _, stream in zip(self.saved, streams, strict=False):
            ring.slots[self.saved[str(stream.number)][0]] = stream
        wanted = 1
        while ring.has_more or any(ring.slots):
            if not (count := ring.ready(turn, block_length - taken)):
                turn, taken = (turn + 1) % cycle_length, 0
                continue
            live = {position: each for position, each in enumerate(ring.slots) if each}
            oldest = min(live.values(), key=lambda each: each.number)
            saved = {str(each.number): [position, each.cursor.mark()] for position, each in live.items()}
            before = [oldest.mark, oldest.number, ring.opened, turn, taken, saved]
            if block_length >= _LONG_TURN:
                block, (rounds, taken) = ring.take(turn, count), divmod(taken + count, block_length)
                turn = (turn + rounds) % cycle_length
            else:
                block, turn, taken = ring.weave(turn, taken, wanted, clock)
                wanted = min(2 * wanted, _WOVEN_ROWS)
            yield before, block
            del block


class _Ring:
    """The open streams, each in a slot. Slots take turns of `length` elements."""

    def __init__(self, streams: Iterator[Slot], count: int, length: int, opened: int):
        self.slots: list[Slot | None] = [None] * count
        self.opened = opened
        self.has_more = True
        self._streams = streams
        self._length = length

    def ready(self, at: int, most: int) -> int:
        """How many elements slot `at` has at hand, now that its turn has come. With none, the turn passes."""
        if self.slots[at] is None:
            self._refill(at)
        if (slot := self.slots[at]) and (count := slot.cursor.ready(most)):
            return count
        self.slots[at] = None
        # Slots are refilled in the order they emptied, so the only empty one need not wait its turn.
        if self.has_more and self.slots.count(None) == 1:
            self._refill(at)
        return 0

    def take(self, at: int, count: int) -> Block:
        slot = self.slots[at]
        assert slot is not None
        return slot.cursor.take(count)

    def weave(self, turn: int, taken: int, wanted: int, clock: Callable[[], float]) -> tuple[Block, int, int]:
        """Elements in turn, from slot `turn`, which has given `taken`; and those two numbers afterwards.

        It goes from one slot that runs dry to the next, and reads on there, unless `wanted` rows have been
        used up or time has passed. So many short streams make one block.
        """
        count, length = len(self.slots), self._length
        most, deadline = max(1, MAX_BLOCK_ROWS // count), clock() + _WEAVE_SECONDS
        # A slot's place `p` is due in round `p // length`. Those from `starts` to `ends` are at hand.
        starts = [length] * turn + [taken] + [0] * (count - turn - 1)
        ends = starts.copy()
        dry = sorted((end // length, at) for at, end in enumerate(ends))  # a heap: when each runs dry
        runs: list[tuple[Block, int, int, int]] = []  # each with its slot, first place and length
        rows = 0

        def take_until(at: int, stop: int) -> None:
            runs.append((self.take(at, stop - starts[at]), at, starts[at], stop - starts[at]))
            starts[at] = stop

        while dry:
            rounds, turn = dry[0]
            if starts[turn] < ends[turn]:
                take_until(turn, ends[turn])
                rows += runs[-1][0].volume()
                if rows >= wanted or clock() > deadline:
                    break
            if ready := self.ready(turn, most):
                ends[turn] += ready
            else:
                starts[turn] = ends[turn] = (rounds + 1) * length
            if self.has_more or self.slots[turn]:
                heapreplace(dry, (ends[turn] // length, turn))
            else:
                heappop(dry)
        for at in range(count):
            if starts[at] < (stop := min(ends[at], (rounds + (at < turn)) * length)):
                take_until(at, stop)
        blocks, *numbers = zip(*runs, strict=True)
        block, (slots, firsts, lengths) = join(blocks), np.array(numbers)
        due = spans(firsts, lengths) // length * count + slots.repeat(lengths)
        in_order = (due[:-1] <= due[1:]).all()
        return block if in_order else block.take(due.argsort(kind="stable")), turn, ends[turn] % length

    def _refill(self, at: int) -> None:
        self.slots[at] = stream = next(self._streams, None)
        self.has_more = stream is not None
        self.opened += self.has_more
