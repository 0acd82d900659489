"""A distributed epoch without Ray: every shard's `Dealer` in this process, driven as the runtime does."""

import json
import math
from collections import defaultdict
from typing import NamedTuple

import distinput as di
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.cursor import Pace
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Shard, drawn_seeds, with_seeds
from distinput.sharding import planner
from distinput.sharding.dealer import Dealer
from distinput.sharding.timetable import Layout, even_groups


class Step(NamedTuple):
    values: list  # `None` for a replica that has nothing
    rows: list
    state: dict  # the checkpoint after this step
    all_shards_go_on: bool


class Simulation:
    def __init__(self, dataset, replicas, workers):
        self.plan, self.replicas = dataset.plan, replicas
        sharding = planner.choose(self.plan, workers, di.AutoShardPolicy.AUTO, splits_batches=replicas > 1)
        self.method, self.explanation = sharding.method, sharding.reasons
        self.layout = Layout(self.method, even_groups(replicas, workers))
        self.pipeline = checkpoint.identify(self.plan)

    def values(self, state=None):
        return [value for step in self.steps(state) for value in step.values if value is not None]

    def steps(self, state=None, epoch=0):
        start = self._load(state) if state else Position(epoch, tuple(drawn_seeds(self.plan)))
        layout = self._layout_of(start)
        plan = with_seeds(self.plan, start.seeds)
        shards = [_Shard(plan, layout, route, start) for route in layout.routes]
        step = start.step
        while True:
            for shard in shards:
                shard.run_past(step + layout.routes[0].total * len(shards))
            if failed := [shard.failure for shard in shards if shard.failure and shard.stop <= step]:
                raise failed[0].error()
            if not any(shard.values or shard.stop < math.inf for shard in shards):
                return
            values, rows = [None] * self.replicas, [0] * self.replicas
            for shard in shards:
                for replica, count, value in shard.values.pop(step, []):
                    assert values[replica] is None
                    values[replica], rows[replica] = value, count
            step += 1
            if any(rows):
                saved = shards[:1] if layout.method.one_sequence else shards
                snapshots = tuple(shard.snapshot_at(step) for shard in saved)
                position = start._replace(step=step, snapshots=snapshots, layout=layout.to_json())
                state = json.loads(json.dumps(At(self.pipeline, position).state_dict()))
                later = step + layout.routes[0].total * (len(shards) - 1)
                yield Step(
                    values, rows, state, all(max(shard.values, default=-1) >= later for shard in shards)
                )

    def _layout_of(self, start):
        if start.layout:
            return Layout.from_json(start.layout, self.replicas)
        if not start.step or self.method.one_sequence:
            return self.layout
        return Layout(planner.in_sequence(self.plan), self.layout.groups)

    def _load(self, state):
        position = checkpoint.read(state, self.pipeline)
        then = self._layout_of(position)
        if then == self.layout or not position.layout or then.moved is not None:
            return position
        return position._replace(step=0, layout=Layout(then.method, then.groups, position.step).to_json())


class At(checkpoint.Saveable):
    """Whatever stands at one position."""

    def __init__(self, pipeline, position):
        self._draft = checkpoint.Draft(pipeline, position)

    def _new_draft(self):
        return self._draft


class _Shard:
    def __init__(self, plan, layout, route, start):
        plan = planner.rewrite(plan, layout.method, Shard(route.shard, layout.weights))
        self._dealings = Dealer(plan, route, Meter(), Pace(most=256)).run(start)
        first = 0 if layout.method.one_sequence else route.shard
        self._snapshots = [(0, start.snapshots[first] if start.snapshots else "[null,0]")]
        self.stop, self.failure = start.step, None
        self.values = defaultdict(list)

    def run_past(self, step):
        while self.stop <= step and not self.failure:
            if (dealing := next(self._dealings, None)) is None:
                self.stop = math.inf
                return
            self._snapshots.append((self.stop, dealing.snapshot))
            for each in dealing.values:
                for at, rows, value in zip(each.steps, each.rows, each.block.elements(), strict=True):
                    assert self.stop <= at < dealing.stop
                    self.values[int(at)].append((each.replica, int(rows), value))
            self.stop, self.failure = dealing.stop, dealing.failure

    def snapshot_at(self, step):
        return next(snapshot for start, snapshot in reversed(self._snapshots) if start < step)
