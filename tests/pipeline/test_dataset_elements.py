"""What elements may hold, and what a dataset knows of them in advance."""

import datetime
import pickle
import subprocess
import sys
import threading
import tracemalloc
from collections import namedtuple
from functools import reduce

import numpy as np
import pytest
from block_sizes import odd_blocks
from pipelines import plain

import distinput as di
from distinput.nest import leaves

D = di.Dataset
Point = namedtuple("Point", "x y")
UNKNOWN, ENDLESS = di.UNKNOWN_CARDINALITY, di.INFINITE_CARDINALITY
numbers = D.range(7)
rows = D.from_tensor_slices(np.zeros((7, 3), np.float32))
DAY = datetime.datetime(2020, 1, 2)


def spec(*shape, dtype=np.int64, ragged=False):
    return di.ArraySpec(shape, np.dtype(dtype), ragged)


def row_spec(*shape, ragged=False):
    return spec(*shape, dtype=np.float32, ragged=ragged)


@pytest.mark.parametrize(
    ("dataset", "expected", "count"),
    [
        (D.range(10, 0, -3), spec(), 4),
        (D.from_tensors((1, "a")), (spec(), spec(dtype=object)), 1),
        (D.from_sequence([[1.0], [2.0]]), spec(1, dtype=float), 2),
        (D.from_generator(lambda: [True]), spec(dtype=bool), UNKNOWN),
        (D.zip({"a": numbers.repeat(), "b": rows}), {"a": spec(), "b": row_spec(3)}, 7),
        (D.sample_from_datasets([numbers, numbers]), spec(), 14),
        (numbers.map(lambda x: Point(x, str(x))), Point(spec(), spec(dtype=object)), 7),
        (numbers.take(0).map(np.float32), row_spec(), 0),
        (numbers.random_map(lambda x, rng: rng.random(2)), spec(2, dtype=float), 7),
        (numbers.filter(bool), spec(), UNKNOWN),
        (numbers.ignore_errors(), spec(), UNKNOWN),
        (numbers.flat_map(lambda x: rows), row_spec(3), UNKNOWN),
        (numbers.repeat().interleave(D.range, 2), spec(), ENDLESS),
        (numbers.shuffle().cache().prefetch().repeat(3), spec(), 21),
        (numbers.take(0).repeat(), spec(), 0),
        (numbers.repeat().skip(3).take(50).shard(4, 3), spec(), 12),
        (numbers.skip(9), spec(), 0),
        (rows.concatenate(D.from_tensors(np.zeros(2, np.float32))), row_spec(None), 8),
        (rows.enumerate(), (spec(), row_spec(3)), 7),
        (rows.batch(2), row_spec(None, 3), 4),
        (rows.batch(2, True), row_spec(2, 3), 3),
        (rows.batch(2).map(np.abs), row_spec(None, 3), 4),
        (rows.padded_batch(2, 5), row_spec(None, 5), 4),
        (rows.map(np.abs).padded_batch(2), row_spec(None, None), 4),
        (rows.ragged_batch(2), row_spec(None, 3), 4),
        (rows.map(np.abs).ragged_batch(2), row_spec(None, None, ragged=True), 4),
        (rows.unbatch(), row_spec(), UNKNOWN),
        (rows.batch(2).unbatch(), row_spec(3), 7),
        (rows.batch(2, True).unbatch(), row_spec(3), 6),
        (rows.batch(2).rebatch(3, True), row_spec(3, 3), 2),
        (numbers.window(3, 2), spec(None), 4),
        (numbers.window(3, 1, 2, True), spec(3), 3),
        (rows.bucket_by_sequence_length(len, [2], [2, 2]), row_spec(None, 3), UNKNOWN),
        (
            rows.pack(4),
            {"values": row_spec(4), "segment_ids": spec(4, dtype="i4"), "positions": spec(4, dtype="i4")},
            UNKNOWN,
        ),
    ],
    ids=lambda each: repr(each)[9:-1] if isinstance(each, D) else "",
)
def test_spec_and_cardinality(dataset, expected, count):
    assert dataset.element_spec == expected
    assert dataset.cardinality() == count
    assert count < 0 or len(list(dataset)) == count


def test_a_shard_knows_its_spec_even_if_it_is_empty():
    dataset = D.range(2).map(np.float32).filter(bool).batch(2)
    assert [di.auto_shard(dataset, 4, index).element_spec for index in range(4)] == [row_spec(None)] * 4


def test_a_hint_does_not_hide_the_spec():
    hinted = numbers.shard(di.SHARD_HINT, di.SHARD_HINT).map(abs)
    assert list(di.auto_shard(hinted.concatenate(hinted), 4, 1, "HINT")) == [1, 5, 1, 5]


def objects(*values):
    return np.array(values, object)


