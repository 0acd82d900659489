"""What the functions before a cache draw from the global generators."""

import random
from itertools import islice

import pytest
from simulation import Simulation

import distinput as di

D = di.Dataset


def draw(_):
    return random.random()


def cached():
    """A random subset, so that other draws would lose and repeat examples on a resume."""
    return D.range(40).filter(lambda _: random.random() < 0.5).map(lambda n: n + random.random()).cache()


def two(combine):
    return lambda: combine(D.range(8).map(draw).cache(), D.range(8).map(draw).cache())


TWO = {
    "concatenate": two(D.concatenate),
    "mix": two(lambda *both: D.sample_from_datasets(both, seed=0)),
    "zip": two(lambda *both: D.zip(*both).map(lambda *pair: list(pair)).unbatch()),
    "flat_map": lambda: D.range(2).flat_map(lambda n: D.range(n, n + 8).map(draw).cache()),
    "generators": lambda: D.concatenate(
        *[D.from_generator(lambda: map(draw, "12345678")).cache() for _ in "ab"]
    ),
}


@pytest.mark.parametrize("name", TWO)
def test_two_caches_of_one_function_draw_differently_and_alike_on_any_topology(name):
    dataset = TWO[name]()
    drawn = list(dataset)
    assert len(set(drawn)) == 16
    assert [x for value in Simulation(dataset.batch(4), 2, 2).values() for x in value] == drawn


PIPELINES = {
    "alone": lambda first, second: first,
    "mapped": lambda first, second: first.map(lambda x: x + random.random()),
    "twice": lambda first, second: first.concatenate(first.map(abs)),
    "two": lambda first, second: first.concatenate(second).map(abs),
}


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("steps", [3, 30, 1000])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_resume_is_exact_whichever_pipeline_filled_the_cache(name, steps, filled):
    def build(fills):
        caches = cached(), cached()
        for cache in caches if fills else ():
            list(cache.map(abs))
        return PIPELINES[name](*caches), caches[0]

    dataset, first = build(True)
    list(islice(iterator := iter(dataset), steps))
    state, rest = iterator.state_dict(), list(iterator)
    expected = [*(rest or dataset), *dataset, *first.map(abs)]
    dataset, first = build(filled)
    (iterator := iter(dataset)).load_state_dict(state)
    assert [*(list(iterator) or dataset), *dataset, *first.map(abs)] == expected


def test_pipelines_over_one_cache_share_it_and_draw_differently_after_it():
    calls = []
    source = D.range(8).map(lambda n: calls.append(n) or random.random()).cache()
    first, second = (list(source.map(lambda x: (x, random.random()))) for _ in range(2))
    assert [x for x, _ in first] == [x for x, _ in second] == list(source)
    assert len({y for _, y in first + second}) == 16 and len(calls) == 8


def test_a_cache_without_draws_is_filled_once_whatever_the_seed():
    calls = []
    source = D.range(8).map(lambda n: calls.append(n) or n).cache()
    for seed in range(3):
        list(source.map(draw).with_options(seed=seed))
    assert len(calls) == 8


def test_a_seed_fixes_what_a_cache_holds():
    source = cached()
    first, other, again = (list(source.with_options(seed=seed)) for seed in (1, 2, 1))
    assert first == again == list(cached().with_options(seed=1)) and set(first).isdisjoint(other)


def test_workers_fill_their_cache_again_for_a_checkpoint_of_another_seed(strategies):
    next(iterator := iter(dataset := cached().batch(2)))
    state, strategy = iterator.state_dict(), strategies(2, 2)
    with strategy.distribute_dataset(cached().batch(2)) as dist:
        list(dist)
        dist.load_state_dict(state)
        found = [strategy.gather(step).tolist() for _ in range(2) for step in dist]
    assert found == [batch.tolist() for batch in (*iterator, *dataset)]


@pytest.mark.parametrize("by_function", [False, True])
def test_workers_with_data_of_their_own_cache_different_draws(strategies, by_function):
    def build(_):
        return TWO["concatenate"]().batch(2).with_options(auto_shard_policy="off")

    strategy = strategies(2, 2)
    distribute = strategy.distribute_datasets_from_function if by_function else strategy.distribute_dataset
    with distribute(build if by_function else build(None)) as dist:
        assert len({x for step in dist for x in strategy.gather(step)}) == 32
