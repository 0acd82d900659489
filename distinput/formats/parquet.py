"""Parquet: a dict for each row. A position is a row number, and files are cut between row groups."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distinput.formats.arrow import columns_of, stored_type
from distinput.formats.base import BadRecord, Records
from distinput.formats.io.files import File
from distinput.formats.isolate import isolate
from distinput.formats.partitions import partition_type, partition_values
from distinput.formats.tables import TableFormat, spread
from distinput.ragged import offsets_of

BLOCK_ROWS = 1 << 16
BLOCK_BYTES = 16 << 20
MAX_FOOTER_BYTES = 256 << 20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class ParquetFormat(TableFormat):
    name = "from_parquet"

    def __init__(self, columns: Any = None, *, fill: Any = None):
        super().__init__(columns, None, fill)

    def prepare(self, files: tuple[File, ...]) -> None:
        if not (picked := spread(files)):
            return
        with self._blaming(picked[0]):
            stored = _footer(picked[0]).schema.to_arrow_schema()
            found = self._names_in(picked[0], stored)
            names = self.columns or found
            self._check_columns(found, names)
            types = {name: stored.field(name).type for name in names if name in stored.names}
            # A writer that saw only nulls in a column could not give it a type.
            for file in picked[1:] if any("null" in str(kind) for kind in types.values()) else ():
                with suppress(BadRecord):
                    for field in _footer(file).schema.to_arrow_schema():
                        if field.name in types and _widens_to(types[field.name], field.type):
                            types[field.name] = field.type
            for name in set(names) - set(types):
                types[name] = partition_type({self._partitions(file).get(name) for file in files})
            self._settle({name: types[name] for name in names})

    def can_cut(self, file: File) -> bool:
        return True

    def pieces(self, file: File) -> float:
        try:
            return sum(group.num_rows > 0 for group in _row_groups(_footer(file))) if file.size else 0
        except BadRecord:
            return 1  # its reader reports the damage

    def align(self, file: File, byte: int) -> int:
        if byte <= 0 or not file.size:
            return 0
        try:
            groups = _row_groups(_footer(file))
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
        footer = _footer(file)
        stored = footer.schema.to_arrow_schema()
        self._check_columns(self._names_in(file, stored), self.schema.names, start)
        retyped = self._check_types(self.schema, stored, start)
        constants = {name: text for name, text in self._partitions(file).items() if name not in stored.names}
        names = [name for name in self.schema.names if name not in constants]
        for first, batch in _batches(file, footer, names, start, stop):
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


def _footer(file: File) -> pq.FileMetaData:
    """Read apart from parsing, so that a failed read is never taken for a damaged file."""
    with replace(file, compression=None).open() as stream:
        stream.seek(max(0, file.size - 8))
        tail = stream.read(9)
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != b"PAR1" or length > min(file.size - 12, MAX_FOOTER_BYTES):
            raise BadRecord(
                0, "The file has no Parquet footer: it is cut short, has changed, or is not Parquet."
            )
        stream.seek(file.size - 8 - length)
        data = stream.read(length + 8)
    try:
        footer = pq.read_metadata(pa.BufferReader(b"PAR1" + data))
        footer.schema.to_arrow_schema().names  # noqa: B018
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadRecord(0, f"The Parquet footer is damaged: {error}") from None
    counts = [group.num_rows for group in _row_groups(footer)]
    if min(counts, default=0) < 0 or sum(counts) != footer.num_rows:
        raise BadRecord(0, "The Parquet footer is damaged: its row counts disagree.")
    return footer


def _row_groups(footer: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [footer.row_group(index) for index in range(footer.num_row_groups)]


def _batches(
    file: File, footer: pq.FileMetaData, names: list[str], start: int, stop: int | None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The rows of `[start, stop)`, with the number of each batch's first."""
    groups = _row_groups(footer)
    bounds = offsets_of([group.num_rows for group in groups]).tolist()
    stop = bounds[-1] if stop is None else stop
    with pa.OSFile(file.path) if file.is_local else replace(file, compression=None).open() as source:
        # Pages are streamed, so that memory stays flat however large a row group is.
        reader = pq.ParquetFile(
            source, metadata=footer, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
        )
        for index, group in enumerate(groups):
            row, end = bounds[index : index + 2]
            if max(row, start) >= min(end, stop):
                continue
            rows = np.clip(BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size), 1, BLOCK_ROWS)
            try:
                for batch in reader.iter_batches(rows, [index], names, use_threads=False):
                    first, last = max(row, start), min(row + len(batch), stop, end)
                    if first < last:
                        yield first, batch.slice(first - row, last - first)
                    row += len(batch)
                if row != end:
                    raise ValueError("it has another number of rows than the footer says")
            except (pa.ArrowException, OSError, ValueError) as error:
                raise BadRecord(max(row, start), f"Row group {index} cannot be read: {error}") from error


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
