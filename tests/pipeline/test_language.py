"""Packing, token budgets, windows and mixes."""

import json
import tracemalloc
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
from block_sizes import odd_blocks, outcomes
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import plain
from simulation import Simulation

import distinput as di
from distinput.pipeline import progress
from distinput.pipeline.core import checkpoint

D = di.Dataset
block_seeds = st.integers(0, 10**6)
topologies = st.sampled_from([(1, 1), (2, 2), (4, 2), (5, 3)])  # replicas and workers
BROKEN = -1  # in place of a length: making this element fails


def chat(lengths, number):
    if lengths[number] == BROKEN:
        raise ValueError("broken")
    return {"ids": [int(number) + 1] * lengths[number], "weights": np.full(lengths[number], 0.5, np.float32)}


def chats(lengths):
    return D.range(len(lengths)).map(partial(chat, lengths))


def tokens_in(chat):
    return len(chat["ids"])


def with_keys(dataset):
    return dataset.random_map(lambda x, rng: (x, rng.integers(1 << 60)), seed=0)


def mixed(dataset, size=None):
    sources = {"a": dataset, "idle": dataset, "b": dataset.shuffle(3, seed=1).repeat(2)}
    return D.sample_from_datasets(sources, {"a": 1, "b": 2, "idle": 0}, seed=3, size=size)


OPERATIONS = {
    "split": lambda d, n, window: d.pack(n, padding_values={"ids": -7}),
    "whole": lambda d, n, window: d.pack(n, split=False, window=window),
    "shuffled packs": lambda d, n, window: d.pack(n).shuffle(window, seed=0),
    "budget": lambda d, n, window: d.batch_by_size(tokens_in, n, window=window),
    "buckets": lambda d, n, window: d.bucket_by_sequence_length(tokens_in, [3, 8], [n, window, 1], True),
    "windows": lambda d, n, window: d.map(tokens_in).window(n, window, 2),
    "mix": lambda d, n, window: mixed(d),
    "mix by size": lambda d, n, window: mixed(d, tokens_in),
}
any_lengths = st.lists(st.integers(BROKEN, 9), max_size=30)


@pytest.mark.parametrize("name", OPERATIONS)
@given(any_lengths, st.integers(1, 12), st.integers(1, 9), block_seeds)
@settings(max_examples=15)
def test_neither_block_sizes_nor_a_resume_change_anything(name, lengths, size, window, seed):
    def build():
        return iter(with_keys(OPERATIONS[name](chats(lengths), size, window)))

    expected = list(outcomes(build()))
    with odd_blocks(seed):
        iterator, found, states = build(), [], {}
        for outcome in outcomes(iterator):
            found.append(outcome)
            states |= {} if isinstance(outcome, str) else {len(found): iterator.state_dict()}
        assert found == expected
        for done, state in list(states.items())[:: len(states) // 6 + 1]:
            iterator.load_state_dict(json.loads(json.dumps(state)))
            assert list(outcomes(iterator)) == expected[done:]


def unpadded(batches):
    """Each row's tokens, since a replica's padding may be narrower."""
    return [[token for token in row if token] for batch in batches if batch for row in batch["ids"].tolist()]


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "windows"])
@given(any_lengths, st.integers(1, 12), st.integers(1, 9), topologies, topologies, block_seeds)
@settings(max_examples=8)
def test_any_topology_has_the_batches_of_one_process(name, lengths, size, window, first, second, seed):
    dataset = OPERATIONS[name](chats(lengths), size, window).ignore_errors(999)
    dataset = dataset if name in ("budget", "buckets") else dataset.padded_batch(3)
    expected = [unpadded([batch]) for batch in dataset]
    with odd_blocks(seed):
        steps = list(Simulation(dataset, *first, seed).steps())
        assert [unpadded(step.values) for step in steps] == expected
        if steps:
            done = seed % len(steps)
            rest = Simulation(dataset, *second, seed).steps(steps[done].state)
            assert [unpadded(step.values) for step in rest] == expected[done + 1 :]


def test_workers_fetch_only_the_tokens_of_their_packs():
    books = D.range(6).map(lambda number: np.arange(20_000) + number)
    dataset = books.pack(500).shuffle(100, seed=0).batch(4)
    simulation = Simulation(dataset, 2, 2, machine=1)
    found = np.concatenate([value["values"] for value in simulation.values()])
    np.testing.assert_array_equal(found, np.concatenate([batch["values"] for batch in dataset]))
    assert simulation.counts["fetched bytes"] < found.nbytes


def test_workers_make_the_windows_of_one_process_and_call_a_function_once_an_element():
    calls = []
    dataset = (
        D.range(50).map(lambda x: calls.append(x) or x).window(5, 2, drop_remainder=True).shuffle().batch(4)
    )
    expected = [batch.tolist() for batch in dataset]
    assert calls == list(range(50))
    assert [np.concatenate(step.values).tolist() for step in Simulation(dataset, 3, 3).steps()] == expected
    assert sorted(calls[50:]) == list(range(50))


