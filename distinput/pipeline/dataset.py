"""The public face of a plan: each method checks its arguments and adds one operation."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from distinput import nest
from distinput.errors import check_index, check_int
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.collate import KeepRagged, Listed, Pad, Stack
from distinput.pipeline.core.explain import explain
from distinput.pipeline.core.node import Node, Seed, drawn_seeds, is_endless
from distinput.pipeline.core.seeds import Seeded, global_seed
from distinput.pipeline.file_sources import FileSources
from distinput.pipeline.iterator import DatasetIterator
from distinput.pipeline.ops import combine, dropping, functions, grouping, mix, nested, order, sources
from distinput.pipeline.ops.bucket import BatchBySize, Bucket
from distinput.pipeline.ops.cache import Cache
from distinput.pipeline.ops.pack import Pack, PackWhole
from distinput.pipeline.ops.shuffle import Shuffle
from distinput.pipeline.ops.window import Window
from distinput.pipeline.options import (
    AUTOTUNE,
    INFINITE_CARDINALITY,
    SHARD_HINT,
    UNKNOWN_CARDINALITY,
    AutoShardPolicy,
)

Fn = Callable[..., Any]


class Dataset(FileSources):
    """An immutable, lazy pipeline. Start with one of the static methods; each `iter()` is the next epoch."""

    def __init__(self, plan: Node):
        if not isinstance(plan, Node):
            raise TypeError("Make a Dataset with one of its sources, such as Dataset.from_tensor_slices.")
        if type(plan) is not sources.Slices and plan.exact:  # `Slices.of` has checked all there is.
            _ = plan.spec  # What can be checked without running anything fails here, where it was written.
        super().__init__(plan)
        self._epoch = 0
        self._loaded_seed: int | None = None  # the global seed of a checkpoint

    # Sources

    @staticmethod
    def range(*args: int) -> Dataset:
        """int64 numbers, with the arguments of Python's `range`."""
        numbers = range(*[check_int("Each argument of range", arg) for arg in args])
        if max(map(abs, (*args, numbers.stop - numbers.start))) >= 2**63:
            raise ValueError(f"{numbers} does not fit int64.")
        return Dataset(sources.Range(numbers))

    @staticmethod
    def from_tensors(value: Nest) -> Dataset:
        """One element."""
        row = nest.map_leaves(lambda leaf: columns.as_ndarray(leaf)[None], value)
        return Dataset(sources.Slices.of(row, "from_tensors"))

    @staticmethod
    def from_tensor_slices(value: Nest) -> Dataset:
        """The rows of a nest of arrays. The arrays are not copied, so leave them unchanged."""
        return Dataset(sources.Slices.of(value, "from_tensor_slices"))

    @staticmethod
    def from_sequence(sequence: Any) -> Dataset:
        """Anything with `__len__` and `__getitem__`, such as a torch or Hugging Face dataset."""
        if not (hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")):
            raise TypeError(
                f"from_sequence needs __len__ and __getitem__, which {type(sequence).__name__} lacks."
            )
        return Dataset(sources.FromSequence(sequence, len(sequence)))

    @staticmethod
    def from_generator(fn: Callable[[], Iterable[Nest]]) -> Dataset:
        """What `fn()` yields. One worker calls it for each pass. A resume replays it, so it must repeat."""
        return Dataset(sources.FromGenerator(_function("from_generator", fn)))

    @staticmethod
    def zip(*datasets: Any) -> Dataset:
        """Elements side by side, until the shortest input ends. Takes datasets, or one nest of them."""
        structure = datasets[0] if len(datasets) == 1 else datasets
        structure = tuple(structure) if isinstance(structure, list) else structure
        inputs = _plans("zip", nest.leaves(structure))
        numbers = iter(range(len(inputs)))
        return Dataset(combine.Zip(nest.map_leaves(lambda _: next(numbers), structure), inputs=inputs))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset] | Mapping[str, Dataset],
        weights: Sequence[float] | Mapping[str, float] | None = None,
        seed: int | None = None,
        *,
        size: Fn | None = None,
    ) -> Dataset:
        """Each element from a dataset drawn by weight. When one ends, the others go on.

        A dict gives the datasets names. With `size`, such as `len`, the weights are shares of the
        elements' total size, and not of their number.
        """
        names = tuple(datasets) if isinstance(datasets, Mapping) else None
        if not all(isinstance(name, str) for name in names or ()):
            raise TypeError(f"The names of datasets must be text, not {names}.")
        plans = _plans(
            "sample_from_datasets", datasets.values() if isinstance(datasets, Mapping) else datasets
        )
        settings: dict[str, Any] = {"weights": _weights(weights, names, len(plans)), "names": names}
        kind = mix.Sample if size is None else partial(mix.SampleBySize, size_fn=_function("size", size))
        return Dataset(kind(**settings, seed=Seed.of(seed), inputs=plans).check())

    # Functions

    def map(self, fn: Fn, num_parallel_calls: int | None = None, vectorized: bool = False) -> Dataset:
        """`fn` of each element, in order. A `vectorized` one is given any number of rows at once."""
        return self._add(functions.Map, _function("map", fn), bool(vectorized), _threads(num_parallel_calls))

    def random_map(self, fn: Fn, seed: int | None = None, num_parallel_calls: int | None = None) -> Dataset:
        """Calls `fn(..., rng=Generator)`, with randomness that does not depend on workers or restores."""
        depth = sum(isinstance(node, functions.RandomMap) for node in self.plan.walk())
        fn, threads = _function("random_map", fn), _threads(num_parallel_calls)
        return self._add(functions.RandomMap, fn, False, threads, seed=Seed.of(seed), depth=depth)

    def filter(self, fn: Fn, vectorized: bool = False) -> Dataset:
        """The elements for which `fn` is true. A `vectorized` one returns a bool for each row."""
        return self._add(dropping.Filter, _function("filter", fn), bool(vectorized))

    def flat_map(self, fn: Callable[..., Dataset]) -> Dataset:
        """The elements of the dataset that `fn` returns for each element, one dataset after another."""
        return self._add(nested.FlatMap, _function("flat_map", fn), seed=Seed.of(None))

    def interleave(self, fn: Callable[..., Dataset], cycle_length: int, block_length: int = 1) -> Dataset:
        """Like `flat_map`, taking `block_length` elements in turn from `cycle_length` open datasets."""
        return self._add(
            nested.Interleave,
            _function("interleave", fn),
            seed=Seed.of(None),
            cycle_length=check_int("cycle_length", cycle_length, 1),
            block_length=check_int("block_length", block_length, 1),
        )

    def ignore_errors(self, max_errors: int = 100) -> Dataset:
        """Drops elements that failed upstream: at most `max_errors` in each pass over it.

        A file that cannot be fetched, has changed, or was cut inside a record still raises.
        """
        return self._add(dropping.IgnoreErrors, check_int("max_errors", max_errors, 0))

    # Order

    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = None, reshuffle_each_iteration: bool = True
    ) -> Dataset:
        """Permutes consecutive windows of `buffer_size` (`None` is everything), and the order of files."""
        if buffer_size is None and is_endless(self.plan):
            raise ValueError(
                "An endless dataset cannot be shuffled whole. Shuffle before repeat, or give a size."
            )
        window = None if buffer_size is None else check_int("buffer_size", buffer_size, 1)
        return self._add(Shuffle, window, Seed.of(seed), bool(reshuffle_each_iteration))

    def repeat(self, count: int | None = None) -> Dataset:
        """`count` passes; `None` or -1 is for ever."""
        return self._add(order.Repeat, None if count is None else _count(count))

    def take(self, count: int) -> Dataset:
        """The first `count` elements; -1 is all."""
        limit = _count(count)
        return Dataset(self.plan) if limit is None else self._add(order.Take, limit)

    def skip(self, count: int) -> Dataset:
        """All but the first `count` elements; -1 skips all."""
        first = _count(count)
        return self.take(0) if first is None else self._add(order.Stride, first, 1, f"skip({first})")

    def shard(self, num_shards: Any, index: Any) -> Dataset:
        """Elements `index`, `index + num_shards`, ... With `SHARD_HINT` for both, each worker's own."""
        if num_shards is SHARD_HINT and index is SHARD_HINT:
            return self._add(order.Hint)
        num_shards = check_int("num_shards", num_shards, 1)
        return Dataset(order.shard(_examples(self.plan), num_shards, check_index("index", index, num_shards)))

    def concatenate(self, dataset: Dataset) -> Dataset:
        """These elements, then those of `dataset`, which must have the same structure and dtypes."""
        first, second = _plans("concatenate", [self, dataset])
        # A long chain stays flat, or it would overflow the stack.
        earlier = first.inputs if isinstance(first, combine.Concatenate) else (first,)
        return Dataset(combine.Concatenate(inputs=(*earlier, second)).check())

    def enumerate(self, start: int = 0) -> Dataset:
        """`(number, element)` pairs."""
        return self._add(combine.Enumerate, check_int("start", start))

    def cache(self) -> Dataset:
        """Keeps the first pass in memory, for all later passes and epochs."""
        return self._add(Cache)

    def prefetch(self, buffer_size: int = AUTOTUNE) -> Dataset:
        """In one process, a thread keeps `buffer_size` elements ready. Workers always read ahead."""
        size = check_int("buffer_size", buffer_size, AUTOTUNE)
        return self._add(order.Prefetch, size) if size else Dataset(self.plan)

    # Grouping

    def batch(self, size: int, drop_remainder: bool = False, *, collate_fn: Fn | None = None) -> Dataset:
        """Stacks `size` elements along a new first axis.

        A `collate_fn` is given a list of one replica's examples instead. What it returns is that
        replica's value, and only `map`, `prefetch` and `with_options` may follow.
        """
        if collate_fn is None:
            return self._batch("batch", Stack(), size, drop_remainder)
        lists = self._batch("batch", Listed(), size, drop_remainder)
        return lists._add(functions.Collate, _function("collate_fn", collate_fn))

    def padded_batch(
        self, size: int, padded_shapes: Nest = None, padding_values: Nest = None, drop_remainder: bool = False
    ) -> Dataset:
        """Like `batch`, padding each axis to its size in `padded_shapes`, or else to the longest row."""
        return self._batch("padded_batch", self._pad(padded_shapes, padding_values), size, drop_remainder)

    def ragged_batch(self, size: int, drop_remainder: bool = False) -> Dataset:
        """Like `batch`, but an array leaf becomes a `Ragged` unless its source fixes its length."""
        known = self.plan.spec if self.plan.exact else None
        return self._batch("ragged_batch", KeepRagged(known), size, drop_remainder)

    def unbatch(self) -> Dataset:
        """The rows of each element."""
        return Dataset(grouping.unbatch(_examples(self.plan)))

    def rebatch(self, size_or_sizes: int | Sequence[int], drop_remainder: bool = False) -> Dataset:
        """The same rows in batches of another size, or of several sizes in a cycle."""
        given: Any = size_or_sizes if np.ndim(size_or_sizes) else [size_or_sizes]
        sizes = tuple(check_int("Each size", size, 0) for size in given)
        if not any(sizes):
            raise ValueError("At least one size must be greater than zero.")
        collate = self.plan.collate if isinstance(self.plan, grouping.Batch) else Stack()
        collate = Stack() if isinstance(collate, Pad) else collate
        return self.unbatch()._add(grouping.Batch, collate, bool(drop_remainder), sizes, "rebatch")

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False
    ) -> Dataset:
        """Stacks `size` elements `stride` apart, starting every `shift` (by default `size`) elements."""
        size, stride = check_int("size", size, 1), check_int("stride", stride, 1)
        shift = size if shift is None else check_int("shift", shift, 1)
        return self._add(Window, Stack(), bool(drop_remainder), size, shift, stride)

    def bucket_by_sequence_length(
        self,
        length_fn: Fn,
        boundaries: Sequence[int],
        batch_sizes: Sequence[int],
        pad_to_bucket_boundary: bool = False,
        drop_remainder: bool = False,
        *,
        padded_shapes: Nest = None,
        padding_values: Nest = None,
    ) -> Dataset:
        """Padded batches of elements of similar length. Bucket `i` holds lengths below `boundaries[i]`."""
        edges = tuple(check_int("Each boundary", edge, 1) for edge in boundaries)
        sizes = tuple(check_int("Each batch size", size, 1) for size in batch_sizes)
        if len(sizes) != len(edges) + 1 or any(low >= high for low, high in pairwise(edges)):
            raise ValueError(
                "boundaries must rise, and batch_sizes must have one more entry than boundaries."
            )
        pad, length_fn = self._pad(padded_shapes, padding_values), _function("length_fn", length_fn)
        return self._add(
            Bucket, pad, bool(drop_remainder), length_fn, edges, sizes, bool(pad_to_bucket_boundary)
        )

    def batch_by_size(
        self, size_fn: Fn, max_total: int, *, window: int = 1024, padding_values: Nest = None
    ) -> Dataset:
        """Padded batches of similar sizes, in which rows times the largest size is at most `max_total`.

        Each `window` elements are batched among themselves. One that is larger than `max_total` fails.
        """
        max_total, window = check_int("max_total", max_total, 1), check_int("window", window, 1)
        pad, size_fn = self._pad(None, padding_values), _function("size_fn", size_fn)
        return self._add(BatchBySize, pad, False, size_fn, max_total, window)

    def pack(
        self, length: int, *, split: bool = True, padding_values: Nest = None, window: int = 1024
    ) -> Dataset:
        """Lays sequences end to end in packs of `length`, and adds `segment_ids` and `positions`.

        An element is a dict of equally long 1-D arrays, or one array, which is then named `values`. Without
        `split` none is cut: each `window` elements are packed by best fit, and one that is too long fails.
        """
        length, window = check_int("length", length, 1), check_int("window", window, 1)
        if split:
            return self._add(Pack, length, padding_values)
        return self._add(PackWhole, length, padding_values, window)

    # About

    def with_options(
        self, *, auto_shard_policy: AutoShardPolicy | str | None = None, seed: int | None = None
    ) -> Dataset:
        """Sets how the pipeline is sharded, and the seed of its functions' global generators."""
        dataset = Dataset(self.plan) if seed is None else self._add(Seeded, check_int("seed", seed))
        if auto_shard_policy is None:
            return dataset
        return dataset._add(order.Options, AutoShardPolicy.of(auto_shard_policy))

    @property
    def element_spec(self) -> Nest:
        """A nest of `ArraySpec`. After a user function it is learnt from the first element."""
        return self.plan.spec

    def cardinality(self) -> int:
        """The number of elements, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`. Reads no data."""
        return cardinality_of(self.plan.size)

    def explain(self) -> str:
        """The operations, and for a sharded dataset where it was sharded and why."""
        return explain(self.plan)

    @property
    def epoch(self) -> int:
        """The epoch that the next `iter()` is in."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` begin epoch `epoch`."""
        self._epoch = check_int("epoch", epoch, 0)

    def __iter__(self) -> DatasetIterator:
        self._epoch += 1
        seed = global_seed(self.plan) if self._loaded_seed is None else self._loaded_seed
        start = Position(self._epoch - 1, tuple(drawn_seeds(self.plan)), global_seed=seed)
        return DatasetIterator(self.plan, start, self._resume)

    def __len__(self) -> int:
        if (count := self.cardinality()) < 0:
            raise TypeError("This dataset is endless, or its length is not known without reading it.")
        return count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Dataset {'.'.join(node.describe() for node in self.plan.walk())}>"

    def _resume(self, plan: Node, loaded: Position) -> None:
        self.plan, self._epoch, self._loaded_seed = plan, loaded.epoch + 1, loaded.global_seed

    def _add(self, operation: Callable[..., Node], *arguments: Any, **keywords: Any) -> Dataset:
        node = operation(*arguments, **keywords, inputs=(self.plan,))
        if not isinstance(node, functions.Map | order.Annotation | Seeded):
            _examples(self.plan)
        return Dataset(node)

    def _batch(self, name: str, collate: Stack, size: int, drop_remainder: bool) -> Dataset:
        return self._add(grouping.Batch, collate, bool(drop_remainder), (check_int("size", size, 1),), name)

    def _pad(self, shapes: Nest, values: Nest) -> Pad:
        return Pad(shapes, values, self.plan.exact)


