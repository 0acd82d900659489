"""Local files: listing them, noticing a change, and reading any number with few descriptors."""

import glob
import io
import os
import stat
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distinput.formats.io.names import Match, data_among, fixed_folder
from distinput.formats.io.streams import StoredStream, changed, check_size

if TYPE_CHECKING:
    from distinput.formats.io.files import File


MAX_OPEN_FILES = 64
_HOST = os.uname().nodename
_times_here: dict[tuple[str, Any], int] = {}  # of files that another machine listed


def match(pattern: str) -> list[Match]:
    """A name that exists is taken as written, not as a glob."""
    path = os.path.expanduser(pattern)
    try:
        status = os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        root = fixed_folder(path)
        found = glob.glob(path[len(root) :], root_dir=root or None, recursive=True)
        paths = {name for name in found if not os.path.isdir(root + name)}
    else:
        if stat.S_ISREG(status.st_mode):
            return [_match(path, 0)]
        if not stat.S_ISDIR(status.st_mode):
            raise ValueError(f"{pattern!r} is not a regular file, so it cannot be read once for each epoch.")
        root = os.path.join(path, "")
        walk = os.walk(root, onerror=_raise, followlinks=True)
        paths = {os.path.join(folder, name)[len(root) :] for folder, _, names in walk for name in names}
    return [_match(root + name, name.count("/")) for name in data_among(paths, path[len(root) :])]


def check(file: File, status: os.stat_result) -> None:
    """Refuse a file that is not as it was listed."""
    check_size(file.size, status.st_size)
    if file.version:
        host, time = file.version
        if host != _HOST:  # This machine may have a copy of its own, which was written at another time.
            time = _times_here.setdefault((file.path, file.version), status.st_mtime_ns)
        if status.st_mtime_ns != time:
            raise changed("it has another time of modification")


def read(file: File, start: int, stop: int) -> bytes:
    with open(file.path, "rb") as stream:
        stream.seek(start)
        data = stream.read(stop - start)
        check(file, os.fstat(stream.fileno()))
    return data


class Reopened[T]:
    """Something that holds a descriptor. Only the latest few are kept, and the others are opened again."""

    _latest: deque[weakref.ref[Reopened[Any]]] = deque()  # noqa: RUF012

    def __init__(self) -> None:
        self._value: T | None = None

    def get(self, opener: Callable[[], T]) -> T:
        if (value := self._value) is None:
            value = self._value = opener()
            self._latest.append(weakref.ref(self))
            if len(self._latest) > MAX_OPEN_FILES and (oldest := self._latest.popleft()()):
                oldest.release()
        return value

    def release(self) -> None:
        self._value = None  # It closes once no thread is using it.

    def __reduce__(self) -> tuple[Any, ...]:
        return Reopened, ()


class _Descriptor(io.FileIO):
    def __del__(self) -> None:
        self.close()  # with no warning that it was left open


class LocalStream(StoredStream):
    def __init__(self, file: File):
        super().__init__(file.size)
        self._file = file
        self._descriptor: Reopened[_Descriptor] = Reopened()
        self._descriptor.get(self._open)

    def readinto(self, buffer: Any) -> int:
        descriptor = self._descriptor.get(self._open)
        count = os.preadv(descriptor.fileno(), [buffer], min(self._position, self._size))
        check(self._file, os.fstat(descriptor.fileno()))
        self._position += count
        return count

    def close(self) -> None:
        self._descriptor.release()
        super().close()

    def _open(self) -> _Descriptor:
        return _Descriptor(self._file.path)


def _match(path: str, depth: int) -> Match:
    status = os.stat(path)
    return Match(os.path.abspath(path), status.st_size, depth, (_HOST, status.st_mtime_ns))


def _raise(error: OSError) -> None:
    raise error
