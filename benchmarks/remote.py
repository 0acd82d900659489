"""The `remote` section: reading record files from the slow store, with no function after them."""

from collections.abc import Iterator
from pathlib import Path

import distinput as di
from benchmarks.isolate import FAILED, isolated
from benchmarks.make_data import make_data, make_documents
from benchmarks.markdown import number
from benchmarks.settings import REPLICAS, WORKERS, Settings
from benchmarks.slow_store import slow_store
from benchmarks.timing import epoch_seconds, loop_over, on_driver
from benchmarks.workloads import Workload, url_of

TITLE = "Megabytes of the files a second, from a local disk and from the slow store."
HEADER = ["Format", "Megabytes", "Local, one process", "Remote, one process", f"Remote, {WORKERS} workers"]
ROWS = {"tar": di.Dataset.from_tar, "jsonl.zst": di.Dataset.from_jsonl, "tfrecord": di.Dataset.from_tfrecord}

_BATCH = 128


def measure(settings: Settings, names: list[str]) -> Iterator[list[str]]:
    images = Workload("images", settings)
    for name in names:
        if name == "jsonl.zst":
            files = make_documents(images.folder, settings.scaled(8192))
        else:
            make_data(images)
            files = images.files(name)
        megabytes = sum(Path(file).stat().st_size for file in files) / 1e6
        with slow_store(images.folder):
            seconds = isolated(epoch_times, name, files)
        rates = [FAILED] * 3 if seconds == FAILED else [megabytes / each for each in seconds]
        yield [name, *map(number, [megabytes, *rates])]


def epoch_times(name: str, files: list[str]) -> list[float]:
    local, remote = (ROWS[name](each).batch(_BATCH) for each in (files, list(map(url_of, files))))
    seconds = [epoch_seconds(loop_over(dataset.__iter__)) for dataset in (local, remote)]
    with di.Strategy(REPLICAS, WORKERS) as strategy:
        return [*seconds, epoch_seconds(on_driver(strategy, strategy.distribute_dataset(remote)))]
