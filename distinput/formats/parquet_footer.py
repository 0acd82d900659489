"""Parquet footers: reading them, and keeping the latest ones parsed."""

import base64
import mmap
import re
import zlib
from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from distinput.formats.base import BadRecord, Misread
from distinput.formats.io.files import File
from distinput.formats.kinds import PARQUET, naming_other_kinds
from distinput.formats.parquet_schema import RAY_PREFIX
from distinput.locks import Lock

MAX_FOOTER_BYTES = 256 << 20
CACHE_BYTES = 32 << 20  # as stored; a parsed footer is a few times larger
_TAIL_BYTES = 16 << 10  # holds most footers, which then take one request
_PAGE_BUFFER_BYTES = 64 << 10  # for each column; a larger page is read straight from the file
_END_BYTES = 8  # the footer's length, and the format's mark
# The key, then the header and length of its value in Thrift's compact encoding, and the value in base64.
_ARROW_SCHEMA = re.compile(rb"(\x0cARROW:schema\x18[\x80-\xff]*[\x00-\x7f])([A-Za-z0-9+/]+=*)")


class FooterKey(NamedTuple):
    size: int
    checksum: int


class Footer(NamedTuple):
    key: FooterKey
    data: bytes  # as a file that has nothing else
    metadata: pq.FileMetaData
    schema: pa.Schema
    groups: list[pq.RowGroupMetaData]


def read_footer(file: File, key: FooterKey | None = None) -> Footer:
    """The footer of `file`. `key` comes from an earlier call, perhaps in another process."""
    if key and (footer := _cache.get(file, key)):
        return footer
    data = file.read(file.size - (key.size if key else _TAIL_BYTES), file.size)
    size = int.from_bytes(data[-_END_BYTES:-4], "little") + _END_BYTES
    is_whole = data.endswith(b"PAR1") and size <= min(file.size - 4, MAX_FOOTER_BYTES)
    if is_whole:
        data = data[-size:] if size <= len(data) else file.read(file.size - size, file.size)
    found = FooterKey(size, zlib.crc32(data))
    if key and key != found:
        raise Misread(0, "The file has changed since the dataset was built.")
    if not is_whole:
        with naming_other_kinds(file, PARQUET):
            raise BadRecord(0, "The file has no Parquet footer: it is cut short, or is not Parquet.")
    footer = _parse(found, b"PAR1" + data)
    _cache.put(file, footer)
    return footer


def open_reader(source: Any, metadata: pq.FileMetaData | None = None) -> pq.ParquetReader:
    # Arrow's own allocator soon returns what is freed, and faults it in again for the next row group.
    reader = pq.ParquetReader(memory_pool=pa.system_memory_pool())
    reader.open(
        source,
        metadata=metadata,
        # Pages are streamed, so that memory stays flat however large a row group is.
        pre_buffer=False,
        buffer_size=_PAGE_BUFFER_BYTES,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # nanoseconds end in 2262, and Spark's "never" is 9999
    )
    return reader


def footer_ranges(file: File, key: FooterKey) -> list[tuple[int, int]]:
    """The bytes that `read_footer` would have to fetch."""
    return [] if _cache.get(file, key) else [(file.size - key.size, file.size)]


def column_chunks(file: File, footer: Footer, leaves: list[int]) -> dict[int, list[pq.ColumnChunkMetaData]]:
    """The entries of these columns, by the number of each row group that has rows.

    A look at a damaged entry aborts the process, so Arrow's reader goes first: it checks every entry
    that it is going to need, and then gets no further, as its file is a closed stand-in.
    """
    numbers = [number for number, group in enumerate(footer.groups) if group.num_rows]
    blank = pa.BufferReader(mmap.mmap(-1, file.size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    reader = pq.ParquetReader()
    reader.open(blank, metadata=footer.metadata, pre_buffer=True)
    blank.close()
    try:
        with suppress(pa.ArrowInvalid):
            reader.read_row_groups(numbers, leaves, use_threads=False)
    except OSError as error:
        raise BadRecord(0, f"The Parquet footer is damaged: {error}") from None
    chunks = {number: list(map(footer.groups[number].column, leaves)) for number in numbers}
    kinds = [footer.metadata.schema.column(leaf).physical_type for leaf in leaves]
    if any([chunk.physical_type for chunk in own] != kinds for own in chunks.values()):
        raise BadRecord(0, "The Parquet footer is damaged: its types disagree.")
    return chunks


def _parse(key: FooterKey, data: bytes) -> Footer:
    """Apart from reading, so that a failed read is never taken for a damaged file."""
    try:
        data = _ARROW_SCHEMA.sub(_with_ray_types_renamed, data)
        reader = open_reader(pa.BufferReader(data))
        metadata, schema = reader.metadata, reader.schema_arrow
        schema.names  # noqa: B018 (a damaged name fails to decode)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadRecord(0, f"The Parquet footer is damaged: {error}") from None
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    counts = [group.num_rows for group in groups]
    if min(counts, default=0) < 0 or sum(counts) != metadata.num_rows:
        raise BadRecord(0, "The Parquet footer is damaged: its row counts disagree.")
    if any(group.num_columns != metadata.num_columns for group in groups):
        raise BadRecord(0, "The Parquet footer is damaged: its column counts disagree.")
    return Footer(key, data, metadata, schema, groups)


def _with_ray_types_renamed(match: re.Match[bytes]) -> bytes:
    """Once Ray Data is imported, Arrow hands it these types, and it refuses or unpickles their old metadata.

    Arrow has no option against that. The new names are as long as the old, so no offset moves.
    """
    renamed = base64.b64decode(match[2]).replace(b"ray.data.arrow_", RAY_PREFIX.encode())
    return match[1] + base64.b64encode(renamed)


class _Cache:
    """Each row group is a read of its own, which must not fetch and parse the footer again."""

    def __init__(self) -> None:
        self._footers: OrderedDict[tuple[File, FooterKey], Footer] = OrderedDict()
        self._bytes = 0
        self._lock = Lock()

    def get(self, file: File, key: FooterKey) -> Footer | None:
        with self._lock:
            if footer := self._footers.get((file, key)):
                self._footers.move_to_end((file, key))
            return footer

    def put(self, file: File, footer: Footer) -> None:
        with self._lock:
            if self._footers.setdefault((file, footer.key), footer) is footer:
                self._bytes += footer.key.size
            while self._bytes > CACHE_BYTES and len(self._footers) > 1:
                self._bytes -= self._footers.popitem(last=False)[1].key.size


_cache = _Cache()
