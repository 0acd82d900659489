"""The has-value all-reduce: one round releases every step that all buffers have ready.

A round sums one vector of fixed length, which says how far each buffer has got, and holds each coming step's
has-value flag, rows and count. If more steps are ready than that has room for, a second sum follows. Each
buffer's notes are gathered along with the first.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from distinput.runtime.protocol.hub import Key
from distinput.runtime.protocol.messages import NEVER, Ending
from distinput.runtime.protocol.track import Notes, Track

_FIRST_STEPS = 256
_MAX_STEPS = 65_536
_SNAPSHOTS = 512  # in a round, from all buffers together; each may always give one
_CLOSED = -1

Share = tuple[np.ndarray, list[Notes]]  # what one buffer gives to a round, or what all gave together


def combine(shares: Sequence[Share]) -> Share:
    return np.sum([vector for vector, _ in shares], axis=0), [each for _, notes in shares for each in notes]


class Group(Protocol):
    """One buffer's end of a job's collective."""

    rank: int
    size: int

    @property
    def can_give_up(self) -> bool:
        """Whether a pending round ends when its incarnation does. If not, all must join every round."""

    async def all_reduce(self, key: Key, share: Share) -> Share:
        """`combine` of every buffer's share. Raises `Superseded` if it gives up."""

    def leave(self) -> None: ...


class Agreement:
    def __init__(self, group: Group):
        self._group = group
        self._key: Key = (0, 0)

    async def round(self, incarnation: int, track: Track | None, left_at: float) -> bool:
        """Take part in one round, with `None` if there is nothing to agree on.

        Returns whether all buffers were in the same incarnation.
        """
        rank, size = self._group.rank, self._group.size
        header, ledger = np.zeros((5, size)), np.zeros((3, _FIRST_STEPS))
        header[:2, rank] = incarnation, track.iteration if track else -1
        snapshots, errors = track.unshared if track else ([], [])
        sent = len(snapshots), len(errors)
        if track:
            header[2:, rank], ledger = (track.frontier, track.last, left_at), track.ledger(_FIRST_STEPS)
        # Every buffer gets all notes, so they are thinned: a restore reads on from any earlier snapshot.
        own = [Notes(snapshots[:: 1 + len(snapshots) * size // _SNAPSHOTS], errors[:])] if any(sent) else []
        vector, notes = await self._all_reduce(incarnation, np.concatenate([header, ledger], axis=None), own)
        incarnations, iterations, frontiers, lasts, stops = vector[: header.size].reshape(header.shape)
        if (incarnations != incarnation).any():
            return False
        if track is None or (iterations != track.iteration).any():
            return True

        end = max(lasts.max(), track.released) if frontiers.min() == NEVER else NEVER
        steps = int(np.clip(min(frontiers.min(), end) - track.released, 0, _MAX_STEPS))
        totals = vector[header.size :]
        if steps > _FIRST_STEPS:
            totals, _ = await self._all_reduce(incarnation, track.ledger(steps).ravel(), [])
        del snapshots[: sent[0]], errors[: sent[1]]
        for each in notes:
            track.shared.snapshots.extend(each.snapshots)
            track.shared.errors.extend(each.errors)
        track.release(totals.reshape(3, -1)[:, :steps].copy())
        if due := [each for each in track.shared.errors if each[0] <= track.released]:
            track.ending = Ending(track.released, min(due, key=lambda each: each[:2])[2])
        elif track.released == end:
            track.ending = Ending(track.released)
        elif track.released >= stops.min():
            track.ending = Ending(track.released, left_by="a reader")
        return True

    async def say_goodbye(self) -> None:
        """Join rounds until every buffer is closing, so that none is left waiting in one."""
        while not await self.round(_CLOSED, None, NEVER):
            pass

    async def _all_reduce(self, incarnation: int, vector: np.ndarray, notes: list[Notes]) -> Share:
        self._key = (incarnation, self._key[1] + 1 if self._key[0] == incarnation else 0)
        return await self._group.all_reduce(self._key, (vector, notes))
