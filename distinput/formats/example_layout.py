"""Where each feature lies in a block of serialized `tf.train.Example` messages.

Visiting a feature through protobuf's Python objects takes over a microsecond. So the layout that
writers produce is followed here with array operations, in all records at once. Nothing is guessed: a
record that departs from that layout is reported as irregular, for protobuf to deal with.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from distinput.formats.gather import gather_fixed
from distinput.ragged import offsets_of

MISSING, BYTES_LIST, FLOAT_LIST, INT64_LIST = range(4)  # the field numbers in a Feature message

_FIELD_1, _FIELD_2, _FIELD_3 = 0x0A, 0x12, 0x1A  # tags of length-delimited fields
_MAX_LENGTH_BYTES = 5


class Cells(NamedTuple):
    """One feature in every record: its kind, and the range of bytes that its list message takes."""

    kinds: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class Layout:
    def __init__(self, payloads: list[bytes], names: Collection[bytes]):
        self.data = b"".join([*payloads, b"\0"])  # never empty, so a read past the end can be clipped
        self._bytes = np.frombuffer(self.data, np.uint8)
        self.irregular = np.zeros(len(payloads), bool)
        offsets = offsets_of(np.fromiter(map(len, payloads), np.int64, len(payloads)))
        rows, starts, stops = self._entries(offsets[:-1], offsets[1:])

        key_tags, key_starts, key_stops = self.fields(starts)
        value_tags, value_starts, value_stops = self.fields(key_stops)
        list_tags, list_starts, list_stops = self.fields(value_starts)
        has_list = (list_tags == _FIELD_1) | (list_tags == _FIELD_2) | (list_tags == _FIELD_3)
        has_list &= list_stops == stops
        regular = (key_tags == _FIELD_1) & (value_tags == _FIELD_2) & (value_stops == stops)
        regular &= has_list | (value_starts == stops)
        self.irregular[rows[~regular]] = True

        kinds = (list_tags >> 3) * has_list
        key_sizes = np.where(regular, key_stops - key_starts, -1)
        self.cells: dict[bytes, Cells] = {}
        for size in set(map(len, names)):
            entries = np.flatnonzero(key_sizes == size)
            keys = gather_fixed(self.data, key_starts[entries], f"S{size}") if size else None
            for name in (name for name in names if len(name) == size):
                # Of equal keys in a record the last is assigned last, and wins, as in a protobuf map.
                chosen = entries[keys == name] if size else entries
                table = np.zeros((3, len(payloads)), np.int64)
                table[:, rows[chosen]] = kinds[chosen], list_starts[chosen], list_stops[chosen]
                self.cells[name] = Cells(*table)

    def fields(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tag, and the start and stop of the content, if a length-delimited field is at each offset."""
        tags = self._bytes.take(offsets, mode="clip")
        starts = offsets + 2
        digits = self._bytes.take(offsets + 1, mode="clip")
        sizes = (digits & 0x7F).astype(np.int64)
        unfinished = np.flatnonzero(digits > 0x7F)
        for shift in range(7, 7 * _MAX_LENGTH_BYTES, 7):
            if not len(unfinished):
                break
            digits = self._bytes.take(starts[unfinished], mode="clip")
            sizes[unfinished] |= (digits & 0x7F).astype(np.int64) << shift
            starts[unfinished] += 1
            unfinished = unfinished[digits > 0x7F]
        sizes[unfinished] = len(self.data)
        return tags, starts, starts + sizes

    def only_field(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which messages consist of field 1 alone, and where its content starts."""
        tags, content_starts, content_stops = self.fields(starts)
        return (tags == _FIELD_1) & (content_stops == stops), content_starts

    def _entries(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """The row, start and stop of each entry of the feature maps: all first entries, all second..."""
        regular, offsets = self.only_field(starts, stops)
        self.irregular[~regular] = True
        rows = np.flatnonzero(regular & (offsets < stops))
        offsets, stops = offsets[rows], stops[rows]
        found: list[tuple[np.ndarray, ...]] = []
        while len(rows) or not found:
            tags, entry_starts, offsets = self.fields(offsets)
            regular = (tags == _FIELD_1) & (offsets <= stops)
            if not regular.all():
                self.irregular[rows[~regular]] = True
                rows, entry_starts, offsets, stops = (
                    a[regular] for a in (rows, entry_starts, offsets, stops)
                )
            found.append((rows, entry_starts, offsets))
            more = offsets < stops
            if not more.all():
                rows, offsets, stops = rows[more], offsets[more], stops[more]
        return [np.concatenate(column) for column in zip(*found, strict=True)]
