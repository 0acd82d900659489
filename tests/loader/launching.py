"""Processes that stand for the ranks of a job, and what the loader's tests share."""

import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import sys
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import numpy as np
import torch
from torch.utils import data

KEPT = []  # what a rank holds on to from one call to the next


def _join(rank, size, folder):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in names.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1")  # Frameworks look.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    # A file, because torch's TCP store listens on every interface.
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), size, rank)
    return os.getpid()


def _call(pickled, rank):
    return pickle.loads(pickled)(rank)


@contextmanager
def job(size, folder):
    """Gives `run(fn)`, which returns `fn(rank)` of every rank. The processes last from call to call."""
    from ray import cloudpickle

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(size)]
        joining = [pool.submit(_join, rank, size, folder) for rank, pool in enumerate(pools)]
        pids = [future.result() for future in joining]

        def run(fn):
            futures = [pool.submit(_call, cloudpickle.dumps(fn), rank) for rank, pool in enumerate(pools)]
            done, late = wait(futures, 200, FIRST_EXCEPTION)
            if late:  # They would wait for the others, through every later test.
                for pid in pids:
                    os.kill(pid, signal.SIGKILL)
            for future in done:
                future.result()
            return [future.result() for future in futures]

        yield run


def listed(batches, limit=None):
    return [batch.tolist() for batch in itertools.islice(batches, limit)]


def joined(by_rank):
    """Each step's examples in rank order. All ranks must have every step, and no batch may be empty."""
    assert all(map(all, by_rank))
    return [list(itertools.chain(*step)) for step in zip(*by_rank, strict=True)]


def flat(steps):
    return list(itertools.chain(*steps))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def error_of(fn):
    try:
        fn()
    except Exception as error:
        return error
    raise AssertionError("Nothing was raised.")


class Noisy(data.Dataset):
    """Its key, and a draw from each global generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        draws = random.random(), np.random.random(), torch.rand(1).item()
        return torch.tensor([key, *draws], dtype=torch.float64)


class Split(data.IterableDataset):
    """Divides `values` among the workers that it is told of."""

    def __init__(self, values):
        self.values = values

    def __iter__(self):
        info = data.get_worker_info()
        return iter(self.values[info.id :: info.num_workers] if info else self.values)


class Unsplit(Split):
    def __iter__(self):
        return iter(self.values)


class BadSample(KeyError):
    pass


class Failing(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, key):
        if key == 5:
            raise BadSample("no such image")
        return key
