"""Device names, and the maps that say which worker feeds, and which replica owns, each device."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, Self

from distinput.errors import check_int

_NAME_PART = re.compile(
    r"job:(?P<job>[\w.-]+)|replica:(?P<replica>\d+)|task:(?P<task>\d+)"
    r"|(?:device:|(?=(?i:cpu|gpu|tpu)\b))(?P<device_type>[A-Za-z]\w*)(?::(?:(?P<device_index>\d+)|\*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class DeviceSpec:
    """A parsed device name. Two spellings of one device give equal specs."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    def __post_init__(self) -> None:
        for field in ("replica", "task", "device_index"):
            if getattr(self, field) is not None:
                check_int(field, getattr(self, field), 0)
        if self.device_type is not None:
            object.__setattr__(self, "device_type", self.device_type.upper())
        elif self.device_index is not None:
            raise ValueError("device_index needs a device_type.")

    @classmethod
    def from_string(cls, name: str) -> Self:
        """Parse `/job:worker/replica:0/task:2/device:CPU:0`, any part of it, or a short form (`/cpu:1`)."""
        if not isinstance(name, str):
            raise TypeError(f"A device name must be a string, not {name!r}.")
        fields: dict[str, Any] = {}
        for part in filter(None, name.split("/")):
            match = _NAME_PART.fullmatch(part)
            if match is None:
                raise ValueError(f"Cannot parse {part!r} in {name!r}; try '/job:worker/task:0/device:GPU:0'.")
            for field, text in match.groupdict().items():
                if text is None:
                    continue
                if field in fields:
                    raise ValueError(f"{name!r} gives its {field} twice.")
                fields[field] = text if field in ("job", "device_type") else int(text)
        return cls(**fields)

    def to_string(self) -> str:
        """The long form, without the parts that are unset."""
        index = "*" if self.device_index is None else self.device_index
        device = self.device_type and f"{self.device_type}:{index}"
        parts = {"job": self.job, "replica": self.replica, "task": self.task, "device": device}
        return "".join(f"/{key}:{value}" for key, value in parts.items() if value is not None)

    __str__ = to_string


def device_positions(devices: Sequence[str], device: str | DeviceSpec) -> list[int]:
    """Where `device` is in `devices`, under any spelling."""
    wanted = _identity(device)
    return [position for position, name in enumerate(devices) if _identity(name) == wanted]


def device_names(argument: str, devices: Iterable[str | DeviceSpec]) -> tuple[str, ...]:
    """Return `devices` as a tuple of names, or say what is wrong with `argument`."""
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{argument} must be a list of device names, not {devices!r}.")
    names = tuple(_checked_name(device) for device in devices)
    if not names:
        raise ValueError(f"{argument} must not be empty.")
    return names


def _checked_name(device: str | DeviceSpec) -> str:
    _identity(device)
    return str(device)


def _identity(device: str | DeviceSpec) -> str | DeviceSpec:
    """The parsed name; a plain label such as "left" stands for itself."""
    if isinstance(device, DeviceSpec) or (isinstance(device, str) and not {"/", ":"} & set(device)):
        return device
    return DeviceSpec.from_string(device)


class InputWorkers:
    """Which worker feeds which devices: `[("/job:worker/task:0", ["/gpu:0", "/gpu:1"]), ...]`."""

    def __init__(self, worker_device_pairs: Iterable[tuple[str, Iterable[str]]]) -> None:
        pairs = list(worker_device_pairs)
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"worker_device_pairs must hold (worker, devices) pairs, not {pair!r}.")
        self.worker_devices = device_names("worker_device_pairs", [worker for worker, _ in pairs])
        self._fed_devices = tuple(device_names(f"The devices of {worker!r}", fed) for worker, fed in pairs)

    @property
    def num_workers(self) -> int:
        return len(self.worker_devices)

    def compute_devices_for_worker(self, worker_index: int) -> tuple[str, ...]:
        return _entry("worker_index", self._fed_devices, worker_index)

    def __repr__(self) -> str:
        return f"InputWorkers({list(zip(self.worker_devices, self._fed_devices, strict=True))})"


class _HasReplicaId(Protocol):
    @property
    def replica_id(self) -> int: ...


class _DeviceMap:
    """Says whose each entry of a `PerReplica` is."""

    num_logical_devices = 1
    _replicas_per_entry = 1

    def __init__(self, devices: Iterable[str | DeviceSpec]) -> None:
        self.all_devices = device_names("devices", devices)

    @property
    def num_replicas_in_graph(self) -> int:
        """The number of entries."""
        return len(self.all_devices)

    def logical_device_from_values(self, values: Sequence[Any]) -> int:
        return 0

    def logical_to_actual_devices(self, logical_device_id: int) -> tuple[str, ...]:
        return _entry("logical_device_id", [self.all_devices], logical_device_id)

    def select_for_current_replica[T](self, values: Sequence[T], context: _HasReplicaId) -> T:
        by_replica = [value for value in self._checked(values) for _ in range(self._replicas_per_entry)]
        return _entry("replica_id", by_replica, context.replica_id)

    def select_for_device[T](self, values: Sequence[T], device: str | DeviceSpec) -> T:
        position = self._position(device)
        if position is None:
            raise ValueError(f"Device {device} not found in {self.all_devices}.")
        return self._checked(values)[position]

    def _position(self, device: str | DeviceSpec) -> int | None:
        positions = device_positions(self.all_devices, device)
        if len(positions) > 1:
            raise ValueError(f"Device {device} is in {self.all_devices} more than once.")
        return positions[0] if positions else None

    def _checked[T](self, values: Sequence[T]) -> Sequence[T]:
        if len(values) != len(self.all_devices):
            raise ValueError(f"Got {len(values)} values for {len(self.all_devices)} devices.")
        return values


class ReplicaDeviceMap(_DeviceMap):
    """One entry for each replica."""

    @property
    def devices_by_replica(self) -> tuple[tuple[str], ...]:
        return tuple((device,) for device in self.all_devices)

    def replica_for_device(self, device: str | DeviceSpec) -> int | None:
        """The replica on `device`, or `None` if there is none."""
        return self._position(device)

    def is_device_in_replica(self, device: str | DeviceSpec, replica_id: int) -> bool:
        return _identity(device) == _identity(_entry("replica_id", self.all_devices, replica_id))

    def __repr__(self) -> str:
        return f"ReplicaDeviceMap({self.all_devices})"


class WorkerDeviceMap(_DeviceMap):
    """One entry for each worker, shared by the run of replicas that it feeds."""

    def __init__(self, devices: Iterable[str | DeviceSpec], num_replicas_per_worker: int) -> None:
        super().__init__(devices)
        self._replicas_per_entry = check_int("num_replicas_per_worker", num_replicas_per_worker, 1)

    @property
    def devices_by_replica(self) -> NoReturn:
        self._refuse_replica_lookup()

    def replica_for_device(self, device: str | DeviceSpec) -> NoReturn:
        self._refuse_replica_lookup()

    def is_device_in_replica(self, device: str | DeviceSpec, replica_id: int) -> NoReturn:
        self._refuse_replica_lookup()

    def _refuse_replica_lookup(self) -> NoReturn:
        raise ValueError("A WorkerDeviceMap is not indexed by replicas.")

    def __repr__(self) -> str:
        return f"WorkerDeviceMap({self.all_devices}, num_replicas_per_worker={self._replicas_per_entry})"


def _entry[T](argument: str, entries: Sequence[T], index: int) -> T:
    if not 0 <= check_int(argument, index) < len(entries):
        raise ValueError(f"{argument} must be between 0 and {len(entries) - 1}.")
    return entries[index]
