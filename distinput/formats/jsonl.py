"""JSON Lines: a value for each line, or for each item of a file that is one array."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from distinput.formats import json_array
from distinput.formats.arrow import ANY, columns_of, parts
from distinput.formats.base import PROBE_BYTES, BadRecord, Records, suppress_damage
from distinput.formats.framing import describe_record
from distinput.formats.io.files import File
from distinput.formats.isolate import isolate
from distinput.formats.json_array import BLANK
from distinput.formats.json_cells import Conformer, TypeChooser, parsed_type
from distinput.formats.lines import Chunk, LineFormat, decode
from distinput.formats.tables import TableFormat, for_each_file, spread
from distinput.nest import Nest

SAMPLE_BYTES = 2 << 20
PROBED_FILES = 256
_NAN_VALUE = re.compile(rb"NaN\s*[,\]}]")
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\\n]++|\\.)*+"?)|NaN')


class JsonlFormat(TableFormat, LineFormat):
    """Arrow parses a chunk whose lines all fit the schema. Python parses any other, to the same effect."""

    name = "from_jsonl"
    is_json = True

    def __init__(self, columns: Any = None, *, dtypes: Any = None, fill: Any = None, encoding: str = "utf-8"):
        TableFormat.__init__(self, columns, dtypes, fill)
        LineFormat.__init__(self, encoding)
        self._has_arrays = False
        self._required: list[str] = []  # the columns that every file must have
        self._arrow_options: pyarrow.json.ParseOptions | None = None  # stays None if only Python will do

    def spec(self) -> Nest:
        return super().spec() if self.schema and not _has_any(self.schema) else None

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "encoding": self.encoding}

    def prepare(self, files: tuple[File, ...]) -> None:
        LineFormat.prepare(self, files)
        probed = spread(files, PROBED_FILES)
        self._has_arrays = set(for_each_file(self._is_array, probed)) - {None} == {True}
        picked = spread(files)
        sample = partial(self._sample, nbytes=SAMPLE_BYTES // max(1, len(picked)))
        samples = [pair for pair in zip(picked, for_each_file(sample, picked), strict=True) if pair[1]]
        samples = samples or next(([(file, values)] for file in files if (values := sample(file))), [])
        if samples:
            with self._blaming(samples[0][0]):
                self._infer_schema([values for _, values in samples])
        if self._required:
            list(for_each_file(self._check_file, probed))

    def can_cut(self, file: File) -> bool:
        return super().can_cut(file) and not self._has_arrays

    def locate(self, file: File, position: int) -> str:
        if not position or self._array_start(file) is None:
            return super().locate(file, position)
        chunks = self._rows(file, 0, None)
        return describe_record(chain.from_iterable(chunk.positions.tolist() for chunk in chunks), position)

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        if self.schema is None:
            return
        # Only a null in a required column calls for a look at the file's first lines.
        lacked = cache(partial(self._lacked, file))
        for chunk in self._rows(file, start, stop):
            convert = partial(self._convert, chunk, cache(partial(_parse_lines, chunk)), lacked)
            yield from isolate(convert, chunk.positions)

    def _convert(
        self,
        chunk: Chunk,
        lines: Callable[[], list[Any]],
        lacked: Callable[[], list[str]],
        first: int,
        stop: int,
    ) -> Any:
        table = self._parse_table(chunk, first, stop)
        if table is not None and not (any(table[name].null_count for name in self._required) and lacked()):
            with suppress(ValueError):
                return columns_of(table, self.fill)
        return self._conform(lines()[first:stop], lacked)

    def _is_array(self, file: File) -> bool | None:
        """Whether `file` is one array, or has one on each line. `None` if it begins with no array."""
        with self._blaming(file), suppress_damage(), self._open(file) as stream:
            start = json_array.opening(stream)
            return start if start is None else not json_array.has_array_lines(stream, start)
        return None

    def _array_start(self, file: File) -> int | None:
        if self._has_arrays:
            with suppress_damage(), self._open(file) as stream:
                return json_array.opening(stream)
        return None

    def _rows(self, file: File, start: int, stop: int | None, nbytes: int | None = None) -> Iterator[Chunk]:
        if (first := self._array_start(file)) is None:
            chunks = self._chunks(file, start, stop, block_bytes=nbytes)
        elif start != stop:
            start = max(start, first)
            items = self._chunks(file, start, None, json_array.item_ends, block_bytes=nbytes)
            chunks = json_array.as_lines(items, start)
        else:
            return
        for chunk in chunks:
            if len((rows := chunk.without_blanks(BLANK)).ends):
                yield rows

    def _sample(self, file: File, nbytes: int) -> list[Any]:
        """The first values. Damage is reported when the file is read."""
        with self._blaming(file), suppress_damage():
            for chunk in self._rows(file, 0, None, nbytes):
                lines = _parse_lines(chunk)
                values = [line for line in lines if not isinstance(line, ValueError)]
                if isinstance(lines[0], ValueError) and dict not in set(map(type, values)):
                    hint = "Each line must be one JSON value, unless the whole file is one array."
                    return [BadRecord(int(chunk.positions[0]), f"{lines[0]} {hint}")]
                return values
        return []

    def _infer_schema(self, samples: list[list[Any]]) -> None:
        by_file = [[value for value in values if type(value) is dict] for values in samples]
        rows = list(chain.from_iterable(by_file))
        if not rows and isinstance(samples[0][0], BadRecord):
            raise samples[0][0]
        chooser = TypeChooser(self.dtypes, self.fill)
        keys = chooser.keys(rows)
        needed = [name for name in self.columns or () if name not in self.dtypes and name not in self.fill]
        if missing := [name for name in needed if name not in keys]:
            if nested := [name for name in missing if name.partition(".")[0] in keys]:
                raise BadRecord(0, f"columns= names whole keys, not {nested}. Pick their parts in a map.")
            raise BadRecord(0, _lacking(missing, keys))
        # A key that some lines lack may well be absent from the first lines of a file.
        self._required = [
            name for name in needed if any(own and all(name in row for row in own) for own in by_file)
        ]

        def types_of(names: list[str]) -> dict[str, pa.DataType]:
            return {name: chooser.choose(name, [row.get(name) for row in rows]) for name in names}

        self._settle(types_of(self.columns or keys), chooser.gaps, chooser.large)
        assert self.schema is not None
        # A missing boolean is `None`, as in the file.
        self._late_gaps = {name: gap for name, gap in self._late_gaps.items() if name in chooser.integers}
        schema, unknown_keys = self.schema, "error"
        if self.columns and any(map(pa.types.is_struct, _part_types(schema))):
            # Arrow ignores unknown keys at every depth or at none, and those inside a column must be kept.
            others = types_of([key for key in keys if key not in self.columns])
            schema = pa.schema([*schema, *others.items()])
        elif self.columns:
            unknown_keys = "ignore"
        if schema and not _has_any(schema):
            parsed = pa.schema(parsed_type(pa.struct(schema)))
            self._arrow_options = pyarrow.json.ParseOptions(parsed, True, unknown_keys)

    def _check_file(self, file: File) -> None:
        with self._blaming(file):
            if lacked := self._lacked(file):
                raise BadRecord(0, _lacking(lacked))

    def _lacked(self, file: File) -> list[str]:
        """The required columns that none of the first objects of `file` has."""
        lacked, has_objects = self._required, False
        with suppress_damage():
            for chunk in self._rows(file, 0, None, PROBE_BYTES) if lacked else ():
                objects = [line for line in _parse_lines(chunk) if type(line) is dict]
                has_objects |= bool(objects)
                lacked = [name for name in lacked if not any(name in row for row in objects)]
                if not lacked or chunk.offset > SAMPLE_BYTES:
                    break
        return lacked if has_objects else []

    def _parse_table(self, chunk: Chunk, first: int, stop: int) -> pa.Table | None:
        """The lines as a table of the schema, if they all fit it."""
        # Arrow ignores line ends. With every line in braces and a row for each, lines and rows match.
        if self._arrow_options is None or self.schema is None or not _in_braces(chunk, first, stop):
            return None
        data = chunk.joined(first, stop)
        parse = partial(
            pyarrow.json.read_json,
            read_options=pyarrow.json.ReadOptions(use_threads=False, block_size=2 * len(data)),
            parse_options=self._arrow_options,
        )
        with suppress(ValueError):
            if self.columns and not data.isascii():
                decode(data)  # Arrow does not check the text that it ignores
            table = parse(pa.BufferReader(_nan_as_null(data))).select(range(len(self.schema)))
            if len(table) == stop - first:
                return table if table.schema == self.schema else table.cast(self.schema)
        return None

    def _conform(self, values: list[Any], lacked: Callable[[], list[str]]) -> list[Any]:
        for value in values:
            if isinstance(value, ValueError):
                raise ValueError(str(value))
            if self.columns and type(value) is not dict:
                raise ValueError(f"The line is a JSON {type(value).__name__}, so it has no columns.")
            for name in self._required:
                if name not in value and name in lacked():
                    raise ValueError(_lacking(lacked(), list(value)))
        objects = [value for value in values if type(value) is dict]
        conformer = Conformer(self.dtypes, self.fill | self._late_gaps)
        rows = iter(conformer.objects(objects, pa.struct(self.schema), "", self.columns is None))
        return [next(rows) if type(value) is dict else value for value in values]


def _lacking(names: list[str], found: list[str] | None = None) -> str:
    have = "" if found is None else f", which have {found}"
    return (
        f"The columns {names} are missing from the file's first lines{have}. "
        f"If they may be absent, pass fill={dict.fromkeys(names)}."
    )


def _part_types(schema: pa.Schema) -> list[pa.DataType]:
    return [kind for field in schema for _, kind in parts(field.name, field.type)]


def _has_any(schema: pa.Schema) -> bool:
    return ANY in _part_types(schema)


def _parse_lines(chunk: Chunk) -> list[Any]:
    """Each line's value, or a `ValueError` that says why it has none."""
    values: list[Any] = []
    for start, end in zip(chunk.starts.tolist(), chunk.ends.tolist(), strict=True):
        try:  # Files that were joined with `cat` keep their byte-order marks.
            values.append(json.loads(decode(chunk.data[start:end].removeprefix(BOM_UTF8))))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            values.append(ValueError(f"The line is not one JSON value: {cause}."))
        except RecursionError:
            values.append(ValueError("The line is nested too deeply."))
        except ValueError as error:
            values.append(ValueError(str(error)))
    return values


def _nan_as_null(data: bytes) -> bytes:
    """Python writes NaN, though JSON does not have it."""
    is_likely = b"N" in data and _NAN_VALUE.search(data)
    return _STRING_OR_NAN.sub(lambda match: match[1] or b"null", data) if is_likely else data


def _in_braces(chunk: Chunk, first: int, stop: int) -> bool:
    data, starts, ends = np.frombuffer(chunk.data, np.uint8), chunk.starts[first:stop], chunk.ends[first:stop]
    lasts = ends - 1
    for line_end in b"\n\r":
        lasts -= data[lasts] == line_end
    unusual = (data[starts] != ord("{")) | (data[lasts] != ord("}"))
    lines = (
        chunk.data[start:end].strip(BLANK) for start, end in zip(starts[unusual], ends[unusual], strict=True)
    )
    return all(line.startswith(b"{") and line.endswith(b"}") for line in lines)
