"""What users iterate over: a distributed dataset on the driver, and one replica's stream anywhere."""

import math
import secrets
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from distinput import nest
from distinput.errors import DistinputError, check_index, check_int
from distinput.nest import Nest
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.dataset import cardinality_of
from distinput.pipeline.iterator import GetNext
from distinput.runtime import leases, stats
from distinput.runtime.actors.supervisor import Supervisor
from distinput.runtime.client import ranks
from distinput.runtime.client.assembly import Assignment, Build, Load
from distinput.runtime.client.handle import Handle
from distinput.runtime.client.parts import Loader
from distinput.runtime.client.reader import Reading, end_readings, readings_of
from distinput.runtime.leases import Lease
from distinput.runtime.protocol.messages import DATASET_CLOSED, POLL_SECONDS, Reader, identity
from distinput.runtime.protocol.schedule import Consumed, Schedule
from distinput.runtime.transport.client import answers
from distinput.runtime.transport.forks import is_forked
from distinput.values import ReplicaStep


class Replicas(Protocol):
    """What a dataset needs of the actors behind `run`."""

    seconds: list[float]

    def park(self, *arguments: Any, **keywords: Any) -> Any: ...

    def far_value(self, *arguments: Any) -> Any: ...

    @property
    def are_far(self) -> bool: ...

    async def let_go(self, job: str) -> None: ...


class Owner(NamedTuple):
    """A strategy's actors, in the process that made it."""

    supervisor: Supervisor
    replicas: Replicas
    lease: Lease

    def leases(self, job: str) -> tuple[Lease, ...]:
        """Whatever can read `job` here holds these, and so keeps the job and the strategy."""
        supervisor, replicas = self.supervisor, self.replicas

        async def remove() -> None:
            await replicas.let_go(job)
            supervisor.remove(job)

        return Lease(partial(supervisor.soon, remove)), self.lease


class DistributedIterator(GetNext):
    """One epoch. Dropping or closing it leaves the epoch where it is."""

    def __init__(self, source: Readable, build: Build):
        self._source = source
        self._build = build
        self._finalizer: weakref.finalize | None = None
        self.initialize()

    def __iter__(self) -> DistributedIterator:
        return self

    def __next__(self) -> Any:
        for item in self._reading.items:
            return item
        return self._reading.advance()

    def initialize(self) -> None:
        """Start over, as a new `iter()` would."""
        self._reading = self._source._begin(self._build)
        self.close()
        self._finalizer = weakref.finalize(self, self._reading.close)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Go on from `state`."""
        self._source.load_state_dict(state, strict)
        self.initialize()

    def close(self) -> None:
        if self._finalizer:
            self._finalizer()

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint as of the last value yielded: small JSON-able data that holds for all replicas."""
        return checkpoint.write(self._source._handle.pipeline, self._reading.position())