def best_fit(sequences, room):
    packs = []
    for sequence in sorted(filter(None, sequences), key=len, reverse=True):
        fitting = [pack for pack in packs if sum(map(len, pack)) + len(sequence) <= room]
        if not fitting:
            packs.append([])
        max(fitting or packs[-1:], key=lambda pack: sum(map(len, pack))).append(sequence)
    return [sorted(pack) for pack in sorted(packs)]


@given(st.lists(st.integers(0, 9), max_size=40), st.integers(9, 20), st.integers(1, 25))
def test_whole_sequences_are_packed_by_best_fit(lengths, room, window):
    sequences = [chat(lengths, number)["ids"] for number in range(len(lengths))]
    expected = [
        p for at in range(0, len(lengths), window) for p in best_fit(sequences[at : at + window], room)
    ]
    packs = chats(lengths).pack(room, split=False, padding_values={"weights": -1}, window=window)
    for found, pack in zip(packs, expected, strict=True):
        padding = room - sum(map(len, pack))
        assert {name: field.tolist() for name, field in found.items()} == {
            "ids": [token for each in pack for token in each] + [0] * padding,
            "weights": [0.5] * (room - padding) + [-1] * padding,
            "segment_ids": [number for number, each in enumerate(pack, 1) for _ in each] + [0] * padding,
            "positions": [place for each in pack for place in range(len(each))] + [0] * padding,
        }
        assert {
            name: di.ArraySpec(field.shape, field.dtype) for name, field in found.items()
        } == packs.element_spec


def test_fields_are_cut_at_the_same_places():
    pairs = D.from_sequence([{"x": [1, 2, 3], "y": [4, 5, 6]}, {"y": [8, 9], "x": [6, 7]}])
    (packs,) = pairs.pack(2, padding_values=-1).batch(3)
    assert packs["x"].tolist() == [[1, 2], [3, 6], [7, -1]]
    assert packs["y"].tolist() == [[4, 5], [6, 8], [9, -1]]
    assert packs["segment_ids"].tolist() == [[1, 1], [1, 2], [1, 0]]


def test_tensors_are_packed():
    torch = pytest.importorskip("torch")
    (pack,) = D.range(1, 3).map(lambda n: {"x": torch.arange(n, dtype=torch.int32)}).pack(3)
    assert plain(pack["x"]) == ("int32", (3,), [0, 0, 1])


@pytest.mark.parametrize("seed", range(4))
def test_a_pack_has_the_dtype_of_its_own_sequences(seed):
    sequences = D.from_sequence([np.ones(2, "u1"), [], np.ones(3, "u1"), np.full(3, 300, "i2")])
    with odd_blocks(seed):
        assert [pack["values"].dtype for pack in sequences.pack(2)] == ["u1", "u1", "i2", "i2"]


@pytest.mark.parametrize(
    ("elements", "operation", "message"),
    [
        ([{"x": [1], "y": [1, 2]}], lambda d: d.pack(4), r"equally long.*\[1, 2\]"),
        ([{"x": [1], "text": "a"}], lambda d: d.pack(4), "'text' is not a 1-D array"),
        ([{"positions": [1]}], lambda d: d.pack(4), "adds itself"),
        ([{"x": [1]}, {"y": [1]}], lambda d: d.pack(4), "Structures differ"),
        ([{"x": [1]}], lambda d: d.pack(1, padding_values={"y": 1}), "padding_values does not match"),
        ([np.ones(1, "u2")], lambda d: d.pack(2, padding_values=-100), "does not fit uint16"),
        ([[1], [1] * 5], lambda d: d.pack(4, split=False), "row 1: A sequence of 5 does not fit"),
        ([[1], [1] * 5], lambda d: d.batch_by_size(len, 4), "row 1: A size of 5 is more than max_total=4"),
        ([[1]], lambda d: d.batch_by_size(str, 4), "must be a number"),
        ([[1]], lambda d: d.batch_by_size(lambda x: np.nan, 4), "nan is not a number"),
        ([[1]], lambda d: D.sample_from_datasets([d], size=lambda x: -1), "-1 is not a number of 0 or more"),
    ],
)
def test_bad_elements_are_named(elements, operation, message):
    with pytest.raises(di.DataError, match=message):
        list(operation(D.from_sequence(elements)))


def test_a_sequence_that_is_too_long_is_the_only_one_lost():
    packs = chats([2, 5, 2]).pack(4, split=False).ignore_errors()
    assert [pack["ids"].tolist() for pack in packs] == [[1, 1, 3, 3]]


