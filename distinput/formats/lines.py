"""What the formats made of lines share: reading whole records, cutting at line ends, counting lines."""

import codecs
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from distinput.formats.base import BadRecord, Format, Misread, suppress_damage, wrong_cut
from distinput.formats.io.files import File
from distinput.formats.io.streams import DecodedStream, pieces_of, read_until_failure
from distinput.formats.kinds import check_file, check_kind, naming_other_kinds

MAX_RECORD_BYTES = 64 << 20
_SCAN_BYTES = 1 << 20
NEWLINE = ord("\n")


class Chunk(NamedTuple):
    """Whole records, line ends included: record `i` is `data[starts[i] : ends[i]]`."""

    data: bytes
    offset: int  # of `data` in the file
    starts: np.ndarray
    ends: np.ndarray
    positions: np.ndarray

    def joined(self, first: int, stop: int) -> bytes:
        starts, ends = self.starts[first:stop], self.ends[first:stop]
        if (starts[1:] == ends[:-1]).all():
            return self.data[starts[0] : ends[-1]]
        return b"".join(
            self.data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        )

    def without_blanks(self, blank: bytes) -> Chunk:
        """Without the records that have only bytes of `blank`."""
        leads = np.frombuffer(self.data, np.uint8)[self.starts]
        suspects = np.flatnonzero(np.isin(leads, list(blank))).tolist()
        rows = [row for row in suspects if not self.data[self.starts[row] : self.ends[row]].strip(blank)]
        return Chunk(*self[:2], *(np.delete(column, rows) for column in self[2:])) if rows else self


def line_ends(data: bytes) -> np.ndarray:
    return (np.frombuffer(data, np.uint8) == NEWLINE).nonzero()[0] + 1


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"The text is not UTF-8 (byte 0x{data[error.start]:02x}). "
            "Name its encoding, such as encoding='cp1252' or 'utf-16', or its compression."
        ) from None


class LineFormat(Format):
    """Positions are byte offsets in the decompressed text, as UTF-8."""

    aligns_exactly = True

    def __init__(self, encoding: str):
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding.") from None
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        self._splits_at_returns = False

    def prepare(self, files: tuple[File, ...]) -> None:
        if first := next((file for file in files if file.size), None):
            with self._blaming(first):
                check_file(first)
                with suppress_damage():
                    self._splits_at_returns = self._has_only_returns(first)

    def can_cut(self, file: File) -> bool:
        return not file.compression and self.encoding == "utf-8" and not self._splits_at_returns

    def align(self, file: File, byte: int) -> int:
        if not 0 < byte < file.size:
            return 0 if byte <= 0 else file.size
        with file.open() as stream:
            stream.seek(byte - 1)
            while (piece := stream.readline(_SCAN_BYTES)) and piece[-1] != NEWLINE:
                pass
            return stream.tell()

    def locate(self, file: File, position: int) -> str:
        line = 1
        with self._open(file) as stream:
            while position and (piece := stream.read(min(position, _SCAN_BYTES))):
                line += piece.count(b"\n")
                position -= len(piece)
        return f"line {line}"

    def _has_only_returns(self, file: File) -> bool:
        """Whether lines end with a lone carriage return, as on a classic Mac. The last may end otherwise."""
        with self._open_as_utf8(file) as stream:
            line = stream.readline(_SCAN_BYTES)
            if line.endswith(b"\n"):
                return line.removesuffix(b"\r\n").count(b"\r") > 1 and not stream.read(1)
            return b"\r" in line

    def _check_start(self, file: File, data: bytes) -> None:
        """`prepare` has seen only the first file. `data` holds the first line of this one."""
        check_kind(data)
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Later lines would pass for UTF-8.
            raise Misread(0, "The file begins as UTF-16 does. Pass encoding='utf-16'.")
        has_return = b"\r" in data[: data.find(b"\n")].removesuffix(b"\r")
        if has_return and not self._splits_at_returns and self._has_only_returns(file):
            raise Misread(
                0,
                r"Lines end with a lone \r, unlike those of the first file. Read it as a dataset of its own.",
            )

    def _open(self, file: File) -> io.BufferedReader:
        translates = False
        with suppress_damage():
            translates = self._splits_at_returns and self._has_only_returns(file)
        stream = self._open_as_utf8(file)
        return io.BufferedReader(DecodedStream(stream, _with_newlines)) if translates else stream

    def _open_as_utf8(self, file: File) -> io.BufferedReader:
        stream = file.open()
        if self.encoding != "utf-8":
            stream = io.BufferedReader(DecodedStream(stream, partial(_as_utf8, self.encoding)))
        return stream  # type: ignore[return-value]

    def _chunks(
        self,
        file: File,
        start: int,
        stop: int | None,
        record_ends: Callable[[bytes], np.ndarray] = line_ends,
        block_bytes: int | None = None,
    ) -> Iterator[Chunk]:
        """The records of `[start, stop)`. `record_ends` is given bytes that begin with a record."""
        if stop is not None and start > stop:
            raise wrong_cut(start, stop)
        block_bytes = block_bytes or self.block_bytes
        is_plain = self.can_cut(file)
        reaches_end = stop is None or (is_plain and stop >= file.size)
        if stop is None or reaches_end:
            stop = file.size if is_plain else 1 << 62
        position, data, is_over = start, b"", start >= stop
        with naming_other_kinds(file), self._open(file) as stream:
            if start:
                stream.seek(start)
            while not is_over:
                left = stop - position - len(data)
                wanted = min(max(block_bytes, len(data)), MAX_RECORD_BYTES - len(data), left)
                piece, error = (stream.read(wanted), None) if is_plain else read_until_failure(stream, wanted)
                data += piece
                is_over = len(piece) < wanted or wanted == left
                body = data if position else data.removeprefix(codecs.BOM_UTF8)
                ends = record_ends(body)
                used = int(ends[-1]) if len(ends) else 0
                if is_over and reaches_end and not error and used < len(body):
                    ends, used = np.append(ends, len(body)), len(body)
                if not position and (used or len(data) >= MAX_RECORD_BYTES):
                    self._check_start(file, data)
                if used:
                    offset = position + len(data) - len(body)
                    starts = np.empty_like(ends)
                    starts[0], starts[1:] = 0, ends[:-1]
                    positions = starts + offset
                    positions[0] = position
                    chunk = Chunk(body[:used], offset, starts, ends, positions)
                    position, data = offset + used, body[used:]
                    del piece, body  # a reader that waits for its turn holds its bytes once
                    yield chunk
                if error:
                    cause = f"The file cannot be decoded from about here on. {type(error).__name__}: {error}"
                    raise BadRecord(position, cause) from error
                if len(data) >= MAX_RECORD_BYTES:
                    raise BadRecord(position, f"The record is past the limit of {MAX_RECORD_BYTES:,} bytes.")
        if data and not reaches_end:
            raise wrong_cut(position, stop)


def _with_newlines(source: IO[bytes]) -> Iterator[bytes]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("latin-1")(), translate=True)
    for piece in pieces_of(source):
        yield decoder.decode(piece).encode("latin-1")
    yield decoder.decode(b"", final=True).encode("latin-1")


def _as_utf8(encoding: str, source: IO[bytes]) -> Iterator[bytes]:
    return map(str.encode, codecs.iterdecode(pieces_of(source), encoding))
