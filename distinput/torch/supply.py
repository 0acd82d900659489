"""The user's dataset and functions, as the process that runs an epoch's plan has them."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from distinput.torch.sampling import Order, seeded

_SHARED_KINDS = (type, FunctionType, ModuleType, np.ndarray, torch.Tensor)


class Cargo(NamedTuple):
    """What a rank gives its workers."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    count_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], Any] | None


class _Info(torch_worker.WorkerInfo):
    """Notes whether anybody has asked which worker this is."""

    was_asked = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers"):
            vars(self)["was_asked"] = True
        return super().__getattribute__(name)


class Copy(NamedTuple):
    """A worker's own cargo, and what `get_worker_info()` says while it is used."""

    cargo: Cargo
    info: Any


class Supply(ABC):
    def __init__(self, seed: int):
        self._seed = seed
        self._first_worker = 0  # of this rank, if its workers are numbered apart from the others'
        self._copies: dict[tuple[int, int], Copy] = {}

    @property
    @abstractmethod
    def cargo(self) -> Cargo: ...

    @abstractmethod
    def order(self) -> Order | None:
        """What the sampler of a presharded rank has drawn."""

    @abstractmethod
    def _fresh(self) -> Cargo: ...

    def enter(self, worker: int) -> None:  # noqa: B027
        """Called before the plan runs."""

    def portable(self, error: BaseException) -> BaseException:
        """`error` in a form that reaches the trainer."""
        return error

    def copy(self, number: int, total: int) -> Copy:
        """That of worker `number` of `total`. After a resume on fewer workers, one process has several."""
        if (number, total) not in self._copies:
            with seeded(seed := (self._seed >> 2) + self._first_worker + number):
                cargo = self._fresh()
                info = _Info(id=number, num_workers=total, seed=seed, dataset=cargo.dataset)
                if cargo.worker_init_fn:
                    _as_worker(info, cargo.worker_init_fn, number)
            self._copies[number, total] = Copy(cargo, info)
        return self._copies[number, total]

    def iterate(self, number: int, total: int) -> Iterator[Any]:
        """The examples that an `IterableDataset` gives worker `number` of `total`."""
        cargo, info = self.copy(number, total)
        examples = _as_worker(info, iter, cargo.dataset)
        first = _as_worker(info, list, islice(examples, 1))
        if total > 1 and not (info.was_asked or cargo.worker_init_fn):
            # It would give every worker the same examples, so the first reads it alone.
            if number:
                return
            info = _Info(id=0, num_workers=1, seed=info.seed, dataset=cargo.dataset)
        yield from first
        try:
            while True:
                yield _as_worker(info, next, examples)
        except StopIteration:
            return


class AtHand(Supply):
    """For `num_workers=0`: the caller's very objects."""

    def __init__(self, seed: int, cargo: Cargo, order: Order | None):
        super().__init__(seed)
        self._cargo = cargo
        self._order = order

    @property
    def cargo(self) -> Cargo:
        return self._cargo

    def order(self) -> Order | None:
        return self._order

    def iterate(self, number: int, total: int) -> Iterator[Any]:
        return iter(self._cargo.dataset) if total == 1 else super().iterate(number, total)

    def _fresh(self) -> Cargo:
        return twin(self._cargo)


@dataclass(frozen=True)
class Fetch:
    """`dataset[key]`, under the dataset's name."""

    supply: Supply
    __name__: str

    def __call__(self, key: Any) -> Any:
        try:
            return self.supply.cargo.dataset[key]
        except Exception as error:
            error.add_note(f"This was dataset[{key!r}].")
            raise


def set_worker_info(info: Any) -> None:
    torch_worker._worker_info = info


def twin[T](value: T) -> T:
    """A deep copy that shares arrays, which may be huge or mapped from files."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if not isinstance(each, _SHARED_KINDS):
                return None
            shared.append(each)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return Unpickler(io.BytesIO(stream.getbuffer())).load()


def _as_worker[T](info: Any, fn: Callable[[Any], T], argument: Any) -> T:
    before, torch_worker._worker_info = torch_worker._worker_info, info
    try:
        return fn(argument)
    finally:
        torch_worker._worker_info = before
