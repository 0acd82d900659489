"""A copy of a plan to try out, so that the user's own objects stay as they are.

A dataset that opens a file on first use could not be sent to a worker once it had been used here.
"""

import io
import pickle
from types import FunctionType
from typing import Any

import cloudpickle

from distinput import annotations
from distinput.pipeline.core.node import Node
from distinput.pipeline.core.seeds import runs_user_code

_LARGE = 1000  # items
_DATA_PROTOCOLS = "__array__", "__array_interface__", "__arrow_c_stream__"


def disposable(plan: Node) -> Node:
    """`plan` with copies of its functions and their state. Data is shared, so this is quick at any size."""
    stream = io.BytesIO()
    try:
        (pickler := _Pickler(stream)).dump(plan)
        stream.seek(0)
        return _Unpickler(stream, pickler.shared).load()
    except Exception:  # Then it runs in this process only, where it does no harm.
        return plan


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO):
        super().__init__(stream)
        self.shared: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind is FunctionType:
            annotations.make_picklable(value)
        if kind in (list, tuple, dict, set, frozenset, bytes, str):
            is_shared = len(value) > _LARGE
        elif issubclass(kind, Node):
            is_shared = not any(map(runs_user_code, value.walk()))
        else:
            is_shared = issubclass(kind, type) or any(hasattr(kind, name) for name in _DATA_PROTOCOLS)
        if not is_shared:
            return None
        self.shared.append(value)
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, shared: list[Any]):
        super().__init__(stream)
        self._shared = shared

    def persistent_load(self, number: int) -> Any:
        return self._shared[number]
