import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import (
    Tally,
    at_each_signal_point,
    frozen,
    leads_of_interrupting_saves,
    numbers,
    read_together,
    rows,
    write_numbers,
)

import distinput as di

Dataset = di.Dataset
Policy = di.AutoShardPolicy


@pytest.fixture
def dataset(tmp_path):
    return numbers(write_numbers(tmp_path, [60, 5, 0, 35])).shuffle(16).batch(12)


def test_any_replicas_state_is_the_checkpoint_of_all(strategies, dataset):
    def three_steps(stream):
        for number, _ in enumerate(stream):
            if number == 2:
                break
        return stream.state_dict()

    def the_rest(stream, state):
        stream.load_state_dict(state)
        return list(stream)

    strategy = strategies(4, 2)
    with strategy.distribute_dataset(dataset) as dist:
        expected = list(dist)[3:]
        dist.set_epoch(0)
        states = strategy.run(three_steps, args=(dist,))
        for state in (*states.values, dist.state_dict()):
            dist.load_state_dict(state)
            assert list(map(frozen, dist)) == list(map(frozen, expected))
        rests = strategy.run(the_rest, args=(dist, states))
        assert rows(map(di.PerReplica, zip(*rests.values, strict=True))) == rows(expected)
        dist.load_state_dict(dist.state_dict())
        assert dist.epoch == 1


def test_a_state_loaded_on_the_driver_reaches_streams_made_before(strategies, dataset):
    with strategies(4, 2).distribute_dataset(dataset) as dist:
        before = rows(islice(dist, 2))
        state = dist.state_dict()
    with strategies(3, 3).distribute_dataset(dataset) as dist:
        streams = [dist.replica(replica) for replica in range(3)]
        dist.load_state_dict(state)
        dist.set_epoch(0)  # as a loop over epochs does; it must not undo the load
        after = [row for values in read_together(streams) for value in values for row in value]
    assert sorted(before + after) == list(range(100))


def test_replicas_that_disagree_are_told(strategies, dataset):
    with strategies(3, 3).distribute_dataset(dataset) as dist:
        iter(dist.replica(0))
        with pytest.raises(di.CheckpointError, match="same state and epoch"):
            dist.replica(1).set_epoch(5)


