"""The plan: an immutable tree of operations, and the contract by which they run."""

import math
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from distinput import nest
from distinput.errors import CheckpointError, check_int
from distinput.nest import Nest
from distinput.pipeline.core.blocks import Block
from distinput.pipeline.core.exchange import ALONE, Exchange
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.meter import Meter

State = Any  # JSON-able; `None` is the start

# Running a node yields blocks that are not empty, each with the state that it began from. Running
# from that state yields the same elements again, in blocks of any size. So the elements must never
# depend on block sizes, which follow the clock. A node that only passes a block on lets go of it before
# it reads the next, or a shuffle before it would hold two windows.
Blocks = Iterator[tuple[State, Block]]

Size = int | float | None  # how many elements: a number, `math.inf`, or unknown


class Seed(NamedTuple):
    value: int
    drawn: bool

    @classmethod
    def of(cls, seed: int | None) -> Seed:
        return cls(secrets.randbits(53), True) if seed is None else cls(check_int("seed", seed), False)


class Shard(NamedTuple):
    """One of several copies of a plan, each of which runs over its own share of the examples."""

    number: int
    weights: tuple[int, ...]
    rotates: bool = False  # whether shares move on with each pass of an endless repeat


class FileOrder(NamedTuple):
    """What a shuffle tells the file sources upstream of it."""

    seed: int
    reshuffle: bool
    window: int | None
    keeps_neighbours: bool  # Records must follow each other as they do in their file.


class Context(NamedTuple):
    """What an operation is told by those downstream of it."""

    meter: Meter
    epoch: int = 0
    passes: int = 0  # a key for the pass of every repeat downstream
    branch: int = 0  # tells apart sources that are mixed or joined
    shard: Shard | None = None
    rotation: int = 0
    file_order: FileOrder | None = None
    probing: bool = False  # Only the first element is wanted, to learn the spec.
    exchange: Exchange = ALONE
    old_order: bool = False  # The epoch was begun by a checkpoint of format 1 or 2, and keeps its order.
    global_seed: int = 0  # see `Position.global_seed`
    earlier: Mapping[str, Any] = MappingProxyType({})  # see `Position.earlier`
    open_streams: int = 1  # how many inputs are read side by side, and so share the memory for reading
    steering: bool = False  # The elements' values decide how many come out downstream, or in what order.

    def order_key(self, seed: int, reshuffle: bool) -> int:
        shard = self.shard.number + 1 if self.shard else 0
        return mix(seed, self.epoch, self.passes, shard) if reshuffle else mix(seed, shard)

    def share(self) -> tuple[int, tuple[int, ...], int | None]:
        """This pass's share, the weights of all, and a key to deal by that all shards have in common."""
        assert self.shard is not None
        turn, shift = divmod(self.rotation, len(self.shard.weights))
        key = None
        if self.file_order:
            seed, reshuffle, *_ = self.file_order
            key = mix(seed, self.epoch, turn) if reshuffle else mix(seed)
        return (self.shard.number + shift) % len(self.shard.weights), self.shard.weights, key


