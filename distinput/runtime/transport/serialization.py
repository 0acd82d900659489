"""Writing a block of values into shared memory, and reading it back without a copy.

This is pickle between a job's own processes, with arrays laid out beside the pickle.
"""

import io
import pickle
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core.batches import Stacked
from distinput.pipeline.core.blocks import Concrete, Table
from distinput.pipeline.core.collate import Cut
from distinput.pipeline.core.columns import gather, objects
from distinput.pipeline.core.gathers import Gather, copy_all
from distinput.runtime.protocol.messages import Region
from distinput.runtime.transport.pickler import Pickler
from distinput.tensors import reduce_tensor, tensor_type

_ALIGNMENT = 64
_TRAILER = struct.Struct("QQ")  # the bytes of the pickle, and of the largest array
_MINOR = 16  # An array this many times smaller than the largest is copied out, so that it pins only itself.


def pack(blocks: Iterable[Concrete], allocate: Callable[[int], tuple[Region, memoryview]]) -> list[Region]:
    """A region for each block. Its layout is the arrays, the pickle, and a trailer."""
    regions, copies = [], []
    for block in blocks:
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(_portable(block))
        largest = max((array.nbytes for _, array in pickler.arrays), default=0)
        stream.write(_TRAILER.pack(stream.tell(), largest))
        region, memory = allocate(pickler.size + stream.tell())
        memory[pickler.size :] = stream.getbuffer()
        regions.append(region)
        copies += [(rows, _view(memory, offset, rows.dtype, rows.shape)) for offset, rows in pickler.arrays]
    copy_all(copies)
    return regions


def unpack(memory: Any) -> list[Nest]:
    length, largest = _TRAILER.unpack(memory[-_TRAILER.size :])
    split, data = _Unpickler(memory, memory[-_TRAILER.size - length : -_TRAILER.size], largest).load()
    return data if split is None else list(nest.unzip(split, data))


def _portable(block: Concrete) -> tuple[Callable[[Any], Any] | None, Any]:
    if isinstance(block, Stacked):
        return Cut.batches, block.cuts
    if isinstance(block, Table):
        index = block.index
        return iter, nest.map_leaves(
            lambda c: (Gather if isinstance(c, np.ndarray) else gather)(c, index), block.data
        )
    return None, block.elements()


def _view(memory: Any, offset: int, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, offset)


def _placed(*arguments: Any) -> None:
    """Stands for `_read` of the memory that the pickle is read from."""


def _read(memory: Any, largest: int, offset: int, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = _view(memory, offset, dtype, shape)
    return array.copy() if array.nbytes * _MINOR <= largest else array


def _reduce(array: np.ndarray) -> Any:
    if array.dtype != object or not set(map(type, items := array.ravel().tolist())) <= {str, bytes}:
        return array.__reduce__()
    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Noting each string, in case it comes again, takes most of the time.
    pickler.dump(items)
    # An array lies beside the outer pickle, where it is read without a copy.
    return _texts, (np.frombuffer(stream.getvalue(), np.uint8), array.shape)


def _texts(pickled: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return objects(pickle.loads(pickled.data)).reshape(shape)


class _Pickler(Pickler):
    def __init__(self, stream: io.BytesIO):
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[tuple[int, Any]] = []
        self.size = 0
        self._tensor_type = tensor_type()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is self._tensor_type:
            return reduce_tensor(value)
        if kind is not np.ndarray and not isinstance(value, Gather):
            return super().reducer_override(value)
        if value.dtype.hasobject or not value.nbytes:
            return _reduce(value if kind is np.ndarray else value.array())
        offset = self.size
        self.arrays.append((offset, value))
        self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        return _placed, (offset, value.dtype, value.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, memory: Any, data: Any, largest: int):
        super().__init__(io.BytesIO(data))
        self._place = partial(_read, memory, largest)

    def find_class(self, module: str, name: str) -> Any:
        return (
            self._place
            if (module, name) == (__name__, _placed.__name__)
            else super().find_class(module, name)
        )
