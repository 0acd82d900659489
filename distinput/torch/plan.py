"""The pipeline of one epoch of a loader."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import Subset

from distinput.pipeline.core.blocks import Concrete, Rows
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.columns import Index, as_array
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, Size, State, with_seeds, with_seeds_from
from distinput.pipeline.core.origins import Failure, Origins
from distinput.pipeline.dataset import Dataset
from distinput.pipeline.ops.sources import Indexable
from distinput.torch.sampling import Order
from distinput.torch.shards import Woven
from distinput.torch.steps import EvenSteps, Hand, ListedSteps, PreshardedSteps, Seat, Steps
from distinput.torch.supply import Fetch, Supply

# The count of a batch that could not be made. It outweighs any other, so every rank learns of it.
FAILED = -(2.0**52)


class Settings(NamedTuple):
    """What all ranks must agree on."""

    kind: Literal["map", "iterable", "pipeline"]
    batch_size: int | None
    has_batch_sampler: bool
    shuffle: bool
    drop_last: bool
    num_workers: int
    presharded: bool
    has_count: bool

    @property
    def is_batched(self) -> bool:
        return self.batch_size is not None or self.has_batch_sampler


class Share(NamedTuple):
    """What the others must know of a presharded rank's data."""

    sizes: np.ndarray | None  # of its batch sampler's batches
    shards: int


class Delivery(NamedTuple):
    batch: Any
    seat: Seat
    counted: float = 0.0  # by the user's function, or `FAILED`
    error: BaseException | None = None


