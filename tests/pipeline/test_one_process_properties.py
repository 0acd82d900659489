"""Random pipelines in one process: their meaning, block sizes, checkpoints and `auto_shard`."""

import copy
import json
from collections import Counter
from itertools import cycle, islice

import cloudpickle
import pytest
from block_sizes import odd_blocks, outcomes
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import FILE_STRIDE, batched_recipes, batchings, build, examples, plain, recipes

import distinput as di

block_seeds = st.integers(0, 10**6)


@pytest.fixture(scope="module")
def text_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("texts")


@st.composite
def any_recipes(draw, seeded=False):
    """Batched or not, and sometimes with a function that fails."""
    recipe = draw(recipes(seeded))
    if draw(st.booleans()):
        recipe.insert(draw(st.integers(1, len(recipe))), ("fail", draw(st.integers(2, 9))))
    return [*recipe, *draw(st.just(()) | batchings())]


def expanded(x):
    return list(range(x * 4, x * 4 + x % 4))


def interleaved(lists, cycle_length, block_length):
    waiting, slots, result = list(lists), [None] * cycle_length, []
    for turn in cycle(range(cycle_length)):
        if slots[turn] is None and waiting:
            slots[turn] = waiting.pop(0)
        if slots[turn] is not None:
            taken, slots[turn] = slots[turn][:block_length], slots[turn][block_length:]
            result += taken
            slots[turn] = slots[turn] if len(taken) == block_length else None
        if not waiting and not any(slots):
            return result


def windows(numbers, size, shift, stride, drop):
    every = [numbers[start::stride][:size] for start in range(0, len(numbers), shift)]
    return [window for window in every if len(window) == size or not drop]


def chunks(items, size, drop=False):
    return windows(items, size, size, 1, drop)


MEANINGS = {
    "map": lambda xs, threads: [x * 3 + 1 for x in xs],
    "vector_map": lambda xs: [x * 3 + 1 for x in xs],
    "filter": lambda xs, modulus, vectorized: [x for x in xs if x % modulus],
    "ignore_errors": lambda xs, modulus: [x for x in xs if x % modulus],
    "flat_map": lambda xs: [y for x in xs for y in expanded(x)],
    "interleave": lambda xs, *lengths: interleaved(map(expanded, xs), *lengths),
    "repeat": lambda xs, count: xs * count,
    "cycle": lambda xs, count: list(islice(cycle(xs), count)),
    "take": lambda xs, count: xs[:count],
    "skip": lambda xs, count: xs[count:],
    "shard": lambda xs, count, index: xs[index::count],
    "enumerate": lambda xs, start: [number * 7 + x for number, x in enumerate(xs, start)],
    "cache": lambda xs: xs,
    "prefetch": lambda xs, count: xs,
    "window": lambda xs, *arguments: [x for window in windows(xs, *arguments) for x in window],
    "unbatch": lambda xs, size, drop: [x for batch in chunks(xs, size, drop) for x in batch],
    "concatenate": lambda xs, other: xs + meaning(other),
    "zip": lambda xs, other: [a * 7 + b for a, b in zip(xs, meaning(other), strict=False)],
}


def meaning(recipe):
    (kind, source), *steps = recipe
    if isinstance(source, int):
        numbers = list(range(source))
    else:
        files = [[file * FILE_STRIDE + line for line in range(size)] for file, size in enumerate(source)]
        if kind == "whole files":
            numbers = [sum(len(f"{number}\n") for number in file) for file in files]
        else:
            numbers = interleaved(files, 2 if kind == "interleaved listing" else 1, 1)
    for name, *arguments in steps:
        numbers = MEANINGS[name](numbers, *arguments)
    return numbers


def documents(recipe):
    return [[x + 1] * (x % 5 + 1) for x in meaning(recipe)]


def padded(rows):
    return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]


@given(recipes(random=False), block_seeds)
def test_elements_are_those_of_plain_python(text_folder, recipe, seed):
    dataset, expected = build(recipe, text_folder), meaning(recipe)
    with odd_blocks(seed):
        assert list(dataset) == expected
        assert list(dataset) == expected
    if not any(name == "cycle" for name in str(recipe).split("'")):  # An empty input cannot be foreseen.
        assert dataset.cardinality() in (len(expected), di.UNKNOWN_CARDINALITY)


@given(recipes(random=False), st.integers(1, 6), st.integers(1, 6), block_seeds)
def test_groups_are_those_of_plain_python(text_folder, recipe, size, other, seed):
    dataset, rows = build([*recipe, ("tokens",)], text_folder), documents(recipe)
    open_buckets, buckets = ([], []), []
    for row in rows:
        (bucket := open_buckets[len(row) >= 3]).append(row)
        if len(bucket) == (size, other)[len(row) >= 3]:
            buckets.append(padded(bucket))
            bucket.clear()
    buckets += [padded(bucket) for bucket in open_buckets if bucket]
    packs = chunks([(number, token) for number, row in enumerate(rows) for token in row], size)
    with odd_blocks(seed):
        assert [b.tolist() for b in dataset.padded_batch(size)] == list(map(padded, chunks(rows, size)))
        assert [[row.tolist() for row in b] for b in dataset.ragged_batch(size)] == chunks(rows, size)
        assert [b.tolist() for b in dataset.bucket_by_sequence_length(len, [3], [size, other])] == buckets
        for found, pack in zip(dataset.pack(size), packs, strict=True):
            owners, padding = [number for number, _ in pack], [0] * (size - len(pack))
            assert found["values"].tolist() == [token for _, token in pack] + padding
            assert found["segment_ids"].tolist() == [owner - owners[0] + 1 for owner in owners] + padding
            assert (
                found["positions"].tolist() == [i - owners.index(o) for i, o in enumerate(owners)] + padding
            )


