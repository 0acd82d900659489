"""Deaths and stalls, with real kills."""

import asyncio
import logging
import os
import pickle
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice, product
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import (
    actor_processes,
    eventually,
    frozen,
    kill,
    numbers,
    pid_of,
    read_through_ctrl_c,
    read_together,
    rows,
    write_numbers,
)

import distinput as di
from distinput.runtime.actors import supervisor
from distinput.runtime.transport.local_calls import LocalCall

Dataset = di.Dataset

# The full run is DISTINPUT_CHAOS_KILLS=200.
CHAOS_KILLS = int(os.environ.get("DISTINPUT_CHAOS_KILLS", "12"))


def noisy(x, rng):
    return {"id": x, "noise": rng.random(3000)}


@pytest.fixture
def dataset(tmp_path):
    """Large enough that a 1 MB budget holds a small part of an epoch."""
    lines = numbers(write_numbers(tmp_path, [400, 0, 150, 60]))
    return lines.filter(lambda x: x % 7).shuffle(50, seed=1).random_map(noisy, seed=2).batch(10)


def test_each_death_changes_nothing_and_logs_one_line(ray_session, dataset, caplog):
    with di.Strategy(4, 2, buffer_bytes=1 << 20, timeout=60) as strategy:
        dist = strategy.distribute_dataset(dataset)
        expected = list(map(frozen, dist))
        dist.set_epoch(0)
        victims = {3: ("worker", 1), 15: ("buffer", 1), 30: ("buffer", 0), len(expected) - 1: ("buffer", 0)}
        steps = []
        with caplog.at_level(logging.WARNING, "distinput"):
            for number, step in enumerate(dist):
                steps.append(step)
                if number in victims:
                    kill(strategy, *victims[number])
            assert dist.epoch == 1
        assert list(map(frozen, steps)) == expected
        assert [record.getMessage()[:8] for record in caplog.records] == [
            "worker 1",
            "buffer 1",
            "buffer 0",
            "buffer 0",
        ]
        assert dist.stats()["restarts"] == {"worker 1": 1, "buffer 0": 2, "buffer 1": 1}


class Chaos(threading.Thread):
    """Kills the workers and buffers that were started after it was made."""

    def __init__(self, seed):
        super().__init__(daemon=True)
        self.kills = 0
        self._spared = actor_processes()
        self._random = random.Random(seed)

    @property
    def done(self):
        return self.kills >= CHAOS_KILLS

    def strike(self):
        victims = [p for p in actor_processes() - self._spared if "Replica" not in _name(p)]
        if victims and not self.done:
            with suppress(psutil.NoSuchProcess):
                self._random.choice(sorted(victims, key=lambda process: process.pid)).kill()
                self.kills += 1

    def run(self):
        while not self.kills:  # The first lands during start-up.
            self.strike()
            time.sleep(0.01)
        while not self.done:
            time.sleep(self._random.choice([0.02, 0.5, 1.5, 3]) * self._random.uniform(0.5, 1.5))
            self.strike()


def _name(process):
    with suppress(psutil.Error):
        return process.name()
    return ""


@pytest.mark.timeout(120 + 10 * CHAOS_KILLS)
def test_chaos(strategies, dataset):
    """Readers spend most of their time waiting on all-reduces, so that is where most kills land."""
    epochs = []
    with strategies(4, 2).distribute_dataset(dataset) as unbroken:
        chaos, chance = Chaos(seed=0), random.Random(1)
        chaos.start()
        with di.Strategy(4, 2, buffer_bytes=1 << 20, timeout=120, max_restarts=-1) as strategy:
            dist = strategy.distribute_dataset(dataset)
            while not chaos.done or len(epochs) < 4:
                limit = chance.choice([None, None, 20])
                if len(epochs) % 2:
                    streams = [dist.replica(replica) for replica in range(4)]
                    got = read_together(streams, lambda s, limit=limit: list(islice(s.steps(), limit)))
                    steps = [
                        di.PerReplica([s.value for s in step], step[0].count)
                        for step in zip(*got, strict=True)
                    ]
                else:
                    steps = list(islice(dist, limit))
                if chance.random() < 0.15:
                    chaos.strike()  # at the end of an epoch
                assert list(map(frozen, steps)) == list(map(frozen, islice(unbroken, limit)))
                epochs.append(len(steps))
    chaos.join()
    assert chaos.kills >= CHAOS_KILLS
    assert min(epochs) >= 20


