"""Reading a range of a Parquet file's rows, as Arrow batches."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from distinput.formats.base import BadRecord
from distinput.formats.io import local
from distinput.formats.io.files import File
from distinput.formats.parquet_footer import footer_ranges, open_reader, read_footer
from distinput.formats.parquet_layout import Layout

_BATCH_RATIO = 16  # a batch has about `block_bytes` times this many bytes, and that over this many rows


def expect_rows(file: File, layout: Layout, start: int, stop: int | None) -> object:
    if file.is_local:
        return None
    ranges = _overlapping(layout.ranges, start, stop)[:, 2:].tolist()
    # Apart from the columns, as the footer is read before them but lies after them.
    return file.expect(footer_ranges(file, layout.footer)), file.expect(map(tuple, ranges))


def read_rows(
    file: File, layout: Layout, start: int, stop: int | None, block_bytes: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The rows of `[start, stop)`, with the number of each batch's first."""
    if start == stop:
        return
    _fetching = expect_rows(file, layout, start, stop)  # shared with the caller's, if it has expected these
    for row, end, nbytes, number in _overlapping(layout.groups, start, stop).tolist():
        rows, last = end - row, end if stop is None else min(stop, end)
        count = round(max(1, nbytes / block_bytes / _BATCH_RATIO, rows * _BATCH_RATIO / block_bytes))
        try:
            for batch in _row_group(file, layout, number, rows, -(-rows // count)):
                first = max(row, start)
                if first < min(row + len(batch), last):
                    yield first, batch.slice(first - row, last - first)
                row += len(batch)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise BadRecord(max(row, start), f"Row group {number} cannot be read: {error}") from error


def _row_group(
    file: File, layout: Layout, number: int, rows: int, batch_rows: int
) -> Iterator[pa.RecordBatch]:
    metadata = read_footer(file, layout.footer).metadata

    def batches(source: Any) -> Iterator[pa.RecordBatch]:
        left = rows
        for batch in open_reader(source, metadata).iter_batches(batch_rows, [number], layout.leaves, False):
            if (left := left - len(batch)) < 0:
                break
            yield batch
        if left:
            raise ValueError("it has another number of rows than the footer says")

    if batch_rows < rows:
        with file.open() as source:
            yield from batches(source)
        return
    # One batch is read at once, so that no page or descriptor is held while it waits for its turn.
    # That allows Arrow's own file, which spares a copy.
    with pa.OSFile(file.path) if file.is_local else file.open() as source:
        try:
            whole = list(batches(source))
        finally:
            if file.is_local:
                local.check(file, os.fstat(source.fileno()))
    yield from whole


def _overlapping(table: np.ndarray, start: int, stop: int | None) -> np.ndarray:
    """The entries of a `Layout`'s table whose row groups have rows in `[start, stop)`."""
    first = np.searchsorted(table[:, 1], start, "right")
    return table[first : None if stop is None else np.searchsorted(table[:, 0], stop)]
