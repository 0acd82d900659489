"""Telling the user's own code from libraries, and having Ray pickle it so that it runs as written."""

import functools
import os
import random
import site
import sys
import sysconfig
from annotationlib import ForwardRef
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import ray
from ray import cloudpickle

from distinput import annotations

MAIN = ("__main__", "__mp_main__")  # The second is the main script's name in a spawned process.
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
        os.path.dirname(ray.__file__),
    )
)


def is_own(name: str, module: Any) -> bool:
    """Not the main script, whose functions are pickled with their code and the globals that they use."""
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return type(file) is str and _is_own_file(file) and module.__name__ == name and name not in MAIN


@functools.cache  # A program has thousands of modules, and each distribute asks about all.
def _is_own_file(path: str) -> bool:
    return path.endswith(".py") and not is_library(path)


def is_library(path: str) -> bool:
    return f"{path}{os.sep}".startswith(_LIBRARIES) or "site-packages" in path


def _reduce_cached(function: Any) -> Any:
    """A function with an `lru_cache` pickles by name, which an actor cannot look up in the main script."""
    is_importable = "<locals>" not in function.__qualname__ and function.__module__ not in MAIN
    if is_importable and function.__module__ not in cloudpickle.list_registry_pickle_by_value():
        return function.__qualname__
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_function(pickler: Any, function: FunctionType) -> Any:
    annotations.make_picklable(function)
    return _reduce_by_value(pickler, function)


def _reduce_forward_reference(reference: ForwardRef) -> Any:
    """As a dataclass has for a name that is not imported. It would take its module's globals along."""
    return functools.partial(ForwardRef, module=reference.__forward_module__), (reference.__forward_arg__,)


def _reduce_generator(generator: Any) -> Any:
    """`from random import choice` gives a method of the global generator, of which a copy is never seeded."""
    if generator is _global_generator(type(generator)):
        return _global_generator, (type(generator),)
    return generator.__reduce__()


def _global_generator(kind: type) -> Any:
    method: Any = random.random if kind is random.Random else np.random.rand
    return method.__self__


_reduce_by_value = cloudpickle.CloudPickler._dynamic_function_reduce
cloudpickle.CloudPickler._dynamic_function_reduce = _reduce_function  # type: ignore[assignment, method-assign]
CachedFunction = type(functools.cache(id))
cloudpickle.CloudPickler.dispatch[CachedFunction] = _reduce_cached
cloudpickle.CloudPickler.dispatch[ForwardRef] = _reduce_forward_reference
for _kind in random.Random, np.random.RandomState:
    cloudpickle.CloudPickler.dispatch[_kind] = _reduce_generator

if (_main := sys.modules.get("__mp_main__")) and _main.__name__ == "__mp_main__":
    cloudpickle.register_pickle_by_value(_main)  # An actor cannot import it either.
