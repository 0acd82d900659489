"""TFRecord files. A frame is a length, its checksum, a payload, and its checksum."""

import struct
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import IO, Any

import google_crc32c
import numpy as np

from distinput.formats.base import BadRecord, Format, Records, wrong_cut
from distinput.formats.feature import Feature, check_features
from distinput.formats.framing import (
    MAX_RECORD_BYTES,
    Framing,
    describe_record,
    inner_stop,
    open_unbuffered,
    too_large,
    unreadable,
)
from distinput.formats.gather import gather_fixed
from distinput.formats.io.files import File
from distinput.formats.io.streams import read_until_failure
from distinput.formats.kinds import naming_other_kinds
from distinput.nest import Nest
from distinput.ragged import offsets_of
from distinput.spec import ArraySpec

_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_HEADER_BYTES = _HEADER.size
_FOOTER_BYTES = 4


class TFRecordFormat(Format):
    name = "from_tfrecord"

    def __init__(self, features: Mapping[str, Feature] | None = None):
        self.features = None if features is None else check_features(features)

    def spec(self) -> Nest:
        if self.features is None:
            return ArraySpec((), np.dtype(object))
        return {name: feature.spec() for name, feature in self.features.items()}

    def settings(self) -> dict[str, Any]:
        return {"features": self.features and {name: repr(f) for name, f in self.features.items()}}

    def align(self, file: File, byte: int) -> int:
        if not 0 < byte < file.size:
            return 0 if byte <= 0 else file.size
        with open_unbuffered(file) as stream:
            offsets = _FRAMING.walk(stream, _FRAMING.entry(file, stream, byte))
            boundary = next((offset for offset in offsets if offset >= byte), byte)
            # The search moves on only past damage, which the reader of the range before will report.
            return boundary if next(offsets, None) else _FRAMING.search(file, stream, boundary)

    def guess(self, file: File, byte: int) -> int:
        with open_unbuffered(file) as stream:
            return _FRAMING.search(file, stream, byte) if byte > 0 else 0

    def boundary(self, file: File, byte: int) -> int:
        if not 0 < byte < file.size:
            return 0 if byte <= 0 else file.size
        with file.open() as stream:
            # Past damage there is no boundary. The reader meets it too, and reports it.
            offsets = _FRAMING.walk(stream, 0)
            return next((offset for offset, _ in pairwise(offsets) if offset >= byte), file.size)

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        if stop is not None and start > stop:
            raise wrong_cut(start, stop)
        with naming_other_kinds(file), file.open() as stream:
            blocks = _read_blocks(stream, start, inner_stop(file, stop), self.block_bytes)
            for payloads, positions, faults in blocks:
                data: Any = payloads
                if self.features:
                    from distinput.formats.example import parse_examples  # raw records need no protobuf

                    data = parse_examples(payloads, self.features, faults)
                first = 0
                for row in [*sorted(faults), len(payloads)]:
                    if first < row:
                        yield Records(data[first:row], positions[first:row])
                    if row in faults:
                        yield BadRecord(int(positions[row]), faults[row])
                    first = row + 1

    def locate(self, file: File, position: int) -> str:
        with file.open() as stream:
            return describe_record(_FRAMING.walk(stream, 0), position)


def _read_blocks(
    stream: IO[bytes], position: int, stop: int | None, block_bytes: int
) -> Iterator[tuple[list[bytes], np.ndarray, dict[int, str]]]:
    """Blocks of payloads, with their positions and the rows whose checksum is wrong."""
    stream.seek(position)
    data = b""  # the bytes from `position` on
    while stop is None or position < stop:
        wanted = max(block_bytes if stop is None else min(block_bytes, stop - position), _HEADER_BYTES)
        if len(data) >= _HEADER_BYTES:
            wanted = max(wanted, _check_header(data, position, stop))
        more, error = read_until_failure(stream, wanted - len(data))
        if not more:
            if error:  # one that came after some bytes is met again by the next read
                raise unreadable(position, error) from error
            if data:
                raise BadRecord(
                    position, f"The file is truncated: it ends {len(data)} bytes into the record."
                )
            return
        data += more
        payloads, offsets = _split_frames(data, None if stop is None else stop - position)
        if payloads:
            found = np.fromiter(map(google_crc32c.value, payloads), np.uint32, len(payloads))
            wrong = _mask(found) != gather_fixed(data, offsets[1:] - _FOOTER_BYTES, "<u4")
            cause = "The record is corrupt: the checksum of its data is wrong."
            data = data[offsets[-1] :]
            del more  # a reader that waits for its turn holds its bytes once
            yield payloads, position + offsets[:-1], dict.fromkeys(np.flatnonzero(wrong).tolist(), cause)
            position += int(offsets[-1])


def _split_frames(data: bytes, limit: int | None) -> tuple[list[bytes], np.ndarray]:
    """The payloads of the whole frames that `data` begins with, and the offsets around those frames."""
    payloads: list[bytes] = []
    unpack, append = _LENGTH.unpack_from, payloads.append
    size = len(data) if limit is None else min(len(data), limit)
    # The loop is the reader's main cost, so lengths are trusted here, and checked all at once below.
    header, gap = _HEADER_BYTES, _FOOTER_BYTES + _HEADER_BYTES
    start, last_stop = header, size - _FOOTER_BYTES
    while start <= last_stop and (stop := start + unpack(data, start - header)[0]) <= last_stop:
        append(data[start:stop])
        start = stop + gap
    lengths = np.fromiter(map(len, payloads), np.int64, len(payloads))
    offsets = offsets_of(lengths + gap)
    valid = _are_headers(data, offsets[:-1])
    count = len(payloads) if valid.all() else int(valid.argmin())
    return payloads[:count], offsets[: count + 1]


def _check_header(data: bytes, position: int, stop: int | None) -> int:
    """The size of the frame that `data` begins with. Raises if it must not be read."""
    span = _span(data[:_HEADER_BYTES])
    if span is None:
        hint = " Is this a TFRecord file, and is `compression` right?" if position == 0 else ""
        raise BadRecord(position, f"The record is corrupt: the checksum of its length is wrong.{hint}")
    if (length := _LENGTH.unpack_from(data)[0]) > MAX_RECORD_BYTES:
        raise too_large(position, "The record", length)
    if stop is not None and position + span > stop:
        raise wrong_cut(position, stop)
    return span


def _mask(checksum: Any) -> Any:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _span(header: bytes) -> int | None:
    if len(header) < _HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack(header)
    is_valid = checksum == _mask(google_crc32c.value(header[: _LENGTH.size]))
    return _HEADER_BYTES + length + _FOOTER_BYTES if is_valid else None


def _are_headers(data: bytes, offsets: np.ndarray) -> np.ndarray:
    lengths, which = np.unique(gather_fixed(data, offsets, "<u8"), return_inverse=True)
    checksums = np.fromiter(map(google_crc32c.value, lengths.view("V8").tolist()), np.uint32, len(lengths))
    return _mask(checksums)[which] == gather_fixed(data, offsets + _LENGTH.size, "<u4")


def _find_headers(data: bytes) -> list[int]:
    lengths = gather_fixed(data[:-_FOOTER_BYTES], slice(None), "<u8")
    offsets = np.flatnonzero(lengths <= MAX_RECORD_BYTES)
    return offsets[_are_headers(data, offsets)].tolist()


_FRAMING = Framing(_HEADER_BYTES, 1, _span, _find_headers)
