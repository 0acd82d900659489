"""Estimates of how many bytes values hold."""

import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np

from distinput.pipeline.core.columns import Column, Index, as_array
from distinput.pipeline.core.gathers import Gather
from distinput.ragged import Ragged

_OBJECT_BYTES = 32  # a number, or what any object costs beside its data
_SCALARS = frozenset({int, float, bool, type(None), *np.sctypeDict.values()}) - {np.void, np.str_, np.bytes_}
_SAMPLES = 8
_MANY_SAMPLES = 64
_DEPTH = 6  # Objects may refer to each other in a cycle.


def size_of(value: Any, depth: int = _DEPTH) -> int:
    """Of any value. Long lists and arrays of objects are sampled."""
    kind = type(value)
    if kind in _SCALARS or not depth:
        return _OBJECT_BYTES
    if kind is str or kind is bytes:
        return len(value) + _OBJECT_BYTES
    if isinstance(value, np.ndarray):
        return _sampled(value.reshape(-1), depth) if value.dtype.kind == "O" else value.nbytes
    if kind is list or isinstance(value, tuple):
        return _sampled(value, depth)
    if isinstance(value, Gather):
        return size_of_rows(value.column, value.index)
    if kind is Ragged:
        return size_of(value.values, depth)
    try:
        return _size_of_object(value, depth)
    except Exception:  # A sparse tensor has no `nbytes`, and a user's property may raise anything.
        return _OBJECT_BYTES


def size_of_all(values: Sequence[Any], depth: int = _DEPTH) -> int:
    """Of elements. If they are alike, many can be counted for the cost of measuring a few."""
    if len(values) > _MANY_SAMPLES:
        sample = values[:: -(len(values) // _MANY_SAMPLES + 1)]
        return size_of_all(sample, depth) * len(values) // len(sample)
    kinds = set(map(type, values))
    least = _OBJECT_BYTES * len(values)
    if kinds <= _SCALARS or not depth:
        return least
    if kinds <= {str, bytes}:
        return least + sum(map(len, values))
    if kinds == {list}:
        longest = max(values, key=len)
        return least + sum(map(len, values)) * size_of(longest, depth) // max(1, len(longest))
    if kinds == {np.ndarray} and values[0].dtype.kind != "O":
        return least + sum(map(attrgetter("nbytes"), values))
    if kinds in ({dict}, {tuple}) and len(set(map(len, values))) == 1 and (width := len(values[0])):
        leaves = list(chain.from_iterable(map(dict.values, values) if dict in kinds else values))
        return sum(size_of_all(leaves[at::width], depth - 1) for at in range(width))
    return _sampled(values, depth + 1)


def size_of_rows(column: Column, index: Index) -> int:
    """Of the rows `index` of a column."""
    if not len(index):
        return 0
    if isinstance(column, np.ndarray) and column.dtype.kind != "O":
        return column.nbytes * len(index) // len(column)
    sample = as_array(index[:: -(len(index) // _MANY_SAMPLES + 1)])
    if isinstance(column, np.ndarray):
        return size_of_all(column[sample].ravel().tolist()) * len(index) // len(sample)
    cells = int((column.offsets[sample + 1] - column.offsets[sample]).sum()) * len(index) // len(sample)
    return size_of(column.values) * cells // max(1, len(column.values))


def compacted(value: Any) -> Any:
    """An element, with copies of the views that alone keep a far larger array in memory, as a crop does."""
    if type(value) is dict:
        return {key: _compacted(leaf) for key, leaf in value.items()}
    return tuple(map(_compacted, value)) if type(value) is tuple else _compacted(value)


def _compacted(leaf: Any) -> Any:
    if type(leaf) is not np.ndarray or type(leaf.base) is not np.ndarray:
        return leaf
    is_only_view = sys.getrefcount(leaf.base) <= 2  # One reference is the argument's.
    return leaf.copy() if is_only_view and 2 * leaf.nbytes <= leaf.base.nbytes else leaf


def _sampled(values: Any, depth: int) -> int:
    if len(values) > _SAMPLES and type(values[0]) in _SCALARS and type(values[-1]) in _SCALARS:
        return _OBJECT_BYTES * len(values)
    sample = values[:: -(len(values) // _SAMPLES + 1)]  # From the end, where rows that have grown are.
    return sum([size_of(value, depth - 1) for value in sample]) * len(values) // max(1, len(sample))


def _size_of_object(value: Any, depth: int) -> int:
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if hasattr(value, "getbands"):  # a PIL image
        return value.width * value.height * len(value.getbands())
    parts: Collection[Any]
    if hasattr(value, "__dict__") and not isinstance(value, dict):
        # This loads no item of a lazy Mapping. An object may lead to much else, so it uses up two levels.
        parts, depth = vars(value).values(), max(1, depth - 1)
    elif isinstance(value, Mapping):
        parts = value.values()
    else:
        parts = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    sizes = [size_of(part, depth - 1) for part in islice(parts, _MANY_SAMPLES)]
    return sys.getsizeof(value) + sum(sizes) * len(parts) // max(1, len(sizes))
