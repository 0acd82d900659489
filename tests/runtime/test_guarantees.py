"""Random pipelines on real actors, against the one-process result."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import batched_recipes, build, examples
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


def found(recipe, steps):
    return examples(recipe, [value for step in steps for value in step.values])


def saved(source):
    return json.loads(json.dumps(source.state_dict()))


@pytest.mark.parametrize("topology", TOPOLOGIES)
@settings(max_examples=25)
@given(recipe=batched_recipes(seeded=True))
def test_exactly_once_in_step_and_reproducible(strategies, folder, topology, recipe):
    strategy, dataset = strategies(*topology), build(recipe, folder)
    with strategy.distribute_dataset(dataset) as dist, strategy.distribute_dataset(dataset) as again:
        for _ in range(2):
            steps = list(dist)
            assert found(recipe, steps) == examples(recipe, dataset)
            assert list(map(frozen, steps)) == list(map(frozen, again))
            for step in steps:
                assert len(step.values) == topology[0]
                assert step.count == sum(map(rows_in, step.values)) > 0


@settings(max_examples=20)
@given(recipe=batched_recipes(seeded=True), topology=st.sampled_from(TOPOLOGIES))
def test_data_gives_the_one_process_batches(strategies, folder, recipe, topology):
    dataset = build(recipe, folder).with_options(auto_shard_policy=di.AutoShardPolicy.DATA)
    with strategies(*topology).distribute_dataset(dataset) as dist:
        for step, batch in zip(dist, dataset, strict=True):
            assert found(recipe, [step]) == examples(recipe, [batch])
            assert np.ptp(list(map(rows_in, step.values))) <= 1
            if isinstance(batch, np.ndarray) and batch.ndim == 1:
                assert np.concatenate(step.values).tolist() == batch.tolist()


@settings(max_examples=15)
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


@settings(max_examples=40)
@given(
    recipe=batched_recipes(),
    moves=st.lists(st.tuples(st.sampled_from(TOPOLOGIES), st.integers(0, 5)), min_size=2, max_size=2),
)
def test_moving_between_topologies_keeps_each_example_once(strategies, folder, recipe, moves):
    dataset = build(recipe, folder)
    with strategies(4, 2).distribute_dataset(dataset) as dist:
        steps = list(islice(dist, moves[0][1]))
        state = saved(dist)
    for topology, limit in [moves[1], (moves[0][0], None)]:
        with strategies(*topology).distribute_dataset(build(recipe, folder)) as dist:
            dist.load_state_dict(state)
            if dist.epoch:
                break
            steps += islice(dist, limit)
            state = saved(dist)
    assert found(recipe, steps) == examples(recipe, dataset)
    with strategies(*moves[0][0]).distribute_dataset(build(recipe, folder)) as dist:
        dist.load_state_dict(state)
        assert found(recipe, dist) == examples(recipe, dataset)
