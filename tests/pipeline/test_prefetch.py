"""`prefetch` in one process."""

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
