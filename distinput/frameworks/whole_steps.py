"""A step as one batch with a mask, which is what a global array is made from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distinput.errors import DataError
from distinput.frameworks.convert import convert
from distinput.nest import leaves, map_across
from distinput.pipeline.core import columns
from distinput.ragged import Ragged
from distinput.values import PerReplica, ReplicaStep, pad

SAME_SHAPES = "A global array needs rows of one shape: give padded_batch its padded_shapes."


def joined(step: PerReplica) -> ReplicaStep:
    """A copy of the replicas' values and masks, in their order."""
    if len(step.values) == 1:
        return convert(np.array, ReplicaStep(step.values[0], step.masks[0], step.count))
    step = convert(np.asarray, step)
    parts = [(value, mask) for value, mask in zip(step.values, step.masks, strict=True) if len(mask)]
    for value, mask in parts:
        _check_rows(value, mask)
    value, mask = map_across(_join, parts)
    return ReplicaStep(value, mask, step.count)


def filled(step: ReplicaStep, rows: int) -> ReplicaStep:
    """`step` with masked rows added, up to `rows`."""
    value, mask, count = step
    if len(mask) == rows:
        return step
    _check_rows(value, mask)
    return ReplicaStep(pad(value, rows), np.pad(mask, (0, rows - len(mask))), count)


def _check_rows(value: Any, mask: np.ndarray) -> None:
    for leaf in leaves(value):
        if getattr(leaf, "shape", ())[:1] != mask.shape:
            found = f"has shape {leaf.shape}" if hasattr(leaf, "shape") else f"is a {type(leaf).__name__}"
            raise DataError(
                f"A global array needs a row for each of {len(mask)} examples, but a leaf {found}."
            )


def _join(parts: Sequence[Any]) -> Any:
    if len({part.shape[1:] for part in parts}) > 1:
        raise DataError(f"The replicas' rows differ in shape. {SAME_SHAPES}")
    return columns.concatenate(parts) if isinstance(parts[0], Ragged) else np.concatenate(parts)