def test_a_state_outlives_an_error_and_the_dataset(strategies):
    with strategies(4, 2).distribute_dataset(
        Dataset.range(-20, 20).map(lambda x: 1 // int(x)).batch(8)
    ) as dist:
        with pytest.raises(di.DataError):
            list(dist)
        state = dist.state_dict()
    assert json.loads(state["state"])["step"] == 2
    assert dist.state_dict() == state


@pytest.mark.parametrize("closed", ["dataset", "strategy"])
def test_a_state_after_closing_has_what_streams_read(ray_session, dataset, closed):
    def read(stream, steps):
        list(islice(stream, steps))
        return stream.state_dict()

    with di.Strategy(2, 1) as strategy:
        loaded, iterated, finished = dists = [strategy.distribute_dataset(dataset) for _ in range(3)]
        loaded.load_state_dict(loaded.state_dict())
        next(iter(iterated))
        finished.set_epoch(3)
        states = [
            strategy.run(read, args=(dist, steps)).values[0]
            for dist, steps in zip(dists, (2, 3, None), strict=True)
        ]
        for dist in dists * 2 if closed == "dataset" else ():
            dist.close()
    assert [dist.state_dict() for dist in dists] == states


def test_a_signal_handler_may_save_at_any_moment(strategies):
    with strategies(4, 2).distribute_dataset(Dataset.range(40_000).map(abs).batch(8)) as dist:
        assert leads_of_interrupting_saves(iter(dist)) == {0}


def place(saver):
    saved = json.loads(saver.state_dict()["state"])
    return saved["epoch"], saved["step"]


@pytest.mark.parametrize("stream", [False, True], ids=["driver", "stream"])
def test_a_signal_handler_may_save_while_an_epoch_begins(strategies, stream):
    with strategies(1, 1).distribute_dataset(Dataset.range(40).batch(8)) as dist:
        reader = dist.replica(0) if stream else dist
        for epoch in range(3):
            places = set()
            with at_each_signal_point(lambda: places.add(place(reader))):  # noqa: B023
                iterator = iter(reader)
            assert places == {(epoch, 0)}
            assert len(list(iterator)) == 5


@pytest.mark.parametrize("restore", ["load_state_dict", "set_epoch"])
def test_steps_go_on_from_a_restore_after_a_peek(strategies, restore):
    with strategies(1, 1).distribute_dataset(Dataset.range(10).batch(2)) as dist:
        stream = dist.replica(0)
        steps = stream.steps()
        next(steps)
        start, first = (steps.state_dict(), 2) if restore == "load_state_dict" else (3, 0)
        next(steps)
        getattr(stream, restore)(start)
        assert next(steps).value[0] == first
        getattr(stream, restore)(start)
        assert [step.value[0] for step in steps] == list(range(first, 10, 2))


@pytest.mark.parametrize("topology", [(4, 2), (3, 3)], ids=["same", "other"])
def test_a_save_at_any_step_resumes_there(strategies, tmp_path, topology):
    dataset = numbers(write_numbers(tmp_path, [3000] * 6))
    dataset = dataset.filter(lambda x: x // 3000 % 2 or x % 5 == 0).shuffle(64).batch(6)
    with strategies(4, 2).distribute_dataset(dataset) as dist:
        next(iter(dist))
        start = dist.state_dict()
    with strategies(*topology).distribute_dataset(dataset) as dist:
        dist.load_state_dict(start)
        iterator, seen, states = iter(dist), [], []
        for step in iterator:
            seen.append(frozen(step))
            states.append(dist.state_dict())
            assert iterator.state_dict() == states[-1]
        assert len(seen) > 1001
        for number in (0, 998, 999, 1000, len(seen) - 1):
            dist.load_state_dict(states[number])
            assert list(map(frozen, dist)) == seen[number + 1 :]


def test_a_state_follows_whatever_ends_a_loop_midway(strategies):
    with strategies(4, 2).distribute_dataset(Dataset.range(80_000).batch(8)) as dist:
        start = dist.state_dict()

        def midway():
            dist.load_state_dict(start)
            iterator = iter(dist)
            return iterator, [(dist.state_dict(), iterator.state_dict()) for _ in islice(iterator, 700)][-1]

        iterator, states = midway()
        iterator.close()
        assert (dist.state_dict(), iterator.state_dict()) == states
        iterator, _ = midway()
        dist.set_epoch(4)
        assert (place(dist), place(iterator)) == ((4, 0), (0, 700))
        iterator, _ = midway()
        iterator.initialize()
        assert place(dist) == place(iterator) == (1, 0)


def test_one_process_and_distributed_states_are_exchangeable(strategies, dataset):
    iterator = iter(dataset)
    start, expected = iterator.state_dict(), np.concatenate(list(iterator)).tolist()
    iterator.load_state_dict(start)
    before = next(iterator).tolist()
    with strategies(4, 2).distribute_dataset(dataset) as dist:
        dist.load_state_dict(iterator.state_dict())
        before += rows(islice(dist, 2))
        iterator.load_state_dict(dist.state_dict())
        assert before + [row for batch in iterator for row in batch] == expected
    by_files = dataset.with_options(auto_shard_policy=Policy.FILE)
    with strategies(4, 2).distribute_dataset(by_files) as dist:
        next(iter(dist))
        with pytest.raises(di.CheckpointError):
            iterator.load_state_dict(dist.state_dict())


def by_hand(context):
    shard = Dataset.range(90).shuffle().shard(context.num_input_pipelines, context.input_pipeline_id)
    return shard.batch(4)


@pytest.mark.parametrize(
    "distribute",
    [
        lambda s: s.distribute_dataset(
            Dataset.range(90).shuffle().batch(6).with_options(auto_shard_policy=Policy.OFF)
        ),
        lambda s: s.distribute_dataset(
            Dataset.range(90)
            .shard(di.SHARD_HINT, di.SHARD_HINT)
            .batch(6)
            .with_options(auto_shard_policy=Policy.HINT)
        ),
        lambda s: s.distribute_datasets_from_function(by_hand),
    ],
    ids=["OFF", "HINT", "function"],
)
def test_what_the_user_sharded_restores_on_the_same_topology_only(strategies, distribute):
    with distribute(strategies(4, 2)) as dist:
        iterator = iter(dist)
        list(islice(iterator, 3))
        state, rest = iterator.state_dict(), rows(iterator)
    with distribute(strategies(4, 2)) as dist:
        iterator = iter(dist)
        iterator.load_state_dict(state)
        assert rows(iterator) == rest
    with distribute(strategies(3, 3)) as dist, pytest.raises(di.CheckpointError, match="topology"):
        dist.load_state_dict(state)


def test_a_foreign_checkpoint_is_refused_at_once(strategies, dataset, tmp_path):
    strategy = strategies(4, 2)
    with strategy.distribute_dataset(dataset) as dist:
        next(iter(dist))
        state = dist.state_dict()
        for bad, cause in [
            (state | {"version": 4}, "version 4"),
            (state | {"state": state["state"][:-9]}, "damaged"),
        ]:
            with pytest.raises(di.CheckpointError, match=cause):
                dist.replica(0).load_state_dict(bad)
    (tmp_path / "part-01.txt").write_text("1\n")
    changed = numbers(str(tmp_path / "part-*")).shuffle(16).batch(12)
    with (
        strategy.distribute_dataset(changed) as dist,
        pytest.raises(di.CheckpointError, match=r"part-01\.txt"),
    ):
        dist.load_state_dict(state)


@pytest.mark.parametrize("topology", [(4, 2), (3, 3)])
def test_a_restore_redoes_about_one_window(strategies, tmp_path, topology):
    files, window = write_numbers(tmp_path, [250_000] * 4), 5000
    tally = Tally(tmp_path / "calls", lambda x: True)

    def distribute(strategy, keep):
        # Negative numbers follow for ever, so that no next epoch is read ahead.
        passes = numbers(files).filter(lambda x: keep(x)).concatenate(Dataset.range(-9, 0).repeat())
        return strategy.distribute_dataset(passes.shuffle(window).batch(1000))

    with distribute(strategies(4, 2), lambda x: True) as dist:
        before = rows(islice(dist, 900))
        state = dist.state_dict()
    with distribute(strategies(*topology), tally) as dist:
        dist.load_state_dict(state)
        after = [row for row in rows(islice(dist, 250)) if row >= 0]
    assert sorted(before + after) == list(range(1_000_000))
    assert len(tally.calls) - len(after) <= 2 * window


def test_a_stored_checkpoint_of_version_1_still_opens(strategies, tmp_path):
    dataset = numbers(write_numbers(tmp_path, [14, 3, 9])).shuffle(4).batch(6)
    stored = json.loads((Path(__file__).parent / "checkpoint-v1.json").read_text())
    with strategies(4, 2).distribute_dataset(dataset) as dist:
        dist.load_state_dict(stored["checkpoint"])
        assert [[value.tolist() for value in step.values] for step in dist] == stored["rest"]
