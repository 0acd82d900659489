"""Turning a user's dataset, or function, into a job that a supervisor runs."""

import hashlib
import json
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distinput import nest
from distinput.errors import check_int
from distinput.pipeline.core import checkpoint, node, seeds
from distinput.pipeline.core.node import Node, Seed, drawn_seeds
from distinput.pipeline.dataset import Dataset
from distinput.pipeline.ops.bucket import BatchBySize
from distinput.pipeline.ops.functions import is_collated
from distinput.pipeline.ops.mix import Sample
from distinput.pipeline.options import AutoShardPolicy
from distinput.runtime.actors.supervisor import Supervisor
from distinput.runtime.client.handle import Handle
from distinput.runtime.protocol.messages import Job, Recipe
from distinput.sharding import planner
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Group, Layout


@dataclass(frozen=True)
class Delivery:
    """How steps are to be delivered."""

    groups: tuple[Group, ...]
    buffer_bytes: int
    remainder: str = "partial"
    count: Callable[[Any], Any] | None = None
    readers: int = 1
    reads_ahead: bool = True
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.remainder not in ("partial", "pad", "drop"):
            raise ValueError(f'remainder must be "partial", "pad" or "drop", not {self.remainder!r}.')
        if self.count is not None and not callable(self.count):
            raise TypeError(
                f"count must be a function of a replica's value, not {type(self.count).__name__}."
            )
        check_int("readers", self.readers, 1)

    def job(self, method: Method, drawn: list[int], global_seed: int) -> Job:
        layout, pads = Layout(method, self.groups), self.remainder == "pad"
        return Job(
            secrets.token_hex(6),
            layout,
            self.readers,
            self.buffer_bytes,
            tuple(drawn),
            pads,
            self.reads_ahead,
            global_seed=global_seed,
            depth=self.depth,
        )


def split_batches(supervisor: Supervisor, plan: Node, delivery: Delivery) -> Handle:
    """A job that shards `plan`, and splits each of its batches among the replicas."""
    replicas = sum(group.replicas for group in delivery.groups)
    sharding = planner.choose(
        plan, supervisor.client.workers, AutoShardPolicy.AUTO, splits_batches=replicas > 1
    )
    if replicas > 1 and plan.exact and plan.spec and not all(leaf.shape for leaf in nest.leaves(plan.spec)):
        raise ValueError(
            "The elements have no batch axis to split among replicas. End the pipeline with batch()."
        )
    if delivery.remainder != "partial" and not plan.batch_axes:
        raise ValueError(
            f"remainder={delivery.remainder!r} needs a batch size. End the pipeline with batch()."
        )
    if delivery.remainder == "pad" and is_collated(plan):
        raise ValueError('remainder="pad" cannot add rows to what a collate_fn returns. Pad inside that.')
    if delivery.remainder == "pad" and any(isinstance(each, BatchBySize) for each in plan.walk()):
        raise ValueError('remainder="pad" needs a fixed batch size, and batch_by_size has none.')
    job = delivery.job(sharding.method, drawn_seeds(plan), seeds.global_seed(plan))
    supervisor.install(job, Recipe(plan, delivery.count))
    known = (sharding.method.one_sequence and delivery.remainder != "drop") or plan.size == math.inf
    return Handle(
        supervisor.client,
        job,
        checkpoint.identify(plan),
        plan.batch_axes,
        delivery.remainder,
        planner.in_sequence(plan),
        plan.size if known else None,
        planner.describe(plan, sharding),
        [plan.spec] if plan.exact else [],
        any(isinstance(each, Sample) and each.names for each in plan.walk()),
    )


def deal_elements(
    supervisor: Supervisor, source: Node | Callable[..., Dataset], delivery: Delivery
) -> Handle:
    """A job in which each worker has a pipeline of its own, and deals whole elements to its replicas."""
    global_seed = seeds.global_seed(source) if isinstance(source, Node) else secrets.randbits(2 * seeds.BITS)
    job = delivery.job(Method.FUNCTION, [Seed.of(None).value], global_seed)
    built = [each for each in supervisor.install(job, Recipe(source, delivery.count)) if each]
    batch_axes = built[0].batch_axes
    if delivery.remainder == "pad" and (
        not batch_axes or any(each.batch_axes != batch_axes for each in built)
    ):
        supervisor.remove(job.id)
        raise ValueError('remainder="pad" needs every worker to end its pipeline with batch(), of one size.')
    routes = job.layout.routes
    topology = f"the topology of {len(routes)} workers and {routes[0].total} replicas"
    digest = hashlib.sha256("".join(each.identity for each in built).encode()).hexdigest()[:16]
    steps: node.Size = None
    if all(
        each.size is not None and each.size < math.inf and r.turns == 1
        for each, r in zip(built, routes, strict=True)
    ):
        steps = max(
            math.ceil((each.size or 0) / len(r.replicas)) for each, r in zip(built, routes, strict=True)
        )
    return Handle(
        supervisor.client,
        job,
        json.dumps(
            [topology, *json.loads(built[0].identity), f"workers' pipelines with the digest {digest}"]
        ),
        batch_axes,
        delivery.remainder,
        Method.FUNCTION,
        None if delivery.remainder == "drop" else steps,
        f"{built[0].explanation}\n\nEach worker builds and shards its own pipeline. This is worker 0's.",
    )
