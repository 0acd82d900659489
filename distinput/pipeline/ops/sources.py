"""Sources that are not streams of records in files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core import columns, generators
from distinput.pipeline.core.blocks import (
    HUGE_ROWS,
    Block,
    Concrete,
    Rows,
    Table,
    begun,
    fitting,
    join_indices,
    join_origins,
)
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.calls import call_each
from distinput.pipeline.core.columns import Index, Selection, as_array, as_selection, select
from distinput.pipeline.core.copies import IMMUTABLE, copy_value, is_unread_image
from distinput.pipeline.core.cursor import Mark, Pace, learn_spec
from distinput.pipeline.core.exchange import Part
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.limit import NO_LIMIT, Limit, Watch
from distinput.pipeline.core.memory import size_of
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import (
    Blocks,
    Context,
    Node,
    Size,
    State,
    describe_spec,
    function_name,
    stage_name,
)
from distinput.pipeline.core.origins import Failure, Loss, Origins, Place, SourceOrigins, nowhere
from distinput.pipeline.core.seeds import generator_keys
from distinput.spec import ArraySpec

_SHORT_ROWS = 1024
_COPIED_BYTES = 8 << 20
_ROWS_AT_ONCE = 64  # in a call of `__getitems__`, which cannot be stopped
_HELD = Limit(0.02, 2 << 20)  # how long a generator's elements wait for more, and how large they get
_FIRST_DRAWN = 32  # from a generator that has run before. Each block costs a seeding, and many may be short.


def place_of(context: Context, number: int = 0, *location: Any) -> Place:
    return Place((context.branch, context.passes, number), *location)


@dataclass(frozen=True, eq=False)
class Indexable(Node):
    """A source with random access. It is one lazy block, so what follows is arithmetic on indices."""

    reads_files: ClassVar[bool] = False

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        """The rows at `index`. A source has this if its rows are cheap, and otherwise `load_first`."""
        raise NotImplementedError

    def load_first(self, index: Index, origins: Origins, caller: Caller, limit: Limit) -> Concrete:
        """As many of the first rows at `index` as `limit` allows."""
        return self.load(index, origins, caller.context.meter)

    def listed(self, index: Index) -> list[Any] | None:
        """The rows at `index`, if they are in a plain list, so that no code of the user's has to run."""
        return None

    def seek(self, count: int) -> Mark | None:
        return [None, count]

    def gathers(self, index: Index) -> Nest:
        """See `Block.gathers`."""
        return None

    def place(self, context: Context) -> Place:
        return place_of(context)

    def run(self, context: Context, state: State) -> Blocks:
        if index := range(int(self.size or 0)):
            yield None, Indexed(self, index, SourceOrigins(self.place(context), index), Caller(self, context))


