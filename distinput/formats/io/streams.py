"""Read-only binary streams: what those of stored bytes share, and decompression."""

import bz2
import errno
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

PIECE_BYTES = 1 << 18
_INPUT_BYTES = 1 << 16
_LARGEST_ZSTD_WINDOW_LOG = 31  # as `zstd --long=31` writes
_CUT_SHORT = "Compressed file ended before the end-of-stream marker was reached"


def changed(how: str) -> OSError:
    """Its errno tells it from damage, so `ignore_errors` never skips it."""
    return OSError(errno.ESTALE, f"The file has changed since the dataset was built: {how}.")


def check_size(listed: int, size: int) -> None:
    if size != listed:
        raise changed(f"it had {listed} bytes, and now has {size}")


class StoredStream(io.RawIOBase):
    """The bytes of a file of known size. Seeking costs nothing."""

    def __init__(self, size: int):
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (target := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, f"There is no byte {target}.")
        self._position = target
        return target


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
    data = source.read(_INPUT_BYTES)
    while data:
        inflater = zlib.decompressobj()
        while not inflater.eof:
            piece = inflater.decompress(data, PIECE_BYTES)
            if not (piece or data):
                raise EOFError(_CUT_SHORT)
            yield piece
            data = inflater.unused_data or inflater.unconsumed_tail or source.read(_INPUT_BYTES)


def _joined_streams(new_decompressor: Callable[[], Any], source: IO[bytes]) -> Iterator[bytes]:
    """Python's own readers take a later stream that fails at its start for rubbish, and end quietly."""
    data = source.read(_INPUT_BYTES)
    while data:
        decompressor = new_decompressor()
        yield decompressor.decompress(data, PIECE_BYTES)
        while not decompressor.eof:
            data = b""
            if decompressor.needs_input and not (data := source.read(_INPUT_BYTES)):
                raise EOFError(_CUT_SHORT)
            yield decompressor.decompress(data, PIECE_BYTES)
        data = decompressor.unused_data.lstrip(b"\0")  # Zeros between streams are padding.
        while not data and (more := source.read(_INPUT_BYTES)):
            data = more.lstrip(b"\0")


def _zstd_decompressor() -> Any:
    from compression import zstd  # A Python may be built without it.

    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW_LOG}
    return zstd.ZstdDecompressor(options=options)


def _lz4(source: IO[bytes]) -> Iterator[bytes]:
    import pyarrow as pa

    # Arrow closes what it wraps, and the source must outlive a restart.
    borrowed = SimpleNamespace(read=source.read, closed=False, close=lambda: None)
    return pieces_of(pa.CompressedInputStream(pa.PythonFile(borrowed, "r"), "lz4"))


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Iterator[bytes]]] = {
    "gzip": lambda source: pieces_of(gzip.GzipFile(fileobj=source)),
    "zlib": _inflate,
    "bz2": partial(_joined_streams, bz2.BZ2Decompressor),
    "xz": partial(_joined_streams, lzma.LZMADecompressor),
    "zstd": partial(_joined_streams, _zstd_decompressor),
    "lz4": _lz4,
}
