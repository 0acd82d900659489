"""The code and plain data of the user's own modules, as the caller has them, restored in an actor."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import hashlib
import importlib
import inspect
import marshal
import os
import pickle
import random
import secrets
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import cloudpickle

from distinput.runtime.guards import Guards

_MAIN = ("__main__", "__mp_main__")  # The second is the main script's name in a spawned process.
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
_PLAIN = (
    *(complex, range, PurePath, enum.Enum, np.ndarray, np.generic, np.dtype, argparse.Namespace),
    *(SimpleNamespace, tuple, collections.OrderedDict, collections.defaultdict, collections.Counter),
)
_REBUILDERS = ("builtins", "copyreg", "numpy")
_LARGE_BYTES = 1 << 20


class Module(NamedTuple):
    """One of the user's own modules. Names are qualified, so that they reach into its classes."""

    version: str  # new with each reload
    code: bytes  # of its functions by name, marshalled
    data: dict[str, bytes]  # each value's pickle, or the digest of a large one
    large: dict[str, Any]  # references to the large values, which an actor fetches only if its own differ
    objects: list[str]  # the names of what is not plain data, and so is not sent


def describe_all() -> dict[str, Module]:
    return {
        name: _describe(name, module) for name, module in sys.modules.copy().items() if _is_own(name, module)
    }


def forget_if_reloaded(modules: dict[str, Module]) -> None:
    """If the caller has reloaded one, all are imported afresh: the others may hold names from it."""
    importlib.invalidate_caches()
    if any(
        name in sys.modules and _imported.get(name, each.version) != each.version
        for name, each in modules.items()
    ):
        for name in modules:
            sys.modules.pop(name, None)
            _imported.pop(name, None)


def restore_all(modules: dict[str, Module]) -> None:
    """Those that have been imported now, and the others when they are."""
    global _wanted
    before, _wanted = _wanted, modules
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    for name in modules.keys() & sys.modules.keys():
        _restore(name, before.get(name))


def _restore(name: str, before: Module | None) -> None:
    """Give an imported module the caller's code and data, where those differ from `before`."""
    wanted, module = _wanted[name], sys.modules[name]
    _imported.setdefault(name, wanted.version)
    if wanted == before:
        return
    code = marshal.loads(wanted.code)
    for place, (owner, attribute) in _places(module).items():
        # The file may have been edited since the caller imported it.
        function = _function(module, vars(owner)[attribute])
        if function and place in code and code[place].co_freevars == function.__code__.co_freevars:
            function.__code__ = code[place]
    new = wanted.data.items() - (before.data.items() if before else set())
    changes = {place: data for place, data in new if _present(module, place) != data}
    withheld = _flags(module, wanted) if changes else set()
    for place, data in changes.items():
        owner, attribute = _locate(module, place)
        if owner and attribute not in withheld:
            stored = wanted.large.get(place)
            setattr(owner, attribute, copy.deepcopy(ray.get(stored)) if stored else pickle.loads(data))


def _locate(module: ModuleType, place: str) -> tuple[Any, str]:
    class_name, _, attribute = place.rpartition(".")
    return getattr(module, class_name, None) if class_name else module, attribute


def _present(module: ModuleType, place: str) -> bytes | None:
    """The fingerprint of what is there: empty if nothing is, and `None` if it is not plain data."""
    owner, attribute = _locate(module, place)
    return _fingerprint(vars(owner)[attribute])[0] if owner and attribute in vars(owner) else b""


def _flags(module: ModuleType, wanted: Module) -> set[str]:
    """The plain data by which the module would take this process for one in which it has been set up."""
    missing = [place for place in wanted.objects if _present(module, place) is not None]
    names = (frozenset(place.rpartition(".")[2] for place in each) for each in (wanted.data, missing))
    return _flags_among(module, *names)


@functools.lru_cache(64)  # Jobs may take turns at every step.
def _flags_among(module: ModuleType, plain: frozenset[str], missing: frozenset[str]) -> set[str]:
    try:
        return Guards(inspect.getsource(module)).to_withhold(plain, missing)
    except (OSError, SyntaxError):  # The file is empty, or is being edited.
        return set()


class _Finder:
    """Has the user's modules restored as they are imported, which may be inside a function, long after."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _wanted:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]  # such as that of an editable install
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with importing():
            super().exec_module(module)
            _imports.names.append(self.name)


@contextmanager
def importing() -> Iterator[None]:
    """Modules are restored when the outermost import ends: until then they may be filling a registry."""
    if hasattr(_imports, "names"):
        yield
        return
    _imports.names = names = list[str]()
    try:
        yield
    finally:
        del _imports.names
        for name in names:
            if name in _wanted and name in sys.modules:
                _restore(name, None)


class _PlainPickler(pickle.Pickler):
    """Refuses what is not plain data. Python does not ask it about numbers, text and built-in containers."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) or inspect.isroutine(value):  # These go by name, to rebuild values.
            home = str(getattr(value, "__module__", None)).partition(".")[0]
            is_plain = home in _REBUILDERS or (isinstance(value, type) and _is_plain_type(value))
        else:
            is_plain = _is_plain_type(type(value))
        if not is_plain:
            raise pickle.PicklingError
        return NotImplemented


