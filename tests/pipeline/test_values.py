"""A function gets what the one before it returned, until `batch` or the pipeline's end makes arrays."""

import errno
import pickle
import threading
from collections import OrderedDict, UserDict
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import pytest
from pipelines import plain
from simulation import Simulation

import distinput as di
from distinput.pipeline.core.batches import cuttable
from distinput.pipeline.core.blocks import advanced
from distinput.pipeline.core.limit import Limit
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context
from distinput.pipeline.core.origins import Failure, Loss

torch = pytest.importorskip("torch")
D = di.Dataset

VALUES = {
    "int": lambda: 3,
    "list": lambda: [1, 2],
    "tensor": lambda: torch.ones(2),
    "mapping": lambda: UserDict(ids=[1, 2]),
    "nest": lambda: OrderedDict(ids=[[1], [2, 3]], pair=(1.5, torch.ones(1))),
}
BETWEEN = {
    "map": lambda d: d.map(lambda x: x),
    "threads": lambda d: d.map(lambda x: x, 2),
    "random_map": lambda d: d.random_map(lambda x, rng: x),
    "filter": lambda d: d.filter(lambda x: True),
    "cache": lambda d: d.cache().repeat(2),
    "shuffle": lambda d: d.shuffle(2),
    "zip": lambda d: D.zip(d, D.range(9)).map(lambda x, _: x),
    "enumerate": lambda d: d.enumerate().map(lambda _, x: x),
    "mix": lambda d: D.sample_from_datasets([d, d.map(lambda x: x)]),
    "ignore_errors": lambda d: d.enumerate().map(lambda n, x: x if n else 1 // 0).ignore_errors(),
    "flat_map": lambda d: d.flat_map(lambda x: D.from_sequence([x])),
    "unbatch": lambda d: d.map(lambda x: [x, x]).unbatch(),
    "collate_fn": lambda d: d.batch(2, collate_fn=lambda examples: examples[0]),
}


def types(value):
    if isinstance(value, dict | UserDict):
        return type(value), {key: types(child) for key, child in value.items()}
    return type(value), list(map(types, value)) if isinstance(value, list | tuple) else None


@pytest.mark.parametrize("between", BETWEEN)
def test_values_keep_their_types_between_functions(between):
    for make in VALUES.values():
        for source in (
            D.range(3).map(lambda _, make=make: make()),
            D.from_sequence([make()] * 3),
            D.from_generator(lambda make=make: [make()] * 3),
        ):
            assert set(BETWEEN[between](source).map(lambda x: repr(types(x)))) == {repr(types(make()))}


@pytest.mark.parametrize("between", sorted(BETWEEN.keys() - {"collate_fn"}))
def test_values_keep_their_types_between_workers(between):
    for make in VALUES.values():
        source = D.from_generator(lambda make=make: [make()] * 6).map(lambda x: x)
        dataset = BETWEEN[between](source).map(lambda x: repr(types(x))).batch(2)
        assert set(np.concatenate(Simulation(dataset, 2, 2).values())) == {repr(types(make()))}


def test_the_end_of_a_pipeline_makes_arrays():
    [element] = D.range(1).map(lambda _: UserDict(ids=[1, 2], x=torch.ones(1), n=2))
    assert type(element) is dict
    assert plain(element) == plain({"ids": np.array([1, 2]), "x": np.ones(1, "f4"), "n": np.int64(2)})


def test_changing_a_list_or_tensor_harms_no_source():
    def change(example):
        example["ids"].append(0)
        example["x"] += 1
        return len(example.pop("ids")) + int(example["x"])

    examples = [UserDict(ids=[1], x=torch.zeros(()))]
    for source in D.from_sequence(examples), D.from_generator(lambda: examples):
        for dataset in source, source.cache():
            assert list(dataset.repeat(3).map(change)) == [3] * 3
            assert list(dataset.repeat(3).batch(1, collate_fn=lambda one: change(*one))) == [3] * 3


@pytest.mark.parametrize("mapping", [UserDict, MappingProxyType])
def test_any_mapping_is_a_dict(mapping):
    expected = plain([{"ids": np.array([[1, 0], [1, 1]])}])
    examples = D.from_sequence([mapping({"ids": [1]}), {"ids": [1, 1]}])
    assert plain(list(examples.padded_batch(2, padding_values={"ids": 0}))) == expected
    columns = mapping({"ids": [[1, 0], [1, 1]]})
    assert plain(list(D.from_tensor_slices(columns).batch(2))) == expected
    assert plain(list(D.range(2).batch(2).map(lambda _: columns, vectorized=True))) == expected


def test_bfloat16():
    rows = torch.tensor([[256.0, 0.5], [1.0, -3.0]], dtype=torch.bfloat16)
    for source in D.from_sequence(list(rows)), D.from_tensor_slices(rows), D.range(2).map(lambda n: rows[n]):
        for dataset in source.batch(2), source.padded_batch(2):
            [batch] = di.to_torch(dataset)
            assert batch.dtype == torch.bfloat16 and batch.equal(rows)
            assert dataset.element_spec.dtype.name == "bfloat16"
    [scalars] = di.to_torch(D.from_sequence(list(rows[0])).batch(2))
    assert scalars.dtype == torch.bfloat16 and next(iter(di.to_torch([rows]))).equal(rows)


def test_bfloat16_is_reduced_without_rounding():
    from distinput.runtime.replicas.reductions import reduce

    values = di.PerReplica([torch.tensor([x], dtype=torch.bfloat16, requires_grad=True) for x in (256, 1)])
    assert reduce("sum", values, None).tolist() == [257] and reduce("sum", values, 0) == 257


def only_block(dataset):
    [(_, block)] = dataset.plan.run(Context(Meter()), None)
    return block


def test_a_collate_fn_gets_the_examples_of_one_piece_and_its_result_is_left_alone():
    loaded = []
    examples = D.range(8).map(lambda n: loaded.append(n) or [int(n)])
    dataset = examples.batch(4, collate_fn=lambda rows: {"rows": rows}).map(lambda value: [value, 0.5])
    block = only_block(dataset)
    assert block.sizes().tolist() == [4, 4]
    pieces, _ = advanced(block.cut(np.array([0, 1]), np.array([2, 2]), np.array([4, 3])), Limit())
    assert pieces.force().elements() == [[{"rows": [[2], [3]]}, 0.5], [{"rows": [[6]]}, 0.5]]
    assert loaded == [2, 3, 6]


def test_collated_values_reach_the_replicas_as_they_were_returned(strategies):
    def collate(examples):
        return [torch.stack(examples).T.bfloat16(), UserDict(rows=len(examples)), np.random.rand()]

    dataset = D.range(7).map(lambda n: torch.full((3,), int(n))).batch(4, collate_fn=collate)
    with strategies(2, 2).distribute_dataset(dataset) as dist:
        values = [value for step in dist for value in step.values]
    assert [value[0][0].tolist() for value in values] == [[0, 1], [2, 3], [4, 5], [6]]
    assert {(type(value), value[0].dtype, type(value[1])) for value in values} == {
        (list, torch.bfloat16, UserDict)
    }
    assert len({value[2] for value in values}) == 4


def test_an_error_from_a_worker_has_its_cause(strategies):
    class Missing(KeyError):
        pass

    def load(row):
        raise Missing(row)

    dist = strategies(2, 2).distribute_dataset(D.range(4).map(load).filter(bool).batch(2))
    with dist, pytest.raises(di.DataError, match="in load") as caught:
        list(dist)
    assert type(caught.value.__cause__) is Missing


@pytest.mark.parametrize(
    "follow",
    [
        lambda d: d.unbatch(),
        lambda d: d.rebatch(2),
        lambda d: d.map(len).prefetch().repeat(),
        lambda d: d.shard(2, 0),
        lambda d: d.filter(len),
        lambda d: D.zip(d, d),
    ],
)
def test_only_maps_follow_a_collate_fn(follow):
    with pytest.raises(ValueError, match="Only map and prefetch may follow"):
        follow(D.range(8).batch(4, collate_fn=list))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: {"x": x, "time_major": x.T}, r"4 rows .* but batch\['time_major'\] has shape \(6, 4\)\."),
        (lambda x: (x.T, x.T), r"batch\[0\] has shape \(6, 4\) and batch\[1\]"),
        (lambda x: {"x": x, "mix": 0.5}, r"batch\['mix'\] has shape \(\)"),
        (lambda x: x[:2], r"but batch has shape \(2, 6\)"),
    ],
)
def test_a_result_that_is_not_rows_cannot_be_cut(fn, message):
    batches = D.from_tensor_slices(np.zeros((8, 6))).batch(4)
    with pytest.raises(di.DataError, match=message):
        raise cuttable(only_block(batches.map(fn))).force().elements()[1].error()
    assert not cuttable(only_block(batches.map(np.transpose).map(lambda x: list(x.T)))).force().failures()


