"""A file that is one JSON array, framed so that its items read as lines do."""

import json
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from distinput.formats.base import BadRecord
from distinput.formats.lines import NEWLINE, Chunk

BLANK = b" \t\r\n"
_FIRST_LINE_BYTES = 8 << 20
_COMMA, _CLOSE = b",]"
_STEPS = np.zeros(256, np.int8)  # what each byte does to the depth
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def opening(stream: IO[bytes]) -> int | None:
    """Where the first item begins, if the text begins with a bracket."""
    head = stream.read(1 << 10)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip(BLANK)
    return len(head) - len(text) + 1 if text.startswith(b"[") else None


def has_array_lines(stream: IO[bytes], start: int) -> bool:
    """Whether the array that opens before `start` is only the first of several lines."""
    stream.seek(start)
    line = stream.readline(_FIRST_LINE_BYTES)
    if not (line.endswith(b"\n") and stream.read(1 << 10).strip(BLANK)):
        return False
    try:
        json.loads(b"[" + line)
    except ValueError, RecursionError:
        return False
    return True


def item_ends(data: bytes) -> np.ndarray:
    """The offset after each item's comma or closing bracket. `data` begins with an item."""
    # Escapes are blanked in place, so that each quote that is left opens or closes a string.
    text = np.frombuffer(data.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    marks = np.flatnonzero(_STEPS.take(text).astype(bool) | (text == _COMMA))
    marks = marks[np.searchsorted(np.flatnonzero(text == ord('"')), marks) % 2 == 0]
    depths = np.cumsum(_STEPS.take(text[marks]))
    is_end = (depths < 0) | ((depths == 0) & (text[marks] == _COMMA))
    return marks[is_end] + 1


def as_lines(chunks: Iterable[Chunk], start: int) -> Iterator[Chunk]:
    """Chunks that `item_ends` framed from `start` on, with a line end in place of each item's last byte."""
    end, is_closed = start, False
    for chunk in chunks:
        text = np.frombuffer(chunk.data, np.uint8).copy()
        others = np.flatnonzero(text[chunk.ends - 1] != _COMMA)
        count = 0 if is_closed else len(chunk.ends)
        if count and len(others):
            is_closed = text[chunk.ends[others[0]] - 1] == _CLOSE
            count = int(others[0]) + is_closed
        text[chunk.ends[:count] - 1] = NEWLINE
        if count:
            end = chunk.offset + int(chunk.ends[count - 1])
            yield Chunk(text.tobytes(), chunk.offset, *(column[:count] for column in chunk[2:]))
        if chunk.data[end - chunk.offset if count else 0 :].strip(BLANK):
            if is_closed:
                raise BadRecord(end, "Text follows the end of the JSON array.")
            break
    if not is_closed:
        raise BadRecord(end, "The JSON array is not closed: the file is truncated or damaged.")
