"""`flat_map`, `interleave` and mixes over many short datasets."""

import math
from collections import deque
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import Simulation

import distinput as di
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context
from distinput.pipeline.ops import interleaving, mix, nested

D = di.Dataset


def in_turn(streams, cycle_length, block_length):
    waiting, slots = deque(map(iter, streams)), [None] * cycle_length
    while waiting or any(slots):
        for at in range(cycle_length):
            if slot := slots[at] or (waiting and waiting.popleft()):
                yield from (turn := list(islice(slot, block_length)))
                slots[at] = slot if len(turn) == block_length else None


@given(
    st.lists(st.integers(0, 9), max_size=30), st.integers(1, 5), st.sampled_from([1, 2, 3, 300]), st.data()
)
def test_uneven_datasets_are_woven_in_turn_and_resume_anywhere(sizes, cycle_length, block_length, data):
    def numbers(at):
        return range(10 * at, 10 * at + sizes[at])

    def inner(at):  # Half of them come in two blocks.
        whole = D.range(10 * at, 10 * at + sizes[at])
        return whole.take(2).concatenate(whole.skip(2)) if at % 2 else whole

    plan = D.range(len(sizes)).interleave(inner, cycle_length, block_length).plan
    expected = list(in_turn(map(numbers, range(len(sizes))), cycle_length, block_length))
    stop, iterator = data.draw(st.integers(0, len(expected))), iter(D(plan))
    head = list(islice(iterator, stop))
    (restored := iter(D(plan))).load_state_dict(iterator.state_dict())
    assert head + list(restored) == head + list(iterator) == expected


def test_many_short_datasets_are_woven_into_one_block(monkeypatch):
    monkeypatch.setattr(interleaving, "_WEAVE_SECONDS", math.inf)
    plan = D.range(600).interleave(lambda x: D.range(4 + x % 5), 4).plan
    lengths = [len(block) for _, block in plan.run(Context(Meter()), None)]
    assert sum(lengths) == 3600 and len(lengths) < 20


@pytest.mark.parametrize("long", [(), (3, 50)])
def test_datasets_of_unknown_length_share_a_task_unless_they_turn_out_long(long, monkeypatch):
    def inner(x):
        return D.from_generator(lambda: range(x, x + (1500 if x in long else 3)))

    monkeypatch.setattr(nested, "_PEEK_SECONDS", math.inf)
    dataset = D.range(200).interleave(inner, 4).batch(64)
    simulation = Simulation(dataset, 2, 2)
    assert np.concatenate(simulation.values()).tolist() == np.concatenate(list(dataset)).tolist()
    assert long or simulation.counts["syncs"] < 200


def test_rows_of_short_lists_stay_as_they_are_and_are_copied():
    kept = [[[x], [x, x]] for x in range(100)]
    dataset = (
        D.range(100).flat_map(lambda x: D.from_sequence(kept[x])).map(lambda row: row.append(0) or len(row))
    )
    assert list(dataset) == list(dataset) == [2, 3] * 100


def test_a_row_that_a_list_has_lost_is_a_bad_record():
    dataset = D.from_sequence(rows := [1, 2, 3])
    rows.pop()
    assert list(dataset.ignore_errors()) == [1, 2]


def test_a_mix_of_many_short_datasets_wastes_few_draws_where_they_end(monkeypatch):
    counts, draw = [], mix.draw
    monkeypatch.setattr(mix, "draw", lambda *arguments: counts.append(arguments[-1]) or draw(*arguments))
    sources = [D.range(100 * at, 100 * at + 100) for at in range(100)]
    assert sorted(D.sample_from_datasets(sources, seed=0)) == list(range(10_000))
    assert sum(counts) < 80_000
