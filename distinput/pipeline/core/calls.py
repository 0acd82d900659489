"""Calling user functions, so that what they raise becomes a `Failure` in the element's place."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from distinput import nest
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Concrete, Rows, Table, join
from distinput.pipeline.core.origins import Failure
from distinput.values import rows_in


def call(fn: Callable[..., Any], element: Nest) -> Any:
    """A plain tuple is unpacked into the arguments. A named tuple stays whole, as in tf.data."""
    return fn(*element) if type(element) is tuple else fn(element)


def call_each(
    fn: Callable[..., Any], block: Concrete, stage: str, threads: int = 1, unpack: bool = True
) -> Rows:
    """`fn` of each element, in order. A failure stays as it is."""
    results, failed = list(block.values()), bool(block.failures())
    work: Iterator[tuple[int, Any]] = enumerate(results)
    if failed:
        work = iter([(position, element) for position, element in work if type(element) is not Failure])
    unpacked = tuple if unpack else None

    def drain() -> None:
        nonlocal failed
        for position, element in work:  # This loop is the cost of every map, so `call` is written out.
            try:
                results[position] = fn(*element) if type(element) is unpacked else fn(element)
            except Exception as error:
                results[position], failed = block.origins.failure(position, stage, error), True

    if (threads := min(threads, len(results))) <= 1:
        drain()
    else:
        # The threads share `work`, since a future for each element costs more than many functions do.
        with ThreadPoolExecutor(threads, "distinput-map") as pool:
            try:
                for future in [pool.submit(drain) for _ in range(threads)]:
                    future.result()
            finally:
                deque(work, maxlen=0)  # Ctrl-C must not wait for the whole block.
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
