"""The types of JSON values: choosing which make columns, and converting parsed values to match them.

A value that does not fit its column stays as it was parsed, unless `dtypes` states the column's type.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from distinput.formats.arrow import ANY, columns_of, fill_scalar, is_list, is_sequence
from distinput.formats.base import MAX_EXACT_FLOAT
from distinput.nest import unzip

_SURROGATE = re.compile("[\ud800-\udfff]")  # Arrow cannot name a column so, and it is kept as a late key is.
_FAMILIES = {bool: pa.bool_(), str: pa.string(), int: "number", float: "number", list: "list", dict: "object"}


class TypeChooser:
    """Numbers, text and lists of numbers make columns. All else is `ANY`, unless an argument names it."""

    def __init__(self, dtypes: Mapping[str, pa.DataType], fill: Mapping[str, Any]):
        self._dtypes, self._fill = dtypes, fill
        self.integers: set[str] = set()  # the columns that hold them
        self.gaps: set[str] = set()  # those of them that have nulls
        self.large: set[str] = set()  # and those that have values which a float would round

    def keys(self, objects: list[dict[str, Any]], prefix: str = "") -> list[str]:
        """The keys that were seen, and those that `dtypes` adds at this depth."""
        stated = (name.removeprefix(prefix) for name in self._dtypes if name.startswith(prefix))
        keys = dict.fromkeys(chain(*objects, (key for key in stated if "." not in key)))
        return [key for key in keys if not _SURROGATE.search(key)]

    def choose(self, name: str, values: list[Any], in_list: bool = False) -> pa.DataType:
        stated, fill = self._dtypes.get(name), self._fill.get(name)
        if stated is not None and types.is_nested(stated):
            return stated
        is_named = name in self._dtypes or (fill is not None and not is_sequence(fill))
        is_asked = (
            in_list
            or is_named
            or any(other.startswith(f"{name}.") for other in chain(self._dtypes, self._fill))
        )
        present = [value for value in values if not _is_null(value)]
        families = Counter(_FAMILIES[type(value)] for value in present)
        if len(families) > 1 and not is_asked:
            return ANY
        family = max(families, key=families.__getitem__, default=None)
        present = [value for value in present if _FAMILIES[type(value)] is family]
        if family == "list":
            items = list(chain.from_iterable(present))
            kinds = set(map(type, items)) - {NoneType}
            if not (is_asked or kinds == {bool} or (kinds and kinds <= {int, float})):
                return ANY
            is_whole = kinds == {int} and stated is None  # token ids, which are too many to look at singly
            item = _number_type(items) if is_whole else self.choose(name, items, True)
            return ANY if item == ANY else pa.list_(item)
        if stated is not None:
            return stated
        if family == "object":
            return self._struct(name, values, in_list) if is_asked else ANY
        if family == "number":
            kind = _number_type(present)
            if types.is_integer(kind) and not in_list:
                self._note_integers(name, present, any(map(_is_null, values)))
            return kind
        if family is None and fill is not None:
            return self.choose(name, [np.asarray(fill).tolist()], in_list)
        return pa.string() if family is None else family

    def _struct(self, name: str, values: list[Any], in_list: bool) -> pa.DataType:
        cells = [value if type(value) is dict else {} for value in values]
        fields = {
            key: self.choose(f"{name}.{key}", [cell.get(key) for cell in cells], in_list)
            for key in self.keys(cells, f"{name}.")
        }
        return pa.struct(fields) if fields and not (in_list and ANY in fields.values()) else ANY

    def _note_integers(self, name: str, numbers: list[int], has_gaps: bool) -> None:
        self.integers.add(name)
        if max(map(abs, numbers)) > MAX_EXACT_FLOAT:
            self.large.add(name)  # its gaps stay `None`
        elif has_gaps:
            self.gaps.add(name)


class Conformer:
    """Makes of parsed objects the very rows that their columns would give."""

    def __init__(self, dtypes: Mapping[str, pa.DataType], fill: Mapping[str, Any]):
        self._dtypes, self._fill = dtypes, fill

    def objects(self, values: list[Any], kind: pa.StructType, prefix: str, keeps_others: bool) -> list[Any]:
        """Raises `ValueError` for a value that does not fit a stated type."""
        objects = [value if type(value) is dict else {} for value in values]
        keys = kind.names
        columns = [
            self._cells(prefix + key, field.type, [cell.get(key) for cell in objects])
            for key, field in zip(keys, kind, strict=True)
        ]
        rows = list(unzip(iter, dict(zip(keys, columns, strict=True)))) if keys else [{} for _ in values]
        if keeps_others and not set(keys).issuperset(chain.from_iterable(objects)):
            rows = [row | cell | row for row, cell in zip(rows, objects, strict=True)]
        return rows

    def _cells(self, name: str, kind: pa.DataType, values: list[Any]) -> list[Any]:
        fill = self._fill.get(name)
        if kind == ANY:
            return values if fill is None else [copy.deepcopy(fill) if v is None else v for v in values]
        is_stated = any(
            f"{name}.".startswith(f"{other}.") or (is_list(kind) and other.startswith(f"{name}."))
            for other in self._dtypes
        )
        takes_null = is_stated or _takes_null(kind, fill)
        item_fill = self._fill.get(f"{name}.item", fill)
        takes_null_items = is_stated or (is_list(kind) and _takes_null(kind.value_type, item_fill))
        parsed = parsed_type(kind)
        if _are_plain(values, parsed):
            return self._converted(name, kind, values)
        fits = [takes_null if _is_null(value) else _fits(value, parsed, takes_null_items) for value in values]
        if is_stated and not all(fits):
            misfit = json.dumps(values[fits.index(False)])[:100]
            raise ValueError(f"Column {name!r} is {kind}, as dtypes= says, but has {misfit}.")
        fitting = [_for_arrow(value, parsed) for value, fit in zip(values, fits, strict=True) if fit]
        cells = iter(self._converted(name, kind, fitting))
        return [next(cells) if fit else value for value, fit in zip(values, fits, strict=True)]

    def _converted(self, name: str, kind: pa.DataType, values: list[Any]) -> list[Any]:
        if types.is_struct(kind):
            return self.objects(values, kind, f"{name}.", True)
        if types.is_string(kind):  # Arrow cannot hold half of a surrogate pair
            fill = fill_scalar(self._fill.get(name), kind)
            return values if fill is None else [fill.as_py() if value is None else value for value in values]
        array = pa.array(values, parsed_type(kind), from_pandas=True).cast(kind)
        return list(unzip(iter, columns_of(pa.record_batch({name: array}), self._fill)[name]))


def parsed_type(kind: pa.DataType) -> pa.DataType:
    """What to parse a `kind` as: JSON has fewer types than Arrow, whose casts make the rest."""
    if types.is_struct(kind):
        return pa.struct({field.name: parsed_type(field.type) for field in kind})
    if is_list(kind):
        return pa.list_(parsed_type(kind.value_type))
    if types.is_floating(kind):
        return pa.float64()
    return kind if types.is_integer(kind) or types.is_boolean(kind) else pa.string()


def _is_null(value: Any) -> bool:
    return value is None or (type(value) is float and value != value)  # Python writes NaN for a gap


def _takes_null(kind: pa.DataType, fill: Any) -> bool:
    needs_fill = is_list(kind) or types.is_integer(kind) or types.is_boolean(kind)
    return not needs_fill or (fill is not None and is_list(kind) == is_sequence(fill))


def _are_plain(values: list[Any], kind: pa.DataType) -> bool:
    """Whether all values fit as they are. It spares most columns a call for each value."""
    kinds = set(map(type, values))
    if is_list(kind):
        items = kind.value_type
        return kinds == {list} and not types.is_struct(items) and _are_plain(list(chain(*values)), items)
    if kinds == {int} and types.is_integer(kind):
        return _fits(min(values), kind) and _fits(max(values), kind)
    return len(kinds) == 1 and kinds <= {float, str, bool, dict} and _is_of(kinds.pop(), kind)


def _is_of(python_type: type, kind: pa.DataType) -> bool:
    if python_type in (int, float):
        return types.is_floating(kind)
    return types.is_struct(kind) if python_type is dict else kind == _FAMILIES[python_type]


def _fits(value: Any, kind: pa.DataType, takes_null_items: bool = True) -> bool:
    if type(value) is int and types.is_integer(kind):
        low = -(1 << kind.bit_width - 1) if types.is_signed_integer(kind) else 0
        return low <= value < low + (1 << kind.bit_width)
    if type(value) is list:
        return is_list(kind) and all(
            takes_null_items if _is_null(item) else _item_fits(item, kind.value_type) for item in value
        )
    return _is_of(type(value), kind)


def _item_fits(item: Any, kind: pa.DataType) -> bool:
    """Objects in a list become a column for each field, which leaves no room for another key."""
    if type(item) is dict and types.is_struct(kind):
        return all(
            key in kind.names and (_is_null(value) or _item_fits(value, kind[key].type))
            for key, value in item.items()
        )
    if type(item) is list and is_list(kind):
        return all(_is_null(inner) or _item_fits(inner, kind.value_type) for inner in item)
    return _fits(item, kind)


def _for_arrow(value: Any, kind: pa.DataType, in_list: bool = False) -> Any:
    """Arrow refuses to round an integer to a float, which its own JSON parser does."""
    if type(value) is list:
        return [_for_arrow(item, kind.value_type, True) for item in value]
    if type(value) is dict and in_list:
        return {key: _for_arrow(field, kind[key].type, True) for key, field in value.items()}
    if type(value) is int and types.is_floating(kind):
        return float(str(value))  # by way of text, an integer that is too large becomes infinity
    return None if _is_null(value) else value


def _number_type(values: list[Any]) -> pa.DataType:
    if float in set(map(type, values)):
        return pa.float64()
    numbers = [value for value in values if value is not None]
    whole = (pa.int64(), pa.uint64())
    return next((kind for kind in whole if _fits(min(numbers), kind) and _fits(max(numbers), kind)), ANY)