@pytest.mark.parametrize("odd", [{"a": [1, 2]}, {"b": [1]}, {"a": ["text"]}])
@pytest.mark.parametrize("row", range(5))
def test_a_batching_error_names_the_odd_record(row, odd):
    with pytest.raises(di.DataError) as caught:
        list(D.range(5).map(lambda n: odd if n == row else {"a": [1]}).batch(5))
    assert caught.value.record == f"row {row}"


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    "fail", [raising(MemoryError), raising(OSError(errno.ENOMEM, "")), lambda *_: torch.empty(1 << 50)]
)
def test_running_out_of_memory_is_never_skipped(fail):
    for dataset in D.range(3).map(fail), D.range(3).filter(fail), D.from_generator(fail):
        with pytest.raises(di.DataError, match="ignore_errors cannot tell"):
            list(dataset.ignore_errors())


class Picky(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} {two}")


@pytest.mark.parametrize(
    ("error", "kept"), [(KeyError("a"), True), (Picky("a", "b"), False), (KeyError(threading.Lock()), False)]
)
def test_a_failure_travels_with_its_place_and_traceback(error, kept):
    failure = only_block(D.range(3).map(raising(error))).force().elements()[2]
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(failure))))
    assert type(copy) is Failure and copy.loss is Loss.ELEMENT
    for sent in copy.error(), pickle.loads(pickle.dumps(failure.error())):
        assert str(sent) == str(failure.error()) and "in fail" in str(sent) and sent.record == "row 2"
        assert type(sent.__cause__) is (type(error) if kept else type(None))