def _is_plain_type(kind: type) -> bool:
    is_data = issubclass(kind, _PLAIN) or dataclasses.is_dataclass(kind)
    return is_data and kind.__module__ not in _MAIN and kind is not np.memmap


class _Digest:
    """A file that hashes what is written to it, and keeps only the start."""

    def __init__(self) -> None:
        self.hash, self.start = hashlib.sha256(), bytearray()

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self.start += view[: _LARGE_BYTES - len(self.start)]


def _fingerprint(value: Any) -> tuple[bytes | None, bool]:
    """The pickle of a value that is plain data through and through, or its digest, and whether it is that."""
    if callable(value) or type(value) is ModuleType:
        return None, False
    if type(value) in (
        int,
        float,
        bool,
        NoneType,
    ):  # Most are, and a pickler of our own takes longer to make.
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL), False
    try:
        _PlainPickler(digest := _Digest(), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:  # Whatever stops it, the actor keeps the value that its own import made.
        return None, False
    is_large = len(digest.start) == _LARGE_BYTES
    return digest.hash.digest() if is_large else bytes(digest.start), is_large


def _describe(name: str, module: ModuleType) -> Module:
    if name not in _versions or _versions[name][0] is not module.__spec__:
        _versions[name] = module.__spec__, secrets.token_hex(8)
    code, data, large, objects = {}, {}, {}, []
    # Code that an import hook has rewritten, as pytest's does, would not run without that hook.
    is_as_written = type(module.__spec__ and module.__spec__.loader) in (SourceFileLoader, _Loader)
    for place, (owner, attribute) in _places(module).items():
        value = vars(owner).get(attribute)
        if is_as_written and (function := _function(module, value)):
            code[place] = function.__code__
        elif not attribute.startswith("__"):
            fingerprint, is_large = _fingerprint(value)
            if fingerprint:
                data[place] = fingerprint
            else:
                objects.append(place)
            if is_large:
                large[place] = ray.put(value)
    # Later versions of marshal vary with reference counts, and modules are compared.
    return Module(_versions[name][1], marshal.dumps(code, 2), data, large, objects)


def _places(module: ModuleType) -> dict[str, tuple[Any, str]]:
    """The attributes of a module and of the classes that it defines, by qualified name."""

    def walk() -> Iterator[tuple[str, tuple[Any, str]]]:
        for name, value in vars(module).copy().items():
            yield name, (module, name)
            kind = type(value)
            if issubclass(kind, type) and kind is not enum.EnumType and value.__module__ == module.__name__:
                yield from ((f"{name}.{attribute}", (value, attribute)) for attribute in list(vars(value)))

    return dict(walk())


def _function(module: ModuleType, value: Any) -> FunctionType | None:
    """The function of `module` that `value` is, or wraps."""
    if type(value) not in (FunctionType, staticmethod, classmethod, _Cached):
        return None
    value = inspect.unwrap(value)
    return value if type(value) is FunctionType and value.__globals__ is vars(module) else None


def _is_own(name: str, module: Any) -> bool:
    """Not the main script, whose functions are pickled with their code and the globals that they use."""
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return type(file) is str and _is_own_file(file) and module.__name__ == name and name not in _MAIN


@functools.cache  # A program has thousands of modules, and each distribute asks about all.
def _is_own_file(path: str) -> bool:
    return path.endswith(".py") and not is_library(path)


def is_library(path: str) -> bool:
    return f"{path}{os.sep}".startswith(_LIBRARIES) or "site-packages" in path


def _reduce_cached(function: Any) -> Any:
    """A function with an `lru_cache` pickles by name, which an actor cannot look up in the main script."""
    is_importable = "<locals>" not in function.__qualname__ and function.__module__ not in _MAIN
    if is_importable and function.__module__ not in cloudpickle.list_registry_pickle_by_value():
        return function.__qualname__
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_generator(generator: Any) -> Any:
    """`from random import choice` gives a method of the global generator, of which a copy is never seeded."""
    if generator is _global_generator(type(generator)):
        return _global_generator, (type(generator),)
    return generator.__reduce__()


def _global_generator(kind: type) -> Any:
    method: Any = random.random if kind is random.Random else np.random.rand
    return method.__self__


_Cached = type(functools.cache(id))
cloudpickle.CloudPickler.dispatch[_Cached] = _reduce_cached
for _kind in random.Random, np.random.RandomState:
    cloudpickle.CloudPickler.dispatch[_kind] = _reduce_generator

_imports = threading.local()
_versions: dict[str, tuple[ModuleSpec | None, str]] = {}  # in the caller; a reload makes a new spec
_imported: dict[str, str] = {}  # in an actor: the version that each module was imported as
_wanted: dict[str, Module] = {}  # in an actor

if (_main := sys.modules.get("__mp_main__")) and _main.__name__ == "__mp_main__":
    cloudpickle.register_pickle_by_value(_main)  # An actor cannot import it either.
