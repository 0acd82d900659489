"""The global seed, from which a pipeline seeds the global generators of `random`, NumPy and torch.

It has 32 bits for each generator, made from the state that the caller has that one in. So a program
that seeds only the generator it uses is reproducible, and one that seeds none is not.

Above those bits, a plan with caches has as many again for the functions before them. Pipelines that share
a cache inherit these from each other, so the checkpoint of each can make what the cache holds again.
"""

import json
import pickle
import random
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distinput.pipeline.core.generators import torch_generator
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.node import Blocks, Context, Node, State

BITS = 96

_latest = [(0, 0)] * 3  # for each generator, the state that it was last found in, and how often


@dataclass(frozen=True, eq=False)
class Seeded(Node):
    """`with_options(seed=...)`."""

    value: int

    def run(self, context: Context, state: State) -> Blocks:
        return self.input.run(context, state)

    def seek(self, count: int) -> list[Any] | None:
        return self.input.seek(count)

    def describe(self) -> str:
        return f"with_options(seed={self.value})"

    def identity(self) -> None:
        return None


@dataclass(eq=False)
class CacheSeed:
    """What a cache's draws follow. It stays with the cache when the plan is rewritten or pickled."""

    tag: int | None = None  # tells it from the other caches in a plan, however many paths lead to it
    inherited: int = 0  # the upper half of the global seed of the latest pipeline that it was in

    def fixed_by(self, context: Context) -> int | None:
        """The global seed for the cache's input, if there is one that every path through the plan gives."""
        upper = context.global_seed >> BITS
        return forked(upper << BITS | upper, self.tag) if upper and self.tag is not None else None

    def by_path(self, context: Context, source: Node) -> int:
        """For a cache that a flat_map has made, and after a checkpoint whose seed has no upper half."""
        seed = context.global_seed
        return forked(seed, context.branch, _tag_of(source)) if self.tag is None else seed


def global_seed(plan: Node, given: int | None = None) -> int:
    """Chosen at the first call. Like a shuffle's seed, it holds for datasets that are built on `plan`."""
    nodes, caches = list(plan.walk()), _caches(plan)
    if given is None:
        given = next((node.value for node in reversed(nodes) if isinstance(node, Seeded)), None)
    if given is not None:
        seed = upper = forked(0, given)
    elif callers := list(filter(runs_user_code, nodes)):
        kept = vars(callers[-1])  # as a `cached_property` would keep it, so that it is pickled with the plan
        if "_global_seed" not in kept:
            kept["_global_seed"] = _from_generators()
        seed = kept["_global_seed"]
        upper = next((cache.inherited for cache in caches if cache.inherited), seed)
    else:
        return 0
    seed_caches(plan, seed := upper << BITS | seed if caches else seed)
    return seed


def seed_caches(plan: Node, seed: int) -> None:
    """Tell the plan's caches apart, and have other pipelines that read them follow global seed `seed`."""
    taken = set()
    for cache, source in _caches(plan).items():
        tag = _tag_of(source) if cache.tag is None else cache.tag
        while tag in taken:
            tag += 1
        taken.add(tag)
        cache.tag, cache.inherited = tag, seed >> BITS


def runs_user_code(node: Node) -> bool:
    return node.calls_user or hasattr(node, "fn")  # A generator has one, but is not called for each element.


def forked(seed: int, *keys: int) -> int:
    """Another global seed for each value of `keys`, for parts of a plan that must not draw alike."""
    return seed >> BITS << BITS | _packed(generator_keys(seed, *keys))


def of_shard(seed: int, shard: int) -> int:
    """The global seed of a shard that has data, and caches, of its own."""
    upper = seed >> BITS
    return forked((upper and forked(upper, shard)) << BITS | seed % (1 << BITS), shard)


def generator_keys(seed: int, *keys: int) -> list[int]:
    """A 64-bit key each for `random`, NumPy and torch."""
    return [mix(number, seed >> 32 * number & 0xFFFFFFFF, *keys) for number in range(3)]


def _caches(plan: Node) -> dict[CacheSeed, Node]:
    """Those that follow user code, each with its input."""
    caches = {cache: node.input for node in plan.walk() if (cache := getattr(node, "cache_seed", None))}
    return {cache: source for cache, source in caches.items() if any(map(runs_user_code, source.walk()))}


def _tag_of(source: Node) -> int:
    """It does not count the caches before it, since a resumed mix may have gained one."""
    return zlib.crc32(json.dumps([node.identity() for node in source.walk()], default=int).encode())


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
