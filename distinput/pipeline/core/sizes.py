"""Reading an input whose elements' sizes every worker knows, though only one has computed them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from distinput.pipeline.core.blocks import Block, Concrete, Rows, join
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.calls import call_each
from distinput.pipeline.core.cursor import Cursor, Mark
from distinput.pipeline.core.node import Blocks, Context, Node
from distinput.pipeline.core.origins import Failure
from distinput.pipeline.core.tasks import Computed, Work, computed

# Given the sizes of some elements, none of which is a failure: a block with an element for each group
# of them, and the number of one member of each group.
Group = Callable[[Block, np.ndarray], tuple[Block, np.ndarray]]


class SizedCursor(Cursor):
    """A cursor over computed elements. The facts of `work` are their sizes, with 0 for a failure."""

    def __init__(self, node: Node, context: Context, mark: Mark | None, work: Work):
        self._sizes: list[np.ndarray] = []
        self._start(_noting_sizes(computed(node, context, mark, work), self._sizes), mark)

    def sizes(self) -> np.ndarray:
        """Of all the elements at hand, of which there must have been one."""
        if len(self._sizes) > 1:
            self._sizes[:] = [np.concatenate(self._sizes)]
        return self._sizes[0]

    def advance(self, count: int) -> None:
        self._sizes[:] = [self.sizes()[count:]]
        super().advance(count)


def _noting_sizes(blocks: Iterator[Computed], noted: list[np.ndarray]) -> Iterator[tuple[Mark, Block]]:
    for mark, block, sizes in blocks:
        noted.append(sizes)
        yield mark, block


def in_windows(cursor: SizedCursor, window: int, group: Group) -> Blocks:
    """The groups of each `window` elements. They and the failures keep the order of the members named."""
    while count := cursor.fill(window):
        before, sizes, block = cursor.mark(), cursor.sizes()[:count], cursor.take(count)
        failed = np.array(block.failures(), np.int64)
        good = np.delete(np.arange(count), failed)
        groups, members = group(block.take(good) if len(failed) else block, sizes[good])
        if parts := [part for part in (groups, block.take(failed)) if len(part)]:
            yield before, join(parts).take(np.concatenate([good[members], failed]).argsort())


def measure(
    fn: Callable[..., Any],
    block: Concrete,
    stage: str,
    caller: Caller,
    too_large: Callable[[Any], Any] = lambda size: False,
    problem: str = "",
) -> tuple[Rows, np.ndarray]:
    """The elements, and `fn` of each. One that has no size, or is `too_large`, becomes a failure."""
    rows = block.rows()
    results = call_each(fn, rows, stage, caller=caller)
    if not set(map(type, results.items)) <= {int, float}:
        results = call_each(_as_size, results, stage, unpack=False)
    failed = {row: results.items[row] for row in results.failures()}
    sizes = np.array([0 if type(size) is Failure else size for size in results.items], float)
    for row in np.flatnonzero(~(np.isfinite(sizes) & (sizes >= 0)) | too_large(sizes)).tolist():
        cause = problem if 0 <= sizes[row] < np.inf else "A size of {:.15g} is not a number of 0 or more."
        failed.setdefault(row, rows.origins.failure(row, stage, cause.format(sizes[row])))
    if failed:
        sizes[list(failed)] = 0
        items = [failed.get(row, item) for row, item in enumerate(rows.values())]
        rows = Rows(items, rows.origins, failed=True, raw=rows.raw, ragged=rows.ragged)
    return rows, sizes


def as_columns(rows: Rows) -> Concrete:
    """Columns cost far less than rows to send to another worker."""
    with suppress(ValueError, TypeError):
        return rows.table()
    return rows


def _as_size(size: Any) -> float:
    if isinstance(size, str | bytes):
        raise TypeError(f"A size must be a number, not {size!r}.")
    return float(size)
