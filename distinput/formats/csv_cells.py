"""The types of CSV cells: choosing one for a column of text, and converting to it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NULLS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "NaN", "nan", "\\N"])
_NUMERIC_SHARE = 0.95
_WHOLE = r"(0|[1-9]\d*)"
_INTEGER = rf"-?{_WHOLE}"
_FLOAT = rf"[+-]?(({_WHOLE}(\.\d*)?|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))"
_COMMA_NUMBER = r"-?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)?|-?\d{1,3}(,\d{3})+(\.\d+)?"


def infer_type(name: str, cells: pa.Array) -> pa.DataType:
    """The narrowest type that loses nothing: ids such as 007, +49 or 10**30 stay text."""
    counted = cells.value_counts()
    values = trimmed(counted.field("values"), _NULLS)
    counts = counted.field("counts").filter(values.is_valid()).to_numpy()
    values = values.drop_null()
    if not len(values):
        return pa.string()
    if _all_match(values, "(?i:true|false)"):
        return pa.bool_()
    # A few words among numbers, such as #DIV/0!, are bad rows; they do not turn the column into text.
    is_numeric = pc.match_substring_regex(values, rf"^([+-]?\d+|{_FLOAT}|{_COMMA_NUMBER})$")
    if np.average(is_numeric.to_numpy(zero_copy_only=False), weights=counts) < _NUMERIC_SHARE:
        return pa.string()
    values = values.filter(is_numeric)
    if _all_match(values, r"[+-]?\d+"):
        kinds = (pa.int64(), pa.uint64()) if _all_match(values, _INTEGER) else ()
        return next((kind for kind in kinds if _casts(values, kind)), pa.string())
    if _all_match(values, _FLOAT):
        return pa.float64()
    if _all_match(values, f"{_FLOAT}|{_COMMA_NUMBER}"):
        example = values.filter(pc.match_substring(values, ","))[0].as_py()
        raise ValueError(
            f"Column {name!r} has numbers such as {example!r}, whose comma may mark decimals or thousands. "
            f"Pass dtypes={{{name!r}: str}} and convert them in a map."
        )
    return pa.string()


def looks_like_data(names: list[str]) -> bool:
    """Whether a header is all numbers, other than the 0, 1, 2... that unnamed columns are saved with."""
    return _all_match(pa.array(names), _FLOAT) and names != list(map(str, range(len(names))))


def convert(name: str, cells: pa.Array, kind: pa.DataType, is_inferred: bool) -> pa.Array:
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
        f"If the value is right, pass a wider type, such as dtypes={{{name!r}: float}} or str."
    )


def trimmed(cells: pa.Array, nulls: pa.Array = _NULLS[:1]) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, nulls), None, cells)


def _has_leading_zero(cells: pa.Array) -> bool:
    suspects = cells.filter(pc.starts_with(cells, "0"))
    return len(suspects) > 0 and pc.max(pc.binary_length(suspects)).as_py() > 1


def _all_match(values: pa.Array, pattern: str) -> bool:
    # The first value settles most columns.
    parts = (values[:1], values)
    return all(pc.all(pc.match_substring_regex(part, f"^({pattern})$")).as_py() for part in parts)


def _casts(values: pa.Array, kind: pa.DataType) -> bool:
    try:
        values.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True