@dataclass(frozen=True, eq=False, repr=False)
class Node(ABC):
    """An operation. The defaults suit one that passes on its first input's elements."""

    inputs: tuple[Node, ...] = field(default=(), kw_only=True)

    eager: ClassVar[bool] = False  # It computes its input, so later choices save no work there.
    calls_user: ClassVar[bool] = False

    @abstractmethod
    def run(self, context: Context, state: State) -> Blocks: ...

    @abstractmethod
    def identity(self) -> Any:
        """What a checkpoint must match, as JSON-able data, or `None` if the operation changes nothing.

        Checkpoints hold it, so it never changes. To reword `explain()`, override `describe`.
        """

    def describe(self) -> str:
        """The call that added this operation."""
        return str(self.identity())

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def order_free(self) -> bool:
        """Whether it keeps the same examples when its input is reordered or dealt among workers."""
        return True

    @property
    def keeps_rows(self) -> bool:
        """Whether rows of its batches can be picked before they are computed, if its input's can."""
        return not self.eager

    @property
    def steers(self) -> bool:
        """Whether its input's values decide which elements it makes."""
        return self.eager

    @cached_property
    def spec(self) -> Nest:
        """A nest of `ArraySpec`, or `None` if there is no element to learn it from."""
        return self.input.spec

    @cached_property
    def exact(self) -> bool:
        """Whether `spec` is known without running anything."""
        return all(node.exact for node in self.inputs)

    @cached_property
    def size(self) -> Size:
        return self.input.size

    @cached_property
    def batch_axes(self) -> tuple[tuple[int, ...], ...]:
        """For each leading axis that batching added, the sizes of a full batch."""
        return self.input.batch_axes if self.inputs else ()

    def at_once(self, meter: Meter) -> int:
        """How many of its elements must be computed together to keep every map's threads busy."""
        return 1 if self.eager or not self.inputs else max(node.at_once(meter) for node in self.inputs)

    def seek(self, count: int) -> list[Any] | None:
        """A state, and how many elements on from it number `count` is, if arithmetic alone can tell."""
        return None

    def upstream(self, context: Context) -> Context:
        context = context._replace(steering=True) if self.steers else context
        return context if self.order_free or not context.file_order else context._replace(file_order=None)

    def walk(self) -> Iterator[Node]:
        """Sources first."""
        for node in self.inputs:
            yield from node.walk()
        yield self

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self if tuple(inputs) == self.inputs else replace(self, inputs=tuple(inputs))

    def rewrite(self, rule: Callable[[Node], Node]) -> Node:
        """Apply `rule` to each node of `walk`. One that is used twice, such as a cache, stays one."""
        rewritten: dict[Node, Node] = {}
        for node in self.walk():
            rewritten.setdefault(node, rule(node.with_inputs([rewritten[each] for each in node.inputs])))
        return rewritten[self]


def drawn_seeds(plan: Node) -> list[int]:
    seeds = (getattr(node, "seed", None) for node in plan.walk())
    return list(dict.fromkeys(seed.value for seed in seeds if seed and seed.drawn))


def with_seeds(plan: Node, seeds: Sequence[int]) -> Node:
    """`plan` with `seeds` in place of its `drawn_seeds`."""
    if len(drawn := drawn_seeds(plan)) != len(seeds):
        raise CheckpointError(
            f"The checkpoint holds {len(seeds)} drawn seeds, and this dataset draws {len(drawn)}."
        )
    changes = {Seed(old, True): new for old, new in zip(drawn, seeds, strict=True) if old != new}

    def reseed(node: Any) -> Node:
        seed = getattr(node, "seed", None)
        return replace(node, seed=Seed(changes[seed], True)) if seed in changes else node

    return plan.rewrite(reseed) if changes else plan


def with_seeds_from(plan: Node, seed: int) -> Node:
    """For a plan that is built again on every run, and must draw the same seeds each time."""
    if not _has_seed(plan):
        return plan
    return with_seeds(plan, [mix(seed, number) for number in range(len(drawn_seeds(plan)))])


def _has_seed(plan: Node) -> bool:
    return hasattr(plan, "seed") or any(map(_has_seed, plan.inputs))


def is_endless(node: Node) -> bool:
    return node.size == math.inf


def size_if_certain(node: Node) -> Size:
    """The size of an operation that makes an unknown number of elements from each of `node`'s."""
    return node.size if node.size in (0, math.inf) else None


def function_name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def stage_name(operation: str, fn: Callable[..., Any]) -> str:
    """Such as `map(decode)`. A lambda has no name to tell it by, so it gets its line."""
    name = function_name(fn)
    if name == "<lambda>" and (code := getattr(fn, "__code__", None)):
        name += f" at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return f"{operation}({name})"


def describe_spec(spec: Nest) -> str:
    return repr(nest.map_leaves(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", spec)).replace("'", "")
