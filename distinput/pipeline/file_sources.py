"""The methods of `Dataset` that read files."""

import os
from collections.abc import Sequence
from typing import Any, Self

from distinput.errors import check_int
from distinput.formats.base import Format
from distinput.formats.io.files import find_files
from distinput.pipeline.core.node import Node
from distinput.pipeline.ops import sources
from distinput.pipeline.ops.file_source import FileRecords, Files

Storage = dict[str, Any] | None


class FileSources:
    def __init__(self, plan: Node):
        self.plan = plan

    @classmethod
    def from_npy(cls, path: str | os.PathLike[str]) -> Self:
        """The rows of a local `.npy` file, memory-mapped."""
        files = find_files(path, None)
        if len(files) > 1 or not files[0].is_local:
            raise ValueError("from_npy maps one local file. Join several with concatenate.")
        source = sources.Npy(files[0].path)
        if not source.array.ndim:
            raise ValueError(f"{source.path} holds a scalar, which has no rows.")
        return cls(source)

    @classmethod
    def list_files(cls, files: Any, *, storage_options: Storage = None) -> Self:
        """The paths, in order."""
        return cls(Files(files=find_files(files, None, storage_options)))

    @classmethod
    def from_text(
        cls,
        files: Any,
        *,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        interleave: int | None = None,
        storage_options: Storage = None,
    ) -> Self:
        """Lines, as `str` without their line ends."""
        from distinput.formats.text import TextFormat

        return cls._read(TextFormat(encoding), files, compression, interleave, storage_options)

    @classmethod
    def from_csv(
        cls,
        files: Any,
        columns: Sequence[str] | None = None,
        *,
        dtypes: dict[str, Any] | None = None,
        fill: dict[str, Any] | None = None,
        delimiter: str | None = None,
        header: bool | Sequence[str] = True,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        interleave: int | None = None,
        storage_options: Storage = None,
    ) -> Self:
        """Rows, as dicts."""
        from distinput.formats.csv import CsvFormat

        csv = CsvFormat(
            columns,
            dtypes=dtypes,
            fill=fill,
            delimiter=delimiter,
            header=header,
            skip_lines=skip_lines,
            encoding=encoding,
        )
        return cls._read(csv, files, compression, interleave, storage_options)

    @classmethod
    def from_jsonl(
        cls,
        files: Any,
        columns: Sequence[str] | None = None,
        *,
        dtypes: dict[str, Any] | None = None,
        fill: dict[str, Any] | None = None,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        interleave: int | None = None,
        storage_options: Storage = None,
    ) -> Self:
        """One JSON object a line, as dicts."""
        from distinput.formats.jsonl import JsonlFormat

        jsonl = JsonlFormat(columns, dtypes=dtypes, fill=fill, encoding=encoding)
        return cls._read(jsonl, files, compression, interleave, storage_options)

    @classmethod
    def from_parquet(
        cls,
        files: Any,
        columns: Sequence[str] | None = None,
        *,
        fill: dict[str, Any] | None = None,
        interleave: int | None = None,
        storage_options: Storage = None,
    ) -> Self:
        """Rows, as dicts."""
        from distinput.formats.parquet import ParquetFormat

        return cls._read(ParquetFormat(columns, fill=fill), files, None, interleave, storage_options)

    @classmethod
    def from_tfrecord(
        cls,
        files: Any,
        features: dict[str, Any] | None = None,
        compression: str | None = "infer",
        *,
        interleave: int | None = None,
        storage_options: Storage = None,
    ) -> Self:
        """Records as `bytes` or, given `features`, each parsed as a `tf.train.Example` into a dict."""
        from distinput.formats.tfrecord import TFRecordFormat

        return cls._read(TFRecordFormat(features), files, compression, interleave, storage_options)

    @classmethod
    def from_tar(
        cls,
        files: Any,
        *,
        compression: str | None = "infer",
        interleave: int | None = None,
        storage_options: Storage = None,
    ) -> Self:
        """WebDataset samples: `{"__key__": str, extension: bytes}`."""
        from distinput.formats.tar import TarFormat

        return cls._read(TarFormat(), files, compression, interleave, storage_options)

    @classmethod
    def _read(
        cls,
        format: Format,
        files: Any,
        compression: str | None,
        interleave: int | None,
        storage_options: Storage,
    ) -> Self:
        if interleave is not None:
            interleave = check_int("interleave", interleave, 1)
        found = find_files(files, compression, storage_options)
        format.prepare(found)
        return cls(FileRecords(files=found, format=format, interleave=interleave))