class Lazy:
    """Opens what cannot be pickled on first use, as a dataset over HDF5 does."""

    handle = None

    def __len__(self):
        return 4

    def __getitem__(self, row):
        self.handle = self.handle or threading.Lock()
        return row


@pytest.mark.parametrize(
    "use",
    [
        D.from_sequence,
        lambda lazy: D.range(4).map(lazy.__getitem__),
        lambda lazy: D.range(0).map(lazy.__getitem__),
        lambda lazy: D.range(4).filter(lambda row: lazy[row]).map(abs),
        lambda lazy: D.from_generator(lambda: [lazy[0]]),
        lambda lazy: D.range(4).concatenate(D.range(1).flat_map(lambda _: D.from_sequence(lazy))),
    ],
)
def test_learning_the_spec_leaves_the_users_objects_alone(use):
    assert use(lazy := Lazy()).element_spec.dtype == np.int64
    assert lazy.handle is None


def test_the_spec_of_what_cannot_be_copied_is_still_learnt():
    lazy = Lazy()
    lazy[0]
    assert D.from_sequence(lazy).element_spec.dtype == np.int64


@dataclass(frozen=True)
class Chat:
    turns: list


def turns(count):
    return [{"text": "a"} for _ in range(count)]


KEPT = {
    "cached dataclasses": lambda: D.range(1, 3).map(lambda n: Chat(turns(n))).cache(),
    "listed dataclasses": lambda: D.from_sequence([Chat(turns(1)), Chat(turns(2))]),
    "slices": lambda: D.from_tensor_slices([turns(1), turns(2)]),
    "joined slices": lambda: D.from_tensor_slices([turns(1)]).concatenate(D.from_tensor_slices([turns(1)])),
    "cached batches": lambda: D.range(4).map(lambda _: turns(1)).batch(2).map(np.ravel).cache(),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("name", KEPT)
def test_a_change_deep_in_a_value_reaches_no_later_pass(name, shuffled):
    def change(chat):
        turn = getattr(chat, "turns", chat)[0]
        turn["text"] += "!"
        return turn["text"]

    dataset = KEPT[name]().repeat(3)
    assert list((dataset.shuffle() if shuffled else dataset).map(change)) == ["a!"] * 6


@pytest.mark.parametrize("kind", [UserDict, OrderedDict])
def test_a_full_cache_keeps_the_type_of_a_mapping_of_arrays(kind):
    cached = D.range(3).map(lambda _: kind(ids=np.ones(2))).cache().repeat(2)
    assert list(cached.map(lambda x: type(x).__name__)) == [kind.__name__] * 6


def test_a_batch_of_uneven_chats_advises_a_collate_fn():
    with pytest.raises(di.DataError, match="collate_fn"):
        list(D.range(1, 3).map(turns).batch(2))
