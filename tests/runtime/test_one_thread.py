"""A worker lets one thread at a time into the user's code, and none once its dataset is closed."""

import os
import time
from itertools import islice

from support import eventually, numbers, rows, write_numbers

from distinput import Dataset


def exclusive(folder, seconds):
    """A function that notes its calls, and any that begins while its process is in another."""

    def function(x):
        inside = folder / f"inside-{os.getpid()}"
        with open(folder / "calls", "a") as calls:
            calls.write("!" if inside.exists() else ".")
        inside.touch()
        time.sleep(seconds)
        inside.unlink(missing_ok=True)
        return x

    (folder / "calls").touch()
    return function, (folder / "calls").read_text


def test_shards_restarts_and_the_spec_take_turns(strategies, tmp_path):
    function, calls = exclusive(tmp_path, 0.001)
    dataset = numbers(write_numbers(tmp_path, [21, 20, 20, 20])).map(function).batch(4)
    with strategies(2, 2).distribute_dataset(dataset) as first:
        before, state = rows(islice(first, 3)), first.state_dict()
    strategy = strategies(1, 1)
    with strategy.distribute_dataset(dataset) as dist, strategy.distribute_dataset(dataset) as other:
        next(iter(dist)), next(iter(other))
        assert dist.element_spec is not None
        dist.load_state_dict(state)
        assert before + rows(dist) == list(range(81))
    assert "!" not in calls()


def test_a_closed_dataset_ends_its_call_before_the_next_begins_and_makes_no_more(strategies, tmp_path):
    function, calls = exclusive(tmp_path, 0.2)
    strategy = strategies(1, 1)
    with strategy.distribute_dataset(Dataset.range(1000).map(function).batch(100)) as dist:
        iter(dist)
        eventually(calls)
    with strategy.distribute_dataset(Dataset.range(1).map(function).batch(1)) as dist:
        assert rows(dist) == [0]
    assert "!" not in calls() and len(calls()) < 100
