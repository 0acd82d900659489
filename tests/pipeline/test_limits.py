"""Blocks that are computed a part at a time: the same elements, no work twice, and bounds that hold."""

import random
import threading
import tracemalloc
import weakref
from collections import Counter, UserDict
from dataclasses import dataclass
from itertools import islice
from unittest import mock

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import batched_recipes, build, extend, plain, recipes

import distinput as di
from distinput.pipeline.core import cursor, limit
from distinput.pipeline.core.batches import Batched, Stacked
from distinput.pipeline.core.blocks import advanced
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.memory import compacted, size_of, size_of_all
from distinput.pipeline.core.meter import Cancelled, Meter
from distinput.pipeline.core.node import Context

D = di.Dataset
MB = 1 << 20


def tight_limits(seed):
    """Large blocks, which are stopped after a few elements."""
    chance = random.Random(seed)
    return mock.patch.multiple(
        cursor.Pace,
        count=lambda self, multiple=1: multiple * chance.choice([5, 1000]),
        limit=property(lambda self: Limit(chance.choice([0, 1, 1]), chance.choice([1, 100, 400, MB]))),
    )


@settings(max_examples=120, deadline=None, derandomize=True)
@given(recipes(seeded=True) | batched_recipes(seeded=True), st.integers(0, 99))
def test_limits_change_no_element_and_repeat_no_call(tmp_path_factory, recipe, seed):
    def run():
        calls = Counter()
        folder = tmp_path_factory.getbasetemp()
        counted = build(recipe[:1], folder).map(lambda x: calls.update([int(x)]) or x)
        dataset = extend(counted, recipe[1:], folder)
        calls.clear()
        return plain(list(dataset)), calls

    expected, expected_calls = run()
    with tight_limits(seed), mock.patch.object(limit, "_LOOK_SECONDS", 0):
        found, calls = run()
    assert found == expected
    if not {"take", "cycle", "zip"} & {step[0] for step in recipe}:  # Those leave some input unused.
        assert calls == expected_calls


