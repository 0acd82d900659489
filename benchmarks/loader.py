"""The `loader` section: one training script under torch's `DataLoader` and under distinput's."""

import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.isolate import FAILED, isolated
from benchmarks.make_data import make_data
from benchmarks.markdown import number, times
from benchmarks.peers import LOADER_OPTIONS, augment_by_pillow
from benchmarks.settings import WORKERS, Settings
from benchmarks.timing import examples_per_second, loop_over
from benchmarks.workloads import SIDE, Workload

_BATCH, _SETTLE_SECONDS = 32, 2
_SAMPLES = {"JPEG samples": 2048, "small samples": 60_000, "large samples": 4096}
_START, _MEMORY = "seconds to the first batch", "megabytes in all processes"

TITLE = f"`DataLoader` with {WORKERS} persistent workers and batches of {_BATCH}. Rates are samples a second."
HEADER = ["", "torch", "distinput", "Ratio"]
ROWS = [*_SAMPLES, _START, _MEMORY]


class Samples:
    """A map-style dataset of a tensor and a label: 128 bytes, 600 kB, or a photo's crop as floats."""

    def __init__(self, kind: str, settings: Settings):
        self._kind, self._length = kind, settings.scaled(_SAMPLES[kind])
        self._photos = Workload("cloud-objects", settings).objects() if kind == "JPEG samples" else []
        self._vectors = np.ones((self._length, 32), np.float32)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import torch

        if self._kind == "small samples":
            sample = torch.from_numpy(self._vectors[index])
        elif self._kind == "large samples":
            sample = torch.full((3, SIDE, SIDE), float(index))
        else:
            sample = torch.from_numpy(augment_by_pillow(self._photos[index].read_bytes())).movedim(2, 0) / 255
        return sample, index % 10


def measure(settings: Settings, names: list[str]) -> Iterator[list[str]]:
    make_data(Workload("cloud-objects", settings))
    sides = [
        isolated(figures_of, module, names, settings) for module in ("torch.utils.data", "distinput.torch")
    ]
    for name in names:
        theirs, ours = (FAILED if side == FAILED else side[name] for side in sides)
        yield [name, number(theirs), number(ours), times(ours, theirs)]


def figures_of(module: str, names: list[str], settings: Settings) -> dict[str, float]:
    """Start-up counts from the launch of this process, and so includes the imports."""
    import psutil

    def loader_of(kind: str) -> Any:
        return import_module(module).DataLoader(
            Samples(kind, settings), _BATCH, shuffle=True, **LOADER_OPTIONS
        )

    process, loader = psutil.Process(), loader_of("JPEG samples")
    next(batches := iter(loader))
    figures = {_START: time.time() - process.create_time()}
    time.sleep(_SETTLE_SECONDS)  # The buffers fill, as they would behind a slower model.
    family = [process, *process.children(recursive=True)]
    figures[_MEMORY] = sum(each.memory_full_info().pss for each in family) / 1e6
    del batches
    for kind in filter(_SAMPLES.__contains__, names):
        loader = loader_of(kind)
        loop = loop_over(loader.__iter__, lambda batch: len(batch[1]))
        figures[kind] = examples_per_second(loop, len(loader.dataset))
        del loop
    return figures
