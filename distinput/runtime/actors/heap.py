"""Tuning the C allocator for a process that makes and drops large arrays all the time."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 64 << 20  # as much as glibc comes to keep by itself, once it has freed a large block


def keep_freed_memory() -> None:
    """glibc would hand a batch's samples back to the kernel, and fault each page in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES // 2)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
