"""The types of CSV cells: choosing one for a column of text, and converting to it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distinput.formats.base import MAX_EXACT_FLOAT

_NULLS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "NaN", "nan", "\\N"])
_NUMERIC_SHARE = 0.95
_STRAY_SHARE = 0.8  # of numbers, in a short column with one word
_LIKE_SHARE = 0.01  # of cells that must be like a column's name, for that to pass for a cell
_FEW_CELLS = 20
_MAX_MARKS = 3
_MARK = r"[?.*_\-\x{2013}\x{2014}]+"
_SHEET_ERROR = "#[A-Z/0]+[!?]"
_BOOLEAN = "(?i:true|false)"
_YEAR = r"(19|20)\d\d"
_WHOLE = r"(0|[1-9]\d*)"
_INTEGER = rf"-?{_WHOLE}"
_FLOAT = rf"[+-]?(({_WHOLE}(\.\d*)?|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))"
_COMMA_NUMBER = r"-?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)?|-?\d{1,3}(,\d{3})+(\.\d+)?"
_NUMBER = rf"[+-]?\d+|{_FLOAT}|{_COMMA_NUMBER}"
# What cells often are, and the names of columns seldom: sentences and phrases, and what a program makes.
_PROSE_FORMS = r"(?s:.*)[.!?\x{3002}\x{ff01}\x{ff1f}]", r"(\S+\s+){3}(?s:.+)"
_MADE_FORMS = (
    r"\w+://\S+",  # a URL
    r"\S+@\S+\.\w+",  # a mail address
    r"\d+[-/.]\d+[-/.]\d+\b.*|\d+-\d+-\d+T.*",  # a date
    r"[[:xdigit:]-]{16,}",  # a hash or a UUID
)


class Sample:
    """What the first cells of a column show.

    `kind` is the narrowest type that loses nothing: ids such as 007, +49 or 10**30 stay text.
    """

    def __init__(self, cells: pa.ChunkedArray):
        counted = cells.value_counts()
        values = trimmed(counted.field("values"), _NULLS)
        self._values = values.drop_null()
        self._counts = counted.field("counts").filter(values.is_valid()).to_numpy()
        self.has_gaps = values.null_count > 0
        self.is_large = False
        self.comma_number: str | None = None  # such as 1,234
        self.placeholders: list[str] = []  # words among numbers, which may stand for a missing value
        self.kind = self._infer() if len(self._values) else pa.string()

    def could_hold(self, cell: str) -> bool | None:
        """Whether `cell` is like the others, or `None` if the column cannot tell."""
        if pa.scalar(cell) in _NULLS or _all_match(pa.array([cell]), _MARK):
            return None
        if self.kind != pa.string():
            return bool(re.fullmatch(_BOOLEAN if self.kind == pa.bool_() else _NUMBER, cell))
        if self._has_label(cell) or self._has_form_of(cell):
            return True
        if any(_all_match(self._values, form) for form in _MADE_FORMS) and len(self._values):
            return False
        if self._counts.sum() < _FEW_CELLS:
            return None
        # Where every label recurs, so would that of a first row. Nor would it be the only prose.
        is_odd = any(not _matches(self._values, form).any() for form in _forms_of(cell, _PROSE_FORMS))
        return False if is_odd or self._counts.min() > 1 else None

    def _has_label(self, cell: str) -> bool:
        """A list of words may well have the word that heads it, so a rare one counts only among labels."""
        count, total = self._counts[_mask(pc.equal(self._values, cell))].sum(), self._counts.sum()
        are_labels = (self._counts == 1).sum() < _LIKE_SHARE * total
        return bool(count > (0 if are_labels else _LIKE_SHARE * total))

    def _has_form_of(self, cell: str) -> bool:
        forms = _forms_of(cell, _PROSE_FORMS + _MADE_FORMS)
        forms += [rf".*\{suffix}" for suffix in re.findall(r"\.[a-zA-Z0-9]{2,4}$", cell)]  # a file name
        forms += [f"{folder}.*" for folder in re.findall(r"^[a-zA-Z0-9_]*/", cell)]  # a path
        if any(_matches(self._values, form).sum() > len(self._values) / 2 for form in forms):
            return True
        # The same text with other digits, as numbered things have.
        pattern = re.sub("[0-9]+", "0", cell)
        if "0" not in pattern:
            return False
        is_like = _mask(pc.equal(pc.replace_substring_regex(self._values, "[0-9]+", "0"), pattern))
        return bool(self._counts[is_like].sum() > _LIKE_SHARE * self._counts.sum())

    def has_years(self) -> bool:
        return len(self._values) > 0 and _matches(self._values, _YEAR).mean() > 0.5

    def _infer(self) -> pa.DataType:
        if _all_match(self._values, _BOOLEAN):
            return pa.bool_()
        is_number = _matches(self._values, _NUMBER)
        if not is_number.any():
            return pa.string()
        words, word_count = self._values.filter(~is_number), self._counts[~is_number].sum()
        share = 1 - word_count / self._counts.sum()
        are_marks = 0 < len(words) <= _MAX_MARKS and _all_match(words, _MARK)
        is_alone = word_count == 1 and share >= _STRAY_SHARE
        is_stray = share < _NUMERIC_SHARE and (is_alone or _all_match(words, _SHEET_ERROR))
        # A few words among many numbers, such as #DIV/0!, are bad rows; they do not make the column text.
        if share < _NUMERIC_SHARE and not (are_marks or is_stray):
            return pa.string()
        kind = self._number_type(self._values.filter(is_number))
        if kind != pa.string() and (are_marks or is_stray):
            self.placeholders = words.to_pylist()
        return kind

    def _number_type(self, numbers: pa.Array) -> pa.DataType:
        if _all_match(numbers, r"[+-]?\d+"):
            for kind in (pa.int64(), pa.uint64()) if _all_match(numbers, _INTEGER) else ():
                with suppress(pa.ArrowInvalid):
                    ends = pc.min_max(numbers.cast(kind)).as_py().values()
                    self.is_large = max(map(abs, ends)) > MAX_EXACT_FLOAT
                    return kind
        elif _all_match(numbers, _FLOAT):
            return pa.float64()
        elif _all_match(numbers, f"{_FLOAT}|{_COMMA_NUMBER}"):
            self.comma_number = numbers.filter(pc.match_substring(numbers, ","))[0].as_py()
        return pa.string()


def check_unambiguous(columns: Mapping[str, Sample]) -> None:
    causes = []
    if commas := {name: column.comma_number for name, column in columns.items() if column.comma_number}:
        causes.append(
            f"A comma may mark decimals or thousands in numbers such as {commas}. "
            f"Pass dtypes={_as_text(commas)} and convert them in a map."
        )
    if strays := {name: column.placeholders for name, column in columns.items() if column.placeholders}:
        words = sorted({word for found in strays.values() for word in found})
        causes.append(
            f"The columns {list(strays)} have {words} among their numbers. If that means a missing value, "
            f"pass null_values={words}. If they are text, pass dtypes={_as_text(strays)}."
        )
    if causes:
        raise ValueError(" ".join(causes))


def looks_like_data(columns: Mapping[str, Sample]) -> bool:
    """Whether the columns' names are like their cells. Unnamed columns are often saved as 0, 1, 2..."""
    numbers = [name for name in columns if re.fullmatch(_NUMBER, name)]
    words = [name for name in columns if name and name not in numbers]
    is_count = numbers == list(map(str, range(len(numbers)))) and len(numbers) > 2 * bool(words)
    are_years = len(numbers) > 1 and all(
        re.fullmatch(_YEAR, name) and not columns[name].has_years() for name in numbers
    )
    if is_count or (are_years and words):
        return False
    verdicts = {column.could_hold(name) for name, column in columns.items()}
    return not words or (True in verdicts and False not in verdicts)


