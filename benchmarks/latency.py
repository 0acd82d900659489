"""The `latency` section: waiting, start-up, restarts, and what checkpoints and stats cost."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time, sleep
from typing import Any, NamedTuple

import ray

import distinput as di
from benchmarks import markdown, probes
from benchmarks.isolate import FAILED, isolated
from benchmarks.settings import Results, Settings, scaled
from benchmarks.timing import epoch_seconds, fill_sample, seconds_of
from benchmarks.ways import on_driver
from benchmarks.workloads import REPLICAS, WORKERS, Workload
from distinput.runtime.cluster import embedded

_SAMPLE_SECONDS = 1.0
_STATS_CALLS = 100
_SETTLE_SECONDS = 3.0
_RESTARTS = 1000
_TURNS = 10
_BRIEFEST = "steps"  # the one workload whose steps are so short that a Python call shows


class Check(NamedTuple):
    meaning: str
    limit: float | None
    show: Callable[[float], str]


CHECKS = {
    "wait": Check(
        "Share of its time that a consumer spends in `iter()` and `next()`, when it sleeps twice the "
        "pipeline's time for each step",
        0.01,
        markdown.percent,
    ),
    "wait after the first step": Check("The same, without the start of each epoch", 0.01, markdown.percent),
    "wait for a list": Check(
        "The same consumer over a list of the steps, which is what reading the clock costs",
        None,
        markdown.percent,
    ),
    "wait for the first step": Check("For each epoch, in the same runs", None, markdown.duration),
    "three-step epoch": Check("Its time, in round trips to an idle actor", 30, markdown.number),
    "first batch": Check(
        "From `Strategy()` to the first step, over the start-up of as many bare actors, each on a fresh Ray",
        1.5,
        markdown.times,
    ),
    "restart": Check(
        "Mean time for `MultiDeviceIterator.initialize(dataset)` and its first round, with nothing stale",
        0.02,
        markdown.duration,
    ),
    "state_dict": Check(
        "Time in a `state_dict()` at every step, over the time of as many epochs without it, taken by turns",
        0.05,
        markdown.percent,
    ),
    "state_dict, one call": Check("The mean, in the same runs", None, markdown.duration),
    "stats kept": Check(
        "Processor time in the stage clocks, the readers' timings and the gauges, in all processes, over the "
        "time that passed",
        0.02,
        markdown.percent,
    ),
    "stats read": Check(
        "Processor time for a `stats()`, in all processes, over one second", 0.02, markdown.percent
    ),
}


def measure(settings: Settings) -> Iterator[tuple[str, list[Any]]]:
    chosen = settings.chosen_cases(CHECKS)
    figures = defaultdict(list)
    for _ in settings.rounds(3):
        for row, figure in _round(settings, chosen):
            figures[row].append(figure)
            print(f"  {row}: {_summary(row, [figure])[0]}", flush=True)
            yield row, figures[row]


def render(results: Results) -> str:
    ordered = [row for check in CHECKS.values() for row in results if _check_of(row) is check]
    rows = [[row, *_summary(row, results[row])] for row in ordered]
    meanings = [f"- **{name}:** {check.meaning}." for name, check in CHECKS.items()]
    method = f"{WORKERS} workers feed {REPLICAS} replicas through the driver."
    header = ["", "Median", "Range over rounds", "Target", ""]
    return "\n\n".join([markdown.table(header, rows), method, "\n".join(meanings)])


def wait_shares(workload: Workload) -> dict[str, float]:
    with _distributed(workload.dataset()) as dist:
        loop = on_driver(None, dist)
        epochs, seconds = fill_sample(loop, _SAMPLE_SECONDS)
        pause = 2 * seconds / epochs / sum(1 for _ in dist)
        _wait_in_epoch(dist, pause)
        start = perf_counter()
        first, later = map(sum, zip(*(_wait_in_epoch(dist, pause) for _ in range(epochs)), strict=True))
        seconds = perf_counter() - start
        figures = {
            "wait": (first + later) / seconds,
            "wait after the first step": later / (seconds - first),
            "wait for the first step": first / epochs,
        }
        if workload.name == _BRIEFEST:
            steps, start = list(dist) * epochs, perf_counter()
            figures["wait for a list"] = _wait_in_epoch(steps, pause)[1] / (perf_counter() - start)
        return figures


def three_step_epoch() -> float:
    with _distributed(di.Dataset.range(3 * 128).batch(128)) as dist:
        [actor] = _start_bare_actors(1)
        call = epoch_seconds(lambda calls: sum(ray.get(actor.ping.remote()) for _ in range(calls)))
        return epoch_seconds(on_driver(None, dist)) / call


def start_up_seconds(bare: bool, prestarted: bool) -> float:
    """On a Ray of its own, since whoever goes first would get the processes that Ray has prestarted."""
    embedded.acquire()
    _held = _start_bare_actors(0 if prestarted else min(os.cpu_count() or 1, 8))
    dataset, _ = di.Dataset.range(1 << 18).batch(128), di.Strategy  # Imports are not start-up.
    sleep(_SETTLE_SECONDS)
    start = perf_counter()
    if bare:
        _actors = _start_bare_actors(2 * WORKERS)  # Each worker has a buffer.
        return perf_counter() - start
    with _distributed(dataset) as dist:
        steps = iter(dist)
        next(steps)
        return perf_counter() - start


def restart_seconds(restarts: int) -> float:
    seconds = []
    with di.MultiDeviceIterator(di.Dataset.range(-100, 0), ["/cpu:1", "/cpu:2"]) as iterator:
        iterator.get_next()
        for restart in range(restarts):
            first, start = 100 * restart, perf_counter()
            iterator.initialize(di.Dataset.range(first, first + 100))
            elements = iterator.get_next()
            seconds.append(perf_counter() - start)
            for _ in range(restart % 5):  # Leave each dataset at another point.
                elements += iterator.get_next()
            assert elements == list(range(first, first + len(elements))), f"stale elements: {elements}"
    return statistics.mean(seconds)


def checkpoint_cost(workload: Workload) -> dict[str, float]:
    """The calls are timed, since whole epochs differ by more than they cost."""
    with _distributed(workload.dataset()) as dist:
        epochs, _ = fill_sample(on_driver(None, dist), _SAMPLE_SECONDS)
        plain, calls, spent, run = 0.0, 0, 0.0, math.ceil(epochs / _TURNS)
        for _ in range(min(epochs, _TURNS)):  # by turns, since the machine's speed drifts
            plain += seconds_of(on_driver(None, dist), run)
            for _ in range(run):
                for _ in dist:
                    start, ready = perf_counter(), perf_counter()
                    dist.state_dict()
                    spent += perf_counter() - ready - (ready - start)  # less the cost of reading the clock
                    calls += 1
        return {"state_dict": spent / plain, "state_dict, one call": spent / calls}


def stats_kept(workload: Workload) -> float:
    with _distributed(workload.dataset()) as dist:
        loop = on_driver(None, dist)
        epochs, _ = fill_sample(loop, _SAMPLE_SECONDS)
        before, seconds = sum(probes.everywhere(probes.stats_seconds)), seconds_of(loop, epochs)
        return (sum(probes.everywhere(probes.stats_seconds)) - before) / seconds


def stats_read() -> float:
    with _distributed(di.Dataset.range(1 << 18).map(abs).batch(128)) as dist:
        steps = iter(dist)
        next(steps)
        sleep(_SETTLE_SECONDS)
        before = sum(probes.everywhere(process_time))
        for _ in range(_STATS_CALLS):
            dist.stats()
        return (sum(probes.everywhere(process_time)) - before) / _STATS_CALLS


def _round(settings: Settings, chosen: list[str]) -> Iterator[tuple[str, Any]]:
    workloads = [Workload(name, settings.data, settings.scale) for name in settings.workloads]
    for check in chosen:
        if check == "three-step epoch":
            yield check, isolated(three_step_epoch)
        elif check == "restart":
            restarts = scaled(_RESTARTS, settings.scale, least=10)
            yield f"{check}: {restarts:,} times", isolated(restart_seconds, restarts)
        elif check == "first batch":
            for prestarted in (True, False):
                ours, bare = (isolated(start_up_seconds, bare, prestarted) for bare in (False, True))
                row = f"{check}: Ray's prestarted processes {'free' if prestarted else 'taken'}"
                yield row, FAILED if FAILED in (ours, bare) else ours / bare
        elif check in ("wait", "state_dict"):
            for workload in workloads:
                figures = isolated(wait_shares if check == "wait" else checkpoint_cost, workload)
                for name, figure in ({check: FAILED} if figures == FAILED else figures).items():
                    yield f"{name}: {workload.name}", figure
        elif check == "stats kept":
            yield from ((f"{check}: {each.name}", isolated(stats_kept, each)) for each in workloads)
        elif check == "stats read":
            yield check, isolated(stats_read)


def _check_of(row: str) -> Check:
    return CHECKS[row.partition(":")[0]]


def _summary(row: str, figures: list[Any]) -> list[str]:
    _, limit, show = _check_of(row)
    target = "none" if limit is None else f"under {show(limit)}"
    if FAILED in figures:
        return [FAILED, "", target, markdown.verdict(False)]
    median, spread = statistics.median(figures), f"{show(min(figures))} to {show(max(figures))}"
    return [show(median), spread, target, "" if limit is None else markdown.verdict(median < limit)]


@contextmanager
def _distributed(dataset: di.Dataset) -> Iterator[Any]:
    with di.Strategy(REPLICAS, WORKERS) as strategy:
        yield strategy.distribute_dataset(dataset)


def _start_bare_actors(count: int) -> list[Any]:
    @ray.remote(num_cpus=0)
    class Bare:  # Local, so that it is pickled whole and its process imports nothing of ours.
        def ping(self) -> int:
            return 0

    actors = [Bare.remote() for _ in range(count)]  # type: ignore[attr-defined]
    ray.get([actor.ping.remote() for actor in actors])
    return actors


def _wait_in_epoch(dist: Iterable[Any], pause: float) -> tuple[float, float]:
    """For the first step, and for all the rest."""
    first, waited, owed, asked = 0.0, 0.0, 0.0, perf_counter()
    for _ in dist:
        arrived = perf_counter()
        waited += arrived - asked
        first = first or waited
        owed += pause
        if owed > 0:  # `sleep` overshoots, so later steps make up for it.
            sleep(owed)
        asked = perf_counter()
        owed -= asked - arrived
    return first, waited - first + perf_counter() - asked
