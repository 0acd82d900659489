"""Random pipelines on real actors, against the one-process result."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from pipelines import batched_recipes, build, rows_of
from support import frozen

import distinput as di
from distinput.values import rows_in

TOPOLOGIES = [(4, 2), (3, 3), (1, 3), (8, 3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes")


@pytest.fixture(scope="module")
def other_actors(ray_session):
    with di.Strategy(4, 2, timeout=60) as strategy:
        yield strategy


def saved(source):
    return json.loads(json.dumps(source.state_dict()))


@pytest.mark.parametrize("topology", TOPOLOGIES)
@settings(max_examples=8)
@given(recipe=batched_recipes(seeded=True))
def test_steps_are_the_one_process_batches_evenly_split(strategies, folder, topology, recipe):
    strategy, dataset = strategies(*topology), build(recipe, folder)
    with strategy.distribute_dataset(dataset) as dist, strategy.distribute_dataset(dataset) as again:
        for _ in range(2):
            steps = list(dist)
            assert list(map(frozen, steps)) == list(map(frozen, again))
            for step, batch in zip(steps, dataset, strict=True):
                assert [row for value in step.values for row in rows_of(value)] == rows_of(batch)
                sizes = list(map(rows_in, step.values))
                assert (len(sizes), step.count) == (topology[0], sum(sizes))
                assert np.ptp(sizes) <= 1


@settings(max_examples=8)
@given(recipe=batched_recipes())
def test_every_step_resumes_to_the_same_bytes(strategies, other_actors, folder, recipe):
    with strategies(4, 2).distribute_dataset(build(recipe, folder)) as dist:
        states, steps = [saved(dist)], []
        for step in dist:
            steps.append(frozen(step))
            states.append(saved(dist))
        after_the_end = saved(dist)
        next_epoch = list(map(frozen, dist))
    # Built anew, so that whatever is unseeded has drawn other seeds.
    with other_actors.distribute_dataset(build(recipe, folder)) as restored:
        for done, state in enumerate(states):
            restored.load_state_dict(state)
            if done % 2:
                restored.load_state_dict(saved(iter(restored) if done % 4 == 1 else restored))
            assert list(map(frozen, restored)) == steps[done:]
        assert list(map(frozen, restored)) == next_epoch
        restored.load_state_dict(after_the_end)
        assert list(map(frozen, restored)) == next_epoch
