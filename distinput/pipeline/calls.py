"""Calling user functions, so that what they raise becomes a `Failure` in the element's place."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline import columns
from distinput.pipeline.blocks import Concrete, Rows, Table, join
from distinput.pipeline.origins import Failure
from distinput.values import rows_in


def call(fn: Callable[..., Any], element: Nest, **keywords: Any) -> Any:
    """A plain tuple is unpacked into the arguments. A named tuple stays whole, as in tf.data."""
    return fn(*element, **keywords) if type(element) is tuple else fn(element, **keywords)


def call_each(
    fn: Callable[..., Any],
    block: Concrete,
    stage: str,
    threads: int = 1,
    keywords: Iterable[dict[str, Any]] | None = None,
    unpack: bool = True,
) -> Rows:
    """`fn` of each element, in order."""
    elements, failed = block.elements(), bool(block.failures())
    results: list[Any] = []

    def attempt(position: int, keywords: dict[str, Any]) -> Any:
        nonlocal failed
        if type(elements[position]) is Failure:
            return elements[position]
        try:
            return call(fn, elements[position], **keywords) if unpack else fn(elements[position])
        except Exception as error:
            failed = True
            return block.origins.failure(position, stage, error)

    if threads > 1 and len(elements) > 1:
        results = [None] * len(elements)
        # A queue, since a future for each element costs more than many functions do.
        work = deque(zip(range(len(elements)), keywords or repeat({}), strict=False))

        def drain() -> None:
            with suppress(IndexError):  # from the queue alone: `attempt` lets none through
                while True:
                    position, extra = work.popleft()
                    results[position] = attempt(position, extra)

        with ThreadPoolExecutor(threads, "distinput-map") as pool:
            try:
                for future in [pool.submit(drain) for _ in range(min(threads, len(elements)))]:
                    future.result()
            finally:
                work.clear()  # Ctrl-C must not wait for the whole block.
        return Rows(results, block.origins, failed, raw=True)
    if unpack and not failed and keywords is None:
        append = results.append
        try:  # This loop is the cost of every plain map, so it does nothing else.
            for element in elements:
                append(fn(*element) if type(element) is tuple else fn(element))
        except Exception as error:
            failed = True
            append(block.origins.failure(len(results), stage, error))
    results += map(attempt, range(len(results), len(elements)), keywords or repeat({}))
    return Rows(results, block.origins, failed, raw=True)


def call_vectorized(fn: Callable[..., Any], block: Concrete, stage: str) -> Concrete:
    """`fn` of the elements as columns. A block that fails is halved until the rows at fault are alone."""
    if len(block) == 1 and block.failures():
        return block
    try:
        table = block.table()
        was_table = table is block or block.rows().ragged is not None
        if not was_table and not all(isinstance(column, np.ndarray) for column in nest.leaves(table.data)):
            raise columns.Irregular("Rows of differing shapes are called apart.")
        # Copies, so that a function which changes its input and then fails can be tried again.
        data = nest.map_leaves(columns.borrowed, table.data)
        result = rowwise(fn, Table(data, table.index, table.origins).gathered())
        return Table(result, range(len(block)), block.origins)
    except Exception as error:
        if len(block) == 1:
            return Rows([block.origins.failure(0, stage, error)], block.origins, failed=True)
    halves = slice(None, len(block) // 2), slice(len(block) // 2, None)
    return join([call_vectorized(fn, block.take(half).force(), stage) for half in halves]).force()


def rowwise(fn: Callable[..., Any], batch: Nest) -> Nest:
    """Call a vectorized function, and hold it to its promise of a result for each row."""
    rows = rows_in(batch)
    result = nest.map_leaves(columns.as_column, call(fn, batch))
    if rows_in(result) != rows:
        shapes = nest.map_leaves(lambda column: column.shape, result)
        raise ValueError(f"A vectorized function got {rows} rows, but returned shapes {shapes}.")
    return result
