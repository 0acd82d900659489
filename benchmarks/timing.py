"""The consumers, and the clock that everything is timed by."""

import math
import statistics
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np

Epoch = Callable[[], Iterable[Any]]  # the batches of the next epoch
Consumer = Callable[[Any], int]
Loop = Callable[[int], int]  # consumes so many epochs, and sums what the consumer returned

SAMPLE_SECONDS = 0.3


def rows_in(batch: Any) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)


def read_every_byte(batch: Any) -> int:
    """Like `rows_in`, but mapped memory has to be paged in."""
    for leaf in batch.values() if isinstance(batch, dict) else [batch]:
        np.asarray(leaf).max(initial=0)
    return rows_in(batch)


def loop_over(epoch: Epoch, consume: Consumer = rows_in) -> Loop:
    return lambda epochs: sum(sum(map(consume, epoch())) for _ in range(epochs))


def seconds_of(fn: Callable[..., Any], *arguments: Any) -> float:
    start = perf_counter()
    fn(*arguments)
    return perf_counter() - start


def fill_sample(loop: Loop, sample_seconds: float) -> tuple[int, float]:
    """After a warm-up: how many epochs in a row last `sample_seconds`, and how long they took.

    A short epoch timed alone may have been read ahead before its clock started.
    """
    loop(1)
    epochs = 1
    while (seconds := seconds_of(loop, epochs)) < sample_seconds:
        epochs = min(math.ceil(1.2 * epochs * sample_seconds / seconds), 10 * epochs)
    return epochs, seconds


def epoch_seconds(loop: Loop, sample_seconds: float = SAMPLE_SECONDS, patience: float = math.inf) -> float:
    """The median of three samples, or the first alone if it took longer than `patience`."""
    epochs, first = fill_sample(loop, sample_seconds)
    others = [] if first > patience else [seconds_of(loop, epochs) for _ in range(2)]
    return statistics.median([first, *others]) / epochs


def median_or_reason(rounds: list[Any]) -> Any:
    """A round that has no figure gives the reason as a string, and that outweighs the others."""
    return next((each for each in rounds if isinstance(each, str)), None) or statistics.median(rounds)