@pytest.mark.parametrize("steps", [3, None], ids=["left", "finished"])
def test_where_a_run_ended_outlives_the_first_buffer(ray_session, monkeypatch, steps):
    def read(stream):
        list(islice(stream, steps))
        return stream.state_dict()

    async def slow_to_copy(host, role, number, method, *arguments):
        await asyncio.sleep(0.5 * (method == "changes"))
        return await call(host, role, number, method, *arguments)

    call = supervisor.RayHost.call
    monkeypatch.setattr(supervisor.RayHost, "call", slow_to_copy)
    with di.Strategy(2, 1) as strategy:
        leader = pid_of(strategy, "buffer", 0)
        dist = strategy.distribute_dataset(Dataset.range(100).batch(10))
        for _ in range(2):
            state = strategy.run(read, args=(dist,)).values[0]
        os.kill(leader, signal.SIGKILL)
        assert (dist.epoch, dist.state_dict()) == (2, state)


def wide(x):
    return np.full(4000, x)


def test_a_rebuild_keeps_its_files_outlasts_an_outage_and_is_blamed_if_it_fails(ray_session, tmp_path):
    files, outages = write_numbers(tmp_path, [200, 200]), tmp_path / "outages"

    def build(_):
        if left := int(outages.read_text()):
            outages.write_text(str(left - 1))
            raise OSError("503")
        return numbers(files).map(wide).batch(4)

    outages.write_text("0")
    with di.Strategy(buffer_bytes=1 << 20, timeout=40) as strategy:
        stream = strategy.distribute_datasets_from_function(build).replica(0)
        values = iter(stream)
        seen = list(islice(values, 60))
        (tmp_path / "part-0.txt").write_text("-1\n" * 100)
        outages.write_text("2")
        kill(strategy, "worker", 0)
        assert np.concatenate([*seen, *values])[:, 0].tolist() == list(range(400))

        outages.write_text("99")
        kill(strategy, "worker", 0)
        with pytest.raises(di.DataError, match="build failed on worker 0: OSError: 503"):
            list(stream)
        outages.write_text("0")
        stream.set_epoch(0)
        assert len(list(stream)) == 100


def test_progress_renews_the_restarts_and_random_functions_draw_the_same_again(ray_session):
    dataset = Dataset.range(300).map(lambda x: np.full(4000, x + random.random())).batch(4)
    with di.Strategy(buffer_bytes=1 << 20, timeout=60, max_restarts=1) as strategy:
        dist = strategy.distribute_dataset(dataset)
        expected = list(map(frozen, dist))
        for _ in range(2):
            dist.set_epoch(0)
            steps = iter(dist)
            first = next(steps)
            kill(strategy, "worker", 0)
            assert list(map(frozen, [first, *steps])) == expected
        assert dist.stats()["restarts"] == {"worker 0": 2}


def die_at_520(x):
    if x == 520:
        os.kill(os.getpid(), signal.SIGKILL)
    return x


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_used_up_restarts_say_what_was_being_read(ray_session, tmp_path, max_restarts):
    dataset = numbers(write_numbers(tmp_path, [100] * 6)).map(die_at_520).batch(10)
    with di.Strategy(2, 2, max_restarts=max_restarts) as strategy:
        dist = strategy.distribute_dataset(dataset)
        last = dist.state_dict()
        with pytest.raises(di.WorkerError, match=r"worker \d died.*part-05\.txt"):
            for _ in dist:
                last = dist.state_dict()
        assert dist.state_dict() == last