@given(st.lists(st.integers(1, 9), max_size=40), st.integers(9, 40), st.integers(1, 25))
def test_batches_fill_their_budget_and_never_pass_it(lengths, budget, window):
    batches = [batch["ids"] for batch in chats(lengths).batch_by_size(tokens_in, budget, window=window)]
    assert Counter(token for ids in batches for token in ids[ids > 0].tolist()) == dict(enumerate(lengths, 1))
    assert all(ids.size <= budget for ids in batches)
    unfilled = [(ids[0, 0] - 1) // window for ids in batches if ids.size + ids.shape[1] <= budget]
    assert len(unfilled) == len(set(unfilled))


def test_shuffled_windows_of_a_memory_map_take_no_room(tmp_path):
    np.lib.format.open_memmap(tmp_path / "tokens.npy", "w+", np.uint16, (50_000_000,))
    windows = D.from_npy(tmp_path / "tokens.npy").window(1024, 1000).shuffle().batch(4)
    tracemalloc.start()
    try:
        assert [batch.shape for batch in islice(windows, 2)] == [(4, 1024)] * 2
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_weights_by_size_are_shares_of_the_size():
    lengths = {"short": 3, "long": 200, "empty": 0}
    sources = {name: D.from_tensors(np.full(length, length)).repeat() for name, length in lengths.items()}
    mix = D.sample_from_datasets(sources, {"long": 1, "short": 3, "empty": 0.1}, size=len)
    assert (np.concatenate(list(mix.take(10_000))) == 200).mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("size", [None, abs])
def test_every_source_with_a_weight_is_drawn_to_its_end(size):
    sources = [D.range(number * 50, number * 50 + number % 50) for number in range(300)]
    weights = [number % 7 for number in range(300)]
    mix = D.sample_from_datasets(sources, weights, size=size)
    found = list(mix)
    assert sorted(found, key=lambda x: x // 50) == [
        x for s, w in zip(sources, weights, strict=True) if w for x in s
    ]
    assert mix.cardinality() == len(found)


def test_names_change_no_draw_and_values_pass_untouched():
    sources = {"b": D.from_sequence([[1]] * 9), "a": D.from_sequence([[2, 3]] * 9)}
    named, listed = (D.sample_from_datasets(each, [1, 2], 0) for each in (sources, list(sources.values())))
    assert plain(list(named)) == plain(list(listed))
    assert set(D.sample_from_datasets(sources, size=len).map(lambda x: type(x).__name__)) == {"list"}


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ({"a": D.range(1)}, {"b": 1}, r"names \['b'\].*\['a'\]"),
        ([D.range(1)], {"a": 1}, "names"),
        ({1: D.range(1)}, None, "must be text"),
        ({}, None, "at least one"),
    ],
)
def test_names_and_weights_must_agree(datasets, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        D.sample_from_datasets(datasets, weights)


def figures(dataset, iterator):
    return progress.sources(dataset.plan, checkpoint.parse(iterator.state_dict())[0])


@pytest.mark.parametrize("seed", range(4))
def test_examples_and_passes_are_those_that_were_consumed(seed):
    sources = {
        "known": D.range(40).shuffle().repeat().map(abs),
        "unknown": D.from_generator(lambda: range(100, 130)).repeat(),
        "idle": D.range(200, 300),
    }
    dataset = D.sample_from_datasets(sources, [3, 1, 0], seed).map(abs).batch(7).prefetch(2).take(99)
    with odd_blocks(seed):
        iterator = iter(dataset)
        counts = Counter(row // 100 for batch in islice(iterator, 60) for row in batch)
    found = figures(dataset, iterator)
    assert found["known"] == {"examples": counts[0], "passes": counts[0] / 40}
    assert found["unknown"]["examples"] == counts[1] and found["unknown"]["passes"] <= counts[1] // 30
    assert found["idle"] == {"examples": 0, "passes": 0}


@pytest.mark.parametrize("size", [None, abs])
def test_sources_that_have_ended_have_had_one_pass(size):
    sources = {"a": D.from_generator(lambda: range(100)), "b": D.range(7).filter(bool)}
    dataset = D.sample_from_datasets(sources, size=size).shuffle(10).batch(4)
    list(islice(iterator := iter(dataset), 27))
    assert figures(dataset, iterator) == {
        "a": {"examples": 100, "passes": 1},
        "b": {"examples": 6, "passes": 1},
    }


@pytest.mark.parametrize("name", [name for name in OPERATIONS if "mix" not in name])
def test_sources_are_counted_through_any_grouping(name):
    dataset = OPERATIONS[name](D.sample_from_datasets({"a": chats([3, 4]).repeat()}).skip(1), 8, 4)
    with odd_blocks(1):
        list(islice(iterator := iter(dataset), 500))
    assert 300 < figures(dataset, iterator)["a"]["examples"] < 4000
