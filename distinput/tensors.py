"""Pickling torch tensors as arrays, which is many times quicker. It does not import torch."""

import sys
from typing import Any

import numpy as np


def reduce_tensor(tensor: Any) -> Any:
    """A plain tensor on the CPU travels as an array. Any other is left to torch's own pickling."""
    torch = sys.modules["torch"]
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor)
    if is_special or not tensor.is_cpu or tensor.layout is not torch.strided:
        return NotImplemented
    try:
        return _tensor, (tensor.numpy(force=True), None)
    except TypeError:  # NumPy has no such dtype, as with bfloat16.
        return _tensor, (tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy(), tensor.dtype)


def _tensor(array: np.ndarray, dtype: Any) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    return tensor if dtype is None else tensor.view(dtype)


def tensor_type() -> type | None:
    """`None` until something has imported torch."""
    return getattr(sys.modules.get("torch"), "Tensor", None)
