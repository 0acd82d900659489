"""Files in which each header says where the next one is, and how to enter them in the middle.

A payload may hold bytes that pass for headers, such as a whole archive, so only a walk from the
start of the file is certain. Where that walk would read much of the file, a header found near the
cut is trusted if nothing about it looks nested. The reader of the range before the cut has the last
word: it must arrive exactly there, or it raises.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import IO

from distinput.formats.base import BadRecord
from distinput.formats.io.files import File

MAX_RECORD_BYTES = 1 << 30

_MAX_SPAN = 2 * MAX_RECORD_BYTES  # no walk follows an absurd size, which could overflow a seek
_SCAN_BYTES = 16 << 10
_MAX_PROBE_BYTES = 4 << 20
_ALWAYS_WALKED_BYTES = 128 << 10
_SAMPLED_HEADERS = 8
_MAX_LOCAL_SEEKS = 4096
_MAX_REMOTE_SEEKS = 64


@dataclass(frozen=True)
class Framing:
    header_bytes: int
    alignment: int  # of every header in the file
    span: Callable[[bytes], int | None]  # from this header to the next; `None` if this is no header
    find: Callable[[bytes], list[int]]  # the offsets of all that passes for a header

    def walk(self, stream: IO[bytes], offset: int) -> Iterator[int]:
        """`offset` and the places that headers lead to from there. The last of them holds no header."""
        yield offset
        while (span := self.span(read_at(stream, offset, self.header_bytes))) and span <= _MAX_SPAN:
            offset += span
            yield offset

    def entry(self, file: File, stream: IO[bytes], byte: int) -> int:
        """A header from which to walk on to `byte`: the start of the file, or the first after `byte`."""
        if self._is_cheap_to_walk(file, stream):
            return 0
        probe_bytes = min(max(file.size // 100, _SCAN_BYTES), _MAX_PROBE_BYTES)
        guess = self.search(file, stream, byte)
        if guess + probe_bytes > file.size:
            return file.size
        is_flat = self._is_flat(stream, 0, _SCAN_BYTES) and self._is_flat(stream, guess, probe_bytes)
        return guess if is_flat else 0

    def search(self, file: File, stream: IO[bytes], byte: int) -> int:
        """The first offset from `byte` on that passes for a header, or else the end of the file."""
        for start in range(byte + -byte % self.alignment, file.size, _SCAN_BYTES):
            if found := self.find(read_at(stream, start, _SCAN_BYTES + self.header_bytes)):
                return start + found[0]
        return file.size

    def _is_cheap_to_walk(self, file: File, stream: IO[bytes]) -> bool:
        if file.size <= _ALWAYS_WALKED_BYTES:
            return True
        *sampled, end = islice(self.walk(stream, 0), _SAMPLED_HEADERS + 1)
        headers = file.size * len(sampled) // max(end, 1)
        max_seeks = _MAX_LOCAL_SEEKS if file.is_local else _MAX_REMOTE_SEEKS
        return headers <= max_seeks and headers * self.header_bytes <= file.size // 32

    def _is_flat(self, stream: IO[bytes], start: int, size: int) -> bool:
        """Whether the headers in `size` bytes from `start` form one chain, which goes on beyond them."""
        window = read_at(stream, start, size)
        found = self.find(window)
        return (
            bool(found)
            and all(self.span(window[a : a + self.header_bytes]) == b - a for a, b in pairwise(found))
            and any(islice(self.walk(stream, start + found[-1]), _SAMPLED_HEADERS, None))
        )


@contextmanager
def open_unbuffered(file: File) -> Iterator[IO[bytes]]:
    """For hopping from header to header: a buffer would read the payloads between them too."""
    with file.open() as stream:
        yield getattr(stream, "raw", stream)


def read_at(stream: IO[bytes], offset: int, size: int) -> bytes:
    """`size` bytes from `offset`; fewer only at the end of the file."""
    stream.seek(offset)
    data = stream.read(size)
    while len(data) < size and (more := stream.read(size - len(data))):
        data += more
    return data


def inner_stop(file: File, stop: int | None) -> int | None:
    """`stop`, or `None` if it is the end of the file, where a reader must check for truncation."""
    return None if stop is not None and stop >= file.size else stop


def describe_record(positions: Iterable[int], position: int) -> str:
    """The record at `position`, numbered from 1 if the rising `positions` of all records reach it."""
    with suppress(Exception):  # the damage that is being reported may be in the way
        for number, offset in enumerate(positions, 1):
            if offset == position:
                return f"record {number} (byte {position})"
            if offset > position:
                break
    return f"the record at byte {position}"


def unreadable(position: int, error: Exception) -> BadRecord:
    """A failure of the stream itself, such as a truncated gzip, at the record that it interrupts."""
    return BadRecord(position, f"The file cannot be read further. {type(error).__name__}: {error}")


def too_large(position: int, what: str, size: int) -> BadRecord:
    return BadRecord(
        position, f"{what} claims {size:,} bytes, over the limit of {MAX_RECORD_BYTES:,} (1 GiB)."
    )
