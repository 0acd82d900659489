"""Copies of NumPy arrays as PyTorch tensors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from distinput.errors import DataError
from distinput.frameworks.convert import Transfer, convert


def transfer_to(device: Any) -> Transfer:
    device = torch.get_default_device() if device is None else torch.device(device)
    # Fails now if there is no such device, and turns "cuda" into this thread's current GPU.
    device = torch.empty(0, device=device).device
    return CudaTransfer(device) if device.type == "cuda" else BlockingTransfer(device)


class BlockingTransfer:
    """For the CPU, and for accelerators other than CUDA."""

    def __init__(self, device: torch.device):
        self._device = None if device.type == "cpu" else device

    def __call__(self, batch: Any) -> Callable[[], Any]:
        value = convert(self._copy, batch)
        return lambda: value

    def _copy(self, array: np.ndarray) -> torch.Tensor:
        tensor = _host_tensor(array, pinned=False)
        return tensor if self._device is None else tensor.to(self._device)


class CudaTransfer:
    """Copies through pinned memory on a stream of its own, so that compute goes on meanwhile."""

    def __init__(self, device: torch.device):
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def __call__(self, batch: Any) -> Callable[[], Any]:
        tensors = []

        def copy(array: np.ndarray) -> torch.Tensor:
            # The GPU reads only the pinned copy, which torch's allocator holds back until it is done.
            tensors.append(_host_tensor(array, pinned=True).to(self._device, non_blocking=True))
            return tensors[-1]

        with torch.cuda.stream(self._stream):
            value = convert(copy, batch)
        copied = self._stream.record_event()

        def claim() -> Any:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for tensor in tensors:
                tensor.record_stream(stream)  # Or a later copy could overwrite what a queued kernel reads.
            return value

        return claim


def _host_tensor(array: np.ndarray, pinned: bool) -> torch.Tensor:
    """A contiguous tensor in native byte order that shares nothing with `array`."""
    dtype, carrier, torch_carrier = _dtypes(array.dtype)
    if dtype != torch_carrier:
        array = array.view(carrier)
    if pinned:
        tensor = torch.empty(array.shape, dtype=torch_carrier, device="cpu", pin_memory=True)
        np.copyto(tensor.numpy(), array)
    else:
        tensor = torch.from_numpy(array.astype(carrier, order="C"))
    return tensor if dtype == torch_carrier else tensor.view(dtype)


@cache
def _dtypes(source: np.dtype) -> tuple[torch.dtype, np.dtype, torch.dtype]:
    """The tensor's dtype, then the NumPy and torch dtypes in which its bits cross over."""
    dtype = getattr(torch, source.name, None)
    if not isinstance(dtype, torch.dtype):
        raise DataError(f"torch has no {source.name}. Cast that leaf with `map`.")
    # torch has bfloat16 and the 8-bit floats, but does not take them from NumPy.
    carrier = f"uint{8 * source.itemsize}" if source.isbuiltin == 2 else source.name
    return dtype, np.dtype(carrier), getattr(torch, carrier)
