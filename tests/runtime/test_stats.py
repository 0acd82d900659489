import json
import time
from itertools import islice

import numpy as np
import pytest
from support import inside, numbers, rows, write_numbers

import distinput as di

Dataset = di.Dataset


def sleeper(name, seconds):
    def fn(x):
        if seconds:
            time.sleep(seconds)
        return x

    fn.__name__ = name
    return fn


@pytest.mark.parametrize("slow", ["parse", "augment", "encode"])
def test_the_slow_map_is_blamed(strategies, slow):
    dataset = Dataset.range(160)
    for name in ("parse", "augment", "encode"):
        dataset = dataset.map(sleeper(name, 0.005 * (name == slow)))
    with strategies(4, 2).distribute_dataset(dataset.batch(8)) as dist:
        assert dist.stats()["summary"] == "Nothing has been read yet."
        list(dist)
        stats = dist.stats()
    assert stats["bottleneck"] == f"map({slow})"
    assert str(stats).splitlines()[0].startswith("The trainer is waiting for input")
    assert slow in str(stats).splitlines()[0]
    assert json.loads(json.dumps(stats))["readers"]["the driver"]["steps"] == 20


@pytest.mark.parametrize("how", ["streams", "all_reduce", "steps"])
def test_the_slow_replica_is_blamed(strategies, how):
    def work(batch):
        context = di.get_replica_context()
        time.sleep(0.05 * (context.replica_id == 2))
        if how == "all_reduce":
            context.all_reduce("sum", 1)

    strategy = strategies(4, 2)
    with strategy.distribute_dataset(Dataset.range(160).batch(8)) as dist:
        if how == "steps":
            for step in dist:
                strategy.run(work, args=(step,))
        else:
            strategy.run(lambda stream: [work(batch) for batch in stream], args=(dist,))
        assert "replica 2" in str(dist.stats()).splitlines()[0]


def test_a_slow_trainer_is_not_waiting_and_skips_are_counted(strategies, tmp_path):
    dataset = (
        numbers(write_numbers(tmp_path, [40, 40])).map(lambda x: 1 // int(x % 20)).ignore_errors().batch(8)
    )
    with strategies(4, 2).distribute_dataset(dataset) as dist:
        for _ in dist:
            time.sleep(1)
        stats = dist.stats()
    assert stats["skipped_records"] == 4
    assert stats["summary"].startswith("The trainer is not waiting")
    assert set(stats["buffer_fill"]) == {"worker 0", "worker 1"}


def test_named_sources_are_counted_as_far_as_they_were_consumed(strategies):
    sources = {"even": Dataset.range(0, 40, 2).repeat(), "odd": Dataset.range(1, 400, 2).repeat()}
    strategy = strategies(4, 2)
    with strategy.distribute_dataset(Dataset.sample_from_datasets(sources, seed=0).batch(8).take(20)) as dist:
        for read in (
            lambda: list(islice(dist, 5)),
            lambda: [strategy.run(np.concatenate, args=(strategy.run(list, args=(dist,)),))],
        ):
            seen = rows(read())
            odd, stats = sum(row % 2 for row in seen), dist.stats()
            assert stats["sources"]["odd"] == {"examples": odd, "passes": odd / 200}
            assert f"even: {len(seen) - odd} examples" in str(stats)


def test_figures_go_to_ray_metrics(strategies):
    def spy(actor):
        from ray.util.metrics import Gauge

        actor.recorded, record = set(), Gauge.set
        Gauge.set = lambda gauge, *rest: (actor.recorded.add(gauge.info["name"]), record(gauge, *rest))

    strategy = strategies(4, 2)
    for role in ("worker", "buffer"):
        inside(strategy, role, 0, spy)
    with strategy.distribute_dataset(Dataset.range(80).batch(8)) as dist:
        list(dist)
    recorded = [inside(strategy, role, 0, lambda actor: actor.recorded) for role in ("worker", "buffer")]
    assert recorded[0] == {"distinput_stage_seconds", "distinput_buffered_bytes", "distinput_skipped_records"}
    assert recorded[1] == {"distinput_steps", "distinput_read_seconds", "distinput_wait_seconds"}
