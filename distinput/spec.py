"""What a leaf looks like, without its data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distinput.ragged import Ragged


@dataclass(frozen=True)
class ArraySpec:
    """A leaf's shape, with `None` for a size that varies, and its dtype (`object` for str and bytes)."""

    shape: tuple[int | None, ...]
    dtype: np.dtype
    ragged: bool = False

    def __repr__(self) -> str:
        return f"ArraySpec({self.shape}, {self.dtype}{', ragged=True' if self.ragged else ''})"


def spec_of(leaf: Any) -> ArraySpec:
    if isinstance(leaf, np.ndarray | np.number | np.bool_ | np.datetime64 | Ragged):
        return ArraySpec(leaf.shape, leaf.dtype, isinstance(leaf, Ragged))
    return ArraySpec((), np.dtype(object))
