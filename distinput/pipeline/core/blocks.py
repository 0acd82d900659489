"""Blocks: runs of elements that are computed as late as possible.

Picking elements from a block (`take`) does no work; only `force` runs user functions. So whatever
shuffles, skips or shards a pipeline is pushed to the source without rewriting the plan, and a
function runs only for the elements that somebody asks for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from time import perf_counter
from typing import Any, Self

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.columns import Index, Selection, as_array, as_selection, by_part, inverse, select
from distinput.pipeline.core.copies import copy_value, with_own_cells
from distinput.pipeline.core.gathers import LARGE_ROW_BYTES, to_gather
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.memory import size_of_all, size_of_rows
from distinput.pipeline.core.origins import Failure, IndexedOrigins, Origins, gravest
from distinput.ragged import Ragged, offsets_of, take_spans
from distinput.values import rows_in

NO_AXIS = -1  # in `sizes`: the element has no batch axis
ROW_BYTES = 256  # in `volume`: the size of an ordinary row
HUGE_ROWS = 1 << 24  # Of more rows than this, no array is made with an entry for each.


class Block(ABC):
    origins: Origins

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, selection: Selection) -> Block:
        """Some of the elements, in the order given."""

    @abstractmethod
    def force(self) -> Concrete:
        """Compute the elements. One that cannot be computed becomes a `Failure`."""

    def advance(self, limit: Limit) -> tuple[Block, int]:
        """The same elements, and a count of first ones, at least 1, for which the costly work is done.

        That stops once `limit` is spent. What was computed beyond the count is kept, and the rest is
        still lazy. Batches must be cut before this, since a function that follows them is run on them.
        """
        return self.force().advance(limit)

    def nbytes(self) -> int:
        """An estimate, for the elements that have been computed."""
        return 0

    def failures(self) -> list[int]:
        """The positions of the elements that are already known to have failed, in order."""
        return []

    def volume(self) -> int:
        """How many source rows the block stands for. A large one that is in memory counts as several."""
        return len(self)

    def gathers(self) -> Nest:
        """A `Gather` for each leaf, if the block can be stacked without forcing it, and else `None`."""
        return None

    def sizes(self) -> np.ndarray | None:
        """The rows in each element, if that is known without forcing it."""
        return None

    def batch_sizes(self) -> np.ndarray | None:
        """The rows of the batch that each element is made from, whatever a function will make of it."""
        return self.sizes()

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        """Rows `starts[i]:stops[i]` of element `elements[i]`. Needs `sizes`."""
        return self.force().rows().cut(elements, starts, stops)

    @classmethod
    def merge(cls, blocks: Sequence[Self]) -> Block | None:
        """The blocks as one of their own kind, if they are alike enough."""
        return None


class Concrete(Block):
    """A block on which no user function is left to run."""

    def force(self) -> Self:
        return self

    def advance(self, limit: Limit) -> tuple[Block, int]:
        return self, fitting(self, limit)

    @abstractmethod
    def elements(self) -> list[Any]:
        """The elements as a pipeline's end delivers them: numbers, lists and tensors are NumPy's."""

    def values(self) -> list[Any]:
        """The elements as they were made, which is how a function gets them."""
        return self.elements()

    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def sizes(self) -> np.ndarray: ...

    def volume(self) -> int:
        return max(len(self), self.nbytes() // ROW_BYTES)

    def rows(self) -> Rows:
        return Rows(self.elements(), self.origins)

    def table(self, promote: bool = False) -> Table:
        """The elements as columns. Raises `ValueError` if they do not fit, or if one has failed."""
        return self.rows().table(promote)


@dataclass(eq=False, repr=False)
class Rows(Concrete):
    """A list of elements."""

    items: list[Any]
    origins: Origins
    failed: bool = False  # Some may be failures.
    raw: bool = False  # They may still hold Python numbers and lists.
    shared: bool = False  # Their source keeps them, so whoever might change them gets copies.
    # Which columns were `Ragged`, if these were a table. A vectorized function must get the same kinds
    # of column whether or not a failure nearby turned its block into rows.
    ragged: Nest = None

    def __len__(self) -> int:
        return len(self.items)

    def take(self, selection: Selection) -> Rows:
        items = self.items
        taken = items[selection] if isinstance(selection, slice) else [items[i] for i in selection.tolist()]
        return Rows(taken, self.origins.take(selection), self.failed, self.raw, self.shared, self.ragged)

    def with_items(self, items: list[Any]) -> Rows:
        return Rows(items, self.origins, self.failed, self.raw, ragged=self.ragged)

    def failures(self) -> list[int]:
        return [i for i, item in enumerate(self.items) if type(item) is Failure] if self.failed else []

    def elements(self) -> list[Any]:
        return self._arrays if self.raw else self.values()

    def values(self) -> list[Any]:
        if self.shared:
            self.items, self.shared = list(map(copy_value, self.items)), False
        return self.items

    @cached_property
    def _arrays(self) -> list[Any]:
        return columns.as_elements(self.values())

    def nbytes(self) -> int:
        return self._nbytes

    @cached_property
    def _nbytes(self) -> int:
        return size_of_all(self.items)

    def sizes(self) -> np.ndarray:
        sizes = [NO_AXIS if size is None else size for size in map(rows_in, self.elements())]
        return np.array(sizes, np.int64)

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Rows:
        items = self.elements()
        pieces = [
            items[i] if type(items[i]) is Failure else slice_rows(items[i], start, stop)
            for i, start, stop in zip(elements.tolist(), starts.tolist(), stops.tolist(), strict=True)
        ]
        return Rows(pieces, self.origins.take(elements).shifted(starts), self.failed)

    def rows(self) -> Rows:
        return self

    def gathers(self) -> Nest:
        if self.shared or self.failures() or self.nbytes() <= LARGE_ROW_BYTES * len(self):
            return None
        try:
            return nest.map_across(to_gather, self.items)
        except ValueError, TypeError:  # Stacking them says what is wrong.
            return None

    def table(self, promote: bool = False) -> Table:
        if self.failures():
            raise columns.Irregular("An element has failed.")
        data = nest.map_across(lambda values: columns.to_column(values, promote), self.items)
        if not nest.leaves(data):
            raise columns.Irregular("The elements have no leaves.")
        data = nest.map_leaves(with_own_cells, data) if self.shared else data
        return Table(_with_ragged(data, self.ragged), range(len(self)), self.origins)

    @classmethod
    def merge(cls, blocks: Sequence[Rows]) -> Rows:
        items = list(chain.from_iterable([block.items for block in blocks]))
        failed, raw = any(block.failed for block in blocks), any(block.raw for block in blocks)
        ragged = next((block.ragged for block in blocks if block.ragged is not None), None)
        return Rows(items, join_origins(blocks), failed, raw, any(block.shared for block in blocks), ragged)


def _with_ragged(data: Nest, ragged: Nest) -> Nest:
    """`ragged` may lack keys, and what it says of a branch holds for all its leaves."""
    if ragged is True:
        return nest.map_leaves(lambda c: columns.as_ragged(c) if len(c.shape) > 1 else c, data)
    if isinstance(ragged, dict) and isinstance(data, dict):
        return {key: _with_ragged(child, ragged.get(key)) for key, child in data.items()}
    if isinstance(ragged, tuple) and isinstance(data, tuple):
        return nest.tuple_like(data, list(map(_with_ragged, data, ragged, strict=False)))
    return data


class Table(Concrete):
    """The rows `index` of a nest of columns. They are gathered when they are read."""

    def __init__(self, data: Nest, index: Index, origins: Origins):
        self.data = data
        self.index = index
        self.origins = origins

    def __len__(self) -> int:
        return len(self.index)

    def take(self, selection: Selection) -> Table:
        return Table(self.data, select(self.index, selection), self.origins.take(selection))

    def gathered(self) -> Nest:
        return nest.map_leaves(lambda column: columns.gather(column, self.index), self.data)

    def elements(self) -> list[Any]:
        return list(nest.unzip(iter, self.gathered()))

    def nbytes(self) -> int:
        return sum([size_of_rows(column, self.index) for column in nest.leaves(self.data)])

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        if not all(isinstance(column, Ragged) for column in nest.leaves(self.data)):
            return super().cut(elements, starts, stops)
        rows, lengths = select(self.index, elements), stops - starts

        def pieces(column: Ragged) -> Ragged:
            return take_spans(column.values, column.offsets[rows] + starts, lengths)

        origins = self.origins.take(elements).shifted(starts)
        return Table(nest.map_leaves(pieces, self.data), range(len(rows)), origins)

    def sizes(self) -> np.ndarray:
        lengths = [
            column.lengths[as_array(self.index)]
            if isinstance(column, Ragged)
            else np.full(len(self), column.shape[1] if column.ndim > 1 else NO_AXIS)
            for column in nest.leaves(self.data)
        ]
        if len(lengths) == 1:
            return lengths[0]
        return np.where(np.equal(lengths, lengths[0]).all(axis=0), lengths[0], NO_AXIS)

    def rows(self) -> Rows:
        ragged = nest.map_leaves(lambda column: isinstance(column, Ragged), self.data)
        return Rows(self.elements(), self.origins, ragged=ragged if any(nest.leaves(ragged)) else None)

    def table(self, promote: bool = False) -> Table:
        return self

    @classmethod
    def merge(cls, blocks: Sequence[Table]) -> Table | None:
        origins = join_origins(blocks)
        if all(block.data is blocks[0].data for block in blocks):
            return Table(blocks[0].data, join_indices([block.index for block in blocks]), origins)
        try:
            data = nest.map_across(columns.concatenate, [block._peeked() for block in blocks])
        except ValueError:
            return None
        return Table(data, range(sum(map(len, blocks))), origins)

    def _peeked(self) -> Nest:
        """Like `gathered`, for a caller that makes its own copy."""
        if isinstance(self.index, np.ndarray):
            return self.gathered()
        rows = as_selection(self.index)
        return nest.map_leaves(
            lambda column: columns.gather(column, self.index) if column.dtype.hasobject else column[rows],
            self.data,
        )


class Joined(Block):
    """Elements `index` of unlike blocks laid end to end."""

    def __init__(self, parts: Sequence[Block], index: Index, bounds: np.ndarray, origins: Origins):
        self._parts = parts
        self._index = index
        self._bounds = bounds
        self.origins = origins

    @staticmethod
    def of_pieces(pieces: list[Block], order: np.ndarray, origins: Origins) -> Joined:
        """All elements of `pieces`, at the positions `order`, without picking them from each again."""
        joined = Joined(pieces, inverse(order), offsets_of([len(piece) for piece in pieces]), origins)
        joined._pieces = order, pieces
        return joined

    def __len__(self) -> int:
        return len(self._index)

    def take(self, selection: Selection) -> Block:
        return Joined(self._parts, select(self._index, selection), self._bounds, self.origins.take(selection))

    def force(self) -> Concrete:
        order, pieces = self._pieces
        forced = [piece.force() for piece in pieces]
        whole = join(forced)
        if not isinstance(whole, Concrete):
            whole = Rows.merge([piece.rows() for piece in forced])
        in_order = (order[:-1] < order[1:]).all()  # Then there is no need to gather the rows again.
        return whole if in_order else whole.take(inverse(order)).force()

    def advance(self, limit: Limit) -> tuple[Block, int]:
        order, pieces = self._pieces
        pieces, bounds = list(pieces), offsets_of([len(piece) for piece in pieces])
        count, deadline, room = len(self), perf_counter() + limit.seconds, limit.nbytes
        for number in order[bounds[:-1]].argsort().tolist():  # by their first elements
            positions = order[bounds[number] : bounds[number + 1]]
            least = int(positions.searchsorted(limit.least))
            left = Limit(deadline - perf_counter(), room, max(1, least))
            if not least and (positions[0] >= count or left.seconds <= 0 or room <= 0):
                count = min(count, int(positions[0]))
                break
            pieces[number], done = pieces[number].advance(left)
            room -= pieces[number].nbytes()
            count = min(count, int(positions[done])) if done < len(positions) else count
        return Joined.of_pieces(pieces, order, self.origins), count

    def nbytes(self) -> int:
        return sum(piece.nbytes() for piece in self._pieces[1])

    def failures(self) -> list[int]:
        if isinstance(self._index, range) and self._index == range(self._bounds[-1]):  # It may be huge.
            parts = zip(self._bounds.tolist(), self._parts, strict=False)
            return [start + i for start, part in parts for i in part.failures()]
        order, pieces = self._pieces
        starts = offsets_of([len(piece) for piece in pieces])
        return sorted(int(order[starts[p] + i]) for p, piece in enumerate(pieces) for i in piece.failures())

    def sizes(self) -> np.ndarray | None:
        return self._of_pieces(lambda piece: piece.sizes())

    def batch_sizes(self) -> np.ndarray | None:
        return self._of_pieces(lambda piece: piece.batch_sizes())

    def _of_pieces(self, ask: Callable[[Block], np.ndarray | None]) -> np.ndarray | None:
        order, pieces = self._pieces
        known = [sizes for piece in pieces if (sizes := ask(piece)) is not None]
        return np.concatenate(known)[inverse(order)] if len(known) == len(pieces) else None

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        order, runs = self._runs(as_array(self._index)[elements])
        cuts = [part.cut(run, starts[at], stops[at]) for part, run, at in runs]
        return join(cuts).take(inverse(order))

    @cached_property
    def _pieces(self) -> tuple[np.ndarray, list[Block]]:
        """What is taken from each part, and the position in this block of each of those elements."""
        order, runs = self._runs(as_array(self._index))
        return order, [part.take(run) for part, run, _ in runs]

    def _runs(self, index: np.ndarray) -> tuple[np.ndarray, list[tuple[Block, np.ndarray, np.ndarray]]]:
        """The positions in `index`, part by part; and each part with its elements and their positions."""
        order, runs = by_part(self._bounds, index)
        return order, [(self._parts[part], elements, positions) for part, elements, positions in runs]


class Zipped(Block):
    """A nest of equally long blocks."""

    def __init__(self, parts: Nest, origins: Origins):
        self._parts = parts
        self.origins = origins

    def __len__(self) -> int:
        return len(nest.leaves(self._parts)[0])

    def take(self, selection: Selection) -> Block:
        parts = nest.map_leaves(lambda part: part.take(selection), self._parts)
        return Zipped(parts, self.origins.take(selection))

    def force(self) -> Concrete:
        parts = nest.map_leaves(lambda part: part.force(), self._parts)
        if all(isinstance(part, Table) for part in nest.leaves(parts)):
            return Table(nest.map_leaves(Table.gathered, parts), range(len(self)), self.origins)
        items = list(nest.unzip(lambda part: part.values(), parts))
        failed = {position for part in nest.leaves(parts) for position in part.failures()}
        for position in failed:
            items[position] = gravest(leaf for leaf in nest.leaves(items[position]) if type(leaf) is Failure)
        return Rows(items, self.origins, bool(failed), raw=True)

    def advance(self, limit: Limit) -> tuple[Block, int]:
        parts, counts = zip(*(part.advance(limit) for part in nest.leaves(self._parts)), strict=True)
        advanced = iter(parts)
        return Zipped(nest.map_leaves(lambda _: next(advanced), self._parts), self.origins), min(counts)

    def nbytes(self) -> int:
        return sum(part.nbytes() for part in nest.leaves(self._parts))

    def failures(self) -> list[int]:
        return sorted({i for part in nest.leaves(self._parts) for i in part.failures()})

    def batch_sizes(self) -> np.ndarray | None:
        return nest.leaves(self._parts)[0].batch_sizes()

    def volume(self) -> int:
        return max(part.volume() for part in nest.leaves(self._parts))

    @classmethod
    def merge(cls, blocks: Sequence[Zipped]) -> Block | None:
        try:
            return Zipped(nest.map_across(join, [block._parts for block in blocks]), join_origins(blocks))
        except ValueError:
            return None


class Begun(Joined):
    """Elements whose costly work is done, and after them lazy ones."""

    def __init__(self, done: Block, rest: Block):
        bounds = offsets_of([len(done), len(rest)])
        super().__init__([done, rest], range(bounds[-1]), bounds, join_origins([done, rest]))

    def take(self, selection: Selection) -> Block:
        """Keeps hold of neither part if it takes nothing from it, so that elements are freed as they go."""
        (done, rest), index = self._parts, select(self._index, selection)
        if isinstance(index, range) and index.step == 1:
            start, stop, edge = index.start, index.stop, len(done)
            ours: Any = (
                slice(min(start, edge), min(stop, edge)),
                slice(max(0, start - edge), max(0, stop - edge)),
            )
        else:
            index = as_array(index)
            count = int((index < len(done)).sum())
            if (index[:count] >= len(done)).any():
                return super().take(selection)
            ours = index[:count], index[count:] - len(done)
        if not len(index) or index[-1] < len(done):
            return done.take(ours[0])
        return rest.take(ours[1]) if index[0] >= len(done) else Begun(done.take(ours[0]), rest.take(ours[1]))

    def advance(self, limit: Limit) -> tuple[Block, int]:
        return self, fitting(self._parts[0], limit)


def begun(done: Block, rest: Block | None) -> Block:
    return Begun(done, rest) if rest else done


def fitting(block: Block, limit: Limit) -> int:
    """How many of the first elements of a computed block fit the limit's bytes."""
    count = len(block)
    while count > limit.least and block.nbytes() > limit.nbytes:
        count = max(limit.least, count // 2)
        block = block.take(slice(count))
    return count


def advanced(block: Block, limit: Limit) -> tuple[Block, Block | None]:
    """The first elements, advanced, and the others. Unlike `advance`, it keeps to `limit.least`."""
    heads, wanted = list[Block](), limit.least
    while True:
        block, count = block.advance(limit._replace(least=wanted))
        if count == len(block):
            return join([*heads, block]), None
        heads.append(block.take(slice(count)))
        block, wanted = block.take(slice(count, None)), wanted - count
        if wanted <= 0:
            return join(heads), block


def join(blocks: Sequence[Block]) -> Block:
    """The blocks end to end."""
    if len(blocks) == 1:
        return blocks[0]
    kind = type(blocks[0])
    merged = kind.merge(blocks) if all(type(block) is kind for block in blocks) else None
    if merged is not None:
        return merged
    bounds = offsets_of([len(block) for block in blocks])
    return Joined(blocks, range(bounds[-1]), bounds, join_origins(blocks))


def join_origins(blocks: Sequence[Block]) -> Origins:
    parts, lengths = [block.origins for block in blocks], list(map(len, blocks))
    if sum(lengths) <= HUGE_ROWS:
        return Origins.join(parts)
    bounds = offsets_of(lengths)

    def at(index: np.ndarray) -> Origins:
        order, runs = by_part(bounds, index)
        return Origins.join([parts[part].take(elements) for part, elements, _ in runs]).take(inverse(order))

    return IndexedOrigins(at, range(bounds[-1]))


def join_indices(indices: Sequence[Index]) -> Index:
    first, last = indices[0], indices[-1]
    if isinstance(first, range) and isinstance(last, range):
        whole, start = range(first.start, last.stop, first.step), 0
        if all(isinstance(i, range) and i == whole[start : (start := start + len(i))] for i in indices):
            return whole[:start]
    return np.concatenate(list(map(as_array, indices)))


def without(count: int, positions: list[int]) -> np.ndarray:
    return np.delete(np.arange(count), positions)


def slice_rows(value: Nest, start: int, stop: int) -> Nest:
    return nest.map_leaves(lambda leaf: leaf[start:stop], value)
