"""How examples are dealt to ranks, for any sizes, with all ranks' batches in one process."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distinput as di
from distinput.pipeline.core.cursor import forced
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context

pytest.importorskip("torch")
from distinput.torch.steps import EvenSteps, ListedSteps, PreshardedSteps

START = [None, 0]
RANKS = st.integers(1, 5)


def steps_of(node):
    hands = [hand for _, block in forced(node, Context(Meter()), None) for hand in block.values()]
    assert len(hands) % node.ranks == 0 and all(hand.examples for hand in hands)
    return [hands[first : first + node.ranks] for first in range(0, len(hands), node.ranks)]


def real(step):
    return [[int(each) for each in hand.examples] for hand in step if not hand.seat.is_repeat]


def check(make, examples):
    """What holds however batches are cut. Returns each step's real batches."""
    steps = steps_of(make(START))
    batches = list(map(real, steps))
    assert sorted(chain(*chain(*batches))) == list(examples)
    for number, step in enumerate(steps):
        total = sum(map(len, batches[number]))
        assert {hand.seat[1:3] for hand in step} == {(total, number == len(steps) - 1)}
        if len(batches[number]) < len(step):  # Something is repeated only where borrowing cannot work.
            assert step is steps[-1] and sum(map(len, chain(*batches[-2:]))) < len(step) * len(steps[-2:])
        assert list(map(real, steps_of(make(step[0].seat.mark)))) == batches[number + 1 :]
    return batches


@settings(max_examples=60)
@given(st.integers(0, 50), RANKS, st.integers(1, 5), st.booleans(), st.integers(1, 9))
def test_a_step_is_a_batch_of_one_process(length, ranks, size, drop_last, piece):
    pieces = di.Dataset.range(0, length, piece).flat_map(
        lambda k: di.Dataset.range(k, min(k + piece, length))
    )
    options = {"ranks": ranks, "batch_size": size, "drop_last": drop_last, "inputs": (pieces.plan,)}
    expected = [batch.tolist() for batch in di.Dataset.range(length).batch(size * ranks, drop_last)]
    batches = check(lambda mark: EvenSteps(start=mark, **options), chain(*expected))
    joined = [list(chain(*step)) for step in batches]
    assert len(joined) == len(expected) and list(chain(*joined)) == list(chain(*expected))
    assert joined == expected or (len(expected[-1]) < ranks and joined[:-2] == expected[:-2])
    assert all(max(map(len, step)) - min(map(len, step)) <= 1 for step in batches)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 6), max_size=14), RANKS)
def test_a_batch_samplers_batches_stay_whole_until_the_end(sizes, ranks):
    options = {"ranks": ranks, "sizes": np.array(sizes, int), "inputs": (di.Dataset.range(sum(sizes)).plan,)}
    batches = check(lambda mark: ListedSteps(start=mark, **options), range(sum(sizes)))
    assert len(batches) == -(-len(sizes) // ranks)
    whole = list(chain(*batches[: -2 if len(sizes) % ranks else None]))
    assert list(map(len, whole)) == sizes[: len(whole)]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 20), min_size=2, max_size=4), st.integers(1, 4))
def test_a_dry_rank_is_given_the_others_batches(lengths, size):
    edges, ranks = np.cumsum([0, *lengths]).tolist(), len(lengths)
    inputs = tuple(di.Dataset.range(edges[rank], edges[rank + 1]).plan for rank in range(ranks))
    options = {"ranks": ranks, "batch_size": size, "sizes": [None] * ranks, "inputs": inputs}
    batches = check(lambda mark: PreshardedSteps(start=mark, **options), range(sum(lengths)))
    assert len(batches) == -(-sum(-(-length // size) for length in lengths) // ranks)
    for number, step in enumerate(batches[: min(min(lengths) // size, len(batches) - 2)]):
        assert step == [[edge + number * size + row for row in range(size)] for edge in edges[:-1]]
    dropping = steps_of(PreshardedSteps(start=START, drop_last=True, **options))
    assert len(dropping) == sum(length // size for length in lengths) // ranks
    assert all(len(hand.examples) == size for hand in chain(*dropping))
