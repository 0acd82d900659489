"""torch's `default_collate` in a worker, without the copies that this runtime has no use for."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils import collate

from distinput.pipeline.core.gathers import LARGE_ROW_BYTES, Gather, to_gather


def stack_privately() -> None:
    """In a worker, torch would stack every batch into a shared-memory file, which nobody here reads."""
    collate.default_collate_fn_map[torch.Tensor] = _stack


def deferring(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For batches that are only pickled: large tensors are then stacked straight into shared memory."""
    rules = collate.default_collate_fn_map
    has_own_rules = any(rule is not _stack and rule.__module__ != collate.__name__ for rule in rules.values())
    if collate_fn is not collate.default_collate or has_own_rules:
        return collate_fn
    return partial(collate.collate, collate_fn_map=rules | {torch.Tensor: _stack_later})


def _stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    is_dense = batch[0].layout is torch.strided and not batch[0].is_nested
    return torch.stack(list(batch)) if is_dense else collate.collate_tensor_fn(batch)


def _stack_later(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    with suppress(TypeError, RuntimeError, ValueError):  # They are no plain arrays, or differ.
        if batch[0].nbytes >= LARGE_ROW_BYTES and set(map(type, batch)) == {torch.Tensor}:
            return _Unstacked(to_gather([tensor.numpy() for tensor in batch]))
    return _stack(batch)


class _Unstacked:
    """Unpickles as a tensor."""

    def __init__(self, rows: Gather):
        self._rows = rows
        self.nbytes = rows.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._rows,)
