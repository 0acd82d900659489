"""Sources with random access to files: the rows of an array, windows of tokens, and whole files."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distinput.errors import DataError
from distinput.formats.io import local
from distinput.formats.io.files import File, read_all
from distinput.formats.tokens import TokenFile
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Concrete, Rows, Table
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.columns import Index, as_array, inverse
from distinput.pipeline.core.gathers import ScatteredGather
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context, Size, describe_spec
from distinput.pipeline.core.origins import Failure, Loss, Origins, Place
from distinput.pipeline.ops.sources import Indexable, place_of
from distinput.ragged import offsets_of
from distinput.spec import ArraySpec

_NAMED_FILES = 32  # A checkpoint lists this many files; a digest stands for all.
_REQUESTS_AT_ONCE = 512  # several times what is in flight, since the last ones are waited for
_BYTES_AT_ONCE = 32 << 20
_MAPPED_ROWS = 4  # Fewer rows of one file are quicker to read than to map.


def identify_files(source: str, paths: Sequence[str], sizes: Sequence[int]) -> dict[str, Any]:
    """For a checkpoint. Names are taken below the common folder, so that the data may move."""
    root = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (`commonpath` would rewrite a URL)
    listing = [[path[root:], size] for path, size in zip(paths, sizes, strict=True)]
    digest = hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
    return {"source": source, "count": len(listing), "digest": digest, "files": listing[:_NAMED_FILES]}


@dataclass(frozen=True, eq=False)
class IndexedFiles(Indexable):
    files: tuple[File, ...]

    name: ClassVar[str]
    reads_files: ClassVar[bool] = True

    def at_once(self, meter: Meter) -> int:
        """Enough rows to keep many requests in flight."""
        return self._at_once

    def describe(self) -> str:
        return f"{self.name}({self._names})"

    def identity(self) -> Any:
        return self._identity

    def _failure(self, file: File, error: OSError) -> Failure:
        return Failure(self.name, error, Place((), file.path), None, Loss.UNKNOWN)

    @property
    def _names(self) -> str:
        return os.path.basename(self.files[0].path) if len(self.files) == 1 else f"{len(self.files)} files"

    @property
    def _row_bytes(self) -> int:
        return sum(file.size for file in self.files) // len(self.files)

    @cached_property
    def _at_once(self) -> int:
        if all(file.is_local for file in self.files):
            return 1
        return min(_BYTES_AT_ONCE // (self._row_bytes + 1) + 1, _REQUESTS_AT_ONCE)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return identify_files(
            self.name, [file.path for file in self.files], [file.size for file in self.files]
        )


@dataclass(frozen=True, eq=False)
class Npy(IndexedFiles):
    """One local file, which is mapped by each process that reads it."""

    _mapping: local.Reopened[np.ndarray] = field(default_factory=local.Reopened)

    name = "from_npy"

    @property
    def array(self) -> np.ndarray:
        (file,) = self.files
        local.check(file, os.stat(file.path))
        try:
            return self._mapping.get(lambda: np.asarray(np.lib.format.open_memmap(file.path, mode="r")))
        except (ValueError, EOFError) as error:
            raise DataError(f"from_npy cannot map {file.path}: {error}", file=file.path) from error

    def place(self, context: Context) -> Place:
        return place_of(context, 0, self.files[0].path)

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        try:
            array = self.array
        except OSError as error:
            return Rows([self._failure(self.files[0], error)] * len(index), origins, failed=True)
        if array.dtype.kind in "SU":
            return Table(columns.gather(array, index).astype(object), range(len(index)), origins)
        return Table(array, index, origins)

    def describe(self) -> str:
        return self.identity()

    def identity(self) -> Any:
        return f"{self.name}({self._names}, {self.size} x {describe_spec(self.spec)})"

    @cached_property
    def spec(self) -> Nest:
        dtype = self.array.dtype
        return ArraySpec(self.array.shape[1:], np.dtype(object) if dtype.kind in "SU" else dtype)

    @cached_property
    def size(self) -> Size:
        return len(self.array)


@dataclass(frozen=True, eq=False)
class WholeFiles(IndexedFiles):
    labels: np.ndarray | None

    name = "from_files"

    @classmethod
    def labelled(cls, files: Sequence[File]) -> WholeFiles:
        """A file's class is the first folder below the one that was listed, or else the folder it is in."""
        parts = [file.path.partition("::")[0].rsplit("/", max(file.depth, 1) + 1) for file in files]
        roots = {each[0] for each, file in zip(parts, files, strict=True) if file.depth}
        # What lies beside the folders of classes, such as a list of them, belongs to none.
        kept = [at for at, file in enumerate(files) if file.depth or "/".join(parts[at][:2]) not in roots]
        ranks = {name: rank for rank, name in enumerate(sorted({parts[at][1] for at in kept}))}
        return cls(tuple(files[at] for at in kept), np.array([ranks[parts[at][1]] for at in kept], np.int64))

    def place(self, context: Context) -> Place:
        return place_of(context, 0, None, self._path_of)

    def load_first(self, index: Index, origins: Origins, caller: Caller, limit: Limit) -> Concrete:
        rows = as_array(index)
        fitting = int(self._sizes[rows].cumsum().searchsorted(limit.nbytes, "right"))
        rows = rows[: max(fitting, limit.least, self._at_once)]
        origins = origins.take(slice(len(rows)))
        files = [self.files[row] for row in rows.tolist()]
        with caller.context.meter.stage(self.name):
            contents = read_all([(file, 0, file.size) for file in files])
        data = {"path": columns.objects([file.path for file in files]), "bytes": columns.objects(contents)}
        if self.labels is not None:
            data["label"] = self.labels[rows]
        failures = {
            at: self._failure(files[at], each)
            for at, each in enumerate(contents)
            if isinstance(each, OSError)
        }
        return _with_failures(Table(data, range(len(rows)), origins), failures)

    def identity(self) -> Any:
        return self._identity | {"settings": {"labels": self.labels is not None}}

    def _path_of(self, row: int) -> str:
        return self.files[row].path

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([file.size for file in self.files])

    @cached_property
    def spec(self) -> Nest:
        spec = dict.fromkeys(["path", "bytes"], ArraySpec((), np.dtype(object)))
        return spec if self.labels is None else spec | {"label": ArraySpec((), self.labels.dtype)}

    @cached_property
    def size(self) -> Size:
        return len(self.files)


