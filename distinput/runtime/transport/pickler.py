"""cloudpickle, which is slow to find out that our own classes and functions can go by name."""

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ray import cloudpickle


class Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        is_ours = str(value.__module__).startswith("distinput.") and "<" not in value.__qualname__
        return NotImplemented if is_ours else super().reducer_override(value)


def dumps(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback).dump(value)
    return stream.getvalue()
