"""What a user function has from the run that it is part of: seeded generators, and threads."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np

from distinput.pipeline.core import generators
from distinput.pipeline.core.hashing import scramble
from distinput.pipeline.core.meter import Habit
from distinput.pipeline.core.node import Context, Node
from distinput.pipeline.core.seeds import generator_keys, runs_user_code
from distinput.threads import lock_for

# Seeding costs more than many functions do. So one that has been called this often without a draw, and
# is quick, is seeded once a block, and each block is checked for a draw.
_TRIAL_CALLS = 256
_SLOW_SECONDS = 0.0002
_TRIAL_SECONDS = 2.0  # A trial holds up reading ahead, so there it is cut short for a slow function.
_CODE_FIELDS = "fn", "size_fn", "sequence"


def stage_of(node: Node) -> Any:
    """What the names of its functions' habits begin with."""
    return getattr(node, "stage", type(node))


class Caller:
    """Function `number` of `node`, in one run of it."""

    def __init__(self, node: Node, context: Context, number: int = 0):
        self.context = context
        self._node = node
        self._number = number

    @cached_property
    def depth(self) -> int:
        """Tells the operation from those before it, however the plan is rewritten for a worker.

        It counts back to where inputs join, since a resumed mix may have gained one. Those before that
        have another branch or another seed.
        """
        node, depth = self._node, int(runs_user_code(self._node))
        while len(node.inputs) == 1 and not hasattr(node, "weights"):
            node = node.input
            depth += runs_user_code(node)
        return depth

    @cached_property
    def habit(self) -> Habit:
        return self.context.meter.habits[self._name]

    @property
    def makes_no_draws(self) -> bool:
        """Whether it has been through its trial without one."""
        return not self.habit.draws and self.habit.calls >= _TRIAL_CALLS

    def pool(self, threads: int) -> ThreadPoolExecutor:
        return self.context.meter.pool(self._name, threads)

    def draws_like(self, other: Caller) -> bool:
        """Whether the two give an element the same seeds, so that their blocks can be joined."""
        return self is other or (self._name, self.context.epoch) == (other._name, other.context.epoch)

    def seeds(self, keys: np.ndarray) -> list[list[int]]:
        """What the generators are seeded with for elements that have these keys."""
        return (np.stack([scramble(key, keys) for key in self._keys], axis=1) >> 32).tolist()

    @contextmanager
    def seeding_each(self, elements: list[Any], keys: Callable[[], np.ndarray]) -> Iterator[Iterable[Any]]:
        """Gives `elements`, with the generators seeded for each as it is taken."""
        with generators.borrow(not self.makes_no_draws, self._may_steer()) as lent, self._lock:
            seeded = _Seeded(self, elements, keys)
            yield chain.from_iterable(seeded.runs()) if lent else elements
            seeded.check()

    @contextmanager
    def seeding_once(self, in_threads: bool = False) -> Iterator[None]:
        """For a call that makes many elements at once. Afterwards, `habit` tells whether it drew."""
        must = not in_threads and self._may_steer()
        with generators.borrow(self.habit.calls < _TRIAL_CALLS, must) as lent, self._lock:
            seeds = generators.seed_anyhow() if lent else None
            self.habit.calls += 1
            try:
                yield
            finally:
                self.habit.draws |= seeds is not None and generators.drawn_since(seeds)

    @contextmanager
    def drawing_from(self, stream: generators.Stream, made: list[Any]) -> Iterator[None]:
        """For a generator, which adds its values to `made`."""
        borrow, on_trial = generators.borrow(True, self._may_steer()), self.habit.calls < _TRIAL_CALLS
        with borrow as lent, self._lock, stream.resumed(on_trial) if lent else nullcontext():
            yield
        self.habit.calls += len(made)
        self.habit.draws |= stream.is_used

    def unless_it_draws[Made](self, attempt: Callable[[], Made]) -> Made | None:
        """The result of a call that makes many elements at once, or `None` if the function draws."""
        habit = self.habit
        while not habit.draws:
            is_first = not habit.calls
            with self.seeding_once():
                made = attempt()
            if not habit.draws:
                return made
            habit.draws = not is_first  # A first call may only have imported or set up something that drew.
        return None

    def _may_steer(self) -> bool:
        """Whether its draws may decide where examples fall, so that a resume must repeat them."""
        habit, meter = self.habit, self.context.meter
        if self.context.probing or not (self.context.steering or self._node.steers):
            return False
        seconds = meter.seconds.get(meter.current or "", 0)
        may = habit.draws or (habit.calls < _TRIAL_CALLS and seconds < _TRIAL_SECONDS)
        (meter.steering.add if may else meter.steering.discard)(self._name)
        return may

    @cached_property
    def _lock(self) -> AbstractContextManager[Any]:
        """Keeps out another iterator, whose thread may be reading ahead even after it has been dropped."""
        code = [getattr(self._node, name) for name in _CODE_FIELDS if hasattr(self._node, name)]
        return lock_for(code[0]) if code and self.context.meter.locks_code else nullcontext()

    @cached_property
    def _name(self) -> tuple[Any, ...]:
        """The same for every pass of a repeat, and for every dataset that a flat_map makes."""
        return stage_of(self._node), self.depth, self._number, self.context.branch, self.context.global_seed

    @cached_property
    def _keys(self) -> list[int]:
        context = self.context
        return generator_keys(context.global_seed, context.branch, self.depth, self._number, context.epoch)


class _Seeded:
    def __init__(self, caller: Caller, elements: list[Any], keys: Callable[[], np.ndarray]):
        self._caller = caller
        self._elements = elements
        self._keys = keys
        self._unchecked: Any = None  # the latest seeds, until it is known whether they were drawn from
        self._left: Any = iter(elements)
        self._start = perf_counter()

    def runs(self) -> Iterator[Iterable[Any]]:
        """The elements that share a seed, each run given once the generators have been seeded for it."""
        habit, left = self._caller.habit, self._left
        if habit.draws or habit.slow or habit.calls < _TRIAL_CALLS:
            for seeds in self._all_seeds():
                self._check_draws()
                if not (habit.draws or habit.slow or habit.calls < _TRIAL_CALLS):
                    break
                generators.seed(seeds)
                self._unchecked = None if habit.draws or habit.calls >= _TRIAL_CALLS else seeds
                habit.calls += 1
                yield (next(left),)
            else:
                return
        self._unchecked = generators.seed_anyhow()
        yield left

    def check(self) -> None:
        self._check_draws()
        if calls := len(self._elements) - self._left.__length_hint__():
            self._caller.habit.slow = perf_counter() - self._start > _SLOW_SECONDS * (calls + 1)

    def _all_seeds(self) -> Iterator[list[int]]:
        keys = self._keys()
        for start in range(0, len(keys), _TRIAL_CALLS):
            yield from self._caller.seeds(keys[start : start + _TRIAL_CALLS])

    def _check_draws(self) -> None:
        if self._unchecked is not None:
            self._caller.habit.draws |= generators.drawn_since(self._unchecked)
            self._unchecked = None