@pytest.mark.parametrize(
    ("role", "who"),
    [*product(["worker", "buffer"], ["driver", "stream"]), ("worker", "stream on another machine")],
)
def test_a_reader_that_is_first_to_find_an_actor_dead_is_told_why(ray_session, monkeypatch, role, who):
    give_up = supervisor.Supervisor._give_up
    monkeypatch.setattr(
        supervisor.Supervisor, "_give_up", lambda *arguments: (time.sleep(1), give_up(*arguments))
    )
    if who == "stream on another machine":
        monkeypatch.setattr(LocalCall, "send", lambda *_: None)
    with di.Strategy(2, 2, max_restarts=0) as strategy:
        dist = strategy.distribute_dataset(Dataset.range(100).batch(2))
        reader = dist if who == "driver" else pickle.loads(pickle.dumps(dist.replica(0)))
        next(iter(reader))
        state = reader.state_dict()
        reader._handle.specs.clear()  # so that worker 0 is asked
        kill(strategy, role, 0)
        with pytest.raises(di.WorkerError, match=f"{role} 0 died"):
            _ = reader.element_spec if role == "worker" else reader.epoch
        assert reader.state_dict() == state


def test_an_actor_that_dies_as_it_starts_says_why(ray_session, monkeypatch):
    class Broken(supervisor.InputWorker):
        def __init__(self, client, number):
            raise ImportError("no_such_module")

    monkeypatch.setattr(supervisor, "InputWorker", Broken)
    with pytest.raises(di.WorkerError, match="no_such_module"):
        di.Strategy()


def test_a_replica_can_save_once_the_restarts_are_used_up(ray_session, tmp_path):
    def train(stream):
        stream.set_epoch(0)
        last = stream.state_dict()
        di.get_replica_context().all_reduce("sum", 0)
        try:
            for _ in stream:
                last = stream.state_dict()
        except di.WorkerError as error:
            return str(error), stream.state_dict() == last

    dataset = numbers(write_numbers(tmp_path, [100] * 6)).map(die_at_520).batch(10)
    with di.Strategy(2, 2, max_restarts=0) as strategy:
        dist = strategy.distribute_dataset(dataset)
        for message, saved_rightly in strategy.run(train, args=(dist,)).values:
            assert "died, and its 0 restarts" in message
            assert saved_rightly
        with pytest.raises(di.DistinputError, match="from one's stream"):
            dist.state_dict()


def test_what_replicas_hold_outlasts_the_input(ray_session):
    def train(stream):
        state = di.get_replica_context().state
        state["steps"] = 0
        for _ in stream:
            state["steps"] += 1

    def total_steps():
        context = di.get_replica_context()
        return context.state["steps"], context.all_reduce("sum", context.state["steps"])

    with di.Strategy(2, 1, max_restarts=0) as strategy:
        dist = strategy.distribute_dataset(Dataset.range(600).map(die_at_520).batch(10))
        with pytest.raises(di.WorkerError, match="worker 0 died"):
            strategy.run(train, args=(dist,))
        (first, total), (second, _) = strategy.run(total_steps).values
        assert first + second == total <= 2 * 52
    with pytest.raises(di.DistinputError, match="closed"):
        strategy.run(total_steps)


HOG = """
    import os, pathlib, sys, time, psutil, numpy as np
    memory = psutil.virtual_memory()
    os.environ["RAY_memory_usage_threshold"] = str(1 - (memory.available - (3 << 29)) / memory.total)
    import distinput as di

    def load(x):
        if x == 50 and not (flag := pathlib.Path(sys.argv[1])).exists():
            flag.touch()
            held = [(np.ones(1 << 27, np.uint8), time.sleep(0.05)) for _ in range(32)]
            time.sleep(10)
            sys.exit("Ray let it live.")
        return x

    with di.Strategy(2, 2, timeout=100) as strategy:
        dist = strategy.distribute_dataset(di.Dataset.range(100).map(load).batch(4))
        assert [row for step in dist for row in strategy.gather(step)] == list(range(100))
        print(dist.stats()["restarts"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's memory monitor runs only there.")
def test_a_kill_by_rays_memory_monitor_changes_nothing(tmp_path):
    if not has_spare_memory(6 << 30):
        pytest.skip("It fills up to 4 GB.")
    command = [sys.executable, "-c", textwrap.dedent(HOG), tmp_path / "hogged"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)
    assert done.returncode == 0, done.stderr
    assert "worker" in done.stdout


def has_spare_memory(nbytes):
    """Under a container's limit, Ray would measure against that."""
    limit = Path("/sys/fs/cgroup/memory.max")
    return psutil.virtual_memory().available > nbytes and not (
        limit.exists() and limit.read_text()[0].isdigit()
    )


