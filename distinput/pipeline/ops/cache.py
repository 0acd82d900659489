"""Keeping a pipeline's elements in memory, each computed when it is first asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count as count_from
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from distinput import nest
from distinput.locks import Lock
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import (
    Block,
    Concrete,
    Joined,
    Rows,
    Table,
    join,
    join_indices,
    join_origins,
)
from distinput.pipeline.core.caller import stage_of
from distinput.pipeline.core.columns import Index, Selection, as_array, as_selection, select
from distinput.pipeline.core.cursor import Cursor, Mark, moved
from distinput.pipeline.core.exchange import Exchange, Part
from distinput.pipeline.core.generators import Locked
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, State
from distinput.pipeline.core.origins import Origins
from distinput.pipeline.core.seeds import CacheSeed, runs_user_code
from distinput.pipeline.core.tasks import Span, deferred, spread
from distinput.pipeline.ops.nested import FlatMap
from distinput.ragged import offsets_of


class Page:
    """One lazy block, and those of its elements that have been computed."""

    def __init__(self, block: Block, may_steer: Callable[[], bool]):
        self.origins = block.origins
        self._may_steer = may_steer
        self._block = block
        self._failures = block.failures()  # Those found by computing must not change what `skip` keeps later.
        self._pieces: list[Concrete] = []
        self._slots = np.full(len(block), -1)  # in the pieces laid end to end
        self._stored = 0
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._slots)

    def failures(self, index: Index) -> list[int]:
        return np.flatnonzero(np.isin(as_array(index), self._failures)).tolist() if self._failures else []

    def read(self, index: Index, origins: Origins) -> Concrete:
        with Locked(self._stored < len(self) and self._may_steer()), self._lock:
            if self._stored == len(self):
                block = self._block.take(as_selection(index)).force()
            else:
                index = as_array(index)
                if len(missing := np.unique(index[self._slots[index] < 0])):
                    self._store(missing)
                bounds = offsets_of([len(piece) for piece in self._pieces])
                block = Joined(list(self._pieces), self._slots[index], bounds, origins).force()
        if isinstance(block, Table):
            return Table(nest.map_leaves(columns.borrowed, block.data), block.index, origins)
        rows = block.rows()
        return Rows(rows.items, origins, rows.failed, rows.raw, shared=True, ragged=rows.ragged)

    def _store(self, missing: np.ndarray) -> None:
        piece = self._block.take(missing).force()
        if not isinstance(piece, Table):
            piece = piece.rows().with_items(piece.values())
        self._pieces.append(piece)
        self._slots[missing] = np.arange(self._stored, self._stored + len(missing))
        self._stored += len(missing)
        if self._stored == len(self):  # The inputs can go.
            self._block = _compact(join(self._pieces).force().take(self._slots).force())
            self._pieces, self._slots = [self._block.force()], np.arange(len(self))


def _has_habit(node: Node) -> bool:
    return runs_user_code(node) and type(getattr(node, "sequence", None)) not in (list, tuple)


def _may_steer(stages: set[Any], meter: Meter) -> bool:
    """Whether a function may have to be seeded. One that has yet to be called may, and too late to say so."""
    habits: dict[Any, Any] = meter.habits.copy()
    return bool(meter.steering or stages - {stage for (stage, *_), habit in habits.items() if habit.calls})


def _compact(block: Concrete) -> Concrete:
    """As columns in their own order if the elements are all alike, since those batch fastest."""
    with suppress(ValueError):
        table = block.table()
        plain = all(isinstance(c, np.ndarray) and c.dtype != object for c in nest.leaves(table.data))
        if table is block or (plain and _all_numpy(block.values())):
            return Table(table.gathered(), range(len(block)), block.origins)
    return block


def _compact_parts(span: Span) -> Iterator[Part]:
    for part in deferred(span.block, span.threads):
        yield part._replace(block=part.block and _compact(part.block.force()))


def _all_numpy(values: Sequence[Any]) -> bool:
    """Columns would turn any other leaf, such as a PIL image, into an array, and any mapping into a dict."""
    kind, *others = set(map(type, values))
    if others:
        return False
    if kind is dict:
        return all(_all_numpy([value[key] for value in values]) for key in values[0])
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return all(map(_all_numpy, zip(*values, strict=True)))
    if kind is np.ndarray:  # One with no axes would come back as a scalar, and text as wide as the widest.
        return values[0].ndim > 0 and values[0].dtype.kind not in "SU"
    return issubclass(kind, np.generic)


class Cached(Block):
    def __init__(self, page: Page, index: Index, origins: Origins):
        self._page = page
        self._index = index
        self.origins = origins

    def __len__(self) -> int:
        return len(self._index)

    def take(self, selection: Selection) -> Block:
        return Cached(self._page, select(self._index, selection), self.origins.take(selection))

    def force(self) -> Concrete:
        return self._page.read(self._index, self.origins)

    def failures(self) -> list[int]:
        return self._page.failures(self._index)

    @classmethod
    def merge(cls, blocks: Sequence[Cached]) -> Block | None:
        if any(block._page is not blocks[0]._page for block in blocks):
            return None
        return Cached(blocks[0]._page, join_indices([block._index for block in blocks]), join_origins(blocks))


class Store:
    """The pages read so far. An iterator that goes further than those before it adds to them."""

    def __init__(self, node: Node, seed: int):
        self.seed = seed
        self._node = node
        self._stages = set(map(stage_of, filter(_has_habit, node.walk())))
        self._pages: list[Page] = []
        self._cursor: Cursor | None = None
        self._mark: Mark | None = None
        self._meter: Meter | None = None  # of the run that began to fill it
        self._lock = Lock()

    @property
    def may_hold_draws(self) -> bool:
        habits: dict[Any, Any] = self._meter.habits.copy() if self._meter else {}
        drew = {stage for (stage, *_), habit in habits.items() if habit.draws}
        # Any of those may be in a dataset that a flat_map has made.
        return bool(drew) and any(stage_of(n) in drew or isinstance(n, FlatMap) for n in self._node.walk())

    def page(self, number: int, context: Context) -> Block | None:
        meter = self._meter = self._meter or context.meter
        may_steer = partial(_may_steer, self._stages, meter)
        with Locked(number == len(self._pages) and may_steer()), self._lock:
            if number == len(self._pages):
                # A cursor that was interrupted is not kept: it would look as if it had ended.
                cursor, self._cursor = (
                    self._cursor or Cursor(self._node, context._replace(meter=meter), self._mark),
                    None,
                )
                if count := cursor.ready():
                    self._pages.append(Page(cursor.take(count), may_steer))
                self._cursor, self._mark = cursor, cursor.mark()
            page = self._pages[number] if number < len(self._pages) else None
        return None if page is None else Cached(page, range(len(page)), page.origins)


class _Kept(NamedTuple):
    session: Any  # in which it was computed
    block: Block | None  # `None` after the last
    end: Mark | None


class ExchangedStore:
    """Pages that each lie with the worker that computed them, so that the cache is held once."""

    may_hold_draws = True  # Each worker knows only of its own, and all must decide alike.

    def __init__(self, node: Node, seed: int):
        self.seed = seed
        self._node = node
        self._pages: list[_Kept] = []

    def page(self, number: int, context: Context) -> Block | None:
        if self not in (memo := context.exchange.memo):
            self._keep_what_all_have(context.exchange)
            memo[self] = self._read_on(context)
        if number == len(self._pages):
            self._pages.append(next(memo[self]))
        block = self._pages[number].block
        return None if block is None else block.take(slice(None))

    def _keep_what_all_have(self, exchange: Exchange) -> None:
        """Workers leave an epoch at different points, and one that was restarted has nothing."""
        own = [(session, len(list(run))) for session, run in groupby(page.session for page in self._pages)]
        common = 0
        for runs in zip(*exchange.gather("cache", own), strict=False):
            if len({session for session, _ in runs}) == 1:
                common += min(count for _, count in runs)
            if len(set(runs)) > 1:
                break
        del self._pages[common:]

    def _read_on(self, context: Context) -> Iterator[_Kept]:
        session, start = context.exchange.session, self._pages[-1].end if self._pages else None
        for span, (block, first, *_) in spread(self._node, context, start, _compact_parts, keep=True):
            assert block is not None
            block.origins = span.block.origins.take(slice(first, first + len(block)))
            yield _Kept(session, block, moved(span.mark, first + len(block)))
        yield _Kept(session, None, None)


@dataclass(frozen=True, eq=False)
class Cache(Node):
    cache_seed: CacheSeed = field(default_factory=CacheSeed)

    keeps_rows = False

    def run(self, context: Context, state: State) -> Blocks:
        if context.probing:
            yield from self.input.run(context, state)
            return
        # Whichever epoch fills it, a cache holds the first pass of epoch 0, so a restore finds the same.
        # Its draws count as steering, since they may be that for another pipeline that reads it.
        rotation = context.rotation % len(context.shard.weights) if context.shard else 0
        upstream = context._replace(epoch=0, passes=0, branch=0, rotation=rotation, file_order=None)
        store = self._store(context, rotation)
        upstream = upstream._replace(global_seed=store.seed, steering=True)
        salt = mix(context.branch, context.passes) >> 1
        start, position = state or 0, 0
        for number in count_from():
            if (page := store.page(number, upstream)) is None:
                return
            page.origins = page.origins.derive(np.broadcast_to(salt, len(page)))
            if position + len(page) > start:
                yield max(start, position), page.take(slice(max(0, start - position), None))
            position += len(page)

    def identity(self) -> str:
        return "cache"

    def _store(self, context: Context, rotation: int) -> Store | ExchangedStore:
        """One that holds the draws of another seed, as after a load, is begun again."""
        kind = Store if context.exchange.size == 1 else ExchangedStore
        key = kind, context.shard, rotation, context.old_order
        seed, store = self.cache_seed.fixed_by(context), self._stores.get(key)
        if store and seed not in (None, store.seed) and self._may_hold_draws():
            self._stores.pop(key, None)
        elif store:
            return store
        seed = self.cache_seed.by_path(context, self.input) if seed is None else seed
        return self._stores.setdefault(key, kind(self.input, seed))

    def _may_hold_draws(self) -> bool:
        caches = [node for node in self.walk() if isinstance(node, Cache)]
        return any(store.may_hold_draws for cache in caches for store in list(cache._stores.values()))

    @cached_property
    def _stores(self) -> dict[Any, Store | ExchangedStore]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "cache_seed": self.cache_seed}
