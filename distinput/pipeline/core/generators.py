"""Borrowing the global generators of `random`, NumPy and torch for a user function."""

import os
import random
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from time import monotonic
from typing import Any, ClassVar

import numpy as np

from distinput import threads

_PATIENCE_SECONDS = 2.0  # A call that keeps the generators longer may never return.


class Scope:
    """A `with` block. Leaving it also ends those inside it, whose own exit Ctrl-C may have cut short."""

    is_locked: ClassVar[bool] = (
        False  # The thread must not stand still in it: its consumer may want the lock.
    )
    saved: tuple[Any, ...] | None = None  # the state to put the generators back in
    has_asked = False  # for `_lock`

    def __enter__(self) -> Any:
        _here.scopes.append(self)

    def __exit__(self, *exception: object) -> None:
        while self in (scopes := _here.scopes):
            last = scopes[-1]
            if last.saved is not None:
                set_state(last.saved)
            if last.has_asked:
                with suppress(RuntimeError):  # It did not get the lock, or has released it.
                    _lock.release()
            scopes.pop()


class Loan(Scope):
    """A block in which functions may `borrow` the generators. They are put back after it.

    That costs more than a short block of elements, so a loan may cover several. Never yield inside one.
    """


class Locked(Scope):
    """Goes around a lock that functions run under. If one `must` be seeded, a thread stands still first."""

    is_locked = True

    def __init__(self, must: bool):
        self._must = must

    def __enter__(self) -> bool:
        """Gives whether the user's own code is idle."""
        consumer, scopes = threads.consumer_here(), _here.scopes
        is_alone = consumer is None or (
            self._must and consumer.is_idle(wait=not any(map(attrgetter("is_locked"), scopes)))
        )
        scopes.append(self)
        return is_alone


class borrow(Locked):
    """Goes around calls of one function, and gives whether they may seed the generators.

    They may not while another thread has a loan, which `wait` waits for. A thread that runs beside the user's
    own code may seed them only if it `must`, and then stands still until that code is waiting for it.
    """

    def __init__(self, wait: bool, must: bool = False):
        self._wait = wait
        self._must = must

    def __enter__(self) -> bool:
        # A pipeline that a function runs must put back the function's generators, so it has its own loan.
        scopes = _here.scopes
        loan = scopes[-1] if scopes and type(scopes[-1]) is Loan else self
        if super().__enter__() and loan.saved is None:
            is_held = any(map(attrgetter("saved"), scopes))
            loan.has_asked = not is_held
            if is_held or _lock.acquire(self._wait):
                loan.saved = get_state()
        return loan.saved is not None


class Stream:
    """The generators as a function would have them in a process of its own, over many calls."""

    def __init__(self, seeds: Sequence[int]):
        self.ended = False
        self._seeds = seeds
        self._state: tuple[Any, ...] | None = None  # once it has been drawn from

    @property
    def is_used(self) -> bool:
        return self._state is not None

    @contextmanager
    def resumed(self, on_trial: bool) -> Iterator[None]:
        """Goes inside a `borrow`. The last call is checked for a draw only `on_trial`, as that is costly."""
        if self._state:
            set_state(self._state)
        else:
            seed(self._seeds)
        yield
        if self.ended and not on_trial:
            return
        state = get_state()
        if self._state or drawn_since(self._seeds):
            self._state = state


class _Lock:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # It knows its owner, so no other thread can release it.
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
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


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