@dataclass(frozen=True)
class Epoch:
    settings: Settings
    ranks: int
    start: Position
    skipped: int  # steps
    supply: Supply
    name: str  # of the dataset's type
    shares: Sequence[Share]  # if presharded

    def steps(self, dataset: Any, order: Order | None) -> Node:
        """The hands of all ranks."""
        steps = self._presharded() if self.settings.presharded else self._shared(dataset, order)
        return Dataset(steps).skip(self.skipped * self.ranks).plan if self.skipped else steps

    def deliveries(self, hands: Node, dataset: Any) -> Node:
        fetches = self.settings.kind == "map" and self._fetches_batches(dataset)
        collated = Dataset(hands).map(_Collate(self.supply, self.settings, fetches)).plan
        return _InEpoch(self.supply, self.start, inputs=(collated,))

    def _shared(self, dataset: Any, order: Order | None) -> Steps:
        if self.settings.kind == "iterable":
            layout, workers = json.loads(self.start.layout or ""), max(1, self.settings.num_workers)
            # Consecutive shards belong to different ranks, so that a batch stays with its rank's worker.
            owners = [s % self.ranks * workers + s // self.ranks % workers for s in range(layout["shards"])]
            plan_of = partial(self._generated, total=len(owners))
            examples: Node = Woven(name=self.name, plan_of=plan_of, owners=owners, run_length=layout["run"])
        else:
            examples = self._examples(dataset, order, None)
        if order and order.sizes is not None:
            return ListedSteps(ranks=self.ranks, start=self._mark, sizes=order.sizes, inputs=(examples,))
        return EvenSteps(**self._batching, inputs=(examples,))

    def _presharded(self) -> Steps:
        workers, inputs = max(1, self.settings.num_workers), []
        is_split = self.settings.kind == "iterable"
        for rank, (sizes, shards) in enumerate(self.shares):
            woven = Woven(
                name=self.name,
                plan_of=partial(self._generated, total=shards) if is_split else partial(self._own, rank),
                owners=range(rank * workers, rank * workers + shards),
                run_length=self._batching["batch_size"] if sizes is None else int(sizes.max(initial=1)),
                key=rank + 1,
                is_split=is_split,
            )
            inputs.append(woven)
        return PreshardedSteps(**self._batching, sizes=[s.sizes for s in self.shares], inputs=tuple(inputs))

    def _generated(self, shard: int, total: int) -> Node:
        return Dataset.from_generator(partial(self.supply.iterate, shard, total)).plan

    def _own(self, rank: int, shard: int) -> Node:
        """The examples of a presharded rank, in one of its workers."""
        try:
            dataset = self.supply.cargo.dataset
        except Exception as error:  # As a failed example, it reaches the trainer with its type.
            return Dataset.from_generator(partial(_raise, error)).plan
        return self._examples(dataset, self.supply.order(), rank)

    def _examples(self, dataset: Any, order: Order | None, rank: int | None) -> Node:
        """Those of a presharded `rank`, or else of all."""
        seed = mix(self.start.global_seed, rank or 0) >> 11
        if self.settings.kind == "pipeline":
            plan = dataset.plan
            return with_seeds(plan, self.start.seeds) if rank is None else with_seeds_from(plan, seed)
        fetches = self._fetches_batches(dataset)
        keys = Dataset(_Keys(order.keys if order else range(len(dataset)), as_arguments=not fetches))
        keys = keys.shuffle(seed=seed) if self.settings.shuffle else keys
        return (keys if fetches else keys.map(Fetch(self.supply, self.name))).plan

    def _fetches_batches(self, dataset: Any) -> bool:
        """Whether `__getitems__` is called. A presharded batch may be split after it has been read."""
        return self.settings.is_batched and not self.settings.presharded and _has_getitems(dataset)

    @property
    def _mark(self) -> Any:
        return self.start.mark(0, self.start.step)

    @property
    def _batching(self) -> dict[str, Any]:
        size, drop_last = self.settings.batch_size or 1, self.settings.drop_last
        return {"ranks": self.ranks, "start": self._mark, "batch_size": size, "drop_last": drop_last}


@dataclass(frozen=True, eq=False)
class _Keys(Indexable):
    keys: Any
    as_arguments: bool  # Each is then in a tuple, which `map` unpacks, since it may be a tuple itself.

    exact = False

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        positions = as_array(index)
        if isinstance(self.keys, list):
            keys = [self.keys[position] for position in positions.tolist()]
        else:
            keys = (positions if isinstance(self.keys, range) else self.keys[positions]).tolist()
        return Rows(list(zip(keys)) if self.as_arguments else keys, origins)

    def identity(self) -> str:
        return f"{self.size} keys"

    @cached_property
    def size(self) -> Size:
        return len(self.keys)


@dataclass(frozen=True)
class _Collate:
    """Makes a hand into a delivery. An error is delivered too, so that the loop can go on after it."""

    supply: Supply
    settings: Settings
    fetches: bool
    __name__ = "collate_fn"

    def __call__(self, hand: Hand) -> Delivery:
        examples, seat = hand
        try:
            if Failure in map(type, examples):
                raise self._error_of(next(each for each in examples if type(each) is Failure))
            cargo = self.supply.cargo
            if self.fetches:
                examples = cargo.dataset.__getitems__(examples)
            batch = cargo.collate_fn(examples if self.settings.is_batched else examples[0])
            count = float(cargo.count_fn(batch)) if cargo.count_fn and not seat.is_repeat else 0.0
            if count < 0:
                raise ValueError(f"count must not return a negative number, and returned {count}.")
            return Delivery(batch, seat, count)
        except Exception as error:
            return Delivery(None, seat, FAILED, self.supply.portable(error))

    def _error_of(self, failure: Failure) -> BaseException:
        if self.settings.kind == "pipeline" or isinstance(failure.cause, str):
            return failure.error()
        if failure.texts:  # It has been pickled, which drops a traceback.
            failure.cause.add_note(failure.texts[1])
        return failure.cause


@dataclass(frozen=True, eq=False)
class _InEpoch(Node):
    """Runs its input in the loader's epoch, though the job that holds it is new."""

    supply: Supply
    start: Position

    def run(self, context: Context, state: State) -> Blocks:
        if context.epoch:  # Workers would read ahead into an epoch that is another job's.
            return iter(())
        self.supply.enter(context.exchange.worker)
        return self.input.run(self.start.context(context.meter)._replace(exchange=context.exchange), state)

    def identity(self) -> str:
        return f"epoch {self.start.epoch}"


def _has_getitems(dataset: Any) -> bool:
    """A `Subset` always has the method, but it only loops unless the dataset inside has one too."""
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        return _has_getitems(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


def _raise(error: Exception) -> Any:
    raise error
