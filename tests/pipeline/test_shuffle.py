"""The computed permutation, and the shuffle that mixes pieces of files."""

import gzip
from functools import reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from block_sizes import odd_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Simulation

import distinput as di
from distinput.pipeline.core import blocks
from distinput.pipeline.core.hashing import permuted
from distinput.pipeline.ops import pieces, shuffle

D = di.Dataset


@pytest.mark.parametrize("count", [1, 2, 4096, 4097, 65 * 65, 65 * 65 + 1, 65_537, 262_145])
def test_a_computed_permutation_loses_nothing(count):
    assert (np.sort(permuted(7, count, np.arange(count))) == np.arange(count)).all()


def test_a_computed_permutation_looks_random():
    places = permuted(1, 10**6, np.arange(10**6)) / 10**6
    for lag in 1, 2, 1000, 1001:
        assert abs(np.corrcoef(places[:-lag], places[lag:])[0, 1]) < 0.005
    cells = np.histogram2d(np.arange(10**6), places, 30)[0]
    assert 0.8 < cells.var() / cells.mean() < 1.2


def test_a_vast_shuffle_starts_skips_and_resumes_at_once():
    def build():
        return D.range(10**12).map(int).shuffle(seed=0).skip(10**11).batch(100)

    first, second = islice(iterator := iter(build()), 2)
    state, third = iterator.state_dict(), next(iterator)
    assert len({*first, *second, *third}) == 300 and first.max() > 9e11
    (restored := iter(build())).load_state_dict(state)
    assert next(restored).tolist() == third.tolist()
    assert np.concatenate(next(Simulation(build(), 3, 2).steps()).values).tolist() == first.tolist()


@pytest.mark.parametrize("window", [None, 5000])
def test_long_windows_are_each_permuted(monkeypatch, window):
    monkeypatch.setattr(shuffle, "_LONG_WINDOW", 100)
    dataset = D.range(6000).concatenate(D.range(6000, 12_000).map(int)).shuffle(window)
    order = np.concatenate(list(dataset.batch(777)))
    for start in range(0, 12_000, window or 12_000):
        own = order[start : start + (window or 12_000)]
        assert sorted(own) == list(range(start, start + len(own))) != own.tolist()


