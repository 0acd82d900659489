"""Where actors go, and what to say when they cannot be placed."""

import functools
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distinput.runtime.cluster import embedded, ray_private

MIN_START_SECONDS = 30.0  # for processes to start and import, however short the timeout for a step

_GROUP_OPTIONS = ("placement_group", "placement_group_bundle_index", "placement_group_capture_child_tasks")
_LABEL_OPTIONS = ("accelerator_type", "label_selector")
_RESOURCE_OPTIONS = ("num_cpus", "memory", "num_gpus", "resources", *_LABEL_OPTIONS, "placement_group")
_MAX_CONCURRENT_CALLS = 100_000

remote_class: Any = functools.cache(ray.remote)


def actor_options(options: dict[str, Any], node: str) -> dict[str, Any]:
    """Ray's options for an actor that sits on `node`, unless the user's `options` place it.

    It takes no CPU slot: trainers that hold them all would wait for ever for its input.
    """
    strategy = options.get("scheduling_strategy") or _strategy(options, node)
    defaults: dict[str, Any] = {"num_cpus": 0, "enable_task_events": False}
    if (options.get("num_cpus") or 0) > 1 and embedded.address().is_embedded:
        # A fork has libraries that were loaded for one thread. With any `runtime_env`, it starts afresh.
        defaults["runtime_env"] = {"env_vars": {"DISTINPUT_OWN_PROCESS": "1"}}
    # Ray puts an actor that asks for nothing on a random node. A bundle may have no memory to ask for.
    if not isinstance(strategy, PlacementGroupSchedulingStrategy):
        defaults["memory"] = 1
    given = {name: value for name, value in options.items() if name not in _GROUP_OPTIONS}
    return defaults | given | {"scheduling_strategy": strategy, "max_concurrency": _MAX_CONCURRENT_CALLS}


def _strategy(options: dict[str, Any], node: str) -> Any:
    if options.get("placement_group") not in (None, "default"):
        return PlacementGroupSchedulingStrategy(
            **{name: options[name] for name in _GROUP_OPTIONS if name in options}
        )
    amounts = (options.get("resources") or {}) | {"GPU": options.get("num_gpus")}
    if not (asked := {name for name, amount in amounts.items() if amount}) and not any(
        map(options.get, _LABEL_OPTIONS)
    ):
        return ray_private.preferring(node)
    # What the caller's own group has reserved, as under Ray Tune, cannot be had outside it.
    group = ray.util.get_current_placement_group() if "placement_group" not in options else None
    asked |= {name for name, option in (("CPU", "num_cpus"), ("memory", "memory")) if options.get(option)}
    if asked and group and any(asked <= bundle.keys() for bundle in group.bundle_specs):
        return PlacementGroupSchedulingStrategy(group)
    return "SPREAD"


def start_grace(options: dict[str, Any]) -> float:
    """An actor that asks for nothing is sure to be scheduled, so a short timeout is not held against it."""
    return 0.0 if any(map(options.get, (*_RESOURCE_OPTIONS, "scheduling_strategy"))) else MIN_START_SECONDS


def unscheduled(names: Sequence[str], options: dict[str, Any]) -> str:
    asked = {name: options[name] for name in _RESOURCE_OPTIONS if options.get(name)}
    if not asked:
        return f"{', '.join(names)} to start"
    free = {
        name: amount for name, amount in ray.available_resources().items() if not name.startswith("node:")
    }
    return f"{', '.join(names)} to be scheduled. Each asks for {asked}, and the cluster has {free} free"
