"""Borrowing the global generators of `random`, NumPy and torch for a user function."""

import os
import random
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import numpy as np

from distinput import threads

_PATIENCE_SECONDS = 2.0  # A call that keeps the generators longer may never return.


class Loan:
    """A `with` block in which functions may `borrow` the generators. They are put back after it.

    That costs more than a short block of elements, so a loan may cover several. Never yield inside one.
    """

    __slots__ = ("_outer", "saved")

    def __enter__(self) -> "Loan":
        self.saved: tuple[Any, ...] | None = None
        self._outer, _here.loan = _here.loan, self
        return self

    def __exit__(self, *exception: object) -> None:
        _here.loan = self._outer
        if self.saved is not None:
            try:
                set_state(self.saved)
            finally:
                _lock.release()


class borrow:
    """A `with` block around calls of one function. It gives whether they may seed the generators.

    They may not in a thread that runs beside the user's own code, or while another thread has a loan.
    """

    __slots__ = ("_loan", "_own", "_wait")

    def __init__(self, wait: bool):
        self._wait = wait

    def __enter__(self) -> bool:
        self._own = _here.loan is None
        self._loan = loan = _here.loan or Loan().__enter__()
        _here.loan = None  # A pipeline that the function runs must put back the function's generators.
        if loan.saved is None and not threads.is_beside_caller() and _lock.acquire(self._wait):
            loan.saved = get_state()
        return loan.saved is not None

    def __exit__(self, *exception: object) -> None:
        if self._own:
            self._loan.__exit__()
        else:
            _here.loan = self._loan


class Stream:
    """The generators as a function would have them in a process of its own, over many calls."""

    def __init__(self, seeds: Sequence[int]):
        self.ended = False
        self._seeds = seeds
        self._state: tuple[Any, ...] | None = None

    @contextmanager
    def resumed(self) -> Iterator[None]:
        with borrow(wait=True) as lent:
            if lent and self._state:
                set_state(self._state)
            elif lent:
                seed(self._seeds)
            yield
            if lent and not self.ended:
                self._state = get_state()


class _Lock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.active_at = 0.0  # when its holder last began an element
        self.release = self._lock.release

    def acquire(self, wait: bool) -> bool:
        acquired = self._lock.acquire(blocking=False)
        while wait and not acquired and (left := self.active_at + _PATIENCE_SECONDS - monotonic()) > 0:
            acquired = self._lock.acquire(timeout=left)
        if acquired:
            self.active_at = monotonic()
        return acquired


class _Here(threading.local):
    loan: Loan | None = None


_lock, _here = _Lock(), _Here()


def torch_generator() -> Any:
    """`None` unless the program has imported torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed(seeds: Sequence[int]) -> None:
    """With a 32-bit number for each generator."""
    _lock.active_at = monotonic()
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
