"""Copies of the values that a source or a cache keeps, for functions that may change them in place."""

import copy
import enum
import io
import pickle
import random
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from types import ModuleType, NoneType
from typing import Any

import numpy as np

from distinput.nest import Nest
from distinput.ragged import Ragged

IMMUTABLE = frozenset({str, bytes, NoneType, int, float, bool, complex, *np.sctypeDict.values()}) - {np.void}

_LEFT_ALONE = (enum.Enum, PurePath, ModuleType, random.Random, np.random.Generator, np.random.RandomState)
# What leads to more objects than this is no example, but a vocabulary or a corpus that examples refer to.
_MOST_OBJECTS = 10_000
_BYTES_TO_AN_OBJECT = 1 << 14
_NUMBERS_TO_AN_OBJECT = 32


def copy_value(value: Nest, reads: bool = True) -> Nest:
    """An element of the same types that shares no data with `value`.

    Copying an image that has only been opened decodes it. Without `reads`, such a one is left as it is.
    """
    kind: Any = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return {key: copy_value(child, reads) for key, child in value.items()}
    if kind is list and _are_immutable(value):
        return value.copy()
    if kind is list or kind is tuple:
        return kind([copy_value(child, reads) for child in value])
    if _is_array(kind):
        return _copy_array(value)
    if kind in (set, bytearray, np.void):
        return value.copy()
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([copy_value(child, reads) for child in value])
    if isinstance(value, dict | UserDict):
        copied = copy.copy(value)
        for key, child in value.items():
            copied[key] = copy_value(child, reads)
        return copied
    return _copy_object(value, reads)


def with_own_cells(copied: np.ndarray | Ragged) -> np.ndarray | Ragged:
    """A copy of an array of objects still holds the same objects, so those that can change are copied."""
    cells = copied.values if isinstance(copied, Ragged) else copied
    if cells.dtype.kind == "O" and not _are_immutable(items := cells.ravel().tolist()):
        cells[...] = np.fromiter(map(copy_value, items), object, len(items)).reshape(cells.shape)
    return copied


def is_unread_image(value: Any) -> bool:
    """Whether it is a PIL image that has been opened, and not yet decoded."""
    module = sys.modules.get("PIL.ImageFile")
    return isinstance(value, getattr(module, "ImageFile", ())) and bool(getattr(value, "tile", None))


def _are_immutable(values: list[Any]) -> bool:
    return set(map(type, values)) <= IMMUTABLE


@lru_cache(1024)
def _is_array(kind: type) -> bool:
    return issubclass(kind, np.ndarray | Ragged) or (hasattr(kind, "__dlpack__") and hasattr(kind, "clone"))


def _copy_array(array: Any) -> Any:
    return with_own_cells(array.copy()) if isinstance(array, np.ndarray | Ragged) else array.clone()


@lru_cache(1024)
def _is_left_alone(kind: type) -> bool:
    """What cannot change, and what is no data: a function, a model, a handle, a dataset of ours."""
    if kind is object or issubclass(kind, _LEFT_ALONE):
        return True
    if str(kind.__module__).partition(".")[0] in ("distinput", "pyarrow"):
        return True
    is_tool = issubclass(kind, Callable | Iterator) or hasattr(kind, "__del__")  # type: ignore[arg-type, operator]
    return is_tool and not (hasattr(kind, "__deepcopy__") or issubclass(kind, io.BytesIO | io.StringIO))


def _copy_object(value: Any, reads: bool) -> Any:
    """As much of it as can be copied. An object's own pickling may raise anything."""
    kind: Any = type(value)
    if _is_left_alone(kind) or (not reads and is_unread_image(value)):
        return value
    with suppress(Exception):
        if kind is getattr(sys.modules.get("PIL.Image"), "Image", None):
            return value.copy()  # This is many times quicker than its pickle.
        return copy.deepcopy(value) if hasattr(kind, "__deepcopy__") else _repickled(value, reads)
    with suppress(Exception):
        copied = copy.copy(value)
        for name in [*getattr(copied, "__dict__", ()), *getattr(kind, "__slots__", ())]:
            with suppress(Exception):
                object.__setattr__(copied, name, _repickled(getattr(copied, name), reads))
        return copied
    return value


def _repickled(value: Any, reads: bool) -> Any:
    stream = io.BytesIO()
    (pickler := _Pickler(stream, reads)).dump(value)
    stream.seek(0)
    return _Unpickler(stream, pickler.makers).load()


class _Pickler(pickle.Pickler):
    """Refuses too many objects. It only notes arrays, so a refusal has cost little."""

    def __init__(self, stream: io.BytesIO, reads: bool):
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.makers: dict[int, Callable[[], Any]] = {}  # for what is not pickled, by its id
        self._reads = reads
        self._objects = 0

    def persistent_id(self, value: Any) -> int | None:
        kind: Any = type(value)
        if kind in IMMUTABLE and kind is not bytes:
            return None
        maker: Callable[[], Any] | None
        if _is_array(kind):
            maker, objects = partial(_copy_array, value), value.nbytes // _BYTES_TO_AN_OBJECT
        elif kind is bytes or _is_left_alone(kind) or (not self._reads and is_unread_image(value)):
            maker, objects = partial(_same, value), 0
        elif kind is list and len(value) < _MOST_OBJECTS * _NUMBERS_TO_AN_OBJECT and _are_immutable(value):
            maker, objects = partial(list, value), len(value) // _NUMBERS_TO_AN_OBJECT
        else:
            maker = partial(copy.deepcopy, value) if hasattr(kind, "__deepcopy__") else None
            objects = len(value) if isinstance(value, Sized) else 0
        self._objects += 1 + objects
        if self._objects > _MOST_OBJECTS:
            raise pickle.PicklingError
        if maker is None:
            return None
        self.makers[id(value)] = maker
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, makers: dict[int, Callable[[], Any]]):
        super().__init__(stream)
        self._makers = makers
        self._made: dict[int, Any] = {}

    def persistent_load(self, key: int) -> Any:
        if key not in self._made:
            self._made[key] = self._makers[key]()
        return self._made[key]


def _same(value: Any) -> Any:
    return value
