"""Columns that are stored in folder names, as in `year=2024/part-0.parquet`."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from urllib.parse import unquote

import pyarrow as pa

from distinput.formats.io.files import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_values(file: File, whole_path: bool) -> dict[str, str | None]:
    """The keys below the folder or glob that found `file`, or else those anywhere in its path."""
    folders = file.path.split("/")[:-1]
    pairs = (
        folder.partition("=") for folder in (folders if whole_path else folders[len(folders) - file.depth :])
    )
    return {
        unquote(key): None if value == _NULL else unquote(value) for key, sign, value in pairs if key and sign
    }


def partition_types(partitions: Sequence[Mapping[str, str | None]]) -> dict[str, pa.DataType]:
    """For each key that some file has."""
    types = {}
    for key in dict.fromkeys(chain.from_iterable(partitions)):
        known = {partition.get(key) for partition in partitions} - {None}
        is_whole = known and all(_INTEGER.fullmatch(str(value)) for value in known)
        types[key] = pa.int64() if is_whole else pa.string()
    return types


def typed(partition: Mapping[str, str | None], types: Mapping[str, pa.DataType]) -> dict[str, pa.Scalar]:
    return {key: pa.scalar(text, pa.string()).cast(types[key]) for key, text in partition.items()}
