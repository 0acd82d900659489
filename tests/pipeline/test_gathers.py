"""Rows that are copied once, to where they go, arrive as if they had been stacked at once."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distinput as di
from distinput.pipeline.core.gathers import JoinedGather, OrderedGather, copy_all


def crop(number, side=80):
    """A view that is not contiguous, and large enough to be stacked late."""
    return (np.arange(100 * 100 * 3).reshape(100, 100, 3) + number).astype(np.uint8)[5 : 5 + side, 10:90]


def test_large_rows_stack_beside_small_ones():
    dataset = di.Dataset.range(7).map(lambda n: {"image": crop(n), "label": int(n), "name": str(n)})
    for start, batch in zip((0, 3, 6), dataset.batch(3), strict=True):
        numbers = list(range(start, min(start + 3, 7)))
        assert np.array_equal(batch["image"], [crop(n) for n in numbers])
        assert batch["image"].dtype == np.uint8 and batch["image"].flags.c_contiguous
        assert (batch["label"].tolist(), batch["name"].tolist()) == (numbers, list(map(str, numbers)))


def test_large_rows_need_only_be_alike_within_a_batch():
    dataset = di.Dataset.range(41).map(lambda n: crop(n, 80 + n // 2 % 2))
    assert [batch.shape[1] for batch in dataset.batch(2)] == [80, 81] * 10 + [80]
    with pytest.raises(di.DataError, match="Cannot stack shapes"):
        list(dataset.batch(3))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.randoms())
def test_rows_of_several_arrays_are_those_of_the_arrays_joined(lengths, chance):
    whole = np.arange(2 * sum(lengths)).reshape(-1, 2)
    pieces = np.split(whole, np.cumsum(lengths)[:-1])
    picks = [(piece, np.array(chance.choices(range(len(piece)), k=2))) for piece in pieces]
    indices = [np.array(chance.choices(range(len(whole)), k=3)) for _ in range(2)]
    gathers = [OrderedGather(picks, range(2 * len(picks))), *(JoinedGather(pieces, each) for each in indices)]
    expected = [np.concatenate([piece[rows] for piece, rows in picks]), *(whole[each] for each in indices)]
    copy_all(zip(gathers, outs := [np.empty(each.shape, each.dtype) for each in gathers], strict=True))
    for gather, out, rows in zip(gathers, outs, expected, strict=True):
        assert np.array_equal(out, rows) and np.array_equal(gather.array(), rows)


@given(
    st.lists(st.sampled_from([0, 1, 5, 700]), min_size=1, max_size=6),
    st.sampled_from(["u1", ">i4", "O"]),
    st.sampled_from([(), (2,)]),
    st.data(),
)
def test_ragged_rows_of_any_length_are_picked_as_copies(lengths, dtype, shape, data):
    values = np.random.default_rng(0).integers(0, 256, (sum(lengths), *shape)).astype(dtype)
    ragged = di.Ragged(values, np.cumsum([0, *lengths]))
    rows = data.draw(st.lists(st.integers(-len(lengths), len(lengths) - 1), max_size=6))
    picked = ragged[np.array(rows, int)]
    assert [row.tolist() for row in picked] == [ragged[row].tolist() for row in rows]
    assert (picked.dtype, picked.shape[2:]) == (values.dtype, shape)
    assert not np.shares_memory(picked.values, values)
