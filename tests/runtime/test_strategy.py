"""Distributed datasets as users meet them, on real actors."""

import collections
import contextlib
import logging
import pickle
from itertools import islice

import numpy as np
import psutil
import pytest
from ray.util import get_current_placement_group, placement_group, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import Tally, frozen, inside, numbers, pid_of, read_together, rows, write_numbers

import distinput as di
from distinput.runtime.actors.placement import actor_options

Dataset = di.Dataset


@pytest.fixture
def strategy(strategies):
    return strategies(4, 2)


@pytest.fixture
def skewed(tmp_path):
    """Under FILE, worker 0 gets 50 rows and worker 1 gets 3."""
    files = write_numbers(tmp_path, [50, 3])
    return numbers(files).batch(8).with_options(auto_shard_policy=di.AutoShardPolicy.FILE)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"num_replicas": 0}, ValueError),
        ({"num_workers": 0}, ValueError),
        ({"num_replicas": 1.5}, TypeError),
        ({"timeout": 0}, ValueError),
        ({"timeout": "long"}, TypeError),
        ({"buffer_bytes": 0}, ValueError),
        ({"max_restarts": -2}, ValueError),
        ({"collective": "smoke"}, ValueError),
        ({"worker_options": ["cpu"]}, TypeError),
        ({"worker_options": {"colour": 1}}, ValueError),
        ({"replica_options": {"max_restarts": 1}}, ValueError),
        ({"input_workers": [("a", ["b"])]}, TypeError),
        ({"num_replicas": 3, "input_workers": di.InputWorkers([("/task:0", ["/gpu:0"])])}, ValueError),
    ],
)
def test_bad_strategy_arguments(arguments, error):
    with pytest.raises(error):
        di.Strategy(**arguments)


def test_bad_arguments_fail_where_they_are_written(strategy):
    batches = Dataset.range(8).batch(4)
    for error, call in [
        (TypeError, lambda: strategy.distribute_dataset([1, 2])),
        (ValueError, lambda: strategy.distribute_dataset(Dataset.range(8))),
        (ValueError, lambda: strategy.distribute_dataset(batches, remainder="wrap")),
        (TypeError, lambda: strategy.distribute_dataset(batches, count=3)),
        (ValueError, lambda: strategy.distribute_dataset(batches, readers=0)),
        (TypeError, lambda: strategy.distribute_datasets_from_function(batches)),
        (ValueError, lambda: strategy.distribute_dataset(batches).replica(4)),
        (ValueError, lambda: strategy.distribute_dataset(batches).replica(0, reader=1)),
        (ValueError, lambda: strategy.distribute_dataset(batches).set_epoch(-1)),
        (TypeError, lambda: strategy.run(print, args=3)),
        (ValueError, lambda: strategy.run(print, args=(di.PerReplica([1, 2]),))),
        (ValueError, lambda: strategy.reduce("median", di.PerReplica([1] * 4))),
        (TypeError, lambda: strategy.gather([1, 2])),
        (di.DistinputError, di.get_replica_context),
    ]:
        with pytest.raises(error):
            call()


def test_each_iter_is_the_next_epoch(strategy):
    dataset = Dataset.range(40).shuffle(seed=1).batch(8)
    expected = [np.concatenate(list(dataset)).tolist() for _ in range(4)]
    with strategy.distribute_dataset(lambda: dataset) as dist:
        assert (dist.epoch, dist.cardinality()) == (0, 5)
        assert rows(dist) == expected[0]
        first = iter(dist)
        assert rows([next(first)]) == expected[1][:8]
        assert dist.epoch == 2
        assert rows(dist) == expected[2]
        assert first.get_next_as_optional() is None
        with pytest.raises(di.OutOfRangeError):
            first.get_next()
        first.initialize()
        assert rows(first) == expected[3]
        dist.set_epoch(1)
        assert rows(pickle.loads(pickle.dumps(dist))) == expected[1]
        assert dist.epoch == 2


def test_leaving_an_endless_epoch_again_and_again(strategy, tmp_path):
    dataset = numbers(write_numbers(tmp_path, [30, 20])).shuffle(8, seed=0).repeat().batch(8)
    with strategy.distribute_dataset(dataset) as dist:
        epochs = [rows(islice(dist, 3)) for _ in range(10)]
        assert len(set(map(tuple, epochs))) == 10
        dist.set_epoch(4)
        assert rows(islice(dist, 3)) == epochs[4]


