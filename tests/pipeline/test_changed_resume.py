"""`load_state_dict(strict=False)`: other weights, further sources and another batch size."""

import json
import random
from collections import Counter
from itertools import islice

import pytest
from block_sizes import odd_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import not_multiple, plain, tokens
from simulation import Simulation

import distinput as di

D = di.Dataset
STARTS = {"web": 0, "code": 100, "math": 200}
SOURCE_ROWS = 70


def mix(weights, size=None):
    sources = {name: D.range(STARTS[name], STARTS[name] + SOURCE_ROWS).shuffle(7) for name in weights}
    return D.sample_from_datasets(sources, weights, size=size)


def cost(x):
    return x % 5


def resumed(dataset, state, strict=False):
    iterator = iter(dataset)
    iterator.load_state_dict(json.loads(json.dumps(state)), strict=strict)
    return iterator


def rows(iterator, steps=None):
    return [row for batch in islice(iterator, steps) for row in batch.ravel().tolist()]


def packed(dataset, **options):
    return dataset.map(tokens).pack(6, **options).map(lambda pack: pack["values"])


# Each has what it makes of one element of the mix, padding apart.
MIDDLES = {
    "nothing": (lambda d: d, lambda x: [x]),
    "shuffle": (lambda d: d.shuffle(9).map(abs, 3), lambda x: [x]),
    "filter": (lambda d: d.filter(lambda x: x % 3).shuffle(4), lambda x: [x] * bool(not_multiple(3, x))),
    "pack": (lambda d: packed(d).shuffle(3), tokens),
    "whole": (lambda d: packed(d, split=False, window=8), tokens),
    "buckets": (lambda d: d.bucket_by_sequence_length(cost, [2], [3, 4]).unbatch(), lambda x: [x]),
    "flat_map": (lambda d: d.interleave(lambda x: D.from_tensors(x).repeat(2), 3), lambda x: [x, x]),
    "outer mix": (lambda d: D.sample_from_datasets([d, D.range(0)]).shuffle(5), lambda x: [x]),
}
weight = st.sampled_from([0, 1, 5])


@pytest.mark.parametrize("middle", MIDDLES)
@given(
    st.tuples(weight, weight),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4)), min_size=2, max_size=2),
    st.sampled_from([None, cost]),
    st.integers(0, 10**6),
)
@settings(max_examples=6)
def test_changes_lose_nothing_and_depend_on_the_step_alone(middle, odds, stages, size, seed):
    operation, made_of = MIDDLES[middle]
    weights = [{"web": 1, "code": odds[0]}, {"math": 2, "code": 1, "web": odds[1]}, dict.fromkeys(STARTS, 1)]
    batch_sizes = [batch_size for batch_size, _ in stages] + [3]

    def build(stage):
        return operation(mix(weights[stage], size)).batch(batch_sizes[stage])

    def run(state):
        found = []
        for stage, (_, steps) in enumerate(stages):
            iterator = resumed(build(stage), state)
            found += [next(iterator).ravel().tolist() for _ in range(steps)]
            state = iterator.state_dict()
        iterator = resumed(build(2), state)
        found += [rows(iterator, 1)]
        again = resumed(build(2), iterator.state_dict(), strict=True)
        rest = rows(iterator)
        assert rows(again) == rest
        return [*found, rest]

    start = iter(build(0)).state_dict()
    found = run(start)
    with odd_blocks(seed):
        assert run(start) == found
    made = [y for first in STARTS.values() for x in range(first, first + SOURCE_ROWS) for y in made_of(x)]
    assert Counter(row for batch in found for row in batch if row) == Counter(filter(None, made))


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("size", [None, cost])
def test_workers_make_the_change_that_one_process_does(middle, size):
    then, now = (
        MIDDLES[middle][0](mix(weights, size)).batch(batch_size)
        for weights, batch_size in [({"web": 3, "code": 1}, 4), ({"web": 0, "code": 1, "math": 2}, 6)]
    )
    rows(iterator := iter(then), 3)
    expected = [batch.ravel().tolist() for batch in resumed(now, iterator.state_dict())]
    *_, last = islice(Simulation(then, 2, 2).steps(), 3)
    steps = list(Simulation(now, 3, 3).steps(last.state, strict=False))
    assert [rows(value for value in step.values if value is not None) for step in steps] == expected
    assert rows(Simulation(now, 2, 2).values(steps[0].state)) == [
        row for batch in expected[1:] for row in batch
    ]


