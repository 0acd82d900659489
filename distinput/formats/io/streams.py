"""Read-only binary streams: remote files that retry, and decompression."""

import bz2
import errno
import gzip
import io
import lzma
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, TypeVar

T = TypeVar("T")

PIECE_BYTES = 1 << 18
MAX_READ_AHEAD = 8 << 20
RETRY_PAUSES = (0.05, 0.2, 0.8, 3.0, 6.0)
_LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, TypeError, ValueError)


def retried(request: Callable[[], T]) -> T:
    for pause in RETRY_PAUSES:
        try:
            return request()
        except _LASTING_ERRORS:
            raise
        except Exception:  # the clients of remote stores share no base class for passing errors
            time.sleep(pause)
    return request()


class RemoteStream(io.RawIOBase):
    """Each request names its own byte range, so a retry can neither lose nor repeat a byte."""

    def __init__(self, filesystem: Any, path: str, size: int):
        self._filesystem, self._path, self._size = filesystem, path, size
        self._position = 0
        self._ahead = memoryview(b"")
        self._streak = 0  # bytes read since the last jump

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._position, self._size)[whence]
        if 0 <= target - self._position <= len(self._ahead):
            self._ahead = self._ahead[target - self._position :]
        else:
            self._ahead, self._streak = memoryview(b""), 0
        self._position = target
        return target

    def readinto(self, buffer: Any) -> int:
        if not self._ahead and self._position < self._size:
            # Requests grow with the streak: long scans make few, and short ones waste little.
            wanted = len(buffer) + min(self._streak // 32, MAX_READ_AHEAD)
            try:
                data = retried(partial(self._fetch, min(wanted, self._size - self._position)))
            except Exception as error:  # an errno is what tells a failed read from damaged data
                raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error
            self._ahead = memoryview(data)
        count = min(len(buffer), len(self._ahead))
        buffer[:count] = self._ahead[:count]
        self._streak += count
        self.seek(count, io.SEEK_CUR)
        return count

    def _fetch(self, count: int) -> bytes:
        data = self._filesystem.cat_file(self._path, start=self._position, end=self._position + count)
        if len(data) != count:
            raise OSError(f"Asked for {count} bytes at byte {self._position}, and got {len(data)}.")
        return data


class DecodedStream(io.RawIOBase):
    """The bytes that `decode` makes of `source`, which it owns. Seeking back starts over."""

    def __init__(self, source: IO[bytes], decode: Callable[[IO[bytes]], Iterator[bytes]]):
        self._source, self._decode = source, decode
        self._restart()

    def _restart(self) -> None:
        self._source.seek(0)
        self._pieces = filter(None, self._decode(self._source))
        self._piece = memoryview(b"")
        self._position = 0
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("A decoded stream does not know where it ends.")
        target = offset + (0, self._position)[whence]
        if target < self._position:
            self._restart()
        while self._position < target and self._take(target - self._position):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._source.close()
        super().close()

    def _take(self, count: int) -> memoryview:
        if self._failure:  # a generator that has failed would otherwise look like a clean end
            raise self._failure
        try:
            self._piece = self._piece or memoryview(next(self._pieces, b""))
        except Exception as error:
            self._failure = error
            raise
        data, self._piece = self._piece[:count], self._piece[count:]
        self._position += len(data)
        return data


def pieces_of(stream: Any) -> Iterator[bytes]:
    # `read1`, because `read` drops the good bytes that came before an error.
    return iter(partial(stream.read1, PIECE_BYTES), b"")


def read_until_failure(stream: Any, size: int) -> tuple[bytes, Exception | None]:
    """Up to `size` bytes, and what stopped the reading early, if anything did."""
    pieces = []
    try:
        while size and (piece := stream.read1(size)):
            pieces.append(piece)
            size -= len(piece)
    except Exception as error:  # each codec has errors of its own
        return b"".join(pieces), error
    return b"".join(pieces), None


def _inflate(source: IO[bytes]) -> Iterator[bytes]:
    data = source.read(PIECE_BYTES)
    while data:
        inflater = zlib.decompressobj()
        while not inflater.eof:
            piece = inflater.decompress(data, PIECE_BYTES)
            if not (piece or data):
                raise EOFError("Compressed file ended before the end-of-stream marker was reached")
            yield piece
            data = inflater.unused_data or inflater.unconsumed_tail or source.read(PIECE_BYTES)


def _arrow_codec(name: str, source: IO[bytes]) -> Iterator[bytes]:
    import pyarrow as pa

    # Arrow closes what it wraps, and the source must outlive a restart.
    borrowed = SimpleNamespace(read=source.read, closed=False, close=lambda: None)
    return pieces_of(pa.CompressedInputStream(pa.PythonFile(borrowed, "r"), name))


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Iterator[bytes]]] = {
    "gzip": lambda source: pieces_of(gzip.GzipFile(fileobj=source)),
    "zlib": _inflate,
    "bz2": lambda source: pieces_of(bz2.BZ2File(source)),
    "xz": lambda source: pieces_of(lzma.LZMAFile(source)),  # noqa: SIM115
    "zstd": partial(_arrow_codec, "zstd"),
    "lz4": partial(_arrow_codec, "lz4"),
}
