"""A checksum that adds up over batches, whatever their order, their sizes and their zero padding."""

from typing import Any
from zlib import crc32

import numpy as np

from distinput import Ragged

MODULUS = 2**64

_ODD = np.uint64(0x9E3779B97F4A7C15)


def digest(batch: Any, path: str = "") -> int:
    """Covers the structure, the dtypes, the number of rows and the values."""
    if isinstance(batch, dict | tuple):
        children = batch.items() if isinstance(batch, dict) else enumerate(batch)
        return sum(digest(child, f"{path}/{key}") for key, child in children)
    values = batch.values if isinstance(batch, Ragged) else batch
    return (crc32(f"{path} {values.dtype}".encode()) | 1) * (len(batch) + checksum(values))


def checksum(values: np.ndarray) -> int:
    if values.dtype == object:
        return sum(crc32(each.encode() if isinstance(each, str) else each) for each in values.flat)
    bits = values.view(f"u{values.itemsize}")
    if values.itemsize > 1:  # Scrambled, or 1 and 4 would pass for 2 and 3. Bytes are too many to widen.
        bits = bits * _ODD
        bits ^= bits >> np.uint64(32)
    return int(bits.sum(dtype=np.uint64))
