"""Sources that read files, and how their bytes are shared out among shards."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, repeat, tee
from typing import Any, Literal, Self

import numpy as np

from distinput.formats.base import BadRecord, Format
from distinput.formats.io.files import File
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Rows, Table
from distinput.pipeline.core.cursor import Cursor, learn_spec
from distinput.pipeline.core.hashing import permutation
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State
from distinput.pipeline.core.origins import Failure, Loss, SourceOrigins, nowhere
from distinput.pipeline.ops.file_reader import FileReader
from distinput.pipeline.ops.indexed_files import identify_files
from distinput.pipeline.ops.interleaving import Cycle, Slot
from distinput.pipeline.ops.pieces import Piece, Shuffled, whole
from distinput.pipeline.ops.sources import place_of
from distinput.ragged import offsets_of
from distinput.spec import ArraySpec

DEFAULT_INTERLEAVE = 16  # under a shuffle
_SNAP = 0.02  # A cut this close to a file's edge, as a fraction of a share, moves to the edge.

Split = tuple[int, int, int | None]  # a file's number, and a range of its bytes


@dataclass(frozen=True, eq=False, kw_only=True)
class Files(Node):
    files: tuple[File, ...]
    with_side_files: tuple[File, ...]
    # Which part a shard reads: files i, i + n, ..., or an equal run of the files laid end to end.
    deal: Literal["files", "bytes"] | None = None

    @property
    def name(self) -> str:
        return "list_files"

    def can_cut(self, file: File) -> bool:
        return False

    def can_divide(self, file: File) -> bool:
        """Whether any cut in it is proven where it is made."""
        return False

    def divides_among(self, shards: int) -> bool:
        """Whether there is something for each of so many shards to read."""
        return len(self.files) >= shards

    def splits(self, context: Context) -> list[Split]:
        """What this shard reads in this pass, in order."""
        splits: list[Split] = [(number, 0, None) for number in range(len(self.files))]
        if self.deal and context.shard:  # The spec is learnt outside any shard.
            share, weights, key = context.share()
            splits = (
                splits[share :: len(weights)]
                if self.deal == "files"
                else self._run(share, weights, key, context.old_order)
            )
        if context.file_order and len(splits) > 1:
            order = permutation(_order_key(context), len(splits))
            splits = [splits[position] for position in order.tolist()]
        return splits

    def _run(self, share: int, weights: tuple[int, ...], key: int | None, old_order: bool) -> list[Split]:
        order = np.arange(len(self.files)) if key is None else permutation(key, len(self.files))
        edges = offsets_of(self._sizes[order])
        total = int(edges[-1])

        # Proving a cut may mean walking the file, which is not worth it if there are files enough.
        can_cut = self.can_cut if old_order or len(self.files) < len(weights) else self.can_divide

        def cut(shares: int) -> tuple[int, int]:
            byte = total * sum(weights[:shares]) // sum(weights)
            at = int(np.searchsorted(edges, byte, "right")) - 1
            if byte == edges[at]:
                return at, 0
            before, after = byte - int(edges[at]), int(edges[at + 1]) - byte
            if min(before, after) > _SNAP * total / len(weights) and can_cut(self.files[order[at]]):
                return at, before
            return at + (after < before), 0

        (first, start), (last, stop) = cut(share), cut(share + 1)
        return [
            (int(order[at]), start if at == first else 0, stop if at == last else None)
            for at in range(first, last + (stop > 0))
        ]

    def run(self, context: Context, state: State) -> Blocks:
        return (self.as_listed_before() if context.old_order else self)._read(context, state)

    def as_listed_before(self, signed: bool = False) -> Self:
        """As checkpoints of formats 1 and 2 know it: with side files, and URLs that are `signed`."""
        files = self.with_side_files
        if signed:
            files = tuple(replace(file, path=file.url) for file in files)
        return self if files == self.files else replace(self, files=files)

    def _read(self, context: Context, state: State) -> Blocks:
        numbers = np.array([number for number, _, _ in self.splits(context)], np.int64)
        if len(numbers):
            place = place_of(context, 0, None, self._paths.__getitem__)
            yield None, Table(self._paths, numbers, SourceOrigins(place, numbers))

    def describe(self) -> str:
        count = len(self.files)
        return f"{self.name}({os.path.basename(self.files[0].path) if count == 1 else f'{count} files'})"

    def identity(self) -> Any:
        return identify_files(
            self.name, [file.path for file in self.files], [file.size for file in self.files]
        )

    @cached_property
    def spec(self) -> Nest:
        return ArraySpec((), np.dtype(object))

    @cached_property
    def size(self) -> Size:
        return None if self.deal else len(self.files)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([max(1, file.size) for file in self.files])

    @cached_property
    def _paths(self) -> np.ndarray:
        return columns.objects([file.url for file in self.files])


@dataclass(frozen=True, eq=False, kw_only=True)
class FileRecords(Files):
    format: Format
    interleave: int | None = None  # how many pieces are read in turn

    size = None

    @property
    def name(self) -> str:
        return self.format.name

    def can_cut(self, file: File) -> bool:
        return self.format.can_cut(file)

    def can_divide(self, file: File) -> bool:
        return self.format.can_cut(file) and self.format.aligns_exactly

    def divides_among(self, shards: int) -> bool:
        if shards not in self._verdicts:  # Counting pieces may read footers, so the answer travels with us.
            pieces = accumulate(map(self.format.pieces, self.files))
            enough_files = sum(file.size > 0 for file in self.files) >= shards
            self._verdicts[shards] = enough_files or any(count >= shards for count in pieces)
        return self._verdicts[shards]

    def _read(self, context: Context, state: State) -> Blocks:
        try:
            splits = [self._between_records(split, context) for split in self.splits(context)]
        except (BadRecord, OSError) as error:
            failure = Failure(self.name, error, place_of(context), None, Loss.UNKNOWN)
            yield None, Rows([failure], nowhere(1), failed=True)
            return
        order = None if context.old_order else context.file_order
        if order and order.window and not order.keeps_neighbours:
            shuffled = Shuffled(self.format, self.files, splits, _order_key(context))
            if len(shuffled) > 1:
                cycle_length = min(self.interleave or DEFAULT_INTERLEAVE, len(shuffled))
                turn = max(1, order.window // cycle_length)
                yield from self._interleaved(context, state, shuffled.at, len(shuffled), cycle_length, turn)
                return
        if (cycle_length := min(self.interleave or 1, len(splits))) > 1:
            at = partial(map, splits.__getitem__)
            yield from self._interleaved(context, state, at, len(splits), cycle_length, 1)
            return
        first, resume = state or (0, None)
        splits = [split._replace(resume=resume) for split in splits[first : first + 1]] + splits[first + 1 :]
        for number, mark, block in FileReader(self.format, self.files, context, 1).in_order(splits):
            yield [first + number, mark], block

    def _interleaved(
        self,
        context: Context,
        state: State,
        pieces_at: Callable[[Iterable[int]], Iterator[Piece]],
        count: int,
        cycle_length: int,
        block_length: int,
    ) -> Blocks:
        cycle = Cycle.of(state)
        numbers, again = tee(chain(sorted(map(int, cycle.saved)), range(cycle.opened, count)))
        resumes = chain((cycle.resume(number) for number in sorted(map(int, cycle.saved))), repeat(None))
        pieces = (piece._replace(resume=mark) for piece, mark in zip(pieces_at(again), resumes, strict=False))
        streams = FileReader(self.format, self.files, context, cycle_length).side_by_side(pieces)
        slots = (
            Slot(number, None, Cursor.over(blocks, cycle.resume(number)))
            for number, blocks in zip(numbers, streams, strict=True)
        )
        return cycle.run(slots, cycle_length, block_length, context.exchange.clock)

    def _between_records(self, split: Split, context: Context) -> Piece:
        number, start, stop = split
        find = partial(self.format.align if context.old_order else self.format.boundary, self.files[number])
        return whole(self.files, number, start and find(start), stop and find(stop))

    def describe(self) -> str:
        return super().describe() + (f", interleave={self.interleave}" if self.interleave else "")

    def identity(self) -> Any:
        settings = self.format.settings() | ({"interleave": self.interleave} if self.interleave else {})
        return super().identity() | {"settings": json.loads(json.dumps(settings, default=repr))}

    @cached_property
    def _verdicts(self) -> dict[int, bool]:
        return {}

    @cached_property
    def exact(self) -> bool:
        return self.format.spec() is not None

    @cached_property
    def spec(self) -> Nest:
        return self.format.spec() if self.exact else learn_spec(self)


def _order_key(context: Context) -> int:
    assert context.file_order is not None
    return context.order_key(context.file_order.seed, context.file_order.reshuffle) ^ 1
