"""What functions draw from `random`, NumPy and torch, and the threads that they run in."""

import os
import random
import threading
import time
from itertools import islice

import numpy as np
import pytest
from block_sizes import odd_blocks
from simulation import Simulation

import distinput as di
from distinput.pipeline.core import generators
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Context

torch = pytest.importorskip("torch")
D = di.Dataset
COUNT = 24


def draw(*_):
    return np.array([random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()])


def draw_rows(rows):
    return np.array([draw() for _ in rows])


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.default_generator.manual_seed(seed)


class Draws:
    def __len__(self):
        return COUNT

    def __getitem__(self, row):
        return draw()


numbers = D.range(COUNT)
USES = {
    "map": lambda: numbers.map(draw),
    "two maps": lambda: numbers.map(draw).map(lambda x: np.append(x, draw())),
    "random_map": lambda: numbers.random_map(lambda _, rng: draw(), seed=0),
    "vectorized": lambda: numbers.map(draw_rows, vectorized=True),
    "vectorized batches": lambda: numbers.batch(3).map(draw_rows, vectorized=True),
    "sequence": lambda: D.from_sequence(Draws()),
    "getitems": lambda: D.from_sequence(torch.utils.data.Subset(Draws(), range(COUNT))),
    "generator": lambda: D.from_generator(lambda: map(draw, range(COUNT))).map(np.copy),
    "collate_fn": lambda: numbers.batch(2, collate_fn=draw),
    "repeat": lambda: D.from_sequence(Draws()).repeat(2),
    "zip": lambda: D.zip(*[numbers.map(draw)] * 2).map(np.append),
    "concatenate": lambda: numbers.map(draw).concatenate(numbers.map(draw)),
    "mix": lambda: D.sample_from_datasets([numbers.map(draw)], seed=0).map(lambda x: np.append(x, draw())),
    "flat_map": lambda: numbers.flat_map(lambda _: D.from_tensors(draw())),
    "inner map": lambda: D.range(4).flat_map(lambda _: D.range(6).map(draw)),
    "filter": lambda: numbers.map(lambda _: []).filter(lambda x: not x.extend(draw())),
}


def flat(elements):
    return [x for element in elements for x in np.ravel(element).tolist()]


@pytest.mark.parametrize("use", USES)
def test_draws_differ_by_element_epoch_and_operation(use):
    dataset = USES[use]()
    drawn = flat(dataset) + flat(dataset) + flat(USES[use]())
    assert len(set(drawn)) == len(drawn) >= 3 * COUNT


@pytest.mark.parametrize("use", USES)
def test_draws_are_the_same_after_a_resume_in_a_new_pipeline(use):
    dataset = USES[use]()
    iterator = iter(dataset)
    list(islice(iterator, 5))
    state, expected = iterator.state_dict(), flat(iterator) + flat(dataset)
    for seed in range(3):
        with odd_blocks(seed):
            resumed = iter(dataset := USES[use]())
            resumed.load_state_dict(state)
            assert flat(resumed) + flat(dataset) == expected


@pytest.mark.parametrize("use", USES)
def test_the_callers_generators_are_put_back(use):
    def own_draws(dataset):
        seed_all(1)
        found = [np.random.randn(), random.gauss()]  # Each keeps a second number for the next call.
        return found + [(*draw(), np.random.randn(), random.gauss()) for _ in islice(dataset, 8)]

    assert own_draws(USES[use]()) == own_draws(range(8))


@pytest.mark.parametrize("use", sorted(USES.keys() - {"collate_fn"}))
def test_draws_are_the_same_on_any_topology(use):
    dataset = USES[use]()
    dataset = dataset if dataset.plan.batch_axes else dataset.batch(5)
    expected = flat(dataset)
    for replicas, workers in (3, 1), (3, 3):
        assert flat(Simulation(dataset, replicas, workers).values()) == expected


def test_workers_draw_what_one_process_does_and_resume_a_random_crop(strategies):
    def crop(row):
        return np.full(random.randint(1, 4) + np.random.randint(2) + int(torch.randint(2, ())), row + 1)

    def make():
        return D.range(60).map(crop).pack(5).map(lambda pack: pack["values"]).batch(4)

    dataset, strategy = make(), strategies(2, 2)
    with strategy.distribute_dataset(dataset) as dist:
        steps = iter(dist)
        before, state = flat(strategy.gather(next(steps)) for _ in range(3)), dist.state_dict()
    with strategy.distribute_dataset(make()) as dist:
        dist.load_state_dict(state)
        assert before + flat(map(strategy.gather, dist)) == flat(dataset)


def test_names_imported_from_random_draw_from_the_workers_generators(strategies):
    from random import random, uniform

    from numpy.random import rand

    own, strategy = np.random.RandomState(0), strategies(2, 2)
    dataset = numbers.map(lambda _: [random(), uniform(0, 1), rand(), own.get_state()[1][1]]).batch(4)
    with strategy.distribute_dataset(dataset) as dist:
        drawn = flat(map(strategy.gather, dist))
    assert drawn == flat(dataset) and len(set(drawn)) == 3 * COUNT + 1


