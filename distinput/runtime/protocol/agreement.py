"""The has-value all-reduce: one round releases every step that all buffers have ready.

A round sums one vector of fixed length. It says how far each buffer has got, holds each coming step's
has-value flag, rows and count, and carries each buffer's notes to the others in a stretch of its own.
If there are more steps or longer notes than that has room for, a second sum follows, sized to fit.
"""

import pickle

import numpy as np

from distinput.ragged import offsets_of
from distinput.runtime.actors.collective import Collective
from distinput.runtime.protocol.messages import NEVER, Ending
from distinput.runtime.protocol.track import Notes, Track

_FIRST_STEPS = 256
_FIRST_WORDS = 1024  # for the notes of all buffers together
_MAX_STEPS = 65_536
_SNAPSHOTS = 512  # in a round, from all buffers together; each may always give one
_CLOSED = -1


async def agree(collective: Collective, incarnation: int, track: Track | None, left_at: float) -> bool:
    """Take part in one round, with `None` if there is nothing to agree on.

    Returns whether all buffers were in the same incarnation.
    """
    rank, size = collective.rank, collective.size
    snapshots, errors = track.unshared if track else ([], [])
    sent = len(snapshots), len(errors)
    # Everyone gets everyone's notes. Any few snapshots will do: a restore reads on from the one before.
    few = snapshots[:: 1 + len(snapshots) * size // _SNAPSHOTS]
    blob = pickle.dumps((few, errors)) if any(sent) else b""
    words = np.frombuffer(blob + bytes(-len(blob) % 4), np.uint32)  # A float64 holds one exactly.

    async def add_up(header: np.ndarray, steps: int, room: np.ndarray) -> list[np.ndarray]:
        """The summed header and totals, then each buffer's words."""
        ledger = track.ledger(steps) if track else np.zeros((3, steps))
        edges = offsets_of([header.size, ledger.size, *room])
        vector = np.zeros(edges[-1])
        vector[: edges[2]] = np.concatenate([header, ledger], axis=None)
        if len(words) <= room[rank]:
            vector[edges[2 + rank] :][: len(words)] = words
        return np.split(await collective.sum(vector, incarnation), edges[1:-1])

    header = np.zeros((6, size))
    header[:2, rank] = incarnation, track.iteration if track else -1
    if track:
        header[2:, rank] = track.frontier, track.last, left_at, len(words)
    header, totals, *shared = await add_up(header, _FIRST_STEPS, np.full(size, _FIRST_WORDS // size))
    incarnations, iterations, frontiers, lasts, stops, lengths = header.reshape(6, size)
    if (incarnations != incarnation).any():
        return False
    if track is None or (iterations != track.iteration).any():
        return True

    end = max(lasts.max(), track.released) if frontiers.min() == NEVER else NEVER
    steps = int(np.clip(min(frontiers.min(), end) - track.released, 0, _MAX_STEPS))
    if steps > _FIRST_STEPS or lengths.max() > _FIRST_WORDS // size:
        _, totals, *shared = await add_up(np.zeros(0), steps, lengths.astype(int))
    del snapshots[: sent[0]], errors[: sent[1]]
    for member in np.flatnonzero(lengths).tolist():
        theirs = Notes(*pickle.loads(shared[member].astype(np.uint32).tobytes()))
        track.shared.snapshots.extend(theirs.snapshots)
        track.shared.errors.extend(theirs.errors)
    track.release(totals.reshape(3, -1)[:, :steps].copy())
    if due := [each for each in track.shared.errors if each[0] <= track.released]:
        track.ending = Ending(track.released, min(due, key=lambda each: each[:2])[2])
    elif track.released == end or track.released >= stops.min():
        track.ending = Ending(track.released, left=track.released != end)
    return True


async def say_goodbye(collective: Collective) -> None:
    """Join rounds until every member is closing, so that none is left waiting in one."""
    while not await agree(collective, _CLOSED, None, NEVER):
        pass
