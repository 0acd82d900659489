"""Copies of NumPy arrays as JAX arrays: on one device, or global over a sharding."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from distinput.errors import DataError
from distinput.frameworks.convert import Transfer, convert, numeric_dtype
from distinput.frameworks.whole_steps import SAME_SHAPES, filled, joined
from distinput.nest import leaves, map_leaves
from distinput.ragged import Ragged
from distinput.values import PerReplica, ReplicaStep

with suppress(ValueError):  # The program has registered it already.
    jax.tree_util.register_dataclass(Ragged, data_fields=["values", "offsets"], meta_fields=[])


def transfer_to(device: Any, source: Any) -> Transfer:
    # JAX's context managers hold for one thread, so their settings are read here, in the caller's.
    settings: Any = jax.config
    device = settings.jax_default_device if device is None else device
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if isinstance(device, jax.sharding.Sharding):
        return GlobalTransfer(device, settings.jax_enable_x64, getattr(source, "padded", False))
    if not isinstance(device, jax.Device | None):
        raise TypeError(f"device must be a jax.Device, a sharding or a platform's name, not {device!r}.")
    return partial(_to_device, device, settings.jax_enable_x64)


class GlobalTransfer:
    """Makes one array of each leaf, over all the devices and processes of a sharding."""

    def __init__(self, sharding: Any, x64: bool, padded: bool):
        self._sharding, self._x64 = sharding, x64
        self._padded = padded  # whether every replica has the same number of rows at every step
        row_slices = self._sharding_of(1).addressable_devices_indices_map((sharding.num_devices,))
        self._local_shards = len({index[0].start for index in row_slices.values()})
        self._fixed_shapes: list[int] | None = None  # once all processes have agreed on them

    def __call__(self, batch: Any) -> Callable[[], Any]:
        if isinstance(batch, PerReplica):
            if not self._sharding.is_fully_addressable:
                raise TypeError("With several processes, pass each its own dist.replica(i).steps().")
            batch = joined(batch)
        else:
            batch = convert(np.array, batch)
        if not isinstance(batch, ReplicaStep):
            value = self._place(batch, jax.device_put)
        elif self._sharding.is_fully_addressable:
            value = self._place_step(batch, len(batch.mask))
        elif self._fixed_shapes is None:
            # Collectives must be in one order on all processes, so this one is left to the loop's thread.
            return lambda: self._place_step(batch, self._agree_on_rows(batch))
        elif _shapes_of(batch) == self._fixed_shapes:
            value = self._place_step(batch, len(batch.mask))
        else:
            raise DataError(f"The shapes of padded steps differ. {SAME_SHAPES}")
        return lambda: value

    def _agree_on_rows(self, step: ReplicaStep) -> int:
        """The most rows that any process has. Only their number may differ, and not their shape."""
        if any(isinstance(leaf, Ragged) for leaf in leaves(step.value)):
            raise TypeError("A Ragged cannot be spread over several processes. Use padded_batch.")
        shapes = _shapes_of(step)
        everyones = process_allgather(np.array(shapes, np.int32))
        if (everyones[:, 1:] != shapes[1:]).any():
            raise DataError(f"The processes' rows differ in shape. {SAME_SHAPES}")
        self._fixed_shapes = shapes if self._padded else None
        return int(everyones[:, 0].max())

    def _place_step(self, step: ReplicaStep, rows: int) -> ReplicaStep:
        value, mask, count = filled(step, rows + -rows % self._local_shards)
        value, mask = self._place((value, mask), _from_local_rows)
        return ReplicaStep(value, mask, count)

    def _place(self, batch: Any, put: Callable[[np.ndarray, Any], jax.Array]) -> Any:
        """JAX may alias the arrays of `batch`, which nobody else may have."""

        def place(array: np.ndarray, sharded: bool) -> jax.Array:
            return put(_narrowed(array, copy=False), self._sharding_of(array.ndim if sharded else 0))

        def place_leaf(leaf: Any) -> Any:
            # The two arrays of a Ragged cannot be cut at the same rows, so each device gets both whole.
            return convert(partial(place, sharded=not isinstance(leaf, Ragged)), leaf)

        with jax.enable_x64(self._x64):
            return map_leaves(place_leaf, batch)

    def _sharding_of(self, axes: int) -> Any:
        """The sharding, less the axes that an array lacks."""
        sharding = self._sharding
        if isinstance(sharding, jax.NamedSharding) and len(sharding.spec) > axes:
            return sharding.update(spec=jax.P(*sharding.spec[:axes]))
        return sharding


def _to_device(device: Any, x64: bool, batch: Any) -> Callable[[], Any]:
    with jax.enable_x64(x64):
        # JAX may alias what it is given, or read it later, so it gets an array that nobody else has.
        value = convert(lambda array: jax.device_put(_narrowed(array, copy=True), device), batch)
    return lambda: value


def _from_local_rows(array: np.ndarray, sharding: Any) -> jax.Array:
    return jax.make_array_from_process_local_data(sharding, array)


def _shapes_of(step: ReplicaStep) -> list[int]:
    """The number of rows, and then the shape of a row in each leaf."""
    return [len(step.mask), *(side for leaf in leaves(step.value) for side in np.shape(leaf)[1:])]


def _narrowed(array: np.ndarray, copy: bool) -> np.ndarray:
    """In the dtype that JAX would choose, unless that would wrap or overflow a value."""
    dtype = jax.dtypes.canonicalize_dtype(numeric_dtype(array.dtype))
    if dtype.itemsize == array.itemsize:
        return array.astype(dtype, order="C", copy=copy)
    with np.errstate(over="ignore", under="ignore"):
        narrow = array.astype(dtype, order="C")
    lost = narrow != array if dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(array)
    if lost.any():
        raise DataError(
            f"The {array.dtype.name} value {array[lost].flat[0]} does not fit in {dtype}, JAX's default. "
            'Call jax.config.update("jax_enable_x64", True) first, or bring it into range with `map`.'
        )
    return narrow
