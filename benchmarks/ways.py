"""The ways to consume a distributed dataset."""

from collections.abc import Callable
from typing import Any

from benchmarks.timing import Consumer, Loop, loop_over, rows_in

Way = Callable[[Any, Any, Consumer], Loop]


def on_driver(strategy: Any, dist: Any, consume: Consumer = rows_in) -> Loop:
    return loop_over(lambda: (value for step in dist for value in step.values), consume)


def one_stream(strategy: Any, dist: Any, consume: Consumer = rows_in) -> Loop:
    """For a strategy with one replica, whose stream is read in this process."""
    stream = dist.replica(0)
    return loop_over(lambda: stream, consume)


def run_per_step(strategy: Any, dist: Any, consume: Consumer = rows_in) -> Loop:
    return loop_over(lambda: dist, lambda step: sum(strategy.run(consume, args=(step,)).values))


def run_over_streams(strategy: Any, dist: Any, consume: Consumer = rows_in) -> Loop:
    """One `run`, in which every replica loops over its own stream for all the epochs."""
    return lambda epochs: sum(strategy.run(_read_stream, args=(dist, consume, epochs)).values)


def _read_stream(stream: Any, consume: Consumer, epochs: int) -> int:
    return loop_over(lambda: stream, consume)(epochs)
