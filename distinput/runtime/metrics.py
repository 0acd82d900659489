"""The figures of `stats()`, as Ray metrics."""

from functools import cache
from time import monotonic
from typing import Any

_INTERVAL_SECONDS = 1.0


@cache
def _gauge(name: str, description: str) -> Any:
    from ray.util.metrics import Gauge

    return Gauge(f"distinput_{name}", description, tag_keys=("dataset", "actor", "stage", "reader"))


class Gauges:
    """One process's figures for one distributed dataset."""

    def __init__(self, dataset: str, actor: str):
        self._tags = {"dataset": dataset, "actor": actor, "stage": "all", "reader": "all"}
        self._next = 0.0

    def due(self) -> bool:
        if due := monotonic() >= self._next:
            self._next = monotonic() + _INTERVAL_SECONDS
        return due

    def record_worker(self, status: Any) -> None:
        for stage, seconds in status.seconds.items():
            self._set("stage_seconds", "Time in each stage of the pipeline.", seconds, stage=stage)
        self._set("buffered_bytes", "Bytes made and not yet consumed.", status.nbytes)
        self._set("skipped_records", "Elements that ignore_errors dropped.", status.skipped)

    def record_reader(self, reader: str, timing: Any) -> None:
        self._set("steps", "Steps consumed.", timing.steps, reader=reader)
        self._set("read_seconds", "Time in loops over the dataset.", timing.seconds, reader=reader)
        self._set("wait_seconds", "Time spent waiting for input.", timing.waited, reader=reader)

    def record_restarts(self, restarts: int) -> None:
        self._set("restarts", "Restarts of an actor.", restarts)

    def _set(self, name: str, description: str, value: float, **tags: str) -> None:
        _gauge(name, description).set(value, self._tags | tags)
