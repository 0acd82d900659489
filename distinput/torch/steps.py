"""Dealing examples into steps, each of which has a batch for every rank."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distinput.pipeline.core.blocks import Block, Concrete, Rows, advanced, begun, join
from distinput.pipeline.core.columns import Selection
from distinput.pipeline.core.cursor import Cursor, Mark, moved
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.node import Blocks, Context, Node, State
from distinput.pipeline.core.origins import Origins
from distinput.ragged import offsets_of, spans
from distinput.torch.shards import started


class Seat(NamedTuple):
    """One rank's place in one step."""

    is_repeat: bool  # The step has too few examples, so this batch is a copy of one.
    total: int  # the step's examples on all ranks, without repeats
    is_last: bool
    mark: Mark  # where the next step begins


class Hand(NamedTuple):
    """The examples of one batch. Some may be failures."""

    examples: list[Any]
    seat: Seat


class Stretch(NamedTuple):
    """Consecutive batches, as their source would cut them."""

    mark: Mark
    rows: Block
    sizes: np.ndarray

    def before(self, batch: int) -> Stretch:
        return Stretch(self.mark, self.rows.take(slice(int(self.sizes[:batch].sum()))), self.sizes[:batch])

    def after(self, examples: int) -> Stretch:
        ends = self.sizes.cumsum() - examples
        sizes = np.diff(ends[ends > 0], prepend=0)
        return Stretch(moved(self.mark, examples), self.rows.take(slice(examples, None)), sizes)

    def then(self, following: Stretch | None) -> Stretch:
        if following is None:
            return self
        return Stretch(self.mark, join([self.rows, following.rows]), np.append(self.sizes, following.sizes))


