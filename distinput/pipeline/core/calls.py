"""Calling user functions, so that what they raise becomes a `Failure` in the element's place."""

from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from distinput import nest
from distinput.locks import Lock
from distinput.nest import Nest
from distinput.pipeline.core import columns
from distinput.pipeline.core.blocks import Concrete, Rows, Table, join, slice_rows
from distinput.pipeline.core.caller import Caller
from distinput.pipeline.core.limit import NO_LIMIT, Limit, Watch
from distinput.pipeline.core.origins import Failure
from distinput.values import rows_in

Fn = Callable[..., Any]


def call(fn: Fn, element: Nest) -> Any:
    """A plain tuple is unpacked into the arguments. A named tuple stays whole, as in tf.data."""
    return fn(*element) if type(element) is tuple else fn(element)


def call_each(
    fn: Fn,
    block: Concrete,
    stage: str,
    threads: int = 1,
    unpack: bool = True,
    *,
    caller: Caller | None = None,
    limit: Limit = NO_LIMIT,
) -> Rows:
    """`fn` of each element, in order, until `limit` is spent. A failure stays as it is.

    A user's function needs its `caller`, which seeds the global generators and has the threads.
    """
    elements, origins, failed = block.values(), block.origins, bool(block.failures())
    if failed:
        fn, unpack = partial(_unless_failed, partial(call, fn) if unpack else fn), False
    watch = Watch(limit, caller.context.meter if caller else None)

    def fail(position: int, error: Exception) -> Failure:
        nonlocal failed
        failed = True
        return origins.failure(position, stage, error)

    if caller is None:
        results = _in_turn(fn, unpack, elements, fail, watch)
    elif threads > 1:
        with caller.seeding_once(in_threads=True):
            results = _in_threads(partial(call, fn) if unpack else fn, elements, fail, watch, caller, threads)
    else:
        with caller.seeding_each(elements, lambda: origins.resolved.keys) as seeded:
            results = _in_turn(fn, unpack, seeded, fail, watch)
    made = origins if len(results) == len(elements) else origins.take(slice(len(results)))
    return Rows(results, made, failed, raw=True)


def _unless_failed(fn: Fn, element: Any) -> Any:
    return element if type(element) is Failure else fn(element)


def _in_turn(fn: Fn, unpack: bool, elements: Iterable[Any], fail: Fn, watch: Watch) -> list[Any]:
    results: list[Any] = []
    unpacked, clock = tuple if unpack else None, perf_counter
    for element in elements:  # This loop is the cost of every map, so `call` is written out.
        try:
            results.append(fn(*element) if type(element) is unpacked else fn(element))
        except Exception as error:
            results.append(fail(len(results), error))
        if clock() > watch.due:
            results[-1] = watch.kept(results[-1])
            if watch.spent(results):
                break
    return results


def _in_threads(
    fn: Fn, elements: list[Any], fail: Fn, watch: Watch, caller: Caller, threads: int
) -> list[Any]:
    """The threads share a counter, since a future for each element costs more than many functions do."""
    results, finished, lock = list(elements), list[Any](), Lock()
    begun, stop = 0, len(elements)

    def drain() -> None:
        nonlocal begun, stop
        while True:
            with lock:
                if perf_counter() > watch.due and watch.spent(finished):
                    stop = min(stop, begun + -begun % threads)  # The last round keeps all threads busy too.
                if (position := begun) >= stop:
                    return
                begun += 1
            try:
                results[position] = watch.kept(fn(elements[position]))
            except Exception as error:
                results[position] = fail(position, error)
            finished.append(results[position])

    pool = caller.pool(threads)
    futures = [pool.submit(drain) for _ in range(min(threads, len(elements)))]
    try:
        for future in futures:
            future.result()
    finally:
        with lock:
            stop = begun  # Ctrl-C must not wait for the whole block.
        wait(futures)
    return results[:stop]


def call_vectorized(fn: Fn, block: Concrete, stage: str, *, caller: Caller) -> Concrete:
    """`fn` of the elements as columns.

    One that draws from a global generator is given a row at a time, or its results would depend on which
    rows came together. That shows only once it has drawn, so the block at hand is computed again.
    """
    if (made := caller.unless_it_draws(partial(_as_columns, fn, block, stage))) is not None:
        return made
    rows = [block.take(slice(row, row + 1)).force() for row in range(len(block))]
    with caller.seeding_each(rows, lambda: block.origins.resolved.keys) as seeded:
        return join([_as_columns(fn, row, stage) for row in seeded]).force()


def call_on_batches(
    fn: Fn, block: Concrete, stage: str, threads: int = 1, *, caller: Caller, limit: Limit = NO_LIMIT
) -> Rows:
    """Like `call_vectorized`, for elements that are batches already."""
    if threads > 1:
        return call_each(partial(rowwise, fn), block, stage, threads, False, caller=caller, limit=limit)
    whole = partial(call_each, partial(rowwise, fn), stage=stage, unpack=False, limit=limit)
    if caller.makes_no_draws:
        with caller.seeding_once():
            return whole(block)
    batches, failed = block.values(), bool(block.failures())
    # `fn` may change the batches, and is called again if it draws, so it gets copies.
    if tried := caller.unless_it_draws(lambda: whole(Rows(batches, block.origins, failed, shared=True))):
        caller.habit.calls += len(tried) - 1
        return tried

    def by_rows(batch: Nest, key: np.uint64) -> Nest:
        if type(batch) is Failure or not (count := rows_in(batch)):
            return _unless_failed(partial(rowwise, fn), batch)
        rows = [slice_rows(batch, row, row + 1) for row in range(count)]
        with caller.seeding_each(rows, lambda: key + np.arange(count, dtype=np.uint64)) as seeded:
            return nest.map_across(columns.concatenate, [rowwise(fn, row) for row in seeded])

    pairs = list(zip(batches, block.origins.resolved.keys, strict=True))
    made = call_each(by_rows, Rows(pairs, block.origins), stage, limit=limit)
    return Rows(made.items, made.origins, failed=True, raw=True)


def _as_columns(fn: Fn, block: Concrete, stage: str) -> Concrete:
    """A block that fails is halved until the rows at fault are alone."""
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
    return join([_as_columns(fn, block.take(half).force(), stage) for half in halves]).force()


def rowwise(fn: Fn, batch: Nest) -> Nest:
    """Call a vectorized function, and hold it to its promise of a result for each row."""
    rows = rows_in(batch)
    result = nest.map_leaves(columns.as_column, call(fn, batch))
    if rows_in(result) != rows:
        shapes = nest.map_leaves(lambda column: column.shape, result)
        raise ValueError(f"A vectorized function got {rows} rows, but returned shapes {shapes}.")
    return result
