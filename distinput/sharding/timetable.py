"""Which shard feeds which replicas, and which rows go to which replica at which step.

A *shard* is one running copy of the pipeline. A *group* is a run of replicas and the shards that feed
them in turn. Steps are numbered by a fixed timetable, so a step's number says where every shard is;
a step that turns out empty on all replicas is left out when it is read.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distinput.sharding.planner import Method


class Group(NamedTuple):
    replicas: int
    shards: int


def even_groups(replicas: int, workers: int) -> tuple[Group, ...]:
    count = min(replicas, workers)
    return tuple(
        Group(replicas // count + (number < replicas % count), workers // count + (number < workers % count))
        for number in range(count)
    )


class Pieces(NamedTuple):
    """Rows `starts:stops` of `elements` go to one replica at `steps`, which rise."""

    elements: np.ndarray
    steps: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def where(self, chosen: np.ndarray) -> Pieces:
        return self if np.count_nonzero(chosen) == len(chosen) else Pieces(*[each[chosen] for each in self])


@dataclass(frozen=True)
class Route:
    """One shard's timetable. In each *period* it takes some elements and fills some steps."""

    shard: int
    group: int
    method: Method
    replicas: range
    total: int  # replicas in all groups
    turn: int
    turns: int
    # Where groups differ in size, a batch goes to one replica: nothing simpler fills every step exactly.
    by_replica: bool = False
    before: tuple[Route, int] | None = None  # its route on an earlier topology, and the step reached

    @property
    def cuts(self) -> bool:
        """Whether elements are batches that must be cut, or go to a replica whole."""
        shared = self.total > 1 or (self.before is not None and self.before[0].total > 1)
        return shared and self.method is not Method.FUNCTION

    @property
    def period_elements(self) -> int:
        return len(self.replicas) if self.by_replica or self.method is Method.FUNCTION else 1

    @property
    def period_steps(self) -> int:
        if self.method.one_sequence or self.method is Method.FUNCTION:
            return 1
        return self.total if self.by_replica else self.total // len(self.replicas)

    def element_at(self, step: int) -> int:
        """The first element that is still needed when the steps before `step` are done."""
        if self.method.one_sequence:
            return step
        periods = -((self.turn - step // self.period_steps) // self.turns)
        return self._first_element + periods * self.period_elements

    def step_of(self, element: int) -> int:
        """The first step that the shard fills from `element` on, which must begin a period."""
        if self.method.one_sequence:
            return element + (self.turn - element) % self.turns
        return self._period_start(element)

    def owned(self, first: int) -> slice | None:
        """Which of the elements from `first` on this shard deals, unless it deals them all."""
        if self.method.one_sequence and self.turns > 1:
            return slice(self.step_of(first) - first, None, self.turns)
        return None

    def deal(self, numbers: np.ndarray, sizes: np.ndarray, batch: int) -> list[Pieces]:
        """Cut the elements `numbers`, of `sizes` rows, for each of `replicas`. Some pieces may be empty.

        A full batch has `batch` rows, or 0 if that is unknown.
        """
        elements, width = np.arange(len(numbers)), len(self.replicas)
        if self.method.one_sequence:
            edges = _even_edges(sizes, self.total, np.arange(self.replicas.start, self.replicas.stop + 1))
            return [Pieces(elements, numbers, edges[seat], edges[seat + 1]) for seat in range(width)]
        steps = self._period_start(numbers)
        if self.method is Method.FUNCTION:
            whole = Pieces(elements, steps, np.zeros_like(sizes), sizes)
            return [whole.where(numbers % width == seat) for seat in range(width)]
        done = self._rows_done(numbers, sizes, batch)
        shares = self._shares(numbers, sizes - done, batch)
        stops = shares.cumsum(axis=1) + done[:, None]
        starts, stops = (stops - shares).ravel(), stops.ravel()
        elements = elements.repeat(self.period_steps)
        steps = (steps[:, None] + np.arange(self.period_steps)).ravel()
        if self.by_replica:
            every = Pieces(elements, steps, starts, stops)
            return [every.where(numbers[elements] % width == seat) for seat in range(width)]
        return [Pieces(elements, steps, starts[seat::width], stops[seat::width]) for seat in range(width)]

    def _shares(self, numbers: np.ndarray, sizes: np.ndarray, batch: int) -> np.ndarray:
        """Each batch as `total` pieces. Spare rows move round so that every step adds up to a batch."""
        width = 1 if self.by_replica else len(self.replicas)
        first = self.replicas.start + (numbers % len(self.replicas) if self.by_replica else 0 * numbers)
        base, spare = np.divmod(np.maximum(sizes, batch), self.total)
        full = base[:, None] + ((first[:, None] + np.arange(self.total)) % self.total < spare[:, None])
        if sizes.min() >= batch:
            return full
        # A short batch fills whole steps while it can, and shares the rest evenly in the next.
        full = full.reshape(len(sizes), -1, width)
        quotas = full.sum(axis=2)
        given = (sizes[:, None] - (quotas.cumsum(axis=1) - quotas)).clip(0, quotas)
        even = np.diff(_even_edges(given.ravel(), width, np.arange(width + 1)), axis=0).T
        return np.where((given == quotas)[..., None], full, even.reshape(full.shape)).reshape(len(sizes), -1)

    def _rows_done(self, numbers: np.ndarray, sizes: np.ndarray, batch: int) -> np.ndarray:
        """The rows of each element that were consumed on the earlier topology."""
        done = np.zeros_like(sizes)
        if self.before:
            route, step = self.before
            begun = np.flatnonzero(numbers < self._first_element + route.period_elements)
            if len(begun) and route.total > 1:
                for pieces in route.deal(numbers[begun], sizes[begun], batch):
                    consumed = pieces.where(pieces.steps < step)
                    np.maximum.at(done, begun[consumed.elements], consumed.stops)
        return done

    def _period_start[Numbers: (int, np.ndarray)](self, numbers: Numbers) -> Numbers:
        periods = (numbers - self._first_element) // self.period_elements
        return (periods * self.turns + self.turn) * self.period_steps

    @cached_property
    def _first_element(self) -> int:
        return self.before[0].element_at(self.before[1]) if self.before else 0


@dataclass(frozen=True)
class Layout:
    """All shards' routes for one epoch.

    When an epoch moves to another topology, it keeps its shards, since they define which examples are
    left. They then take turns to feed all the replicas, and `moved` says where they had got to.
    """

    method: Method
    groups: tuple[Group, ...]
    moved: int | None = None  # the step that was reached under `groups`
    replicas: int = 0  # how many there are now, if it has moved

    @cached_property
    def routes(self) -> tuple[Route, ...]:
        total = sum(group.replicas for group in self.groups)
        uneven = len({group.replicas for group in self.groups}) > 1
        by_replica = uneven and not self.method.one_sequence and self.method is not Method.FUNCTION
        routes: list[Route] = []
        for number, group in enumerate(self.groups):
            first = routes[-1].replicas.stop if routes else 0
            replicas = range(first, first + group.replicas)
            for turn in range(group.shards):
                routes.append(
                    Route(len(routes), number, self.method, replicas, total, turn, group.shards, by_replica)
                )
        if self.moved is not None:
            return tuple(_pooled(routes, self.replicas, self.moved))
        return tuple(_pooled(routes, total, None) if self.method is Method.BATCHES else routes)

    @cached_property
    def weights(self) -> tuple[int, ...]:
        """How fast each shard is drained, so that shares can be cut to end together."""
        scale = math.lcm(*(group.shards for group in self.groups))
        rates = [group.replicas * scale // group.shards for group in self.groups for _ in range(group.shards)]
        return tuple(rate // math.gcd(*rates) for rate in rates)

    def replicas_of(self, group: int) -> range:
        return next((route.replicas for route in self.routes if route.group == group), range(0))

    def to_json(self) -> str | None:
        """`None` if the shards follow one sequence, where a step means the same on any topology."""
        if self.method.one_sequence:
            return None
        saved = {"method": self.method.value, "groups": self.groups, "moved": self.moved}
        return json.dumps(saved, separators=(",", ":"))

    @staticmethod
    def from_json(text: str, replicas: int) -> Layout:
        saved = json.loads(text)
        groups = tuple(Group(*group) for group in saved["groups"])
        return Layout(
            Method(saved["method"]), groups, saved["moved"], 0 if saved["moved"] is None else replicas
        )


def _pooled(routes: Sequence[Route], replicas: int, moved: int | None) -> list[Route]:
    return [
        replace(
            route,
            group=0,
            replicas=range(replicas),
            total=replicas,
            turn=route.shard,
            turns=len(routes),
            by_replica=False,
            before=None if moved is None else (route, moved),
        )
        for route in routes
    ]


def _even_edges(totals: np.ndarray, parts: int, seats: np.ndarray) -> np.ndarray:
    """For each of `seats`, where its part of each total begins. Earlier parts get the spare rows."""
    base, spare = np.divmod(totals, parts)
    return base * seats[:, None] + np.minimum(spare, seats[:, None])
