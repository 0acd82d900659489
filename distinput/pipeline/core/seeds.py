"""The global seed, from which a pipeline seeds the global generators of `random`, NumPy and torch.

It has 32 bits for each generator, made from the state that the caller has that one in. So a program
that seeds only the generator it uses is reproducible, and one that seeds none is not.
"""

import pickle
import random
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from distinput.pipeline.core.generators import torch_generator
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.node import Blocks, Context, Node, State

_latest = [(0, 0)] * 3  # for each generator, the state that it was last found in, and how often


@dataclass(frozen=True, eq=False)
class Seeded(Node):
    """`with_options(seed=...)`."""

    value: int

    def run(self, context: Context, state: State) -> Blocks:
        return self.input.run(context, state)

    def describe(self) -> str:
        return f"with_options(seed={self.value})"

    def identity(self) -> None:
        return None


def global_seed(plan: Node) -> int:
    """Chosen at the first call. Like a shuffle's seed, it holds for datasets that are built on `plan`."""
    nodes = list(plan.walk())
    if given := [node.value for node in nodes if isinstance(node, Seeded)]:
        return forked(0, given[-1])
    if not (callers := list(filter(runs_user_code, nodes))):
        return 0
    cached = vars(callers[-1])  # as a `cached_property` would keep it, so that it is pickled with the plan
    if "_global_seed" not in cached:
        cached["_global_seed"] = _from_generators()
    return cached["_global_seed"]


def runs_user_code(node: Node) -> bool:
    return node.calls_user or hasattr(node, "fn")  # A generator has one, but is not called for each element.


def forked(seed: int, *keys: int) -> int:
    """Another global seed for each value of `keys`, for parts of a plan that must not draw alike."""
    return _packed(generator_keys(seed, *keys))


def generator_keys(seed: int, *keys: int) -> list[int]:
    """A 64-bit key each for `random`, NumPy and torch."""
    return [mix(number, seed >> 32 * number & 0xFFFFFFFF, *keys) for number in range(3)]


def _packed(keys: Iterable[int]) -> int:
    return sum(key >> 32 << 32 * number for number, key in enumerate(keys))


def _from_generators() -> int:
    """Draws nothing. Pipelines that find a generator in the same state are told apart by a count."""
    numpy_state = zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))
    torch_state = generator.initial_seed() if (generator := torch_generator()) else numpy_state
    for number, state in enumerate([hash(random.getstate()[1]), numpy_state, torch_state]):
        last, count = _latest[number]
        _latest[number] = state, count + 1 if state == last else 0
    return _packed(mix(*found) for found in _latest)
