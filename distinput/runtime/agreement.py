"""The has-value all-reduce: one round releases every step that all buffers have ready."""

import pickle

import numpy as np

from distinput.runtime.collective import Collective
from distinput.runtime.messages import NEVER, Ending
from distinput.runtime.track import Notes, Track

_MAX_ROUND_STEPS = 65_536
_CLOSED = -1


async def agree(collective: Collective, incarnation: int, track: Track | None, left_at: float) -> bool:
    """Take part in one round; `track` is `None` if there is nothing to agree on.

    The first sum tells everyone how far each buffer has got. The second adds up, for each step that
    all have, the has-value flags, rows and counts, and carries each buffer's notes to the others.
    Returns whether all were in the same incarnation.
    """
    notes = Notes(*map(list, track.unshared)) if track else Notes([], [])  # type: ignore[arg-type]
    blob = pickle.dumps(notes) if any(notes) else b""
    words = np.frombuffer(blob + bytes(-len(blob) % 4), np.uint32)  # A float64 holds one exactly.
    header = np.zeros((6, collective.size))
    header[:2, collective.rank] = incarnation, track.turn if track else -1
    if track:
        header[2:, collective.rank] = track.frontier, track.last, left_at, len(words)
    incarnations, turns, frontiers, lasts, stops, lengths = await collective.sum(header, incarnation)
    if (incarnations != incarnation).any():
        return False
    if track is None or (turns != track.turn).any():
        return True

    end = max(lasts.max(), track.released) if frontiers.min() == NEVER else NEVER
    stop = int(max(track.released, min(frontiers.min(), end, track.released + _MAX_ROUND_STEPS)))
    ledger = track.ledger(stop)
    edges = ledger.size + np.concatenate([[0], lengths.cumsum()]).astype(int)
    vector = np.zeros(edges[-1])
    vector[: ledger.size] = ledger.reshape(-1)
    vector[edges[collective.rank] : edges[collective.rank + 1]] = words
    if len(vector):
        vector = await collective.sum(vector, incarnation)

    for mine, sent in zip(track.unshared, notes, strict=True):
        del mine[: len(sent)]
    for member in np.flatnonzero(lengths).tolist():
        theirs = pickle.loads(vector[edges[member] : edges[member + 1]].astype(np.uint32).tobytes())
        track.shared.snapshots.extend(theirs.snapshots)
        track.shared.errors.extend(theirs.errors)
    track.release(vector[: ledger.size].reshape(ledger.shape))
    if errors := [each for each in track.shared.errors if each[0] <= stop]:
        track.ending = Ending(stop, min(errors, key=lambda each: each[:2])[2])
    elif stop == end or stop >= stops.min():
        track.ending = Ending(stop, left=stop != end)
    return True


async def say_goodbye(collective: Collective) -> None:
    """Join rounds until every member is closing, so that none is left waiting in one."""
    while not await agree(collective, _CLOSED, None, NEVER):
        pass
