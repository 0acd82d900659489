"""The ways to consume a dataset, and the clock that everything is timed by."""

import math
import statistics
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

Epoch = Callable[[], Iterable[Any]]  # the batches of the next epoch
Consumer = Callable[[Any], int]
Loop = Callable[[int], int]  # consumes so many epochs, and sums what the consumer returned


def rows_in(batch: Any) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)


def loop_over(epoch: Epoch, consume: Consumer = rows_in) -> Loop:
    return lambda epochs: sum(sum(map(consume, epoch())) for _ in range(epochs))


def on_driver(strategy: Any, dist: Any, consume: Consumer = rows_in) -> Loop:
    return loop_over(lambda: (value for step in dist for value in step.values), consume)


def over_streams(strategy: Any, dist: Any, consume: Consumer = rows_in) -> Loop:
    """One `run`, in which every replica loops over its own stream for all the epochs."""
    return lambda epochs: sum(strategy.run(_read_stream, args=(dist, consume, epochs)).values)


def examples_per_second(loop: Loop, examples: int) -> float:
    def checked(epochs: int) -> int:
        seen = loop(epochs)
        assert seen == epochs * examples, f"saw {seen} of {epochs * examples} examples"
        return seen

    return examples / epoch_seconds(checked)


def epoch_seconds(loop: Loop, sample_seconds: float = 0.5) -> float:
    """The median of three samples, after an epoch that warms up.

    A sample is as many epochs in a row as last `sample_seconds`, since a short epoch timed alone may have
    been read ahead before its clock started.
    """
    loop(1)
    epochs = 1
    while (first := _seconds_of(loop, epochs)) < sample_seconds:
        epochs = min(math.ceil(1.2 * epochs * sample_seconds / first), 10 * epochs)
    return statistics.median([first, _seconds_of(loop, epochs), _seconds_of(loop, epochs)]) / epochs


def _seconds_of(loop: Loop, epochs: int) -> float:
    start = perf_counter()
    loop(epochs)
    return perf_counter() - start


def _read_stream(stream: Any, consume: Consumer, epochs: int) -> int:
    return loop_over(lambda: stream, consume)(epochs)
