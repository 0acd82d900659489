"""What counts as plain data in the user's modules, and so goes to the actors."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import hashlib
import inspect
import pickle
import re
import sys
from pathlib import PurePath
from types import ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np

from distinput.runtime.own_code import MAIN, is_own
from distinput.tensors import reduce_tensor, tensor_type

_PLAIN = (
    *(complex, range, PurePath, enum.Enum, np.ndarray, np.generic, np.dtype, re.Pattern),
    *(datetime.date, datetime.timedelta, datetime.timezone, argparse.Namespace, SimpleNamespace),
    *(tuple, list, dict, collections.deque, collections.UserDict),
)
_TORCH = ("dtype", "device")
_LARGE_BYTES = 1 << 20


def fingerprint(value: Any) -> tuple[bytes | None, bool]:
    """The pickle of a value that is plain data through and through, or its digest, and whether it is that."""
    if callable(value) or type(value) is ModuleType:
        return None, False
    if type(value) in (int, float, bool, NoneType):  # Most are, and a pickler takes longer to make.
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL), False
    try:
        _PlainPickler(digest := _Digest(), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:  # Whatever stops it, the actor keeps the value that its own import made.
        return None, False
    is_large = len(digest.start) == _LARGE_BYTES
    return digest.hash.digest() if is_large else bytes(digest.start), is_large


class _PlainPickler(pickle.Pickler):
    """Refuses what is not plain data. Python does not ask it about numbers, text and built-in containers."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if isinstance(value, type) or inspect.isroutine(value):  # These go by name.
            is_plain = getattr(value, "__module__", None) not in MAIN
        elif kind is tensor_type() and (reduced := reduce_tensor(value)) is not NotImplemented:
            return reduced
        else:
            is_plain = _is_plain_type(kind)
        if not is_plain:
            raise pickle.PicklingError
        return NotImplemented


@functools.lru_cache(1024)
def _is_plain_type(kind: Any) -> bool:
    """Whether its instances are plain data, if all that they hold is."""
    home = kind.__module__
    if home in MAIN or kind is np.memmap:
        return False
    if issubclass(kind, _PLAIN) or dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_fields__"):
        return True
    if home == "torch":
        return kind.__name__ in _TORCH
    # A class of the user's, unless its instances stand for something outside themselves.
    is_resource = any(hasattr(kind, name) for name in ("close", "__del__", "__exit__", "__setstate__"))
    return (
        is_own(home, sys.modules.get(home)) and kind.__getstate__ is object.__getstate__ and not is_resource
    )


class _Digest:
    """A file that hashes what is written to it, and keeps only the start."""

    def __init__(self) -> None:
        self.hash, self.start = hashlib.sha256(), bytearray()

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self.start += view[: _LARGE_BYTES - len(self.start)]
