"""The code and plain data of the user's own modules, as the caller has them, restored in an actor."""

import copy
import enum
import functools
import importlib
import inspect
import marshal
import pickle
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import ray

from distinput.runtime import plain_data
from distinput.runtime.guards import Guards
from distinput.runtime.own_code import CachedFunction, is_own


class Module(NamedTuple):
    """One of the user's own modules. Names are qualified, so that they reach into its classes."""

    version: str  # new with each reload
    code: bytes  # of its functions by name, marshalled
    data: dict[str, bytes]  # each value's pickle, or the digest of a large one
    large: dict[str, Any]  # references to the large values, which an actor fetches only if its own differ
    objects: list[str]  # the names of what is not plain data, and so is not sent


def describe_all() -> dict[str, Module]:
    return {
        name: _describe(name, module) for name, module in sys.modules.copy().items() if is_own(name, module)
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
            large = ray.get(wanted.large[place]) if place in wanted.large else None
            with suppress(Exception):  # If it does not unpickle, the import's value stays.
                setattr(owner, attribute, pickle.loads(data) if large is None else copy.deepcopy(large))


def _locate(module: ModuleType, place: str) -> tuple[Any, str]:
    class_name, _, attribute = place.rpartition(".")
    return getattr(module, class_name, None) if class_name else module, attribute


def _present(module: ModuleType, place: str) -> bytes | None:
    """The fingerprint of what is there: empty if nothing is, and `None` if it is not plain data."""
    owner, attribute = _locate(module, place)
    return plain_data.fingerprint(vars(owner)[attribute])[0] if owner and attribute in vars(owner) else b""


def _flags(module: ModuleType, wanted: Module) -> set[str]:
    """The plain data by which the module would take this process for one in which it has been set up."""
    missing = [place for place in wanted.objects if _present(module, place) is not None]
    names = (frozenset(place.rpartition(".")[2] for place in each) for each in (wanted.data, missing))
    return _flags_among(module, *names)


@functools.lru_cache(64)  # Jobs may take turns at every step.
def _flags_among(module: ModuleType, plain: frozenset[str], missing: frozenset[str]) -> set[str]:
    try:
        return Guards(inspect.getsource(module)).to_withhold(plain, missing)
    except OSError, SyntaxError:  # The file is empty, or is being edited.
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
            fingerprint, is_large = plain_data.fingerprint(value)
            if fingerprint:
                data[place] = fingerprint
            else:
                objects.append(place)
            if is_large:
                large[place] = ray.put(value)
    return Module(_versions[name][1], marshal.dumps(code), data, large, objects)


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
    if type(value) not in (FunctionType, staticmethod, classmethod, CachedFunction):
        return None
    value = inspect.unwrap(value)
    return value if type(value) is FunctionType and value.__globals__ is vars(module) else None


_imports = threading.local()
_versions: dict[str, tuple[ModuleSpec | None, str]] = {}  # in the caller; a reload makes a new spec
_imported: dict[str, str] = {}  # in an actor: the version that each module was imported as
_wanted: dict[str, Module] = {}  # in an actor
