"""A distributed epoch without Ray: the real dealers, exchange and board, in threads that run one at a time.

Which worker runs next follows a seed. A worker with two chunks unread waits, as it does when its buffer is
full, so whatever could deadlock does. Parts are pickled, and one that has been freed cannot be read.
"""

import json
import math
import pickle
import random
import threading
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count
from time import thread_time
from typing import NamedTuple

import cloudpickle

import distinput as di
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import Pace
from distinput.pipeline.core.exchange import ALONE
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Shard, drawn_seeds, with_seeds
from distinput.pipeline.core.seeds import global_seed
from distinput.pipeline.resume import load
from distinput.sharding import planner, resume
from distinput.sharding.board import Board
from distinput.sharding.dealer import Dealer
from distinput.sharding.exchange import Abandoned, Holdings, Transport, WorkerExchange
from distinput.sharding.timetable import Layout, even_groups


class Step(NamedTuple):
    values: list  # `None` for a replica that has nothing
    rows: list
    state: dict  # the checkpoint after this step


class Simulation:
    """`machine` workers share memory. Each keeps about `budget` bytes that others have not come to."""

    def __init__(self, dataset, replicas, workers, seed=0, machine=2, budget=2000):
        self.plan, self.replicas = dataset.plan, replicas
        sharding = planner.choose(self.plan, workers, di.AutoShardPolicy.AUTO, splits_batches=replicas > 1)
        self.method, self.explanation = sharding.method, sharding.reasons
        self.layout = Layout(self.method, even_groups(replicas, workers))
        self.pipeline = checkpoint.identify(self.plan)
        self.board, self.machine, self.budget = Board(workers), machine, budget
        self.chunk_bytes = 32 << 20 if seed % 2 else 1 << 20  # The larger has the dealers join blocks.
        self.memory, self.counts = {}, Counter()
        self.workers = [_Worker(self, number) for number in range(workers)]
        self._chance, self._incarnations = random.Random(seed), count(1)

    def values(self, state=None):
        return [value for step in self.steps(state) for value in step.values if value is not None]

    def restart(self, number):
        """Between runs: the worker comes back with nothing."""
        for location in [each for each in self.memory if each[0] == number]:
            del self.memory[location]
        self.workers[number] = _Worker(self, number)

    def steps(self, state=None, epoch=0, strict=True):
        in_sequence = planner.in_sequence(self.plan)
        start = Position(epoch, tuple(drawn_seeds(self.plan)), global_seed=global_seed(self.plan))
        if state:
            start = resume.on_topology(load(self.plan, state, strict), self.layout, in_sequence)
        layout, session = resume.layout_of(start, self.layout, in_sequence), (next(self._incarnations), 0)
        shards = [
            _Shard(self.workers[route.shard % len(self.workers)], layout, route, start, session)
            for route in layout.routes
        ]
        try:
            yield from self._steps(shards, layout, start)
        finally:
            for shard in shards:
                shard.end()

    def _steps(self, shards, layout, start):
        for step in count(start.step):
            while any(shard.stop <= step and not shard.failure for shard in shards):
                able = [shard for shard in shards if shard.can_run(step)]
                if not able and any(shard.failure and shard.stop <= step for shard in shards):
                    break
                assert able, "The workers wait for each other."
                self._chance.choice(able).run()
            if failed := [shard.failure for shard in shards if shard.failure and shard.stop <= step]:
                raise failed[0].error()
            if not any(shard.values or shard.stop < math.inf for shard in shards):
                return
            values, rows = [None] * self.replicas, [0] * self.replicas
            for shard in shards:
                for replica, size, value in shard.values.pop(step, []):
                    assert values[replica] is None
                    values[replica], rows[replica] = value, size
            if any(rows):
                saved = shards[:1] if layout.method.one_sequence else shards
                snapshots = tuple(shard.snapshot_at(step + 1) for shard in saved)
                position = start._replace(step=step + 1, snapshots=snapshots, layout=layout.to_json())
                yield Step(values, rows, json.loads(json.dumps(checkpoint.write(self.pipeline, position))))


