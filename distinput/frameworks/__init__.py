"""Batches as PyTorch tensors or JAX arrays. A framework is imported only when it is asked for."""

from collections.abc import Iterable
from typing import Any

from distinput.frameworks.batches import DeviceBatches

__all__ = ["DeviceBatches", "to_jax", "to_torch"]


def to_torch(batches: Iterable[Any], device: Any = None, *, prefetch: int = 2) -> DeviceBatches:
    """Copy nests or steps to `device` as tensors, `prefetch` batches ahead of the loop.

    `device` is what `torch.device` takes, or `None` for torch's default device.
    """
    from distinput.frameworks.torch_transfer import transfer_to

    return DeviceBatches(batches, transfer_to(device), prefetch)


def to_jax(batches: Iterable[Any], device: Any = None, *, prefetch: int = 2) -> DeviceBatches:
    """Copy nests or steps to `device` as JAX arrays, `prefetch` batches ahead of the loop.

    `device` is a `jax.Device`, a sharding, a platform such as "gpu", or `None` for JAX's default device.
    With a sharding, each step is a `(value, mask, count)` with one global array for each leaf.
    """
    from distinput.frameworks.jax_transfer import transfer_to

    return DeviceBatches(batches, transfer_to(device, batches), prefetch)