def test_pieces_of_a_batch_draw_as_the_whole_does():
    def pieces(dataset, *edges):
        [(_, block)] = dataset.plan.run(Context(Meter()), None)
        edges = np.array(edges)
        return flat(block.cut(edges[1:] * 0, edges[:-1], edges[1:]).force().elements())

    vectorized = D.range(6).batch(6).map(draw_rows, vectorized=True)
    assert pieces(vectorized, 0, 2, 6) == pieces(vectorized, 0, 6)
    assert len(set(pieces(D.range(6).batch(6, collate_fn=draw), 0, 2, 4, 6))) == 9


def test_maps_of_inner_datasets_are_joined_only_if_they_are_alike():
    inner = D.range(300).flat_map(lambda n: D.from_tensors(n).map(lambda x: (x, n)).map(np.subtract))
    assert list(inner) == [0] * 300


@pytest.mark.parametrize("source", [D.range(400), D.range(400).batch(40)])
def test_a_vectorized_function_that_draws_only_to_set_up_still_gets_many_rows(source):
    sizes = []

    def bump(rows):
        sizes.append(len(rows) if sizes else random.random())
        rows += 1
        return rows

    assert flat(source.map(bump, vectorized=True)) == list(range(1, 401)) and max(sizes) > 1


def test_seeding_one_generator_makes_its_draws_reproducible():
    def run(seed):
        np.random.seed(seed)
        return np.array(list(numbers.map(draw)))

    first, other, again = run(1), run(2), run(1)
    assert (first[:, 1] == again[:, 1]).all() and (first != other).all()
    assert (first[:, 0] != again[:, 0]).all()


def test_a_seed_fixes_all_draws():
    first, again, other = (flat(numbers.map(draw).with_options(seed=seed)) for seed in (1, 1, 2))
    assert first == again and set(first).isdisjoint(other)


def test_a_function_that_starts_to_draw_late_is_seeded_from_then_on():
    def run():
        late = D.range(3000).map(lambda n: random.random() if n >= 600 else None).with_options(seed=0)
        with odd_blocks(0):
            return list(late)[600:]

    random.seed(0)
    before, first, second = random.getstate(), run(), run()
    assert len(set(first)) == 2400 and first[1000:] == second[1000:] and random.getstate() == before


@pytest.mark.parametrize("ahead", [lambda d: d.prefetch(), di.to_torch])
def test_a_thread_that_reads_ahead_leaves_the_loops_draws_alone(ahead):
    def drawn(dataset):
        seed_all(0)
        return flat(time.sleep(0.001) or draw() for _ in dataset)

    assert drawn(ahead(numbers.map(lambda n: time.sleep(0.002) or n))) == drawn(numbers)


def test_pipelines_in_two_threads_do_not_take_each_others_draws():
    def run():
        return flat(numbers.map(lambda _: time.sleep(0.001) or draw()).with_options(seed=0))

    found = []
    (thread := threading.Thread(target=lambda: found.append(run()))).start()
    found.append(run())
    thread.join()
    assert found == [run()] * 2


def test_a_function_that_never_returns_holds_up_no_other_pipeline(monkeypatch):
    monkeypatch.setattr(generators, "_PATIENCE_SECONDS", 0.05)
    entered, release = threading.Event(), threading.Event()
    stuck = D.range(1).map(lambda _: (entered.set(), release.wait(60)))
    (thread := threading.Thread(target=lambda: list(iter(stuck)))).start()
    entered.wait()
    try:
        assert len(set(flat(numbers.map(draw)))) == 3 * COUNT and thread.is_alive()
    finally:
        release.set()
        thread.join()


@pytest.mark.parametrize(
    "around",
    [lambda fn: D.range(200).map(fn, 4).repeat(3), lambda fn: numbers.flat_map(lambda _: numbers.map(fn, 4))],
)
def test_threads_last_the_epoch_and_end_with_it(around):
    iterator = iter(around(lambda _: time.sleep(0.0001) or [threading.current_thread()]))
    threads = {thread for [thread] in iterator}
    assert 1 < len(threads) <= 4
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_autotune_counts_the_cores_of_the_process_that_runs_the_map(monkeypatch):
    barrier = threading.Barrier(3, timeout=20)
    dataset = D.range(9).map(lambda _: barrier.wait(), di.AUTOTUNE)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9}, raising=False)
    assert sorted(dataset) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_function_of_batches_is_seeded_though_its_first_calls_make_no_draw():
    def noisy(rows):
        rows *= 2  # A call that is made again must not see this.
        return rows + [random.random() if row > 20 else 0.0 for row in rows]

    def run(seed):
        with odd_blocks(seed):
            return np.concatenate(list(numbers.batch(2).map(noisy, vectorized=True).with_options(seed=0)))

    assert run(0).tolist() == run(1).tolist() and run(2).astype(int).tolist() == list(range(0, 2 * COUNT, 2))


def test_a_cache_that_is_used_twice_is_still_one_after_a_restore():
    def build():
        cached = numbers.shuffle().map(lambda _: random.random()).cache()
        return D.zip(cached, cached)

    next(first := iter(build()))
    (restored := iter(build())).load_state_dict(first.state_dict())
    rest = list(restored)
    assert rest == list(first) and all(left == right for left, right in rest)
