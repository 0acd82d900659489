"""What user code sees of its process, carried from the caller to the actors.

That is the environment, the folder, the path, and the code and plain data of the user's own modules.
Settings hold secrets, so they have no `repr`, and go into no log or checkpoint.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import hashlib
import importlib
import inspect
import io
import marshal
import os
import pickle
import secrets
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import cloudpickle

# Ray sets these for each actor, as its options say.
_RAYS_PREFIXES = ("RAY_", "ONEAPI_DEVICE_SELECTOR", "NEURON_RT_VISIBLE_", "TPU_VISIBLE_", "HABANA_VISIBLE_")
_RAYS_SUFFIX = "_VISIBLE_DEVICES"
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


class Module(NamedTuple):
    """One of the user's own modules. Names are qualified, so that they reach into its classes."""

    version: str  # new with each reload
    code: bytes  # of its functions by name, marshalled
    data: dict[str, bytes]  # pickled one by one


class Settings:
    """The settings of the process that makes this, as they are at that moment."""

    def __init__(self) -> None:
        inherited = _inherited(os.getpid())
        before = _parse(inherited) or _at_import
        _names_seen.update(before, os.environ)
        self._changed = {
            name: os.environ.get(name)
            for name in sorted(_names_seen)
            if name not in os.environ or os.environ[name] != before.get(name)
        }
        # The inherited variables are never sent. A process on this machine can read them for itself.
        self._source = os.getpid(), hashlib.sha256(inherited).digest()
        self._folder = os.getcwd()
        self._path = [os.path.abspath(entry) for entry in sys.path]
        self._modules = {
            name: _describe(name, module)
            for name, module in sys.modules.copy().items()
            if _is_own(name, module)
        }

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """For unpickling the caller's functions. Modules that it has reloaded are imported afresh."""
        with _lock:
            importlib.invalidate_caches()
            if any(
                name in sys.modules and _imported.get(name, module.version) != module.version
                for name, module in self._modules.items()
            ):
                for name in self._modules:  # All go, since the others may hold names from a reloaded one.
                    sys.modules.pop(name, None)
                    _imported.pop(name, None)
            self.apply()
        with _importing():
            yield

    def apply(self) -> None:
        """Make them this process's. What has not changed is left alone, since user code may keep state."""
        with _lock:
            before, _Finder.settings = _Finder.settings, self
            if before is self:
                return
            if before is None:
                sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
            known = before._environment if before else {}
            for name, value in self._environment.items() - known.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            for name in known.keys() - self._environment.keys():
                os.environ.pop(name, None)
            if os.path.isdir(self._folder):  # Another machine may not have it.
                os.chdir(self._folder)
            own = [entry for entry in self._path if not _is_library(entry)]
            sys.path[:] = dict.fromkeys([*own, *sys.path])
            for name in self._modules.keys() & sys.modules.keys():
                self._restore(name, before._modules.get(name) if before else None)

    @functools.cached_property
    def _environment(self) -> dict[str, str | None]:
        pid, digest = self._source
        inherited = _inherited(pid)
        shared = _parse(inherited) if hashlib.sha256(inherited).digest() == digest else {}
        given = ray.get_runtime_context().runtime_env.get("env_vars", {})  # in the actor's options
        return {
            name: value
            for name, value in (shared | self._changed).items()
            if not (name.startswith(_RAYS_PREFIXES) or name.endswith(_RAYS_SUFFIX) or name in given)
        }

    def _restore(self, name: str, before: Module | None) -> None:
        """Give an imported module the caller's code and data, where those differ from `before`."""
        wanted, module = self._modules[name], sys.modules[name]
        _imported.setdefault(name, wanted.version)
        if wanted == before:
            return
        code = marshal.loads(wanted.code)
        for place, (owner, attribute) in _places(module).items():
            # The file may have been edited since the caller imported it.
            function = _function(module, vars(owner)[attribute])
            if function and place in code and code[place].co_freevars == function.__code__.co_freevars:
                function.__code__ = code[place]
        for place, data in wanted.data.items() - (before.data.items() if before else set()):
            class_name, _, attribute = place.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            if owner and (attribute not in vars(owner) or _plain(vars(owner)[attribute]) != data):
                setattr(owner, attribute, pickle.loads(data))


class _Finder:
    """Has the user's modules restored as they are imported, which may be inside a function, long after."""

    settings: Settings | None = None

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if cls.settings is None or name not in cls.settings._modules:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]  # such as that of an editable install
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _importing():
            super().exec_module(module)
            _imports.names.append(self.name)


@contextmanager
def _importing() -> Iterator[None]:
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
            if _Finder.settings and name in _Finder.settings._modules and name in sys.modules:
                _Finder.settings._restore(name, None)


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
    return is_data and kind.__module__ != "__main__" and kind is not np.memmap


def _plain(value: Any) -> bytes | None:
    """The pickle of a value that is plain data through and through."""
    if callable(value):
        return None
    try:
        _PlainPickler(stream := io.BytesIO(), 4).dump(value)
    except Exception:  # Whatever stops it, the actor keeps the value that its own import made.
        return None
    return stream.getvalue()


def _describe(name: str, module: ModuleType) -> Module:
    if _versions.get(name, [None])[0] is not module.__spec__:
        _versions[name] = module.__spec__, secrets.token_hex(8)
    code, data = {}, {}
    # Code that an import hook has rewritten, as pytest's does, would not run without that hook.
    is_as_written = type(module.__spec__ and module.__spec__.loader) in (SourceFileLoader, _Loader)
    for place, (owner, attribute) in _places(module).items():
        value = vars(owner).get(attribute)
        if is_as_written and (function := _function(module, value)):
            code[place] = function.__code__
        elif not attribute.startswith("__") and (pickled := _plain(value)):
            data[place] = pickled
    # Later versions of marshal vary with reference counts, and modules are compared.
    # Later versions of marshal vary with reference counts, and modules are compared.
    return Module(_versions[name][1], marshal.dumps(code, 2), data)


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
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and module.__name__ == name != "__main__"
        and (not _is_library(file))
    )


def _is_library(path: str) -> bool:
    return f"{path}{os.sep}".startswith(_LIBRARIES) or "site-packages" in path


def _inherited(pid: int) -> bytes:
    """The environment that a process was started with, or nothing if it cannot be read from here."""
    try:
        return Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return b""


def _parse(environment: bytes) -> dict[str, str]:
    """It is empty for a process that has written its title over its environment."""
    entries = [os.fsdecode(entry).partition("=") for entry in environment.split(b"\0")[:-1]]
    return {name: value for name, _, value in entries} if all(name for name, _, _ in entries) else {}


def _reduce_cached(function: Any) -> Any:
    """A function with an `lru_cache` pickles by name, which an actor cannot look up in the main script."""
    is_importable = "<locals>" not in function.__qualname__ and function.__module__ != "__main__"
    if is_importable and function.__module__ not in cloudpickle.list_registry_pickle_by_value():
        return function.__qualname__
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


_Cached = type(functools.cache(id))
cloudpickle.CloudPickler.dispatch[_Cached] = _reduce_cached

_lock = threading.RLock()
_imports = threading.local()
_at_import = dict(os.environ)
_names_seen = set(_at_import)  # An actor may have inherited one that has been unset since.
_versions: dict[str, tuple[ModuleSpec | None, str]] = {}  # in the caller; a reload makes a new spec
_imported: dict[str, str] = {}  # in an actor: the version that each module was imported as
