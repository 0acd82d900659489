"""Joining sequences and cutting them into packs of one length."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Block, Rows, Table, join, without
from distinput.pipeline.core.cursor import ForcedCursor
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, describe_spec, size_if_certain
from distinput.pipeline.core.origins import Failure
from distinput.ragged import offsets_of
from distinput.spec import ArraySpec


@dataclass(frozen=True, eq=False)
class Pack(Node):
    length: int

    eager: ClassVar[bool] = True
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        # `used` tokens of the first document are in earlier packs; `reported` failures are out already.
        mark, used, reported = state or (None, 0, 0)
        cursor = ForcedCursor(self.input, context, mark)
        wanted = 1
        while count := cursor.fill(max(wanted, cursor.ready())):
            block = cursor.look(count).force()
            with context.meter.stage("pack"):
                tokens, offsets, failed = _tokens_of(block)
                ended, left = count < wanted, len(tokens) - used
                packs = -(-left // self.length) if ended else left // self.length
                stop = used + packs * self.length
                done = count if ended else int(((offsets[:-1] < stop) & (offsets[1:] <= stop)).sum())
                due = {at: failed[at] for at in list(failed)[reported:] if at < done or not packs}
                packed = self._pack(tokens[used:stop], offsets - used, packs, block, due)
            if len(packed):
                yield [cursor.mark(), used, reported], packed
            if packs or ended:
                cursor.advance(done)
                used, reported, wanted = stop - int(offsets[done]), 0, 1
            else:
                reported, wanted = max(reported, len(failed)), count * 2

    def _pack(
        self, tokens: np.ndarray, offsets: np.ndarray, packs: int, block: Block, failed: dict[int, Any]
    ) -> Block:
        size, starts = packs * self.length, np.arange(packs) * self.length
        opens = np.zeros(size, np.int32)
        opens[offsets[(offsets > 0) & (offsets < len(tokens))]] = 1
        opens[starts] = 1
        first = np.flatnonzero(opens)
        positions = (np.arange(size) - np.repeat(first, np.diff(first, append=size))).astype(np.int32)
        segments = opens.reshape(packs, self.length).cumsum(axis=1, dtype=np.int32).reshape(-1)
        values = np.zeros(size, tokens.dtype)
        values[: len(tokens)] = tokens
        segments[len(tokens) :] = positions[len(tokens) :] = 0
        flat = {"values": values, "segment_ids": segments, "positions": positions}
        documents = np.searchsorted(offsets, starts, "right") - 1
        origins = block.origins.take(documents).derive(starts - offsets[documents])
        table = Table(
            {name: v.reshape(packs, self.length) for name, v in flat.items()}, range(packs), origins
        )
        if not failed:
            return table
        # A failure goes before the pack that its document would have begun in.
        where = np.array(list(failed))
        failures = Rows(list(failed.values()), block.origins.take(where), failed=True)
        order = np.argsort(np.concatenate([offsets[where] // self.length, np.arange(packs)]), kind="stable")
        return join([failures, table]).take(order) if packs else failures

    def describe(self) -> str:
        return f"pack({self.length})"

    @cached_property
    def spec(self) -> Nest:
        tokens = self.input.spec
        if tokens is None:
            return None
        if not isinstance(tokens, ArraySpec) or len(tokens.shape) != 1:
            raise ValueError(f"pack needs 1-D arrays, not {describe_spec(tokens)}.")
        numbers = ArraySpec((self.length,), np.dtype(np.int32))
        return {
            "values": ArraySpec((self.length,), tokens.dtype),
            "segment_ids": numbers,
            "positions": numbers,
        }

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)


def _tokens_of(block: Any) -> tuple[np.ndarray, np.ndarray, dict[int, Failure]]:
    """All tokens end to end, where each document starts, and the failures, which count as empty."""
    try:
        column = block.table(promote=True).gathered()
        if len(getattr(column, "shape", ())) == 2 and column.dtype != object:
            cells = columns.as_ragged(column)
            return cells.values, cells.offsets, {}
    except ValueError:
        pass
    items, failed = block.elements(), {}
    for position, item in enumerate(items):
        if type(item) is Failure:
            failed[position] = item
        elif not (isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind not in "OSU"):
            failed[position] = block.origins.failure(
                position, "pack", "The element is not a 1-D array of numbers."
            )
    good = [items[position] for position in without(len(items), list(failed))] or [np.empty(0, np.int64)]
    lengths = [0 if position in failed else len(item) for position, item in enumerate(items)]
    return (
        np.concatenate(good, dtype=columns.common_dtype(good), casting="unsafe"),
        offsets_of(lengths),
        failed,
    )
