"""The checkpoint format, which docs/checkpoints.md describes."""

import json
import zlib
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from distinput.errors import CheckpointError
from distinput.pipeline.feed import Mark
from distinput.pipeline.node import Node

VERSION = 1


class Position(NamedTuple):
    """What has been consumed."""

    epoch: int
    seeds: tuple[int, ...]
    step: int = 0
    # For each lane, the JSON of a state at or before `step` and of the number of its first element.
    snapshots: tuple[str, ...] = ()
    layout: str | None = None  # JSON of how lanes divide the epoch; `None` for one unsharded sequence

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1, self.seeds)

    def mark(self, lane: int, element: int) -> Mark:
        state, first = json.loads(self.snapshots[lane]) if self.snapshots else (None, 0)
        return [state, element - first]


def snapshot(mark: Mark, element: int) -> str:
    """Of a lane whose next element is number `element`, at `mark`."""
    return _dumps([mark[0], element - mark[1]])


def identify(plan: Node) -> str:
    """What a checkpoint must match, as JSON."""
    return _dumps([identity for node in plan.walk() if (identity := node.identity()) is not None])


class Writer:
    """Writes the checkpoints of the steps that share snapshots, each in under a microsecond."""

    def __init__(self, pipeline: str, position: Position):
        body = (
            f'{{"epoch":{position.epoch},"seeds":{_dumps(position.seeds)},"pipeline":{pipeline},'
            f'"layout":{position.layout or "null"},"lanes":[{",".join(position.snapshots)}],'
        )
        self._head, self._checksum = f'{body}"step":', zlib.crc32(body.encode())

    def write(self, step: int) -> dict[str, Any]:
        # One string, because torch.distributed.checkpoint loads only keys that it has been shown.
        return {"version": VERSION, "state": f'{self._head}{step},"check":{self._checksum + step}}}'}


def read(state: Any, pipeline: str) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise CheckpointError("This is not a distinput checkpoint: it is not a dict with a 'version'.")
    if type(state["version"]) is not int or state["version"] != VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {state['version']!r}, "
            f"and this distinput reads version {VERSION}."
        )
    try:
        text = state["state"]
        saved = json.loads(text)
        step = saved["step"]
        intact = step >= 0 and zlib.crc32(text[: text.rindex('"step":')].encode()) + step == saved["check"]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"The checkpoint is damaged: {type(error).__name__}: {error}") from error
    if not intact:
        raise CheckpointError("The checkpoint is damaged: its checksum does not match.")
    for then, now in zip_longest(saved["pipeline"], json.loads(pipeline), fillvalue="nothing"):
        if then != now:
            raise CheckpointError(f"The checkpoint does not fit this dataset: {_difference(then, now)}.")
    layout = _dumps(saved["layout"]) if saved["layout"] else None
    return Position(saved["epoch"], tuple(saved["seeds"]), step, tuple(map(_dumps, saved["lanes"])), layout)


def _difference(then: Any, now: Any) -> str:
    was, is_now = (each["source"] if isinstance(each, dict) else each for each in (then, now))
    if was != is_now:
        return f"its pipeline has {was} where this one has {is_now}"
    if then.get("settings") != now.get("settings"):
        return f"{was} had the settings {then['settings']}, and now has {now['settings']}"
    if then["count"] != now["count"]:
        return f"{was} had {then['count']} files, and now has {now['count']}"
    for (old_name, old_size), (name, size) in zip(then["files"], now["files"], strict=True):
        if old_name != name:
            return f"{was} had the file {old_name} where it now has {name}"
        if old_size != size:
            return f"the size of the file {name} was {old_size} bytes, and is now {size}"
    return f"among the files of {was} after the first {len(now['files'])}, names or sizes differ"


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=int)