class Indexed(Block):
    def __init__(self, source: Indexable, index: Index, origins: Origins, caller: Caller):
        self._source = source
        self._index = index
        self._caller = caller
        self.origins = origins

    def __len__(self) -> int:
        return len(self._index)

    def take(self, selection: Selection) -> Block:
        return Indexed(
            self._source, select(self._index, selection), self.origins.take(selection), self._caller
        )

    def force(self) -> Concrete:
        return self._source.load_first(self._index, self.origins, self._caller, NO_LIMIT)

    def gathers(self) -> Nest:
        return self._source.gathers(self._index)

    def advance(self, limit: Limit) -> tuple[Block, int]:
        if (gathers := self.gathers()) is not None:  # Their rows are alike, and copied where they are to go.
            return self, limit.fitting(len(self), size_of(gathers) / len(self))
        done = self._source.load_first(self._index, self.origins, self._caller, limit)
        block = done if len(done) == len(self) else begun(done, self.take(slice(len(done), None)))
        return block, fitting(done, limit)

    def _loads_like(self, other: Indexed) -> bool:
        source = self._source
        return source is other._source and (not source.calls_user or self._caller.draws_like(other._caller))

    @classmethod
    def merge(cls, blocks: Sequence[Indexed]) -> Block | None:
        first, lengths = blocks[0], [len(block._index) for block in blocks]
        if sum(lengths) <= HUGE_ROWS and all(block._loads_like(first) for block in blocks):
            index = join_indices([block._index for block in blocks])
            return Indexed(first._source, index, join_origins(blocks), first._caller)
        if max(lengths) >= _SHORT_ROWS:
            return None
        if any(block._source.calls_user or block._source.reads_files for block in blocks):
            return cls._in_one_list(blocks)
        # Copying a few small rows costs less than keeping track of where each one is.
        tables = [first.force().table()]
        if tables[0].nbytes() * sum(lengths) > _COPIED_BYTES * len(first):
            return None
        return Table.merge(tables + [block.force().table() for block in blocks[1:]])

    @staticmethod
    def _in_one_list(blocks: Sequence[Indexed]) -> Block | None:
        rows: list[Any] = []
        for block in blocks:
            if (listed := block._source.listed(block._index)) is None:
                return None
            rows += listed
        source = FromSequence(rows, len(rows))
        return Indexed(source, range(len(rows)), join_origins(blocks), blocks[0]._caller)


@dataclass(frozen=True, eq=False)
class Range(Indexable):
    numbers: range

    exact = True
    spec = ArraySpec((), np.dtype(np.int64))

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        values = as_array(select(self.numbers, as_selection(index)))
        return Table(columns.borrowed(values) if values is index else values, range(len(values)), origins)

    def identity(self) -> str:
        return repr(self.numbers)

    @property
    def size(self) -> Size:
        return len(self.numbers)


