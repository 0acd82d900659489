"""Values that reach a replica's actor without passing through the driver."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import ray

from distinput.nest import Nest
from distinput.runtime.protocol.messages import Region
from distinput.runtime.transport.serialization import unpack
from distinput.runtime.transport.shared_memory import open_region
from distinput.values import PerReplica, pad


class OutOfReach(Exception):
    """A replica cannot map a slot, so the driver has to send the value."""


class Mapped:
    """A part in a worker's slot, which is not reused while the driver holds this. It pickles as its place."""

    def __init__(self, region: Region, memory: Any = None, values: list[Nest] | None = None):
        self._region = region
        self._memory = memory
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self._region,)

    def __getitem__(self, position: int) -> Nest:
        if self._values is not None:
            return self._values[position]
        if (memory := open_region(self._region, lambda: None)) is None:
            raise OutOfReach
        return copy.deepcopy(unpack(memory)[position])  # The replica may keep it for longer than the driver.


@lru_cache(maxsize=8)
def opened(ref: Any) -> list[Nest]:
    """Consecutive steps share a list, which is worth unpickling only once."""
    return ray.get(ref)


class Parked(NamedTuple):
    """A value that waits on its replica's node."""

    place: Any  # a `Mapped`, or a reference to a list of values
    position: int
    pad_to: int | None = None

    def get(self) -> Nest:
        value = (self.place if type(self.place) is Mapped else opened(self.place))[self.position]
        return pad(value, self.pad_to) if self.pad_to else value


def unparked(value: Any) -> Any:
    return value.get() if type(value) is Parked else value


class ParkedPerReplica(PerReplica):
    """Its values stay parked until they are looked at, since they may then be changed."""

    __slots__ = ("__weakref__", "_is_open", "parked")

    def __init__(self, values: Sequence[Any], count: Any = None, masks: tuple[Any, ...] | None = None):
        self.parked, self._is_open = tuple(values), False
        self.count = count
        self._masks = masks

    @property
    def values(self) -> tuple[Nest, ...]:
        if not self._is_open:
            self.values = tuple(map(unparked, self.parked))
        return self.parked

    @values.setter
    def values(self, values: tuple[Nest, ...]) -> None:
        self.parked, self._is_open = values, True

    def __reduce__(self) -> tuple[Any, ...]:
        return PerReplica, (self.values, self.count, self._masks)
