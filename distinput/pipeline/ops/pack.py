"""Laying sequences end to end in packs of one length."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Block, Concrete, Rows, Table, join, join_origins
from distinput.pipeline.core.collate import Pad
from distinput.pipeline.core.columns import Irregular, Selection
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, describe_spec, size_if_certain
from distinput.pipeline.core.origins import Failure, Origins
from distinput.pipeline.core.sizes import SizedCursor, in_windows
from distinput.ragged import Ragged, offsets_of, spans
from distinput.spec import ArraySpec

_ADDED = ("segment_ids", "positions")
_TOKENS_A_ROW = 64  # in `volume`


@dataclass(frozen=True, eq=False)
class Pack(Node):
    """Cuts the sequences wherever a pack is full."""

    length: int
    padding_values: Nest

    eager: ClassVar[bool] = True
    batch_axes = ()

    def run(self, context: Context, state: State) -> Blocks:
        # `used` tokens of the first sequence are in earlier packs; `reported` failures are out already.
        mark, used, reported = state or (None, 0, 0)
        cursor = SizedCursor(self.input, self.upstream(context), mark, partial(self._measure, context.meter))
        wanted = 1
        while cursor.fill(wanted):
            offsets = offsets_of(cursor.sizes()) - used
            count, left = len(offsets) - 1, int(offsets[-1])
            ended, block = count < wanted, cursor.look(count)
            packs = -(-left // self.length) if ended else left // self.length
            stop = min(left, packs * self.length)
            done = count if ended else int(((offsets[:-1] < stop) & (offsets[1:] <= stop)).sum())
            failed = block.failures()
            due = np.array([at for at in failed[reported:] if at < done or not packs], np.int64)
            parts = [block.take(due)] if len(due) else []
            parts += [self._cut(block, offsets, stop, context.meter)] if packs else []
            if parts:
                # A failure goes before the pack that its sequence would have begun in.
                order = np.concatenate([offsets[due] // self.length, np.arange(packs)]).argsort(kind="stable")
                yield [cursor.mark(), used, reported], join(parts).take(order) if len(due) else parts[0]
            if packs or ended:
                cursor.advance(done)
                used, reported, wanted = stop - int(offsets[done]), 0, 1
            else:
                reported, wanted = max(reported, len(failed)), count + 1

    def _cut(self, block: Block, offsets: np.ndarray, stop: int, meter: Meter) -> Packed:
        """The packs of tokens `0:stop`, where the sequences of `block` begin at `offsets`."""
        cuts = np.arange(0, stop, self.length)
        begins = np.union1d(cuts, offsets[(offsets > 0) & (offsets < stop)])
        sequences = offsets.searchsorted(begins, "right") - 1
        pieces = np.stack([sequences, begins - offsets[sequences], np.diff(begins, append=stop)])
        return Packed(block, pieces, np.append(begins.searchsorted(cuts), len(begins)), self, meter)

    def _measure(self, meter: Meter, block: Concrete) -> tuple[Concrete, np.ndarray]:
        """The sequences as dicts of fields, in columns if they fit, and their lengths."""
        with meter.stage("pack"):
            with suppress(ValueError):
                table = block.table()
                fields = _fields_of(table.gathered(), axes=2)
                cells = {name: columns.as_ragged(column) for name, column in fields.items()}
                lengths = _common([column.lengths for column in cells.values()])
                self._check_length(lengths.max())
                return Table(cells, range(len(table)), table.origins), lengths
            items, lengths = list(block.elements()), np.zeros(len(block), np.int64)
            for row, item in enumerate(items):
                try:
                    if type(item) is not Failure:
                        fields = items[row] = _fields_of(item, axes=1)
                        self._check_length(length := _common(list(map(len, fields.values()))))
                        lengths[row] = length
                except Irregular as error:
                    items[row] = block.origins.failure(row, "pack", str(error))
            return Rows(items, block.origins, failed=True), lengths

    def _check_length(self, length: int) -> None:
        pass

    def identity(self) -> str:
        return f"pack({self.length})"

    @cached_property
    def spec(self) -> Nest:
        if (sequence := self.input.spec) is None:
            return None
        try:
            fields = _fields_of(sequence, axes=1)
        except Irregular as error:
            raise ValueError(f"pack cannot take {describe_spec(sequence)}. {error}") from None
        dtypes = {name: field.dtype for name, field in fields.items()} | dict.fromkeys(
            _ADDED, np.dtype(np.int32)
        )
        return {name: ArraySpec((self.length,), dtype) for name, dtype in dtypes.items()}

    @cached_property
    def size(self) -> Size:
        return size_if_certain(self.input)


@dataclass(frozen=True, eq=False)
class PackWhole(Pack):
    """Cuts no sequence, and fills the packs of each `window` sequences by best fit."""

    window: int

    def run(self, context: Context, state: State) -> Blocks:
        def group(block: Block, lengths: np.ndarray) -> tuple[Block, np.ndarray]:
            with context.meter.stage("pack"):
                sequences, bounds, longest = _best_fit(lengths, self.length)
            pieces = np.stack([sequences, np.zeros_like(sequences), lengths[sequences]])
            return Packed(block, pieces, bounds, self, context.meter), longest

        cursor = SizedCursor(self.input, self.upstream(context), state, partial(self._measure, context.meter))
        return in_windows(cursor, self.window, group)

    def _check_length(self, length: int) -> None:
        if length > self.length:
            raise Irregular(f"A sequence of {length} does not fit a pack of {self.length}, and split=False.")

    def identity(self) -> str:
        return f"pack({self.length}, split=False, window={self.window})"


class Packed(Block):
    """Pack `i` is made of pieces `bounds[i]:bounds[i + 1]`, cut from `sequences` when it is forced."""

    def __init__(
        self,
        sequences: Block,
        pieces: np.ndarray,
        bounds: np.ndarray,
        node: Pack,
        meter: Meter,
        origins: Origins | None = None,
    ):
        self._sequences = sequences
        self._pieces = pieces  # three rows: each piece's sequence, its start in that, and its length
        self._bounds = bounds
        self._node = node
        self._meter = meter
        firsts = bounds[:-1]
        self.origins = origins or sequences.origins.take(pieces[0, firsts]).derive(pieces[1, firsts])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def volume(self) -> int:
        return len(self) * -(-self._node.length // _TOKENS_A_ROW)

    def take(self, selection: Selection) -> Packed:
        firsts = self._bounds[:-1][selection]
        counts = self._bounds[1:][selection] - firsts
        pieces, origins = self._pieces[:, spans(firsts, counts)], self.origins.take(selection)
        return Packed(self._sequences, pieces, offsets_of(counts), self._node, self._meter, origins)

    def force(self) -> Concrete:
        sequences, starts, lengths = self._pieces
        pieces = self._sequences.cut(sequences, starts, starts + lengths).force()
        with self._meter.stage("pack"):
            with suppress(ValueError):
                return Table(self._assemble(pieces.table(), 0, len(self)), range(len(self)), self.origins)
            rows = pieces.rows()  # One at a time finds out which pack is at fault, if any is.
            return Rows([self._one(rows, pack) for pack in range(len(self))], self.origins, failed=True)

    def _one(self, pieces: Rows, pack: int) -> Any:
        try:
            own = pieces.take(slice(*self._bounds[pack : pack + 2])).table(promote=True)
            return {name: rows[0] for name, rows in self._assemble(own, pack, pack + 1).items()}
        except ValueError as error:
            return self.origins.failure(pack, "pack", str(error))

    def _assemble(self, pieces: Table, first: int, stop: int) -> dict[str, np.ndarray]:
        """Packs `first:stop` from their pieces."""
        lengths = self._pieces[2, self._bounds[first] : self._bounds[stop]]
        bounds = self._bounds[first : stop + 1] - self._bounds[first]
        offsets, counts = offsets_of(lengths), np.diff(bounds)
        fields = {name: columns.as_ragged(column).values for name, column in pieces.gathered().items()}
        added = {
            "segment_ids": spans(np.ones_like(counts), counts).astype(np.int32).repeat(lengths),
            "positions": np.arange(offsets[-1], dtype=np.int32)
            - offsets[:-1].astype(np.int32).repeat(lengths),
        }
        pad = Pad(None, self._node.padding_values, exact=True, width=self._node.length)

        def padded(tokens: np.ndarray, option: Any) -> np.ndarray:
            if len(tokens) == len(counts) * self._node.length:
                return tokens.reshape(len(counts), -1)
            packs = Ragged(tokens, offsets[bounds])
            [rows] = pad.many(packs, range(len(packs)), np.array([0, len(packs)]), option).batches()
            return rows

        return pad.apply(padded, fields) | replace(pad, values=None).apply(padded, added)

    @classmethod
    def merge(cls, blocks: Sequence[Packed]) -> Block | None:
        first = blocks[0]
        if any(block._node is not first._node for block in blocks):
            return None
        sequences, pieces, count = [], [], 0
        for block in blocks:
            used, numbers = np.unique(block._pieces[0], return_inverse=True)
            sequences.append(block._sequences.take(used))
            pieces.append(np.vstack([numbers + count, block._pieces[1:]]))
            count += len(used)
        bounds = offsets_of(np.concatenate([np.diff(block._bounds) for block in blocks]))
        return Packed(
            join(sequences), np.hstack(pieces), bounds, first._node, first._meter, join_origins(blocks)
        )


def _best_fit(lengths: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Puts each sequence, longest first, in the fullest pack that can take it.

    Returns the sequences pack by pack, the packs' bounds among them, and each pack's longest sequence.
    """
    filled = np.flatnonzero(lengths)
    order, count = np.argsort(-lengths[filled], kind="stable"), len(filled)
    gaps: list[int] = []  # for each pack, its room times `count` plus its number, in order
    chosen, longest = list[int](), list[int]()
    for sequence, length in zip(filled[order].tolist(), lengths[filled[order]].tolist(), strict=True):
        if (at := bisect_left(gaps, length * count)) < len(gaps):
            gap = gaps.pop(at)
        else:
            gap = room * count + len(longest)
            longest.append(sequence)
        chosen.append(gap % count)
        insort(gaps, gap - length * count)
    members, counts = columns.grouped(np.array(chosen, np.int64)[columns.inverse(order)], len(longest))
    return filled[members], offsets_of(counts), np.array(longest, np.int64)


def _fields_of(sequence: Any, axes: int) -> dict[str, Any]:
    """The fields of an element, of its spec, or of columns of elements, which have one more axis."""
    fields = dict(sequence) if isinstance(sequence, Mapping) else {"values": sequence}
    if not fields:
        raise Irregular("The element has no fields.")
    for name, field in fields.items():
        if name in _ADDED:
            raise Irregular(f"The element has a field {name!r}, which pack adds itself.")
        is_array = isinstance(field, np.ndarray | Ragged | ArraySpec)
        if not is_array or len(field.shape) != axes or field.dtype.kind in "OSU":
            what = f"The field {name!r}" if isinstance(sequence, Mapping) else "The element"
            raise Irregular(f"{what} is not a 1-D array of numbers.")
    return fields


def _common(lengths: list[Any]) -> Any:
    if not np.equal(lengths, lengths[0]).all():
        raise Irregular(f"The fields of an element must be equally long, and these have lengths {lengths}.")
    return lengths[0]
