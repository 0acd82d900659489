"""pyarrow's filters, applied to partitions, to row groups and to rows."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from distinput.formats.parquet_footer import Footer

Partition = Mapping[str, pa.Scalar]


class Filter:
    def __init__(self, filters: Any):
        try:
            self._expression = pq.filters_to_expression(filters)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"filters must be a pyarrow expression, or a list such as [('day', '>=', 5)]: {error}"
            ) from None
        self.setting = str(filters) if isinstance(filters, ds.Expression) else _spelled(filters)

    def reads(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that the filter may read. An expression tells its fields only in print."""
        text = re.sub(r'"(?:[^"\\]|\\.)*"', "", str(self._expression))
        return [name for name in names if '"' in name or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]

    def keeps_partition(self, partition: Partition, schema: pa.Schema) -> bool:
        """`schema` need only be that of some file."""
        fragment, schema = _fragment(b"", partition, schema)
        try:
            found = ds.FileSystemDataset([fragment], schema, fragment.format).get_fragments(self._expression)
            return next(found, None) is not None
        except pa.ArrowException:  # it names a column that `schema` lacks
            return True

    def row_groups(self, footer: Footer, partition: Partition) -> Iterable[int]:
        """The numbers of those whose statistics allow a match."""
        fragment, schema = _fragment(footer.data, partition, footer.schema)
        try:
            return [group.id for group in fragment.subset(self._expression, schema).row_groups]
        except pa.ArrowException, OSError:  # it names a column that the file lacks
            return range(len(footer.groups))

    def rows(self, batch: pa.RecordBatch) -> np.ndarray:
        """The numbers of those that match."""
        table = ds.dataset(batch).to_table(columns={"match": self._expression}, use_threads=False)
        if table["match"].type != pa.bool_():
            raise ValueError(f"It gives {table['match'].type}, not true or false.")
        return np.flatnonzero(table["match"].fill_null(False).to_numpy())


def _fragment(data: bytes, partition: Partition, schema: pa.Schema) -> tuple[Any, pa.Schema]:
    partition = {key: value for key, value in partition.items() if key not in schema.names}
    facts = [
        ds.field(key) == value if value.is_valid else ds.field(key).is_null()
        for key, value in partition.items()
    ]
    known = reduce(and_, facts, ds.scalar(True))
    fragment = ds.ParquetFileFormat().make_fragment(pa.py_buffer(data), partition_expression=known)
    return fragment, pa.schema([*schema, *((key, value.type) for key, value in partition.items())])


def _spelled(value: Any) -> Any:
    """The same in every process, which the order of a set is not."""
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return list(map(_spelled, value)) if isinstance(value, list | tuple | np.ndarray) else str(value)
