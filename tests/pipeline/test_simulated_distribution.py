"""The guarantees of distribution, on many topologies, without Ray."""

import json
from collections import Counter
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from block_sizes import odd_blocks, one_row_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import (
    FILE_STRIDE,
    batched_recipes,
    build,
    extend,
    fail_on_multiple,
    plain,
    read_numbers,
    recipes,
    rows_of,
    write_files,
)
from simulation import Simulation

import distinput as di
from distinput.pipeline.core import cursor
from distinput.pipeline.core.cursor import Pace

D = di.Dataset
topologies = st.tuples(st.integers(1, 5), st.integers(1, 5))
block_seeds = st.integers(0, 10**6)
on_topologies = pytest.mark.parametrize("topology", [(4, 2), (3, 3), (2, 5), (5, 3), (1, 4)], ids=str)


@pytest.fixture(scope="module")
def text_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("texts")


def joined(step):
    return np.concatenate([value for value in step.values if value is not None]).tolist()


def delivered(steps):
    return [value for step in steps for value in step.values]


def step_rows(step):
    return [row for value in step.values if value is not None for row in rows_of(value)]


class Counted:
    """A function that counts its calls for each argument."""

    def __init__(self, fn=lambda x: x):
        self.fn, self.calls = fn, Counter()

    def __call__(self, x):
        self.calls.update(np.ravel(x).tolist())
        return self.fn(x)


@given(batched_recipes(), topologies, st.sampled_from(["AUTO", "AUTO", "DATA"]), block_seeds)
@settings(max_examples=40)
def test_step_k_is_batch_k_of_one_process(text_folder, recipe, topology, policy, seed):
    dataset = build(recipe, text_folder).with_options(auto_shard_policy=policy)
    simulation = Simulation(dataset, *topology, seed)
    for epoch in range(2):
        expected = list(map(rows_of, dataset))
        with odd_blocks(seed):
            steps = list(simulation.steps(epoch=epoch))
        assert list(map(step_rows, steps)) == expected
        assert all(max(step.rows) - min(step.rows) <= 1 for step in steps)


