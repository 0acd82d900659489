"""Which parts of a batch go to a device, whatever the framework."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from distinput.nest import map_leaves
from distinput.ragged import Ragged
from distinput.values import PerReplica, ReplicaStep, as_numpy

# Starts copying a batch, on the background thread. The consumer calls the result to get the copy.
Transfer = Callable[[Any], Callable[[], Any]]
CopyArray = Callable[[np.ndarray], Any]


def convert(copy_array: CopyArray, batch: Any) -> Any:
    """A copy of a nest or a step, in which `copy_array` has made every numeric array."""
    if isinstance(batch, ReplicaStep):
        value, mask = convert(copy_array, batch.value), convert(copy_array, batch.mask)
        return ReplicaStep(value, mask, _plain(batch.count))
    return map_leaves(partial(_convert_leaf, copy_array), batch)


@cache
def numeric_dtype(dtype: np.dtype) -> np.dtype | None:
    """`dtype` in native byte order, or `None` if it stays on the host."""
    is_extension = dtype.isbuiltin == 2  # Such as bfloat16.
    return np.dtype(dtype.name) if dtype.kind in "biufc" or is_extension else None


def _convert_leaf(copy_array: CopyArray, leaf: Any) -> Any:
    if hasattr(leaf, "__array__") or isinstance(leaf, int | float | complex):
        array = as_numpy(leaf)
        return _host_copy(leaf) if numeric_dtype(array.dtype) is None else copy_array(array)
    if isinstance(leaf, Ragged):
        if numeric_dtype(leaf.values.dtype) is None:
            return Ragged(_host_copy(leaf.values), leaf.offsets.copy())
        return Ragged(copy_array(leaf.values), copy_array(leaf.offsets))
    if isinstance(leaf, PerReplica):
        values = [convert(copy_array, value) for value in leaf.values]
        return PerReplica(values, _plain(leaf.count), convert(copy_array, leaf.masks))
    if isinstance(leaf, list):
        numbers = _list_as_array(leaf)
        return [convert(copy_array, item) for item in leaf] if numbers is None else copy_array(numbers)
    if is_dataclass(leaf) and not isinstance(leaf, type):
        converted = copy(leaf)  # `replace` would run `__post_init__` again, on what is on the device.
        for name in (field.name for field in fields(leaf) if hasattr(leaf, field.name)):
            object.__setattr__(converted, name, convert(copy_array, getattr(leaf, name)))
        return converted
    return leaf


def _list_as_array(items: list[Any]) -> np.ndarray | None:
    """Lists of numbers are data. Lists of arrays, such as a DataLoader's `[x, y]`, are never stacked."""
    first: Any = items
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, int | float | complex | np.number | np.bool_):
        with suppress(ValueError):  # Rows of differing lengths.
            array = np.array(items)
            return None if numeric_dtype(array.dtype) is None else array
    return None


def _host_copy(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    may_hold_mutable = leaf.dtype == object and not set(map(type, leaf.flat)) <= {str, bytes, type(None)}
    return deepcopy(leaf) if may_hold_mutable else leaf.copy()


def _plain(count: Any) -> Any:
    return count.item() if isinstance(count, np.generic) else count
