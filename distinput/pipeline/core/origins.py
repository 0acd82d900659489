"""Where elements came from: this names a bad record, and keys `random_map`."""

import enum
import errno
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from distinput.errors import DataError, sealed, unsealed
from distinput.pipeline.core.columns import Index, Selection, as_array, objects, select
from distinput.pipeline.core.hashing import mix, scramble

_MAX_DEPTH = 32  # The rest of a block may be taken thousands of times over, which would overflow the stack.
_TORCH_OUT_OF_MEMORY = "can't allocate memory", "out of memory"


@dataclass(slots=True)
class Place:
    """One pass over one file or in-memory source."""

    key_parts: tuple[int, ...]  # mixed only if a key is asked for
    file: str | None = None
    locate: Callable[[int], str] = "row {}".format
    is_json: bool = False
    outline: str | None = ""  # of JSON values that did not make columns: see `outline_of`


class Resolved(NamedTuple):
    places: np.ndarray
    positions: np.ndarray
    keys: np.ndarray


class Origins:
    """The origin of each element of a block. Few runs need them, so they are worked out on demand."""

    def __init__(self, resolve: Callable[[], Resolved], depth: int = 0):
        self._resolve = resolve
        self._depth = depth  # how many others wait to be worked out before it

    @cached_property
    def resolved(self) -> Resolved:
        resolved = self._resolve()
        self._resolve, self._depth = lambda: resolved, 0  # Those that it was made from can go.
        return resolved

    def take(self, selection: Selection) -> Origins:
        return self._then(lambda: Resolved(*(column[selection] for column in self.resolved)))

    def derive(self, parts: np.ndarray) -> Origins:
        """The same records with new keys, for the numbered parts of one element or copies of it."""
        return self._then(lambda: self.resolved._replace(keys=scramble(self.resolved.keys, parts)))

    def shifted(self, starts: np.ndarray) -> Origins:
        """For pieces of batches that begin at these rows. Row `i` of any has its key plus `i`."""
        return self._then(lambda: self.resolved._replace(keys=self.resolved.keys + starts.astype(np.uint64)))

    def _then(self, resolve: Callable[[], Resolved]) -> Origins:
        if self._depth > _MAX_DEPTH:
            _ = self.resolved
        return Origins(resolve, self._depth + 1)

    @staticmethod
    def join(origins: Sequence[Origins]) -> Origins:
        return Origins(partial(_joined, origins))

    def failure(self, index: int, stage: str, cause: BaseException | str) -> Failure:
        return Failure(stage, cause, self.resolved.places[index], int(self.resolved.positions[index]))


class IndexedOrigins(Origins):
    """The origins `at` some positions. Picking from them stays cheap even if there are 10^12."""

    def __init__(
        self, at: Callable[[np.ndarray], Origins], positions: Index | Callable[[], Index], depth: int = 0
    ):
        self._at = at
        self._positions = positions
        self._depth = depth

    def take(self, selection: Selection) -> Origins:
        if self._depth > _MAX_DEPTH:
            self._index()
        return IndexedOrigins(self._at, lambda: select(self._index(), selection), self._depth + 1)

    def _index(self) -> Index:
        if callable(positions := self._positions):
            positions = self._positions = positions()
            self._depth = 0
        return positions

    def _resolve(self) -> Resolved:  # type: ignore[override]
        positions = as_array(self._index())
        return (self._at(positions) if len(positions) else _in_place(Place(()), positions)).resolved


class SourceOrigins(IndexedOrigins):
    """Positions in one place."""

    def __init__(self, place: Place, positions: Index):
        super().__init__(partial(_in_place, place), positions)
        self.place = place


def _in_place(place: Place, positions: np.ndarray) -> Origins:
    keys = scramble(mix(*place.key_parts), positions)
    return Origins(partial(Resolved, np.full(len(positions), place), positions, keys))


def _joined(origins: Sequence[Origins]) -> Resolved:
    sources = [each for each in origins if isinstance(each, SourceOrigins)]
    if len(sources) < len(origins):
        return Resolved(*map(np.concatenate, zip(*(each.resolved for each in origins), strict=True)))
    # A flat_map's datasets may be short, and hashing for each alone would cost more than they do.
    runs, places = [as_array(each._index()) for each in sources], [each.place for each in sources]
    lengths, positions = list(map(len, runs)), np.concatenate(runs)
    keys = np.array([mix(*place.key_parts) for place in places], np.uint64).repeat(lengths)
    return Resolved(objects(places).repeat(lengths), positions, scramble(keys, positions))


def nowhere(count: int) -> Origins:
    """For elements that come from no record, such as batches of no rows."""
    return SourceOrigins(Place(()), np.zeros(count, np.int64))


class Loss(enum.IntEnum):
    """What skipping a failure would lose."""

    ELEMENT = enum.auto()
    REST = enum.auto()  # of its file or generator
    UNKNOWN = enum.auto()  # It depends on the moment or on the plan, so it is never skipped.


@dataclass(frozen=True, eq=False)
class Failure:
    """Stands in for an element that could not be made.

    It travels like any element, so it surfaces at the same position whatever the block sizes, and
    `ignore_errors` can drop it.
    """

    stage: str
    cause: BaseException | str
    place: Place
    position: int | None
    loss: Loss = Loss.ELEMENT
    note: str = ""
    texts: tuple[str, str] | None = None  # the cause's message and traceback, if it was raised elsewhere

    def __post_init__(self) -> None:
        if _is_out_of_memory(self.cause):
            object.__setattr__(self, "loss", Loss.UNKNOWN)

    def __reduce__(self) -> tuple[Any, ...]:
        cause = None if isinstance(self.cause, str) else sealed(self.cause)
        return _unpickled, (self.stage, cause, self.place, self.position, self.loss, self.note, self._texts())

    def summary(self, worker: int | None = None) -> str:
        where = ", ".join(filter(None, (self.place.file, self._record)))
        on_worker = "" if worker is None else f" on worker {worker}"
        return f"{self.stage} failed{on_worker}{where and ' at '}{where}: {self._texts()[0]}{self.note}"

    def error(self, worker: int | None = None) -> DataError:
        message = "\n\n".join(filter(None, (self.summary(worker), self._texts()[1])))
        error = DataError(message, self.stage, worker, self.place.file, self._record)
        error.__cause__ = None if isinstance(self.cause, str) else self.cause
        return error

    def _texts(self) -> tuple[str, str]:
        if self.texts or isinstance(cause := self.cause, str):
            return self.texts or (str(self.cause), "")
        return f"{type(cause).__name__}: {cause}", "".join(traceback.format_exception(cause))

    @cached_property
    def _record(self) -> str | None:
        if self.position is None:
            return None
        try:
            return self.place.locate(self.position)
        except Exception:  # Locating reads the file again, and the file may be what failed.
            return f"position {self.position}"


def _unpickled(stage: str, cause: bytes | None, *others: Any) -> Failure:
    error, (message, _) = unsealed(cause), others[-1]
    return Failure(stage, message if error is None else error, *others)


def _is_out_of_memory(error: BaseException | str | None) -> bool:
    """Also as the system and torch report it, or as the cause of a library's own error."""
    if not isinstance(error, BaseException):
        return False
    return any(
        isinstance(each, MemoryError)
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (isinstance(each, RuntimeError) and any(text in str(each) for text in _TORCH_OUT_OF_MEMORY))
        for each in (error, error.__cause__)
    )


def gravest(failures: Iterable[Failure]) -> Failure:
    """The one to stand for several: the first, unless that would hide a greater loss."""
    return max(failures, key=lambda failure: failure.loss)
