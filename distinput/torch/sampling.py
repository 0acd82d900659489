"""Samplers: what they stand for on several ranks, and drawing an epoch's order from them."""

import zlib
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from distinput.pipeline.core import generators
from distinput.pipeline.core.hashing import mix

RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
OWN_SAMPLERS = (*RANDOM_SAMPLERS, data.SequentialSampler, data.DistributedSampler)
_MOST_DRAWS = 10_000_000  # or twice the sampler's length, if that is more
_SIGNED_KEYS = 32


class Order(NamedTuple):
    """An epoch's keys for a map-style dataset."""

    keys: Any  # an array, unless some are not integers
    sizes: np.ndarray | None  # of a batch sampler's batches

    def signature(self) -> int:
        """Shows whether a resume has drawn what the saved run drew."""
        head = self.keys[:_SIGNED_KEYS]
        return zlib.crc32(head.tobytes()) if isinstance(head, np.ndarray) else 0


class _Unpadded:
    """Every `step`th key of a `DistributedSampler`'s shuffle."""

    def __init__(self, sampler: Any, first: int, step: int):
        self._sampler = sampler
        length = len(sampler.dataset)
        self._positions = range(first, length - sampler.drop_last * (length % sampler.num_replicas), step)

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[int]:
        given, positions = self._sampler, self._positions
        whole: Any = data.DistributedSampler(given.dataset, 1, 0, given.shuffle, given.seed)
        whole.set_epoch(given.epoch)
        return islice(whole, positions.start, positions.stop, positions.step)


def innermost(sampler: Any) -> Any:
    return innermost(sampler.sampler) if type(sampler) is data.BatchSampler else sampler


def for_ranks(sampler: Any, ranks: int, presharded: bool) -> Any:
    """What to draw from in place of `sampler`."""
    if type(sampler) is data.BatchSampler:
        inner = for_ranks(sampler.sampler, ranks, presharded)
        return data.BatchSampler(inner, sampler.batch_size, sampler.drop_last)
    if not isinstance(sampler, data.DistributedSampler) or ranks == 1:
        return sampler
    is_plain = type(sampler) is data.DistributedSampler
    if is_plain and sampler.num_replicas == ranks:
        return _Unpadded(sampler, sampler.rank, ranks) if presharded else _Unpadded(sampler, 0, 1)
    if presharded or sampler.num_replicas == 1:
        return sampler
    if not is_plain:
        raise ValueError(f"{type(sampler).__name__} gives each rank a share, so it needs presharded=True.")
    raise ValueError(
        f"The DistributedSampler is for {sampler.num_replicas} replicas, and the loader's group has {ranks} "
        "ranks. Pass the data-parallel process group as group=."
    )


def draw(sampler: Any, is_batched: bool, seed: int) -> Order:
    """All that `sampler` yields. Whatever it takes from the global generators follows from `seed`."""
    keys: list[Any] = []
    sizes = []
    with seeded(seed), ExitStack() as undo:
        if generator := generator_of(sampler):
            undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        items, stated = iter(sampler), 2 * (length_of(sampler) or 0)
        if is_batched:
            for batch in items:
                before = len(keys)
                keys += batch
                sizes.append(len(keys) - before)
                if len(sizes) > stated and len(keys) > _MOST_DRAWS:
                    break
        else:
            keys += islice(items, max(stated, _MOST_DRAWS))
        if next(items, None) is not None:
            raise ValueError(
                f"{type(sampler).__name__} seems endless, and a sampler is drawn whole for each epoch. "
                "Give it an end and a __len__, or use an IterableDataset."
            )
    are_integers = all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, keys)))
    batches = np.array([size for size in sizes if size], np.int64) if is_batched else None
    return Order(np.array(keys, np.int64) if are_integers else keys, batches)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The global generators follow from `seed`, which is torch's `initial_seed()`, and are then put back."""
    with generators.borrow(wait=True) as may_seed:
        if may_seed:
            generators.seed([mix(seed, number) >> 32 for number in range(3)])
            torch.default_generator.manual_seed(seed)
        yield


def generator_of(sampler: Any) -> Any:
    """The generator that one of torch's samplers was given."""
    sampler = innermost(sampler)
    return sampler.generator if type(sampler) in RANDOM_SAMPLERS else None


def length_of(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError, NotImplementedError:  # A wrapper has the method whether or not what it wraps does.
        return None
