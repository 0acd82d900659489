"""The cases recorded from TensorFlow, under the rules in conformance/README.md."""

import json
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

import pytest
from conformance_cases import assert_fits, build, build_for_worker, decode, encode, load

import distinput as di

CLEAR_ERRORS = (ValueError, TypeError, FileNotFoundError, di.ShardingError, di.DataError)
POSITIONAL_OPERATIONS = {"take", "skip", "shard", "zip", "enumerate"}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["id"] for case in cases])


@pytest.fixture
def folder(case, tmp_path):
    case.write_files(tmp_path)
    return tmp_path


def must_refuse(case):
    result = case["result"]
    if not case.quirk and any({"error", "errors"} & part.keys() for part in result.get("shards", [result])):
        return True
    if case.workers > 1 and case.get("policy") == "HINT":
        return sum("SHARD_HINT" in operation for operation in case["pipeline"]) != 1
    return case.workers > 1 and case.get("policy") == "FILE" and case.quirk == "too_few_files"


@contextmanager
def refusal_where_allowed(case):
    try:
        yield
    except di.ShardingError:
        positional = case.drops_remainder or POSITIONAL_OPERATIONS.intersection(case.operations)
        if not (case.get("policy") == "FILE" and case.workers > 1 and positional):
            raise


def multiset(examples):
    return Counter(json.dumps(example, sort_keys=True) for example in examples)


def assert_exactly_once(case, examples):
    if case.drops_remainder and "files" in case:
        assert len(examples) == len(case["undistributed"])
        assert multiset(examples) <= multiset(case.lines)
    else:
        assert multiset(examples) == multiset(case["undistributed"])


def encode_checked(case, values):
    for value in values:
        if value is not None:
            assert_fits(value, case["spec"])
    return [encode(value) for value in values]


# One process


@each(load("pipeline"))
def test_pipeline(case, folder):
    expected = case["result"].get("values", [])
    if must_refuse(case):
        before_error = []
        with pytest.raises(CLEAR_ERRORS):
            for value in build(case["pipeline"], folder):
                before_error.append(encode(value))
        assert before_error == expected[: len(before_error)]
        return
    dataset = build(case["pipeline"], folder)
    assert encode_checked(case, list(dataset)) == expected
    if expected:  # Without an element to look at, what a function returns cannot be known.
        assert_fits(dataset.element_spec, case["spec"], spec_of_leaf=lambda spec: spec)


@each(load("auto_shard"))
def test_auto_shard(case, folder):
    def read_shard(index):
        policy = di.AutoShardPolicy[case["policy"]]
        return list(di.auto_shard(build(case["pipeline"], folder), case.workers, index, policy=policy))

    if must_refuse(case):
        for index in case["indices"]:
            with pytest.raises(CLEAR_ERRORS):
                read_shard(index)
        return
    with refusal_where_allowed(case):
        shards = [read_shard(index) for index in case["indices"]]
        encoded = [encode_checked(case, shard) for shard in shards]
        if case["policy"] == "AUTO" or (case.quirk and case["policy"] != "OFF"):
            assert_exactly_once(case, case.examples(value for shard in shards for value in shard))
        elif case["policy"] == "FILE" and {"flat_map_lines", "flat_map"} <= set(case.operations):
            assert encoded == [examples_of_dealt_files(case, index) for index in case["indices"]]
        else:
            assert encoded == [shard["values"] for shard in case["result"]["shards"]]


def examples_of_dealt_files(case, index):
    lines = {line for name in sorted(case["files"])[index :: case.workers] for line in case["files"][name]}
    return [example for example in case["undistributed"] if example in lines]


# Several devices


def none_at_end(get_next, *device):
    try:
        value = get_next(*device)
    except di.OutOfRangeError:
        return None
    assert value is not None
    return value