@dataclass(frozen=True, eq=False)
class Tokens(IndexedFiles):
    parts: tuple[TokenFile, ...]  # one for each file
    length: int
    stride: int

    name = "from_tokens"

    def place(self, context: Context) -> Place:
        return place_of(context, 0, None, self._locate)

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        rows = as_array(index)
        order = rows.argsort()
        windows = np.empty((len(rows), self.length), self.spec.dtype)
        with meter.stage(self.name):
            failures = self._fill(windows, rows[order])
        table = Table(windows, inverse(order), origins)
        return _with_failures(table, {int(order[at]): failure for at, failure in failures.items()})

    def gathers(self, index: Index) -> Nest:
        rows = as_array(index)
        numbers = self._firsts.searchsorted(rows, "right") - 1
        order, counts = columns.grouped(numbers, len(self.parts))
        if len(used := counts.nonzero()[0].tolist()) * _MAPPED_ROWS > len(rows):
            return None
        picks = []
        for number, places in zip(used, np.split(order, counts[used].cumsum()[:-1]), strict=True):
            if not self.parts[number].file.is_local or self.parts[number].dtype != self.spec.dtype:
                return None
            try:
                picks.append((self._mapped(number), rows[places] - self._firsts[number], places))
            except OSError:  # `load` puts a failure in each row's place.
                return None
        return ScatteredGather(picks, index)

    def describe(self) -> str:
        stride = "" if self.stride == self.length else f", stride={self.stride}"
        return f"{self.name}({self._names}, {self.length}{stride})"

    def identity(self) -> Any:
        settings = {"length": self.length, "stride": self.stride, "dtype": self.spec.dtype.name}
        return self._identity | {"settings": settings}

    def _fill(self, windows: np.ndarray, rows: np.ndarray) -> dict[int, Failure]:
        """Copy in the windows `rows`, which rise. Returns the failures of those that cannot be read."""
        numbers = self._firsts.searchsorted(rows, "right") - 1
        rows = rows - self._firsts[numbers]
        failures: dict[int, Failure] = {}
        runs: list[tuple[TokenFile, int, int]] = []  # of neighbouring windows, each for one read
        for start, stop in _runs(np.diff(numbers) != 0, 0, len(rows)):
            part = self.parts[number := numbers[start]]
            if not part.file.is_local or stop - start < _MAPPED_ROWS:
                gaps = np.diff(rows[start:stop]) * self.stride > self.length
                runs += [(part, *run) for run in _runs(gaps, start, stop)]
                continue
            try:
                self._copy(self._mapped(number), rows[start:stop], windows[start:stop])
            except OSError as error:
                failures |= dict.fromkeys(range(start, stop), self._failure(part.file, error))
        ranges = [self._byte_range(part, int(rows[start]), int(rows[stop - 1])) for part, start, stop in runs]
        for (part, start, stop), data in zip(runs, read_all(ranges), strict=True):
            if isinstance(data, OSError):
                failures |= dict.fromkeys(range(start, stop), self._failure(part.file, data))
            elif stop - start == 1:
                windows[start] = np.frombuffer(data, part.dtype)
            else:
                read = self._windows(np.frombuffer(data, part.dtype))
                self._copy(read, rows[start:stop] - rows[start], windows[start:stop])
        return failures

    def _byte_range(self, part: TokenFile, first: int, last: int) -> tuple[File, int, int]:
        start, stop = first * self.stride, last * self.stride + self.length
        return part.file, part.offset + start * part.dtype.itemsize, part.offset + stop * part.dtype.itemsize

    def _mapped(self, number: int) -> np.ndarray:
        part = self.parts[number]
        local.check(part.file, os.stat(part.file.path))
        return self._mappings[number].get(partial(self._map, part))

    def _map(self, part: TokenFile) -> np.ndarray:
        return self._windows(np.memmap(part.file.path, part.dtype, "r", part.offset, (part.count,)))

    def _windows(self, tokens: np.ndarray) -> np.ndarray:
        return sliding_window_view(tokens, self.length)[:: self.stride]

    @staticmethod
    def _copy(source: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        if source.dtype == out.dtype:
            columns.gather(source, rows, out)
        else:
            out[...] = source[rows]

    def _locate(self, row: int) -> str:
        number = int(self._firsts.searchsorted(row, "right")) - 1
        return f"{self.files[number].path}, token {(row - int(self._firsts[number])) * self.stride}"

    @property
    def _row_bytes(self) -> int:
        return self.length * self.spec.dtype.itemsize

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The number of each file's first window."""
        return offsets_of([max((part.count - self.length) // self.stride + 1, 0) for part in self.parts])

    @cached_property
    def _mappings(self) -> list[local.Reopened[np.ndarray]]:
        return [local.Reopened() for _ in self.parts]

    @cached_property
    def spec(self) -> Nest:
        dtype = np.result_type(*{part.dtype for part in self.parts})
        if dtype.kind not in "iu":
            raise ValueError(
                "No integer type holds the tokens of all files: some are uint64, and some signed."
            )
        return ArraySpec((self.length,), dtype)

    @cached_property
    def size(self) -> Size:
        return int(self._firsts[-1])


def _runs(breaks: np.ndarray, start: int, stop: int) -> list[tuple[int, int]]:
    """`start:stop`, cut after each place where `breaks` is true."""
    return list(pairwise([start, *(breaks.nonzero()[0] + start + 1).tolist(), stop])) if start < stop else []


def _with_failures(table: Table, failures: dict[int, Failure]) -> Concrete:
    if not failures:
        return table
    items = [failures.get(at, element) for at, element in enumerate(table.elements())]
    return Rows(items, table.origins, failed=True)
