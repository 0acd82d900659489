"""Batches of JSON values, whose keys and types may change from one line to the next."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from distinput import nest
from distinput.formats.base import MAX_EXACT_FLOAT
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.collate import KeepRagged, Pad, Stack
from distinput.pipeline.core.origins import Origins


def stack_json(collate: Stack, rows: Sequence[Any]) -> Nest:
    """A batch with every key that any row has. Their lists and numbers must be NumPy's already."""
    return collate.apply(partial(_leaf, collate), _by_key(rows))


def outline_of(rows: Sequence[Any]) -> str | None:
    """The keys and types that all `rows` have, or `None` if some of them may be stacked in another way."""

    def kind(values: Sequence[Any]) -> str:
        kinds = {str if each is NoneType else each for each in set(map(type, values))}
        if len(kinds) > 1 or list in kinds:
            raise ValueError
        return kinds.pop().__name__

    try:
        return repr(nest.map_across(kind, rows))
    except ValueError:
        return None


def are_alike(origins: Origins) -> bool:
    """Whether any few of these rows have the keys and dtypes that all would have in one batch."""
    outlines = {place.outline for place in origins.resolved.places.tolist()}
    return len(outlines) == 1 and None not in outlines


def _by_key(values: Sequence[Any]) -> Nest:
    """A list of each leaf's values, with `None` for the rows that lack it."""
    families = {nest.family(type(value)) for value in values if value is not None}
    if families == {dict}:
        objects = [value or {} for value in values]
        return {key: _by_key([each.get(key) for each in objects]) for key in dict.fromkeys(chain(*objects))}
    if families == {tuple}:
        return nest.tuple_like(values[0], list(map(_by_key, zip(*values, strict=True))))
    return list(values)


def _leaf(collate: Stack, values: list[Any], option: Any) -> Any:
    """What cannot be stacked without loss is an array of objects, one for each row."""
    kinds = set(map(type, values)) - {NoneType}
    if kinds == {np.ndarray}:
        return _lists(collate, values, option)
    if kinds and all(kind is int or issubclass(kind, np.number) for kind in kinds):
        numbers = [np.float64("nan") if value is None else value for value in values]
        is_large = any(isinstance(n, int | np.integer) and abs(int(n)) > MAX_EXACT_FLOAT for n in numbers)
        if not (is_large and len({np.asarray(number).dtype for number in numbers}) > 1):
            return collate.one(numbers, option)
    elif len(set(map(type, values))) == 1 and not nest.family(type(values[0])):
        return collate.one(values, option)
    return columns.objects(values)


def _lists(collate: Stack, values: list[np.ndarray | None], option: Any) -> Any:
    """Where lengths may differ, a missing list is an empty one."""
    filled = [value for value in values if value is not None and value.size]
    rows = values
    if isinstance(collate, Pad | KeepRagged):
        empty = filled[0][:0] if filled and filled[0].ndim else columns.as_leaf([])
        rows = [empty if value is None or value.shape == (0,) else value for value in values]
    if all(row is not None for row in rows):
        try:
            return collate.one(rows, option)
        except ValueError, TypeError:
            # Token lists of two lengths call for another kind of batch, and a stated shape must be kept.
            are_numbers = all(map(columns.is_numeric, filled)) and len({row.ndim for row in filled}) == 1
            if are_numbers or (isinstance(collate, Pad) and option[0] is not None):
                raise
    return columns.objects(values)