@dataclass(frozen=True, eq=False)
class Slices(Indexable):
    data: Nest  # of borrowed columns
    name: str

    @classmethod
    def of(cls, data: Nest, name: str) -> Slices:
        data = nest.map_leaves(lambda leaf: columns.borrowed(columns.as_column(leaf)), data)
        shapes = [column.shape for column in nest.leaves(data)]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"{name} needs leaves that share their first axis, but got shapes {shapes}.")
        return cls(data, name)

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        return Table(self.data, index, origins)

    def identity(self) -> str:
        return f"{self.name}({self.size} x {describe_spec(self.spec)})"

    @cached_property
    def spec(self) -> Nest:
        return nest.map_leaves(lambda column: ArraySpec(column.shape[1:], column.dtype), self.data)

    @cached_property
    def size(self) -> Size:
        return len(nest.leaves(self.data)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Slices.of, (self.data, self.name)  # Unpickling may make the arrays writable.


@dataclass(frozen=True, eq=False)
class FromSequence(Indexable):
    sequence: Any
    length: int

    calls_user: ClassVar[bool] = True
    exact = False

    def listed(self, index: Index) -> list[Any] | None:
        if type(self.sequence) not in (list, tuple) or len(self.sequence) < self.length:
            return None
        return [self.sequence[row] for row in (index if isinstance(index, range) else index.tolist())]

    def load_first(self, index: Index, origins: Origins, caller: Caller, limit: Limit) -> Concrete:
        if (rows := self.listed(index)) is not None:
            return Rows(rows, origins, raw=True, shared=True)
        numbers = Rows(as_array(index).tolist(), origins)
        with caller.context.meter.stage(self.stage):
            if not hasattr(self.sequence, "__getitems__"):
                loaded = call_each(self.sequence.__getitem__, numbers, self.stage, caller=caller, limit=limit)
            elif not caller.habit.draws and (together := self._together(numbers, caller, limit)):
                loaded = together
            else:
                loaded = call_each(self._alone, numbers, self.stage, caller=caller, limit=limit)
        if any(map(is_unread_image, nest.leaves(tuple(loaded.items[:1])))):
            # It opens images for a later function to decode, perhaps in threads or at a smaller size.
            items = [copy_value(item, reads=False) for item in loaded.items]
            return Rows(items, loaded.origins, loaded.failed, raw=True)
        return Rows(loaded.items, loaded.origins, loaded.failed, raw=True, shared=True)

    def _together(self, numbers: Rows, caller: Caller, limit: Limit) -> Rows | None:
        """Rows by `__getitems__`, unless it fails, or draws and so needs a seed for each row."""
        items: list[Any] = []
        watch = Watch(limit, caller.context.meter)
        step = max(limit.least, _ROWS_AT_ONCE)
        # A first row alone shows whether it draws, since what has drawn must be loaded again.
        for stop in (len(numbers),) if caller.habit.calls else (1, len(numbers)):
            with caller.seeding_once():
                while len(items) < stop and not (items and watch.spent(items)):
                    wanted, got = numbers.items[len(items) : min(stop, len(items) + step)], []
                    with suppress(Exception):  # One at a time finds the row at fault.
                        got = list(self.sequence.__getitems__(wanted))
                    if len(got) != len(wanted):
                        return None
                    items += got
            if caller.habit.draws:
                return None
        return Rows(items, numbers.origins.take(slice(len(items))))

    def _alone(self, number: int) -> Any:
        with suppress(Exception):
            [item] = self.sequence.__getitems__([number])
            return item
        return self.sequence[number]

    @cached_property
    def stage(self) -> str:
        return f"from_sequence({type(self.sequence).__name__})"

    def identity(self) -> str:
        return f"from_sequence({type(self.sequence).__name__} of {self.length})"

    @cached_property
    def spec(self) -> Nest:
        return learn_spec(self)

    @cached_property
    def size(self) -> Size:
        return self.length


@dataclass(frozen=True, eq=False)
class FromGenerator(Node):
    fn: Callable[[], Iterable[Nest]]

    eager: ClassVar[bool] = True
    exact = False
    size = None

    def run(self, context: Context, state: State) -> Blocks:
        position, place = state or 0, place_of(context)
        for block, *_ in context.exchange.submit(
            self.describe(), partial(self._parts, context, position, place)
        ):
            assert block is not None
            block.origins = SourceOrigins(place, range(position, position + len(block)))
            yield position, block
            position += len(block)

    def _parts(self, context: Context, position: int, place: Place) -> Iterator[Part]:
        caller, pace, values, failed = Caller(self, context), Pace(), None, False
        keys = generator_keys(context.global_seed, context.epoch, mix(*place.key_parts))
        draws = generators.Stream([key >> 32 for key in keys])
        count = _FIRST_DRAWN if caller.habit.calls else 1
        while not draws.ended:
            items: list[Any] = []
            start = perf_counter()
            with context.meter.stage(self.stage), caller.drawing_from(draws, items):
                try:
                    if values is None:
                        values = islice(self.fn(), position, None)
                    draws.ended = _draw(values, count, Watch(_HELD, context.meter), items)
                except Exception as error:
                    items.append(Failure(self.stage, error, place, position + len(items), Loss.REST))
                    failed = draws.ended = True
            if not items:
                return
            block = Rows(items, nowhere(len(items)), failed, raw=True)
            pace.update(len(block), perf_counter() - start, block.nbytes())
            count = pace.count()
            yield Part(block)
            position += len(block)

    @cached_property
    def stage(self) -> str:
        return stage_name("from_generator", self.fn)

    def identity(self) -> str:
        return f"from_generator({function_name(self.fn)})"

    @cached_property
    def spec(self) -> Nest:
        return learn_spec(self)


def _draw(values: Iterator[Any], count: int, watch: Watch, items: list[Any]) -> bool:
    """Add up to `count` values to `items`, and return whether they have ended."""
    for value in islice(values, count):  # Copies, since a generator may refill the same buffer.
        items.append(value if type(value) in IMMUTABLE else copy_value(value, reads=False))
        if perf_counter() > watch.due and watch.spent(items):
            return False
    return len(items) < count
