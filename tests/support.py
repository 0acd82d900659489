"""What the tests of the runtime share."""

import json
import os
import pickle
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil

import distinput as di
from distinput import nest


def write_numbers(folder, sizes):
    """Files that hold 0, 1, 2, ... between them, a number a line. Returns their glob."""
    start = 0
    for number, size in enumerate(sizes):
        (folder / f"part-{number:02}.txt").write_text("".join(f"{n}\n" for n in range(start, start + size)))
        start += size
    return str(folder / "part-*.txt")


def numbers(files):
    return di.Dataset.from_text(files).map(int)


def frozen(value):
    """A value as something that compares equal only if dtypes, shapes and bytes all do."""

    def leaf(item):
        if isinstance(item, di.Ragged):
            return leaf(item.values), leaf(item.offsets)
        if isinstance(item, np.ndarray | np.generic):
            return str(item.dtype), item.shape, item.tolist() if item.dtype == object else item.tobytes()
        return item

    if isinstance(value, di.PerReplica):
        return tuple(map(frozen, value.values)), value.count
    return repr(nest.map_leaves(leaf, value))


def rows(steps):
    return [row for step in steps for value in step.values for row in value.tolist()]


def read_together(streams, read=list):
    """`read` of a pickled copy of each stream, all at once, as trainers would."""
    with ThreadPoolExecutor(len(streams)) as pool:
        return list(pool.map(read, [pickle.loads(pickle.dumps(stream)) for stream in streams]))


@contextmanager
def at_each_signal_point(handler):
    """Calls `handler` wherever in our code a signal handler could run: as calls begin, and C calls end."""

    def profile(frame, event, _):
        is_ours = frame.f_globals["__name__"].startswith("distinput.")
        if event in ("call", "c_return") and is_ours and frame.f_code.co_name != "__del__":
            handler()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def leads_of_interrupting_saves(iterator):
    """By how many steps the checkpoints taken inside each `next()` are ahead of what has been yielded."""
    leads, yielded = set(), 0

    def save():
        saved = json.loads(iterator.state_dict()["state"])
        if saved["epoch"] == 0:
            leads.add(saved["step"] - yielded)

    with at_each_signal_point(save):
        for _ in iterator:
            yielded += 1
    return leads


def read_through_ctrl_c(iterator, seed):
    """The values, with Ctrl-C at random points in most calls of `next()`, and how often it came."""
    values, chance, interrupts = [], random.Random(seed), 0

    def interrupt():
        nonlocal points
        if not (points := points - 1):
            raise KeyboardInterrupt

    while True:
        points = int(chance.lognormvariate(2, 2))
        try:
            with at_each_signal_point(interrupt):
                values.append(next(iterator))
        except KeyboardInterrupt:
            interrupts += 1
        except StopIteration:
            return values, interrupts


def inside(strategy, role, number, fn):
    """What `fn(actor)` returns in one of the strategy's actors."""
    client = strategy._supervisor.client
    return client.get([lambda: client.actor(role, number).__ray_call__.remote(fn)], str)[0]


def pid_of(strategy, role, number):
    return inside(strategy, role, number, lambda _: os.getpid())


def kill(strategy, role, number):
    os.kill(pid_of(strategy, role, number), signal.SIGKILL)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def actor_processes():
    """The workers, buffers and replicas that descend from this process."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name().startswith(("ray::InputWork", "ray::DeviceBuf", "ray::Replica")):
                found |= {process} if is_alive(process) else set()
    return found


def shared_bytes(pids):
    """The memory taken by the slots that these processes hold open."""
    sizes = {}
    for pid in pids:
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if "memfd:distinput" in (target := os.readlink(f"/proc/{pid}/fd/{name}")):
                    sizes[target] = os.stat(f"/proc/{pid}/fd/{name}").st_blocks * 512
    return sum(sizes.values())


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)


def settled(measure, quiet=0.7):
    """What `measure` gives once it has stopped changing."""
    value = measure()
    while True:
        time.sleep(quiet)
        before, value = value, measure()
        if before == value:
            return value


class Tally:
    """A function that notes each call in a file, from whichever process."""

    def __init__(self, path, fn=lambda x: x):
        self.__name__ = "tally"
        self._path, self._fn = path, fn
        path.touch()

    def __call__(self, x):
        with open(self._path, "a") as file:
            file.write(f"{x}\n")
        return self._fn(x)

    @property
    def calls(self):
        return [int(line) for line in self._path.read_text().split()]
