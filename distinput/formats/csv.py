"""CSV and other delimited text: a dict for each row."""

import codecs
import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from distinput.errors import check_int
from distinput.formats import csv_cells
from distinput.formats.base import PROBE_BYTES, BadRecord, Misread, Records, suppress_damage
from distinput.formats.csv_quotes import QUOTE_HINT, Quotes
from distinput.formats.io.files import File
from distinput.formats.isolate import isolate
from distinput.formats.lines import MAX_RECORD_BYTES, Chunk, LineFormat, decode, line_ends
from distinput.formats.tables import TableFormat, check_names, for_each_file, spread

SAMPLE_BYTES = 8 << 20
MAX_BAD_SAMPLE_ROWS = 100
MAX_KEPT_HEADERS = 256
_DELIMITERS = ",;\t|"
_TITLE_HINT = "If a title is above the header, pass skip_lines=."
_NAMES_HINT = "To name the columns yourself, pass header=[names] and skip_lines=1."
_HEADER_HINT = "If the file has no header, pass header=False or header=[names]."


class Header(NamedTuple):
    names: list[str]
    text: bytes  # without its line end; empty if the file has no header
    position: int
    body: int  # where the rows begin
    padded: frozenset[str] = frozenset()  # names with spaces around them, as their cells then have

    @property
    def columns(self) -> list[str]:
        """Without the empty names at the end, which a spreadsheet's unused columns make."""
        return self.names[: max((at + 1 for at, name in enumerate(self.names) if name), default=0)]


