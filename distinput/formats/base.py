"""What a file format gives the pipeline."""

import errno
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distinput.errors import DataError
from distinput.formats.io.files import File
from distinput.nest import Nest

PROBE_BYTES = 1 << 12
MAX_EXACT_FLOAT = 1 << 53  # a float64 rounds integers past this


@dataclass
class Lines:
    """Lines that are not split yet, since a reader that only passes them on would join them again."""

    text: str  # in which each line ends with a newline
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        return iter(self.text.split("\n")[:-1])


class Records(NamedTuple):
    """Consecutive records of one file; at least one.

    `data` is a list or `Lines` with an element for each record, or a nest of columns. A column is an
    array whose first axis is the record (`object` for str and bytes), or a `Ragged` whose rows are cells
    of varying length. `positions` (int64, rising) holds where each record starts.
    """

    data: list[Nest] | Lines | Nest
    positions: np.ndarray


class RowGroup(NamedTuple):
    start: int  # a position
    stop: int
    nbytes: int  # about, once it is read


class BadRecord(Exception):
    """The record at `position` cannot be read. The message gives the cause, not the file."""

    def __init__(self, position: int, cause: str):
        super().__init__(position, cause)
        self.position = position
        self.cause = cause

    def __str__(self) -> str:
        return self.cause


class Misread(BadRecord):
    """The file is not as the plan took it to be, so other records may have been misread too."""


def wrong_cut(position: int, stop: int) -> Misread:
    return Misread(position, f"The file was cut at byte {stop}, which is not between two records.")


def is_damage(error: BaseException | None) -> bool:
    """Whether reading again, on any plan, would meet `error` again. Only that may be skipped."""
    if error is None:
        return True
    # Decoders raise `OSError` for bad bytes too, but with no errno. A damaged offset gives EINVAL.
    inaccessible = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    return not (inaccessible or isinstance(error, Misread | MemoryError)) and is_damage(error.__cause__)


@contextmanager
def suppress_damage() -> Iterator[None]:
    """For a look ahead: the reader will meet the same damage, and report it in its place."""
    try:
        yield
    except Exception as error:  # each codec has errors of its own
        if not is_damage(error):
            raise


class Format(ABC):
    """Reads one kind of file. It is picklable, and holds no open file between calls.

    A *position* names a record within its file, however the file is cut: a byte offset (after
    decompression) or a row number. The start of a file is position 0.
    """

    name: str  # of the `Dataset` method, such as "from_csv"
    aligns_exactly = False  # whether `align` always finds a true boundary, and not just a likely one
    parses = True  # whether reading is work enough to be worth dividing between cuts that are guessed
    is_json = False  # whether a record may have keys and types that the first ones did not
    block_bytes = 1 << 20  # about how much `read` holds at once; less in a copy that reads beside many others
    _look_back = 1

    def prepare(self, files: tuple[File, ...]) -> None:  # noqa: B027
        """Settle what all files must share, such as the schema, so that every worker agrees on it.

        Called once, before the format is read from or pickled. Raises `DataError`.
        """

    @abstractmethod
    def spec(self) -> Nest:
        """A nest of `ArraySpec` for one record, or `None` if only a record can tell."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The arguments that decide what is read, as JSON-able data. A checkpoint must match them."""

    def ragged(self) -> Nest:
        """For blocks that are lists: a nest that marks with `True` what would be `Ragged` as a column."""
        return None

    def can_cut(self, file: File) -> bool:
        """Whether reading can begin in the middle of `file` without reading what comes before."""
        return not file.compression

    def row_groups(self, file: File) -> Sequence[RowGroup] | None:
        """The runs that `file` is stored in, if it has such. Reads nothing: `prepare` has found them."""
        return None

    def guess(self, file: File, byte: int) -> int:
        """Like `align`, but quick, for a caller that has each cut proven by the `read` that ends there."""
        return self.align(file, byte)

    def boundary(self, file: File, byte: int) -> int:
        """Like `align`, but proven, if need be by walking the file from its start."""
        return self.align(file, byte)

    def expect(self, file: File, start: int, stop: int | None) -> object:
        """Begin to fetch what a `read` will soon want, for as long as the result is held.

        `start` and `stop` are as for `read`, or are bytes that are yet to be aligned. It never waits.
        """
        # Finding a boundary looks a little before a byte, and on to the end of its record.
        end = stop and stop + max(PROBE_BYTES, (stop - start) // 16)
        return file.expect([(start - self._look_back, end)])

    def pieces(self, file: File) -> float:
        """How many readers `file` can keep busy."""
        return 0 if not file.size else math.inf if self.can_cut(file) else 1

    @abstractmethod
    def align(self, file: File, byte: int) -> int:
        """The position of a record boundary near `byte`, or of the end. It never falls as `byte` rises.

        A checkpoint does not hold it, so it must stay the same from one release to the next.
        """

    @abstractmethod
    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        """The records whose position is in `[start, stop)`, in blocks of bounded size.

        `start` is 0, a result of `align`, or the position of a record. `stop` is `None` or a result
        of `align`. A bad record that can be stepped over is yielded in its place. One that cannot is
        raised, after all records before it were yielded. So if `start` is a true boundary and nothing is
        raised, `stop` is one too.
        """

    @abstractmethod
    def locate(self, file: File, position: int) -> str:
        """The record as a person would look for it, such as "line 17". Called only for errors."""

    @contextmanager
    def _blaming(self, file: File) -> Iterator[None]:
        """For `prepare`: what goes wrong becomes a `DataError` that names `file`."""
        try:
            yield
        except BadRecord as error:
            raise DataError(
                f"{self.name}: {file.path}, {self.locate(file, error.position)}: {error}"
            ) from None
        except OSError as error:
            raise DataError(f"{self.name}: {file.path}: {error}") from error
