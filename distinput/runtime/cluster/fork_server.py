"""The process that the embedded Ray's workers are forked from.

It imports Ray, distinput and, for a loader, torch. A worker then starts at once, and shares their memory.
It never connects to Ray and runs no user code, so there is no thread or state for a fork to break.
"""

import ctypes
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from distinput.runtime.cluster import ray_private

_PR_SET_PDEATHSIG = 1


def start(path: str, modules: Sequence[str], private: int) -> None:
    """Fork the server, which listens at `path` and closes the descriptor `private`.

    Only the caller returns. Workers end by `SystemExit`, so it must not be inside a `try`.
    """
    with socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
        if _fork():
            return
        os.close(private)
        environment = set(os.environ)
        for module in modules:
            with suppress(ImportError):  # A worker that needs it will say so.
                importlib.import_module(module)
        gc.freeze()  # A worker's collections would write to every page, and so copy it.
        launcher = _fork_for_each(listener)
    _become_worker(launcher, environment)


def _fork() -> int:
    """`os.fork`, for a child that dies with its parent."""
    parent = os.getpid()
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != parent:
            os._exit(0)
    return child


def _fork_for_each(listener: socket.socket) -> socket.socket:
    """Returns only in a child, with its launcher's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children that end are reaped.
    while True:
        launcher, _ = listener.accept()
        if not _fork():
            return launcher
        launcher.close()


def _become_worker(launcher: socket.socket, inherited: set[str]) -> NoReturn:
    with launcher, launcher.makefile("rb") as request:
        streams = socket.recv_fds(launcher, 1, 3)[1]
        command, environment = marshal.load(request)
        if not (script := ray_private.worker_script(command)):
            os._exit(0)
        launcher.sendall(b".")
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for name in inherited - environment.keys():
        os.environ.pop(name, None)
    os.environ.update(environment)
    os.setpgid(0, 0)  # Ray ends a worker's children by its group.
    for each in (signal.SIGCHLD, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(each, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGINT])  # as under the raylet
    _reseed()
    gc.enable()
    sys.argv[:] = script
    runpy.run_path(script[0], run_name="__main__")
    sys.exit()


def _reseed() -> None:
    """Or all workers would draw the same numbers. `random` sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
