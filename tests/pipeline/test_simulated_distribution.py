"""The guarantees of distribution, on many topologies, without Ray."""

import json
from collections import Counter
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from block_sizes import odd_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import (
    FILE_STRIDE,
    batched_recipes,
    build,
    examples,
    extend,
    plain,
    read_numbers,
    recipes,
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


class Counted:
    """A function that counts its calls for each argument."""

    def __init__(self, fn=lambda x: x):
        self.fn, self.calls = fn, Counter()

    def __call__(self, x):
        self.calls.update(np.ravel(x).tolist())
        return self.fn(x)


@given(batched_recipes(), topologies, st.sampled_from(["AUTO", "AUTO", "DATA"]), block_seeds)
@settings(max_examples=40)
def test_every_example_arrives_once(text_folder, recipe, topology, policy, seed):
    dataset = build(recipe, text_folder).with_options(auto_shard_policy=policy)
    simulation = Simulation(dataset, *topology)
    for epoch in range(2):
        expected = delivered(simulation.steps(epoch=epoch))
        with odd_blocks(seed):
            assert plain(delivered(simulation.steps(epoch=epoch))) == plain(expected)
        assert examples(recipe, expected) == examples(recipe, dataset)


@given(recipes(), st.integers(1, 12), topologies, st.sampled_from(["AUTO", "DATA"]), block_seeds)
def test_a_step_holds_one_batch(text_folder, recipe, size, topology, policy, seed):
    dataset = build(recipe, text_folder).batch(size).with_options(auto_shard_policy=policy)
    simulation = Simulation(dataset, *topology)
    with odd_blocks(seed):
        steps = list(simulation.steps())
    for step in steps:
        assert sum(step.rows) <= size
        if step.all_shards_go_on or simulation.method.one_sequence:
            assert max(step.rows) - min(step.rows) <= 1
            assert sum(step.rows) == size or step is steps[-1]
    if policy == "DATA" or simulation.method.one_sequence:
        assert list(map(joined, steps)) == [batch.tolist() for batch in dataset]


@on_topologies
@pytest.mark.parametrize("source", [D.range(50), D.from_sequence(list(range(50)))], ids=["range", "sequence"])
def test_an_indexable_source_keeps_the_one_process_order(source, topology):
    dataset = source.shuffle(16, 1).map(abs).random_map(lambda x, rng: x + rng.random(), 2).repeat(2).batch(7)
    assert list(map(joined, Simulation(dataset, *topology).steps())) == [b.tolist() for b in dataset]


@given(batched_recipes(), topologies, block_seeds, st.randoms(use_true_random=True))
@settings(max_examples=40)
def test_any_step_resumes_exactly_on_the_same_topology(text_folder, recipe, topology, seed, chance):
    with odd_blocks(seed):
        steps = list(Simulation(build(recipe, text_folder), *topology).steps(epoch=1))
        for done in chance.sample(range(len(steps)), min(len(steps), 8)):
            rest = Simulation(build(recipe, text_folder), *topology).steps(steps[done].state)
            assert plain(delivered(rest)) == plain(delivered(steps[done + 1 :]))


@given(batched_recipes(), st.lists(topologies, min_size=3, max_size=3), block_seeds)
@settings(max_examples=40)
def test_the_rest_arrives_once_on_other_topologies(text_folder, recipe, three, seed):
    datasets = [build(recipe, text_folder) for _ in three]
    first, second, third = (
        Simulation(each, *topology) for each, topology in zip(datasets, three, strict=True)
    )
    with odd_blocks(seed):
        expected, before = examples(recipe, datasets[0]), list(first.steps())
        for done in range(seed % 3, len(before), max(1, len(before) // 6)):
            between = list(second.steps(before[done].state))
            assert examples(recipe, delivered(before[: done + 1] + between)) == expected
            if between := between[: 1 + seed % 4]:
                after = list(third.steps(between[-1].state))
                assert examples(recipe, delivered(before[: done + 1] + between + after)) == expected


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


def test_a_checkpoint_just_after_a_restore_covers_the_batches_of_other_shards():
    simulation = Simulation(D.from_generator(lambda: range(20)).batch(2), 1, 4)
    with (
        mock.patch.object(Pace, "count", lambda self, multiple=1: 1),
        mock.patch.object(cursor, "_MERGE_SECONDS", 0),
    ):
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
def test_work_that_is_repeated_is_explained(text_folder, recipe, at, topology):
    def calls_in(run):
        counted = Counted()
        dataset = extend(build(recipe[:at], text_folder).map(counted), tail, text_folder).batch(4)
        counted.calls.clear()
        return run(dataset), counted.calls.total()

    def distribute(dataset):
        (simulation := Simulation(dataset, *topology)).values()
        return simulation.explanation

    # These stop early, so how far they read ahead follows the block sizes.
    tail = [step for step in recipe[at:] if step[0] not in ("cycle", "take", "zip")]
    (_, alone), (explanation, calls) = calls_in(list), calls_in(distribute)
    assert calls <= alone or "Every worker runs all of map(Counted)" in explanation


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
    assert "Every worker" not in simulation.explanation
    assert [sum(step.rows) for step in steps] == [40] * 100
    counts = Counter(x for step in steps for x in joined(step))
    assert len(counts) == 40 and min(counts.values()) > 65 and max(counts.values()) < 135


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


@on_topologies
def test_listed_files_that_are_loaded_whole_are_shared_by_size(text_folder, topology):
    def load(path):
        return np.loadtxt(path, np.int64, ndmin=1)

    for sizes in [0, 120, *[4] * 30, 120], [0, 180, 180]:
        files = write_files(text_folder, sizes)[1:]
        steps = list(Simulation(D.list_files(files).map(load).unbatch().batch(12), *topology).steps())
        assert sum(sum(step.rows) for step in steps) == 360
        assert len(steps) <= (52 if len(sizes) > 3 else 30)


@pytest.mark.parametrize("in_file", [False, True])
def test_a_restore_redoes_about_one_window(tmp_path, in_file):
    def count(rows):
        sizes.append(len(rows))
        return rows

    (tmp_path / "rows.txt").write_text("a line of 24 characters\n" * 10**6 if in_file else "")
    source, sizes = D.from_text(tmp_path) if in_file else D.range(10**6), []
    dataset = source.map(count, vectorized=True).filter(lambda x: x == x, vectorized=True)
    dataset = dataset.shuffle(10_000).batch(4_000)
    with mock.patch.object(Pace, "count", lambda self, multiple=1: self._most // 256):
        state = next(islice(Simulation(dataset, 4, 4).steps(), 224, None)).state
        sizes.clear()
        assert sum(map(len, Simulation(dataset, 4, 4).values(state))) == 100_000
    assert sum(sizes) - 100_000 < 4 * 11_000


def test_a_checkpoint_of_many_files_and_shards_is_small(tmp_path):
    for number in range(10_000):
        (tmp_path / f"part-{number:05}.txt").write_text("a\nb\n")
    for dataset in D.from_text(tmp_path), D.list_files(tmp_path).interleave(D.from_text, 4):
        step = next(islice(Simulation(dataset.shuffle(4).batch(4), 8, 64).steps(), 70, None))
        assert len(json.dumps(step.state)) < 100_000
