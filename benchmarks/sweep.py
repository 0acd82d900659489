"""The `sweep` section: every source and operation, consumed in every way, against a hand-written loop."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import distinput as di
from benchmarks import markdown, probes, ways
from benchmarks.cases import CASES, Case
from benchmarks.digest import MODULUS
from benchmarks.inputs import Inputs
from benchmarks.isolate import FAILED, isolated
from benchmarks.settings import Results, Settings, scaled
from benchmarks.timing import Consumer, Loop, epoch_seconds, loop_over, median_or_reason, rows_in
from benchmarks.workloads import REPLICAS, WORKERS

BY_HAND, ONE_PROCESS = "by hand", "one process"
_DISTRIBUTED: dict[str, tuple[int, ways.Way]] = {
    "driver": (REPLICAS, ways.on_driver),
    "stream": (1, ways.one_stream),
    "run per step": (REPLICAS, ways.run_per_step),
    "run over streams": (REPLICAS, ways.run_over_streams),
}
WAYS = [BY_HAND, ONE_PROCESS, *_DISTRIBUTED]
SIZES = {"large": 1, "small": 1 / 32}

_FLOOR = 0.5
_SAMPLE_SECONDS, _PATIENCE_SECONDS = 0.04, 0.5
_METHOD = f"""\
Speed as a multiple of a hand-written loop in one process, whose time for an epoch is given; under \
{_FLOOR}x is in bold. Every cell's values are checked against the loop's. The consumer only counts rows. \
{WORKERS} workers feed {REPLICAS} replicas, except under "stream", where they feed one replica whose \
stream is read in the main process."""

Strategies = Callable[[int], Any]


def measure(settings: Settings) -> Iterator[tuple[str, Any]]:
    names = settings.chosen_cases(CASES)
    rounds = [isolated(time_cases, names, settings, quiet=False) for _ in settings.rounds(1) if names]
    for name in names:
        for size in SIZES:
            row = f"{name}/{size}"
            cells = [
                dict.fromkeys(["rows", "steps", *WAYS], FAILED) if r == FAILED else r[row] for r in rounds
            ]
            yield row, {key: median_or_reason([each[key] for each in cells]) for key in cells[0]}


def time_cases(names: list[str], settings: Settings) -> Results:
    results = {}
    with live_strategies() as strategies:
        for name in names:
            for size in SIZES:
                case, inputs = CASES[name], inputs_for(name, size, settings.data, settings.scale)
                row = {"rows": inputs.rows, "steps": sum(1 for _ in case.by_hand(inputs))}
                expected = digest_by_hand(case, inputs)
                row |= {way: _time_cell(case, inputs, way, strategies, expected) for way in WAYS}
                results[f"{name}/{size}"] = row
                print(f"  {name}, {size}:", ", ".join(_cell(row, way) for way in WAYS), flush=True)
    return results


def inputs_for(name: str, size: str, data: Path, scale: float) -> Inputs:
    return Inputs(data, scaled(CASES[name].rows, SIZES[size] * scale, least=4))


def digest_by_hand(case: Case, inputs: Inputs) -> int:
    return sum(map(case.digest, case.by_hand(inputs))) % MODULUS


@contextmanager
def live_strategies() -> Iterator[Strategies]:
    """A strategy for each number of replicas, started when it is first needed."""

    def start(replicas: int) -> Any:
        strategy = stack.enter_context(di.Strategy(replicas, WORKERS))
        probes.everywhere(probes.hide_warnings)
        return strategy

    probes.hide_warnings()
    with ExitStack() as stack:
        yield cache(start)


@contextmanager
def opened(
    case: Case, inputs: Inputs, way: str, strategies: Strategies
) -> Iterator[Callable[[Consumer], Loop]]:
    if way == BY_HAND:
        yield partial(loop_over, lambda: case.by_hand(inputs))
        return
    dataset = case.pipeline(inputs)
    if way == ONE_PROCESS:
        yield partial(loop_over, lambda: dataset)
        return
    replicas, consume_by = _DISTRIBUTED[way]
    with strategies(replicas).distribute_dataset(dataset) as dist:
        yield partial(consume_by, strategies(replicas), dist)


def render(results: Results) -> str:
    parts = [_METHOD]
    for size in SIZES:
        rows = {name: results[key] for name in CASES if (key := f"{name}/{size}") in results}
        lines = [
            [name, _count(row["rows"]), _count(row["steps"]), *(_cell(row, way) for way in WAYS)]
            for name, row in rows.items()
        ]
        slow = [sum(_speed(row, way) < _FLOOR for row in rows.values()) for way in WAYS[1:]]
        lines.append([f"Cases under {_FLOOR}x, of {len(rows)}", "", "", "", *slow])
        parts.append(markdown.table([f"{size.capitalize()} input", "rows", "steps", *WAYS], lines))
    mnist = results.get(f"{next(name for name in CASES if 'MNIST' in name)}/large")
    if mnist and (speed := _speed(mnist, ONE_PROCESS)):
        parts.append(
            f"In one process, shuffled 32-row batches take {markdown.times(1 / speed)} the time of NumPy "
            f"indexing by hand. The target is under 2x: {markdown.verdict(1 / speed < 2)}."
        )
    return "\n\n".join(parts)


def _time_cell(case: Case, inputs: Inputs, way: str, strategies: Strategies, expected: int) -> Any:
    try:
        with opened(case, inputs, way, strategies) as loop_with:
            seconds = epoch_seconds(loop_with(rows_in), _SAMPLE_SECONDS, _PATIENCE_SECONDS)
            # Last, since workers would read ahead during so slow an epoch.
            assert loop_with(case.digest)(1) % MODULUS == expected, f"{way} gives other values than the loop"
        return seconds
    except Exception:
        traceback.print_exc()
        return FAILED


def _speed(row: dict[str, Any], way: str) -> float:
    return 0 if FAILED in (row[way], row[BY_HAND]) else row[BY_HAND] / row[way]


def _count(count: Any) -> str:
    return count if count == FAILED else f"{count:,.0f}"


def _cell(row: dict[str, Any], way: str) -> str:
    if way == BY_HAND or not (speed := _speed(row, way)):
        return markdown.duration(row[way])
    return f"**{markdown.times(speed)}**" if speed < _FLOOR else markdown.times(speed)