def test_a_dead_replica_is_a_worker_error(ray_session):
    def train():
        context = di.get_replica_context()
        if context.replica_id == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        context.all_reduce("sum", 1)

    with di.Strategy(2, 1) as strategy, pytest.raises(di.WorkerError, match="replica 1"):
        strategy.run(train)


def test_resources_that_cannot_be_had_are_named(ray_session):
    before = actor_processes()
    for options in ("worker_options", "replica_options"):
        with pytest.raises(di.StallError, match=rf"{options.split('_')[0]} 0.*unicorn"):
            di.Strategy(timeout=1, **{options: {"resources": {"unicorn": 1}}})
    eventually(lambda: actor_processes() <= before)


@pytest.fixture(scope="module")
def impatient(ray_session):
    with di.Strategy(2, 2, buffer_bytes=1 << 20, timeout=1.5) as strategy:
        yield strategy


def retried(iterator):
    while True:
        try:
            yield next(iterator)
        except di.StallError:
            continue
        except StopIteration:
            return


def test_a_stuck_function_is_named_and_nothing_is_lost(impatient, tmp_path):
    def wait_for_gate(x):
        while x == 60 and not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return x

    with impatient.distribute_dataset(
        numbers(write_numbers(tmp_path, [40, 44])).map(wait_for_gate).batch(4)
    ) as dist:
        iterator, steps = iter(dist), []
        with pytest.raises(di.StallError, match=r"worker \d is in map\(wait_for_gate\), reading .*part-01"):
            steps.extend(iterator)
        (tmp_path / "gate").touch()
        assert sorted(rows([*steps, *retried(iterator)])) == list(range(84))


def test_a_function_that_holds_up_other_datasets_is_named(impatient, tmp_path):
    def wait_for_gate(x):
        (tmp_path / "entered").touch()
        while not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return x

    innocent, blamed = Dataset.range(4).map(abs).batch(2), r"in map\(wait_for_gate\) of another dataset"
    stuck = impatient.distribute_dataset(Dataset.range(1).map(wait_for_gate).batch(2))
    with stuck, impatient.distribute_dataset(innocent) as other, ThreadPoolExecutor() as pool:
        waiting = pool.submit(list, retried(iter(stuck)))
        try:
            eventually((tmp_path / "entered").exists)
            steps = iter(other)
            for stalled in [pool.submit(next, steps), pool.submit(impatient.distribute_dataset, innocent)]:
                with pytest.raises(di.StallError, match=blamed):
                    stalled.result()
        finally:
            (tmp_path / "gate").touch()
        assert rows(retried(steps)) == [0, 1, 2, 3] and rows(waiting.result()) == [0]


def test_a_replica_that_stopped_reading_is_named(impatient):
    dataset = Dataset.range(400).map(lambda x: np.full(10_000, x)).batch(2)
    with impatient.distribute_dataset(dataset) as dist:
        eager, idle, seen = iter(dist.replica(0)), iter(dist.replica(1)), []
        with pytest.raises(di.StallError, match="replica 1 has stopped reading"):
            seen.extend(value[0, 0] for value in eager)
        time.sleep(2)  # An idle consumer, and a producer with full buffers, never time out.
        others = threading.Thread(target=lambda: seen.extend([value[0, 0] for value in retried(idle)]))
        others.start()
        seen.extend([value[0, 0] for value in retried(eager)])
        others.join()
    assert sorted(seen) == list(range(400))


