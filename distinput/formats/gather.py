"""Taking many pieces out of a buffer at once."""

import numpy as np


def gather_fixed(data: bytes, starts: np.ndarray | slice, dtype: str) -> np.ndarray:
    """The item of `dtype` that begins at each byte offset in `starts`."""
    count = max(len(data) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray(count, dtype, data, strides=1)[starts]


def gather_slices(data: bytes, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
    return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def gather_joined(data: bytes, starts: np.ndarray, stops: np.ndarray) -> bytes:
    sizes = stops - starts
    if len(sizes) and sizes.min() == sizes.max() > 0:
        return gather_fixed(data, starts, f"V{sizes[0]}").tobytes()
    return b"".join(gather_slices(data, starts, stops))
