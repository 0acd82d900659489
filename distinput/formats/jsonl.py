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
from distinput.formats.io.files import File
from distinput.formats.isolate import isolate
from distinput.formats.lines import Chunk, LineFormat, decode
from distinput.formats.tables import TableFormat, spread

SAMPLE_BYTES = 2 << 20
_BLANK = b" \t\r\n"
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\\n]++|\\.)*+"?)|NaN')
_CONSTANTS = {"NaN": None, "Infinity": np.inf, "-Infinity": -np.inf}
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
                self._check_blank(file)
            return
        rows = [row for _, rows in samples for row in rows]
        names = self.columns or self._keys(rows, "")
        for file, sample in samples:
            with self._blaming(file):
                self._check_keys(sample, names, [rows for _, rows in samples])
        with self._blaming(samples[0][0]):
            self._settle({name: self._infer(name, [row.get(name) for row in rows]) for name in names})

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        if self.schema is not None:
            for chunk in self._rows(file, start, stop):
                yield from isolate(partial(self._convert, self.schema, chunk), chunk.positions)

    def _rows(self, file: File, start: int, stop: int | None) -> Iterator[Chunk]:
        return (chunk.without_blanks(_BLANK) for chunk in self._chunks(file, start, stop))

    def _check_blank(self, file: File) -> None:
        """Where no object was found, a file must have nothing at all."""
        with self._blaming(file):
            for chunk in self._rows(file, 0, None):
                if len(chunk.positions):
                    try:
                        _parse_object(chunk.joined(0, 1))
                        cause = "No line near the start is a JSON object with keys."
                    except ValueError as error:
                        cause = str(error)
                    raise BadRecord(int(chunk.positions[0]), cause)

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

    def _keys(self, objects: list[dict[str, Any]], prefix: str) -> list[str]:
        """The keys that were seen, and those that `dtypes` adds at this depth."""
        stated = (name.removeprefix(prefix) for name in self.dtypes if name.startswith(prefix))
        return list(dict.fromkeys(chain(*objects, (key for key in stated if "." not in key))))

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
            keys = self._keys(cells, f"{name}.")
            return pa.struct(
                {key: self._infer(f"{name}.{key}", [cell.get(key) for cell in cells]) for key in keys}
            )
        if family == "number":
            return _number_type(name, [value for value in values if type(value) in (int, float)])
        if family is None and self.fill.get(name) is not None:
            return self._infer(name, [np.asarray(self.fill[name]).tolist()])
        return pa.string() if family is None else family

    def _convert(self, schema: pa.Schema, chunk: Chunk, first: int, stop: int) -> Any:
        parsed = _parsed_type(pa.struct(schema))
        try:
            table = self._parse(pa.schema(parsed), chunk, first, stop)
        except ValueError:
            if stop - first > 1:
                raise
            # Python's parser says what is wrong, and takes what Arrow's cannot, such as a line over 1 MB.
            row = self._conformed("", _parse_object(chunk.joined(first, stop), _unique_keys), parsed)
            table = pa.Table.from_struct_array(pa.array([row], parsed))
        return columns_of(table if table.schema == schema else table.cast(schema), self.fill)

    def _parse(self, schema: pa.Schema, chunk: Chunk, first: int, stop: int) -> pa.Table:
        # Arrow ignores line ends. With every line in braces and a row for each, lines and rows match.
        if not _in_braces(chunk, first, stop):
            raise ValueError("A line is not an object.")
        data = chunk.joined(first, stop)
        unknown_keys = "ignore" if self.columns else "error"
        parse = partial(
            pyarrow.json.read_json,
            read_options=pyarrow.json.ReadOptions(use_threads=False, block_size=2 * len(data)),
            parse_options=pyarrow.json.ParseOptions(schema, unexpected_field_behavior=unknown_keys),
        )
        try:
            table = parse(pa.BufferReader(data))
        except pa.ArrowInvalid:
            if b"NaN" not in data:  # which Python writes, though JSON does not have it
                raise
            table = parse(pa.BufferReader(_STRING_OR_NAN.sub(lambda match: match[1] or b"null", data)))
        if len(table) != stop - first:
            raise ValueError("A line has more than one object.")
        return table

    def _conformed(self, name: str, value: Any, kind: pa.DataType) -> Any:
        """`value`, ready for `pa.array`, which left to itself would coerce it or drop its keys."""
        if type(value) is dict and pa.types.is_struct(kind):
            prefix = name and f"{name}."
            if self.columns is None and (unknown := [key for key in value if key not in kind.names]):
                raise ValueError(
                    f"Key {prefix + unknown[0]!r} is not in the first lines. "
                    "Add it to dtypes=, or pass columns=."
                )
            return {key: self._conformed(prefix + key, value.get(key), kind[key].type) for key in kind.names}
        if type(value) is list and is_list(kind):
            return [self._conformed(name, item, kind.value_type) for item in value]
        if type(value) in (int, float) and pa.types.is_floating(kind):
            return float(str(value))  # by way of text, an integer that is too large becomes infinity
        if value is None or _fits(value, kind):
            return value
        raise ValueError(
            f"Column {name!r} is {kind}, but has {json.dumps(value)[:100]}. "
            "If the value is right, state the column's type in dtypes=."
        )


def _fits(value: Any, kind: pa.DataType) -> bool:
    if type(value) is int and pa.types.is_integer(kind):
        low = -(1 << kind.bit_width - 1) if pa.types.is_signed_integer(kind) else 0
        return low <= value < low + (1 << kind.bit_width)
    return kind == _FAMILIES[type(value)] if type(value) in (bool, str) else False


def _parsed_type(kind: pa.DataType) -> pa.DataType:
    """What to parse a `kind` as: JSON has fewer types than Arrow, whose casts make the rest."""
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _parsed_type(field.type) for field in kind})
    if is_list(kind):
        return pa.list_(_parsed_type(kind.value_type))
    if pa.types.is_floating(kind):
        return pa.float64()
    return kind if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else pa.string()


def _parse_object(line: bytes, object_pairs_hook: Any = None) -> dict[str, Any]:
    try:
        row = json.loads(decode(line), parse_constant=_CONSTANTS.get, object_pairs_hook=object_pairs_hook)
    except json.JSONDecodeError as error:
        cause = f"The line is not one JSON object: {error.msg} at column {error.pos + 1}."
        hint = " If the file is one JSON array, write its items one to a line." if line[:1] == b"[" else ""
        raise ValueError(cause + hint) from None
    except RecursionError:
        raise ValueError("The line is nested too deeply.") from None
    if not isinstance(row, dict):
        raise ValueError(f"The line is a JSON {type(row).__name__}, not an object.")
    return row


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"Key {key!r} is given more than once.")
    return dict(pairs)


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
