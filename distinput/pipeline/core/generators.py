"""Borrowing the global generators of `random`, NumPy and torch for a user function."""

import os
import random
import struct
import sys
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from distinput import threads

_PATIENCE_SECONDS = 2.0  # A function that keeps the generators longer may never return.


class Loan:
    """A `with` block in which this thread may seed the generators. They are put back after it.

    It is false if they cannot be had: in a thread that runs beside the user's own code, or while a
    function of another pipeline has them.
    """

    _lock = threading.RLock()
    _lent_at = 0.0

    def __init__(self, wait: bool):
        self._wait = wait
        self._saved: tuple[Any, ...] | None = None

    def __bool__(self) -> bool:
        return self._saved is not None

    def __enter__(self) -> "Loan":
        if not threads.is_beside_caller():
            saved = self._acquire() and get_state()
            self._saved = saved or None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._saved is not None:
            try:
                set_state(self._saved)
            finally:
                self._lock.release()

    def _acquire(self) -> bool:
        acquired = self._lock.acquire(blocking=False)
        while not acquired and self._wait and (left := Loan._lent_at + _PATIENCE_SECONDS - monotonic()) > 0:
            acquired = self._lock.acquire(timeout=left)
        if acquired:
            Loan._lent_at = monotonic()
        return acquired


def torch_generator() -> Any:
    """`None` unless the program has imported torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed(seeds: Sequence[int]) -> None:
    """With a 32-bit number for each generator."""
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    if generator := torch_generator():
        generator.manual_seed(seeds[2])  # `torch.manual_seed` takes a hundred times as long.


def seed_anyhow() -> Sequence[int]:
    """For draws that cannot be made reproducible, and need only differ from all others."""
    seed(seeds := struct.unpack("3I", os.urandom(12)))
    return seeds


def drawn_since(seeds: Sequence[int]) -> bool:
    """Whether any generator has been used since `seed(seeds)`."""
    found = _draw()
    seed(seeds)
    return found != _draw()


def get_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state(legacy=False)
    if "key" in (words := numpy_state["state"]):
        words["key"] = words["key"].tolist()  # NumPy takes a list back twenty times as quickly.
    generator = torch_generator()
    return random.getstate(), numpy_state, generator and generator.get_state()


def set_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if state[2] is not None:
        torch_generator().set_state(state[2])


def _draw() -> tuple[Any, ...]:
    generator = torch_generator()
    return random.random(), np.random.random(), generator and generator.get_state().numpy().tobytes()
