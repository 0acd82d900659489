"""Operations that apply a function to each element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any, ClassVar, cast

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISeedSequence

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core.blocks import Block, Concrete, Rows, advanced, begun, fitting, join
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.calls import call_each, call_on_batches, call_vectorized
from distinput.pipeline.core.columns import Selection
from distinput.pipeline.core.cursor import Mark, learn_spec
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.limit import NO_LIMIT, Limit
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, Seed, State, function_name, stage_name
from distinput.pipeline.core.origins import Failure, nowhere
from distinput.pipeline.core.probe import disposable
from distinput.pipeline.options import AUTOTUNE
from distinput.spec import spec_of, zeros_of
from distinput.threads import usable_cores


@dataclass(frozen=True, eq=False)
class Function(Node):
    fn: Callable[..., Any]
    vectorized: bool = False

    operation: ClassVar[str]
    calls_user: ClassVar[bool] = True

    @cached_property
    def stage(self) -> str:
        return stage_name(self.operation, self.fn)

    def describe(self) -> str:
        return self.stage

    def identity(self) -> Any:
        return f"{self.operation}({function_name(self.fn)})"


@dataclass(frozen=True, eq=False)
class Map(Function):
    parallel_calls: int = 1  # or `AUTOTUNE`

    operation: ClassVar[str] = "map"
    exact = False

    def run(self, context: Context, state: State) -> Blocks:
        context.meter.parallel_calls = max(context.meter.parallel_calls, self.threads)
        caller = Caller(self, context)
        return starmap(
            lambda start, block: (start, Mapped(block, self, caller)), self.input.run(context, state)
        )

    def seek(self, count: int) -> Mark | None:
        return self.input.seek(count)

    def apply(self, block: Concrete, caller: Caller, limit: Limit) -> Concrete:
        """The results for as many of the first elements as `limit` allows."""
        if not self.vectorized or self.collated:
            return call_each(self.fn, block, self.stage, self.threads, caller=caller, limit=limit)
        if self.batch_axes:
            return call_on_batches(self.fn, block, self.stage, self.threads, caller=caller, limit=limit)
        return call_vectorized(self.fn, block, self.stage, caller=caller)

    def acts_like(self, other: Map) -> bool:
        """True of the maps in many short datasets from a flat_map, which are then run as one."""
        return self is other or (
            type(self) is type(other) is Map
            and self.fn is other.fn
            and self.parallel_calls == other.parallel_calls
            and not (self.vectorized or other.vectorized or self.batch_axes or other.batch_axes)
        )

    def at_once(self, meter: Meter) -> int:
        return max(self.threads, self.input.at_once(meter))

    @property
    def threads(self) -> int:
        """Not cached, since the plan travels to machines with other numbers of cores."""
        return usable_cores() if self.parallel_calls == AUTOTUNE else self.parallel_calls

    @cached_property
    def collated(self) -> bool:
        return is_collated(self)

    @property
    def keeps_rows(self) -> bool:
        return self.vectorized or self.collated

    @cached_property
    def spec(self) -> Nest:
        spec = learn_spec(self)
        if spec is None and not self.collated and self.input.spec is not None:
            # With no element to learn from, zeros still give the structure of an empty batch.
            zeros = Rows([zeros_of(self.input.spec, 1)], nowhere(1))
            node = cast(Map, disposable(self))
            [result] = node.apply(zeros, Caller(node, Context(Meter())), NO_LIMIT).elements()
            spec = None if type(result) is Failure else nest.map_leaves(spec_of, result)
        if spec is not None and self.batch_axes:
            # The first batch cannot tell whether the last is as long.
            spec = nest.map_leaves(lambda leaf: leaf.with_rows(None), spec)
        return spec


@dataclass(frozen=True, eq=False)
class Collate(Map):
    """Follows a `Batch` that makes lists. Those are cut among replicas first, so its results never are."""

    operation: ClassVar[str] = "collate_fn"


def is_collated(plan: Node) -> bool:
    """Whether a `collate_fn` makes the values, which are then delivered exactly as they are returned."""
    return isinstance(plan, Collate) or any(map(is_collated, plan.inputs))


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomMap(Map):
    seed: Seed
    depth: int  # tells apart two operations with one seed

    operation: ClassVar[str] = "random_map"

    def apply(self, block: Concrete, caller: Caller, limit: Limit) -> Concrete:
        key = mix(self.seed.value, self.depth, caller.context.epoch)
        rows = block.origins.resolved.keys
        words = np.stack([rows, np.full_like(rows, key), rows ^ np.uint64(key), rows], axis=1)
        pairs: list[Any] = list(zip(block.values(), words, strict=True))
        for position in (failed := block.failures()):  # A failure is passed on bare.
            pairs[position] = pairs[position][0]
        paired = Rows(pairs, block.origins, bool(failed))
        return call_each(self._call, paired, self.stage, self.threads, caller=caller, limit=limit)

    def _call(self, element: Nest, words: np.ndarray) -> Any:
        # `call` is written out, since passing on a keyword adds a tenth to a cheap function.
        rng = Generator(PCG64(_Keys(words)))  # type: ignore[arg-type]
        return self.fn(*element, rng=rng) if type(element) is tuple else self.fn(element, rng=rng)

    def identity(self) -> Any:
        return super().identity() + ("" if self.seed.drawn else f" with seed {self.seed.value}")


class _Keys(ISeedSequence):
    """Seeds a generator with keys that are well mixed already, at a fraction of the usual cost."""

    def __init__(self, words: np.ndarray):
        self._words = words  # the four uint64 that PCG64 asks for

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return self._words if n_words == 4 and dtype is np.uint64 else self._words.view(dtype)[:n_words]


class Mapped(Block):
    def __init__(self, parent: Block, node: Map, caller: Caller):
        self._parent = parent
        self._node = node
        self._caller = caller
        self.origins = parent.origins

    def __len__(self) -> int:
        return len(self._parent)

    def take(self, selection: Selection) -> Block:
        return self._over(self._parent.take(selection))

    def force(self) -> Concrete:
        return self._apply(self._parent.force(), NO_LIMIT)

    def advance(self, limit: Limit) -> tuple[Block, int]:
        least = max(limit.least, self._node.threads)
        ready, rest = advanced(self._parent, limit._replace(least=least, is_stacked=False))
        done = self._apply(inputs := ready.force(), limit)
        if len(done) < len(inputs):
            rest = begun(inputs.take(slice(len(done), None)), rest)
        return begun(done, rest and self._over(rest)), fitting(done, limit)

    def failures(self) -> list[int]:
        return self._parent.failures()

    def volume(self) -> int:
        return self._parent.volume()

    def sizes(self) -> np.ndarray | None:
        return self._parent.sizes() if self._node.keeps_rows and self._node.batch_axes else None

    def batch_sizes(self) -> np.ndarray | None:
        return self._parent.batch_sizes() if self._node.batch_axes else None

    def cut(self, elements: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Block:
        return self._over(self._parent.cut(elements, starts, stops))

    @classmethod
    def merge(cls, blocks: Sequence[Mapped]) -> Block | None:
        first = blocks[0]
        if not all(b._node.acts_like(first._node) and b._caller.draws_like(first._caller) for b in blocks):
            return None
        return first._over(join([block._parent for block in blocks]))

    def _over(self, parent: Block) -> Mapped:
        return Mapped(parent, self._node, self._caller)

    def _apply(self, block: Concrete, limit: Limit) -> Concrete:
        with self._caller.context.meter.stage(self._node.stage):
            made = self._node.apply(block, self._caller, limit)
        return Rows(made.values(), made.origins, failed=True) if self._node.collated else made
