"""Randomness as a pure function of keys and positions.

Checkpoints depend on these exact values, so they come from our own arithmetic (the SplitMix64
finalizer) and not from a NumPy stream that may change between versions.
"""

import math

import numpy as np

_MASK = (1 << 64) - 1
_STEP = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_SORTED_COUNT = 4096
_ROUNDS = 6


def mix(*parts: int) -> int:
    """One 64-bit key from several integers, whose order matters."""
    key = 0
    for part in parts:
        key = (key + (part + 1) * _STEP) & _MASK
        key = (key ^ key >> 30) * _FIRST & _MASK
        key = (key ^ key >> 27) * _SECOND & _MASK
        key ^= key >> 31
    return key


def scramble(key: int | np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A random uint64 for each position."""
    bits = positions.astype(np.uint64)
    bits += 1
    bits *= _STEP
    bits += key
    bits ^= bits >> 30
    bits *= _FIRST
    bits ^= bits >> 27
    bits *= _SECOND
    bits ^= bits >> 31
    return bits


def permutation(key: int, count: int, window: int | None = None, start: int = 0) -> np.ndarray:
    """`arange(count)` with each consecutive `window` permuted, as at position `start` of a stream."""
    window = max(1, min(window or count, count))
    low_bits = (1 << window.bit_length()) - 1
    # Sorting random bits that carry their own index is several times faster than an argsort.
    bits = scramble(key, np.arange(start, start + count)).reshape(-1, window)
    bits &= _MASK ^ low_bits
    bits |= np.arange(window, dtype=np.uint64)
    bits.sort(axis=1)
    bits &= low_bits
    order = bits.view(np.int64)
    order += np.arange(0, count, window)[:, None]
    return order.reshape(-1)


def permuted(key: int, count: int, positions: np.ndarray) -> np.ndarray:
    """Where a permutation of `arange(count)` sends `positions`. A long one is computed, and never stored."""
    if count <= _SORTED_COUNT:
        return permutation(key, count)[positions]
    # A Feistel network permutes a square. What it sends past `count` is sent on until it lands within.
    side = math.isqrt(count - 1) + 1
    left, right = np.divmod(positions.astype(np.uint64), side)
    for number in range(_ROUNDS):
        left += (scramble(mix(key, number), right) >> 32) * side >> 32
        left, right = right, np.minimum(left, left - side)  # The difference wraps round if it is negative.
    places = left * side + right
    if len(outside := np.flatnonzero(places >= count)):
        places[outside] = permuted(key, count, places[outside])
    return places.view(np.int64)