@dataclass(frozen=True, eq=False, kw_only=True)
class Steps(Node):
    """Its elements are `Hand`s, `ranks` of them to a step. None is empty."""

    ranks: int
    start: Mark
    drop_last: bool = False

    is_even: ClassVar[bool] = False  # whether a short step is cut anew, and not just split further
    exact = False
    size = None
    batch_axes = ()

    @abstractmethod
    def stretches(self, context: Context, mark: Mark) -> Iterator[Stretch]:
        """Whole steps, except at the very start and end."""

    def run(self, context: Context, state: State) -> Blocks:
        held: Stretch | None = None  # the latest whole step, which the last may borrow from, and the rest
        for new in self.stretches(context, state or self.start):
            if not (steps := len(new.sizes) // self.ranks):
                held = held.then(new) if held else new
                continue
            head = new.before((steps - 1) * self.ranks) if steps > 1 else None
            if ready := held.then(head) if held else head:
                yield ready.mark, self._hands(ready, ready.sizes, is_last=False)
            held = new.after(len(head.rows)) if head else new
        if held and (sizes := self._last_sizes(held)):
            yield held.mark, self._hands(held, np.array(sizes), is_last=True)

    def identity(self) -> str:
        return f"steps of {self.ranks} batches"

    def _last_sizes(self, held: Stretch) -> list[int]:
        """The batches of the one or two steps that end the epoch. A size of 0 stands for a repeat."""
        sizes, ranks = held.sizes.tolist(), self.ranks
        whole, last = (sizes[:ranks], sizes[ranks:]) if len(sizes) > ranks else ([], sizes)
        if self.drop_last and len(last) < ranks and not held.rows.failures():
            return whole
        lent = ranks - sum(last)
        if lent > 0 and sum(whole) - lent >= ranks:
            ends = np.minimum(offsets_of(whole), sum(whole) - lent)
            return self._spread(np.diff(np.unique(ends)).tolist()) + [1] * ranks
        return whole + self._spread(last)

    def _spread(self, sizes: list[int]) -> list[int]:
        if self.is_even:
            base, spare = divmod(sum(sizes), self.ranks)
            return [base + (rank < spare) for rank in range(self.ranks)]
        while len(sizes) < self.ranks and (largest := max(sizes)) > 1:
            at = sizes.index(largest)
            sizes[at : at + 1] = largest - largest // 2, largest // 2
        return sizes + [0] * (self.ranks - len(sizes))

    def _hands(self, stretch: Stretch, sizes: np.ndarray, is_last: bool) -> Hands:
        edges, rows = offsets_of(sizes), stretch.rows
        steps = edges[:: self.ranks].repeat(self.ranks)
        firsts, ends = steps[: len(sizes)], steps[self.ranks :]
        seats = np.stack([sizes == 0, ends - firsts, (ends == edges[-1]) & is_last, ends], axis=1)
        if not sizes.all():
            lengths = np.maximum(sizes, 1)
            rows, edges = rows.take(spans(np.where(sizes, edges[:-1], firsts), lengths)), offsets_of(lengths)
        rows = rows.take(slice(int(edges[-1])))
        return Hands(rows, edges, seats, stretch.mark, rows.origins.take(edges[:-1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class EvenSteps(Steps):
    """Of one stream of examples."""

    batch_size: int

    is_even = True

    def stretches(self, context: Context, mark: Mark) -> Iterator[Stretch]:
        cursor, step = Cursor(self.input, context, mark), self.batch_size * self.ranks
        while count := cursor.groups(step):
            mark, rows = cursor.mark(), cursor.take(count)
            if count >= step or not self.drop_last or rows.failures():
                yield Stretch(mark, rows, np.diff(np.arange(0, count, self.batch_size), append=count))


@dataclass(frozen=True, eq=False, kw_only=True)
class ListedSteps(Steps):
    """Of a batch sampler's batches."""

    sizes: np.ndarray

    def stretches(self, context: Context, mark: Mark) -> Iterator[Stretch]:
        cursor = Cursor(self.input, context)
        if (count := cursor.fill(math.inf)) > mark[1]:
            yield Stretch([None, 0], cursor.take(count), self.sizes).after(mark[1])


@dataclass(frozen=True, eq=False, kw_only=True)
class PreshardedSteps(Steps):
    """Of an input for each rank. One that has run dry is given the others' batches, in turn."""

    batch_size: int
    sizes: Sequence[np.ndarray | None]  # of each rank's batches, if a batch sampler cuts them

    def stretches(self, context: Context, mark: Mark) -> Iterator[Stretch]:
        state, skip = mark
        marks, taken, lender = state or ([None] * self.ranks, [0] * self.ranks, 0)
        cursors = [started(node, context, each) for node, each in zip(self.inputs, marks, strict=True)]
        taken, dry = list(taken), set[int]()

        def batch_of(rank: int) -> Block | None:
            sizes, cursor = self.sizes[rank], cursors[rank]
            size = self.batch_size if sizes is None else int(sizes[taken[rank] : taken[rank] + 1].sum())
            count = cursor.fill(size)
            if not count or (self.drop_last and count < size and not cursor.look(count).failures()):
                dry.add(rank)
                return None
            taken[rank] += 1
            return cursor.take(count)

        while len(dry) < self.ranks:
            state = [[cursor.mark() for cursor in cursors], list(taken), lender]
            batches = list(map(batch_of, range(self.ranks)))
            for seat in range(self.ranks):
                while batches[seat] is None and len(dry) < self.ranks:
                    lender = (lender + 1) % self.ranks
                    batches[seat] = None if lender in dry else batch_of(lender)
            dealt = [batch for batch in batches if batch is not None]
            sizes = np.array(list(map(len, dealt)), np.int64)
            if sizes.sum() > skip:
                yield Stretch([state, 0], join(dealt), sizes).after(skip)
            skip = max(0, skip - int(sizes.sum()))


class Hands(Block):
    """Batch `i` is rows `edges[i]:edges[i + 1]`. Failed rows are passed on inside it."""

    def __init__(self, rows: Block, edges: np.ndarray, seats: np.ndarray, mark: Mark, origins: Origins):
        self._rows = rows
        self._edges = edges
        self._seats = seats  # a row for each `Seat`, whose mark is given as examples on from `mark`
        self._mark = mark
        self.origins = origins

    def __len__(self) -> int:
        return len(self._seats)

    def volume(self) -> int:
        return self._rows.volume()

    def nbytes(self) -> int:
        return self._rows.nbytes()

    def take(self, selection: Selection) -> Block:
        starts, stops = self._edges[:-1][selection], self._edges[1:][selection]
        edges = offsets_of(stops - starts)
        if len(starts) and (starts[1:] == stops[:-1]).all():
            rows = self._rows.take(slice(int(starts[0]), int(stops[-1])))
        else:
            rows = self._rows.take(spans(starts, stops - starts))
        return Hands(rows, edges, self._seats[selection], self._mark, self.origins.take(selection))

    def advance(self, limit: Limit) -> tuple[Block, int]:
        least = int(self._edges[min(limit.least, len(self))])
        done, rest = advanced(self._rows, limit._replace(least=least))
        count = int(self._edges.searchsorted(len(done), "right")) - 1
        return Hands(begun(done, rest), self._edges, self._seats, self._mark, self.origins), count

    def force(self) -> Concrete:
        examples, edges = self._rows.force().values(), self._edges.tolist()
        hands = [
            Hand(examples[start:stop], Seat(bool(is_repeat), total, bool(is_last), moved(self._mark, end)))
            for start, stop, (is_repeat, total, is_last, end) in zip(
                edges, edges[1:], self._seats.tolist(), strict=False
            )
        ]
        return Rows(hands, self.origins)
