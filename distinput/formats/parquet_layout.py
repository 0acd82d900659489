"""What is kept of each Parquet footer: where the chosen rows and columns lie, and their statistics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from distinput.formats.arrow import ITEMS
from distinput.formats.base import MAX_EXACT_FLOAT, BadRecord
from distinput.formats.io.files import File
from distinput.formats.parquet_footer import Footer, FooterKey, column_chunks
from distinput.formats.parquet_schema import leaves
from distinput.ragged import offsets_of

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # of a value once it is read; others take 8 or more


class Layout(NamedTuple):
    """Small, as every worker gets one for every file."""

    footer: FooterKey
    leaves: Sequence[int]  # the stored columns to read
    groups: np.ndarray  # for each row group: its first row, its end, its size once read and its number
    ranges: np.ndarray  # for each run of columns: its row group's first row and end, its first byte and end


@dataclass
class Integers:
    """The parts of a schema that hold integers or booleans, by what is known of their values."""

    gaps: set[str] = field(default_factory=set)
    large: set[str] = field(default_factory=set)
    unknown: set[str] = field(default_factory=set)

    def update(self, other: Integers) -> None:
        self.gaps |= other.gaps
        self.large |= other.large
        self.unknown |= other.unknown

    def note(self, part: str, nulls: int, low: int | None, high: int | None) -> None:
        if nulls:
            self.gaps.add(part)
        if max(-(low or 0), high or 0) > MAX_EXACT_FLOAT:
            self.large.add(part)


def survey(
    file: File,
    footer: Footer,
    stored: Sequence[tuple[str, pa.DataType]],
    chosen: Mapping[str, pa.DataType],
    pick: Callable[[Footer], Iterable[int]] | None,
) -> tuple[Layout, Integers]:
    """Of the `chosen` parts of the `stored` columns, in the row groups whose numbers `pick` gives."""
    wanted = {(name, part) for name, kind in chosen.items() for part, _ in leaves(name, kind)}
    found = [(name, *leaf) for name, kind in stored for leaf in leaves(name, kind)]
    if len(found) != footer.metadata.num_columns:
        raise BadRecord(0, "The Parquet footer is damaged: its two schemas disagree.")
    indices = [index for index, (name, part, _) in enumerate(found) if (name, part) in wanted]
    chunks = column_chunks(file, footer, indices)
    numbers = sorted(chunks.keys() & pick(footer)) if pick else list(chunks)
    # In a list, the count of nulls includes the empty lists, so it tells nothing.
    whole = [
        part if (types.is_integer(kind) or types.is_boolean(kind)) and ITEMS not in part else None
        for _, part, kind in map(found.__getitem__, indices)
    ]
    bounds = offsets_of([group.num_rows for group in footer.groups]).tolist()
    groups: list[list[int]] = []
    ranges: list[list[int]] = []
    integers = Integers()
    for number in numbers:
        rows, nbytes, end = bounds[number : number + 2], 0, -1
        for chunk, part in zip(chunks[number], whole, strict=True):
            nbytes += max(
                chunk.total_uncompressed_size, chunk.num_values * _WIDTHS.get(chunk.physical_type, 8)
            )
            start = min(chunk.dictionary_page_offset or file.size, chunk.data_page_offset)
            if start != end:
                ranges.append([*rows, start, 0])
            ranges[-1][3] = end = start + chunk.total_compressed_size
            if part is not None:
                _note(integers, part, chunk.statistics)
        groups.append([*rows, min(nbytes, 1 << 62), number])
    is_all = len(indices) == len(found)
    tables = (np.array(rows, np.int64).reshape(-1, 4) for rows in (groups, ranges))
    return Layout(footer.key, range(len(found)) if is_all else indices, *tables), integers


def _note(integers: Integers, part: str, statistics: pq.Statistics | None) -> None:
    if statistics is None or not statistics.has_null_count:
        integers.unknown.add(part)
    elif statistics.physical_type == "INT64":
        integers.note(part, statistics.null_count, statistics.min, statistics.max)
    else:
        integers.note(part, statistics.null_count, 0, 0)