@pytest.mark.parametrize(
    ("values", "batch"),
    [
        (["a\0", ""], objects("a\0", "")),
        ([b"a\0\0", b"\0"], objects(b"a\0\0", b"\0")),
        ([["a\0"], ["b"]], objects(["a\0"], ["b"])),
        ([None, "a"], objects(None, "a")),
        ([None, None], objects(None, None)),
        ([True, False], np.array([True, False])),
        ([1, 2.5], np.array([1, 2.5])),
        ([2**70, 2**71], objects(2**70, 2**71)),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([DAY, DAY], objects(DAY, DAY)),
        ([np.datetime64(DAY, "s")] * 2, np.array([DAY, DAY], "M8[s]")),
        ([np.timedelta64(3, "D")] * 2, np.array([3, 3], "m8[D]")),
        ([np.array(1, np.int8), np.array(2, np.int8)], np.array([1, 2], np.int8)),
        ([np.zeros(0, np.uint8)] * 2, np.zeros((2, 0), np.uint8)),
        ([np.zeros((2, 0))] * 2, np.zeros((2, 2, 0))),
        (list(np.arange(8).reshape(2, 2, 2).T), np.arange(8).reshape(2, 2, 2).T),
        (list(np.ones(2, "i4,f4")), np.ones(2, "i4,f4")),
        ([Point(1, {"a": "x"}), Point(2, {"a": "y"})], Point(np.array([1, 2]), {"a": objects("x", "y")})),
        ([{"a": 1, "b": {}, "c": ()}] * 2, {"a": np.array([1, 1]), "b": {}, "c": ()}),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": np.array([1, 3]), "b": np.array([2, 4])}),
    ],
    ids=lambda each: ascii(each)[:30] if isinstance(each, list) else "",
)
def test_values_survive_batching(values, batch):
    sources = [D.from_sequence(values), D.from_generator(lambda: values), D.range(2).map(values.__getitem__)]
    for source in [*sources, D.from_tensor_slices(batch)]:
        for dataset in source, source.cache(), source.batch(1).map(lambda *x: x[0]).unbatch():
            for batched in dataset.batch(2), dataset.padded_batch(2), dataset.window(2):
                [found] = batched
                assert type(found) is type(batch) and plain(found) == plain(batch)


def test_elements_without_leaves_are_still_elements():
    empties = D.range(3).map(lambda x: {})
    assert (list(empties), list(empties.batch(2))) == ([{}] * 3, [{}] * 2)


def test_an_empty_list_does_not_take_the_dtype_of_other_batches():
    dataset = D.from_sequence([[1.5], [], [], [2.5]] * 20).map(lambda x: list(x)).padded_batch(1)
    assert [batch.dtype for batch in dataset] == [float, int, int, float] * 20


@pytest.mark.parametrize("view", [np.s_[::2], np.s_[::-1, ::2], np.s_[:, :0]], ids=str)
def test_arrays_need_not_be_contiguous(view):
    array = np.asfortranarray(np.arange(40).reshape(10, 4))[view]
    order = list(D.range(len(array)).shuffle(seed=1))
    assert plain(list(D.from_tensor_slices(array).shuffle(seed=1).batch(99))) == plain([array[order]])


def test_a_plain_tuple_is_unpacked_and_a_named_one_is_not():
    assert list(D.from_tensors((1, 2)).map(lambda a, b: a + b)) == [3]
    assert list(D.from_tensors(Point(1, 2)).map(lambda point: point.y)) == [2]


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_function_that_changes_its_input_harms_no_source(tmp_path, vectorized):
    def bump(x):
        x += 1
        return x

    array = np.zeros((5, 2))
    np.save(tmp_path / "zeros.npy", array)
    for source in (
        D.from_tensor_slices(array),
        D.from_npy(tmp_path / "zeros.npy"),
        D.from_sequence(list(array)),
        D.from_sequence(Wrapper(array)),
        D.from_generator(lambda: array),
        D.from_tensors(array).unbatch(),
        D.range(5).map(lambda _: np.zeros(2)).cache(),
        D.range(5).map(lambda x: np.zeros((len(x), 2)), vectorized=True).cache(),
    ):
        for dataset in source, source.shuffle(), source.batch(2), source.window(2, 1):
            assert all((value == 1).all() for value in dataset.repeat(2).map(bump, vectorized=vectorized))
    assert not array.any()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, x.copy()), lambda x: {"x": x}])
def test_what_a_predicate_changes_is_kept_and_harms_no_source(wrap):
    def mark(first, *_):
        if isinstance(first, dict):
            first["x"] = first["x"] + 1
        else:
            first += 1
        return True

    array = np.zeros((20, 2))
    [batch] = D.from_tensor_slices(wrap(array)).filter(mark).batch(20)
    assert (leaves(batch)[0] == 1).all()
    assert not array.any()


def test_changing_a_batch_of_numbers_changes_no_later_key():
    def draws(change):
        batches = D.range(50).shuffle(seed=1).batch(5).map(change)
        return list(batches.random_map(lambda _, rng: rng.random(), seed=2))

    assert draws(lambda batch: batch.fill(0)) == draws(len)


class Wrapper:
    def __init__(self, rows):
        self._rows = rows

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        return self._rows[index]