def sorted_files(folder, kind, sizes):
    """Files that hold 0, 1, 2, ... between them, as a function from `interleave` to a dataset of those."""
    folder.mkdir(exist_ok=True)
    for number, ids in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        text = "".join(f"{each:<60}\n" for each in ids).encode()
        if kind == "parquet":
            pq.write_table(pa.table({"id": ids}), folder / f"{number:02}.parquet", max(1, len(ids) // 10))
        else:
            (folder / f"{number:02}.{kind}").write_bytes(gzip.compress(text, 1) if kind == "gz" else text)
    if kind == "parquet":
        return lambda interleave=None: D.from_parquet(folder, interleave=interleave).map(
            lambda row: row["id"]
        )
    return lambda interleave=None: D.from_text(folder, interleave=interleave).map(int)


@pytest.mark.parametrize("kind", ["txt", "gz", "parquet"])
def test_a_window_draws_on_many_files(tmp_path, kind):
    source = sorted_files(tmp_path, kind, [2000] * 20)
    windows = list(source().shuffle(640, seed=0).batch(640))
    assert sorted(np.concatenate(windows)) == list(range(40_000))
    assert np.median([len(set(window // 2000)) for window in windows]) >= 10
    assert len(set(next(iter(source(4).shuffle(640).batch(640))) // 2000)) <= 4


def test_one_sorted_file_is_mixed_too(tmp_path):
    first = next(iter(sorted_files(tmp_path, "txt", [60_000])().shuffle(640, seed=0).batch(640)))
    assert len(set(first // 6000)) >= 6


def test_lines_that_are_grouped_before_a_shuffle_stay_neighbours(tmp_path):
    for batch in sorted_files(tmp_path, "txt", [4000] * 3)().batch(50).shuffle(20):
        assert (np.diff(batch) == 1).all()


def test_interleave_takes_files_in_turn_without_a_shuffle(tmp_path):
    assert list(sorted_files(tmp_path, "txt", [3, 1, 2])(2)) == [0, 3, 1, 2, 4, 5]


def test_interleave_is_part_of_the_order(tmp_path):
    source = sorted_files(tmp_path, "txt", [3, 3])
    with pytest.raises(di.CheckpointError, match="interleave"):
        iter(source(2).shuffle(2)).load_state_dict(iter(source().shuffle(2)).state_dict())


@given(
    st.sampled_from(["txt", "gz", "parquet"]),
    st.lists(st.integers(0, 40), min_size=1, max_size=5).filter(any),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([1, 7, 30, 600]),
    st.integers(0, 10**6),
)
@settings(max_examples=30)
def test_pieces_come_once_in_one_order_and_resume(tmp_path_factory, kind, sizes, interleave, window, seed):
    source = sorted_files(tmp_path_factory.mktemp("pieces"), kind, sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_LEAST_PIECE_BYTES", [40, 150, 500][seed % 3])
        dataset = source(interleave).shuffle(window, seed).batch(3)
        expected = [batch.tolist() for batch in dataset]
        assert sorted(np.concatenate(expected)) == list(range(sum(sizes)))
        with odd_blocks(seed):
            steps = list(Simulation(dataset, 1, 1 + seed % 4, seed).steps())
            assert [step.values[0].tolist() for step in steps] == expected
            done = seed % len(steps)
            state = steps[done].state
            for batch in expected[done + 1 :][:8]:  # Each state is saved before most pieces have had a turn.
                [value], _, state = next(Simulation(dataset, 1, 2, seed).steps(state))
                assert value.tolist() == batch
            rest = Simulation(dataset, 1, 2, seed).values(state)
            assert [batch.tolist() for batch in rest] == expected[done + 9 :]


VAST = {
    "concatenate": lambda d: d.concatenate(D.range(-(10**11), 0)).shuffle(),
    "concatenated maps": lambda d: d.map(int).concatenate(d.map(abs)).shuffle().skip(5),
    "repeat": lambda d: d.repeat(2).shuffle(),
    "window": lambda d: d.shuffle().window(2).map(np.max),
    "skipped batches": lambda d: d.shuffle(1000).repeat().map(int).batch(8).skip(10**13).unbatch(),
}


@pytest.mark.parametrize("name", VAST)
def test_vast_sources_are_never_listed(name):
    dataset = VAST[name](D.range(10**11)).random_map(lambda x, rng: (x, rng.random())).batch(50)
    numbers, draws = next(iter(dataset))
    assert len(set(numbers)) == len(set(draws)) == 50
    assert np.concatenate([x for x, _ in next(Simulation(dataset, 3, 2).steps()).values]).tolist() == [
        *numbers
    ]


def test_origins_that_are_looked_up_are_those_that_would_be_listed(monkeypatch):
    def draws():
        joined = D.range(50).concatenate(D.range(70)).repeat(2).shuffle(seed=0)
        return list(joined.random_map(lambda x, rng: (x, rng.random()), seed=0))

    listed = draws()
    monkeypatch.setattr(blocks, "HUGE_ROWS", 10)
    assert draws() == listed


SKIPPED = [
    lambda d: d.shuffle(7, 0),
    lambda d: d.shuffle(seed=0),
    lambda d: d.repeat(3),
    lambda d: d.batch(4).map(np.sum),
    lambda d: d.batch(3, True).map(np.sum),
    lambda d: d.random_map(lambda x, rng: x + rng.integers(99), 0),
    lambda d: d.prefetch(2),
]


@given(st.integers(0, 40), st.lists(st.sampled_from(SKIPPED), max_size=4), st.integers(0, 60))
def test_skipping_by_arithmetic_skips_the_same_elements(size, steps, count):
    plan = reduce(lambda dataset, step: step(dataset), steps, D.range(size)).plan
    rest, iterator = list(D(plan))[count:], iter(D(plan).skip(count))
    assert [next(iterator) for _ in rest[:2]] == rest[:2]
    (restored := iter(D(plan).skip(count))).load_state_dict(iterator.state_dict())
    assert list(restored) == rest[2:]
