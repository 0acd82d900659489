"""The methods of `Dataset` that read files."""

import os
from collections.abc import Sequence
from typing import Any, Self

from distinput.errors import check_int
from distinput.formats.base import Format
from distinput.formats.io.files import Listing, find_files, list_files
from distinput.formats.kinds import check_no_pointer
from distinput.formats.tokens import token_files
from distinput.pipeline.core.node import Node
from distinput.pipeline.ops.file_source import FileRecords, Files
from distinput.pipeline.ops.indexed_files import Npy, Tokens, WholeFiles

Storage = dict[str, Any] | None
Folder = str | os.PathLike[str] | None


class FileSources:
    def __init__(self, plan: Node):
        self.plan = plan

    @classmethod
    def from_npy(cls, path: str | os.PathLike[str]) -> Self:
        """The rows of a local `.npy` file, memory-mapped."""
        if "://" in str(path).removeprefix("file://") or len(files := find_files(path, None)) > 1:
            raise ValueError("from_npy maps one local file. Join several with concatenate.")
        check_no_pointer(Npy.name, files)
        source = Npy(files)
        if not source.array.ndim:
            raise ValueError(f"{files[0].path} holds a scalar, which has no rows.")
        _ = source.spec, source.size  # Learnt now, so that a file replaced later fails where it is read.
        return cls(source)

    @classmethod
    def from_tokens(
        cls,
        files: Any,
        length: int,
        *,
        dtype: Any = None,
        stride: int | None = None,
        storage_options: Storage = None,
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """Windows of `length` tokens, one every `stride`, over raw, `.npy` or Megatron files."""
        length = check_int("length", length, 1)
        stride = length if stride is None else check_int("stride", stride, 1)
        found = _find(Tokens.name, files, None, storage_options, cache_dir, cache_bytes).files
        return cls(Tokens(found, tuple(token_files(found, dtype)), length, stride))

    @classmethod
    def from_files(
        cls,
        files: Any,
        *,
        labels: bool = False,
        storage_options: Storage = None,
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """`{"path", "bytes"}` for each file. `labels` adds `"label"`, the rank of its folder's name."""
        if not isinstance(labels, bool):
            raise TypeError(f"labels must be True or False, not {type(labels).__name__}.")
        found = _find(WholeFiles.name, files, None, storage_options, cache_dir, cache_bytes).files
        check_no_pointer(WholeFiles.name, found)
        return cls(WholeFiles.labelled(found) if labels else WholeFiles(found, None))

    @classmethod
    def list_files(cls, files: Any, *, storage_options: Storage = None) -> Self:
        """The paths, in order."""
        return cls(Files(**list_files(files, None, storage_options)._asdict()))

    @classmethod
    def from_text(
        cls,
        files: Any,
        *,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        interleave: int | None = None,
        storage_options: Storage = None,
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """Lines, as `str` without their line ends."""
        from distinput.formats.text import TextFormat

        return cls._read(
            TextFormat(encoding), files, compression, interleave, storage_options, cache_dir, cache_bytes
        )

    @classmethod
    def from_csv(
        cls,
        files: Any,
        columns: Sequence[str] | None = None,
        *,
        dtypes: dict[str, Any] | None = None,
        fill: dict[str, Any] | None = None,
        delimiter: str | None = None,
        header: bool | Sequence[str] | None = None,
        quote: str | None = '"',
        trust_quotes: bool = False,
        null_values: Sequence[str] | None = None,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        compression: str | None = "infer",
        interleave: int | None = None,
        storage_options: Storage = None,
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """Rows, as dicts."""
        from distinput.formats.csv import CsvFormat

        csv = CsvFormat(
            columns,
            dtypes=dtypes,
            fill=fill,
            delimiter=delimiter,
            header=header,
            quote=quote,
            trust_quotes=trust_quotes,
            null_values=null_values,
            skip_lines=skip_lines,
            encoding=encoding,
        )
        return cls._read(csv, files, compression, interleave, storage_options, cache_dir, cache_bytes)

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
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """One JSON value a line, or the items of one array. Objects are dicts."""
        from distinput.formats.jsonl import JsonlFormat

        jsonl = JsonlFormat(columns, dtypes=dtypes, fill=fill, encoding=encoding)
        return cls._read(jsonl, files, compression, interleave, storage_options, cache_dir, cache_bytes)

    @classmethod
    def from_parquet(
        cls,
        files: Any,
        columns: Sequence[str] | None = None,
        *,
        fill: dict[str, Any] | None = None,
        filters: Any = None,
        interleave: int | None = None,
        storage_options: Storage = None,
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """Rows, as dicts."""
        from distinput.formats.parquet import ParquetFormat

        parquet = ParquetFormat(columns, fill=fill, filters=filters)
        return cls._read(
            parquet,
            files,
            None,
            interleave,
            storage_options,
            cache_dir,
            cache_bytes,
        )

    @classmethod
    def from_tfrecord(
        cls,
        files: Any,
        features: dict[str, Any] | None = None,
        compression: str | None = "infer",
        *,
        interleave: int | None = None,
        storage_options: Storage = None,
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """Records as `bytes` or, given `features`, each parsed as a `tf.train.Example` into a dict."""
        from distinput.formats.tfrecord import TFRecordFormat

        return cls._read(
            TFRecordFormat(features), files, compression, interleave, storage_options, cache_dir, cache_bytes
        )

    @classmethod
    def from_tar(
        cls,
        files: Any,
        *,
        compression: str | None = "infer",
        interleave: int | None = None,
        storage_options: Storage = None,
        cache_dir: Folder = None,
        cache_bytes: int | None = None,
    ) -> Self:
        """WebDataset samples: `{"__key__": str, extension: bytes}`."""
        from distinput.formats.tar import TarFormat

        return cls._read(TarFormat(), files, compression, interleave, storage_options, cache_dir, cache_bytes)

    @classmethod
    def _read(
        cls, format: Format, files: Any, compression: str | None, interleave: Any, *storage: Any
    ) -> Self:
        if interleave is not None:
            interleave = check_int("interleave", interleave, 1)
        found = _find(format.name, files, compression, *storage)
        format.prepare(found.files)
        return cls(FileRecords(**found._asdict(), format=format, interleave=interleave))


def _find(
    source: str,
    files: Any,
    compression: str | None,
    storage_options: Storage,
    cache_dir: Folder,
    cache_bytes: int | None,
) -> Listing:
    cache = None
    if cache_dir is not None:
        from distinput.formats.io.disk_cache import DiskCache

        limit = None if cache_bytes is None else check_int("cache_bytes", cache_bytes, 1)
        cache = DiskCache(os.path.abspath(os.path.expanduser(cache_dir)), limit)
    elif cache_bytes is not None:
        raise ValueError("cache_bytes needs a cache_dir.")
    return list_files(files, compression, storage_options, cache, source)