class Readable:
    """What a distributed dataset and a replica's stream have in common."""

    def __init__(self, handle: Handle, reader: Reader | None, leases: tuple[Lease, ...] = ()):
        self._leases = leases
        self._handle = handle
        self._reader = reader
        self._loader = Loader(handle.client, handle.job.id, reader and reader[1])
        self._load: Load = self._loader.load
        self._latest: Reading | None = None
        self._loaded: Position | None = None  # set since `_latest` began
        self._token: str | None = None  # of a `begin` that is under way, or that stalled
        self._closed = False
        self._is_shared = False  # whether a copy or a stream may have read too

    def __getstate__(self) -> dict[str, Any]:
        self._is_shared = True
        leases.note_pickled(self._handle.job.id, self._leases)
        return {"handle": self._handle, "reader": self._reader}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)
        leases.note_unpickled(self._handle.job.id, self)

    def __len__(self) -> int:
        """The steps in a whole epoch. Raises `TypeError` unless that is known and finite."""
        if (steps := self._handle.steps) is None or steps == math.inf:
            raise TypeError(f"The number of steps is {'unknown' if steps is None else 'infinite'}.")
        return int(steps)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop reading. Values that were yielded stay valid, and `state_dict()` still works."""
        if self._latest:
            self._latest.source_closed = True
        self._end_reading()
        if not self._closed and not self._latest:
            with suppress(DistinputError):  # `state_dict()` will raise it.
                self._loaded = self._loaded or self._consumed()
        self._closed = True

    @property
    def epoch(self) -> int:
        """The epoch that the next `iter()` is in."""
        return self._upcoming().epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` begin epoch `epoch`. The rest of that epoch, if just loaded, is kept."""
        epoch, upcoming = check_int("epoch", epoch, 0), self._upcoming()
        self._set_start(upcoming if upcoming.epoch == epoch else upcoming.start_of(epoch))

    @property
    def element_spec(self) -> Nest:
        """Of one replica's values: a nest of `ArraySpec`."""
        spec, route = self._handle.spec(), self._handle.job.layout.routes[0]
        if spec is None or (route.total == 1 and not self._handle.batch_axes):
            return spec
        return nest.map_leaves(lambda leaf: leaf.with_rows(self._handle.pad_to), spec)

    def cardinality(self) -> int:
        """The steps in a whole epoch, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`."""
        return cardinality_of(self._handle.steps)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Make the next `iter()` go on from `state`, which may come from another topology.

        With `strict=False`, the pipeline may have other weights, further named sources or another batch size.
        """
        self._set_start(self._handle.read_checkpoint(state, strict))

    def explain(self) -> str:
        """The pipeline, where it is sharded, and why."""
        return self._handle.explanation

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint as of the last value yielded: small JSON-able data that holds for all replicas."""
        latest = self._latest
        position = latest.position() if latest and not latest.exit else self._consumed()
        return checkpoint.write(self._handle.pipeline, position)

    def _upcoming(self) -> Position:
        return self._ask("upcoming", self._token)

    def _consumed(self) -> Position:
        iteration, start, position = self._ask_consumed()
        is_beginning = self._token is not None
        # A reading in this process knows better than the schedule, which it may not have told yet.
        local = [each for each in readings_of(self._handle.job.id) if each.iteration == iteration]
        local = [each for each in local if self._reader is None or each is self._latest]
        if local:
            return min((each.position() for each in local), key=lambda each: (each.epoch, each.step))
        if position is None and not is_beginning:
            raise DistinputError("Replicas are in mid-epoch: take state_dict() from one's stream.")
        return position or start

    def _ask_consumed(self) -> Consumed:
        """A save must not depend on the actors, which may have gone with the signal that asks for it."""
        known = self._loaded or (self._latest and self._latest.position())
        try:
            return self._ask("consumed", briefly=bool(known))
        except DistinputError:
            if not known:
                raise
            return Consumed(-1, known, known)

    def _end_reading(self) -> None:
        if self._latest:
            self._latest.close()

    def _set_start(self, start: Position) -> None:
        self._end_reading()
        if self._token:  # The stalled call may have taken effect, so make sure that it has.
            _, begun = self._ask("begin", self._token)
            if self._reader and identity(begun) == identity(start):
                return  # The other replicas go on in that iteration.
            self._token = None
        self._ask("set_start", start)
        self._loaded = start

    def _begin(self, build: Build) -> Reading:
        ranks.check_outside_torch_workers()
        self._end_reading()
        self._token = self._token or secrets.token_hex(8)  # the same again if this call stalls
        iteration, start = self._ask("begin", self._token)
        self._latest = Reading(
            Assignment(self._handle, self._reader, iteration, start, self._loader, self._load, build)
        )
        self._token = self._loaded = None
        return self._latest

    def _ask(self, method: str, *arguments: Any, briefly: bool = False) -> Any:
        if self._closed:
            raise DistinputError(DATASET_CLOSED)
        exit = self._latest and self._latest.exit
        return self._handle.client.coordinate(
            self._handle.job.id, method, self._reader, exit, *arguments, briefly=briefly
        )


