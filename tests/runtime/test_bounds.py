"""Memory stays within the budget, values stay as they were, and nothing is left behind."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from itertools import islice

import numpy as np
import psutil
import pytest
from support import (
    Tally,
    actor_processes,
    eventually,
    inside,
    is_alive,
    numbers,
    pid_of,
    read_together,
    settled,
    shared_bytes,
    write_numbers,
)

import distinput as di
from distinput.runtime.client import parts
from distinput.runtime.transport.shared_memory import SlotPool, open_region

Dataset = di.Dataset
MB = 1 << 20
BUDGET = 16 * MB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")


@pytest.fixture(scope="module")
def strategy(ray_session):
    with di.Strategy(2, 2, buffer_bytes=BUDGET, timeout=60) as strategy:
        yield strategy


def megabyte(x):
    return np.full(MB // 8, x)


def pids(strategy, *roles):
    return [pid_of(strategy, role, number) for role in roles for number in range(2)]


def test_a_paused_replica_holds_everyone_to_the_budget(strategy, tmp_path):
    tally = Tally(tmp_path / "calls", megabyte)
    with strategy.distribute_dataset(Dataset.range(10**9).map(tally).batch(2)) as dist:
        paused, busy, taken = iter(dist.replica(0)), iter(dist.replica(1)), []
        reader = threading.Thread(target=lambda: taken.extend(value[0, 0] for value in busy))
        reader.start()
        assert [value[0, 0] for value in islice(paused, 50)] == list(range(0, 100, 2))
        made = settled(lambda: len(tally.calls))
        assert made - 50 - len(taken) <= 2 * BUDGET // MB
        for pid in pids(strategy, "worker"):
            assert shared_bytes([pid]) <= BUDGET + 2 * MB  # The loop still holds a step.
        assert shared_bytes(pids(strategy, "buffer")) == 0
        assert next(paused)[0, 0] == 100
        busy.close()
        reader.join()
    eventually(lambda: shared_bytes(pids(strategy, "worker")) == 0)


def test_a_dataset_that_nothing_refers_to_is_freed(strategy):
    stream = strategy.distribute_dataset(Dataset.range(99).map(megabyte).batch(2)).replica(0)
    gc.collect()
    assert [value[0, 0] for value in islice(stream, 3)] == [0, 2, 4]
    assert shared_bytes(pids(strategy, "worker")) > 0
    del stream
    eventually(lambda: shared_bytes(pids(strategy, "worker")) == 0)


def test_a_dataset_that_was_passed_to_run_is_freed_once_no_replica_has_it(strategy):
    def begin(stream):
        di.get_replica_context().state["values"] = iter(stream)

    def go_on():
        return [value[0, 0] for value in islice(di.get_replica_context().state["values"], 30)][-1]

    strategy.run(begin, args=(strategy.distribute_dataset(Dataset.range(999).map(megabyte).batch(2)),))
    gc.collect()
    assert strategy.run(go_on).values == (58, 59)
    strategy.run(lambda: di.get_replica_context().state.clear())
    eventually(lambda: shared_bytes(pids(strategy, "worker")) == 0)


def test_a_dropped_strategy_ends_with_its_last_stream(ray_session):
    before, strategy = actor_processes(), di.Strategy()
    stream = strategy.distribute_dataset(Dataset.range(4)).replica(0)
    with pytest.raises(ZeroDivisionError):
        strategy.run(lambda _: 1 // 0, args=(strategy.distribute_dataset(Dataset.range(4)),))
    del strategy
    gc.collect()
    assert list(stream) == [0, 1, 2, 3]
    del stream
    eventually(lambda: actor_processes() <= before)


def test_steps_larger_than_the_budget_still_flow(strategy):
    with strategy.distribute_dataset(Dataset.range(200).map(megabyte).batch(40)) as dist:
        assert [step.values[1][0, 0] for step in dist] == [20, 60, 100, 140, 180]


def test_held_values_never_change(strategy):
    dataset = Dataset.range(600).map(lambda x: np.full(20_000, x)).shuffle().batch(2)
    with strategy.distribute_dataset(dataset) as dist:
        held = list(dist)
        views = [step.values[0][0, 5:7] for step in dist]
        firsts = [view[0] for view in views]
        for step in dist:
            step.values[0][:] = -1
    values = np.concatenate([value for step in held for value in step.values])
    assert sorted(values[:, 0]) == list(range(600))
    assert (values == values[:, :1]).all()
    assert [view[0] for view in views] == firsts


def test_one_reader_cannot_change_what_another_gets(strategy):
    def spoil(stream):
        firsts = []
        for value in stream:
            firsts.append(value[0, 0])
            value[:] = -1
        return firsts

    with strategy.distribute_dataset(Dataset.range(200).map(megabyte).batch(2), readers=2) as dist:
        got = read_together([dist.replica(replica, reader) for replica in (0, 1) for reader in (0, 1)], spoil)
    assert got == [list(range(replica, 200, 2)) for replica in (0, 0, 1, 1)]


def test_memory_is_flat_over_many_epochs(strategy):
    processes = [psutil.Process(pid) for pid in pids(strategy, "worker", "buffer")] + [psutil.Process()]

    def use():
        own = [process.memory_info().rss - process.memory_info().shared for process in processes]
        return np.array([own, [process.num_fds() for process in processes]])

    with strategy.distribute_dataset(Dataset.range(6).map(megabyte).shuffle().batch(2)) as dist:
        before = None
        for epoch in range(220):
            before = use() if epoch == 20 else before
            assert sum(step.count for step in islice(dist, 2 if epoch % 5 else None)) == (
                4 if epoch % 5 else 6
            )
        memory, descriptors = use() - before
        assert shared_bytes(pids(strategy, "worker")) <= 2 * BUDGET
    assert memory.max() < 16 * MB
    assert descriptors.max() < 64


def test_leaving_in_any_way_leaves_nothing(ray_session):
    def own_threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("distinput")}

    actors, threads, held = actor_processes(), own_threads(), shared_bytes([psutil.Process().pid])
    with pytest.raises(ZeroDivisionError), di.Strategy(2, 1) as strategy:
        dist = strategy.distribute_dataset(Dataset.range(9).repeat().map(megabyte).batch(2))
        supervised = own_threads()
        for _ in dist:
            break
        eventually(lambda: own_threads() <= supervised)
        kept = iter(dist)
        strategy.run(lambda value: 1 // 0, args=(next(kept),))
    assert own_threads() <= threads
    eventually(lambda: actor_processes() <= actors)
    with pytest.raises(di.DistinputError, match="closed"):
        iter(dist)
    with pytest.raises(di.DistinputError, match="closed"):
        next(kept)
    del _
    gc.collect()
    assert shared_bytes([psutil.Process().pid]) <= held


DRIVER = """
    import numpy as np, distinput as di
    with di.Strategy(2, 2) as strategy:
        rows = di.Dataset.range(9).repeat().map(lambda x: np.zeros(99_999))
        dist = strategy.distribute_dataset(rows.batch(2))
        strategy.run(int)
        for number, step in enumerate(dist):
            if number == 50:
                print("training", flush=True)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_ended_driver_leaves_no_process(how):
    command = [
        sys.executable,
        "-c",
        "import signal; signal.signal(2, signal.default_int_handler)\n" + textwrap.dedent(DRIVER),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        assert driver.stdout.readline() == "training\n"
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(how)
        output, errors = driver.communicate(timeout=60)

    assert len(family) > 6
    eventually(lambda: not any(map(is_alive, family)))
    assert output == ""
    assert errors.endswith("KeyboardInterrupt\n") if how == signal.SIGINT else errors == ""


PREEMPTED = """
    import signal, subprocess, numpy as np, distinput as di

    def end_a_child():
        child = subprocess.Popen(["sleep", "60"])
        child.terminate()
        return child.wait(10)

    warned_at = []
    signal.signal(signal.SIGTERM, lambda *_: warned_at.append(number))
    with di.Strategy(2, 2, buffer_bytes=4 << 20, timeout=60) as strategy:
        assert strategy.run(end_a_child).values == (-signal.SIGTERM,) * 2
        rows = di.Dataset.range(1 << 30).map(lambda x: np.full(9_999, x))
        dist = strategy.distribute_dataset(rows.batch(2))
        for number, step in enumerate(dist):
            assert step.values[0][0, 0] == 2 * number
            if number == 50:
                print("training", flush=True)
            if warned_at and number > warned_at[0] + 500:  # well past what was buffered
                break
        assert f'"step":{number + 1},' in dist.state_dict()["state"]
        print("saved")
"""


def test_a_trainer_can_go_on_after_sigterm_to_every_process():
    command = [sys.executable, "-c", textwrap.dedent(PREEMPTED)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        assert driver.stdout.readline() == "training\n"
        family = psutil.Process(driver.pid).children(recursive=True)
        for process in (driver, *family):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        output, _ = driver.communicate(timeout=90)
    assert driver.returncode == 0
    assert "saved" in output.splitlines()
    eventually(lambda: not any(map(is_alive, family)))


FORKS = """
    import os, sys, distinput as di
    with di.Strategy() as strategy, strategy.distribute_dataset(di.Dataset.range(6)) as dist:
        for value in dist.replica(0):
            if value == 2:
                if not (child := os.fork()):
                    sys.exit(7)
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(len(list(dist)))
"""


def test_a_forked_child_can_exit_and_takes_nothing_with_it():
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(FORKS)], capture_output=True, text=True, timeout=90
    )
    assert done.stdout.split() == ["7", "6"], done.stderr