def test_a_new_source_changes_no_draw_of_the_open_window():
    def build(*names):
        sources = {name: D.range(99).map(abs) for name in names}
        return D.sample_from_datasets(sources).map(lambda x: [x] * random.randint(1, 9)).pack(8).shuffle(20)

    next(iterator := iter(build("a")))
    changed = resumed(build("b", "a"), iterator.state_dict())
    assert plain(list(islice(changed, 19))) == plain(list(islice(iterator, 19)))


@pytest.mark.parametrize(("window", "old_rows"), [(1, 0), (10, 8)])
@pytest.mark.parametrize("size", [None, cost])
def test_the_change_comes_when_the_open_window_has_been_delivered(window, old_rows, size):
    iterator = iter(mix({"web": 1}, size).shuffle(window).batch(4))
    before = rows(iterator, 3)
    iterator = resumed(mix({"web": 0, "code": 1}, size).shuffle(window).batch(5), iterator.state_dict())
    first = rows(iterator, 1)
    assert len(first) == 5
    after = first + rows(iterator)
    assert [row // 100 for row in after] == [0] * old_rows + [1] * SOURCE_ROWS
    assert len(set(before + after)) == 12 + old_rows + SOURCE_ROWS


def test_a_window_that_spans_passes_keeps_their_weights():
    def build(weights):
        return D.sample_from_datasets([D.range(3), D.range(10, 13)], weights).repeat().shuffle(8).batch(2)

    iterator = iter(build([1, 0]))
    next(iterator)
    changed = resumed(build([0, 1]), iterator.state_dict())
    assert rows(changed, 3) == rows(iterator, 3)
    assert min(rows(changed, 20)) == 10


@pytest.mark.parametrize("steps", range(1, 8))
@pytest.mark.parametrize("drop", [False, True])
def test_a_batch_size_changes_under_a_repeat(steps, drop):
    iterator = iter(D.range(10).batch(3, drop).map(abs).repeat())
    done = (rows(iterator, steps)[-1] + 1) % (9 if drop else 10)
    changed = resumed(D.range(10).batch(4, drop).map(abs).repeat(), iterator.state_dict())
    batches = [list(range(10))[at : at + 4] for first in (done, 0, 0) for at in range(first, 10, 4)]
    assert [batch.tolist() for batch in islice(changed, 4)] == [
        b for b in batches if len(b) == 4 or not drop
    ][:4]


@pytest.mark.parametrize(("steps", "old_batches"), [(1, 2), (3, 0), (4, 2)])
@pytest.mark.parametrize("budget", [2, 6])
def test_a_token_budget_changes_with_the_next_window(steps, old_batches, budget):
    def build(budget):
        return D.range(60).batch_by_size(lambda x: 1, budget, window=12).filter(len)

    with odd_blocks(steps + budget):
        before = rows(iterator := iter(build(4)), steps)
        changed = resumed(build(budget), iterator.state_dict())
        first = next(changed).tolist()
        after = [
            first,
            *(batch.tolist() for batch in resumed(build(budget), changed.state_dict(), strict=True)),
        ]
    assert before + [row for batch in after for row in batch] == list(range(60))
    assert list(map(len, after)) == [4] * old_batches + [budget] * (len(after) - old_batches)


def test_a_change_on_the_last_step_leaves_an_empty_rest():
    iterator = iter(D.range(10).batch(5))
    rows(iterator, 2)
    assert rows(resumed(D.range(10).batch(2), iterator.state_dict())) == []


def jitter(x, rng):
    return x


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (mix({"web": 1, "code": 1}), mix({"web": 1}), "named 'code'.*weight of 0"),
        (mix({"web": 1}), mix({"web": 1}, cost), "size=cost"),
        (mix({"web": 1}).shuffle(2), mix({"web": 2}).shuffle(3), r"shuffle\(2\).*allows only"),
        (D.range(9).batch(2).shuffle(2), D.range(9).batch(3).shuffle(2), r"batch\(2\).*regroups"),
        (D.sample_from_datasets([D.range(9)]), D.sample_from_datasets([D.range(9)] * 2), "named sources"),
        (
            D.sample_from_datasets({"a": D.range(9)}).random_map(jitter),
            D.sample_from_datasets({"a": D.range(9), "b": D.range(9).random_map(jitter)}).random_map(jitter),
            "new source with a random_map",
        ),
    ],
)
def test_other_changes_are_refused(then, now, message):
    next(iterator := iter(then))
    with pytest.raises(di.CheckpointError, match=message):
        resumed(now, iterator.state_dict())


