"""Combining the replicas' values."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.ragged import Ragged
from distinput.values import PerReplica, rows_in

_OPERATIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


def check_op(op: Any) -> str:
    if not isinstance(op, str) or op.lower() not in _OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPERATIONS))}, not {op!r}.")
    return op.lower()


def across(op: str, values: Sequence[Nest]) -> Nest:
    """Element by element. A replica with `None` has no value, and is left out."""

    def combine(leaves: Sequence[Any]) -> Any:
        arrays = [_widened(to_numpy(leaf)) for leaf in leaves]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise ValueError(
                f"The replicas' values have shapes {sorted(shapes)}. To reduce over rows, give axis=0."
            )
        return _OPERATIONS[op](arrays, axis=0)

    present = [value for value in values if value is not None]
    return nest.map_across(combine, present) if present else None


def reduce(op: str, value: Any, axis: int | None) -> Nest:
    op = check_op(op)
    if axis is None:
        return across(op, _checked(value).values)
    return nest.map_leaves(lambda joined: _OPERATIONS[op](_widened(joined), axis=axis), gather(value, axis))


def gather(value: Any, axis: int) -> Nest:
    def join(leaves: Sequence[Any]) -> Any:
        if isinstance(leaves[0], Ragged):
            return columns.concatenate(leaves)
        arrays = [np.atleast_1d(to_numpy(leaf)) for leaf in leaves]
        arrays = [array for array in arrays if array.shape[axis]] or arrays[:1]
        if axis == 0 and len({array.shape[1:] for array in arrays}) > 1:
            raise ValueError("The replicas' rows differ in shape. Give padded_shapes, so that all pad alike.")
        return np.concatenate(arrays, axis)

    values = list(_checked(value).values)
    if axis == 0 and value.padded:
        values = [
            nest.map_leaves(partial(_real_rows, m), v) for m, v in zip(value.masks, values, strict=True)
        ]
    present = [each for each in values if each is not None]
    return nest.map_across(join, present) if present else None


def _real_rows(mask: np.ndarray, leaf: Any) -> Any:
    return leaf[: mask.sum()] if rows_in(leaf) == len(mask) else leaf


def to_numpy(leaf: Any) -> np.ndarray:
    return columns.as_ndarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)


def _widened(array: np.ndarray) -> np.ndarray:
    """NumPy would add bfloat16 up in bfloat16, where 256 + 1 is 256."""
    is_narrow_float = array.dtype.isbuiltin == 2 and "float" in array.dtype.name
    return array.astype(np.float32) if is_narrow_float else array


def _checked(value: Any) -> PerReplica:
    if not isinstance(value, PerReplica):
        raise TypeError(
            f"Expected a PerReplica, such as a step or what run returns, not {type(value).__name__}."
        )
    return value
