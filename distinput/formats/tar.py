"""WebDataset tar files: neighbouring members whose names differ only in extension form a sample."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from distinput.formats.base import BadRecord, Format, Records, wrong_cut
from distinput.formats.framing import (
    MAX_RECORD_BYTES,
    describe_record,
    inner_stop,
    open_unbuffered,
    too_large,
    unreadable,
)
from distinput.formats.io.files import File
from distinput.formats.kinds import TAR, naming_other_kinds
from distinput.formats.tar_members import FRAMING, Member, members

_REMEMBERED_KEYS = 4096
_READS_PER_BLOCK = 16  # The usual small buffer would take two reads for each sample.


class TarFormat(Format):
    name = "from_tar"
    parses = False
    block_bytes = 4 << 20  # Samples are large, and each block costs the exchange as much as dozens of them.

    def spec(self) -> None:
        return None

    def settings(self) -> dict[str, Any]:
        return {}

    def align(self, file: File, byte: int) -> int:
        if byte <= 0:
            return 0
        with open_unbuffered(file) as stream:
            offset = FRAMING.entry(file, stream, byte) if byte < file.size else byte
            while offset < file.size:
                try:
                    return next(_boundaries(stream, offset, byte), file.size)
                except BadRecord as damage:  # the reader of the range before will report it
                    offset = FRAMING.search(file, stream, max(byte, damage.position + 1))
        return file.size

    def boundary(self, file: File, byte: int) -> int:
        if not 0 < byte < file.size:
            return 0 if byte <= 0 else file.size
        with file.open() as stream, suppress(BadRecord):  # the reader meets it too, and reports it
            return next((position for position in _sample_positions(stream) if position >= byte), file.size)
        return file.size

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        if stop is not None and start > stop:
            raise wrong_cut(start, stop)
        if start in (stop, file.size) and self.can_cut(file):  # The reader before has seen the end marker.
            return
        block: list[_Sample] = []
        with naming_other_kinds(file, TAR), file.open(self.block_bytes // _READS_PER_BLOCK) as stream:
            try:
                for sample in _samples(stream, start, inner_stop(file, stop)):
                    if sample.fault or (block and sample.position - block[0].position >= self.block_bytes):
                        yield from _flush(block)
                    if sample.fault:
                        yield BadRecord(sample.position, sample.fault)
                    else:
                        block.append(sample)
            except BadRecord:
                yield from _flush(block)
                raise
        yield from _flush(block)

    def locate(self, file: File, position: int) -> str:
        with file.open() as stream:
            return describe_record(_sample_positions(stream), position)


@dataclass(slots=True)
class _Sample:
    position: int
    key: str
    content: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    fault: str | None = None

    def add(self, extension: str, member: Member, stream: IO[bytes]) -> None:
        self.size += member.size
        if self.size > MAX_RECORD_BYTES:
            self.fault = too_large(self.position, f"Sample {self.key!r}", self.size).cause
        elif member.kind:
            self.fault = (
                f"Member {member.name!r} is {member.kind}. Pack plain files, as "
                "`tar --dereference --hard-dereference` does."
            )
        elif extension in self.content or extension == "__key__":
            self.fault = f"Sample {self.key!r} has the extension {extension!r} twice."
        else:
            self.content[extension] = member.read(stream)


def _flush(block: list[_Sample]) -> Iterator[Records]:
    if block:
        data = [{"__key__": sample.key, **sample.content} for sample in block]
        positions = np.array([sample.position for sample in block], np.int64)
        block.clear()
        yield Records(data, positions)


def _split_name(name: str) -> tuple[str, str] | None:
    """The key and extension, or `None` for what belongs to no sample: hidden files, or no extension."""
    while name.startswith("./"):
        name = name[2:]
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return (folder + slash + stem, extension.lower()) if stem and extension else None


def _samples(stream: IO[bytes], start: int, stop: int | None) -> Iterator[_Sample]:
    """Each sample once it is known to be whole. Damage is blamed on the sample that it interrupts."""
    sample = None
    extensions_by_key: dict[str, set[str]] = {}
    try:
        for member in members(stream, start, stop):
            if parts := _split_name(member.name):
                key, extension = parts
                if sample is None or key != sample.key:
                    if sample:
                        yield sample
                        # The first keys are enough: in an unsorted archive, their other members come later.
                        if len(extensions_by_key) < _REMEMBERED_KEYS:
                            extensions_by_key[sample.key] = set(sample.content)
                    sample = _Sample(member.start, key)
                    if key in extensions_by_key and extension not in extensions_by_key[key]:
                        cause = (
                            f"The members of sample {key!r} are not adjacent. Pack with `tar --sort=name`."
                        )
                        raise BadRecord(member.start, cause)
                sample.add(extension, member, stream)
    except BadRecord as damage:
        raise type(damage)(sample.position if sample else damage.position, damage.cause) from damage
    except Exception as error:
        raise unreadable(sample.position if sample else start, error) from error
    if sample:
        yield sample


def _keyed(found: Iterator[Member]) -> Iterator[tuple[Member, str | None]]:
    for member in found:
        parts = _split_name(member.name)
        yield member, parts and parts[0]


def _boundaries(stream: IO[bytes], offset: int, byte: int) -> Iterator[int]:
    """Where samples start after `byte`, judged by what lies after `byte` alone."""
    previous = None
    found = members(stream, offset, max_size=MAX_RECORD_BYTES)  # as old checkpoints were cut
    later = (pair for pair in _keyed(found) if pair[0].header >= byte)
    next(later, None)  # its real name may be in an extended header before `byte`
    for member, key in later:
        if key and previous and key != previous:
            yield member.start
        previous = key or previous


def _sample_positions(stream: IO[bytes]) -> Iterator[int]:
    previous = None
    for member, key in _keyed(members(stream, 0)):
        if key and key != previous:
            yield member.start
            previous = key