def check_null_values(words: Any) -> list[str]:
    listed = [words] if isinstance(words, str) else () if words is None else words
    if not (isinstance(listed, list | tuple | set) and all(isinstance(word, str) for word in listed)):
        raise TypeError(f"null_values must be a list of strings, not {words!r}.")
    return sorted({word.strip() for word in listed})


def nulled(cells: pa.ChunkedArray, words: list[str]) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(words)), None, cells)


def convert(name: str, cells: pa.Array, kind: pa.DataType, inferred: pa.DataType | None) -> pa.Array:
    """`inferred` is what the sample showed, which gaps may have widened. `None` if `kind` was stated."""
    if inferred is None or inferred == kind:
        return _parse(name, cells, kind, inferred is not None)
    if pa.types.is_boolean(inferred):
        return _parse(name, cells, inferred, True).cast(kind)
    values = _parse(name, cells, kind, True)
    suspects = cells.filter(pc.greater_equal(pc.abs(values), float(MAX_EXACT_FLOAT))).to_pylist()
    if rounded := [cell for cell in suspects if cell.strip(" -").isdigit() and int(cell) != float(cell)]:
        raise ValueError(
            f"Column {name!r} has gaps, and a float would round {rounded[0]}. Pass fill={{{name!r}: 0}}."
        )
    return values


def _parse(name: str, cells: pa.Array, kind: pa.DataType, is_inferred: bool) -> pa.Array:
    if kind == cells.type or pa.types.is_binary(kind):
        return cells.cast(kind)
    try:
        values = cells.cast(kind)
        is_clean = not (pa.types.is_floating(kind) and pc.any(pc.is_nan(values)).as_py())
    except pa.ArrowInvalid:
        is_clean = False
    try:
        if not is_clean:
            cells = trimmed(cells, _NULLS)
            values = cells.cast(kind)
        if not (is_inferred and pa.types.is_integer(kind) and _has_leading_zero(cells)):
            return values
    except pa.ArrowInvalid:
        pass
    origin = ", judging by the first rows" if is_inferred else ""
    raise ValueError(
        f"Column {name!r} is {kind}{origin}, but has {cells[0].as_py()!r}. "
        f"If that means a missing value, pass null_values=[{cells[0].as_py()!r}]. "
        f"If the value is right, pass a wider type, such as dtypes={{{name!r}: float}} or str."
    )


def trimmed(cells: pa.Array, nulls: pa.Array = _NULLS[:1]) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, nulls), None, cells)


def _has_leading_zero(cells: pa.Array) -> bool:
    suspects = cells.filter(pc.starts_with(cells, "0"))
    return len(suspects) > 0 and pc.max(pc.binary_length(suspects)).as_py() > 1


def _forms_of(cell: str, forms: tuple[str, ...]) -> list[str]:
    return [form for form in forms if _all_match(pa.array([cell]), form)]


def _matches(values: pa.Array, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(values, f"^({pattern})$"))


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def _all_match(values: pa.Array, pattern: str) -> bool:
    # The first value settles most columns.
    return all(_matches(part, pattern).all() for part in (values[:1], values))


def _as_text(names: Mapping[str, Any]) -> str:
    return "{" + ", ".join(f"{name!r}: str" for name in names) + "}"
