"""A forked child has its parent's Ray objects, but none of the threads behind them."""

import atexit
import ctypes
import os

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
    """At exit, Ray's Python handler would wait for those threads, and its C++ handler would crash."""
    global _is_forked
    if ray.is_initialized():
        _is_forked = True
        atexit.unregister(ray.shutdown)
        if hasattr(libc := ctypes.CDLL(None), "on_exit"):  # It runs after Python has ended, before Ray's.
            libc.on_exit(libc._exit, None)


os.register_at_fork(after_in_child=_leave_ray_to_the_parent)
