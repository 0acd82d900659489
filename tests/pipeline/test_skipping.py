"""`skip` after operations whose positions are arithmetic."""

from functools import reduce
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distinput as di

D = di.Dataset
FAR = 10**15

STEPS = [
    lambda d: D.zip(d, D.range(9).shuffle(4, 1).repeat()).map(lambda x, y: 9 * x + y),
    lambda d: d.enumerate(5).map(lambda x, y: x + 99 * y),
    lambda d: d.concatenate(d.random_map(lambda x, rng: rng.integers(99), 0)),
    lambda d: D.range(0).concatenate(d).concatenate(D.range(3)),
    lambda d: d.window(3, 2).map(np.sum),
    lambda d: d.window(2, 5, 2, drop_remainder=True).map(np.sum),
    lambda d: d.take(17),
    lambda d: d.skip(2),
    lambda d: d.shard(3, 1),
    lambda d: d.batch(4, drop_remainder=True).unbatch(),
    lambda d: d.batch(4).rebatch(3).map(np.sum),
    lambda d: d.batch(4).rebatch([0, 3]).unbatch(),
    lambda d: d.shuffle(7, 0),
    lambda d: d.repeat(2),
]


@given(st.integers(0, 40), st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.integers(0, 50))
def test_the_same_elements_are_skipped_and_a_resume_goes_on(size, steps, count):
    plan = reduce(lambda dataset, step: step(dataset), steps, D.range(size)).plan
    rest, iterator = list(D(plan))[count:], iter(D(plan).skip(count))
    assert list(islice(iterator, 2)) == rest[:2]
    if len(rest) >= 2:
        (restored := iter(D(plan).skip(count))).load_state_dict(iterator.state_dict())
        assert list(restored) == rest[2:]


digits = D.range(10).repeat()
VAST = {
    "zip": (D.zip(digits, digits.skip(1)), [0, 1]),
    "enumerate": (digits.enumerate(3), [FAR + 3, 0]),
    "concatenate": (digits.take(FAR // 2 + 1).concatenate(digits), [9]),
    "window": (digits.map(abs).window(3, 2).skip(1), [2, 3, 4]),
    "seeded": (digits.with_options(seed=0), [0]),
    "shard": (digits.shard(7, 4), [4]),
    "rebatch": (digits.skip(5).batch(7).rebatch(2), [5, 6]),
}


@pytest.mark.parametrize("name", VAST)
def test_what_is_skipped_is_not_walked(name):
    dataset, first = VAST[name]
    assert np.ravel(next(iter(dataset.skip(FAR)))).tolist() == first


def test_nor_is_it_walked_to_learn_the_spec():
    assert digits.shuffle(4).batch(3).skip(FAR).map(np.sum).element_spec.dtype == np.int64


@pytest.mark.parametrize("join", [lambda d: D.zip(D.range(9), d), lambda d: d.concatenate(D.range(9))])
def test_a_failed_read_is_still_not_skipped_in_silence(join):
    def broken():
        yield 0
        raise OSError("The disk is gone.")

    with pytest.raises(di.DataError, match="The disk is gone"):
        list(join(D.from_generator(broken)).batch(2).skip(3))
