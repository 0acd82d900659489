"""The real protocol on a pretend cluster, where the test picks what runs, arrives, is lost or dies."""

import itertools
import pickle
import random
import types
from types import SimpleNamespace

import numpy as np

from distinput.errors import DataError, DistinputError
from distinput.runtime.client.assembly import Assembler, Assignment, Lost
from distinput.runtime.protocol.coordinator import Coordinator, Journal
from distinput.runtime.protocol.feeder import Feeder
from distinput.runtime.protocol.fetcher import Fetcher
from distinput.runtime.protocol.host import Host, Unreachable
from distinput.runtime.protocol.messages import NEVER, Chunk, Order, Part, Pulled, Region, Report, Served
from distinput.runtime.protocol.outbox import Outbox
from distinput.runtime.protocol.recovery import Installed, Member, Recovery
from distinput.runtime.protocol.schedule import Exit


@types.coroutine
def suspend():
    yield


class Signal:
    """As on an event loop, a waiter looks at its condition again only when it is notified."""

    def __init__(self, world):
        self.world, self.waiters = world, []

    def notify(self):
        waiters, self.waiters = self.waiters, []
        for task in waiters:
            self.world.wake(task)

    async def until(self, condition, timeout=None):
        task = self.world.running
        timer = SimpleNamespace(task=task, has_fired=False)
        while not (result := condition()) and not timer.has_fired:
            self.waiters.append(task)
            self.world.timers += [] if timeout is None else [timer]
            await suspend()
            self.waiters = [each for each in self.waiters if each is not task]
            self.world.timers = [each for each in self.world.timers if each is not timer]
        return result or None


class Process(Host):
    def __init__(self, world, number=0):
        self.world, self.number = world, number
        self.workers, self.buffers = world.workers, world.buffers
        self.life, self.is_alive, self.is_ready = f"life {next(world.serials)}", True, False
        self.changed = self.signal()

    def signal(self):
        return Signal(self.world)

    def spawn(self, work):
        self.world.tasks.append(task := SimpleNamespace(work=work, process=self))
        self.world.wake(task)

    async def call(self, role, number, method, *arguments):
        call = Call(self.world, (role, number), method, pickle.dumps(arguments))
        await call.answered.until(lambda: call.is_over)
        if isinstance(call.reply, Exception):
            raise call.reply
        return pickle.loads(call.reply)

    async def watch(self, life):
        await self.changed.until(lambda: life != self.life)
        return self.life

    async def restore(self, life, *arguments):
        if life in (None, self.life) and not self.is_ready:
            self.install(*arguments)
            self.is_ready = True
            self.changed.notify()
        return self.life

    async def ready(self):
        await self.changed.until(lambda: self.is_ready)


class Call:
    def __init__(self, world, target, method, arguments):
        self.world, self.target, self.method, self.arguments = world, target, method, arguments
        self.server = self.reply = None
        self.is_over, self.answered = False, Signal(world)
        world.calls.append(self)

    @property
    def is_in_flight(self):
        return self.server is None or self.reply is not None

    def arrive(self):
        if self.reply is not None:
            return self.end(self.reply)
        self.server = self.world.actors[self.target]
        self.server.spawn(self.serve())

    async def serve(self):
        if self.method not in ("watch", "restore", "changes"):
            await self.server.ready()
        try:
            reply = pickle.dumps(await getattr(self.server, self.method)(*pickle.loads(self.arguments)))
        except DistinputError as error:
            reply = error
        self.reply = self.reply if self.is_over else reply

    def end(self, reply):
        self.world.calls.remove(self)
        self.reply, self.is_over = reply, True
        self.answered.notify()


class Buffer(Process):
    """What `DeviceBuffer` does for one job. It is its own end of the collective, too."""

    can_give_up = True

    def __init__(self, world, number):
        super().__init__(world, number)
        self.rank, self.size = number, world.buffers
        self.journal = Journal(self, self.life)
        self.changes = self.journal.changes

    def install(self, jobs, restarts):
        [(job, saved)] = jobs
        self.feeder = Feeder(job, self, self, {})
        self.coordinator = (
            None if self.number else Coordinator(self, self.feeder, self.journal, saved, restarts)
        )

    async def all_reduce(self, key, share):
        if self.size == 1:
            return share
        return await self.deliver("buffer", 0, "coordinate", "job", "all_reduce", key, self.rank, share)

    def leave(self):
        pass

    async def hear(self, job, news, order):
        self.feeder.hear(news, order)

    async def fetch(self, request):
        if self.coordinator:
            self.coordinator.note_consumed(request.iteration, request.consumed)
        return await self.feeder.fetch(request, [], Report())

    async def coordinate(self, job, method, *arguments):
        return await getattr(self.coordinator, method)(*arguments)


