"""The `sweep` section: every source and operation, through each interface, against a hand-written loop."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import distinput as di
from benchmarks.cases import CASES, Case
from benchmarks.digest import MODULUS
from benchmarks.inputs import Inputs
from benchmarks.isolate import FAILED
from benchmarks.markdown import number, times
from benchmarks.settings import REPLICAS, WORKERS, Settings
from benchmarks.timing import Consumer, Loop, epoch_seconds, loop_over, on_driver, over_streams, rows_in

_WAYS = {"One process": None, "Driver": on_driver, "Streams": over_streams}
_SAMPLE_SECONDS = 0.04

TITLE = "Speed as a multiple of a hand-written loop in one process, whose values each must match."
HEADER = ["Case", "Rows", "By hand, ms", *_WAYS]
ROWS = [*CASES]


def measure(settings: Settings, names: list[str]) -> Iterator[list[str]]:
    logging.getLogger("distinput").setLevel(logging.ERROR)  # `ignore_errors` warns in every epoch.
    with di.Strategy(REPLICAS, WORKERS) as strategy:
        for name in names:
            case, inputs = CASES[name], Inputs(settings.data, settings.scaled(CASES[name].rows))
            by_hand = epoch_seconds(loop_over(partial(case.by_hand, inputs)), _SAMPLE_SECONDS)
            cells = (_speed(case, inputs, strategy, way, by_hand) for way in _WAYS.values())
            yield [name, f"{inputs.rows:,}", number(1000 * by_hand), *cells]


def digest_by_hand(case: Case, inputs: Inputs) -> int:
    return sum(map(case.digest, case.by_hand(inputs))) % MODULUS


def _speed(case: Case, inputs: Inputs, strategy: Any, way: Any, by_hand: float) -> str:
    try:
        with _opened(case.pipeline(inputs), strategy, way) as loop_with:
            seconds = epoch_seconds(loop_with(rows_in), _SAMPLE_SECONDS)
            # Last, since workers would read ahead during so slow an epoch.
            assert loop_with(case.digest)(1) % MODULUS == digest_by_hand(case, inputs), "The values differ."
        return times(by_hand, seconds)
    except Exception:
        traceback.print_exc()
        return FAILED


@contextmanager
def _opened(dataset: di.Dataset, strategy: Any, way: Any) -> Iterator[Callable[[Consumer], Loop]]:
    if way is None:
        yield partial(loop_over, dataset.__iter__)
    else:
        with strategy.distribute_dataset(dataset) as dist:
            yield partial(way, strategy, dist)
