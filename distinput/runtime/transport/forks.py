"""A forked child has its parent's Ray objects, but none of the threads behind them."""

import atexit
import ctypes
import os
import sys

import ray

from distinput.errors import DistinputError

_is_forked = False


def check_not_forked() -> None:
    if _is_forked:
        raise DistinputError(
            "A forked process cannot use its parent's connection to Ray. Start the process with 'spawn' and "
            "send it a stream. In place of torch's DataLoader, use distinput.torch.DataLoader."
        )


def is_forked() -> bool:
    return _is_forked


def _leave_ray_to_the_parent() -> None:
    global _is_forked
    if ray.is_initialized() and not _is_forked:
        _is_forked = True
        atexit.unregister(ray.shutdown)  # Shutting down would wait for the missing threads.
        atexit.register(_skip_rays_destructors)


def _skip_rays_destructors() -> None:
    """Ray's Python objects would crash as the interpreter ends, and its C++ objects after that."""
    held = [
        vars(module).copy()
        for name, module in sys.modules.copy().items()
        if name.startswith("ray.") and module
    ]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


os.register_at_fork(after_in_child=_leave_ray_to_the_parent)