class Worker(Process):
    """One shard. Its value for a replica at a step says which epoch, step and replica it was made for."""

    def install(self, jobs, is_last_life):
        [(self.job, *_)] = jobs
        self.route, self.memory, self.awaited, self.is_full = (
            self.job.layout.routes[self.number],
            {},
            None,
            False,
        )
        self.outbox = Outbox(self.job, lambda chunk: [self.memory.pop(part.region) for part in chunk.parts])
        self.outbox.budget = self.job.buffer_bytes

    async def pull(self, request):
        if request.incarnation < self.outbox.pull.incarnation:
            return Pulled([], waiting=True)
        if request.incarnation > self.outbox.pull.incarnation:
            self.awaited, self.is_full = None if request.order else lambda: False, False
            if request.order:
                self.spawn(self.run(request.order))
        self.outbox.accept(request)
        self.changed.notify()

        def waiting():
            return self.awaited is not None and not self.awaited()

        await self.changed.until(lambda: self.outbox.pull is not request or waiting() or self.outbox._ready)
        if self.outbox.pull is not request:
            return Pulled([], waiting=True)
        return Pulled(self.outbox.send(), waiting(), waiting() and self.is_full)

    async def read(self, regions):
        return [self.memory.get(region) for region in regions]

    async def wait(self, order, condition, for_room=False):
        """Returns whether the order still stands."""
        await self.pause()  # Making a chunk takes time.
        if self.outbox.pull.incarnation == order.incarnation and not condition():
            self.awaited, self.is_full = condition, for_room
            self.changed.notify()
            await self.changed.until(lambda: self.outbox.pull.incarnation != order.incarnation or condition())
            self.awaited = None if self.awaited is condition else self.awaited
        return self.outbox.pull.incarnation == order.incarnation

    async def run(self, order):
        position = order.position
        for iteration in itertools.count(order.iteration):
            await self.run_epoch(order, iteration, position)
            position = position.next_epoch()
            if not await self.wait(
                order, lambda i=iteration: self.job.reads_ahead and i < self.outbox.pull.terms.begun
            ):
                return

    async def run_epoch(self, order, iteration, position):
        step, epoch, data = position.step, position.epoch, self.world.data
        if position.snapshots:
            state, first = position.mark(self.number, step)
            assert state in (None, epoch) and first >= 0, (
                "a snapshot from another epoch, or from a later step"
            )
        fails_at = data.failure(epoch) if self.number == self.workers - 1 else NEVER
        length, is_over = min(data.length(epoch, self.route.group), fails_at), False

        def stopped():
            return not self.outbox.pull.terms.wants(iteration, step)

        while not is_over:
            if not await self.wait(order, lambda: self.outbox.has_room() or stopped(), True) or stopped():
                return
            chunk = Chunk((order.incarnation, 0), iteration, step, NEVER, None, ())
            if not (is_over := step >= length):
                stop = min(length, step + self.world.random.choice([1, 2, 5, 300]))
                own = [each for each in range(step, stop) if each % self.route.turns == self.route.turn]
                parts = tuple(self.part(epoch, replica, own) for replica in self.route.replicas if own)
                end, snapshot = own[-1] + 1 if own else step, f"[{epoch},{step}]"
                chunk, step = (
                    chunk._replace(stop=stop, snapshot=snapshot, parts=parts, nbytes=len(own), end=end),
                    stop,
                )
            elif step >= fails_at:
                chunk = chunk._replace(stop=step, error=DataError("a bad record"))
            self.outbox.add(chunk)
            self.changed.notify()

    def part(self, epoch, replica, steps):
        region = Region(self.number, "", "", self.life, next(self.world.serials), 0, len(steps))
        self.memory[region] = [(epoch, step, replica) for step in steps]
        return Part(
            replica, steps[0], steps[-1], np.array([steps, *[[1] * len(steps)] * 2], float).tobytes(), region
        )


