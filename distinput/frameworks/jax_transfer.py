"""Copies of NumPy arrays as JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from distinput.errors import DataError
from distinput.frameworks.convert import convert, numeric_dtype


class JaxTransfer:
    def __init__(self, device: Any):
        # JAX's context managers hold for one thread, so their settings are read here, in the caller's.
        settings: Any = jax.config
        self._x64 = settings.jax_enable_x64
        device = settings.jax_default_device if device is None else device
        self._device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
        if not isinstance(self._device, jax.Device | jax.sharding.Sharding | None):
            raise TypeError(f"device must be a jax.Device, a sharding or a platform's name, not {device!r}.")

    def __call__(self, batch: Any) -> Callable[[], Any]:
        with jax.enable_x64(self._x64):
            value = convert(self._copy, batch)
        return lambda: value

    def _copy(self, array: np.ndarray) -> jax.Array:
        # JAX may alias what it is given, or read it later, so it gets an array that nobody else has.
        return jax.device_put(_private_copy(array), self._device)


def _private_copy(array: np.ndarray) -> np.ndarray:
    """A copy in the dtype that JAX would choose, unless that would wrap or overflow a value."""
    dtype = jax.dtypes.canonicalize_dtype(numeric_dtype(array.dtype))
    if dtype.itemsize == array.itemsize:
        return array.astype(dtype, order="C")
    with np.errstate(over="ignore", under="ignore"):
        narrow = array.astype(dtype, order="C")
    lost = narrow != array if dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(array)
    if lost.any():
        raise DataError(
            f"The {array.dtype.name} value {array[lost].flat[0]} does not fit in {dtype}, JAX's default. "
            'Call jax.config.update("jax_enable_x64", True) first, or bring it into range with `map`.'
        )
    return narrow
