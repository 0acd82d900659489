"""The members of a tar archive: ustar, GNU and pax.

`tarfile` takes about 60 µs a header, cannot begin in the middle of an archive, and takes a damaged
header for the end.
"""

import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from distinput.formats.base import BadRecord, wrong_cut
from distinput.formats.framing import MAX_RECORD_BYTES, Framing, read_at, too_large

_BLOCK = 512
_MAX_SIZE = 1 << 40  # of a member that is stepped over; a larger one could overflow a seek
_ZERO_BLOCK = bytes(_BLOCK)
_FILE_TYPES = b"0\x007"
_TYPES_WITHOUT_DATA = b"123456"
_PAX_TYPES = b"xX"
_LONG_NAME, _LONG_LINK, _SPARSE = b"LKS"
_NOT_CONTENT_TYPES = b"5DgV"  # folders, GNU folder listings, global pax headers and volume labels
_TYPE_NAMES = {ord("1"): "a hard link", ord("2"): "a symbolic link", _SPARSE: "a sparse file"}


class Member(NamedTuple):
    start: int  # of its first header, which may be one that extends `header`
    header: int
    name: str
    size: int
    kind: str | None  # what it is, unless it is a plain file

    def read(self, stream: IO[bytes]) -> bytes:
        data = read_at(stream, self.header + _BLOCK, self.size)
        if len(data) < self.size:
            cause = f"The file is truncated: it ends {len(data)} bytes into the {self.size} of {self.name!r}."
            raise BadRecord(self.start, cause)
        return data


def members(
    stream: IO[bytes], offset: int, stop: int | None = None, max_size: int = _MAX_SIZE
) -> Iterator[Member]:
    """Everything but folders from `offset` on. A member must not run past `stop`."""
    first, start, zero_blocks = offset, offset, 0
    extended: dict[bytes, bytes] = {}
    while stop is None or offset < stop:
        header = read_at(stream, offset, _BLOCK)
        if header == _ZERO_BLOCK and start == offset:
            # Reading goes on past an end marker, so archives joined by `cat` lose nothing.
            start = offset = offset + _BLOCK
            zero_blocks += 1
            continue
        if len(header) < _BLOCK and not any(header) and (zero_blocks or (offset == 0 and not header)):
            return
        size = _check_header(header, start, offset, zero_blocks)
        kind, zero_blocks = header[156], 0
        if kind in _PAX_TYPES or kind in (_LONG_NAME, _LONG_LINK):
            if size > MAX_RECORD_BYTES:
                raise too_large(start, "An extended header", size)
            data = Member(start, offset, "an extended header", size, None).read(stream)
            if kind == _LONG_NAME:
                extended[b"path"] = data.partition(b"\0")[0]
            elif kind != _LONG_LINK:
                extended |= _parse_pax(data, start)
            offset += _padded_span(size)
            continue
        name = _name(header, extended)
        if b"size" in extended and kind not in _TYPES_WITHOUT_DATA:
            size = int(extended[b"size"])
        if extended and any(key.startswith(b"GNU.sparse.") for key in extended):
            kind = _SPARSE
        if kind not in _NOT_CONTENT_TYPES:
            what = None if kind in _FILE_TYPES else _TYPE_NAMES.get(kind, "a special file")
            yield Member(start, offset, name, size, what)
        if size > max_size:
            raise too_large(start, f"Member {name!r}", size)
        start = offset = offset + _padded_span(size)
        extended = {}
    if offset > stop:
        raise wrong_cut(first, stop)


def _check_header(header: bytes, start: int, offset: int, zero_blocks: int) -> int:
    """The size of the data that follows `header`. Raises if it is missing or damaged."""
    if len(header) < _BLOCK:
        hint = " Is this a tar file?" if offset == 0 else ""
        raise BadRecord(start, f"The file is truncated: it ends without an end-of-archive marker.{hint}")
    size = _size(header)
    if size is None or zero_blocks == 1:
        hint = " Is this a tar file, and does its suffix name its compression?" if offset == 0 else ""
        damaged = offset - _BLOCK if zero_blocks == 1 else offset  # an end marker is two blocks
        raise BadRecord(start, f"The tar header at byte {damaged} is corrupt.{hint}")
    return size


def _size(header: bytes) -> int | None:
    """The size of the data that follows `header`, or `None` if it is not a valid header."""
    # The low half of an Adler-32 is one more than the sum of the bytes, if there are at most 256.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    checksum, size = header[148:156], header[124:136]
    try:
        if len(header) < _BLOCK or _octal(checksum) != total - sum(checksum) + sum(b" " * 8):
            return None
        number = int.from_bytes(size[1:]) if size[0] == 0x80 else _octal(size)
    except ValueError:
        return None
    return None if number < 0 else 0 if header[156] in _TYPES_WITHOUT_DATA else number


def _octal(field: bytes) -> int:
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = extended.get(b"GNU.sparse.name") or extended.get(b"path")
    if not name:
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":  # GNU tar keeps other things in the prefix
            name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name.decode(errors="surrogateescape")


def _parse_pax(data: bytes, start: int) -> dict[bytes, bytes]:
    """Each field is `<its own length> <key>=<value>` and a newline."""
    fields = {}
    offset = 0
    while offset < len(data) and data[offset]:
        digits = data[offset : offset + 12].partition(b" ")[0]
        end = offset + (int(digits) if digits.isdigit() else 0)
        key, equals, value = data[offset + len(digits) + 1 : end].partition(b"=")
        is_bad_size = key == b"size" and not (value[:-1].isdigit() and len(value) < 100)
        if not equals or not value.endswith(b"\n") or end > len(data) or is_bad_size:
            raise BadRecord(start, f"The pax header at byte {start} is corrupt.")
        fields[key] = value[:-1]
        offset = end
    return fields


def _padded_span(size: int) -> int:
    return _BLOCK + size + -size % _BLOCK


def _span(header: bytes) -> int | None:
    size = _size(header)
    return None if size is None else _padded_span(size)


def _find_headers(data: bytes) -> list[int]:
    return [start for start in range(0, len(data), _BLOCK) if _span(data[start : start + _BLOCK])]


FRAMING = Framing(_BLOCK, _BLOCK, _span, _find_headers)
