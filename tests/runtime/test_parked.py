"""Large values go from a worker's memory straight to the replica that `run` gives them to."""

import gc
import pickle
import time

import numpy as np
import pytest
from support import frozen, kill

import distinput as di
from distinput.runtime.replicas import group as replicas

ROW = 40_000


def rows_of(count):
    return di.Dataset.range(count).map(lambda x: {"id": x, "row": np.full(ROW, x)}).batch(8)


def keep(value):
    di.get_replica_context().state.setdefault("kept", []).append(value)


def take_kept():
    return di.get_replica_context().state.pop("kept")


@pytest.fixture(scope="module")
def strategy(ray_session):
    with di.Strategy(2, 1, buffer_bytes=8 << 20, timeout=60) as strategy:
        yield strategy


@pytest.mark.parametrize("remainder", ["partial", "pad"])
def test_values_stay_whole_in_replicas_and_skip_the_driver(strategy, monkeypatch, remainder):
    sent, call = [], replicas.Client.call

    def measured(client, role, number, method, *arguments):
        if method == "run":
            sent.append(len(pickle.dumps(arguments[2:])))
        return call(client, role, number, method, *arguments)

    monkeypatch.setattr(replicas.Client, "call", measured)
    with strategy.distribute_dataset(rows_of(165), remainder=remainder) as dist:
        expected = [frozen(step)[0] for step in dist]
        for step in dist:  # Many times the budget, so every slot is reused.
            strategy.run(keep, args=(step,))
    assert len(sent) == 42 and max(sent) < 2000
    kept = strategy.run(take_kept).values
    assert [tuple(map(frozen, values)) for values in zip(*kept, strict=True)] == expected


def test_a_change_on_the_driver_reaches_the_replica_and_not_the_reverse(strategy):
    def double(value):
        value["row"] *= 2
        return value["row"][:, 0].tolist()

    with strategy.distribute_dataset(rows_of(8)) as dist:
        [step] = dist
        assert strategy.run(double, args=(step,)).values == ([0, 2, 4, 6], [8, 10, 12, 14])
        step.values[0]["row"] += 100
        assert strategy.run(double, args=(step,)).values == ([200, 202, 204, 206], [8, 10, 12, 14])
        step.values = step.values[::-1]
        assert strategy.run(double, args=(step,)).values == ([8, 10, 12, 14], [200, 202, 204, 206])


def test_a_step_outlasts_its_worker_and_can_be_pickled(strategy):
    def total(value):
        return di.get_replica_context().all_reduce("sum", value["row"].sum())

    with strategy.distribute_dataset(rows_of(16)) as dist:
        first, second = dist
        kill(strategy, "worker", 0)
        assert len(list(dist)) == 2
    assert strategy.run(total, args=(first,)).values == (28 * ROW,) * 2
    assert strategy.gather(pickle.loads(pickle.dumps(second)))["row"][:, -1].tolist() == list(range(8, 16))


def test_a_replica_that_is_late_for_a_failed_run_never_gets_another_value(strategy, tmp_path):
    def fail_or(fn):
        def work(*arguments):
            if di.get_replica_context().replica_id == 0:
                raise ZeroDivisionError
            fn(*arguments)

        return work

    def wait_for_gate():
        while not (tmp_path / "gate").exists():
            time.sleep(0.01)

    with strategy.distribute_dataset(rows_of(400)) as dist:
        steps = iter(dist)
        for fn, count in (wait_for_gate, 0), (keep, 1):
            try:
                strategy.run(fail_or(fn), args=[next(steps) for _ in range(count)])
            except ZeroDivisionError:
                continue
            finally:
                gc.collect()
        assert sum(1 for _ in steps) == 49
        (tmp_path / "gate").touch()
        _, kept = strategy.run(lambda: di.get_replica_context().state.pop("kept", [])).values
    # The worker may have needed the room, and then the function is not called.
    assert [value["row"][:, -1].tolist() for value in kept] in ([], [[4, 5, 6, 7]])