TRAINER = """
    import pickle, distinput as di
    stream = pickle.loads(bytes.fromhex(input()))
    print(len(list(stream)), flush=True)
    input()
    try:
        list(stream)
    except di.WorkerError as error:
        print(error)
"""
OWNER = """
    import pickle, subprocess, sys, distinput as di
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    trainer = subprocess.Popen([sys.executable, "-c", sys.argv[1]], **pipes)
    try:
        with di.Strategy() as strategy:
            stream = strategy.distribute_dataset(di.Dataset.range(8).batch(2)).replica(0)
            print(pickle.dumps(stream).hex(), file=trainer.stdin, flush=True)
            assert trainer.stdout.readline() == "4\\n"
        print(trainer.communicate("\\n", timeout=30)[0])
    finally:
        trainer.kill()
"""


def test_a_trainer_that_outlives_the_embedded_ray_is_told_so():
    command = [sys.executable, "-c", textwrap.dedent(OWNER), textwrap.dedent(TRAINER)]
    assert "actors are gone" in subprocess.run(command, capture_output=True, text=True, timeout=90).stdout


def test_a_replica_with_no_rows_makes_room_without_waiting_for_a_poll(ray_session):
    def never_poll(_):
        sys.modules["distinput.runtime.protocol.feeder"].POLL_SECONDS = 600

    def read_slowly(stream):
        return sum(time.sleep(0.005) or len(value) for value in stream)

    with di.Strategy(2, 1, buffer_bytes=8 * MB, timeout=15) as strategy:
        dist = strategy.distribute_dataset(Dataset.range(30).map(megabyte).batch(1))
        iterators = [iter(dist.replica(replica)) for replica in range(2)]
        for iterator in iterators:
            iterator.close()
        settled(lambda: dist.stats()["buffer_fill"])  # The next epoch's first fetch gets all that there is.
        inside(strategy, "buffer", 0, never_poll)
        assert strategy.run(read_slowly, args=(dist,)).values == (30, 0)