def test_torch_datasets_and_tensors():
    torch = pytest.importorskip("torch")
    images, labels = torch.arange(12.0).reshape(6, 2), torch.arange(6)
    whole = torch.utils.data.TensorDataset(images, labels)
    expected = plain([(images.numpy(), labels.numpy())])
    for dataset in (
        D.from_sequence(whole),
        D.from_sequence(torch.utils.data.Subset(whole, range(6))),
        D.from_tensor_slices((images, labels)),
        D.range(6).map(lambda row: whole[row]),
    ):
        assert plain(list(dataset.batch(6))) == expected
    dataset = D.from_sequence(Wrapper(images.clone().requires_grad_()))
    assert [row.tolist() for row in dataset.map(lambda row: row.detach())] == images.tolist()
    with pytest.raises(di.DataError, match="batch failed"):
        list(dataset.batch(2))


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "ids": [[1], [], [2, 3]]})
    for source in table, table.with_format("numpy"):
        [batch] = D.from_sequence(source).padded_batch(3)
        assert plain(batch) == plain({"text": objects(*"abc"), "ids": np.array([[1, 0], [0, 0], [2, 3]])})


@pytest.mark.parametrize(
    "around",
    [
        lambda meet: D.range(64).map(meet, 4),
        lambda meet: D.range(64).map(meet, 4).batch(2).unbatch(),
        lambda meet: D.range(64).map(meet, 4).batch(2).map(abs).unbatch(),
        lambda meet: D.range(64).batch(2).map(meet, 4).unbatch(),
        lambda meet: D.from_generator(lambda: range(64)).map(meet, 4).filter(lambda x: True),
        lambda meet: D.range(1).flat_map(lambda _: D.range(64).map(meet, 4)),
    ],
)
def test_parallel_calls_overlap_and_keep_the_order(around):
    barrier = threading.Barrier(4, timeout=20)

    def meet(x):
        barrier.wait()
        return x

    assert list(iter(around(meet))) == list(range(64))


def test_huge_ranges_are_arithmetic():
    huge = D.range(10**12)
    assert list(huge.skip(10**12 - 2)) == [10**12 - 2, 10**12 - 1]
    assert next(iter(huge.shard(10**11, 5).map(abs).batch(2))).tolist() == [5, 10**11 + 5]
    assert len(huge.repeat(2).batch(10)) == 2 * 10**11
    assert next(iter(di.auto_shard(huge.shuffle(8).enumerate(), 4, 1)))[0] == 1


@pytest.mark.parametrize(
    "bounds", [(0, 2**63 - 1, 2**62), (2**63 - 9, 2**63 - 1, 3), (0, 1 - 2**63, -(2**60) - 1), (9, 0, -2)]
)
def test_a_range_is_exact_up_to_the_limits_of_int64(bounds):
    assert [int(number) for number in D.range(*bounds)] == list(range(*bounds))
    assert next(iter(D.range(*bounds).shard(2, 1).batch(9))).tolist() == list(range(*bounds)[1::2])
    assert sorted(D.range(*bounds).shuffle()) == sorted(range(*bounds))


@pytest.mark.parametrize(
    "combine",
    [
        lambda make: D.sample_from_datasets([make(), make()]),
        lambda make: D.range(2).interleave(lambda _: make(), 2),
        lambda make: make().concatenate(make()).shuffle(),
    ],
)
def test_combining_short_sources_of_large_rows_does_not_copy_them_whole(combine):
    images = np.zeros((200, 1 << 18), np.uint8)
    tracemalloc.start()
    try:
        assert sum(map(len, combine(lambda: D.from_tensor_slices(images)).batch(2))) == 400
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < images.nbytes / 2


def test_a_long_chain_of_concatenations():
    assert list(reduce(D.concatenate, map(D.from_tensors, range(1100)))) == list(range(1100))


def test_a_pickled_dataset_keeps_its_seeds_and_epoch(tmp_path):
    np.save(tmp_path / "big.npy", np.arange(100_000))
    dataset = D.from_npy(tmp_path / "big.npy").cache().shuffle().take(5)
    first = list(dataset)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 5000
    assert list(pickle.loads(pickled)) == list(dataset) != first


@pytest.mark.parametrize("seed", range(4))
def test_a_cache_calls_a_function_once_for_all_epochs(seed):
    calls = []
    dataset = D.range(30).map(lambda x: calls.append(x) or x).cache().shuffle(8)
    with odd_blocks(seed):
        next(iter(dataset))
        assert sorted(dataset) == sorted(dataset) == sorted(calls) == list(range(30))


def test_a_pipeline_imports_no_heavy_library():
    code = "import sys, distinput; list(distinput.Dataset.range(3).batch(2)); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"ray", "torch", "pyarrow", "jax"}.isdisjoint(modules.split())


def test_a_zip_of_one_dataset_adds_no_tuple():
    assert list(di.Dataset.zip(di.Dataset.range(3))) == [0, 1, 2]
    assert list(di.Dataset.zip((di.Dataset.range(2),))) == [(0,), (1,)]


def test_many_passes_of_a_short_source_get_the_randomness_of_single_passes():
    def draws(dataset):
        return list(dataset.repeat(3000).random_map(lambda x, rng: rng.integers(2**40), seed=0))

    assert draws(di.Dataset.range(3)) == draws(di.Dataset.range(3).take(3))