class Growing:
    """Small rows, and then large ones."""

    def __init__(self, large):
        self._large = large

    def __len__(self):
        return 5400

    def __getitem__(self, row):
        return self._large(MB // 4 if row >= 5000 else 8)


class GrowingTogether(Growing):
    def __getitems__(self, rows):
        return [self[row] for row in rows]


@dataclass
class Holder:
    data: bytes


LARGE = {
    "bytes": bytes,
    "array": lambda size: np.ones(size, np.uint8),
    "list": lambda size: [0] * (size // 8),
    "dict": lambda size: {"label": 1, "data": (bytes(size), 2)},
    "mapping": lambda size: UserDict(data=bytes(size)),
    "dataclass": lambda size: Holder(bytes(size)),
}
SOURCES = {
    "map": lambda rows: D.range(len(rows)).map(rows.__getitem__),
    "threads": lambda rows: D.range(len(rows)).map(rows.__getitem__, 3),
    "sequence": D.from_sequence,
    "together": lambda rows: D.from_sequence(GrowingTogether(bytes)),
    "generator": lambda rows: D.from_generator(lambda: map(rows.__getitem__, range(len(rows)))),
    "zip": lambda rows: D.zip(D.range(len(rows)), D.from_sequence(rows)),
    "mix": lambda rows: D.sample_from_datasets([D.from_sequence(rows), D.from_sequence(Growing(bytes))]),
    "batch": lambda rows: D.from_sequence(rows).batch(4),
    "collate": lambda rows: D.from_sequence(rows).batch(4, collate_fn=list),
    "inside": lambda rows: D.from_sequence(rows).map(len),
}


@pytest.mark.parametrize(
    ("source", "large"), [(source, "bytes") for source in SOURCES] + [("map", large) for large in LARGE]
)
def test_rows_that_grow_are_not_computed_by_the_thousand(source, large):
    dataset = SOURCES[source](Growing(LARGE[large]))
    tracemalloc.start()
    try:
        assert sum(1 for _ in dataset) >= 1350
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 60 * MB  # of 100


def test_rows_that_turn_slow_are_delivered_as_they_are_made():
    made, now = [], [0.0]

    def load(row):
        made.append(row)
        now[0] += 1 if row >= 5000 else 1e-7
        return row

    with (
        mock.patch("distinput.pipeline.core.limit.perf_counter", lambda: now[0]),
        mock.patch("distinput.pipeline.core.calls.perf_counter", lambda: now[0]),
    ):
        for batch in D.range(5100).map(load).map(abs).batch(4):
            assert len(made) <= max(batch[-1], 5000) + 8
    assert made == list(range(5100))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_block_may_be_stopped_a_thousand_times(mixed):
    dataset = D.range(1200).map(abs)
    dataset = D.sample_from_datasets([dataset.take(600), dataset.map(abs).skip(600)]) if mixed else dataset
    reader = cursor.Cursor(dataset.plan, Context(Meter()))
    rest, rounds = reader.take(reader.fill(1200)), 0
    while rest:
        head, rest = advanced(rest, Limit(nbytes=1))
        rounds += 1
    assert rounds > 1000 and head.origins.resolved.positions[-1] in (599, 1199)


def test_advanced_batches_are_still_gathered_at_one_stroke():
    dataset = D.from_tensor_slices(np.zeros((4000, 100))).batch(4)
    [(_, block)] = dataset.plan.run(Context(Meter()), None)
    block, count = block.advance(Limit(nbytes=100_000))
    assert isinstance(block, Batched) and 10 < count < 32
    assert isinstance(block.take(slice(0, count, 2)).force(), Stacked)


def test_sizes_of_tensors_and_images():
    torch, image = pytest.importorskip("torch"), pytest.importorskip("PIL.Image")
    cycle = Holder(None)
    cycle.data = [cycle, bytes(MB // 2)]
    for value in (
        torch.zeros(MB // 4),
        image.new("RGBA", (512, 512)),
        [np.zeros(MB // 16)] * 2,
        [[1.5] * 1024] * 32,
        bytearray(MB),
        cycle,
    ):
        assert MB / 2 < size_of(value) < 2 * MB
        assert 5 * MB < size_of_all([{"x": value, "y": 1}] * 10) < 20 * MB
    assert size_of_all([b""] * 31 + [bytes(MB)] + [b""] * 30) > MB


@pytest.mark.parametrize("threads", [1, 3])
def test_a_cancelled_run_stops_within_its_block(threads):
    meter, calls = Meter(), []

    def load(row):
        calls.append(row)
        if row == 100:
            meter.cancel()
        threading.Event().wait(0.001 * (row >= 100))

    [(_, block)] = D.range(10_000).map(load, threads).plan.run(Context(meter), None)
    with pytest.raises(Cancelled):
        block.force()
    assert len(calls) < 5000


def test_a_mix_of_many_text_sources_shares_one_budget_for_reading(tmp_path):
    (path := tmp_path / "lines.txt").write_text(("word " * 20 + "\n") * 20_000)
    batches = iter(D.sample_from_datasets([D.from_text(path) for _ in range(200)], seed=0).batch(256))
    before = psutil.Process().memory_info().rss
    assert sum(map(len, islice(batches, 8))) == 2048
    assert psutil.Process().memory_info().rss - before < 100 << 20  # The sources hold 400 MB.


@pytest.mark.parametrize("wrap", [lambda crop: crop, lambda crop: (crop, 1), lambda crop: {"crop": crop}])
@pytest.mark.parametrize("threads", [1, 2])
def test_crops_that_wait_for_their_batch_do_not_hold_their_whole_images(wrap, threads):
    images, most = weakref.WeakValueDictionary(), []

    def crop(number):
        images[number] = image = np.arange(400).reshape(20, 20) + number
        most.append(len(images))
        return wrap(image[2:6, 3:8])

    with mock.patch.object(limit, "_LOOK_SECONDS", 0):
        found = plain(list(D.range(64).map(crop, num_parallel_calls=threads).batch(32)))
    assert max(most) <= threads
    assert found == plain(list(D.from_tensor_slices(np.arange(64)).map(crop).cache().batch(32)))


def test_a_function_gets_a_crop_as_it_was_made():
    crops = D.range(8).map(lambda number: np.zeros((20, 20))[2:6, 3:8])
    with mock.patch.object(limit, "_LOOK_SECONDS", 0):
        [strides] = crops.map(lambda crop: crop.strides[0]).batch(8)
        [collated] = crops.batch(8, collate_fn=lambda rows: [row.strides[0] for row in rows])
    assert list(strides) == list(collated) == [160] * 8


def test_a_view_of_an_array_that_is_kept_anyway_is_not_copied():
    kept = np.zeros((100, 100))
    assert compacted(view := kept[3]) is view
