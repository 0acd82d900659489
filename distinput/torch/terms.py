"""What the ranks must agree on before an epoch begins."""

import hashlib
import io
import json
import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils import data

from distinput.errors import CheckpointError
from distinput.pipeline.core.checkpoint import Position
from distinput.torch.plan import Settings
from distinput.torch.sampling import seeded
from distinput.torch.supply import twin

_SAMPLES = 5
SAY_WHICH = (
    "Pass presharded=True if each rank brings its own share, or presharded=False if all hold the same data."
)


class Terms(NamedTuple):
    """What a rank brings to the start of an epoch."""

    settings: Settings
    identity: str
    fingerprint: str | None
    start: Position
    skipped: int
    batches: int | None  # in its own share
    jobs_in_use: set[int] | None  # `None` if its workers must be started


def with_layout(start: Position, settings: Settings, ranks: int, signature: int) -> Position:
    """Notes what decides the epoch's order, besides the seed. An epoch that is resumed keeps its own."""
    if settings.kind == "pipeline":
        return start
    if not start.step:
        shards = ranks * settings.num_workers or 1
        layout = {"shards": shards, "run": settings.batch_size or 1, "sampled": signature}
        return start._replace(layout=json.dumps(layout))
    if json.loads(start.layout or "")["sampled"] != signature:
        raise CheckpointError(
            f"The sampler's order for epoch {start.epoch} is not the one that the checkpoint was made in. "
            "It must depend only on set_epoch() and on the global generators of random, NumPy and torch."
        )
    return start


def check(terms: Sequence[Terms]) -> None:
    first = terms[0]
    for rank, own in enumerate(terms):
        for name, ours, theirs in zip(Settings._fields, own.settings, first.settings, strict=True):
            if ours != theirs:
                raise ValueError(f"The loader's {name} is {theirs!r} on rank 0, and {ours!r} on rank {rank}.")
        is_alike = (own.identity, own.fingerprint, own.batches) == (
            first.identity,
            first.fingerprint,
            first.batches,
        )
        if not (is_alike or first.settings.presharded):
            raise ValueError(f"The data of rank {rank} differs from that of rank 0. {SAY_WHICH}")
        places = [
            f"step {each.start.step + each.skipped} of epoch {each.start.epoch}" for each in (first, own)
        ]
        if places[0] != places[1]:
            raise CheckpointError(
                f"Rank 0 is to start at {places[0]}, and rank {rank} at {places[1]}. "
                "Give every rank the same state and epoch."
            )


def fingerprint(dataset: Any, sampler: Any) -> str:
    """Of a few samples, and of the settings of one of torch's own samplers."""
    with suppress(Exception):  # Reading may open a handle, which must not be left in the caller's object.
        dataset = twin(dataset)
    last, digest = len(dataset) - 1, hashlib.sha256()
    for key in sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES) if last >= 0}):
        with seeded(key):
            try:
                digest.update(_canonical(dataset[key]))
            except Exception as error:  # The loop will raise it, in its place.
                digest.update(type(error).__name__.encode())
    if type(sampler) is data.SubsetRandomSampler:
        digest.update(_canonical(sampler.indices))
    if type(sampler) is data.WeightedRandomSampler:
        digest.update(_canonical(sampler.weights))
    return digest.hexdigest()


class _Pickler(pickle.Pickler):
    """For comparing only. A tensor's own pickle holds its address, and a class may have no name to go by."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().contiguous().reshape(-1)
            return str, (str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy().tobytes())
        if isinstance(value, type) and value is not str:
            return str, (value.__qualname__,)
        return NotImplemented


def _canonical(value: Any) -> bytes:
    pickler = _Pickler(stream := io.BytesIO(), 2)
    pickler.fast = True  # Which objects are the same one differs between processes.
    pickler.dump(value)
    return stream.getvalue()