def test_all_reduce_names_who_is_late_and_can_be_retried(impatient):
    def late_sum():
        context, stalls = di.get_replica_context(), []
        time.sleep(3 * context.replica_id)
        while True:
            try:
                return context.all_reduce("sum", 10 + context.replica_id), stalls
            except di.StallError as error:
                stalls.append(str(error))

    (total, stalls), (other, _) = impatient.run(late_sum).values
    assert total == other == 21
    assert "replica 1" in stalls[0]


def test_a_function_that_never_builds_its_dataset_is_named(impatient):
    def build_slowly(context):
        time.sleep(5 * context.input_pipeline_id)
        return Dataset.range(3)

    with pytest.raises(di.StallError, match="worker 1, in build_slowly"):
        impatient.distribute_datasets_from_function(build_slowly)


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)  # Until then, it answers.
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("role", ["worker", "buffer"])
def test_a_frozen_actor_is_named_and_nothing_is_lost(impatient, role):
    frozen_pid = pid_of(impatient, role, 1)
    with impatient.distribute_dataset(Dataset.range(400).map(lambda x: np.full(10_000, x)).batch(2)) as dist:
        iterator = iter(dist)
        steps = [next(iterator)]
        with stopped(frozen_pid), pytest.raises(di.StallError, match=f"{role} 1 does not answer"):
            steps.extend(iterator)
        steps.extend(retried(iterator))
    assert [value[0, 0] for step in steps for value in step.values] == list(range(400))


@pytest.mark.parametrize("then", ["driver", "stream", "other epoch", "run"])
def test_an_iter_that_stalls_has_consumed_nothing(impatient, then):
    leader = pid_of(impatient, "buffer", 0)
    with impatient.distribute_dataset(Dataset.range(20).batch(2)) as dist:
        list(islice(dist, 4))
        state = dist.state_dict()
        dist.load_state_dict(state)
        reader = dist.replica(0) if then == "stream" else dist
        with stopped(leader), pytest.raises(di.StallError, match="buffer 0"):
            iter(reader)
        assert (reader.epoch, reader.state_dict()) == (0, state)
        if then == "run":
            assert impatient.run(lambda stream: len(list(retried(iter(stream)))), args=(dist,)).values == (
                6,
                6,
            )
            return
        reader.set_epoch(5 if then == "other epoch" else 0)
        iterators = [iter(reader), *([iter(dist.replica(1))] if then == "stream" else [])]
        assert {len(list(retried(each))) for each in iterators} == {10 if then == "other epoch" else 6}


def test_a_save_between_epochs_does_not_need_the_actors(strategies):
    strategy = strategies(1, 1)
    leader = pid_of(strategy, "buffer", 0)
    with strategy.distribute_dataset(Dataset.range(20).batch(2)) as dist:
        for reader in (dist, dist.replica(0)):
            list(reader)
            state = dist.state_dict()
            with stopped(leader):
                assert reader.state_dict() == state


@pytest.mark.parametrize("wrapped", [False, True], ids=["stream", "to_torch"])
def test_ctrl_c_in_next_loses_nothing(ray_session, wrapped):
    wrap = pytest.importorskip("torch") and di.to_torch if wrapped else iter
    dataset = Dataset.range(2000).map(lambda x: np.full(4000, x)).batch(1)
    with di.Strategy(buffer_bytes=1 << 20, timeout=20) as strategy:
        iterator = iter(wrap(strategy.distribute_dataset(dataset).replica(0)))
        values, interrupts = read_through_ctrl_c(iterator, seed=0)
        assert [int(value[0, 0]) for value in values] == list(range(2000))
        assert interrupts > 100


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # half-made objects
def test_ctrl_c_at_an_epochs_end_loses_no_epoch_and_leaves_no_thread(ray_session):
    with di.Strategy(timeout=20) as strategy:
        dist = strategy.distribute_dataset(Dataset.range(6).batch(2))
        for epoch in range(150):
            iterator = iter(dist if epoch % 2 else dist.replica(0))
            assert len(read_through_ctrl_c(iterator, seed=epoch)[0]) == 3
            iterator.close()
        assert dist.epoch == 150
        eventually(lambda: "distinput-prefetcher" not in {thread.name for thread in threading.enumerate()})
