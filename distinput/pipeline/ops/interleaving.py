"""Taking elements in turn from several open streams: inner datasets, or pieces of files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distinput.pipeline.core.blocks import Block, join
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Cursor, Mark
from distinput.pipeline.core.node import Blocks, State
from distinput.ragged import spans

_LONG_TURN = 256  # A turn of so many elements is a block of its own, which saves a copy.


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
    def of(cls, state: State) -> "Cycle":
        return cls(*state or ())

    def wants(self, number: int) -> bool:
        return number >= self.opened or str(number) in self.saved

    def resume(self, number: int) -> Mark | None:
        return self.saved[str(number)][1] if number < self.opened else None

    def run(self, streams: Iterator[Slot], cycle_length: int, block_length: int) -> Blocks:
        """`streams` are those that it `wants`, each opened where it is to `resume`."""
        opened, turn, taken = self.opened, self.turn, self.taken
        slots: list[Slot | None] = [None] * cycle_length

        def refill() -> bool:
            """Open the next stream, if there is one, in the slot whose turn it is."""
            nonlocal opened
            if following := next(streams, None):
                slots[turn], opened = following, opened + 1
            return following is not None

        for _, stream in zip(self.saved, streams, strict=False):
            slots[self.saved[str(stream.number)][0]] = stream
        more = True
        while more or any(slots):
            slot = slots[turn]
            if slot is None and more:
                more = refill()
            elif slot is None or not slot.cursor.ready():
                slots[turn] = None
                # Slots are refilled in the order they emptied, so the only empty one need not wait its turn.
                if more and slots.count(None) == 1:
                    more = refill()
                turn, taken = (turn + 1) % len(slots), 0
            else:
                live = {position: each for position, each in enumerate(slots) if each}
                oldest = min(live.values(), key=lambda each: each.number)
                saved = {str(each.number): [position, each.cursor.mark()] for position, each in live.items()}
                before = [oldest.mark, oldest.number, opened, turn, taken, saved]
                if block_length >= _LONG_TURN:
                    block = slot.cursor.take(slot.cursor.ready(block_length - taken))
                    rounds, taken = divmod(taken + len(block), block_length)
                    turn = (turn + rounds) % len(slots)
                else:
                    queue = [at for at in (*range(turn, len(slots)), *range(turn)) if more or at in live]
                    block, last, taken = _weave([slots[at] for at in queue], taken, block_length)
                    turn = queue[last]
                yield before, block


def _weave(slots: list[Slot | None], taken: int, length: int) -> tuple[Block, int, int]:
    """Elements from `slots` in turn, until one that is not at hand is due.

    The first slot has given `taken` elements in this turn already. Also returns which slot's turn it
    is afterwards, and how many elements it has given in that turn.
    """
    most = max(1, MAX_BLOCK_ROWS // len(slots))
    # A slot's places count from the start of this round, so place `p` is due in round `p // length`.
    starts, ends = [taken] + [0] * (len(slots) - 1), []
    for slot, start in zip(slots, starts, strict=True):
        ends.append(start + (slot.cursor.ready(most) if slot else 0))
        if ends[-1] < length:
            break
    rounds, last = min((end // length, number) for number, end in enumerate(ends))
    stops = [(rounds + 1) * length] * last + [ends[last]] + [rounds * length] * (len(ends) - last - 1)
    counts = [stop - start for start, stop in zip(starts, stops, strict=False)]
    taking = zip(slots, counts, strict=False)
    block = join([slot.cursor.take(count) for slot, count in taking if slot and count])
    if rounds:
        places = spans(np.array(starts), np.array(counts))
        block = block.take((places // length).argsort(kind="stable"))
    return block, last, ends[last] % length
