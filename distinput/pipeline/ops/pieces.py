"""The pieces that files are read in. Under a shuffle they are part of the order that checkpoints rely on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distinput.formats.base import Format
from distinput.formats.io.files import File
from distinput.pipeline.core.cursor import Mark
from distinput.pipeline.core.hashing import permuted
from distinput.ragged import offsets_of

# Short pieces mix well, and long ones read fast.
_WANTED_PIECES = 512
_LEAST_PIECE_BYTES = 1 << 16
_MOST_PIECE_BYTES = 2 << 20
_EXPANSION = 4  # a guess, for compressed files
_LOOKED_UP = 256


class Piece(NamedTuple):
    """The records of a file from `start` to `stop`: positions, or if loose, bytes that are to be aligned."""

    file: int
    start: int
    stop: int | None
    nbytes: int
    loose_start: bool = False
    loose_stop: bool = False
    resume: Mark | None = None  # a record's position, and how many elements on from it


def whole(files: Sequence[File], number: int, start: int = 0, stop: int | None = None) -> Piece:
    file = files[number]
    return Piece(number, start, stop, file.size * (_EXPANSION if file.compression else 1))


def cut(format: Format, file: File, piece: Piece, piece_bytes: int, guess: bool = False) -> Sequence[Piece]:
    """`piece` as row groups, or runs of about `piece_bytes`, or uncut. With `guess`, cuts need no proof."""
    if (groups := format.row_groups(file)) is not None:
        stop = np.inf if piece.stop is None else piece.stop
        wanted = (group for group in groups if group.stop > piece.start and group.start < stop)
        return [Piece(piece.file, max(each.start, piece.start), each.stop, each.nbytes) for each in wanted]
    if not (format.can_cut(file) and (format.aligns_exactly or (guess and format.parses))):
        return [piece]
    length = (file.size if piece.stop is None else piece.stop) - piece.start
    if (count := round(length / piece_bytes)) < 2:
        return [piece]
    return _Runs(piece, range(piece.start, piece.start + length, -(-length // count)))


class _Runs(Sequence[Piece]):
    def __init__(self, piece: Piece, starts: range):
        self._piece = piece
        self._starts = starts

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Piece:  # type: ignore[override]
        start, is_inner = self._starts[number], number + 1 < len(self)
        stop = self._starts[number + 1] if is_inner else self._piece.stop
        return Piece(self._piece.file, start, stop, self._starts.step, number > 0, is_inner)


class Shuffled:
    """The pieces of some files, in a random order that is computed and not stored."""

    def __init__(self, format: Format, files: Sequence[File], splits: Sequence[Piece], key: int):
        total = sum(files[split.file].size for split in splits)
        piece_bytes = min(max(total // _WANTED_PIECES, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        self._by_split = [cut(format, files[split.file], split, piece_bytes) for split in splits]
        self._edges = offsets_of(list(map(len, self._by_split)))
        self._key = key

    def __len__(self) -> int:
        return int(self._edges[-1])

    def at(self, numbers: Iterable[int]) -> Iterator[Piece]:
        numbers = iter(numbers)
        while len(some := np.array([number for _, number in zip(range(_LOOKED_UP), numbers, strict=False)])):
            chosen = permuted(self._key, len(self), some)
            splits = self._edges.searchsorted(chosen, "right") - 1
            for split, number in zip(splits.tolist(), (chosen - self._edges[splits]).tolist(), strict=True):
                yield self._by_split[split][number]