@each(load("multi_device"))
@pytest.mark.usefixtures("ray_session")
def test_multi_device(case, folder):
    devices = [f"/cpu:{index}" for index in case["devices"]]
    expected = case["result"]["replies"]
    with di.MultiDeviceIterator(build(case["pipeline"], folder), devices, max_buffer_size=16) as iterator:
        if case["method"] == "get_next_for_device":
            values = [none_at_end(iterator.get_next, devices[position]) for position in case["calls"]]
            assert encode_checked(case, values) == expected
            return
        optional = case["method"] == "get_next_as_optional"
        ask = iterator.get_next_as_optional if optional else partial(none_at_end, iterator.get_next)
        replies = [ask() for _ in expected]
        assert [reply and encode_checked(case, reply) for reply in replies] == expected

        last_round = [none_at_end(iterator.get_next, position) for position in range(len(devices))]
        values = [value for reply in [*replies, last_round] for value in reply or ()]
        assert case.examples(values) == case["undistributed"]
        assert all(none_at_end(iterator.get_next, position) is None for position in range(len(devices)))


# Distributed

DISTRIBUTED = load("distribute_dataset") + load("distribute_from_function")


@each(sorted(DISTRIBUTED, key=lambda case: (case.workers, case.replicas)))  # Neighbours share a strategy.
def test_distributed(case, folder, strategies):
    strategy = strategies(case.replicas, case.workers)
    if must_refuse(case):
        with pytest.raises(CLEAR_ERRORS):
            read_steps(case, folder, strategy)
        return
    with refusal_where_allowed(case):
        steps = read_steps(case, folder, strategy)
        for step in steps:
            assert len(step) == case.replicas
            assert case.examples(step), "a step is empty on all replicas"
            assert not case.batched or all(value is not None for value in step)
            encode_checked(case, step)
        if "max_steps" in case:
            assert len(steps) == case["max_steps"]
        recorded = [[decode(value) for value in step] for step in case["result"].get("steps", [])]
        if "padded_batch" in case.operations:
            assert all(width(ours) <= width(theirs) for ours, theirs in zip(steps, recorded, strict=True))
        if case["kind"] == "distribute_dataset":
            check_split_batches(case, steps, recorded, folder)
        else:
            check_dealt_elements(case, steps, recorded)


def read_steps(case, folder, strategy):
    if case["kind"] == "distribute_dataset":
        policy = di.AutoShardPolicy[case["policy"]]
        dataset = build(case["pipeline"], folder).with_options(auto_shard_policy=policy)
        distributed = strategy.distribute_dataset(dataset)
    else:
        distributed = strategy.distribute_datasets_from_function(partial(build_for_worker, case, folder))
    with closing(distributed):
        return [step.values for step in islice(distributed, case.get("max_steps"))]


def width(step):
    return max(value.shape[1] for value in step if len(value))


def all_examples(case, steps):
    return case.examples(value for step in steps for value in step)


def examples_by_worker(case, steps):
    run = case["replicas_per_worker"]
    firsts = range(0, case.replicas, run)
    return [all_examples(case, [step[first : first + run] for step in steps]) for first in firsts]


def assert_shared_evenly(case, step):
    shares = [len(case.examples([value])) for value in step]
    assert max(shares) - min(shares) <= 1, shares


def check_dealt_elements(case, steps, recorded):
    def by_replica(some_steps):
        return [[case.examples([value]) for value in step] for step in some_steps]

    if case.quirk in ("partial_round_dropped", "phantom_zeros"):
        assert_exactly_once(case, all_examples(case, steps))
    else:
        assert by_replica(steps) == by_replica(recorded)


def check_split_batches(case, steps, recorded, folder):
    policy, endless = case["policy"], "max_steps" in case
    examples = all_examples(case, steps)
    in_order = policy == "DATA" or (policy == "AUTO" and "files" not in case)

    if in_order and endless:
        assert examples == case.examples(islice(build(case["pipeline"], folder), len(steps)))
    elif in_order:
        assert examples == case["undistributed"]

    if not case.quirk and (in_order or case.workers == 1):
        assert [multiset(case.examples(step)) for step in steps] == [
            multiset(case.examples(step)) for step in recorded
        ]
        for step in steps:
            if len(case.examples(step)) == case.batch_size:
                assert_shared_evenly(case, step)

    if not case.quirk and policy == "FILE":
        assert examples_by_worker(case, steps) == examples_by_worker(case, recorded)
    elif policy == "OFF":
        assert examples_by_worker(case, steps) == [case["undistributed"]] * case.workers
    elif not endless:
        assert_exactly_once(case, examples)
    elif policy == "AUTO" and case.workers > 1:
        assert set(examples) <= set(case.lines)
        for step in steps:
            assert len(case.examples(step)) == case.batch_size
            assert_shared_evenly(case, step)
