"""The checkpoint format, which docs/checkpoints.md describes."""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from distinput.errors import CheckpointError
from distinput.pipeline.core.cursor import Mark
from distinput.pipeline.core.node import Node

VERSION = 2

# How the text goes on after the step's thousands: for the steps below 1000, and for the others.
_ENDINGS = [[f'{low:0{width}},"low":{low}}}' for low in range(1000)] for width in (1, 3)]
_NO_ITEMS: Any = iter([])


class Position(NamedTuple):
    """What has been consumed."""

    epoch: int
    seeds: tuple[int, ...]
    step: int = 0
    # For each shard, the JSON of a state at or before `step` and of the number of its first element.
    snapshots: tuple[str, ...] = ()
    layout: str | None = None  # JSON of how shards divide the epoch; `None` for one unsharded sequence
    old_order: bool = False  # see `Context.old_order`

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1, self.seeds)

    def mark(self, shard: int, element: int) -> Mark:
        state, first = json.loads(self.snapshots[shard]) if self.snapshots else (None, 0)
        return [state, element - first]


def snapshot(mark: Mark, element: int) -> str:
    """Of a shard whose next element is number `element`, at `mark`."""
    return _dumps([mark[0], element - mark[1]])


def identify(plan: Node) -> str:
    """What a checkpoint must match, as JSON."""
    return _dumps([identity for node in plan.walk() if (identity := node.identity()) is not None])


class Draft:
    """The checkpoint at `position`, and those of the next steps, up to where they differ.

    At `position`, the list iterator `items` has `left` values left, and each is one step more. The draft
    holds for as long as more than `least` are left, so it ends with its items at the latest.
    """

    __slots__ = ("endings", "head", "items", "last_low", "least", "left")

    def __init__(
        self, pipeline: str, position: Position, items: Any = _NO_ITEMS, left: int = 0, least: int = 0
    ):
        epoch, seeds, step, snapshots, layout, _ = position
        body = (
            f'{{"epoch":{epoch},"seeds":[{",".join(map(str, seeds))}],"pipeline":{pipeline},'
            f'"layout":{layout or "null"},"lanes":[{",".join(snapshots)}],'
        )
        thousands = step // 1000
        self.head = f'{body}"check":{zlib.crc32(body.encode()) + thousands},"step":{thousands or ""}'
        self.endings = _ENDINGS[thousands > 0]
        self.items, self.left, self.last_low = items, left, step % 1000 + left
        self.least = max(least, self.last_low - 1000)


NO_DRAFT = Draft("[]", Position(0, ()))


class Saveable(ABC):
    """Has a `state_dict()` that is cheap enough for every step: one call, which formats no number."""

    _draft: Draft

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint as of the last value yielded: small JSON-able data that holds for all replicas."""
        draft = self._draft
        left = draft.items.__length_hint__()
        if left <= draft.least:
            draft = self._draft = self._new_draft()
            left = draft.left
        # One string, because torch.distributed.checkpoint loads only keys that it has been shown.
        return {"version": VERSION, "state": draft.head + draft.endings[draft.last_low - left]}

    @abstractmethod
    def _new_draft(self) -> Draft: ...


def read(state: Any, pipeline: str) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise CheckpointError("This is not a distinput checkpoint: it is not a dict with a 'version'.")
    version = state["version"]
    if type(version) is not int or not 1 <= version <= VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {version!r}, "
            f"and this distinput reads versions 1 to {VERSION}."
        )
    try:
        saved = json.loads(state["state"])
        intact = _is_intact(version, state["state"], saved)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"The checkpoint is damaged: {type(error).__name__}: {error}") from error
    if not intact:
        raise CheckpointError("The checkpoint is damaged: its checksum does not match.")
    for then, now in zip_longest(saved["pipeline"], json.loads(pipeline), fillvalue="nothing"):
        if then != now:
            raise CheckpointError(f"The checkpoint does not fit this dataset: {_difference(then, now)}.")
    layout = _dumps(saved["layout"]) if saved["layout"] else None
    snapshots = tuple(map(_dumps, saved["lanes"]))
    return Position(saved["epoch"], tuple(saved["seeds"]), saved["step"], snapshots, layout)


def _is_intact(version: int, text: str, saved: dict[str, Any]) -> bool:
    """The versions differ only in how the text ends."""
    step = saved["step"]
    checksum = zlib.crc32(text[: text.rindex('"step":' if version == 1 else '"check":')].encode())
    if type(step) is not int or step < 0:
        return False
    if version == 1:
        return saved["check"] - checksum == step
    return (saved["check"] - checksum, saved["low"]) == divmod(step, 1000)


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
