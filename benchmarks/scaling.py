"""The `scaling` section: the driver's work and the messages, as replicas are added."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from time import process_time
from typing import Any

import distinput as di
from benchmarks import markdown, probes, ways
from benchmarks.isolate import FAILED, isolated
from benchmarks.settings import Results, Settings, scaled
from benchmarks.timing import Loop, fill_sample
from benchmarks.workloads import WORKERS

_WAYS = {"driver": ways.on_driver, "streams": ways.run_over_streams}
_LENGTHS = ("known", "unknown")
_STEPS, _ROWS_PER_REPLICA, _MAX_WORKERS = 2048, 32, 8
_SAMPLE_SECONDS = 1.0
_FLAT = 1.25  # the most that the driver's CPU time may grow, and still count as flat
_METHOD = f"""\
Each replica gets {_ROWS_PER_REPLICA} integers a step. A filter makes the length unknown, so that workers \
must agree on each step by all-reduce. Driver CPU covers all the threads of its process. Messages are \
actor calls, counted where they are sent, in every process; transfers by the object store are not among \
them. Growth is for each replica and step, over the first row: the target is at most {_FLAT}x for CPU and \
1x for messages."""


def measure(settings: Settings) -> Iterator[tuple[str, Any]]:
    steps = scaled(_STEPS, settings.scale, least=8)
    for replicas in settings.replicas:
        for workers in sorted({WORKERS, min(replicas, _MAX_WORKERS)}):
            costs = isolated(costs_on, replicas, workers, steps, len(settings.rounds(3)))
            print(f"  {replicas} replicas, {workers} workers", flush=True)
            yield f"{replicas}/{workers}", costs


def costs_on(replicas: int, workers: int, steps: int, rounds: int) -> dict[str, Any]:
    batch, costs = _ROWS_PER_REPLICA * replicas, {}
    numbers = di.Dataset.range(steps * batch)
    sources = {"known": numbers, "unknown": numbers.filter(lambda rows: rows >= 0, vectorized=True)}
    with di.Strategy(replicas, workers) as strategy:
        for way, length in product(_WAYS, _LENGTHS):
            with strategy.distribute_dataset(sources[length].batch(batch)) as dist:
                loop = _WAYS[way](strategy, dist)
                epochs, _ = fill_sample(loop, _SAMPLE_SECONDS)
                samples = sorted(
                    (_sample(loop, epochs, steps) for _ in range(rounds)), key=lambda s: s["cpu"]
                )
                costs[f"{way}/{length}"] = samples[rounds // 2]
    return costs


def render(results: Results) -> str:
    topologies = sorted(tuple(map(int, row.split("/"))) for row in results)
    header = [
        "Replicas",
        "Workers",
        "Driver CPU for a replica and step",
        "Growth",
        "Messages a step",
        "Growth",
    ]
    parts = [_METHOD]
    for way, length in product(_WAYS, _LENGTHS):
        rows: list[list[Any]] = []
        first = None
        for replicas, workers in topologies:
            if (costs := results[f"{replicas}/{workers}"]) == FAILED:
                rows.append([replicas, workers, FAILED, "", "", "", ""])
                continue
            cost = costs[f"{way}/{length}"]
            calls = Counter(cost["calls"])
            cpu, messages = cost["cpu"] / replicas, calls.total() / replicas
            first = first or (cpu, messages)
            methods = ", ".join(
                f"`{name}` {count / calls.total():.0%}" for name, count in calls.most_common()
            )
            cpu_cells = markdown.duration(cpu), _growth(cpu / first[0], _FLAT)
            message_cells = markdown.number(calls.total()), _growth(messages / first[1], 1)
            rows.append([replicas, workers, *cpu_cells, *message_cells, methods])
        parts += [
            f"Through the {way}, with the length {length}:",
            markdown.table([*header, "By method"], rows),
        ]
    return "\n\n".join(parts)


def _sample(loop: Loop, epochs: int, steps: int) -> dict[str, Any]:
    """CPU seconds and calls, for each step."""
    before, start = _all_calls(), process_time()
    loop(epochs)
    cpu, calls = process_time() - start, _all_calls() - before
    return {"cpu": cpu / epochs / steps, "calls": {name: n / epochs / steps for name, n in calls.items()}}


def _all_calls() -> Counter[str]:
    return sum(probes.everywhere(probes.calls_sent), Counter())


def _growth(ratio: float, limit: float) -> str:
    return f"{markdown.times(ratio)}, {markdown.verdict(ratio <= limit)}"