@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 6), st.integers(1, 5), block_seeds)
def test_long_datasets_interleave_and_resume(lengths, cycle_length, block_length, seed):
    runs = [range(100 * number, 100 * number + length) for number, length in enumerate(lengths)]
    dataset = di.Dataset.range(len(runs)).interleave(
        lambda number: di.Dataset.range(runs[number].start, runs[number].stop), cycle_length, block_length
    )
    expected = interleaved(map(list, runs), cycle_length, block_length)
    with odd_blocks(seed):
        iterator, resumed, done = iter(dataset), iter(dataset), seed % (len(expected) + 1)
        assert list(islice(iterator, done)) == expected[:done]
        resumed.load_state_dict(iterator.state_dict())
        assert list(resumed) == list(iterator) == expected[done:]


@given(recipes(random=False), st.none() | st.integers(1, 9), block_seeds)
def test_a_shuffle_keeps_the_examples(text_folder, recipe, window, seed):
    with odd_blocks(seed):
        assert Counter(build(recipe, text_folder).shuffle(window, seed)) == Counter(meaning(recipe))


@given(any_recipes(seeded=True), block_seeds)
@settings(max_examples=40)
def test_block_sizes_change_nothing(text_folder, recipe, seed):
    usual, odd = build(recipe, text_folder), cloudpickle.loads(cloudpickle.dumps(build(recipe, text_folder)))
    for _ in range(2):
        expected = list(outcomes(iter(usual)))
        with odd_blocks(seed):
            assert list(outcomes(iter(odd))) == expected


@given(any_recipes(), block_seeds, st.integers(0, 1), st.randoms(use_true_random=True))
@settings(max_examples=40)
def test_any_step_can_be_resumed(text_folder, recipe, seed, epoch, chance):
    def restored(state):
        fresh = build(recipe, text_folder)
        iterator = iter(fresh)
        iterator.load_state_dict(json.loads(json.dumps(state)))
        return fresh, iterator

    dataset = build(recipe, text_folder)
    with odd_blocks(seed):
        for _ in range(epoch):
            list(outcomes(iter(dataset)))
        iterator, found = iter(dataset), []
        states = [(0, iterator.state_dict())]
        for outcome in outcomes(iterator):
            found.append(outcome)
            # A failure counts as consumed only once an element after it is.
            states.append((states[-1][0] if isinstance(outcome, str) else len(found), iterator.state_dict()))
        ended, following = iterator.state_dict(), list(outcomes(iter(dataset)))
        for done, state in states if len(states) < 40 else [*chance.sample(states, 10), states[-1]]:
            fresh, resumed = restored(state)
            again = resumed.state_dict()
            first = list(islice(outcomes(resumed), 1))
            if first and not isinstance(first[0], str):  # Inputs not yet read again must keep their places.
                assert list(outcomes(restored(resumed.state_dict())[1])) == found[done + 1 :]
            assert first + list(outcomes(resumed)) == found[done:]
        assert list(outcomes(restored(again)[1])) == found[done:]
        assert list(outcomes(iter(fresh))) == following
        assert list(outcomes(restored(ended)[1])) == following


@given(
    batched_recipes() | recipes(), st.integers(1, 5), st.sampled_from(["AUTO", "DATA", "FILE"]), block_seeds
)
def test_auto_shard_partitions_the_examples(text_folder, recipe, workers, policy, seed):
    dataset = build(recipe, text_folder)
    try:
        shards = [di.auto_shard(dataset, workers, index, policy) for index in range(workers)]
    except di.ShardingError:
        assert policy == "FILE"
        return
    with odd_blocks(seed):
        for _ in range(2):
            parts = list(map(list, shards))
            whole = list(dataset)
            assert sum((examples(recipe, part) for part in parts), Counter()) == examples(recipe, whole)
            if policy == "DATA":
                assert plain(parts) == plain([whole[index::workers] for index in range(workers)])
        for shard, part in zip(shards, parts, strict=True):
            assert shard.element_spec is not None or not part


def test_the_randomness_of_an_empty_batch_does_not_depend_on_block_sizes():
    batches = di.Dataset.range(60).batch(4).rebatch([3, 0, 2])
    dataset = batches.random_map(lambda rows, rng: int(rng.integers(1 << 60)), seed=1)
    expected = list(copy.deepcopy(dataset))
    for seed in range(10):
        with odd_blocks(seed):
            assert list(copy.deepcopy(dataset)) == expected
