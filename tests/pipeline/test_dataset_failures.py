"""Failing functions: what the error says, what is delivered around it, and `ignore_errors`."""

import pickle

import numpy as np
import pytest
from block_sizes import odd_blocks, outcomes

import distinput as di

D = di.Dataset


def picky(x, rng=None):
    if np.any(x == 5):
        raise KeyError("five")
    return x


def stops(x, rng=None):
    return next(iter([])) if np.any(x == 5) else x


USES = {
    "map": lambda d, fn: d.map(fn),
    "map ": lambda d, fn: d.map(fn, num_parallel_calls=3),
    "map  ": lambda d, fn: d.map(fn, vectorized=True),
    "random_map": lambda d, fn: d.random_map(fn),
    "filter": lambda d, fn: d.filter(lambda x: fn(x) >= 0),
    "filter ": lambda d, fn: d.filter(lambda x: fn(x) >= 0, vectorized=True),
    "flat_map": lambda d, fn: d.flat_map(lambda x: D.from_tensors(fn(x))),
    "interleave": lambda d, fn: d.interleave(lambda x: D.from_tensors(fn(x)), 2),
    "bucket_by_sequence_length": lambda d, fn: d.bucket_by_sequence_length(fn, [3], [1, 1]).unbatch(),
}


@pytest.mark.parametrize("fn", [picky, stops])
@pytest.mark.parametrize("operation", USES)
def test_a_failure_takes_the_place_of_its_element(operation, fn):
    dataset = USES[operation](D.range(8), fn)
    iterator = iter(dataset)
    assert [next(iterator) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(di.DataError, match=f"(?s)Traceback.*in {fn.__name__}") as caught:
        next(iterator)
    assert caught.value.stage.startswith(f"{operation.strip()}(") and caught.value.record == "row 5"
    assert isinstance(caught.value.__cause__, KeyError | StopIteration)
    assert list(iterator) == [6, 7]
    assert list(dataset.ignore_errors()) == [0, 1, 2, 3, 4, 6, 7]


def test_an_error_names_the_line_through_a_shuffle_and_a_batch(tmp_path):
    (path := tmp_path / "numbers.txt").write_text("1\n2\nthree\n4\n")
    with pytest.raises(di.DataError) as caught:
        list(D.from_text(path).shuffle().map(int).batch(3))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.stage, error.file, error.record, error.worker) == ("map(int)", str(path), "line 3", None)
    assert str(error).startswith(f"map(int) failed at {path}, line 3: ValueError: invalid literal")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (D.range(1, 3).map(np.arange).batch(2), r"shapes \(1,\) and \(2,\).*padded_batch"),
        (D.from_sequence([{"a": 1}, {"b": 1}]).batch(2), "Structures differ.*Only one has 'a', 'b'"),
        (D.from_sequence([1, None]).batch(2), "text or None with numbers"),
        (D.range(5).map(np.arange).padded_batch(5, 3), "larger than the padded shape"),
        (D.range(1, 3).map(lambda n: np.ones(n, "u1")).padded_batch(2, None, -1), "does not fit uint8"),
        (D.range(3).map(np.sum, vectorized=True), "got 1 rows"),
        (D.range(3).filter(abs, vectorized=True), "one bool a row"),
        (D.range(4).batch(2).filter(lambda x: x > 0), "ambiguous"),
        (D.range(3).flat_map(lambda x: [x]), "must return a Dataset"),
        (D.range(3).map(abs).unbatch(), "no first axis"),
        (D.range(3).map(abs).pack(2), "1-D"),
        (D.from_generator(lambda: 3), "not iterable"),
        (D.from_sequence({"a": 1}), r"from_sequence\(dict\) failed at row 0: KeyError"),
    ],
)
def test_misuse_that_only_data_shows(dataset, message):
    with pytest.raises(di.DataError, match=message):
        list(dataset)


def test_ignore_errors_counts_logs_and_gives_up(caplog):
    iterator = iter(D.range(40).map(lambda x: 1 // int(x % 4)).ignore_errors(8))
    with pytest.raises(di.DataError, match=r"row 32.*max_errors=8"):
        list(iterator)
    assert iterator.skipped == 8 and len(caplog.records) == 5


def test_the_limit_holds_across_a_restore():
    dataset = D.range(40).map(lambda x: 1 // int(x % 4)).ignore_errors(8)
    iterator, resumed = iter(dataset), iter(dataset)
    for _ in range(20):
        next(iterator)
    resumed.load_state_dict(iterator.state_dict())
    with pytest.raises(di.DataError, match="row 32"):
        list(resumed)


def test_the_spec_is_learnt_from_what_is_not_skipped():
    late = D.range(300).map(lambda x: 1 // int(x > 250))
    assert late.ignore_errors(999).element_spec == di.ArraySpec((), np.dtype(np.int64))
    assert late.take(9).ignore_errors().batch(2).element_spec is None


@pytest.mark.parametrize("seed", range(12))
def test_a_resumed_pack_reports_each_failure_once(seed):
    dataset = D.range(40).map(lambda x: [x] * (1 // int(x % 4 == 1))).pack(3)
    with odd_blocks(seed):
        iterator, found, states = iter(dataset), [], {}
        for outcome in outcomes(iterator):
            found.append(outcome)
            states |= {} if isinstance(outcome, str) else {len(found): iterator.state_dict()}
        for done, state in states.items():
            iterator.load_state_dict(state)
            assert list(outcomes(iterator)) == found[done:]


def breaks():
    yield from range(4)
    raise OSError("gone")


def test_losing_the_rest_of_a_source_is_always_logged(caplog):
    noisy = D.range(10).map(lambda x: 1 // int(x == 9))
    assert list(noisy.concatenate(D.from_generator(breaks)).ignore_errors()) == [1, 0, 1, 2, 3]
    assert "the rest of a source: from_generator(breaks) failed at row 4" in caplog.messages[-1]


@pytest.mark.parametrize(
    "step_over",
    [
        lambda d: d.skip(9),
        lambda d: d.shard(3, 0),
        lambda d: d.batch(3, drop_remainder=True),
        lambda d: d.window(1, 3),
        lambda d: d.window(2, 9, 3),
        lambda d: d.window(3, 3, drop_remainder=True),
        lambda d: d.cache().skip(9),
    ],
)
def test_a_failed_read_is_never_stepped_over(step_over):
    with pytest.raises(di.DataError, match="gone"):
        list(step_over(D.from_generator(breaks)))


def test_a_cached_failure_is_skipped_in_every_epoch():
    cached = D.range(8).map(picky).cache()
    assert len(list(outcomes(iter(cached)))) == 8
    assert list(cached.skip(6)) == [6, 7]
