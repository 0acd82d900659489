"""JSON Lines: a dict for each line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from distinput.formats.arrow import columns_of, is_list
from distinput.formats.base import BadRecord, Records
from distinput.formats.files import File
from distinput.formats.isolate import isolate
from distinput.formats.lines import Chunk, LineFormat, decode
from distinput.formats.tables import TableFormat, spread

SAMPLE_BYTES = 2 << 20
_BLANK = b" \t\r\n"
_FAMILIES = {bool: pa.bool_(), str: pa.string(), int: "number", float: "number", list: "list", dict: "object"}


class JsonlFormat(TableFormat, LineFormat):
    name = "from_jsonl"

    def __init__(self, columns: Any = None, *, dtypes: Any = None, fill: Any = None, encoding: str = "utf-8"):
        TableFormat.__init__(self, columns, dtypes, fill)
        LineFormat.__init__(self, encoding)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "encoding": self.encoding}

    def prepare(self, files: tuple[File, ...]) -> None:
        picked = spread(files)
        samples = [(file, rows) for file in picked if (rows := self._sample(file, len(picked)))]
        samples = samples or next(([(file, rows)] for file in files if (rows := self._sample(file, 1))), [])
        if not samples:
            for file in files:
                with self._blaming(file):
                    for problem in self.read(file, 0, None):  # without a schema, every record is bad
                        assert isinstance(problem, BadRecord)
                        raise problem
            return
        rows = [row for _, rows in samples for row in rows]
        names = self.columns or list(dict.fromkeys(chain(*rows, (n for n in self.dtypes if "." not in n))))
        for file, sample in samples:
            with self._blaming(file):
                self._check_keys(sample, names, [rows for _, rows in samples])
        with self._blaming(samples[0][0]):
            self._settle({name: self._infer(name, [row.get(name) for row in rows]) for name in names})

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        for chunk in self._chunks(file, start, stop):
            rows = chunk.without_blanks(_BLANK)
            yield from isolate(partial(self._convert, rows), rows.positions)

    def _sample(self, file: File, file_count: int) -> list[dict[str, Any]]:
        """The first objects. What is wrong with the file is reported when it is read."""
        rows = []
        with self._blaming(file), suppress(BadRecord):
            for chunk in self._chunks(file, 0, None, block_bytes=SAMPLE_BYTES // file_count):
                for line in chunk.data.split(b"\n"):
                    with suppress(ValueError):
                        rows.append(_parse_object(line))
                break
        return [row for row in rows if row]

    def _check_keys(self, sample: list[Any], names: list[str], samples: list[list[Any]]) -> None:
        """A key that is in no file, or always in one file and never in another, is likely a mistake."""
        present = set(chain(*sample))
        for name in names:
            if name not in present and name not in self.dtypes and name not in self.fill:
                shares = [np.mean([name in row for row in rows]) for rows in samples]
                if max(shares) in (0, 1):
                    raise BadRecord(
                        0,
                        f"Column {name!r} is missing from the first lines, which have {sorted(present)}. "
                        "If it may be absent, name it in dtypes= or fill=.",
                    )

    def _infer(self, name: str, values: list[Any]) -> pa.DataType:
        """The type of most values; the others will be bad records."""
        stated = self.dtypes.get(name)
        if stated is not None and pa.types.is_nested(stated):
            return stated
        families: Counter[Any] = Counter()
        for kind, count in Counter(map(type, values)).items():
            if kind in _FAMILIES:
                families[_FAMILIES[kind]] += count
        family = max(families, key=families.__getitem__, default=None)
        if family == "list":
            return pa.list_(
                self._infer(name, [item for cell in values if type(cell) is list for item in cell])
            )
        if stated is not None:
            return stated
        if family == "object":
            cells = [cell for cell in values if type(cell) is dict]
            keys = dict.fromkeys(chain(*cells))
            return pa.struct(
                {key: self._infer(f"{name}.{key}", [cell.get(key) for cell in cells]) for key in keys}
            )
        if family == "number":
            return _number_type(name, [value for value in values if type(value) in (int, float)])
        if family is None and self.fill.get(name) is not None:
            return self._infer(name, [np.asarray(self.fill[name]).tolist()])
        return pa.string() if family is None else family

    def _convert(self, chunk: Chunk, first: int, stop: int) -> Any:
        data = chunk.joined(first, stop)
        try:
            # Arrow ignores line ends. With every line in braces and a row for each, lines and rows match.
            if self.schema is None or not _in_braces(chunk, first, stop):
                raise ValueError("No line near the start of a file is a JSON object with keys.")
            table = self._arrow_table(data, self.schema)
            if len(table) != stop - first:
                raise ValueError("A line has more than one object.")
        except ValueError as error:
            if stop - first > 1:
                raise
            self._check_object(_parse_object(data))
            raise ValueError(re.sub(r" in row \d+$", "", str(error))) from None
        return columns_of(table, self.fill)

    def _arrow_table(self, data: bytes, schema: pa.Schema) -> pa.Table:
        parsed = pa.schema(_parsed_type(pa.struct(schema)))
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                parsed, unexpected_field_behavior="ignore" if self.columns else "error"
            ),
        )
        return table if parsed == schema else table.cast(schema)

    def _check_object(self, row: dict[str, Any]) -> None:
        """Arrow does not say which key it refused, so try them one at a time."""
        fields = {field.name: field for field in self.schema or ()}
        for name, value in row.items():
            if name in fields:
                try:
                    self._arrow_table(json.dumps({name: value}).encode(), pa.schema([fields[name]]))
                except pa.ArrowInvalid:
                    raise ValueError(
                        f"Column {name!r} is {fields[name].type}, but has {json.dumps(value)[:100]}. "
                        "If the value is right, state the column's type in dtypes=."
                    ) from None
            elif self.columns is None:
                raise ValueError(
                    f"Key {name!r} is not in the first lines. Add it to dtypes=, or pass columns=."
                )


def _parsed_type(kind: pa.DataType) -> pa.DataType:
    """What to parse a `kind` as, since Arrow's parser knows fewer types than its casts do."""
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _parsed_type(field.type) for field in kind})
    if is_list(kind):
        return pa.list_(_parsed_type(kind.value_type))
    return pa.string() if pa.types.is_date(kind) else pa.float64() if pa.types.is_float16(kind) else kind


