"""The checkpoint format, which docs/checkpoints.md describes."""

import json
import zlib
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from itertools import islice
from typing import Any, NamedTuple

from distinput.errors import CheckpointError
from distinput.pipeline.core.cursor import Mark
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context, Node

VERSION = 3
_SHOWN_DIFFERENCES = 3


class Position(NamedTuple):
    """What has been consumed."""

    epoch: int
    seeds: tuple[int, ...]
    step: int = 0
    # For each shard, the JSON of a state at or before `step` and of the number of its first element.
    snapshots: tuple[str, ...] = ()
    layout: str | None = None  # JSON of how shards divide the epoch; `None` for one unsharded sequence
    old_order: bool = False  # see `Context.old_order`
    global_seed: int = 0  # for the global generators that user functions draw from
    earlier: str = "{}"  # JSON of the settings that a changed resume replaced, and of where they end

    def start_of(self, epoch: int) -> Position:
        return Position(epoch, self.seeds, global_seed=self.global_seed)

    def next_epoch(self) -> Position:
        return self.start_of(self.epoch + 1)

    def mark(self, shard: int, element: int) -> Mark:
        state, first = json.loads(self.snapshots[shard]) if self.snapshots else (None, 0)
        return [state, element - first]

    def context(self, meter: Meter) -> Context:
        """In which to run the plan from here."""
        earlier = json.loads(self.earlier)
        return Context(
            meter, self.epoch, old_order=self.old_order, global_seed=self.global_seed, earlier=earlier
        )


def snapshot(mark: Mark, element: int) -> str:
    """Of a shard whose next element is number `element`, at `mark`."""
    return _dumps([mark[0], element - mark[1]])


def identify(plan: Node) -> str:
    """What a checkpoint must match, as JSON."""
    return _dumps([identity for node in plan.walk() if (identity := node.identity()) is not None])


def write(pipeline: str, at: Position) -> dict[str, Any]:
    """The checkpoint of a position. Its larger parts are JSON already, so a save at every step is cheap."""
    body = (
        f'{{"epoch":{at.epoch},"step":{at.step},"seeds":[{",".join(map(str, at.seeds))}],'
        f'"global_seed":{at.global_seed},"old_order":{"true" if at.old_order else "false"},'
        f'"layout":{at.layout or "null"},"shards":[{",".join(at.snapshots)}],"earlier":{at.earlier},'
        f'"pipeline":{pipeline},'
    )
    # One string, because torch.distributed.checkpoint loads only keys that it has been shown.
    return {"version": VERSION, "state": f'{body}"check":{zlib.crc32(body.encode())}}}'}


class Mismatch(CheckpointError):
    """The checkpoint is whole, but was saved from another pipeline."""


def read(state: Any, pipeline: str) -> Position:
    """The position in `state`, which must have been saved from `pipeline`."""
    position, identities = parse(state)
    check_fit(identities, pipeline)
    return position


def check_fit(identities: list[Any], pipeline: str, strict: bool = True) -> None:
    if identities != (present := json.loads(pipeline)):
        differences = "; ".join(islice(_differences(identities, present), _SHOWN_DIFFERENCES))
        allows = "Loading it with strict=False allows" if strict else "strict=False allows only"
        raise Mismatch(
            f"The checkpoint does not fit this dataset: {differences}. {allows} other weights, further named "
            "sources, and another size for the last batching, if no operation regroups its batches."
        )


def parse(state: Any) -> tuple[Position, list[Any]]:
    """The position in `state`, and the identities of the operations that it was saved from."""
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
        if _is_intact(version, state["state"], saved):
            return _position(saved) if version == VERSION else _old_position(saved), saved["pipeline"]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"The checkpoint is damaged: {type(error).__name__}: {error}") from error
    raise CheckpointError("The checkpoint is damaged: its checksum does not match.")


def _is_intact(version: int, text: str, saved: dict[str, Any]) -> bool:
    """Formats 1 and 2 keep the step outside the checksummed text, and add it to the checksum."""
    step = saved["step"]
    if type(step) is not int or step < 0:
        return False
    excess = saved["check"] - zlib.crc32(
        text[: text.rindex('"step":' if version == 1 else '"check":')].encode()
    )
    if version == 2:
        return (excess, saved["low"]) == divmod(step, 1000)
    return excess == (step if version == 1 else 0)


def _position(saved: dict[str, Any]) -> Position:
    return Position(
        saved["epoch"],
        tuple(saved["seeds"]),
        saved["step"],
        tuple(map(_dumps, saved["shards"])),
        _dumps(saved["layout"]) if saved["layout"] else None,
        saved["old_order"],
        saved["global_seed"],
        _dumps(saved["earlier"]),
    )


def _old_position(saved: dict[str, Any]) -> Position:
    """Of format 1 or 2. An epoch that it has begun must go on in the order that it began in."""
    position = _position(
        saved | {"shards": saved["lanes"], "old_order": True, "global_seed": 0, "earlier": {}}
    )
    has_begun = position.step or (saved["layout"] and saved["layout"]["moved"])
    return position if has_begun else position.start_of(position.epoch)


def _differences(then: list[Any], now: list[Any]) -> Iterator[str]:
    matcher = SequenceMatcher(None, list(map(_dumps, then)), list(map(_dumps, now)))
    for _, start, stop, new_start, new_stop in matcher.get_opcodes():
        old, new = then[start:stop], now[new_start:new_stop]
        if len(old) == len(new):
            yield from (_difference(*pair) for pair in zip(old, new, strict=True) if pair[0] != pair[1])
        else:
            yield _difference(*(".".join(map(_name_of, each)) or "nothing" for each in (old, new)))


def _name_of(identity: Any) -> str:
    return identity["source"] if isinstance(identity, dict) else identity


def _difference(then: Any, now: Any) -> str:
    was, is_now = _name_of(then), _name_of(now)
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