class Reader(Process):
    """What a stream, or the driver, does in a loop."""

    def __init__(self, world, reader):
        super().__init__(world)
        self.reader, self.exit, self.loops = reader, None, []

    async def ask(self, method, *arguments):
        return await self.deliver("buffer", 0, "coordinate", "job", method, self.reader, *arguments)

    async def follow(self, script):
        for number in itertools.count():
            await self.changed.until(lambda n=number: n < len(script))
            start, limit = script[number]
            if start:
                await self.ask("set_start", self.exit, start)
            self.loops.append(await self.loop(f"token {number}", limit))

    async def loop(self, token, limit):
        """The steps, each with its count, then the error that ended them, and the checkpoint."""
        job, steps, error, loaded = self.world.job, [], None, {}
        iteration, start = await self.ask("begin", self.exit, token)
        handle = SimpleNamespace(
            replicas=self.world.replicas, remainder="partial", pad_to=None, spec=lambda _: None
        )
        assembler = Assembler(
            Assignment(
                *(handle, self.reader, iteration, start, None),
                lambda parts, _: [loaded[part.region] for part in parts],
                lambda values, _, counts: list(zip(zip(*values, strict=True), counts, strict=True)),
            ),
            job.layout,
            None,
        )
        fetcher, position, ending = Fetcher("job", self.reader, iteration, start, job.layout), start, None
        while len(steps) < limit and not ending:
            request = fetcher.request(assembler.position.step, assembler.position.step)
            replies = await self.all(
                [self.deliver("buffer", group, "fetch", request) for group in fetcher.shards]
            )
            if not all(type(reply) is Served for reply in replies):
                ending = fetcher.obstacle(replies, assembler.position)
                if isinstance(ending, Order):
                    ending = fetcher.hear(await self.ask("demand", ending))
                continue
            for region in (part.region for reply in replies for _, part in reply.parts):
                [loaded[region]] = await self.deliver("worker", region.worker, "read", [region])
            try:
                for segment in assembler.segments(replies, 3):
                    taken = min(len(segment.items), limit - len(steps))
                    steps += segment.items[:taken]
                    position, ending = segment.position(len(segment.items) - taken), segment.ending
                    if len(steps) == limit:
                        ending = None
                        break
            except Lost as lost:
                fetcher.hear(await self.deliver("buffer", 0, "coordinate", "job", "reset", lost.incarnation))
        error = ending and ending.error_in(start.epoch)
        self.exit = Exit(iteration, start, None if ending and not error else position, error)
        self.spawn(self.ask("leave", self.exit, Report()))
        return steps, error and str(error), self.exit.position or start.next_epoch()

    async def all(self, calls):
        replies = {}

        async def make(number, call):
            replies[number] = await call
            self.changed.notify()

        for number, call in enumerate(calls):
            self.spawn(make(number, call))
        await self.changed.until(lambda: len(replies) == len(calls))
        return [replies[number] for number in range(len(calls))]


class World:
    def __init__(self, job, data, as_streams, seed, max_restarts=NEVER):
        self.job, self.data, self.random, self.serials = job, data, random.Random(seed), itertools.count(1)
        self.workers, self.buffers = len(job.layout.routes), len(job.layout.groups)
        self.replicas = job.layout.routes[0].total
        self.tasks, self.runnable, self.calls, self.timers, self.script = [], [], [], [], []
        self.actors, self.given_up, self.held_up = {}, [], None
        driver = Process(self)
        self.recovery = Recovery(driver, lambda member: None)
        self.recovery.jobs["job"] = Installed(job, None)
        for role, count in ("worker", self.workers), ("buffer", self.buffers):
            for number in range(count):
                self.recovery.members.append(member := Member(role, number, max_restarts))
                member.life = (actor := self.start(role, number)).life
                actor.spawn(actor.restore(*self.recovery.restore_arguments(member)))
                driver.spawn(self.supervise(member))
        driver.spawn(self.recovery.copy_schedules())
        names = [(replica, 0) for replica in range(self.replicas)] if as_streams else [None]
        self.readers = [Reader(self, name) for name in names]
        for reader in self.readers:
            reader.spawn(reader.follow(self.script))

    async def supervise(self, member):
        await self.recovery.supervise(member)
        self.given_up.append(str(member))

    def start(self, role, number):
        self.actors[role, number] = {"worker": Worker, "buffer": Buffer}[role](self, number)
        return self.actors[role, number]

    def read(self, start, limit):
        """Have every reader begin another loop, when it has ended the one before."""
        self.script.append((start, limit))
        for reader in self.readers:
            reader.changed.notify()

    def wake(self, task):
        if task.process.is_alive and all(each is not task for each in self.runnable):
            self.runnable.append(task)

    def kill(self, role, number):
        victim = self.actors[role, number]
        victim.is_alive = False
        self.runnable = [task for task in self.runnable if task.process is not victim]
        self.timers = [timer for timer in self.timers if timer.task.process is not victim]
        for call in [call for call in self.calls if call.server is victim and call.reply is None]:
            call.end(Unreachable())
        self.start(role, number)

    def drop(self):
        """Lose a request, or its reply, which may be yet to come."""
        self.random.choice(self.calls).end(Unreachable())

    def step(self):
        """One event, picked at random. Returns whether there was one."""
        moving = [call for call in self.calls if call.is_in_flight and call.target != self.held_up]
        weights = [8 * len(self.runnable), 4 * len(moving), len(self.timers)]
        if not any(weights):
            return False
        [events] = self.random.choices([self.runnable, moving, self.timers], weights)
        event = events.pop(self.random.randrange(len(events)))
        if events is moving:
            event.arrive()
        elif events is self.timers:
            event.has_fired = True
            self.wake(event.task)
        else:
            self.running = event
            try:
                event.work.send(None)
            except StopIteration:
                self.tasks = [task for task in self.tasks if task is not event]
        return True

    def run_until(self, condition):
        for _ in range(60_000):
            if condition():
                return
            assert self.step(), "a deadlock"
        raise AssertionError("no progress")

    def finish(self):
        self.held_up = None
        self.run_until(lambda: all(len(reader.loops) == len(self.script) for reader in self.readers))

    def close(self):
        for task in self.tasks:
            if (
                unbegun := task.work.cr_frame
                and not task.work.cr_suspended
                and task.work.cr_frame.f_locals.get("work")
            ):
                unbegun.close()  # what a feeder's guard was to await
            task.work.close()
