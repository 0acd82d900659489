"""What a leaf looks like, without its data."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distinput.nest import Nest, map_leaves
from distinput.ragged import Ragged


@dataclass(frozen=True)
class ArraySpec:
    """A leaf's shape, with `None` for a size that varies, and its dtype (`object` for str and bytes)."""

    shape: tuple[int | None, ...]
    dtype: np.dtype
    ragged: bool = False
    seen: tuple[int | None, ...] = field(default=(), compare=False)  # a real row's shape, if sizes are open

    def with_rows(self, rows: int | None) -> ArraySpec:
        """With another size for the first axis, if there is one."""
        return replace(self, shape=(rows, *self.shape[1:])) if self.shape else self

    def __repr__(self) -> str:
        return f"ArraySpec({self.shape}, {self.dtype}{', ragged=True' if self.ragged else ''})"


def spec_of(leaf: Any) -> ArraySpec:
    if isinstance(leaf, np.ndarray | np.generic | Ragged) and not isinstance(leaf, str | bytes):
        return ArraySpec(leaf.shape, leaf.dtype, isinstance(leaf, Ragged))
    return ArraySpec((), np.dtype(object))


def zeros_of(spec: Nest, open_size: int) -> Nest:
    """An element of zeros, with `open_size` for every size that varies."""

    def zeros(leaf: ArraySpec) -> Any:
        seen = (None,) * (len(leaf.shape) - len(leaf.seen)) + leaf.seen
        shape = [
            next(n for n in (*pair, open_size) if n is not None)
            for pair in zip(leaf.shape, seen, strict=True)
        ]
        array = np.full(shape, "", object) if leaf.dtype == object else np.zeros(shape, leaf.dtype)
        if leaf.ragged:
            return Ragged(array.reshape(shape[0] * shape[1], *shape[2:]), np.arange(shape[0] + 1) * shape[1])
        return array[()]

    return map_leaves(zeros, spec)
