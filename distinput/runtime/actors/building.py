"""A job's plan in one worker: unpickling or building it, and building the same one again after a death."""

import json
import traceback
from collections.abc import Callable
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from distinput.errors import DataError
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.node import Node, Size, function_name
from distinput.pipeline.dataset import Dataset
from distinput.runtime.protocol.messages import Recipe
from distinput.runtime.settings import Settings
from distinput.sharding.context import InputContext

_RETRIES = 6  # The pauses double from a thousandth of the timeout, and so add up to 6% of it.


class Built(NamedTuple):
    """What the driver needs to know of a plan that a worker has built, and gives back after its death."""

    identity: str
    batch_axes: tuple[tuple[int, ...], ...]
    size: Size
    explanation: str
    file_sources: bytes  # pickled, each with its listing


class Builder:
    """Its methods run user code, so their caller must hold the worker's `UserCodeLock`."""

    def __init__(self, settings: Settings, recipe: Any, context: InputContext, before: Built | None):
        self.plan: Node | None = None
        self._settings = settings
        self._recipe = recipe  # in the object store
        self._context = context
        self._before = before

    @cached_property
    def recipe(self) -> Recipe:
        with self._settings.adopted():
            return ray.get(self._recipe)

    def build(self) -> Node:
        if self.plan is None:
            source = self.recipe.source
            self.plan = source if isinstance(source, Node) else self._as_before(self._call(source))
        return self.plan

    def rebuild(self, timeout: float, pause: Callable[[float], None]) -> Node:
        """Like `build`, for a plan that has been built before, so that a failure may well pass."""
        for attempt in range(_RETRIES):
            try:
                return self.build()
            except DataError:
                pause(timeout / 1000 * 2**attempt)
        return self.build()

    def describe(self) -> Built:
        plan = self.build()
        sources = cloudpickle.dumps([node for node in plan.walk() if _lists_files(node)])
        return Built(checkpoint.identify(plan), plan.batch_axes, plan.size, Dataset(plan).explain(), sources)

    def _call(self, fn: Callable[..., Any]) -> Node:
        try:
            dataset = fn(self._context)
            if not isinstance(dataset, Dataset):
                raise TypeError(f"The function must return a Dataset, not {type(dataset).__name__}.")
        except Exception as error:
            raise self._error(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}") from None
        return dataset.plan

    def _as_before(self, plan: Node) -> Node:
        """`plan` over the files that the worker's first life listed, since positions count in those."""
        if self._before is None or checkpoint.identify(plan) == self._before.identity:
            return plan
        earlier = iter(cloudpickle.loads(self._before.file_sources))
        plan = plan.rewrite(lambda node: next(earlier, node) if _lists_files(node) else node)
        identities = map(json.loads, (self._before.identity, checkpoint.identify(plan)))
        for then, now in zip_longest(*identities, fillvalue="nothing"):
            if then != now:
                raise self._error(
                    f"After a restart it built another pipeline, with {now} in place of {then}."
                )
        return plan

    def _error(self, cause: str) -> DataError:
        name, worker = function_name(self.recipe.source), self._context.input_pipeline_id  # type: ignore[arg-type]
        return DataError(f"{name} failed on worker {worker}: {cause}", name, worker)


def _lists_files(node: Node) -> bool:
    return not node.inputs and isinstance(identity := node.identity(), dict) and "files" in identity
