"""`prefetch` in one process."""

import random
import threading
import time
from itertools import islice

import pytest
from support import eventually

import distinput as di


@pytest.mark.parametrize(
    ("prefetched", "least", "most"),
    [
        (lambda d: d.prefetch(1), 101, 101),
        (lambda d: d.prefetch(5), 105, 105),
        (lambda d: d.prefetch(400), 500, 600),
        (lambda d: d.batch(3).prefetch(2), 306, 306),
        (lambda d: d.prefetch(6).batch(3), 306, 306),
    ],
)
def test_as_many_elements_are_made_ahead_as_were_asked_for(prefetched, least, most):
    made, threads = [], set()
    numbers = di.Dataset.range(50_000).map(
        lambda x: threads.add(threading.current_thread()) or made.append(x) or x
    )
    iterator = iter(prefetched(numbers))
    list(islice(iterator, 100))
    eventually(lambda: len(made) >= least)
    time.sleep(0.05)
    assert len(made) <= most
    del iterator
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_what_stops_the_thread_is_raised_and_loses_nothing():
    interrupts = [SystemExit()]

    def interrupt(x):
        if x == 20 and interrupts:
            raise interrupts.pop()
        return x

    iterator, found = iter(di.Dataset.range(50).map(interrupt).prefetch(3)), []
    with pytest.raises(SystemExit):
        found.extend(iterator)
    assert found + list(iterator) == list(range(50))


def cropped(x):
    return [x + 1] * random.randint(1, 9)


STEERED = {
    "pack": lambda d: d.map(cropped).pack(16),
    "buckets": lambda d: d.map(cropped).bucket_by_sequence_length(len, [5], [3, 2]),
    "filter": lambda d: d.filter(lambda x: random.random() < 0.5),
    "unbatch": lambda d: d.map(cropped).unbatch(),
    "flat_map": lambda d: d.flat_map(lambda x: di.Dataset.from_tensor_slices(cropped(x))),
    "cache": lambda d: d.map(cropped).cache().pack(16),
    "caches": lambda d: d.take(20).map(cropped).cache().concatenate(d.map(cropped).cache()).pack(4),
    "generator": lambda d: di.Dataset.from_generator(lambda: map(cropped, range(400))),
    "shuffling generator": lambda d: di.Dataset.from_generator(lambda: random.sample(range(20), 20)).repeat(
        9
    ),
    "cached packs": lambda d: d.map(cropped).pack(16).cache(),
}
AHEAD = {
    "prefetch": lambda d: d.prefetch(4),
    "to_torch": di.to_torch,
    "both": lambda d: di.to_torch(d.prefetch(4)),
}


@pytest.mark.parametrize("ahead", AHEAD)
@pytest.mark.parametrize("name", STEERED)
def test_draws_that_steer_are_seeded_though_a_thread_reads_ahead(name, ahead):
    pytest.importorskip("torch")

    def build():
        return STEERED[name](di.Dataset.range(400)).with_options(seed=0)

    def numbers(values):
        return [(value["values"] if isinstance(value, dict) else value).tolist() for value in values]

    random.seed(0)
    iterator, found, own = iter(AHEAD[ahead](build())), [], []
    for _ in range(30):
        found.append(next(iterator))
        time.sleep(0.0005)
        own.append(random.random())
    (restored := iter(AHEAD[ahead](build()))).load_state_dict(iterator.state_dict())
    assert numbers([*found, *restored]) == numbers(build())
    random.seed(0)
    assert own == [random.random() for _ in own]


@pytest.mark.parametrize(
    "use",
    [
        lambda fn: di.Dataset.range(10**6).filter(fn),
        lambda fn: di.Dataset.range(10**6).map(fn).cache(),
        lambda fn: di.Dataset.from_generator(lambda: map(fn, range(10**6))),
    ],
)
def test_a_function_that_could_steer_but_makes_no_draw_is_read_ahead(use):
    made = []
    iterator = iter(use(lambda x: made.append(x) is None).prefetch(20_000))
    list(islice(iterator, 1000))
    eventually(lambda: len(made) > 20_000)


@pytest.mark.parametrize(
    "late", [lambda d: d.map(lambda _: random.random()), lambda d: d.filter(lambda _: random.random() < 0.5)]
)
def test_a_function_that_a_cache_comes_to_late_is_seeded_though_a_thread_reads_ahead(late):
    def build():
        early = di.Dataset.range(3000).map(float)
        return early.concatenate(late(di.Dataset.range(50).map(float))).cache().with_options(seed=0)

    iterator = iter(build().prefetch(2500))
    found = list(islice(iterator, 1000))
    time.sleep(0.05)
    assert [*found, *iterator] == list(build())


def test_a_thread_that_stands_still_keeps_nobody_out_of_a_cache():
    cached = di.Dataset.range(3000).map(cropped).cache()
    iterator = iter(cached.pack(16).prefetch(500))
    next(iterator)
    time.sleep(0.05)
    assert sum(map(len, cached)) // 16 <= 1 + len(list(iterator))


@pytest.mark.parametrize("ahead", ["prefetch", "to_torch"])
def test_two_iterators_are_never_in_one_function_together(ahead):
    pytest.importorskip("torch")

    class Reader:
        def read(self, x):
            self.position = x
            time.sleep(0.002)
            return self.position

    reader = Reader()
    train = iter(AHEAD[ahead](di.Dataset.range(30).map(reader.read)))
    for expected in range(10):
        assert next(train) == expected
        assert list(di.Dataset.range(100, 103).map(reader.read)) == [100, 101, 102]
