"""Blocks whose elements are batches."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core.blocks import (
    NO_AXIS,
    Block,
    Concrete,
    Rows,
    Table,
    advanced,
    begun,
    join,
    join_origins,
)
from distinput.pipeline.core.collate import Cut, Listed, Stack
from distinput.pipeline.core.columns import Selection, as_elements
from distinput.pipeline.core.gathers import Gather
from distinput.pipeline.core.json_batches import are_alike, stack_json
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.memory import size_of
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.origins import Failure, Origins, Resolved, gravest, nowhere
from distinput.ragged import offsets_of, spans


@dataclass(frozen=True)
class Batcher:
    stage: str
    collate: Stack
    meter: Meter
    empty: Callable[[], Nest] | None = None  # makes a batch of no rows
    shares_json: bool = False  # Its rows may be JSON values that any worker can get without a function call.


class Batched(Block):
    """Batch `i` is rows `bounds[i]:bounds[i + 1]`. Cutting it picks rows before they are computed."""

    def __init__(self, rows: Block, bounds: np.ndarray, batcher: Batcher, origins: Origins | None = None):
        self.rows = rows
        self._bounds = bounds
        self._batcher = batcher
        self.origins = origins or _first_rows(rows.origins, bounds)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def volume(self) -> int:
        return self.rows.volume()

    def sizes(self) -> np.ndarray:
        return self._bounds[1:] - self._bounds[:-1]

    def take(self, selection: Selection) -> Block:
        if isinstance(selection, slice) and selection.step is None:
            start, stop, _ = selection.indices(len(self))
            bounds = self._bounds[start : stop + 1]
            rows = self.rows.take(slice(int(bounds[0]), int(bounds[-1])))
            return Batched(rows, bounds - bounds[0], self._batcher, self.origins.take(selection))
        elements = np.arange(len(self))[selection]
        return self.cut(elements, np.zeros_like(elements), self.sizes()[elements])

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        firsts, lengths = self._bounds[elements] + starts, stops - starts
        is_shared = self._batcher.shares_json and (lengths < self.sizes()[elements]).any()
        if is_shared and not are_alike(self.rows.origins):  # A part's keys and dtypes depend on the others.
            whole, index = np.unique(elements, return_inverse=True)
            return self.take(whole).force().cut(index, starts, stops)
        bounds = offsets_of(lengths)
        if len(firsts) and (firsts - firsts[0] == bounds[:-1]).all():
            rows = self.rows.take(slice(int(firsts[0]), int(firsts[0] + bounds[-1])))
        else:
            rows = self.rows.take(spans(firsts, lengths))
        return Batched(rows, bounds, self._batcher, self.origins.take(elements).shifted(starts))

    def advance(self, limit: Limit) -> tuple[Block, int]:
        """Stacks nothing, so that the batches that are then picked are still gathered at one stroke."""
        if not len(self.rows):
            return self, len(self)
        least = max(1, int(self._bounds[min(limit.least, len(self))]))
        is_stacked = type(self._batcher.collate) is Stack
        done, rest = advanced(self.rows, limit._replace(least=least, is_stacked=is_stacked))
        count = int(self._bounds.searchsorted(len(done), "right")) - 1
        return Batched(begun(done, rest), self._bounds, self._batcher, self.origins), count

    def nbytes(self) -> int:
        return self.rows.nbytes()

    def failures(self) -> list[int]:
        failed = self.rows.failures()
        return np.unique(np.searchsorted(self._bounds, failed, "right") - 1).tolist() if failed else []

    def force(self) -> Concrete:
        collate = self._batcher.collate
        if type(collate) is Stack and self.sizes().all() and (gathers := self.rows.gathers()) is not None:
            return Stacked(
                nest.map_leaves(lambda rows: Cut(rows, self._bounds), gathers), self._bounds, self.origins
            )
        rows = self.rows.force() if len(self.rows) else Rows([], self.origins)
        with self._batcher.meter.stage(self._batcher.stage):
            try:
                if self.sizes().all() and not isinstance(collate, Listed):
                    table = rows.table()
                    cuts = collate.apply(
                        lambda column, option: collate.many(column, table.index, self._bounds, option),
                        table.data,
                    )
                    return Stacked(cuts, self._bounds, self.origins)
            except ValueError, TypeError:
                pass  # One at a time finds out which batch is at fault, if any is.
            listed = rows.rows()
            batches = [self._one(listed.take(slice(*pair))) for pair in pairwise(self._bounds.tolist())]
            return Rows(batches, self.origins, failed=True)

    def _one(self, rows: Rows) -> Any:
        batcher = self._batcher
        if not len(rows) and batcher.empty:
            return batcher.empty()
        if failed := rows.failures():
            return gravest(rows.items[position] for position in failed)
        if isinstance(batcher.collate, Listed):
            return rows.values()
        is_json = any(place.is_json for place in rows.origins.resolved.places.tolist())
        stack = partial(stack_json if is_json else _stack, batcher.collate)
        items = as_elements(rows.values()) if is_json else rows.values()
        try:
            return stack(items)
        except (ValueError, TypeError) as error:
            return rows.origins.failure(_odd_one(stack, items), batcher.stage, str(error))

    @classmethod
    def merge(cls, blocks: Sequence[Batched]) -> Block | None:
        if any(block._batcher != blocks[0]._batcher for block in blocks):
            return None
        rows = join([block.rows for block in blocks if len(block.rows)] or [blocks[0].rows])
        bounds = offsets_of(np.concatenate([block.sizes() for block in blocks]))
        return Batched(rows, bounds, blocks[0]._batcher, join_origins(blocks))


def _stack(collate: Stack, rows: list[Any]) -> Nest:
    return collate.apply(collate.one, nest.map_across(list, rows))


def _odd_one(stack: Callable[[list[Any]], Nest], rows: list[Any]) -> int:
    """The row that keeps `rows` from being stacked."""

    def clash(some: list[Any]) -> bool:
        try:
            stack(some)
        except ValueError, TypeError:
            return True
        return False

    first = bisect_left(range(len(rows)), True, key=lambda row: clash(rows[: row + 1]))
    return 0 if first == 1 and len(rows) > 2 and not clash(rows[1:3]) else first


def _first_rows(origins: Origins, bounds: np.ndarray) -> Origins:
    """A batch comes from where its first row does, and an empty one from nowhere."""

    def resolve() -> Resolved:
        is_full = bounds[:-1] < bounds[1:]
        firsts = Origins.join([nowhere(1), origins.take(bounds[:-1][is_full])])
        return firsts.take(is_full.cumsum() * is_full).resolved

    return Origins(resolve)


class Stacked(Concrete):
    """Finished batches, each leaf still in one piece."""

    def __init__(self, cuts: Nest, bounds: np.ndarray, origins: Origins):
        self.cuts = cuts
        self._bounds = bounds
        self.origins = origins

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def volume(self) -> int:
        return max(int(self._bounds[-1]), super().volume())

    def sizes(self) -> np.ndarray:
        return self._bounds[1:] - self._bounds[:-1]

    def take(self, selection: Selection) -> Block:
        return self.rows().take(selection)

    def elements(self) -> list[Any]:
        return self._elements

    def table(self, promote: bool = False) -> Table:
        sizes, cuts = self.sizes(), nest.leaves(self.cuts)
        if (sizes != sizes[0]).any() or not all(isinstance(cut.rows, Gather) for cut in cuts):
            return super().table(promote)
        data = nest.map_leaves(
            lambda cut: cut.rows.array().reshape(len(self), sizes[0], *cut.rows.shape[1:]), self.cuts
        )
        return Table(data, range(len(self)), self.origins)

    def nbytes(self) -> int:
        return sum(size_of(cut.rows) for cut in nest.leaves(self.cuts))

    @cached_property
    def _elements(self) -> list[Any]:
        return list(nest.unzip(Cut.batches, self.cuts))


def cuttable(block: Block) -> Block:
    """`block`, with a `Failure` for each element that cannot be cut into the rows of its batch."""
    sizes = block.batch_sizes()
    return _Cuttable(block, np.full(len(block), NO_AXIS) if sizes is None else sizes)


class _Cuttable(Block):
    def __init__(self, block: Block, rows: np.ndarray):
        self._block = block
        self._rows = rows  # `NO_AXIS` where any number will do that the leaves agree on
        self.origins = block.origins

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, selection: Selection) -> Block:
        return _Cuttable(self._block.take(selection), self._rows[selection])

    def advance(self, limit: Limit) -> tuple[Block, int]:
        block, count = self._block.advance(limit)
        return _Cuttable(block, self._rows), count

    def failures(self) -> list[int]:
        return self._block.failures()

    def force(self) -> Concrete:
        made = self._block.force().rows()
        items, sizes = list(made.elements()), made.sizes()
        odd = np.flatnonzero((sizes == NO_AXIS) | ((sizes != self._rows) & (self._rows != NO_AXIS)))
        for position in odd.tolist():
            if type(items[position]) is not Failure:
                cause = _why_not_cut(items[position], int(self._rows[position]))
                items[position] = made.origins.failure(position, "distribute_dataset", cause)
        return Rows(items, made.origins, failed=bool(len(odd)))


def _why_not_cut(value: Nest, rows: int) -> str:
    shapes = [(name, tuple(getattr(leaf, "shape", ()))) for name, leaf in nest.named_leaves(value, "batch")]
    if rows == NO_AXIS:
        if not (known := [shape[0] for _, shape in shapes if shape]):
            return "The element has no batch axis to split among replicas. End the pipeline with batch()."
        rows = known[0]
    odd = " and ".join(f"{name} has shape {shape}" for name, shape in shapes if shape[:1] != (rows,))
    return (
        f"A batch of {rows} rows is split among replicas along the first axis of every leaf, but "
        f"{odd or 'it has no leaves'}. To make each replica's value whole, use batch(n, collate_fn=...)."
    )