class _Worker(Transport):
    def __init__(self, simulation, number):
        self.simulation, self.number = simulation, number
        self.holdings, self.plans, self.meter, self.pause = Holdings(), {}, Meter(), None
        self._serials = count()

    def plan(self, layout, shard, seeds):
        """A copy of its own, as far as a cache can tell, which lasts from run to run."""
        if (key := (layout.method, layout.weights, shard, seeds)) not in self.plans:
            own = with_seeds(self.simulation.plan, seeds).rewrite(_fresh)
            self.plans[key] = planner.rewrite(own, layout.method, Shard(shard, layout.weights))
        return self.plans[key]

    def sync(self, sync):
        board, replies = self.simulation.board, []
        self.simulation.counts["syncs"] += 1
        board.post(sync)
        self.pause(lambda: replies or ((reply := board.reply(sync)) and not replies.append(reply)))
        self.simulation.counts["posts read"] += len(replies[0].posts)
        return replies[0]

    def dumps(self, facts):
        return cloudpickle.dumps(facts)

    def write(self, encoded):
        location = self.number, id(self), next(self._serials)
        self.simulation.memory[location] = pickled = cloudpickle.dumps(encoded)
        return location, len(pickled)

    def free(self, location):
        del self.simulation.memory[location]

    def open(self, location, lease):
        machine = self.simulation.machine
        is_near = location[0] // machine == self.number // machine
        return pickle.loads(self.simulation.memory[location]) if is_near else None

    def fetch(self, wanted):
        memory, counts, start = self.simulation.memory, self.simulation.counts, thread_time()
        sent = cloudpickle.dumps([pick.to_send(pickle.loads(memory[location])) for location, pick in wanted])
        counts.update({"fetches": len({location[0] for location, _ in wanted}), "fetched bytes": len(sent)})
        counts["transport seconds"] += thread_time() - start
        return pickle.loads(sent)


def _fresh(node):
    return replace(node) if node.describe() == "cache" else node


class _Shard:
    def __init__(self, worker, layout, route, start, session):
        simulation, self._exchange = worker.simulation, ALONE
        if layout.method.one_sequence and (size := len(layout.routes)) > 1:
            self._exchange = WorkerExchange(
                worker.number, size, session, worker, worker.holdings, simulation.budget
            )
            worker.pause = self._pause
        pace = Pace(nbytes=simulation.chunk_bytes, most=256)
        dealer = Dealer(worker.plan(layout, route.shard, start.seeds), route, worker.meter, pace)
        self._dealings = dealer.run(start, self._exchange)
        first = 0 if layout.method.one_sequence else route.shard
        self._snapshots = [(0, start.snapshots[first] if start.snapshots else "[null,0]")]
        self._stops = [0, 0]
        self.stop, self.failure = start.step, None
        self.values = defaultdict(list)
        self._awaited, self._error, self._is_over = None, None, False
        self._go, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def can_run(self, step):
        if self._is_over:
            return False
        return self._awaited() if self._awaited else self._stops[-2] <= step

    def run(self):
        self._go.release()
        self._done.acquire()
        if self._error:
            raise self._error

    def end(self):
        self._is_over = True
        self._go.release()
        self._thread.join()
        self._dealings.close()

    def snapshot_at(self, step):
        return next(snapshot for start, snapshot in reversed(self._snapshots) if start < step)

    def _pause(self, until=None):
        self._awaited = until
        self._done.release()
        self._go.acquire()
        if self._is_over:
            raise Abandoned

    def _work(self):
        self._go.acquire()
        try:
            for dealing in () if self._is_over else self._dealings:
                self._take(dealing)
                self._pause()
            self.stop = self.stop if self.failure else math.inf
            if self._exchange is not ALONE and not self._is_over:
                self._exchange.leave()
        except Abandoned:
            pass
        except BaseException as error:
            self._error = error
        self._is_over = True
        self._done.release()

    def _take(self, dealing):
        self._snapshots.append((self.stop, dealing.snapshot))
        end = self.stop
        for each in dealing.values:
            for at, rows, value in zip(each.steps, each.rows, each.block.elements(), strict=True):
                assert self.stop <= at < dealing.stop
                self.values[int(at)].append((each.replica, int(rows), value))
                end = max(end, at + 1)
        self._stops.append(end)
        self.stop, self.failure = dealing.stop, dealing.failure
