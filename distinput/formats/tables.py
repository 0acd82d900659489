"""What the table formats share: their column arguments, and one schema for all files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from distinput.errors import DataError
from distinput.formats.arrow import fill_scalar, is_list, spec_of_schema, stored_type
from distinput.formats.base import BadRecord, Format
from distinput.formats.io.files import File
from distinput.nest import Nest

T = TypeVar("T")

SAMPLE_FILES = 8
_REMOTE_THREADS = 32


class TableFormat(Format):
    def __init__(self, columns: Any, dtypes: Any, fill: Any):
        self.columns = None if columns is None else check_names("columns", columns)
        self.dtypes = {name: _arrow_type(name, kind) for name, kind in _by_column("dtypes", dtypes).items()}
        self.fill = _by_column("fill", fill)
        self.schema: pa.Schema | None = None  # stays None if every file is empty

    def spec(self) -> Nest:
        return None if self.schema is None else spec_of_schema(self.schema)

    def settings(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "dtypes": {name: str(kind) for name, kind in self.dtypes.items()},
            "fill": {name: repr(value) for name, value in self.fill.items()},
        }

    def _check_columns(self, found: Sequence[str], expected: Sequence[str], position: int = 0) -> None:
        """A file must have each expected column once and, unless `columns` chose among them, no other."""
        missing = [name for name in expected if name not in found]
        extra = [name for name in found if name not in expected]
        repeated = [name for name in expected if found.count(name) > 1]
        if missing:
            raise BadRecord(position, f"Column {missing[0]!r} is missing. The file has {list(found)}.")
        if repeated:
            raise BadRecord(position, f"More than one column is named {repeated[0]!r}.")
        if extra and self.columns is None:
            raise BadRecord(
                position,
                f"Column {extra[0]!r} is not in the first file. Pass columns= to choose shared ones.",
            )

    def _settle(self, types: Mapping[str, pa.DataType]) -> None:
        """Fix the schema, and check that `dtypes` and `fill` fit it."""
        self.schema = pa.schema(types.items())
        if not self.spec():
            raise BadRecord(0, "The file has no columns.")
        parts = [part for name, kind in types.items() for part in _parts(name, stored_type(kind))]
        names = list(dict(parts))
        for name in [*self.dtypes, *self.fill]:
            if name not in names:
                raise BadRecord(0, f"dtypes or fill names {name!r}, but the columns read are {names}.")
        for name, value in self.fill.items():
            kinds = [kind for part, kind in parts if part == name]
            try:
                fits = value is None or any(fill_scalar(value, kind) is not None for kind in kinds)
            except (pa.ArrowException, OverflowError):
                fits = False
            if not fits:
                raise BadRecord(0, f"The fill value {value!r} does not fit column {name!r} ({kinds[0]}).")

    @contextmanager
    def _blaming(self, file: File) -> Iterator[None]:
        try:
            yield
        except BadRecord as error:
            raise DataError(
                f"{self.name}: {file.path}, {self.locate(file, error.position)}: {error}"
            ) from None
        except OSError as error:
            raise DataError(f"{self.name}: {file.path}: {error}") from error


def spread(files: Sequence[File]) -> list[File]:
    """A few files to sample, evenly from the first to the last."""
    files = [file for file in files if file.size]
    picks = np.linspace(0, len(files) - 1, min(len(files), SAMPLE_FILES)).round().astype(int)
    return [files[index] for index in picks]


def for_each_file(look: Callable[[File], T], files: Sequence[File]) -> Iterator[T]:
    """`look(file)` for each file, in order. Remote ones are looked at together, as each mostly waits."""
    if all(file.is_local for file in files):
        yield from map(look, files)
    else:
        with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
            yield from pool.map(look, files)


def check_names(argument: str, names: Any) -> list[str]:
    is_sequence = isinstance(names, Iterable) and not isinstance(names, str | set | frozenset)
    listed = list(names) if is_sequence else [None]
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{argument} must be a list of column names, not {names!r}.")
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"{argument} must name at least one column, and none twice: {listed}.")
    return list(map(str, listed))


def _by_column(argument: str, values: Any) -> dict[str, Any]:
    if values is not None and not (isinstance(values, Mapping) and all(isinstance(k, str) for k in values)):
        raise TypeError(f"{argument} must be a dict keyed by column name, not {values!r}.")
    return dict(values or {})


def _arrow_type(name: str, kind: Any) -> pa.DataType:
    if isinstance(kind, pa.DataType):
        return kind
    try:
        dtype = np.dtype(str if kind == "string" else kind)
        if dtype.kind in "OUT":
            return pa.string()
        if dtype.kind in "biufSM" and kind is not None:
            return pa.from_numpy_dtype(dtype)
    except (TypeError, pa.ArrowException):
        pass
    raise ValueError(
        f"dtypes[{name!r}] must be str, bytes, bool, a number type or a datetime64 with a unit, not {kind!r}."
    )


def _parts(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """A column and all that is nested in it, under the names that `fill` and `dtypes` use."""
    yield name, kind
    if is_list(kind):
        yield from _parts(name, kind.value_type)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _parts(f"{name}.{field.name}", field.type)