@given(batched_recipes(), st.lists(topologies, min_size=2, max_size=2), block_seeds)
@settings(max_examples=40)
def test_any_step_resumes_on_any_topology_and_in_one_process(text_folder, recipe, two, seed):
    with odd_blocks(seed):
        steps = list(Simulation(build(recipe, text_folder), *two[0], seed).steps(epoch=1))
        for done in range(seed % 3, len(steps), max(1, len(steps) // 4)):
            expected, alone = list(map(step_rows, steps[done + 1 :])), iter(build(recipe, text_folder))
            rest = Simulation(build(recipe, text_folder), *two[1], seed).steps(steps[done].state)
            alone.load_state_dict(steps[done].state)
            assert list(map(step_rows, rest)) == list(map(rows_of, alone)) == expected


@given(batched_recipes(), topologies, block_seeds)
@settings(max_examples=25)
def test_a_resume_at_every_step_in_a_row_changes_nothing(text_folder, recipe, topology, seed):
    dataset, state = build(recipe, text_folder), None
    with odd_blocks(seed):
        for batch in islice(dataset, 12):
            step = next(Simulation(dataset, *topology, seed).steps(state))
            assert step_rows(step) == rows_of(batch)
            state = step.state


@given(st.integers(1, 4), st.lists(topologies, min_size=3, max_size=3), block_seeds)
@settings(max_examples=20)
def test_under_file_the_rest_arrives_once_on_other_topologies(text_folder, size, three, seed):
    def simulation(topology):
        dataset = read_numbers(write_files(text_folder, [9, 0, 30, 4, 12])).shuffle(5, 1).batch(size * 3)
        return Simulation(dataset.with_options(auto_shard_policy="FILE"), *topology)

    def numbers(steps):
        return sorted(row for step in steps for row in joined(step))

    with odd_blocks(seed):
        before = list(simulation(three[0]).steps())
        done = seed % len(before)
        between = list(simulation(three[1]).steps(before[done].state))[: 1 + seed % 4]
        after = list(simulation(three[2]).steps([before[done], *between][-1].state))
    assert numbers(before[: done + 1] + between + after) == numbers(before) and len(numbers(before)) == 55


@given(recipes(), st.integers(1, 9), topologies, block_seeds)
def test_a_failure_is_raised_after_the_same_steps(text_folder, recipe, size, topology, seed):
    def run():
        found = []
        try:
            found.extend(plain(step.values) for step in simulation.steps())
        except di.DataError:
            found.append("failed")
        return found

    dataset = build([*recipe, ("fail", 11), ("batch", size)], text_folder)
    simulation, numbers = Simulation(dataset, *topology), D(dataset.plan.input.input)
    expected = run()
    assert ("failed" in expected) == any(x % 11 == 0 for x in numbers)
    with odd_blocks(seed):
        assert run() == expected


@pytest.mark.parametrize("topology", [(1, 4), (2, 5), (2, 7)], ids=str)
@pytest.mark.parametrize("first", [0, 4])
def test_a_failure_before_a_workers_first_turn_is_raised(topology, first):
    """The worker that fails owns tasks that lie between the failure and that turn, and never runs them."""
    numbers = D.range(1, 200).filter(bool).map(partial(fail_on_multiple, 10 * first + 11))
    with one_row_blocks():
        simulation = Simulation(numbers.batch(10), *topology, budget=0)
        state = next(islice(simulation.steps(), first - 1, None)).state if first else None
        steps = simulation.steps(state)
        assert joined(next(steps)) == list(range(10 * first + 1, 10 * first + 11))
        with pytest.raises(di.DataError, match="bad example"):
            next(steps)


def test_a_checkpoint_just_after_a_restore_covers_the_batches_of_other_shards():
    simulation = Simulation(D.from_generator(lambda: range(20)).batch(2), 1, 4)
    with one_row_blocks():
        state = next(simulation.steps(next(simulation.steps()).state)).state
        assert np.concatenate(simulation.values(state)).tolist() == list(range(4, 20))


def halves(fn):
    return D.range(30).map(fn).batch(4), D.range(30, 60).map(fn).batch(4)


ONCE = {
    "map": lambda fn, files: D.range(60).shuffle().map(fn).skip(3).take(50).batch(8, True),
    "map, filter": lambda fn, files: D.range(60).map(fn).filter(bool).batch(8),
    "zip": lambda fn, files: D.zip(D.range(60).map(fn), D.range(99)).enumerate().batch(8),
    "batch, map": lambda fn, files: D.range(60).batch(8).map(fn),
    "batch, vectorized map": lambda fn, files: D.range(60).batch(8).map(fn, vectorized=True),
    "filtered batches": lambda fn, files: (
        D.range(60).batch(8).filter(lambda x: x > 3, vectorized=True).map(fn, vectorized=True)
    ),
    "joined batches": lambda fn, files: D.concatenate(*halves(fn)),
    "mixed batches": lambda fn, files: D.sample_from_datasets(halves(fn)),
    "cache": lambda fn, files: D.range(60).map(fn).cache().batch(8),
    "cached batches": lambda fn, files: D.range(60).map(fn).batch(8).cache(),
    "text": lambda fn, files: read_numbers(files).map(fn).shuffle(9).batch(8),
    "text, take": lambda fn, files: read_numbers(files).map(fn).take(50).batch(8),
    "generator": lambda fn, files: D.from_generator(lambda: range(60)).map(fn).batch(8),
    "load": lambda fn, files: D.list_files(files).map(fn).batch(2),
    "load, unbatch": lambda fn, files: D.list_files(files).map(fn).map(lambda _: [1, 2]).unbatch().batch(8),
    "filter": lambda fn, files: D.range(60).filter(fn).skip(2).batch(8, True),
    "filter, zip": lambda fn, files: D.zip(read_numbers(files).filter(fn), D.range(99)).batch(8),
    "in a generator": lambda fn, files: D.from_generator(lambda: map(fn, range(60))).batch(8),
    "flat_map": lambda fn, files: D.range(9).flat_map(lambda x: D.range(fn(x))).batch(8),
    "in a flat_map": lambda fn, files: (
        D.list_files(files).flat_map(lambda f: read_numbers(f).map(fn)).batch(8)
    ),
    "interleave": lambda fn, files: D.range(9).interleave(lambda x: D.range(fn(x)), 3).enumerate().batch(8),
    "window": lambda fn, files: D.range(60).map(fn).window(3, 1, drop_remainder=True).batch(8),
    "ignore_errors": lambda fn, files: D.range(60).map(fn).ignore_errors().batch(8),
    "buckets": lambda fn, files: (
        D.range(60).map(lambda x: [x]).bucket_by_sequence_length(lambda x: fn(x[0]), [9], [4, 4])
    ),
    "cache, repeat": lambda fn, files: D.range(60).map(fn).cache().shuffle().repeat(3).batch(8),
    "pack": lambda fn, files: D.range(60).map(fn).map(lambda x: [x, x]).pack(5).batch(4),
}


@on_topologies
@pytest.mark.parametrize("name", ONCE)
def test_a_function_runs_once_for_each_example(text_folder, name, topology):
    counted = Counted()
    simulation = Simulation(ONCE[name](counted, write_files(text_folder, [10] * 6)), *topology)
    counted.calls.clear()
    simulation.values()
    assert set(counted.calls.values()) == {1}


@given(recipes(seeded=True), st.integers(1, 4), topologies)
@settings(max_examples=40)
def test_workers_call_no_function_more_often_than_one_process(text_folder, recipe, at, topology):
    def calls_in(run):
        counted = Counted()
        dataset = extend(build(recipe[:at], text_folder).map(counted), tail, text_folder).batch(4)
        counted.calls.clear()
        run(dataset)
        return counted.calls.total()

    # These stop early or pass over elements that workers have computed ahead.
    ahead = any(step[0] == "cache" for step in recipe[at:])
    tail = [step for step in recipe[at:] if step[0] not in ("cycle", "take", "zip")]
    tail = [step for step in tail if not (ahead and step[0] in ("skip", "shard", "unbatch", "window"))]
    assert calls_in(lambda dataset: Simulation(dataset, *topology).values()) <= calls_in(list)


@on_topologies
def test_a_cache_outlasts_runs_that_are_left_early_and_a_restart(topology):
    counted = Counted()
    simulation = Simulation(D.range(400).map(counted).cache().batch(4), *topology)
    for steps in 3, 40, 10, None, None:
        with odd_blocks(1):
            counted.calls.clear()
            assert [x for step in islice(simulation.steps(), steps) for x in joined(step)] == list(
                range(4 * (steps or 100))
            )
    assert not counted.calls
    simulation.restart(1)
    assert np.concatenate(simulation.values()).tolist() == list(range(400))


@pytest.mark.parametrize("workers", [2, 5])
def test_parts_are_freed_as_the_epoch_goes_on(workers):
    dataset = (
        D.from_generator(lambda: (np.full(500, x) for x in range(3000))).filter(len).shuffle(20).batch(4)
    )
    simulation = Simulation(dataset, 2, workers, budget=50_000)
    with mock.patch.object(Pace, "count", lambda self, multiple=1: 4):
        held = [sum(map(len, simulation.memory.values())) for _ in simulation.steps()]
    assert len(held) == 750 and max(held) < 3000 * 4000 / 6


ENDLESS = {
    "text": lambda files: read_numbers(files).shuffle(8).repeat(),
    "listing": lambda files: D.list_files(files).shuffle().repeat().interleave(read_numbers, 2),
    "flat_map": lambda files: D.list_files(files).flat_map(read_numbers).repeat(),
    "cache": lambda files: read_numbers(files).cache().repeat(),
}


@on_topologies
@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_repeat_is_fair_and_fills_every_step(text_folder, name, topology):
    dataset = ENDLESS[name](write_files(text_folder, [30, 1, 0, 2, 7])).batch(40, drop_remainder=True)
    simulation = Simulation(dataset, *topology)
    steps = list(islice(simulation.steps(), 100))
    assert [sum(step.rows) for step in steps] == [40] * 100
    counts = Counter(x for step in steps for x in joined(step))
    assert len(counts) == 40 and set(counts.values()) <= ({99, 100, 101} if name == "listing" else {100})


@on_topologies
def test_an_endless_repeat_of_one_example_starves_no_shard(topology):
    dataset = D.range(6).map(abs).filter(lambda x: x == 4).repeat().batch(5)
    assert list(map(joined, islice(Simulation(dataset, *topology).steps(), 20))) == [[4] * 5] * 20


@on_topologies
def test_mixing_keeps_its_shares_on_every_replica(text_folder, topology):
    rare, common = (
        read_numbers(write_files(text_folder, [2])),
        read_numbers(write_files(text_folder, [0, 99])),
    )
    dataset = D.sample_from_datasets([rare.repeat(), common.repeat()], [1, 3], seed=1).batch(100)
    steps = list(islice(Simulation(dataset, *topology).steps(), 30))
    for values in zip(*(step.values for step in steps), strict=True):
        assert np.mean(np.concatenate(values) < FILE_STRIDE) == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("in_file", [False, True])
def test_a_restore_redoes_about_one_window(tmp_path, in_file):
    def count(rows):
        sizes.append(len(rows))
        return rows

    (tmp_path / "rows.txt").write_text("a line of 24 characters\n" * 10**5 if in_file else "")
    source, sizes = D.from_text(tmp_path) if in_file else D.range(10**5), []
    dataset = source.map(count, vectorized=True).filter(lambda x: x == x, vectorized=True)
    dataset = dataset.shuffle(1000).batch(400)
    with mock.patch.object(Pace, "count", lambda self, multiple=1: self._most // 256):
        state = next(islice(Simulation(dataset, 4, 4).steps(), 224, None)).state
        sizes.clear()
        assert sum(map(len, Simulation(dataset, 4, 4).values(state))) == 10_000
    assert sum(sizes) - 10_000 < 1000 + cursor._MERGED_ROWS


def test_a_checkpoint_of_many_files_and_shards_is_small(tmp_path):
    for number in range(2000):
        (tmp_path / f"part-{number:05}.txt").write_text("a\nb\n")
    for dataset in D.from_text(tmp_path), D.list_files(tmp_path).interleave(D.from_text, 4):
        step = next(islice(Simulation(dataset.shuffle(4).batch(4), 8, 16).steps(), 70, None))
        assert len(json.dumps(step.state)) < 5_000
