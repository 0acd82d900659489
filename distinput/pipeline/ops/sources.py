"""Sources that are not streams of records in files."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from distinput import nest
from distinput.errors import DataError
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Block, Concrete, Rows, Table, join_indices, join_origins
from distinput.pipeline.core.calls import call_each
from distinput.pipeline.core.columns import (
    IMMUTABLE,
    Index,
    Selection,
    as_array,
    as_selection,
    copy_value,
    select,
)
from distinput.pipeline.core.cursor import Pace, learn_spec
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
from distinput.pipeline.core.origins import Failure, Loss, Origins, Place, SourceOrigins
from distinput.spec import ArraySpec

_SHORT_ROWS = 1024
_COPIED_BYTES = 8 << 20
_HOLD_SECONDS = 0.02  # how long a generator's elements wait for more
_CLOCK_EVERY = 16  # Reading the clock costs more than a quick generator's element does.


def place_of(context: Context, number: int = 0, *location: Any) -> Place:
    return Place((context.branch, context.passes, number), *location)


@dataclass(frozen=True, eq=False)
class Indexable(Node):
    """A source with random access. It is one lazy block, so what follows is arithmetic on indices."""

    @abstractmethod
    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete: ...

    def place(self, context: Context) -> Place:
        return place_of(context)

    def run(self, context: Context, state: State) -> Blocks:
        if index := range(int(self.size or 0)):
            yield None, Indexed(self, index, SourceOrigins(self.place(context), index), context.meter)


class Indexed(Block):
    def __init__(self, source: Indexable, index: Index, origins: Origins, meter: Meter):
        self._source = source
        self._index = index
        self._meter = meter
        self.origins = origins

    def __len__(self) -> int:
        return len(self._index)

    def take(self, selection: Selection) -> Block:
        return Indexed(
            self._source, select(self._index, selection), self.origins.take(selection), self._meter
        )

    def force(self) -> Concrete:
        return self._source.load(self._index, self.origins, self._meter)

    @classmethod
    def merge(cls, blocks: Sequence["Indexed"]) -> Block | None:
        first = blocks[0]
        if all(block._source is first._source for block in blocks):
            index = join_indices([block._index for block in blocks])
            return Indexed(first._source, index, join_origins(blocks), first._meter)
        if any(block._source.calls_user or len(block) >= _SHORT_ROWS for block in blocks):
            return None
        # Copying a few small rows costs less than keeping track of where each one is.
        tables = [first.force().table()]
        if tables[0].nbytes() * sum(map(len, blocks)) > _COPIED_BYTES * len(first):
            return None
        return Table.merge(tables + [block.force().table() for block in blocks[1:]])


@dataclass(frozen=True, eq=False)
class Range(Indexable):
    numbers: range

    exact = True
    spec = ArraySpec((), np.dtype(np.int64))

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        values = as_array(select(self.numbers, as_selection(index)))
        return Table(columns.borrowed(values) if values is index else values, range(len(values)), origins)

    def describe(self) -> str:
        return repr(self.numbers)

    @property
    def size(self) -> Size:
        return len(self.numbers)


@dataclass(frozen=True, eq=False)
class Slices(Indexable):
    data: Nest  # of borrowed columns
    name: str

    @classmethod
    def of(cls, data: Nest, name: str) -> "Slices":
        data = nest.map_leaves(lambda leaf: columns.borrowed(columns.as_column(leaf)), data)
        shapes = [column.shape for column in nest.leaves(data)]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"{name} needs leaves that share their first axis, but got shapes {shapes}.")
        return cls(data, name)

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        return Table(self._borrowed, index, origins)

    def describe(self) -> str:
        return f"{self.name}({self.size} x {describe_spec(self.spec)})"

    @cached_property
    def spec(self) -> Nest:
        return nest.map_leaves(lambda column: ArraySpec(column.shape[1:], column.dtype), self.data)

    @cached_property
    def size(self) -> Size:
        return len(nest.leaves(self.data)[0])

    @cached_property
    def _borrowed(self) -> Nest:
        return nest.map_leaves(columns.borrowed, self.data)  # Unpickling may have made them writable.

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self.data, "name": self.name, "inputs": ()}


@dataclass(frozen=True, eq=False)
class Npy(Indexable):
    """Travels as a path, and is mapped by each process that reads it."""

    path: str

    @cached_property
    def array(self) -> np.ndarray:
        try:
            return np.asarray(np.lib.format.open_memmap(self.path, mode="r"))
        except (ValueError, EOFError) as error:
            raise DataError(f"from_npy cannot map {self.path}: {error}", file=self.path) from error

    def place(self, context: Context) -> Place:
        return place_of(context, 0, self.path)

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        if self.array.dtype.kind in "SU":
            return Table(columns.gather(self.array, index).astype(object), range(len(index)), origins)
        return Table(self.array, index, origins)

    def describe(self) -> str:
        return f"from_npy({os.path.basename(self.path)}, {self.size} x {describe_spec(self.spec)})"

    @cached_property
    def spec(self) -> Nest:
        dtype = self.array.dtype
        return ArraySpec(self.array.shape[1:], np.dtype(object) if dtype.kind in "SU" else dtype)

    @cached_property
    def size(self) -> Size:
        return len(self.array)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "inputs": ()}


@dataclass(frozen=True, eq=False)
class FromSequence(Indexable):
    sequence: Any
    length: int

    calls_user: ClassVar[bool] = True
    exact = False

    def load(self, index: Index, origins: Origins, meter: Meter) -> Concrete:
        stage, rows = f"from_sequence({type(self.sequence).__name__})", as_array(index).tolist()
        with meter.stage(stage):
            if hasattr(self.sequence, "__getitems__"):
                with suppress(Exception):  # One at a time finds the row at fault.
                    if len(items := list(self.sequence.__getitems__(rows))) == len(rows):
                        return Rows(items, origins, raw=True, shared=True)
            loaded = call_each(self.sequence.__getitem__, Rows(rows, origins), stage)
            return Rows(loaded.items, origins, loaded.failed, raw=True, shared=True)

    def describe(self) -> str:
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
        stage, place, pace = stage_name("from_generator", self.fn), place_of(context), Pace()
        position, values, failed = state or 0, None, False
        while not failed:
            items: list[Any] = []
            start = perf_counter()
            with context.meter.stage(stage):
                try:
                    if values is None:
                        values = islice(self.fn(), position, None)
                    _draw(values, pace.count(), items)
                except Exception as error:
                    items.append(Failure(stage, error, place, position + len(items), Loss.REST))
                    failed = True
            if not items:
                return
            block = Rows(
                items, SourceOrigins(place, range(position, position + len(items))), failed, raw=True
            )
            pace.update(len(block), perf_counter() - start, block.nbytes())
            yield position, block
            position += len(block)

    def describe(self) -> str:
        return f"from_generator({function_name(self.fn)})"

    @cached_property
    def spec(self) -> Nest:
        return learn_spec(self)


def _draw(values: Iterator[Any], count: int, items: list[Any]) -> None:
    """Add up to `count` values to `items`, as copies, since a generator may refill the same buffer."""
    deadline = perf_counter() + _HOLD_SECONDS
    for done in range(0, count, _CLOCK_EVERY):
        for value in islice(values, min(_CLOCK_EVERY, count - done)):
            items.append(value if type(value) in IMMUTABLE else copy_value(value))
        if len(items) < done + _CLOCK_EVERY or perf_counter() > deadline:
            return
