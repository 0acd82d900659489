"""What to take from a `tf.train.Example`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distinput.errors import check_int
from distinput.spec import ArraySpec

# "string" is TensorFlow's name for bytes, and an Example stores floats in 32 bits.
_DTYPE_ALIASES = {"string": bytes, "binary": bytes, "float": np.float32}


class Feature:
    """One feature of a `tf.train.Example`.

    `dtype` is an integer, bool or float type, `bytes`, or `str` (decoded as UTF-8). `shape` may begin
    with `None`, for a length that varies. `default` stands in where a record lacks the feature.
    Without one such a record is an error, unless the length varies: then its value is empty.
    """

    def __init__(self, dtype: Any, shape: Any = (), default: Any = None):
        self.dtype = _check_dtype(dtype)
        self.shape = _check_shape(shape)
        self.default = None if default is None else self._check_default(default)

    @property
    def is_variable(self) -> bool:
        return None in self.shape

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape without its axis of varying length."""
        return tuple(size for size in self.shape if size is not None)

    @property
    def is_string(self) -> bool:
        return self.dtype.kind in "SU"

    def spec(self) -> ArraySpec:
        return ArraySpec(self.shape, np.dtype(object) if self.is_string else self.dtype)

    def __repr__(self) -> str:
        default = "" if self.default is None else f", default={self.default.tolist()!r}"
        return f"Feature({self.dtype.name!r}, shape={self.shape}{default})"

    def _check_default(self, default: Any) -> np.ndarray:
        problem = f"The default {default!r} does not fit dtype {self.dtype.name} and shape {self.shape}."
        values = np.array(default, object if self.is_string else None)
        if self.is_string:
            if not all(isinstance(value, str | bytes) for value in values.flat):
                raise TypeError(problem)
            encoded = [value.encode() if isinstance(value, str) else value for value in values.flat]
            strings = [value.decode() for value in encoded] if self.dtype.kind == "U" else encoded
            values = np.array(strings, object).reshape(values.shape)
        elif values.dtype.kind not in "biuf":
            raise TypeError(problem)
        else:
            values, lost = cast(values, self.dtype)
            if lost.any():
                raise ValueError(problem)
        if values.ndim == 0:
            values = np.tile(values, math.prod(self.fixed_shape))
        try:
            return values.reshape([-1 if size is None else size for size in self.shape])
        except ValueError:
            raise ValueError(problem) from None


def cast(numbers: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """`numbers` as `dtype`, and a mask of those that do not fit it. Floats may be rounded."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = numbers.astype(dtype)
    return converted, np.isinf(converted) != np.isinf(numbers) if dtype.kind == "f" else converted != numbers


def check_features(features: Any) -> dict[str, Feature]:
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dict from name to Feature, not {features!r}.")
    if not features:
        raise ValueError("features must name at least one feature. Pass None for raw records.")
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, Feature):
            raise TypeError(f"features must map a str to a Feature, not {name!r} to {feature!r}.")
    return dict(features)


def _check_dtype(dtype: Any) -> np.dtype:
    problem = f"dtype must be an integer, bool or float type, bytes or str, not {dtype!r}."
    name = "float" if dtype is float else getattr(dtype, "name", dtype)
    try:
        checked = np.dtype(_DTYPE_ALIASES.get(name, name))
    except TypeError:
        # A sized string dtype has a name, such as "bytes40", that NumPy cannot read back.
        if not isinstance(dtype, np.dtype):
            raise TypeError(problem) from None
        checked = dtype
    if dtype is None or checked.kind not in "biufSOUT":
        raise TypeError(problem)
    return checked if checked.kind in "biuf" else np.dtype(str if checked.kind in "UT" else bytes)


def _check_shape(shape: Any) -> tuple[int | None, ...]:
    sizes = list(shape) if isinstance(shape, tuple | list) else [shape]
    if None in sizes[1:]:
        raise ValueError(f"Only the first size in a shape may be None, unlike in {shape!r}.")
    return tuple(None if size is None else check_int("A size in shape", size, 1) for size in sizes)
