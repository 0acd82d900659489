"""Calls over a socket, and those that must take Ray instead."""

import os
import pickle
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from support import frozen, inside, kill

import distinput as di
from distinput.runtime.transport.local_calls import LocalCall

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has sockets without a file.")


@pytest.fixture
def strategy(strategies):
    return strategies(4, 2)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled_without_the_secret(strategy, tmp_path):
    client = strategy._supervisor.client

    def send(secret, folder):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect("\0" + client.actor_name("buffer", 0))
            connection.sendall(secret + pickle.dumps(("file_of", [MakesFolder(tmp_path / folder)])))
            connection.shutdown(socket.SHUT_WR)
            LocalCall(connection).result(30)

    for wrong in (b"", bytes(len(client.secret)), client.secret[:-1]):
        with pytest.raises(ray.exceptions.ActorUnavailableError):
            send(wrong, "wrong")
    send(client.secret, "right")
    assert os.listdir(tmp_path) == ["right"]


def test_the_secret_goes_to_no_other_user(strategy, monkeypatch):
    client = strategy._supervisor.client
    assert isinstance(client.call("buffer", 0, "ready")(), LocalCall)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert isinstance(client.call("buffer", 0, "ready")(), ray.ObjectRef)


def test_actors_that_cannot_be_reached_by_socket_give_the_same_steps(ray_session):
    def stop_listening(actor):
        actor._listener._socket.close()

    dataset = di.Dataset.range(400).map(lambda x: np.full(5000, x)).filter(np.any).batch(8)
    with di.Strategy(2, 2, buffer_bytes=1 << 20) as strategy:
        dist = strategy.distribute_dataset(dataset)
        expected = list(map(frozen, dist))
        strategy.run(int)
        for role, number in [("worker", 0), ("worker", 1), ("buffer", 0), ("buffer", 1), ("replica", 1)]:
            inside(strategy, role, number, stop_listening)
        steps = []
        for step in dist:
            steps.append(strategy.run(lambda value: value, args=(step,)).values)
            if len(steps) == 20:
                kill(strategy, "worker", 1)
        assert [tuple(map(frozen, values)) for values in steps] == [values for values, _ in expected]


@pytest.mark.parametrize("size", [1, 100_000, 140_000, 1_000_000])
def test_run_carries_any_size_both_ways(strategy, size):
    def double(array):
        array *= 2
        return di.get_replica_context().all_reduce("sum", array)

    mixed = di.PerReplica([np.ones(size), *[np.ones(size, np.uint8)] * 3])
    for value in strategy.run(double, args=(mixed,)).values:
        np.testing.assert_array_equal(value, np.full(size, 8))


@pytest.mark.parametrize("size", [1, 1_000_000], ids=["socket", "ray"])
def test_a_mismatched_all_reduce_is_one_error_on_both_transports(strategy, size):
    def disagree():
        context = di.get_replica_context()
        with pytest.raises(ValueError, match="different ops") as caught:
            context.all_reduce("max" if context.replica_id else "sum", np.ones(size))
        return caught.type

    assert strategy.run(disagree).values == (ValueError,) * 4


def test_run_carries_references_both_ways(strategy):
    @ray.remote(num_cpus=0)
    class Adder:
        def add(self, x):
            return x + 1

    adder, held = Adder.remote(), ray.put(10)
    refs = strategy.run(lambda actor: actor.add.remote(ray.get(held)), args=(adder,))
    assert ray.get(list(refs.values)) == [11] * 4


def test_what_cannot_be_pickled_is_an_error_and_no_hang(strategy):
    with pytest.raises(TypeError, match="lock"):
        strategy.run(id, args=(threading.Lock(),))
    with pytest.raises(TypeError, match="lock"):
        strategy.run(lambda: __import__("threading").Lock())
    assert strategy.run(int).values == (0,) * 4


def test_runs_from_two_threads_keep_their_own_results(strategy):
    strategy.run(int)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda n: strategy.run(np.full, args=(100_000, n)), range(8))
        assert [{value[0] for value in result.values} for result in results] == [{n} for n in range(8)]


def test_a_death_is_noticed_while_a_forked_child_lives_on(ray_session, tmp_path):
    done = tmp_path / "done"

    def die():
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        os.setsid()
        for _ in range(3000):
            if not done.exists():
                time.sleep(0.1)
        os._exit(0)

    try:
        with di.Strategy() as strategy, pytest.raises(di.WorkerError, match="replica 0 died"):
            strategy.run(die)
    finally:
        done.touch()
