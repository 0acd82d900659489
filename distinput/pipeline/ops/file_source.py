"""Sources that read files, and how their bytes are shared out among shards."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from distinput.formats.base import BadRecord, Format, Records, is_damage
from distinput.formats.io.files import File
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Block, Rows, Table
from distinput.pipeline.core.cursor import learn_spec
from distinput.pipeline.core.hashing import permutation
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State
from distinput.pipeline.core.origins import Failure, Loss, Place, SourceOrigins
from distinput.pipeline.ops.sources import place_of
from distinput.ragged import offsets_of
from distinput.spec import ArraySpec

_SNAP = 0.02  # A cut this close to a file's edge, as a fraction of a share, moves to the edge.
_NAMED_FILES = 32  # A checkpoint lists this many files; a digest stands for all.

Split = tuple[int, int, int | None]  # a file's number, and a range of its bytes


@dataclass(frozen=True, eq=False, kw_only=True)
class Files(Node):
    files: tuple[File, ...]
    # Which part a shard reads: files i, i + n, ..., or an equal run of the files laid end to end.
    deal: Literal["files", "bytes"] | None = None

    @property
    def name(self) -> str:
        return "list_files"

    def can_cut(self, file: File) -> bool:
        return False

    def divides_among(self, shards: int) -> bool:
        """Whether there is something for each of so many shards to read."""
        return len(self.files) >= shards

    def splits(self, context: Context) -> list[Split]:
        """What this shard reads in this pass, in order."""
        splits: list[Split] = [(number, 0, None) for number in range(len(self.files))]
        if self.deal and context.shard:  # The spec is learnt outside any shard.
            share, weights, key = context.share()
            splits = splits[share :: len(weights)] if self.deal == "files" else self._run(share, weights, key)
        if context.file_order and len(splits) > 1:
            order = permutation(context.order_key(*context.file_order) ^ 1, len(splits))
            splits = [splits[position] for position in order.tolist()]
        return splits

    def _run(self, share: int, weights: tuple[int, ...], key: int | None) -> list[Split]:
        order = np.arange(len(self.files)) if key is None else permutation(key, len(self.files))
        edges = offsets_of(self._sizes[order])
        total = int(edges[-1])

        def cut(shares: int) -> tuple[int, int]:
            byte = total * sum(weights[:shares]) // sum(weights)
            at = int(np.searchsorted(edges, byte, "right")) - 1
            if byte == edges[at]:
                return at, 0
            before, after = byte - int(edges[at]), int(edges[at + 1]) - byte
            if min(before, after) > _SNAP * total / len(weights) and self.can_cut(self.files[order[at]]):
                return at, before
            return at + (after < before), 0

        (first, start), (last, stop) = cut(share), cut(share + 1)
        return [
            (int(order[at]), start if at == first else 0, stop if at == last else None)
            for at in range(first, last + (stop > 0))
        ]

    def run(self, context: Context, state: State) -> Blocks:
        numbers = np.array([number for number, _, _ in self.splits(context)], np.int64)
        if len(numbers):
            place = place_of(context, 0, None, self._paths.__getitem__)
            yield None, Table(self._paths, numbers, SourceOrigins(place, numbers))

    def describe(self) -> str:
        count = len(self.files)
        return f"{self.name}({os.path.basename(self.files[0].path) if count == 1 else f'{count} files'})"

    def identity(self) -> Any:
        # Names are taken below the common folder, so that the data may move.
        paths = [file.path for file in self.files]
        root = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (`commonpath` would rewrite a URL)
        listing = [[file.path[root:], file.size] for file in self.files]
        digest = hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
        return {"source": self.name, "count": len(listing), "digest": digest, "files": listing[:_NAMED_FILES]}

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
        return columns.objects([file.path for file in self.files])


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

    def divides_among(self, shards: int) -> bool:
        if shards not in self._verdicts:  # Counting pieces may read footers, so the answer travels with us.
            pieces = accumulate(map(self.format.pieces, self.files))
            enough_files = sum(file.size > 0 for file in self.files) >= shards
            self._verdicts[shards] = enough_files or any(count >= shards for count in pieces)
        return self._verdicts[shards]

    def run(self, context: Context, state: State) -> Blocks:
        first, resume = state or (0, None)
        splits = self.splits(context)
        for at in range(first, len(splits)):
            file = self.files[splits[at][0]]
            place = place_of(context, splits[at][0], file.path, partial(self.format.locate, file))
            blocks = self._read(file, splits[at], resume, place)
            context.meter.opening(file.path)
            while True:
                with context.meter.stage(self.name):
                    read = next(blocks, None)
                if read is None:
                    break
                yield [at, read[0]], read[1]
            resume = None

    def _read(self, file: File, split: Split, resume: Any, place: Place) -> Iterator[tuple[Any, Block]]:
        """Each block, with what finds it again: a record's position, and how many elements on from it."""
        _, start, stop = split
        position, skip = resume or (None, 0)
        passed = 0
        for block, first in self._blocks(file, start, stop, position, place):
            if first is not None and passed >= skip:
                position, skip, passed = first, 0, 0
            if passed + len(block) > skip:
                yield (
                    [position, max(skip, passed)],
                    block.take(slice(skip - passed, None)) if skip > passed else block,
                )
            passed += len(block)

    def _blocks(
        self, file: File, start: int, stop: int | None, position: int | None, place: Place
    ) -> Iterator[tuple[Block, int | None]]:
        """Each block, with its position if reading can begin there."""
        try:
            if position is None:
                position = self.format.align(file, start) if start else 0
            for read in self.format.read(file, position, stop and self.format.align(file, stop)):
                if isinstance(read, Records):
                    origins = SourceOrigins(place, read.positions)
                    listed = isinstance(read.data, list)
                    block = (
                        Rows(read.data, origins)
                        if listed
                        else Table(read.data, range(len(read.positions)), origins)
                    )
                    yield block, int(read.positions[0])
                else:
                    yield self._failed(read, place, Loss.ELEMENT), None
        except Exception as error:
            yield self._failed(error, place, Loss.REST if is_damage(error) else Loss.UNKNOWN), None

    def _failed(self, error: Exception, place: Place, loss: Loss) -> Block:
        if isinstance(error, BadRecord):
            failure = Failure(self.name, error.cause, place, error.position, loss)
        else:
            failure = Failure(self.name, error, place, None, loss)
        return Rows([failure], SourceOrigins(place, np.array([failure.position or 0])), failed=True)

    def identity(self) -> Any:
        return super().identity() | {"settings": json.loads(json.dumps(self.format.settings(), default=repr))}

    @cached_property
    def _verdicts(self) -> dict[int, bool]:
        return {}

    @cached_property
    def exact(self) -> bool:
        return self.format.spec() is not None

    @cached_property
    def spec(self) -> Nest:
        return self.format.spec() if self.exact else learn_spec(self)
