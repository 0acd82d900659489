"""One worker that deals elements to several devices in turn."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from distinput.errors import DistinputError, OutOfRangeError, check_index, check_int
from distinput.nest import Nest
from distinput.pipeline.dataset import Dataset
from distinput.runtime.dataset import DistributedDataset, DistributedIterator
from distinput.runtime.strategy import Strategy
from distinput.tf_compat.devices import DeviceSpec, device_names, device_positions


class MultiDeviceIterator:
    """Element `i` of `dataset` goes to device `i % len(devices)`. A context manager.

    It makes `max_buffer_size + prefetch_buffer_size` elements ahead for each device, and at least two.
    `options` are those of `Strategy`, such as `worker_options` and `timeout`.
    """

    def __init__(
        self,
        dataset: Dataset,
        devices: Iterable[str | DeviceSpec],
        max_buffer_size: int = 1,
        prefetch_buffer_size: int = 1,
        source_device: str | DeviceSpec = "/cpu:0",
        **options: Any,
    ):
        self.devices = device_names("devices", devices)
        [self.source_device] = device_names("source_device", [source_device])
        if DeviceSpec.from_string(self.source_device).device_type not in ("CPU", None):
            raise ValueError(
                f"source_device must be a CPU, not {self.source_device}: pipelines run on the host."
            )
        self._lead = check_int("max_buffer_size", max_buffer_size, 1)
        self._lead += check_int("prefetch_buffer_size", prefetch_buffer_size, 0)
        _check(dataset)
        self.incarnation_id = -1
        self._dist: DistributedDataset | None = None
        self._strategy = Strategy(len(self.devices), 1, **options)
        try:
            self.initialize(dataset)
        except BaseException:
            self.close()
            raise

    def initialize(self, dataset: Dataset | None = None) -> None:
        """Start again, over `dataset` if one is given. Nothing from before will arrive."""
        stale = None
        if dataset is not None:
            stale, self._dist = self._dist, self._strategy._deal(_check(dataset), self._lead)
        assert self._dist is not None
        self._rounds: DistributedIterator = DistributedIterator(self._dist, _rounds)
        self._buffers: list[deque[Nest]] = [deque() for _ in self.devices]
        self._ahead: list[Nest] = []  # a round that has been fetched, and not yet dealt
        self.incarnation_id += 1
        if stale:
            stale.close()

    @property
    def element_spec(self) -> Nest:
        assert self._dist is not None
        return self._dist._handle.spec()

    def get_next(self, device: str | DeviceSpec | int | None = None) -> Any:
        """An element for every device, or for one, by name or position. Raises `OutOfRangeError` at the end.

        What is left of a last round that is not whole can still be read by device.
        """
        positions = self._positions(device)
        if not all(map(self._has_element, positions)):
            raise OutOfRangeError("The dataset has ended.")
        elements = [self._buffers[position].popleft() for position in positions]
        return elements if device is None else elements[0]

    def get_next_as_optional(self, device: str | DeviceSpec | int | None = None) -> Any:
        """Like `get_next`, with `None` for a device that has run dry."""
        positions = self._positions(device)
        present = list(map(self._has_element, positions))
        elements = [
            self._buffers[p].popleft() if has else None for p, has in zip(positions, present, strict=True)
        ]
        return elements if device is None else elements[0]

    def __iter__(self) -> MultiDeviceIterator:
        return self

    def __next__(self) -> list[Nest]:
        """Rounds, so that a loop sees every element: the last may have `None` for a dry device."""
        if not any(list(map(self._has_element, self._positions(None)))):
            raise StopIteration
        return self.get_next_as_optional()

    def close(self) -> None:
        self._strategy.close()

    def __enter__(self) -> MultiDeviceIterator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _positions(self, device: Any) -> list[int]:
        if device is None:
            return list(range(len(self.devices)))
        if not isinstance(device, str | DeviceSpec):
            return [check_index("A device's position", device, len(self.devices))]
        named = device_positions(self.devices, device)
        if not named:
            raise ValueError(f"{device} is not one of the devices {self.devices}.")
        return [max(named, key=lambda position: len(self._buffers[position]))]  # A repeated name takes turns.

    def _has_element(self, position: int) -> bool:
        if not self._buffers[position]:
            if not self._ahead:
                self._ahead = next(self._rounds, [])
            if len(self._ahead) <= position:
                if self._ahead:  # The last round, which this device has no part in.
                    self._deal()
                return False
            slowest = max(range(len(self._buffers)), key=lambda each: len(self._buffers[each]))
            if len(self._buffers[slowest]) >= self._lead:
                raise DistinputError(
                    f"Device {position} ({self.devices[position]}) is {self._lead} elements ahead of device "
                    f"{slowest} ({self.devices[slowest]}). Read that one first, or raise max_buffer_size."
                )
            self._deal()
        return True

    def _deal(self) -> None:
        for buffer, element in zip(self._buffers, self._ahead, strict=False):
            buffer.append(element)
        self._ahead = []


def _rounds(values: list[list[Nest]], rows: np.ndarray, counts: list[Any]) -> list[list[Nest]]:
    """Each step's elements, less those of dry devices. Its count is how many there are."""
    return [list(elements[:count]) for elements, count in zip(zip(*values, strict=True), counts, strict=True)]


def _check(dataset: Any) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"MultiDeviceIterator needs a Dataset, not {type(dataset).__name__}.")
    return dataset
