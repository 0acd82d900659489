"""What the table formats share: their column arguments, and one schema for all files."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from distinput.formats.arrow import (
    ANY,
    GAP,
    ITEMS,
    Unfilled,
    columns_of,
    fill_scalar,
    is_sequence,
    map_scalars,
    parts,
    spec_of_schema,
    spellings,
    stored_type,
)
from distinput.formats.base import BadRecord, Format
from distinput.formats.io.files import File
from distinput.nest import Nest, map_leaves, unzip

SAMPLE_FILES = 8
_REMOTE_THREADS = 32


class TableFormat(Format):
    def __init__(self, columns: Any, dtypes: Any, fill: Any):
        self.columns = None if columns is None else check_names("columns", columns)
        self.dtypes = {name: _arrow_type(name, kind) for name, kind in _by_column("dtypes", dtypes).items()}
        self.fill = _by_column("fill", fill)
        self.schema: pa.Schema | None = None  # stays None if every file is empty
        self._late_gaps: dict[str, Any] = {}  # the fill for nulls that `prepare` did not see

    def spec(self) -> Nest:
        return None if self.schema is None else spec_of_schema(self.schema)

    def ragged(self) -> Nest:
        if not self.schema:
            return None if self.schema is None else True  # JSON values that are not objects
        spec = spec_of_schema(self.schema)
        marks = map_leaves(lambda leaf: leaf.shape[:1] == (None,), spec)
        return marks | {field.name: True for field in self.schema if field.type == ANY}

    def settings(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "dtypes": {name: str(kind) for name, kind in self.dtypes.items()},
            "fill": {name: repr(value) for name, value in self.fill.items()},
        }

    def _settle(
        self, types: Mapping[str, pa.DataType], gaps: Collection[str], large: Collection[str]
    ) -> None:
        """Fix the schema, and check that `dtypes` and `fill` fit it.

        `gaps` names the parts that are known to have nulls, and `large` those that a float would round.
        """
        found = {part: kind for name in types for part, kind in parts(name, stored_type(types[name]))}
        self._check_arguments(found)
        # Only a float has a value for a gap.
        whole = [
            part
            for part, kind in found.items()
            if (pa.types.is_integer(kind) or pa.types.is_boolean(kind)) and not self._is_given(part)
        ]
        if rounded := [spellings(part)[1] for part in whole if part in gaps and part in large]:
            raise BadRecord(
                0,
                f"The columns {rounded} have gaps, and integers that a float would round. "
                f"Pass a value for the gaps, such as fill={dict.fromkeys(rounded, 0)}.",
            )
        floats = set(whole).intersection(gaps)

        def widened(part: str, kind: pa.DataType) -> pa.DataType:
            return pa.float64() if part in floats else kind

        self.schema = pa.schema((name, map_scalars(widened, name, kind)) for name, kind in types.items())
        self._late_gaps = {
            part: GAP for part in whole if not (ITEMS in part or part in gaps or part in large)
        }

    def _is_given(self, part: str) -> bool:
        """Whether `dtypes` states the type of a part that is a scalar, or `fill` its nulls."""
        names = spellings(part)
        is_stated = any(f"{names[0]}.".startswith(f"{name}.") for name in self.dtypes)
        return is_stated or any(
            not (value is None or is_sequence(value)) for value in map(self.fill.get, names)
        )

    def _check_arguments(self, found: Mapping[str, pa.DataType]) -> None:
        names = list(dict.fromkeys(spellings(part)[0] for part in found))
        if unknown := [name for name in self.dtypes if name not in names]:
            raise BadRecord(0, f"dtypes names {unknown}, but the columns read are {names}.")
        for name, value in self.fill.items():
            kinds = [kind for part, kind in found.items() if name in spellings(part)]
            if not kinds:
                raise BadRecord(0, f"fill names {name!r}, but the columns read are {names}.")
            try:
                fits = value is None or any(
                    kind == ANY or fill_scalar(value, kind) is not None for kind in kinds
                )
            except pa.ArrowException, OverflowError:
                fits = False
            if not fits:
                raise BadRecord(0, f"The fill value {value!r} does not fit column {name!r} ({kinds[0]}).")

    def _data_of(self, table: pa.RecordBatch) -> list[Nest] | Nest:
        """Columns, or rows if a gap shows late: its NaN must not change the dtype of the rows beside it."""
        try:
            return columns_of(table, self.fill)
        except Unfilled:
            return list(unzip(iter, columns_of(table, self.fill | self._late_gaps)))


def spread(files: Sequence[File], count: int = SAMPLE_FILES) -> list[File]:
    """A few files to sample, evenly from the first to the last."""
    files = [file for file in files if file.size]
    picks = np.linspace(0, len(files) - 1, min(len(files), count)).round().astype(int)
    return [files[index] for index in picks]


def for_each_file[T](look: Callable[[File], T], files: Sequence[File]) -> Iterator[T]:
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
    except TypeError, pa.ArrowException:
        pass
    raise ValueError(
        f"dtypes[{name!r}] must be str, bytes, bool, a number type or a datetime64 with a unit, not {kind!r}."
    )
