"""What user code sees of its process, carried from the caller to the actors.

That is the environment, the folder, the path, the command line, and the code and plain data of the
user's own modules.
Settings hold secrets, so they have no `repr`, and go into no log or checkpoint.
"""

import functools
import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from distinput.runtime import user_modules
from distinput.runtime.own_code import is_library

# Ray sets these for each actor, as its options say.
_RAYS_PREFIXES = ("RAY_", "ONEAPI_DEVICE_SELECTOR", "NEURON_RT_VISIBLE_", "TPU_VISIBLE_", "HABANA_VISIBLE_")
_RAYS_SUFFIX = "_VISIBLE_DEVICES"

_lock = threading.RLock()
_at_import = dict(os.environ)
_names_seen = set(_at_import)  # An actor may have inherited one that has been unset since.
_applied: Settings | None = None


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
        self._argv = list(sys.argv)
        self._modules = user_modules.describe_all()

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """For unpickling the caller's functions. Modules that it has reloaded are imported afresh."""
        with _lock:
            user_modules.forget_if_reloaded(self._modules)
            self.apply()
        with user_modules.importing():
            yield

    def apply(self) -> None:
        """Make them this process's. What has not changed is left alone, since user code may keep state."""
        global _applied
        with _lock:
            before, _applied = _applied, self
            if before is self:
                return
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
            own = [entry for entry in self._path if not is_library(entry)]
            sys.path[:] = dict.fromkeys([*own, *sys.path])
            sys.argv[:] = self._argv
            user_modules.restore_all(self._modules)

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


def _inherited(pid: int) -> bytes:
    """The environment that a process was started with, or nothing if it cannot be read from here."""
    try:
        return Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return b""


def _parse(environment: bytes) -> dict[str, str]:
    """It is empty for a process that has written its title over its environment."""
    entries = [os.fsdecode(entry).partition("=") for entry in environment.split(b"\0")[:-1]]
    return {name: value for name, _, value in entries} if all(sign for _, sign, _ in entries) else {}