def test_streams_give_what_the_driver_gets(strategy, skewed):
    with strategy.distribute_dataset(skewed, readers=2) as dist:
        steps = list(dist)
        streams = [dist.replica(replica, reader) for replica in range(4) for reader in range(2)]
        for number, got in enumerate(read_together(streams, lambda stream: list(stream.steps()))):
            assert [frozen(step.value) for step in got] == [frozen(s.values[number // 2]) for s in steps]
            assert [step.count for step in got] == [step.count for step in steps]
            assert all(step.mask.all() and len(step.mask) == len(step.value) for step in got)
        assert dist.epoch == 2


def test_steps_can_be_iterated_again_or_stepped_through(strategies):
    with strategies(1, 3).distribute_dataset(Dataset.range(8).batch(2)) as dist:
        on_device = di.to_torch(dist.replica(0).steps())
        assert [len(list(on_device)) for _ in range(3)] == [4, 4, 4]
        steps = dist.replica(0).steps()
        assert [next(steps).value[0], next(steps).value[0], *(step.value[0] for step in steps)] == [
            0,
            2,
            4,
            6,
        ]


def test_fresh_copies_of_a_stream_go_on_to_the_next_epoch(strategy):
    dataset = Dataset.range(32).shuffle(seed=3).batch(32)
    with strategy.distribute_dataset(dataset) as dist:
        for _ in range(3):
            values = read_together([dist.replica(replica) for replica in range(4)])
            assert np.concatenate(values, axis=None).tolist() == next(iter(dataset)).tolist()


@pytest.mark.parametrize("size", [40, 10**9])
def test_reading_past_where_another_replica_left(strategies, size):
    with strategies(2, 2).distribute_dataset(Dataset.range(size).batch(4)) as dist:
        early, late = dist.replica(0), dist.replica(1)
        assert len(list(islice(early, 3))) == 3
        assert next(iter(early)).tolist() == [0, 1]
        steps = iter(late)
        assert [next(steps).tolist() for _ in range(3)] == [[2, 3], [6, 7], [10, 11]]
        with pytest.raises(di.DistinputError, match="replica 0 left epoch 0 at step 3"):
            next(steps)
        assert next(iter(late)).tolist() == [2, 3]


def test_a_replica_that_fetched_everything_still_hears_that_another_left(strategies):
    with strategies(2, 2).distribute_dataset(Dataset.range(40).batch(4)) as dist:
        early, late = dist.replica(0), iter(dist.replica(1))
        assert len(list(islice(late, 10))) == 10
        next(iter(early))
        iter(early)
        with pytest.raises(di.DistinputError, match="replica 0 left"):
            next(late)


def test_padding_gives_one_shape_and_masks(strategy, skewed):
    with strategy.distribute_dataset(skewed, remainder="pad") as dist:
        steps = list(dist)
        assert dist.element_spec == di.ArraySpec((2,), np.dtype(np.int64))
        assert {value.shape for step in steps for value in step.values} == {(2,)}
        assert sorted(np.concatenate([strategy.gather(step) for step in steps])) == list(range(53))
        for step in steps:
            assert step.count == sum(mask.sum() for mask in step.masks)
            assert strategy.reduce("mean", step, axis=0) == strategy.gather(step).mean()
            for value, mask in zip(step.values, step.masks, strict=True):
                assert set(value[~mask]) <= (set(value[mask]) or {0})
        doubled = strategy.run(lambda x: 2 * x, args=(steps[-1],))
        assert strategy.gather(doubled).tolist() == (2 * strategy.gather(steps[-1])).tolist()
        with pytest.raises(ValueError, match="steps"):
            iter(dist.replica(0))


def test_dropping_logs_how_many_rows_went(strategy, caplog):
    with strategy.distribute_dataset(Dataset.range(21).batch(8), remainder="drop") as dist:
        with caplog.at_level(logging.WARNING, "distinput"):
            assert rows(dist) == list(range(16))
        assert "5 rows" in caplog.text


def test_a_count_of_zero_is_not_the_end(strategy):
    with strategy.distribute_dataset(Dataset.range(24).batch(8), count=lambda x: (x // 8 == 2).sum()) as dist:
        assert [step.count for step in dist] == [0, 0, 8]
    with strategy.distribute_dataset(Dataset.range(8).batch(8), count=lambda x: len(x) / 16) as dist:
        assert [step.count for step in dist] == [0.5]


Row = collections.namedtuple("Row", "name tokens picture")


def test_every_kind_of_leaf_arrives(strategy):
    def make(x):
        return {
            "row": Row(f"n{x}\0", [7] * (x % 3), np.full((2, 2), x, np.uint8)),
            "raw": b"\0" * x,
            "on": x > 2,
        }

    dataset = Dataset.range(5).map(make).ragged_batch(4)
    with strategy.distribute_dataset(dataset) as dist:
        steps = list(dist)
    assert [frozen(strategy.gather(step)) for step in steps] == list(map(frozen, dataset))
    dry = steps[-1].values[-1]
    assert type(dry["row"]) is Row
    assert (len(dry["row"].tokens), dry["raw"].dtype, dry["on"].dtype) == (0, object, bool)


def test_one_replica_needs_no_batch_axis(strategies):
    dataset = Dataset.range(50).map(lambda x: np.arange(x % 3))
    with strategies(1, 3).distribute_dataset(dataset) as dist:
        assert list(map(frozen, dist.replica(0))) == list(map(frozen, dataset))


def test_input_workers_may_feed_different_numbers_of_devices(ray_session, tmp_path):
    workers = di.InputWorkers(
        [("/job:worker/task:0", ["/gpu:0", "/gpu:1"]), ("/job:worker/task:1", ["/gpu:0"])]
    )
    with di.Strategy(input_workers=workers) as strategy:
        assert (strategy.num_replicas, strategy.num_workers) == (3, 2)
        steps = list(strategy.distribute_dataset(numbers(write_numbers(tmp_path, [300])).batch(7)))
    assert sorted(rows(steps)) == list(range(300))
    assert {step.count for step in steps[:30]} == {7}


def test_actors_can_go_into_a_placement_group(ray_session):
    group = placement_group([{"CPU": 1}])
    options = {"scheduling_strategy": PlacementGroupSchedulingStrategy(group), "num_cpus": 0.25}
    try:
        with di.Strategy(2, 1, worker_options=options, replica_options=options) as strategy:
            dist = strategy.distribute_dataset(Dataset.range(4).batch(4))
            found = strategy.run(
                lambda s: (next(iter(s)).tolist(), get_current_placement_group().id), args=(dist,)
            )
        assert found.values == (([0, 1], group.id), ([2, 3], group.id))
    finally:
        remove_placement_group(group)


def test_a_placement_group_may_be_named_or_inherited(ray_session, monkeypatch):
    group = placement_group([{"CPU": 1}])
    try:
        with di.Strategy(replica_options={"placement_group": group, "num_cpus": 0.25}) as strategy:
            assert strategy.run(lambda: get_current_placement_group().id).values == (group.id,)
    finally:
        remove_placement_group(group)

    def placed(**options):
        return actor_options(options, "a" * 56)["scheduling_strategy"]

    trial = PlacementGroup(group.id, [{"CPU": 1}, {"GPU": 2}])
    monkeypatch.setattr("ray.util.get_current_placement_group", lambda: trial)
    assert placed(num_gpus=1).placement_group is trial
    assert placed(resources={"input": 1}) == "SPREAD"
    assert placed(num_gpus=0, resources={}).node_id == "a" * 56


def test_streams_have_a_length_where_it_is_known_and_can_be_closed(strategies):
    strategy, dataset = strategies(1, 3), Dataset.range(9).batch(2)
    with strategy.distribute_dataset(dataset) as dist:
        steps = dist.replica(0).steps()
        assert len(dist) == len(dist.replica(0)) == len(steps) == 5
        steps.set_epoch(3)
        iterator = iter(steps)
        next(iterator)
        assert steps.epoch == 4
        state = steps.state_dict()
        steps.close()
        assert steps.state_dict() == state
        for read in (lambda: next(iterator), lambda: iter(steps)):
            with pytest.raises(di.DistinputError, match="closed"):
                read()
        assert len(list(dist)) == 5
    for other in (dataset.repeat(), dataset.filter(len), dataset.take(0)):
        with strategy.distribute_dataset(other) as dist:
            assert dist and dist.replica(0) and dist.replica(0).steps()
            with contextlib.nullcontext() if other.cardinality() == 0 else pytest.raises(TypeError):
                assert len(dist) == 0


def test_ranks_that_each_draw_their_own_order_are_refused(strategy, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with strategy.distribute_dataset(Dataset.range(8).shuffle().batch(4)) as dist:
        own = dist.replica(1)
        with pytest.raises(di.DistinputError, match=r"distinput\.torch\.DataLoader"):
            iter(own)
        dist.replica(2)  # as on a rank that hands the others their streams
        assert len(list(own)) == 2
    with strategy.distribute_dataset(Dataset.range(8).shuffle(seed=1).batch(4)) as dist:
        assert len(list(dist.replica(1))) == 2


def test_a_stream_in_torchs_workers_is_refused(strategies):
    data = pytest.importorskip("torch.utils.data")

    class Wrapper(data.IterableDataset):
        def __iter__(self):
            return iter(dist.replica(0))

    with strategies(1, 3).distribute_dataset(Dataset.range(8).batch(4)) as dist:
        for workers in (1, 2):
            with pytest.raises(di.DistinputError, match=r"distinput\.torch\.DataLoader"):
                list(data.DataLoader(Wrapper(), num_workers=workers, multiprocessing_context="fork"))
        assert len(list(data.DataLoader(Wrapper()))) == 2


def test_gloo(ray_session, skewed):
    with di.Strategy(2, 2, collective="gloo") as strategy:
        first, second = strategy.distribute_dataset(skewed), strategy.distribute_dataset(skewed.repeat())
        assert sorted(rows(first)) == list(range(53))
        assert len(list(islice(second, 20))) == 20
        second.close()
        first.set_epoch(7)
        assert sorted(rows(first)) == list(range(53))
        assert (
            inside(strategy, "buffer", 1, lambda _: __import__("torch").distributed.get_backend()) == "gloo"
        )
        sockets = psutil.Process(pid_of(strategy, "buffer", 0)).net_connections()
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_default_backend_is_a_ray_collective_without_torch(strategy):
    def look(buffer):
        import sys

        collective = sys.modules["ray.util.collective"]
        names = [f"distinput-{job}" for job in buffer._jobs]
        return "torch" in sys.modules, {collective.get_collective_group_size(name) for name in names}

    with strategy.distribute_dataset(Dataset.range(8).batch(4)) as dist:
        list(dist)
        assert inside(strategy, "buffer", 1, look) == (False, {2})


@pytest.mark.parametrize("topology", [(4, 2), (1, 3)])
@pytest.mark.parametrize("files", [False, True])
def test_a_function_runs_once_for_each_example(strategies, tmp_path, topology, files):
    tally = Tally(tmp_path / "calls")
    source = numbers(write_numbers(tmp_path, [70, 0, 31])) if files else Dataset.range(101)
    with strategies(*topology).distribute_dataset(source.map(tally).shuffle(16).batch(8)) as dist:
        assert sorted(rows(dist)) == list(range(101))
    # Workers may have read ahead through one more epoch, and one call may have learnt the spec.
    counts = collections.Counter(tally.calls)
    assert set(counts) == set(range(101))
    assert sum(count - 2 for count in counts.values() if count > 2) <= 1


def explode(x):
    if x == 37:
        raise KeyError("no such thing")
    return x


def test_a_failing_function_reaches_every_replica_at_one_step(strategy, tmp_path):
    def until_error(stream):
        values = []
        with pytest.raises(di.DataError) as caught:
            values.extend(stream)
        return len(values), str(caught.value)

    dataset = numbers(write_numbers(tmp_path, [20, 40])).map(explode).batch(4)
    with strategy.distribute_dataset(dataset) as dist:
        [(steps, message)] = set(read_together([dist.replica(i) for i in range(4)], until_error))
        assert until_error(dist) == (steps, message)
    assert steps > 0
    for part in ("map(explode)", "worker ", "part-01.txt", "line 18", 'raise KeyError("no such thing")'):
        assert part in message


@pytest.mark.parametrize(
    "make",
    [
        lambda x: __import__("sys").exit(3),
        lambda x: next(iter(())),
        lambda x: {"lock": __import__("threading").Lock()},
        lambda x: np.zeros(x),
    ],
    ids=["exit", "stop", "unpicklable", "shapes"],
)
def test_no_failure_is_a_hang(strategy, make):
    with (
        strategy.distribute_dataset(Dataset.range(64).map(make).batch(16)) as dist,
        pytest.raises(di.DataError),
    ):
        list(dist)


def test_failures_outside_the_pipeline(strategy):
    with pytest.raises(di.DataError, match="not divisible by 4"):
        strategy.distribute_datasets_from_function(
            lambda c: Dataset.range(9).batch(c.get_per_replica_batch_size(7))
        )
    for leave in (lambda _: __import__("sys").exit(3), lambda _: next(iter(()))):
        with pytest.raises(di.DataError, match=r"SystemExit|StopIteration"):
            strategy.distribute_datasets_from_function(leave)
    with pytest.raises(di.DataError, match="count"):
        list(strategy.distribute_dataset(Dataset.range(8).batch(4), count=lambda x: x["tokens"]))
    with pytest.raises(di.DataError, match="no batch axis"):
        list(strategy.distribute_dataset(Dataset.range(8).map(abs)))


def test_workers_draw_the_same_seeds_inside_a_function(strategy):
    def build(context):
        return (
            Dataset.range(100)
            .shuffle()
            .shard(context.num_input_pipelines, context.input_pipeline_id)
            .batch(5)
        )

    with strategy.distribute_datasets_from_function(build) as dist:
        first, second = rows(dist), rows(dist)
        assert dist.cardinality() == 5
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second


def test_run_with_steps_streams_and_state(strategy, skewed):
    def add_step(batch, *, scale):
        state = di.get_replica_context().state
        batch *= scale
        state["total"] = state.get("total", 0) + batch.sum()
        return {"total": state["total"]}

    def add_epoch(stream):
        context = di.get_replica_context()
        total = sum(context.all_reduce("sum", {"x": batch.sum()})["x"] for batch in stream)
        return total, context.replica_id, context.num_replicas, context.state.pop("total")

    with strategy.distribute_dataset(skewed) as dist:
        for step in dist:
            totals = strategy.run(add_step, args=(step,), kwargs={"scale": di.PerReplica([2] * 4)})
        assert strategy.reduce("sum", totals) == {"total": 2 * sum(range(53))}
        results = strategy.run(add_epoch, args=(dist,))
        assert [result[:3] for result in results.values] == [(sum(range(53)), i, 4) for i in range(4)]
        assert dist.epoch == 2


def test_a_failure_in_one_replica_frees_the_others(strategy):
    def train(stream):
        context = di.get_replica_context()
        if context.replica_id == 2:
            raise ZeroDivisionError("the loss")
        for batch in stream:
            if context.replica_id:
                context.all_reduce("max", batch)

    with strategy.distribute_dataset(Dataset.range(8).repeat().batch(8)) as dist:
        with pytest.raises(ZeroDivisionError, match="the loss") as caught:
            strategy.run(train, args=(dist,))
        assert "replica 2" in caught.value.__notes__[0]
        firsts = strategy.run(lambda stream: next(iter(stream)), args=(dist,))
        assert strategy.gather(firsts).tolist() == list(range(8))


def test_reduce_and_gather(strategy):
    value = di.PerReplica(
        [np.array([[1.0, 8.0], [3.0, 2.0]]), np.array([[5.0, 2.0]]), np.empty((0, 2)), None]
    )
    assert strategy.reduce("mean", value, axis=0).tolist() == [3, 4]
    assert strategy.reduce("MAX", value, axis=0).tolist() == [5, 8]
    assert strategy.gather(value).shape == (3, 2)
    assert [strategy.reduce(op, di.PerReplica([1, 2, 3, 6])) for op in ("sum", "mean", "min", "max")] == [
        12,
        3,
        1,
        6,
    ]
    with pytest.raises(ValueError, match="axis=0"):
        strategy.reduce("sum", value)


def test_two_datasets_share_a_strategy(strategy):
    train = strategy.distribute_dataset(Dataset.range(100).repeat().batch(10))
    valid = strategy.distribute_dataset(Dataset.range(-7, 0).batch(4))
    with train, valid:
        for number, step in enumerate(islice(train, 5)):
            assert rows([step]) == list(range(10 * number, 10 * number + 10))
            assert rows(valid) == list(range(-7, 0))
    with pytest.raises(di.DistinputError, match="closed"):
        iter(train)


def test_the_smallest_budget_still_flows(ray_session):
    with di.Strategy(2, 1, buffer_bytes=1) as strategy:
        dist = strategy.distribute_dataset(Dataset.range(12).map(lambda x: np.full(99_999, x)).batch(4))
        assert [step.values[1][0, 0] for step in dist] == [2, 6, 10]


def test_explain_says_where_and_why(strategy, skewed, tmp_path):
    lines = numbers(write_numbers(tmp_path, [5, 5]))
    assert (
        "from_text(2 files): each piece is read by one worker"
        in strategy.distribute_dataset(lines.batch(4)).explain()
    )
    assert "under FILE, by files" in strategy.distribute_dataset(skewed).explain()


def test_progress_knows_the_total(strategy, capsys):
    with strategy.distribute_dataset(Dataset.range(40).batch(8)) as dist:
        assert len(list(islice(di.progress(dist, "epoch [1]"), 3))) == 3
    shown = capsys.readouterr().err
    assert "epoch [1]" in shown
    assert "/5" in shown
