"""Whatever is delayed, lost or killed, every reader gets the same steps. No Ray, threads or clocks."""

import ast
from contextlib import closing
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulator import World

from distinput.pipeline.core.checkpoint import Position
from distinput.runtime import protocol
from distinput.runtime.protocol.messages import NEVER, Job
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Layout, even_groups


class Data(NamedTuple):
    lengths: list[int]  # Each group has so many steps, which vary with the epoch.
    fails_at: int | None = None  # in odd epochs, unless the last group has run dry by then
    groups: int = 1

    def length(self, epoch, group):
        return self.lengths[(epoch + group) % len(self.lengths)]

    def failure(self, epoch):
        fails = (
            self.fails_at is not None and epoch % 2 and self.fails_at < self.length(epoch, self.groups - 1)
        )
        return self.fails_at if fails else NEVER


def make_world(topology, data, as_streams=True, seed=0, budget=4, reads_ahead=True, **options):
    layout = Layout(Method.FUNCTION, even_groups(*topology))
    job = Job("job", layout, 1, budget, (), False, reads_ahead)
    return World(job, data._replace(groups=len(layout.groups)), as_streams, seed, **options)


def unbroken(world, reader, epoch, first, limit):
    """What a loop yields, and the error that ends it."""
    data = world.data
    groups = {replica: route.group for route in world.job.layout.routes for replica in route.replicas}
    end, steps = max(data.length(epoch, group) for group in groups.values()), []
    for step in range(first, min(end, data.failure(epoch), first + limit)):
        values = [
            (epoch, step, r) if step < data.length(epoch, group) else None for r, group in groups.items()
        ]
        steps.append(
            (tuple(values if reader is None else [values[reader[0]]]), len(list(filter(None, values))))
        )
    return steps, "a bad record" if data.failure(epoch) < first + limit else None


class Cluster(RuleBasedStateMachine):
    world = None

    @initialize(
        topology=st.sampled_from([(2, 2), (3, 2), (1, 2), (2, 3), (1, 1)]),
        lengths=st.lists(st.sampled_from([9, 14, 0, 1, 3, 290]), min_size=1, max_size=3),
        fails_at=st.none() | st.integers(0, 8),
        as_streams=st.booleans(),
        seed=st.integers(0, 2**32),
        budget=st.sampled_from([1, 6, 1000]),
        reads_ahead=st.booleans(),
    )
    def start(self, topology, lengths, fails_at, **options):
        self.world = make_world(topology, Data(lengths, fails_at), **options)
        self.starts = []
        self.loop(NEVER)

    def begin(self, start, limit):
        self.starts.append(start or Position(self.starts[-1].epoch + 1 if self.starts else 0, ()))
        self.world.read(start, limit)

    @precondition(lambda self: len(self.starts) < 6)
    @rule(limit=st.sampled_from([NEVER, 1, 3, 9]))
    def loop(self, limit):
        self.begin(None, limit)

    @rule(which=st.integers(0, 20), limit=st.sampled_from([NEVER, 2]))
    def restore(self, which, limit):
        """From the checkpoint of any reader, after any of its loops."""
        if saved := [position for reader in self.world.readers for _, _, position in reader.loops]:
            self.begin(saved[which % len(saved)], limit)

    @rule(events=st.integers(1, 300))
    def run(self, events):
        for _ in range(events):
            self.world.step()

    @rule(which=st.integers(0, 20), then=st.integers(0, 120))
    def kill(self, which, then):
        self.world.kill(*sorted(self.world.actors)[which % len(self.world.actors)])
        self.run(then)

    @precondition(lambda self: self.world.calls)
    @rule(then=st.integers(0, 60))
    def drop(self, then):
        self.world.drop()
        self.run(then)

    @rule(which=st.integers(0, 6))
    def hold_up(self, which):
        """Delay all calls to one actor, and its replies."""
        self.world.held_up = dict(enumerate(sorted(self.world.actors))).get(which)

    @invariant()
    def loops_are_as_if_unbroken(self):
        for reader in self.world.readers:
            for (steps, error, _), start, (_, limit) in zip(
                reader.loops, self.starts, self.world.script, strict=False
            ):
                assert (steps, error) == unbroken(self.world, reader.reader, start.epoch, start.step, limit)

    @invariant()
    def workers_hold_only_the_chunks_that_they_count(self):
        for (role, _), actor in self.world.actors.items():
            if role == "worker" and actor.is_ready:
                assert actor.outbox.nbytes == sum(map(len, actor.memory.values())) // len(
                    actor.route.replicas
                )

    def teardown(self):
        if self.world:
            with closing(self.world):
                self.world.finish()
                self.loops_are_as_if_unbroken()


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=100, stateful_step_count=25)


@pytest.mark.parametrize("victim", [("buffer", 0), ("buffer", 1), ("worker", 1)], ids=str)
def test_a_death_at_any_moment_of_a_loop_a_restore_and_a_failure(victim):
    script = [(None, 2), (Position(5, (), 1), NEVER), (None, NEVER)]
    for moment in range(0, 600, 15):
        with closing(make_world((2, 2), Data([5], 3), seed=moment)) as world:
            for loop in script:
                world.read(*loop)
            for _ in range(moment):
                world.step()
            world.kill(*victim)
            world.finish()
            for reader in world.readers:
                expected = [
                    unbroken(world, reader.reader, *each) for each in [(0, 0, 2), (5, 1, 9), (6, 0, 9)]
                ]
                assert [loop[:2] for loop in reader.loops] == expected


def test_only_deaths_without_progress_use_up_the_restarts():
    with closing(make_world((2, 2), Data([40]), max_restarts=1)) as world:
        member = world.recovery.members[0]

        def kill():
            world.kill("worker", 0)
            world.run_until(lambda: member.life == world.actors["worker", 0].life)

        for _ in range(4):
            kill()
            world.read(None, NEVER)
            world.finish()
        assert (member.restarts, world.given_up) == (4, [])
        kill(), kill()
        assert world.given_up == ["worker 0"]


def imports_of(file):
    """Also those under `TYPE_CHECKING` and inside functions. `from a import b` counts as `a` and `a.b`."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_the_protocol_imports_no_ray_threads_or_clocks():
    imported = {name for file in Path(protocol.__file__).parent.glob("*.py") for name in imports_of(file)}
    assert not {name.partition(".")[0] for name in imported} & {"ray", "asyncio", "threading", "time"}
    assert all(".protocol." in name for name in imported if name.startswith("distinput.runtime"))


def test_the_runtime_has_no_import_circle():
    folder = Path(protocol.__file__).parents[1]
    files = {
        ".".join(file.relative_to(folder.parents[1]).with_suffix("").parts): file
        for file in folder.rglob("*.py")
    }
    order = TopologicalSorter({name: files.keys() & imports_of(file) for name, file in files.items()})
    assert set(order.static_order()) == set(files)
