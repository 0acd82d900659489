"""Parquet: a dict for each row. A position is a row number, and files are cut between row groups."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distinput.errors import DataError
from distinput.formats.arrow import Unfilled, fill_example, is_list, is_sequence, is_shaped, parts, spellings
from distinput.formats.base import BadRecord, Records, RowGroup, is_damage, suppress_damage
from distinput.formats.io.files import File
from distinput.formats.isolate import isolate
from distinput.formats.parquet_footer import read_footer
from distinput.formats.parquet_layout import Integers, Layout, survey
from distinput.formats.parquet_rows import expect_rows, read_rows
from distinput.formats.parquet_schema import absent, column_type, conform, select, unify, without_views
from distinput.formats.partitions import partition_types, partition_values, typed
from distinput.formats.tables import TableFormat, for_each_file, spread
from distinput.nest import Nest, unzip

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class _Shard(NamedTuple):
    """What `prepare` learns of a file."""

    layout: Layout
    names: list[str]  # of all its columns
    types: dict[str, pa.DataType]  # of those that are read, or filtered by
    has_rows: bool
    integers: Integers


class ParquetFormat(TableFormat):
    name = "from_parquet"
    aligns_exactly = True

    def __init__(self, columns: Any = None, *, fill: Any = None, filters: Any = None):
        super().__init__(columns, None, fill)
        self.filter = None
        if filters is not None:
            from distinput.formats.parquet_filter import Filter  # a slow import

            self.filter = Filter(filters)
        self._layouts: dict[str, Layout] = {}  # by path, of the files that may have rows to read
        self._damage: dict[str, str] = {}  # by path
        self._filtered = pa.schema([])  # the columns that `filter` reads

    def spec(self) -> Nest:
        return None if self._has_shaped() else super().spec()

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({"filters": self.filter.setting} if self.filter else {})

    def prepare(self, files: tuple[File, ...]) -> None:
        if not (filled := [file for file in files if file.size]):
            return
        with self._blaming(filled[0]):
            first_schema = read_footer(filled[0]).schema
        key_types = partition_types(list(map(self._partitions, filled)))
        if self.filter and key_types:
            keeps = partial(self.filter.keeps_partition, schema=first_schema)
            is_kept = cache(lambda items: keeps(typed(dict(items), key_types)))
            filled = [file for file in filled if is_kept(tuple(self._partitions(file).items()))] or filled[:1]
        by_schema: dict[Any, tuple[File, _Shard]] = {}  # the first file that has each
        integers, unknown = Integers(), []
        shards = for_each_file(partial(self._survey, key_types), filled)
        for file, shard in zip(filled, shards, strict=True):
            if shard:
                self._layouts[file.path] = shard.layout
                integers.update(shard.integers)
                unknown += [file] if shard.integers.unknown else []
                by_schema.setdefault(
                    (shard.has_rows, *shard.names, *map(str, shard.types.values())), (file, shard)
                )
        if not (schemas := list(by_schema.values())):
            raise DataError(f"{self.name}: {filled[0].path}: {self._damage[filled[0].path]}")
        for file in spread(unknown):
            self._sample(file, integers)
        # The writer of a file without rows had nothing to choose its types by.
        self._infer_schema([pair for pair in schemas if pair[1].has_rows] or schemas[:1], integers)

    def can_cut(self, file: File) -> bool:
        return True

    def row_groups(self, file: File) -> list[RowGroup] | None:
        if layout := self._layouts.get(file.path):
            return list(map(RowGroup._make, layout.groups[:, :3].tolist()))
        return None if file.path in self._damage else []

    def pieces(self, file: File) -> float:
        groups = self.row_groups(file)
        return 1 if groups is None else len(groups)  # the reader of a damaged file reports it

    def expect(self, file: File, start: int, stop: int | None) -> object:
        layout = self._layouts.get(file.path)
        return layout and expect_rows(file, layout, start, stop)

    def align(self, file: File, byte: int) -> int:
        if byte <= 0 or file.path not in self._layouts:
            return int(byte >= file.size > 0)  # one range is left, whose reader reports any damage
        groups = read_footer(file, self._layouts[file.path].footer).groups
        sizes = np.array([group.total_byte_size + 1 for group in groups], float)
        middles = (sizes.cumsum() - sizes / 2) / sizes.sum() * file.size
        return sum(group.num_rows for group in groups[: np.searchsorted(middles, byte)])

    def locate(self, file: File, position: int) -> str:
        return f"row {position}"

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        if file.path in self._damage and start != stop:
            raise BadRecord(0, self._damage[file.path])
        constants = self._partitions(file)
        for first, batch in self._batches(file, start, stop):
            positions = np.arange(first, first + len(batch))
            if self.filter:
                try:
                    batch = without_views(batch)
                    matches = self.filter.rows(conform(batch, self._filtered, constants))
                except ValueError as error:
                    raise BadRecord(first, f"filters= cannot be applied. {error}") from None
                if len(matches) < len(batch):
                    batch, positions = batch.take(matches), positions[matches]
            yield from isolate(partial(self._convert, batch, constants), positions)

    def _convert(self, batch: pa.RecordBatch, constants: dict[str, Any], first: int, stop: int) -> Any:
        data = self._data_of(conform(batch.slice(first, stop - first), self.schema, constants))
        # A column holds cells of one shape, but for their length.
        return list(unzip(iter, data)) if isinstance(data, dict) and self._has_shaped() else data

    def _has_shaped(self) -> bool:
        return self.schema is not None and any(map(is_shaped, self.schema.types))

    def _partitions(self, file: File) -> dict[str, str | None]:
        return partition_values(file, whole_path=self.columns is not None)

    def _batches(self, file: File, start: int, stop: int | None) -> Iterator[tuple[int, pa.RecordBatch]]:
        if layout := self._layouts.get(file.path):
            yield from read_rows(file, layout, start, stop, self.block_bytes)

    def _survey(self, key_types: dict[str, pa.DataType], file: File) -> _Shard | None:
        with self._blaming(file):
            try:
                footer = read_footer(file)
                stored = [(field.name, column_type(field)) for field in footer.schema]
                partition = typed(self._partitions(file), key_types)
                found = dict(stored)
                keys = {key: value for key, value in partition.items() if key not in found}
                found |= {key: value.type for key, value in keys.items()}
                chosen = select(
                    found, self._wanted(found) + (self.filter.reads(found) if self.filter else [])
                )
                pick = partial(self.filter.row_groups, partition=keys) if self.filter else None
                layout, integers = survey(file, footer, stored, chosen, pick)
            except (BadRecord, ValueError) as error:
                if not is_damage(error):
                    raise
                self._damage[file.path] = str(error)
                return None
            counts = Counter(footer.schema.names)
            if repeated := [name for name in chosen if counts[name] > 1]:
                raise BadRecord(0, f"More than one column is named {' or '.join(map(repr, repeated))}.")
        for key, value in keys.items():
            if pa.types.is_integer(value.type):
                integers.note(key, not value.is_valid, value.as_py(), value.as_py())
        return _Shard(layout, list(found), chosen, footer.metadata.num_rows > 0, integers)

    def _wanted(self, found: dict[str, pa.DataType]) -> list[str]:
        return self.columns or [name for name in found if not _PANDAS_INDEX.fullmatch(name)]

    def _sample(self, file: File, integers: Integers) -> None:
        """Where a writer kept no statistics, the first rows stand in for them."""
        import pyarrow.compute as pc  # a slow import

        with self._blaming(file), suppress_damage():
            for _, batch in self._batches(file, 0, None):
                table = pa.table(batch)
                while any(map(pa.types.is_struct, table.schema.types)):
                    table = table.flatten()
                for part in integers.unknown.intersection(table.column_names):
                    with suppress(pa.ArrowNotImplementedError):
                        integers.note(part, table[part].null_count, *pc.min_max(table[part]).as_py().values())
                return

    def _infer_schema(self, schemas: Sequence[tuple[File, _Shard]], integers: Integers) -> None:
        first = schemas[0][0]
        try:
            unified = unify([(file.path, shard.types) for file, shard in schemas])
        except ValueError as error:
            raise DataError(f"{self.name}: {error}") from None
        types = select(unified, self._wanted(unified))
        with self._blaming(first):
            named = {name for pair in types.items() for part, _ in parts(*pair) for name in spellings(part)}
            if missing := [name for name in self.columns or () if name not in named]:
                raise BadRecord(0, f"The columns {missing} are missing. The file has {schemas[0][1].names}.")
            if not types:
                raise BadRecord(0, "The file has no columns.")
        for file, shard in schemas:
            nulls = dict(pair for name in types for pair in absent(name, types[name], shard.types.get(name)))
            integers.gaps.update(nulls)
            with self._blaming(file):
                self._check_evolved(shard, [other for _, other in schemas], list(types), nulls)
        with self._blaming(first):
            self._settle(types, integers.gaps, integers.large)
            if self.filter:
                self._filtered = pa.schema(select(unified, self.filter.reads(unified) or list(types)).items())
                try:
                    self.filter.rows(pa.RecordBatch.from_pylist([], self._filtered))
                except (pa.ArrowException, ValueError) as error:
                    cause = str(error).partition("\n")[0]
                    raise BadRecord(
                        0, f"filters= does not fit the columns {schemas[0][1].names}: {cause}"
                    ) from None

    def _check_evolved(
        self, shard: _Shard, shards: list[_Shard], names: list[str], nulls: dict[str, pa.DataType]
    ) -> None:
        """A file may lack a column that was added later, but should not lack one by another name."""
        is_foreign = self.columns is not None or set(shard.names).isdisjoint(shards[0].names)
        lacked = [
            name
            for name in names
            if is_foreign
            and not (name in shard.types or any(f"{key}.".startswith(f"{name}.") for key in self.fill))
            and not any(name in other.types and set(other.names).issuperset(shard.names) for other in shards)
        ]
        if lacked:
            raise BadRecord(
                0,
                f"The columns {lacked} are missing. The file has {shard.names}. "
                f"If they may be absent, pass fill={dict.fromkeys(lacked)}.",
            )
        lists = {
            spellings(part)[0]: fill_example(kind)
            for part, kind in nulls.items()
            if is_list(kind) and not any(is_sequence(self.fill.get(name)) for name in spellings(part))
        }
        if lists:
            raise BadRecord(0, str(Unfilled(lists)))
