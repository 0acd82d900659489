"""Checkpoints that 0.3.0 wrote on real actors, for every way of sharding.

Each line of `released/0.3.0.jsonl` has a checkpoint, the topology that saved it, and the steps that the
release went on to yield there. Users hold checkpoints like these: never regenerate them, and change neither
the pipelines, nor the names of their functions, nor their files.
"""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import distinput as di

D = di.Dataset
TESTS = Path(__file__).parents[1]
FILES = TESTS / "pipeline" / "released" / "files"
ENDLESS_STEPS = 24


def lines():
    return D.from_text(FILES / "*.txt").map(int)


def numbered(rows):
    """A number for each record of any format."""
    return rows.random_map(lambda row, rng: rng.bit_generator.random_raw() >> 40, seed=0)


def by_hand(context):
    return D.range(60).shuffle().shard(context.num_input_pipelines, context.input_pipeline_id).batch(3)


PIPELINES = {
    "rows": lambda: D.range(50).shuffle().batch(6),
    "rows of a long shuffle": lambda: D.range(3_000_000).shuffle().take(60).batch(6),
    "rows of files": lambda: lines().shuffle(8).batch(4, drop_remainder=True),
    "batches": lambda: D.range(50).shuffle().batch(6).map(lambda x: x + x[0] * 100),
    "shares of files": lambda: lines().shuffle(4).batch(4),
    "shares of a CSV file": lambda: numbered(D.from_csv(FILES / "table.csv")).shuffle(3).batch(2),
    "shares of a tar": lambda: numbered(D.from_tar(FILES / "samples.tar")).batch(2),
    "shares of row groups": lambda: numbered(D.from_parquet(FILES / "table.parquet")).shuffle(3).batch(2),
    "shares of elements": lambda: D.range(20).flat_map(lambda x: D.range(x * 9, x * 9 + x % 5)).batch(6),
    "endless shares": lambda: lines().shuffle(4).repeat().batch(4),
    "FILE": lambda: lines().shuffle(4).batch(4).with_options(auto_shard_policy="FILE"),
    "HINT": lambda: (
        lines().shard(di.SHARD_HINT, di.SHARD_HINT).batch(4).with_options(auto_shard_policy="HINT")
    ),
    "OFF": lambda: lines().shuffle(4).batch(4).with_options(auto_shard_policy="OFF"),
    "function": None,
}


def distribute(name, strategy):
    if name == "function":
        return strategy.distribute_datasets_from_function(by_hand)
    return strategy.distribute_dataset(PIPELINES[name]())


def read(dist, steps=ENDLESS_STEPS):
    return [[value.tolist() for value in step.values] for step in islice(dist, steps)]


def examples(steps):
    return Counter(row for step in steps for value in step for row in value)


def samples_of(name):
    samples = map(json.loads, (TESTS / "runtime" / "released" / "0.3.0.jsonl").read_text().splitlines())
    own = [sample for sample in samples if sample["name"] == name]
    assert own
    return own


@pytest.mark.parametrize("name", PIPELINES)
def test_the_same_topology_goes_on_with_the_same_steps(strategies, name):
    for sample in samples_of(name):
        with distribute(name, strategies(*sample["topology"])) as dist:
            dist.load_state_dict(sample["state"])
            assert read(dist) == sample["rest"]


@pytest.mark.parametrize("name", [name for name in PIPELINES if name not in ("HINT", "OFF", "function")])
def test_other_topologies_get_every_remaining_example_once(strategies, name):
    for sample in samples_of(name):
        steps, state = [], sample["state"]
        for topology, count in ((2, 3), 2), ((4, 2), 4 * ENDLESS_STEPS):
            with distribute(name, strategies(*topology)) as dist:
                dist.load_state_dict(state)
                steps += read(dist, count)
                state = dist.state_dict()
        if "endless" in name:  # Its examples come again, so only their balance can be compared.
            counts = examples(steps).values()
            assert len(counts) == len(list(lines())) and max(counts) - min(counts) <= 4
        else:
            assert examples(steps) == examples(sample["rest"])


def test_the_next_epoch_is_one_stream(strategies):
    with distribute("shares of files", strategies(4, 2)) as dist:
        dist.load_state_dict(samples_of("shares of files")[0]["state"])
        read(dist)
        alone = iter(PIPELINES["shares of files"]())
        alone.load_state_dict(dist.state_dict())
        assert [[row for value in step for row in value] for step in read(dist)] == [
            b.tolist() for b in alone
        ]