class CsvFormat(TableFormat, LineFormat):
    name = "from_csv"

    def __init__(
        self,
        columns: Any = None,
        *,
        dtypes: Any = None,
        fill: Any = None,
        delimiter: str | None = None,
        header: Any = None,
        skip_lines: int = 0,
        quote: str | None = '"',
        trust_quotes: bool = False,
        null_values: Any = None,
        encoding: str = "utf-8",
    ):
        TableFormat.__init__(self, columns, dtypes, fill)
        LineFormat.__init__(self, encoding)
        if any(map(pa.types.is_nested, self.dtypes.values())):
            raise ValueError("A CSV cell holds one value, so dtypes cannot have lists or structs.")
        self.quote = _check_mark("quote", quote)
        self.delimiter = _check_mark("delimiter", delimiter) or ""  # `prepare` finds one that was not given
        if self.delimiter == self.quote:
            raise ValueError(f"delimiter and quote must differ, but both are {quote!r}.")
        self.header = header is None or (
            header if isinstance(header, bool) else check_names("header", header)
        )
        self.skip_lines = check_int("skip_lines", skip_lines, 0)
        self.trust_quotes = trust_quotes
        self.null_values = csv_cells.check_null_values(null_values)
        self.aligns_exactly = quote is None
        # Whoever names a column has seen the header.
        self._doubts_header = header is None and not (self.columns or self.dtypes or self.fill)
        self._doubts_quotes = False
        self._has_quoted_lines = False
        self._inferred: dict[str, pa.DataType] = {}
        self._headers: dict[File, Header | None] = {}  # each range of a file needs its header

    def settings(self) -> dict[str, Any]:
        layout: dict[str, Any] = {
            "delimiter": self.delimiter,
            "header": self.header,
            "skip_lines": self.skip_lines,
        }
        # Checkpoints from before these arguments existed must match their defaults.
        layout |= {} if self.quote == '"' else {"quote": self.quote}
        layout |= {"null_values": self.null_values} if self.null_values else {}
        return {**super().settings(), **layout, "encoding": self.encoding}

    def prepare(self, files: tuple[File, ...]) -> None:
        LineFormat.prepare(self, files)
        for first in files:
            with self._blaming(first):
                self.delimiter = self.delimiter or self._guess_delimiter(first)
                # A file of one column has only its name to show that it is tab-separated.
                self._doubts_quotes = not self.trust_quotes and (self.delimiter == "\t" or _is_tsv(first))
                if self.delimiter and (header := self._header(first)):
                    self._infer_schema(header, spread(files))
                    return

    def align(self, file: File, byte: int) -> int:
        if not 0 < byte < file.size or self.schema is None:
            return 0 if byte <= 0 else file.size
        if self.quote is None:
            return self._line_end(file, byte)
        # A stretch without quotes proves nothing, so past `reach` it is taken to be outside any field.
        # The reader of the range before the cut finds out if that was wrong.
        reach = MAX_RECORD_BYTES if self._has_quoted_lines else min(max(file.size >> 7, 1 << 14), 1 << 20)
        with suppress(BadRecord):  # the reader meets it too, and reports it
            header, back = self._header(file), PROBE_BYTES
            while header:
                if (end := self._end_seen_from(file, byte, back, header.body, reach)) is not None:
                    return end
                back = min(back * 8, reach + PROBE_BYTES) if back <= reach else back * 8
        return file.size

    def guess(self, file: File, byte: int) -> int:
        return self.align(file, byte) if self._has_quoted_lines else self._line_end(file, byte)

    def boundary(self, file: File, byte: int) -> int:
        if self.quote is None or self.schema is None or not 0 < byte < file.size:
            return self.align(file, byte)
        with suppress(BadRecord):  # the reader meets it too, and reports it
            if header := self._header(file):
                for chunk in self._chunks(file, header.body, None, self._record_ends):
                    if chunk.positions[-1] >= byte:
                        return int(chunk.positions[np.searchsorted(chunk.positions, byte)])
        return file.size

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        if self.schema is not None and start != stop and (header := self._header(file)):
            self._check_columns(header.columns, self.schema.names, header.position)
            for chunk in self._rows(file, max(start, header.body), stop):
                yield from isolate(partial(self._convert, header, self.schema, chunk), chunk.positions)

    def _line_end(self, file: File, byte: int) -> int:
        """The first from `byte` on, below the header."""
        if byte <= 0:
            return 0
        with suppress(BadRecord):  # the reader meets it too, and reports it
            if self.schema is not None and (header := self._header(file)):
                return max(header.body, LineFormat.align(self, file, byte))
        return file.size

    def _end_seen_from(self, file: File, byte: int, back: int, body: int, reach: int) -> int | None:
        """The first record boundary from `byte` on, unless that depends on more than `back` bytes before."""
        if byte <= body:
            return body
        start = body if byte - back <= body else LineFormat.align(self, file, byte - back)
        if start >= byte and start != body:
            return None
        guesses: set[int | None] = {None} if start == body else {None, -1}  # no quote is open, or one is
        for chunk in self._chunks(file, start, None, block_bytes=min(back + PROBE_BYTES, 1 << 17)):
            readings = [Quotes(chunk.data, self.delimiter, self.quote, opened, reach) for opened in guesses]
            all_ends = [reading.record_ends() + chunk.offset for reading in readings]
            answers = {next(iter(ends[ends >= byte].tolist()), None) for ends in all_ends}
            if answers != {None}:
                return answers.pop() if len(answers) == 1 else None
            guesses = {reading.still_open() for reading in readings}
        return file.size

    def _rows(self, file: File, start: int, stop: int | None, **options: int) -> Iterator[Chunk]:
        blank = f" \t\r\n{self.delimiter}".encode()
        for chunk in self._chunks(file, start, stop, self._record_ends, **options):
            if len((rows := chunk.without_blanks(blank)).ends):
                yield rows

    def _record_ends(self, data: bytes) -> np.ndarray:
        return (
            Quotes(data, self.delimiter, self.quote).record_ends()
            if self._has_quotes(data)
            else line_ends(data)
        )

    def _has_quotes(self, data: bytes) -> bool:
        return self.quote is not None and self.quote.encode() in data

    def _top(self, file: File) -> int | None:
        """Where the lines to skip end, or `None` if nothing follows them."""
        left = self.skip_lines
        if not left:
            return 0
        for chunk in self._chunks(file, 0, None, block_bytes=PROBE_BYTES):
            if left < len(chunk.positions):
                return int(chunk.positions[left])
            left -= len(chunk.positions)
        return None

    def _guess_delimiter(self, file: File) -> str:
        """The one delimiter that the first line has. Empty if the file has no line."""
        top = self._top(file)
        chunks = () if top is None else self._chunks(file, top, None, block_bytes=4 * PROBE_BYTES)
        data = next((chunk.data for chunk in chunks if chunk.data.strip()), b"")
        if self.quote:
            data = re.sub("{0}[^{0}]*({0}|$)".format(re.escape(self.quote)).encode(), b"_", data)
        lines = [line for line in data.split(b"\n") if line.strip()]
        if not lines:
            return ""
        counts = {mark: np.array([line.count(mark.encode()) for line in lines]) for mark in _DELIMITERS}
        found = [mark for mark in _DELIMITERS if counts[mark][0]]
        if len(found) > 1:
            found = [mark for mark in found if (counts[mark] == counts[mark][0]).mean() > 0.9] or found
        if len(found) > 1:
            raise BadRecord(top or 0, f"The delimiter could be any of {found}. Pass delimiter=.")
        for mark in _DELIMITERS if not found else ():
            if 2 * np.count_nonzero(counts[mark]) >= len(lines):
                raise BadRecord(
                    top or 0,
                    f"The first line has one field, but those below have {mark!r}. {_TITLE_HINT} "
                    "If there is one column, pass a delimiter= that the file does not use.",
                )
        return found[0] if found else ","

    def _header(self, file: File) -> Header | None:
        if (header := self._headers.get(file)) is None:
            if len(self._headers) >= MAX_KEPT_HEADERS:
                self._headers.clear()
            header = self._headers[file] = self._read_header(file)
        return header

    def _read_header(self, file: File) -> Header | None:
        top = self._top(file)
        chunk = None if top is None else next(self._rows(file, top, None, block_bytes=PROBE_BYTES), None)
        if chunk is None:
            return None
        text, position = chunk.joined(0, 1), int(chunk.positions[0])
        try:
            if "\0" in decode(text) and self.header is True:
                raise ValueError(
                    "The header has NUL bytes. If the file is UTF-16, pass encoding='utf-16-le'."
                )
            written = self._split(text)
        except ValueError as error:
            raise BadRecord(position, str(error)) from None
        names = [name.strip() for name in written]
        if self.header is False:
            return Header([f"f{index}" for index in range(len(names))], b"", position, position)
        if self.header is not True and names != self.header:
            return Header(self.header, b"", position, position)
        body = chunk.offset + int(chunk.ends[0])
        return Header(names, text.rstrip(b"\r\n"), position, body, frozenset(names) - frozenset(written))

    def _split(self, record: bytes) -> list[str]:
        Quotes(record, self.delimiter, self.quote).check()
        return self._arrow_table(record, None).column_names

    def _check_columns(self, found: Sequence[str], expected: Sequence[str], position: int = 0) -> None:
        """A file must have each expected column once and, unless `columns` chose among them, no other."""
        if missing := [name for name in expected if name not in found]:
            cause = f"The columns {missing} are missing. The file has {list(found)}."
            # Then the first file may have no header either, and skipping this one would not mend that.
            if self._doubts_header and len(found) == len(expected) <= 2 * len(missing):
                raise Misread(position, f"{cause} {_HEADER_HINT}")
            raise BadRecord(position, cause)
        if repeated := [name for name in dict.fromkeys(expected) if found.count(name) > 1]:
            raise BadRecord(
                position,
                f"More than one column is named {' or '.join(map(repr, repeated))}. "
                f"{_NAMES_HINT} {_HEADER_HINT}",
            )
        if self.columns is None and (extra := [name for name in found if name not in expected]):
            raise BadRecord(
                position,
                f"The columns {extra} are not in the first file. Pass columns= to choose shared ones.",
            )

    def _infer_schema(self, header: Header, files: list[File]) -> None:
        names = self.columns or header.columns
        if self.columns is None and (not names or "" in names[1:]):
            cause = f"A column has no name in {header.names}. {_TITLE_HINT} {_NAMES_HINT}"
            raise BadRecord(header.position, cause)
        self._check_columns(header.columns, names, header.position)
        sample = self._sample_all(files, names)
        columns = {name: csv_cells.Sample(sample[name]) for name in names if name not in self.dtypes}
        if self._doubts_header and csv_cells.looks_like_data(columns):
            raise BadRecord(
                header.position,
                f"The first line looks like a row: {reprlib.repr(header.names)}. {_HEADER_HINT} "
                "If it is the header, pass header=True.",
            )
        try:
            csv_cells.check_unambiguous(columns)
        except ValueError as error:
            raise BadRecord(header.position, str(error)) from None
        self._inferred = {name: column.kind for name, column in columns.items()}
        types = self._inferred | self.dtypes
        self._settle(
            {name: types[name] for name in names},
            gaps={name for name, column in columns.items() if column.has_gaps},
            large={name for name, column in columns.items() if column.is_large},
        )

    def _sample_all(self, files: list[File], names: list[str]) -> pa.Table:
        """Bad rows are reported when they are read, unless no row is good: then an argument is wrong."""
        budget = SAMPLE_BYTES // len(files)
        samples = for_each_file(
            lambda file: [(file, part) for part in self._sample(file, names, budget)], files
        )
        found = list(chain.from_iterable(samples))
        tables = [part for _, part in found if not isinstance(part, BadRecord)]
        if found and not tables:
            with self._blaming(found[0][0]):
                raise found[0][1]
        return pa.concat_tables([pa.table(dict.fromkeys(names, pa.array([], pa.string()))), *tables])

    def _sample(self, file: File, names: list[str], budget: int) -> Iterator[pa.Table | BadRecord]:
        """The first rows, as text."""
        bad_rows = 0
        with self._blaming(file), suppress_damage():
            if header := self._header(file):
                self._check_columns(header.columns, names)
                for chunk in self._rows(file, header.body, None):
                    if chunk.data.count(b"\n") > len(self._record_ends(chunk.data)):
                        self._has_quoted_lines, self._look_back = True, PROBE_BYTES + 1
                    for part in isolate(partial(self._cells, header, names, chunk), chunk.positions):
                        if isinstance(part, Records):
                            yield part.data
                        elif self._doubts_quotes and QUOTE_HINT in part.cause:
                            raise Misread(part.position, part.cause)
                        elif (bad_rows := bad_rows + 1) > MAX_BAD_SAMPLE_ROWS:
                            return
                        else:
                            yield part
                    if chunk.offset + len(chunk.data) >= budget:
                        return

    def _convert(self, header: Header, schema: pa.Schema, chunk: Chunk, first: int, stop: int) -> Any:
        cells = self._cells(header, schema.names, chunk, first, stop)
        arrays = [
            csv_cells.convert(name, column.chunk(0), kind, self._inferred.get(name))
            for name, column, kind in zip(schema.names, cells.columns, schema.types, strict=True)
        ]
        return self._data_of(pa.record_batch(arrays, schema))

    def _cells(self, header: Header, names: list[str], chunk: Chunk, first: int, stop: int) -> pa.Table:
        data = chunk.joined(first, stop)
        if self._has_quotes(data) or b"\r" in data:
            Quotes(data, self.delimiter, self.quote).check()
        if self._doubts_quotes and data.count(b"\n", 0, -1) >= stop - first:
            for row in range(first, stop):
                _check_not_joined(chunk.joined(row, row + 1), len(header.names))
        if len(header.names) > 1 and header.text and header.text in data:
            rows = (chunk.joined(row, row + 1).removeprefix(codecs.BOM_UTF8) for row in range(first, stop))
            if any(row.rstrip(b"\r\n") == header.text for row in rows):
                raise ValueError("The row repeats the header.")
        blanks = [f"\0{at}" for at in range(len(header.columns), len(header.names))]  # names that none has
        unnamed = blanks if self.columns is None else []
        options = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names + unnamed, pa.string()),
            include_columns=names + unnamed,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        try:
            table = self._arrow_table(data, header.columns + blanks, options)
        except pa.ArrowInvalid:
            if stop - first > 1:
                raise
            decode(data)
            raise ValueError(
                f"The row has {len(self._split(data))} fields and the header {len(header.names)}, "
                f"split at {self.delimiter!r}. {_TITLE_HINT} {_NAMES_HINT}"
            ) from None
        if any(any(table[name].unique().to_pylist()) for name in unnamed):
            raise ValueError(f"The row has a value in a column that has no name. {_TITLE_HINT} {_NAMES_HINT}")
        table = table.select(range(len(names)))
        for name in header.padded.intersection(names):
            table = table.set_column(names.index(name), name, csv_cells.trimmed(table[name]))
        if self.null_values:
            table = pa.table([csv_cells.nulled(cells, self.null_values) for cells in table.columns], names)
        return table

    def _arrow_table(self, data: bytes, names: list[str] | None, options: Any = None) -> pa.Table:
        # The first line end keeps Arrow from dropping a byte-order mark in the middle of a file.
        padded = b"".join((b"\n", data, b"\n"))
        return pyarrow.csv.read_csv(
            pa.BufferReader(padded),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(padded) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter, quote_char=self.quote or False, newlines_in_values=True
            ),
            options,
        )


def _is_tsv(file: File) -> bool:
    return "tsv" in file.path.lower().rpartition("/")[2].split(".")[1:]


def _check_mark(argument: str, mark: Any) -> str | None:
    if not isinstance(mark, str | None):
        raise TypeError(f"{argument} must be a string, not {mark!r}.")
    if mark is not None and not re.fullmatch(r"(?![\r\n])[\x01-\x7f]", mark):
        raise ValueError(f"{argument} must be one ASCII character, and no line end: {mark!r}.")
    return mark


def _check_not_joined(record: bytes, width: int) -> None:
    """Many writers of tab-separated files never quote, so a quotation mark in their text can swallow rows."""
    lines = record.rstrip(b"\r\n").split(b"\n")
    if len(lines) > 1 and lines[0].count(b"\t") == lines[-1].count(b"\t") == width - 1:
        raise ValueError(
            f"Quotes join {len(lines)} lines that may each be a row. {QUOTE_HINT} "
            "If they do enclose a field, pass trust_quotes=True."
        )
