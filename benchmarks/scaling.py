"""The `scaling` section: what more workers gain. The function sleeps, so the machine's cores are no limit."""

import gzip
import time
from collections.abc import Iterator
from pathlib import Path

import distinput as di
from benchmarks.isolate import FAILED, isolated
from benchmarks.make_data import write_once
from benchmarks.markdown import number, times
from benchmarks.settings import REPLICAS, Settings
from benchmarks.timing import examples_per_second, on_driver

_SLEEP_SECONDS, _MANY_WORKERS, _BATCH = 0.004, 8, 64
_LINES_A_WORKER = 512  # so that an epoch would take as long with any number of workers

TITLE = f"Lines a second through a function that sleeps {1000 * _SLEEP_SECONDS:g} ms."
HEADER = ["Input", "1 worker", f"{_MANY_WORKERS} workers", "Gain"]
ROWS = {"many files": (32, "txt"), "one gzip file": (1, "txt.gz")}


def measure(settings: Settings, names: list[str]) -> Iterator[list[str]]:
    one, many = (isolated(rates_with, workers, names, settings) for workers in (1, _MANY_WORKERS))
    for name in names:
        slow, fast = (FAILED if rates == FAILED else rates[name] for rates in (one, many))
        yield [name, number(slow), number(fast), times(fast, slow)]


def rates_with(workers: int, names: list[str], settings: Settings) -> dict[str, float]:
    lines, rates = 32 * settings.scaled(workers * _LINES_A_WORKER // 32, least=1), {}
    with di.Strategy(REPLICAS, workers) as strategy:
        for name in names:
            files = _write_lines(settings.data / "scaling" / str(lines), lines, *ROWS[name])
            with strategy.distribute_dataset(di.Dataset.from_text(files).map(_nap).batch(_BATCH)) as dist:
                rates[name] = examples_per_second(on_driver(strategy, dist), lines)
    return rates


def _write_lines(folder: Path, lines: int, files: int, suffix: str) -> list[str]:
    text = b"".join(b"line %d\n" % line for line in range(lines // files))
    paths = [folder / f"{index}.{suffix}" for index in range(files)]
    for path in paths:
        write_once([path], lambda draft: draft.write_bytes(gzip.compress(text) if "gz" in suffix else text))
    return list(map(str, paths))


def _nap(line: str) -> int:
    time.sleep(_SLEEP_SECONDS)
    return len(line)
