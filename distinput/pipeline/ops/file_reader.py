"""Reading pieces of files, each on one worker, a little ahead of where they are needed."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from distinput.formats.base import BadRecord, Format, Lines, Records, is_damage
from distinput.formats.io.files import File
from distinput.pipeline.core.blocks import Block, Rows, Table
from distinput.pipeline.core.bundles import bundled, unbundled
from distinput.pipeline.core.cursor import Mark
from distinput.pipeline.core.exchange import Part
from distinput.pipeline.core.json_batches import outline_of
from distinput.pipeline.core.node import Context
from distinput.pipeline.core.origins import Failure, Loss, Place, SourceOrigins, nowhere
from distinput.pipeline.core.tasks import compact, share_of
from distinput.pipeline.ops.pieces import Piece, cut
from distinput.pipeline.ops.sources import place_of

_TASK_PIECES = 64
_RANGE_BYTES = 4 << 20  # of a long file, for each task
_AHEAD_BYTES = 128 << 20  # once decoded, which is often twice what the store has in flight
_AHEAD_PIECES = 64


class Read(NamedTuple):
    block: Block
    position: int | None  # of its first record, if reading can begin there
    is_fatal: bool = False  # It is a failure, and reading could not go on past it.


class FileReader:
    def __init__(self, format: Format, files: Sequence[File], context: Context, cycle_length: int):
        share = share_of(
            format.block_bytes, context._replace(open_streams=context.open_streams * cycle_length)
        )
        if share < format.block_bytes:
            format = copy.copy(format)
            format.block_bytes = share
        self._format = format
        self._ragged = format.ragged()
        self._files = files
        self._context = context

    def side_by_side(self, pieces: Iterable[Piece]) -> Iterator[Iterator[tuple[Mark, Block]]]:
        """The blocks of each piece. Any number of pieces may be open at once."""
        for piece, reads in self._submitted(pieces):
            yield _marked(reads, piece.resume)

    def in_order(self, splits: Sequence[Piece]) -> Iterator[tuple[int, Mark, Block]]:
        """The blocks of one split after another, each with the number of its split.

        Workers read the ranges of a long file at the same time, between cuts that may be guesses. A range
        is used only if the one before it ended cleanly, which proves the cut.
        """
        abandoned: set[int] = set()

        def ranges() -> Iterator[Piece]:
            for number, split in enumerate(splits):
                rest = _from_resume(split)
                whole = self._context.exchange.size == 1
                for piece in (
                    [rest] if whole else cut(self._format, self._files[split.file], rest, _RANGE_BYTES, True)
                ):
                    if number in abandoned:
                        break
                    owners.append(number)
                    yield piece

        owners: deque[int] = deque()  # the split of each range that has been submitted
        submitted = ((owners.popleft(), piece, reads) for piece, reads in self._submitted(ranges()))
        for number, own in groupby(submitted, key=lambda each: each[0]):
            split = splits[number]
            for mark, block in _marked(
                self._proven(split, own, partial(abandoned.add, number)), split.resume
            ):
                yield number, mark, block

    def _proven(self, split: Piece, ranges: Iterable[Any], abandon: Callable[[], None]) -> Iterator[Read]:
        """The ranges end to end. If one fails, the rest is read uncut, as one process would read it."""
        position, passed = _from_resume(split).start, 0
        for _, piece, reads in ranges:
            for read in reads:
                if read.is_fatal and (piece.start, piece.stop) != (_from_resume(split).start, split.stop):
                    abandon()
                    [(_, uncut)] = self._submitted([split._replace(resume=[position, 0])])
                    yield from _skipping(uncut, passed)
                    return
                if read.position is not None:
                    position, passed = read.position, 0
                passed += len(read.block)
                yield read

    def _submitted(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Iterator[Read]]]:
        context = self._context
        workers, streams = context.exchange.size, context.open_streams
        pending: deque[tuple[list[Piece], _Task]] = deque()
        count = nbytes = 0
        groups = self._grouped(pieces)
        while True:
            # Enough to keep every worker busy, and then enough to keep requests to a store in flight.
            while len(pending) <= (0 if context.probing else 2 * workers // streams) or (
                not context.probing
                and count < _AHEAD_PIECES * workers // streams
                and nbytes < _AHEAD_BYTES * workers // streams
            ):
                if (group := next(groups, None)) is None:
                    break
                weight = sum(piece.nbytes for piece in group)
                parts = context.exchange.submit(
                    self._format.name, partial(self._begin, group), weight=weight + 1
                )
                pending.append((group, _Task(parts if len(group) == 1 else unbundled(parts))))
                count, nbytes = count + len(group), nbytes + weight
            if not pending:
                return
            group, task = pending.popleft()
            count, nbytes = count - len(group), nbytes - sum(piece.nbytes for piece in group)
            for number, piece in enumerate(group):
                yield piece, self._received(piece, task.parts_of(number))

    def _grouped(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        """Short pieces share a task, which saves messages."""
        most = _TASK_PIECES if self._context.exchange.size > 1 else 1
        group: list[Piece] = []
        for piece in pieces:
            if group and sum(each.nbytes for each in group) + piece.nbytes > self._format.block_bytes:
                yield group
                group = []
            group.append(piece)
            if len(group) == most:
                yield group
                group = []
        if group:
            yield group

    def _received(self, piece: Piece, parts: Iterator[Part]) -> Iterator[Read]:
        place = self._place(piece)
        for block, (_, positions, is_records, is_fatal, outline), *_ in parts:
            assert block is not None
            block.origins = SourceOrigins(
                place if outline == "" else replace(place, outline=outline), positions
            )
            yield Read(block, int(positions[0]) if is_records else None, is_fatal)

    def _place(self, piece: Piece) -> Place:
        file = self._files[piece.file]
        place = place_of(self._context, piece.file, file.path, partial(self._format.locate, file))
        place.is_json = self._format.is_json
        return place

    # In the worker that owns the task

    def _begin(self, group: list[Piece]) -> Iterator[Part]:
        group = list(map(_from_resume, group))
        expected = deque(
            None
            if self._context.probing
            else self._format.expect(self._files[each.file], each.start, each.stop)
            for each in group
        )
        parts = self._parts(group, expected)
        return parts if len(group) == 1 else bundled(parts, self._format.block_bytes)

    def _parts(self, group: list[Piece], expected: deque[object]) -> Iterator[Part]:
        meter = self._context.meter
        passes_on = self._context.exchange.size > 1 and len(group) == 1
        for number, piece in enumerate(group):
            parts, path = self._read(number, piece, passes_on), self._files[piece.file].path
            while True:
                if meter.file != path:
                    meter.opening(path)
                with meter.stage(self._format.name):
                    part = next(parts, None)
                if part is None:
                    break
                yield part
            expected.popleft()

    def _read(self, number: int, piece: Piece, passes_on: bool) -> Iterator[Part]:
        """With `passes_on`, the parts go to the exchange as they are, so lines need no splitting."""
        format, file, place = self._format, self._files[piece.file], self._place(piece)

        def failed(error: Exception, loss: Loss) -> Part:
            cause, position = (error.cause, error.position) if isinstance(error, BadRecord) else (error, None)
            block = Rows([Failure(format.name, cause, place, position, loss)], nowhere(1), failed=True)
            return Part(block, (number, np.array([position or 0]), False, loss is not Loss.ELEMENT, ""))

        try:
            start = format.guess(file, piece.start) if piece.loose_start else piece.start
            stop = format.guess(file, piece.stop) if piece.loose_stop and piece.stop else piece.stop
            for read in format.read(file, start, stop):
                if isinstance(read, Records):
                    block: Block = Table(read.data, range(len(read.positions)), nowhere(0))
                    if isinstance(read.data, Lines):
                        lines: Any = read.data if passes_on else list(read.data)
                        block = Rows(lines, nowhere(0))
                    elif isinstance(read.data, list):
                        block = Rows(read.data, nowhere(0), raw=self._ragged is not None, ragged=self._ragged)
                    outline = outline_of(block.items) if format.is_json and isinstance(block, Rows) else ""
                    facts = number, compact(read.positions), True, False, outline
                    yield Part(block, facts, is_last=read.positions[-1] + 1 == stop)
                else:
                    yield failed(read, Loss.ELEMENT)
        except Exception as error:
            yield failed(error, Loss.REST if is_damage(error) else Loss.UNKNOWN)


class _Task:
    """The parts of several pieces, which come in the order of the pieces but may be asked for in any."""

    def __init__(self, parts: Iterator[Part]):
        self._parts = parts
        self._held: defaultdict[int, deque[Part]] = defaultdict(deque)
        self._reached = 0

    def parts_of(self, piece: int) -> Iterator[Part]:
        held = self._held[piece]
        while held or self._reached <= piece:
            if held:
                yield held.popleft()
            elif part := next(self._parts, None):
                self._reached = part.facts[0]
                self._held[self._reached].append(part)
            else:
                return


def _from_resume(piece: Piece) -> Piece:
    position = piece.resume[0] if piece.resume else None
    return piece if position is None else piece._replace(start=position, loose_start=False, resume=None)


def _skipping(reads: Iterator[Read], count: int) -> Iterator[Read]:
    for read in reads:
        if count < len(read.block):
            yield read._replace(block=read.block.take(slice(count, None)), position=None) if count else read
        count = max(0, count - len(read.block))


def _marked(reads: Iterator[Read], resume: Mark | None) -> Iterator[tuple[Mark, Block]]:
    """Each block from `resume` on, with what finds it again: a position, and how many elements on from it."""
    position, skip = resume or (None, 0)
    passed = 0
    for block, first, _ in reads:
        if first is not None and passed >= skip:
            position, skip, passed = first, 0, 0
        if passed + len(block) > skip:
            yield (
                [position, max(skip, passed)],
                block.take(slice(skip - passed, None)) if skip > passed else block,
            )
        passed += len(block)