def _parse_object(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(decode(line))
    except (json.JSONDecodeError, RecursionError) as error:
        reason = (
            f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise ValueError(f"The line is not one whole JSON object: {reason}.") from None
    if not isinstance(row, dict):
        raise ValueError(f"The line is a JSON {type(row).__name__}, not an object.")
    return row


def _in_braces(chunk: Chunk, first: int, stop: int) -> bool:
    data, starts, ends = np.frombuffer(chunk.data, np.uint8), chunk.starts[first:stop], chunk.ends[first:stop]
    lasts = ends - 1
    for line_end in b"\n\r":
        lasts -= data[lasts] == line_end
    unusual = (data[starts] != ord("{")) | (data[lasts] != ord("}"))
    lines = (
        chunk.data[start:end].strip(_BLANK) for start, end in zip(starts[unusual], ends[unusual], strict=True)
    )
    return all(line.startswith(b"{") and line.endswith(b"}") for line in lines)


def _number_type(name: str, numbers: list[Any]) -> pa.DataType:
    if float in set(map(type, numbers)):
        return pa.float64()
    low, high = min(numbers), max(numbers)
    if low >= -(1 << 63) and high < 1 << 63:
        return pa.int64()
    if low >= 0 and high < 1 << 64:
        return pa.uint64()
    raise BadRecord(
        0,
        f"Column {name!r} has integers from {low} to {high}, which do not fit in 64 bits. "
        f"To round them, pass dtypes={{{name!r}: float}}.",
    )
