"""Everything a reader needs to know of a job. It is plain data, and goes wherever a stream is sent."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from distinput.nest import Nest
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.protocol.messages import Job
from distinput.runtime.transport.client import Client
from distinput.sharding import resume
from distinput.sharding.dealer import padded_rows
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Layout


@dataclass
class Handle:
    client: Client
    job: Job
    pipeline: str  # what a checkpoint must match
    batch_axes: tuple[tuple[int, ...], ...]
    remainder: str
    in_sequence: Method  # how to go on with an epoch that was begun in the one-process order
    steps: float | None  # in an epoch, if known
    explanation: str
    specs: list[Nest] = field(default_factory=list, repr=False)
    names_sources: bool = False  # whether it mixes named sources, whose progress `stats()` gives

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"specs": []}  # A spec may hold types that plain pickle cannot name.

    @property
    def replicas(self) -> int:
        return self.job.layout.routes[0].total

    @cached_property
    def pad_to(self) -> int | None:
        return padded_rows(self.batch_axes, self.job.layout.routes[0]) if self.remainder == "pad" else None

    @cached_property
    def full_step(self) -> int:
        """The fewest rows of a step that is not short."""
        rows = min(self.batch_axes[0]) if self.batch_axes else 1
        return rows * self.replicas if self.job.layout.method is Method.FUNCTION else rows

    def spec(self, cancelled: Any = None) -> Nest:
        """Of the pipeline's elements. A worker learns it, so that user functions run only there."""
        if not self.specs:
            spec = None
            for number in range(self.client.workers if self.job.layout.method is Method.FUNCTION else 1):
                late = f"worker {number}, which is making a first element to learn element_spec"
                stalled = None if cancelled else lambda _, late=late: late
                [spec] = self.client.get(
                    [self.client.call("worker", number, "spec", self.job.id)], stalled, cancelled
                )
                if spec is not None:
                    break
            self.specs.append(spec)
        return self.specs[0]

    def layout_of(self, start: Position) -> Layout:
        return resume.layout_of(start, self.job.layout, self.in_sequence)

    def read_checkpoint(self, state: Any, strict: bool) -> Position:
        try:
            position = checkpoint.read(state, self.pipeline)
        except checkpoint.Mismatch:
            if self.job.layout.method.by_user or (strict and state["version"] == checkpoint.VERSION):
                raise
            [position] = self.client.get(
                [self.client.call("worker", 0, "fit_checkpoint", self.job.id, dict(state), strict)],
                lambda _: "worker 0, which is fitting the checkpoint to the changed pipeline",
            )
        return resume.on_topology(position, self.job.layout, self.in_sequence)
