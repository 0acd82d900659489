"""On real actors, any pipeline gives the batches of one process on any topology, past a resume and a kill."""

import os
import random
import time
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import batched_recipes, build, rows_of
from support import Tally, kill, numbers, rows, write_numbers

import distinput as di

D = di.Dataset
TOPOLOGIES = [(4, 2), (2, 3), (3, 2)]
LONG_PASS = int(os.environ.get("DISTINPUT_LONG_PASS", 0))  # how many pipelines, drawn afresh


@pytest.fixture(scope="module")
def resilient(ray_session):
    live = {each: di.Strategy(*each, timeout=60, buffer_bytes=4000, max_restarts=-1) for each in TOPOLOGIES}
    yield live
    for strategy in live.values():
        strategy.close()


def read(steps, count=None):
    return [[row for value in step.values for row in rows_of(value)] for step in islice(steps, count)]


@given(batched_recipes(), st.permutations(TOPOLOGIES), st.integers(0, 6), st.integers(0, 11))
@settings(max_examples=LONG_PASS or 12, derandomize=not LONG_PASS)
def test_random_pipelines_equal_one_process(resilient, tmp_path_factory, recipe, order, done, victim):
    dataset = build(recipe, tmp_path_factory.getbasetemp())
    expected, first, second = list(map(rows_of, dataset)), resilient[order[0]], resilient[order[1]]
    with first.distribute_dataset(dataset) as dist:
        got = read(dist, done := min(done, len(expected)))
        state = dist.state_dict()
    with second.distribute_dataset(build(recipe, tmp_path_factory.getbasetemp())) as dist:
        dist.load_state_dict(state)
        got += read(steps := iter(dist), 1)
        if victim < 3:
            kill(second, *[("worker", 0), ("worker", 1), ("buffer", 0)][victim])
        assert got + read(steps) == expected


def test_random_and_stateful_code_loses_and_repeats_nothing(strategies):
    def shuffled():
        return random.SystemRandom().sample(range(600), 600)

    dataset = D.from_generator(shuffled).filter(lambda x: x % 2 or os.urandom(1)[0] < 128).batch(16)
    counts = Counter(rows(strategies(2, 3).distribute_dataset(dataset)))
    assert set(counts.values()) == {1} and set(range(1, 600, 2)) < set(counts) and len(counts) < 560


def test_functions_after_one_generator_run_on_every_worker(strategies):
    def slow(_):
        time.sleep(0.002)
        return [os.getpid()] * 3

    dataset = D.from_generator(lambda: range(900)).map(slow).pack(3).batch(10)
    steps = strategies(2, 3).distribute_dataset(dataset)
    shares = Counter(pack[0] for step in steps for value in step.values for pack in value["values"].tolist())
    assert len(shares) == 3 and min(shares.values()) > 150


def test_a_cache_is_filled_once_for_all_workers_and_epochs(strategies, tmp_path):
    tally = Tally(tmp_path / "calls")
    dataset = numbers(write_numbers(tmp_path, [150, 3, 47])).map(tally).cache().shuffle().batch(10)
    with strategies(2, 3).distribute_dataset(dataset) as dist:
        for _ in range(3):
            assert sorted(rows(dist)) == list(range(200))
    assert sorted(tally.calls) == list(range(200))


def test_leaving_epochs_early_blocks_no_worker(resilient):
    dataset = D.from_generator(lambda: map(np.ones, [300] * 10**6)).filter(len).shuffle(8).batch(4)
    with resilient[2, 3].distribute_dataset(dataset) as dist:
        assert [len(list(islice(dist, steps))) for steps in (0, 1, 30, 2, 9)] == [0, 1, 30, 2, 9]