def test_a_strict_load_says_what_differs_and_how_to_allow_it():
    state = iter(mix({"web": 1}).batch(2)).state_dict()
    with pytest.raises(di.CheckpointError, match=r'batch\(2\).*"code": 3.0.*batch\(4\).*strict=False'):
        resumed(mix({"web": 1, "code": 3}).batch(4), state, strict=True)


# Written by 0.3.0, which left a source of weight 0 out of the plan: never regenerate it.
WITH_AN_IDLE_SOURCE = {
    "version": 2,
    "state": (
        '{"epoch":0,"seeds":[6934630695655434,538953622388409,1051291633010322,952412063534825],"pipeline":['
        '"range(0, 5)","shuffle(None)","range(20, 25)","shuffle(None)","sample_from_datasets(weights=[1.0, 2.'
        '0])","random_map(<lambda>)"],"layout":null,"lanes":[[[0,[[[[null,0],0],0],[[[null,0],0],0]]],0]],"ch'
        'eck":1157282407,"step":4,"low":4}'
    ),
}


def test_an_older_checkpoint_opens_with_a_weight_of_zero_but_cannot_be_changed():
    def build(weights):
        mixed = D.sample_from_datasets([D.range(at, at + 5).shuffle() for at in (0, 10, 20)], weights)
        return mixed.random_map(lambda x, rng: x * 10 + rng.bit_generator.random_raw() % 10)

    iterator = resumed(build([1, 0, 2]), WITH_AN_IDLE_SOURCE, strict=True)
    assert rows(iterator, 2) == [236, 242]
    assert rows(resumed(build([1, 0, 2]), iterator.state_dict(), strict=True)) == [225, 205, 219, 7]
    with pytest.raises(di.CheckpointError, match="format 1 or 2"):
        resumed(build([1, 0, 3]), WITH_AN_IDLE_SOURCE)


def test_streams_of_real_workers_each_load_a_change_by_themselves(strategies):
    then, now = (
        mix({"web": 1, "code": 1}).shuffle(9).batch(4),
        mix({"web": 0, "code": 1, "math": 1}).shuffle(9).batch(6),
    )
    strategy = strategies(2, 2)
    with strategy.distribute_dataset(then) as dist:
        before = Counter(row // 100 for step in islice(dist, 9) for row in strategy.gather(step))
        state, sources = dist.state_dict(), dist.stats()["sources"]
    assert sources["web"] == {"examples": before[0], "passes": before[0] / SOURCE_ROWS}
    with strategy.distribute_dataset(now) as dist:
        with pytest.raises(di.CheckpointError, match="strict=False"):
            dist.load_state_dict(state)
        streams = [dist.replica(0), dist.replica(1)]
        for stream in streams:
            stream.load_state_dict(state, strict=False)
        found = [rows(values) for values in zip(*streams, strict=True)]
        assert found == [batch.tolist() for batch in resumed(now, state)]
        assert dist.stats()["sources"]["math"] == {"examples": SOURCE_ROWS, "passes": 1}
