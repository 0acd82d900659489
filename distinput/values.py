"""What a distributed dataset yields."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from distinput.nest import Nest, leaves, map_leaves
from distinput.ragged import Ragged


class PerReplica:
    """One value for each replica. A step also has `count` and `masks`."""

    __slots__ = ("_masks", "count", "values")

    def __init__(self, values: Iterable[Nest], count: Any = None, masks: tuple[Any, ...] | None = None):
        self.values = tuple(values)
        self.count = count
        self._masks = masks

    @property
    def masks(self) -> tuple[Any, ...]:
        """For each replica, which rows are real."""
        return self._masks or tuple(map(full_mask, self.values))

    @property
    def padded(self) -> bool:
        """Whether it comes from a dataset with `remainder="pad"`, so that some rows may not be real."""
        return self._masks is not None

    def __repr__(self) -> str:
        count = "" if self.count is None else f", count={self.count}"
        return f"PerReplica({self.values!r}{count})"


class ReplicaStep(NamedTuple):
    """One replica's part of a step. `count` is over all replicas."""

    value: Nest
    mask: Any
    count: Any


def as_numpy(value: Any) -> np.ndarray:
    """Like `np.asarray`, and also for torch's bfloat16 and 8-bit floats, which NumPy itself lacks."""
    try:
        return np.asarray(value)
    except TypeError:
        import ml_dtypes

        library, _, name = str(getattr(value, "dtype", "")).partition(".")
        if library != "torch" or not hasattr(ml_dtypes, name) or value.requires_grad:
            raise
    bits = getattr(sys.modules["torch"], f"int{8 * value.itemsize}")
    return np.asarray(value.view(bits)).view(getattr(ml_dtypes, name))


def rows_in(value: Nest) -> int | None:
    """The length of the batch axis that all leaves share, or `None` if they share none."""
    sizes = {leaf.shape[0] if getattr(leaf, "shape", ()) else None for leaf in leaves(value)}
    return sizes.pop() if len(sizes) == 1 else None


def full_mask(value: Nest) -> np.ndarray:
    """The mask of a value that is not padded. An element without a batch axis counts as one row."""
    rows = 0 if value is None else rows_in(value)
    return np.ones(1 if rows is None else rows, bool)


def pad(value: Nest, rows: int) -> Nest:
    """`value` filled to `rows` with copies of its last row, or with zeros if it has none."""

    def fill(leaf: Any) -> Any:
        if len(leaf):
            return leaf[np.minimum(np.arange(rows), len(leaf) - 1)]
        if isinstance(leaf, Ragged):
            return Ragged(leaf.values, np.zeros(rows + 1, np.int64))
        shape = (rows, *leaf.shape[1:])
        return np.full(shape, "", object) if leaf.dtype == object else np.zeros(shape, leaf.dtype)

    return map_leaves(fill, value)
