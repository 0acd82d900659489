"""Parquet: a dict for each row. A position is a row number, and files are cut between row groups."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distinput.formats.arrow import columns_of, stored_type
from distinput.formats.base import BadRecord, Records, RowGroup
from distinput.formats.io.files import File
from distinput.formats.isolate import isolate
from distinput.formats.parquet_footer import Footer, FooterKey, check_chunks, footer_ranges, read_footer
from distinput.formats.partitions import partition_type, partition_values
from distinput.formats.tables import TableFormat, for_each_file, spread
from distinput.ragged import offsets_of

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class _Layout(NamedTuple):
    footer: FooterKey
    groups: np.ndarray  # for each row group: its number, first row, end and size once read
    ranges: np.ndarray  # for each run of columns: its row group's first row and end, its first byte and end


class ParquetFormat(TableFormat):
    name = "from_parquet"
    aligns_exactly = True

    def __init__(self, columns: Any = None, *, fill: Any = None):
        super().__init__(columns, None, fill)
        self._layouts: dict[str, _Layout | None] = {}

    def prepare(self, files: tuple[File, ...]) -> None:
        if not (picked := spread(files)):
            return
        self._layouts = dict(
            zip((file.path for file in files), for_each_file(self._layout, files), strict=True)
        )
        with self._blaming(picked[0]):
            stored = self._footer(picked[0]).schema
            found = self._names_in(picked[0], stored)
            names = self.columns or found
            self._check_columns(found, names)
            types = {name: stored.field(name).type for name in names if name in stored.names}
            # A writer that saw only nulls in a column could not give it a type.
            for file in picked[1:] if any("null" in str(kind) for kind in types.values()) else ():
                with suppress(BadRecord):
                    for field in self._footer(file).schema:
                        if field.name in types and _widens_to(types[field.name], field.type):
                            types[field.name] = field.type
            for name in set(names) - set(types):
                types[name] = partition_type({self._partitions(file).get(name) for file in files})
            self._settle({name: types[name] for name in names})

    def can_cut(self, file: File) -> bool:
        return True

    def row_groups(self, file: File) -> list[RowGroup] | None:
        if layout := self._layouts.get(file.path):
            return [RowGroup(*group) for group in layout.groups[:, 1:].tolist()]
        return None if file.size else []

    def pieces(self, file: File) -> float:
        groups = self.row_groups(file)
        return 1 if groups is None else len(groups)  # the reader of a damaged file reports it

    def expect(self, file: File, start: int, stop: int | None) -> object:
        if not (layout := self._layouts.get(file.path)):
            return None
        firsts, ends = layout.ranges[:, :2].T
        ranges = layout.ranges[(ends > start) & (stop is None or firsts < stop), 2:].tolist()
        return file.expect([*map(tuple, ranges), *footer_ranges(file, layout.footer)])

    def align(self, file: File, byte: int) -> int:
        if byte <= 0 or not file.size:
            return 0
        try:
            groups = self._footer(file).groups
        except BadRecord:
            return int(byte >= file.size)  # one range is left, and its reader reports the damage
        sizes = np.array([group.total_byte_size + 1 for group in groups], float)
        middles = (sizes.cumsum() - sizes / 2) / sizes.sum() * file.size
        return sum(group.num_rows for group in groups[: np.searchsorted(middles, byte)])

    def locate(self, file: File, position: int) -> str:
        return f"row {position}"

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        if self.schema is None or not file.size or start == stop:
            return
        footer = self._footer(file)
        stored = footer.schema
        self._check_columns(self._names_in(file, stored), self.schema.names, start)
        retyped = self._check_types(self.schema, stored, start)
        constants = {name: text for name, text in self._partitions(file).items() if name not in stored.names}
        names = [name for name in self.schema.names if name not in constants]
        for first, batch in self._batches(file, footer, names, start, stop):
            if retyped or batch.schema.names != self.schema.names:
                batch = _conform(batch, self.schema, constants, retyped)
            yield from isolate(partial(self._convert, batch), np.arange(first, first + len(batch)))

    def _convert(self, batch: pa.RecordBatch, first: int, stop: int) -> Any:
        return columns_of(batch.slice(first, stop - first), self.fill)

    def _partitions(self, file: File) -> dict[str, str | None]:
        return partition_values(file, whole_path=self.columns is not None)

    def _names_in(self, file: File, stored: pa.Schema) -> list[str]:
        names = [name for name in stored.names if self.columns or not _PANDAS_INDEX.fullmatch(name)]
        return names + [key for key in self._partitions(file) if key not in names]

    def _check_types(self, schema: pa.Schema, stored: pa.Schema, position: int) -> set[str]:
        """Refuse a column of another type, and name those that have no type yet."""
        retyped = set()
        for name, kind in zip(schema.names, schema.types, strict=True):
            found = stored.field(name).type if name in stored.names else kind
            if found != kind and stored_type(found) != stored_type(kind):
                if not _widens_to(found, kind):
                    raise BadRecord(
                        position, f"Column {name!r} is {found} here, but {kind} in the first file."
                    )
                retyped.add(name)
        return retyped

    def _footer(self, file: File) -> Footer:
        layout = self._layouts.get(file.path)
        return read_footer(file, layout and layout.footer)

    def _layout(self, file: File) -> _Layout | None:
        with self._blaming(file), suppress(BadRecord):
            footer = read_footer(file)
            paths = [footer.metadata.schema.column(leaf).path for leaf in range(footer.metadata.num_columns)]
            leaves = [
                leaf
                for leaf, path in enumerate(paths)
                if not self.columns or any(f"{path}.".startswith(f"{name}.") for name in self.columns)
            ]
            check_chunks(file, footer, leaves)
            bounds = offsets_of([group.num_rows for group in footer.groups]).tolist()
            groups, ranges = [], []
            for number, group in enumerate(footer.groups):
                if group.num_rows:
                    rows = bounds[number : number + 2]
                    chunks = list(map(group.column, leaves))
                    groups.append(
                        [
                            number,
                            *rows,
                            sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks),
                        ]
                    )
                    for chunk in chunks:
                        first = min(chunk.dictionary_page_offset or file.size, chunk.data_page_offset)
                        if not (ranges and ranges[-1][0] == rows[0] and ranges[-1][3] == first):
                            ranges.append([*rows, first, 0])
                        ranges[-1][3] = first + chunk.total_compressed_size
            return _Layout(
                footer.key, *(np.array(rows, np.int64).reshape(-1, 4) for rows in (groups, ranges))
            )
        return None

    def _batches(
        self, file: File, footer: Footer, names: list[str], start: int, stop: int | None
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """The rows of `[start, stop)`, with the number of each batch's first."""
        if not (layout := self._layouts[file.path]):
            raise BadRecord(0, "The Parquet footer is damaged.")
        stop = footer.metadata.num_rows if stop is None else stop
        groups = layout.groups[(layout.groups[:, 2] > start) & (layout.groups[:, 1] < stop)]
        with file.open() as source:
            # Pages are streamed, so that memory stays flat however large a row group is.
            reader = pq.ParquetFile(
                source,
                metadata=footer.metadata,
                pre_buffer=False,
                buffer_size=1 << 16,
                page_checksum_verification=True,
            )
            for number, row, end, nbytes in groups.tolist():
                _fetching = self.expect(file, row, end)
                rows = max(
                    1, min(16 * self.block_bytes * (end - row) // max(1, nbytes), self.block_bytes // 16)
                )
                try:
                    for batch in reader.iter_batches(rows, [number], names, use_threads=False):
                        first, last = max(row, start), min(row + len(batch), stop, end)
                        if first < last:
                            yield first, batch.slice(first - row, last - first)
                        row += len(batch)
                    if row != end:
                        raise ValueError("it has another number of rows than the footer says")
                except (pa.ArrowException, OSError, ValueError) as error:
                    raise BadRecord(max(row, start), f"Row group {number} cannot be read: {error}") from error


def _conform(
    batch: pa.RecordBatch, schema: pa.Schema, constants: dict[str, str | None], retyped: set[str]
) -> pa.RecordBatch:
    columns = {}
    for name, kind in zip(schema.names, schema.types, strict=True):
        if name in constants:
            columns[name] = pa.repeat(pa.scalar(constants[name], pa.string()).cast(kind), len(batch))
        else:
            columns[name] = batch[name].cast(stored_type(kind)) if name in retyped else batch[name]
    return pa.record_batch(columns)


def _widens_to(narrow: pa.DataType, wide: pa.DataType) -> bool:
    """Whether `wide` only fills in the parts of `narrow` that have no type."""
    narrow, wide = stored_type(narrow), stored_type(wide)
    if pa.types.is_list(narrow) and pa.types.is_list(wide):
        return _widens_to(narrow.value_type, wide.value_type)
    if pa.types.is_struct(narrow) and pa.types.is_struct(wide) and narrow.names == wide.names:
        return all(_widens_to(mine.type, other.type) for mine, other in zip(narrow, wide, strict=True))
    return narrow == wide or pa.types.is_null(narrow)
