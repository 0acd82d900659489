"""distinput: one input pipeline, sharded over Ray actors, feeding every replica in step."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distinput.errors import (
    CheckpointError,
    DataError,
    DistinputError,
    OutOfRangeError,
    ShardingError,
    StallError,
    WorkerError,
)
from distinput.formats.feature import Feature
from distinput.frameworks import to_jax, to_torch
from distinput.pipeline.dataset import Dataset
from distinput.pipeline.options import (
    AUTOTUNE,
    INFINITE_CARDINALITY,
    SHARD_HINT,
    UNKNOWN_CARDINALITY,
    AutoShardPolicy,
)
from distinput.progress_bar import progress
from distinput.ragged import Ragged
from distinput.sharding.auto_shard import auto_shard
from distinput.sharding.context import InputContext
from distinput.spec import ArraySpec
from distinput.tf_compat.devices import DeviceSpec, InputWorkers, ReplicaDeviceMap, WorkerDeviceMap
from distinput.values import PerReplica, ReplicaStep

if TYPE_CHECKING:
    from distinput import image as image
    from distinput.runtime.dataset import DistributedDataset, ReplicaStream
    from distinput.runtime.replicas.actor import get_replica_context
    from distinput.runtime.strategy import Strategy
    from distinput.tf_compat.multi_device import MultiDeviceIterator

__version__ = "0.4.0"

# These need Ray, which is imported when the first of them is used.
_RUNTIME = {
    "DistributedDataset": "runtime.dataset",
    "ReplicaStream": "runtime.dataset",
    "MultiDeviceIterator": "tf_compat.multi_device",
    "get_replica_context": "runtime.replicas.actor",
    "Strategy": "runtime.strategy",
}

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "SHARD_HINT",
    "UNKNOWN_CARDINALITY",
    "ArraySpec",
    "AutoShardPolicy",
    "CheckpointError",
    "DataError",
    "Dataset",
    "DeviceSpec",
    "DistinputError",
    "DistributedDataset",
    "Feature",
    "InputContext",
    "InputWorkers",
    "MultiDeviceIterator",
    "OutOfRangeError",
    "PerReplica",
    "Ragged",
    "ReplicaDeviceMap",
    "ReplicaStep",
    "ReplicaStream",
    "ShardingError",
    "StallError",
    "Strategy",
    "WorkerDeviceMap",
    "WorkerError",
    "auto_shard",
    "get_replica_context",
    "progress",
    "to_jax",
    "to_torch",
]


def __getattr__(name: str) -> Any:
    if name == "image":  # It needs the `image` extra, so it is not in `__all__`.
        return import_module("distinput.image")
    if name not in _RUNTIME:
        raise AttributeError(f"module 'distinput' has no attribute {name!r}")
    return getattr(import_module(f"distinput.{_RUNTIME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