class ReplicaStream(Readable):
    """One replica's values. It can be pickled into a trainer, and reads from the workers directly."""

    # The replicas whose streams the dataset has given out, if it is in this process and drew its own seeds.
    _given_out: set[int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._given_out is not None:
            self._given_out.update(range(self._handle.replicas))
        return super().__getstate__()

    def __iter__(self) -> DistributedIterator:
        if self._handle.pad_to:
            raise ValueError('With remainder="pad", read stream.steps(): its masks say which rows are real.')
        return DistributedIterator(self, _values)

    def steps(self) -> StreamSteps:
        """The same stream, as objects with `value`, `mask` and `count`."""
        return StreamSteps(self)

    def _begin(self, build: Build) -> Reading:
        if self._given_out and len(self._given_out) == 1 < self._handle.replicas:
            ranks.check_one_rank(min(self._given_out), self._handle.replicas)
        return super()._begin(build)


class StreamSteps:
    """Each `iter()` is the next epoch. `next()` works too, as it would on a generator."""

    restarts = True  # tells `to_torch` and `to_jax` that this is no one-shot iterator

    def __init__(self, stream: ReplicaStream):
        self._stream = stream
        self.state_dict = stream.state_dict
        self.load_state_dict = stream.load_state_dict
        self.cardinality = stream.cardinality
        self.padded = bool(stream._handle.pad_to)  # tells `to_jax` that every step has as many rows
        self.set_epoch = stream.set_epoch
        self.close = stream.close
        self._iterator: DistributedIterator | None = None

    @property
    def epoch(self) -> int:
        return self._stream.epoch

    def __len__(self) -> int:
        return len(self._stream)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> DistributedIterator:
        stream, begun, self._iterator = self._stream, self._iterator, None
        if begun and begun._reading is stream._latest and not stream._loaded:
            return begun
        return DistributedIterator(stream, partial(_replica_steps, stream._handle.pad_to))

    def __next__(self) -> ReplicaStep:
        self._iterator = iter(self)
        return next(self._iterator)


class DistributedDataset(Readable):
    """Yields a `PerReplica` for each step. Made by a `Strategy`; each `iter()` is the next epoch."""

    def __init__(self, handle: Handle, reader: None = None, owner: Owner | None = None):
        super().__init__(handle, None, owner.leases(handle.job.id) if owner else ())
        self._owner = owner
        self._given_out: set[int] = set()  # replicas
        self._last_schedule: Schedule | None = None  # once it is closed
        self._run_seconds = owner.replicas.seconds if owner else []  # before this dataset

    def __getstate__(self) -> dict[str, Any]:
        self._given_out.update(range(self._handle.replicas))
        return super().__getstate__()

    def __iter__(self) -> DistributedIterator:
        self._load = self._loader.park
        if self._owner and self._owner.replicas.are_far:
            self._load = partial(self._owner.replicas.park, self._handle.job.id, self._loader)
            self._loader.step_type = self._owner.replicas.far_value
        return DistributedIterator(self, partial(_steps, self._loader, self._handle.pad_to))

    def replica(self, replica_id: int, reader: int = 0) -> ReplicaStream:
        """The stream of one replica. With `readers=n`, each of its n readers gets the same bytes."""
        replica_id = check_index("replica_id", replica_id, self._handle.replicas)
        reader = check_index("reader", reader, self._handle.job.readers)
        if self._token:  # The streams are to have the epoch that a stalled `iter()` began.
            self._set_start(self._upcoming())
        self._is_shared = True
        self._given_out.add(replica_id)
        stream = ReplicaStream(self._handle, (replica_id, reader), self._leases)
        if self._owner and self._handle.job.seeds:
            stream._given_out = self._given_out
        return stream

    def stats(self) -> stats.Stats:
        """Whether the trainer is waiting, and for what. A dict that prints as a report."""
        for reading in readings_of(self._handle.job.id):
            if reading.exit:
                reading.prefetcher.thread.join()  # The thread sends its last figures as it ends.
            else:
                answers(reading.prefetcher.acknowledge(), POLL_SECONDS)
        if self._owner is None:
            return stats.collect(self._handle, self._loaded, {}, [])
        restarts = {
            str(member): member.restarts for member in self._owner.supervisor.members if member.restarts
        }
        run_seconds = np.subtract(self._owner.replicas.seconds, self._run_seconds).tolist()
        return stats.collect(self._handle, self._loaded, restarts, run_seconds)

    def close(self) -> None:
        """Stop reading, and free what the workers hold. Values that were yielded stay valid."""
        if is_forked():  # A forked child must leave its parent's job alone.
            return
        end_readings(self._handle.job.id)
        if self._owner and not self._closed:
            self._last_schedule = self._schedule(self._owner.supervisor)
            self._owner.supervisor.remove(self._handle.job.id)
        self._closed = True

    def _ask_consumed(self) -> Consumed:
        if self._owner is None:
            return super()._ask_consumed()
        return (self._last_schedule or self._schedule(self._owner.supervisor)).consumed(None)

    def _schedule(self, supervisor: Supervisor) -> Schedule:
        """The driver's copy: it knows what streams have read, and outlasts the actors."""
        if self._is_shared:
            supervisor.update_schedules()
        schedule = supervisor.schedule_of(self._handle.job)
        if self._latest and self._latest.exit:
            schedule.leave(None, self._latest.exit)
        return schedule


def _values(values: list[list[Nest]], rows: np.ndarray, counts: list[Any]) -> list[Nest]:
    return values[0]


def _replica_steps(
    pad_to: int | None, values: list[list[Nest]], rows: np.ndarray, counts: list[Any]
) -> list[Any]:
    return list(map(ReplicaStep, values[0], _masks(rows[0], pad_to), counts, strict=True))


def _steps(
    loader: Loader, pad_to: int | None, values: list[list[Nest]], rows: np.ndarray, counts: list[Any]
) -> list[Any]:
    if pad_to:
        masks = zip(*(_masks(each, pad_to) for each in rows), strict=True)
        return list(map(loader.step_type, zip(*values, strict=True), counts, masks, strict=True))
    return list(map(loader.step_type, zip(*values, strict=True), counts, strict=True))


def _masks(rows: np.ndarray, pad_to: int | None) -> list[np.ndarray]:
    masks = np.arange(pad_to or rows.max(initial=0)) < rows[:, None]
    return list(masks) if pad_to else [mask[:real] for mask, real in zip(masks, rows.tolist(), strict=True)]