def test_a_worker_that_runs_several_shares_has_one_budget_to_make_room_in(strategies, tmp_path):
    dataset = numbers(write_numbers(tmp_path, [50] * 4)).batch(4)
    dataset = dataset.with_options(auto_shard_policy=di.AutoShardPolicy.FILE)
    with strategies(4, 2).distribute_dataset(dataset) as dist:
        next(iter(dist))
        state = dist.state_dict()
    with strategies(1, 1).distribute_dataset(dataset) as dist:
        dist.load_state_dict(state)
        assert iter(dist)._reading.prefetcher._budget == dist._handle.job.buffer_bytes


def mapped_bytes():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:distinput" in line]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def test_kept_labels_pin_no_images(strategy):
    before = mapped_bytes()
    dataset = Dataset.range(200).map(lambda x: (megabyte(x), x)).batch(2)
    with strategy.distribute_dataset(dataset) as dist:
        labels = [value[1] for step in dist for value in step.values]
    assert np.concatenate(labels).tolist() == list(range(200))
    assert mapped_bytes() <= before


def test_a_few_kept_batches_pin_a_bounded_amount(strategy, monkeypatch):
    monkeypatch.setattr(parts, "_MAX_PINNED_BYTES", parts._Pins.nbytes + 8 * MB)
    before = mapped_bytes()
    with strategy.distribute_dataset(Dataset.range(8000).map(lambda x: np.full(4096, x)).batch(2)) as dist:
        kept = list(islice(dist, 0, None, 50))
    assert [step.values[0][0, -1] for step in kept] == list(range(0, 8000, 100))
    assert mapped_bytes() - before < 8 * MB + 4 * BUDGET  # of 250 MB


def test_the_usual_limit_of_open_files_is_enough_for_a_trainer_that_pauses(ray_session):
    before = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
    dataset = Dataset.range(3000).map(lambda x: np.full(20_000, x)).batch(2)
    with di.Strategy(2, 2, timeout=60) as strategy:
        try:
            for pid in [os.getpid(), *pids(strategy, "worker", "buffer")]:
                process = psutil.Process(pid)
                # Earlier tests have left descriptors in this process, which a trainer would not have.
                spare = process.num_fds() if pid == os.getpid() else 0
                process.rlimit(psutil.RLIMIT_NOFILE, (1024 + spare, before[1]))
            with strategy.distribute_dataset(dataset) as dist:
                kept = [next(steps := iter(dist))]
                eventually(lambda: min(dist.stats()["buffer_fill"].values()) > 0.5)
                kept += steps
        finally:
            psutil.Process().rlimit(psutil.RLIMIT_NOFILE, before)
    assert [value[0, -1] for step in kept for value in step.values] == list(range(3000))


def test_many_regions_take_few_descriptors():
    before, pool = psutil.Process().num_fds(), SlotPool(0, "", 1, 256 * MB)
    regions = []
    for number in range(1500):
        region, memory = pool.allocate(140_000)
        memory[:2] = number.to_bytes(2)
        regions.append(region)
    views = [open_region(region, list) for region in regions]
    assert psutil.Process().num_fds() - before < 512
    assert [int.from_bytes(view[:2]) for view in views] == list(range(1500))


def test_a_forked_child_keeps_its_values(strategy):
    done, tell = os.pipe()
    with strategy.distribute_dataset(Dataset.range(300).map(megabyte).batch(2)) as dist:
        for number, step in enumerate(dist):
            if number == 30 and not (child := os.fork()):
                os.read(done, 1)
                os._exit(int((step.values[0] != 60).any()))
    os.write(tell, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(done), os.close(tell)