def cardinality_of(size: float | None) -> int:
    return UNKNOWN_CARDINALITY if size is None else INFINITE_CARDINALITY if size == math.inf else int(size)


def _function(user: str, fn: Any) -> Fn:
    if not callable(fn):
        raise TypeError(f"{user} needs a function, not {type(fn).__name__}.")
    return fn


def _plans(user: str, datasets: Iterable[Any]) -> tuple[Node, ...]:
    listed: list[Any] = [None] if isinstance(datasets, Dataset) else list(datasets)
    if not all(isinstance(dataset, Dataset) for dataset in listed):
        raise TypeError(f"{user} was given something other than the datasets that it needs.")
    if not listed:
        raise ValueError(f"{user} needs at least one dataset.")
    return tuple(_examples(dataset.plan) for dataset in listed)


def _examples(plan: Node) -> Node:
    """`plan`, as the input of an operation that must see the same elements on every replica."""
    if functions.is_collated(plan):
        raise ValueError(
            "Only map and prefetch may follow batch(collate_fn=...), since each replica collates its own "
            "examples. Put the other operations before the batch."
        )
    return plan


def _weights(weights: Any, names: tuple[str, ...] | None, count: int) -> tuple[float, ...]:
    if isinstance(weights, Mapping):
        if set(weights) != set(names or ()):
            raise ValueError(
                f"weights has the names {list(weights)}, and the datasets have {list(names or ())}."
            )
        weights = [weights[name] for name in names or ()]
    shares = np.ones(count) if weights is None else np.asarray(weights, float)
    if shares.shape != (count,) or not np.isfinite(shares).all() or shares.min() < 0 or not shares.any():
        raise ValueError("weights must hold a number for each dataset, none negative and not all zero.")
    return tuple(shares.tolist())


def _count(count: Any) -> int | None:
    number = check_int("count", count, -1)
    return None if number == -1 else number


def _threads(num_parallel_calls: int | None) -> int:
    if num_parallel_calls == AUTOTUNE:
        return AUTOTUNE
    return 1 if num_parallel_calls is None else check_int("num_parallel_calls", num_parallel_calls, 1)
