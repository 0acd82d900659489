"""The ranks of a `torch.distributed` group."""

import os
import pickle
import secrets
import weakref
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from torch import distributed

from distinput.errors import DistinputError, StallError
from distinput.runtime.cluster.rendezvous import Ranks

_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")  # of torchrun and its like, and of srun
_LONGEST_POLL_SECONDS = 0.05
_ALONE = "A loader that not all ranks read needs group=False."


class OneRank(Ranks):
    rank, size = 0, 1

    def gather[T](self, value: T) -> list[T]:
        return [value]

    def broadcast[T](self, value: T) -> T:
        return value


class GroupRanks(Ranks):
    def __init__(self, group: Any, timeout: float):
        self._group = group  # `None` for the default one, which the program must be able to destroy
        self._timeout = timeout
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This rank is not a member of the loader's group.")

    @property
    def _resolved(self) -> Any:
        return self._group or distributed.group.WORLD

    def assemble(self) -> None:
        group = self._resolved
        roll = _rolls.get(group) or _rolls.setdefault(group, _Roll(group.get_group_store()))
        roll.call(self.rank, self.size, self._timeout)
        # Nobody leaves a gather before all have entered it, and so have seen the whole roll.
        run = self.gather(secrets.token_hex(8))[0]
        roll.clear(self.rank)
        if roll.ended is None:
            roll.ended = f"distinput/{run}/ended"
            weakref.finalize(group, roll.sign_off, self.rank, os.getpid())

    def gather[T](self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, _dumps(value), self._group)
        return [value if rank == self.rank else pickle.loads(each) for rank, each in enumerate(values)]

    def broadcast[T](self, value: T) -> T:
        box: list[Any] = [None if self.rank else _dumps(value)]
        distributed.broadcast_object_list(box, group=self._group, group_src=0)
        return pickle.loads(box[0]) if self.rank else value

    def meeting_host(self) -> str:
        store = self._resolved.get_group_store()
        while isinstance(store, distributed.PrefixStore):
            store = store.underlying_store
        return getattr(store, "host", None) or super().meeting_host()


class _Roll:
    """Says through the group's store who has come, since a collective would wait without naming anybody."""

    def __init__(self, store: Any):
        self.ended: str | None = None  # the key that a rank sets as it ends; a restarted job has another
        self._store = store
        self._calls = 0

    def call(self, rank: int, size: int, timeout: float) -> None:
        store, key, began = self._store, f"distinput/{self._calls}", monotonic()
        store.set(f"{key}/{rank}", "")
        present = store.add(key, 1)
        try:
            while present < size:
                if self.ended and store.check([self.ended]):
                    gone = store.get(self.ended).decode()
                    raise DistinputError(f"Rank {gone} has ended, and this one still reads. {_ALONE}")
                if (waited := monotonic() - began) > timeout:
                    late = ", ".join(str(each) for each in range(size) if not store.check([f"{key}/{each}"]))
                    raise StallError(f"Waited {timeout:g} s for rank {late} to reach the loader. {_ALONE}")
                sleep(min(0.0005 + waited / 8, _LONGEST_POLL_SECONDS))
                present = store.add(key, 0)
        except DistinputError, KeyboardInterrupt:
            store.add(key, -1)
            store.delete_key(f"{key}/{rank}")
            raise

    def clear(self, rank: int) -> None:
        self._store.delete_key(f"distinput/{self._calls}/{rank}")
        if rank == 0:
            self._store.delete_key(f"distinput/{self._calls}")
        self._calls += 1

    def sign_off(self, rank: int, pid: int) -> None:
        if pid == os.getpid():
            with suppress(RuntimeError):  # The store has gone with the rank that served it.
                self._store.set(self.ended, str(rank))


_rolls: weakref.WeakKeyDictionary[Any, _Roll] = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def size_of(group: Any) -> int:
    """Before the program has made its process group, that is what the launcher has announced."""
    if group is False:
        return 1
    if is_distributed():
        return distributed.get_world_size(group)
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name)), 1)


def ranks_of(group: Any, timeout: float) -> Ranks:
    if (size := size_of(group)) == 1:
        return OneRank()
    if not is_distributed():
        raise DistinputError(
            f"This process is one of {size} that a launcher started, and torch.distributed is not "
            "initialized, so each would read all the data. Call init_process_group() before reading, "
            "or pass group=False."
        )
    return GroupRanks(group, timeout)


def _dumps(value: Any) -> bytes:
    """Classes go by name if they can, so that each rank gets instances of its own."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except pickle.PicklingError, AttributeError:
        from ray import cloudpickle

        return cloudpickle.dumps(value)
