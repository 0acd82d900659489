"""Sending a rank's objects to its workers as `fork` would: they share large arrays until they write."""

import hashlib
import io
import mmap
import os
import pickle
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray import cloudpickle

from distinput.runtime.cluster import ray_private
from distinput.tensors import reduce_tensor

_LARGE_BYTES = 1 << 16


@dataclass(frozen=True)
class Parcel:
    """A file on the sender's machine, which lasts as long as the sender's `Parcel`."""

    path: str
    digest: str
    spans: tuple[tuple[int, int], ...]  # of the pickle, and then of its large buffers

    @classmethod
    def of(cls, value: Any, earlier: Parcel | None = None) -> Parcel:
        """`earlier` itself, if `value` has not changed since."""
        pieces, digest = _pickled(value), hashlib.sha1(usedforsecurity=False)
        for piece in pieces:
            digest.update(piece)
        if earlier and earlier.digest == digest.hexdigest():
            return earlier
        descriptor, path = tempfile.mkstemp(prefix="dataset-", dir=ray_private.session_folder())
        spans = []
        with open(descriptor, "wb") as file:
            for piece in pieces:
                start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
                spans.append((start, start + file.write(piece)))
        parcel = cls(path, digest.hexdigest(), tuple(spans))
        weakref.finalize(parcel, _remove, path, os.getpid())
        return parcel

    def open(self) -> Any:
        with open(self.path, "rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        pickled, *buffers = (memory[start:stop] for start, stop in self.spans)
        return pickle.loads(pickled, buffers=buffers)


def _pickled(value: Any) -> list[memoryview]:
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _LARGE_BYTES:
            large.append(buffer.raw())
        return buffer.raw().nbytes < _LARGE_BYTES

    try:
        _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=is_small).dump(value)
    except Exception as error:
        raise TypeError(
            f"The dataset, collate_fn, count or worker_init_fn cannot be pickled for the workers: {error}. "
            "Open files and connections in worker_init_fn or at their first use, or pass num_workers=0."
        ) from error
    return [stream.getbuffer(), *large]


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            return reduce_tensor(value)
        if type(value) in (np.ndarray, np.memmap):
            return _reduce_mapped(value)
        return super().reducer_override(value)


def _reduce_mapped(array: np.ndarray) -> Any:
    """An array that is mapped from a file goes by its path. NumPy would pickle all its contents."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    path = whole.filename if type(whole) is np.memmap else None
    if not (path and array.size and whole.mode != "c" and os.path.exists(path)):
        return NotImplemented
    mapping = path, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    return _mapped, (mapping, array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides)


def _mapped(mapping: tuple[Any, ...], shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    path, mode, start, size = mapping
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode, start, size), offset, strides)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave it to its parent.
        Path(path).unlink(missing_ok=True)
