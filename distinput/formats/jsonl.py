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

from distinput.formats.arrow import columns_of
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
        for file in () if samples else files:
            if rows := self._sample(file, 1):
                samples = [(file, rows)]
                break
        if not samples:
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
            table = self._parse(data, chunk, first, stop)
        except ValueError as error:
            if stop - first > 1:
                raise
            row = _parse_object(data)
            raise ValueError(self._explain(row, str(error))) from None
        return columns_of(table, self.fill)

    def _parse(self, data: bytes, chunk: Chunk, first: int, stop: int) -> pa.Table:
        # Arrow ignores line ends. With every line in braces and a row for each, lines and rows match.
        if self.schema is None or not _in_braces(chunk, first, stop):
            raise ValueError("The line has no keys, or the lines that were sampled had none.")
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                self.schema, unexpected_field_behavior="ignore" if self.columns else "error"
            ),
        )
        if len(table) != stop - first:
            raise ValueError("A line has more than one object.")
        return table

    def _explain(self, row: dict[str, Any], complaint: str) -> str:
        """Arrow does not say which key it refused, so try them one at a time."""
        for name, value in row.items() if self.schema is not None else ():
            assert self.schema is not None
            if name not in self.schema.names:
                if self.columns is None:
                    return (
                        f"Key {name!r} is not in the first lines. Add it to dtypes=, or choose with columns=."
                    )
                continue
            field = self.schema.field(name)
            behavior = "ignore" if self.columns else "error"
            options = pyarrow.json.ParseOptions(pa.schema([field]), unexpected_field_behavior=behavior)
            with suppress(pa.ArrowInvalid):
                pyarrow.json.read_json(pa.BufferReader(json.dumps({name: value}).encode()), None, options)
                continue
            return (
                f"Column {name!r} is {field.type}, but has {json.dumps(value)[:100]}. "
                f"If the value is right, state the column's type in dtypes=."
            )
        return re.sub(r" in row \d+$", "", complaint)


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
