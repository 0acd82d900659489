"""Iterating over a plan in this process."""

from collections.abc import Callable, Iterator
from functools import cached_property
from operator import length_hint
from queue import SimpleQueue
from typing import Any

from distinput.errors import CheckpointError, OutOfRangeError
from distinput.nest import Nest
from distinput.pipeline import resume
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import MAX_BLOCK_ROWS, Mark, Pace, forced, moved
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context, Node, with_seeds
from distinput.pipeline.core.origins import Failure
from distinput.pipeline.core.seeds import seed_caches
from distinput.pipeline.ops.grouping import Batch
from distinput.pipeline.ops.order import Prefetch
from distinput.pipeline.options import AUTOTUNE
from distinput.threads import Consumer, in_thread, run_beside_caller

_BLOCK_BYTES = 4 << 20  # A batch is a view of its block, so holding one holds this much.
_RUNS_AHEAD = 8


class GetNext:
    """The names that tf.data's iterators have, for a class with `__next__`."""

    __next__: Callable[[], Any]

    def get_next(self) -> Any:
        try:
            return self.__next__()
        except StopIteration:
            raise OutOfRangeError("The epoch has ended.") from None

    def get_next_as_optional(self) -> Any:
        """The next value, or `None` at the end."""
        try:
            return self.__next__()
        except StopIteration:
            return None


class DatasetIterator(GetNext):
    """One epoch of a dataset."""

    _snapshot: tuple[Mark | None, str]  # of the last mark that was saved
    _ended: bool

    def __init__(self, plan: Node, start: Position, on_load: Callable[[Node, Position], None]):
        self._on_load = on_load
        self._meter = Meter(locks_code=True)
        self._start(plan, start)

    def __iter__(self) -> DatasetIterator:
        return self

    def __next__(self) -> Nest:
        for element in self._items:
            return element
        return self._refill()

    @property
    def skipped(self) -> int:
        """How many elements `ignore_errors` has dropped."""
        return self._meter.skipped

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint as of the last element yielded: small JSON-able data."""
        if self._ended:
            return checkpoint.write(self._pipeline, self._began.next_epoch())
        mark, stop, items = self._mark, self._stop, self._items
        step = stop - length_hint(items)
        if step == self._began.step:
            return checkpoint.write(self._pipeline, self._began)
        if self._snapshot[0] is not mark:
            self._snapshot = mark, checkpoint.snapshot(mark, stop)
        position = self._began._replace(step=step, snapshots=self._snapshot[1:])
        return checkpoint.write(self._pipeline, position)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Go on from `state`. The dataset's later epochs follow on from it.

        Without `strict`, it may be from other weights, fewer named sources or another batch size.
        """
        position = resume.load(self._plan, state, strict)
        if position.layout:
            raise CheckpointError(
                "This checkpoint is from the middle of an epoch that was sharded over workers. "
                "Load it into a distributed dataset, on any number of workers."
            )
        self._start(with_seeds(self._plan, position.seeds), position)
        seed_caches(self._plan, position.global_seed)
        self._on_load(self._plan, position)

    @cached_property
    def _pipeline(self) -> str:
        return checkpoint.identify(self._plan)

    def _start(self, plan: Node, position: Position) -> None:
        self._plan, self._began = plan, position
        self._mark, self._stop = position.mark(0, position.step), position.step  # as of the end of `_items`
        self._snapshot = None, ""
        self._items: Iterator[Nest] = iter([])
        self._runs: Iterator[tuple[Mark, Any]] | None = None
        self._failures = 0  # raised since the last element: a checkpoint does not count them as consumed
        self._ended = False

    def _refill(self) -> Nest:
        if self._ended:
            raise StopIteration
        # Runs that were interrupted, as by Ctrl-C, are not kept: they would look as if they had ended.
        runs, self._runs = self._runs or self._open(), None
        mark, run = next(runs, (None, None))
        if type(run) is Failure:
            error = run.error()
            self._runs, self._failures = runs, self._failures + 1
            raise error
        if mark is None or run is None:
            self._ended = True
            self._meter.close()
            raise StopIteration
        stop = self._stop + self._failures + len(run)
        # At one stroke, since Ctrl-C, or a signal handler that takes a checkpoint, may come at any call.
        self._mark, self._stop, self._items, self._runs = moved(mark, len(run)), stop, iter(run), runs
        self._failures = 0
        for element in self._items:  # not `next`, which is a call too
            return element

    def _open(self) -> Iterator[tuple[Mark, Any]]:
        start, depth = moved(self._mark, self._failures), _prefetched(self._plan)
        # Short runs keep what is made ahead close to what was asked for.
        most = -(-depth // _RUNS_AHEAD) if depth > 0 else MAX_BLOCK_ROWS
        runs = _runs(
            self._plan, self._began.context(self._meter), start, Pace(nbytes=_BLOCK_BYTES, most=most)
        )
        return _made_ahead(runs, depth) if depth else runs


def _runs(plan: Node, context: Context, start: Mark, pace: Pace) -> Iterator[tuple[Mark, Any]]:
    """Lists of elements, and between them single failures."""
    for mark, block in forced(plan, context, start, pace):
        elements, done = block.elements(), 0
        for position in (*block.failures(), len(elements)):
            if position > done:
                yield moved(mark, done), elements[done:position]
            if position < len(elements):
                yield moved(mark, position), elements[position]
            done = position + 1


def _prefetched(node: Node) -> int:
    """How many of a node's elements its last `prefetch` asks for; 0 if there is none."""
    if isinstance(node, Prefetch):
        return node.count
    depth = max(filter(None, map(_prefetched, node.inputs)), default=0)
    return -(-depth // max(node.sizes)) if isinstance(node, Batch) and depth > 0 else depth


def _made_ahead(runs: Iterator[tuple[Mark, Any]], depth: int) -> Iterator[tuple[Mark, Any]]:
    """A thread keeps `depth` elements ready, or one run under `AUTOTUNE`. It ends with this generator."""
    made: SimpleQueue[Any] = SimpleQueue()
    taken: SimpleQueue[int | None] = SimpleQueue()  # the room that the caller has made; `None` to stop
    consumer = Consumer()

    def size_of(run: Any) -> int:
        return 1 if depth == AUTOTUNE or type(run) is Failure else len(run)

    def make() -> None:
        run_beside_caller(consumer)
        room = 1 if depth == AUTOTUNE else depth
        for mark, run in runs:
            consumer.send(made, (mark, run))
            room -= size_of(run)
            while room <= 0 or not taken.empty():
                if (more := taken.get()) is None:
                    return
                room += more

    try:
        maker = in_thread(make, "prefetch")
        maker.add_done_callback(lambda _: made.put(None))
        while True:
            consumer.receive(made, received := list[Any]())
            if received[0] is None:
                break
            taken.put(size_of(received[0][1]))
            yield received.pop()
        maker.result()
    finally:
        consumer.leave()
        taken.put(None)
