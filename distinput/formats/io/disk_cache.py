"""Remote bytes on local disk, for any number of processes: a file for each block of each version."""

import asyncio
import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import google_crc32c

from distinput.formats.io.stores import in_thread

if TYPE_CHECKING:
    from distinput.formats.io.files import File

BLOCK_BYTES = 1 << 20
_CHECKSUM_BYTES = 4
_THREADS = 4
_KEPT_SHARE = 0.9  # Making room reads the whole folder, so it makes plenty.

Download = Callable[[int, int], Awaitable[bytes]]

# Neighbouring ranges share a block, and are often fetched at the same time.
_under_way: WeakValueDictionary[tuple[int, Path], asyncio.Future[bytes]] = WeakValueDictionary()


class DiskCache:
    def __init__(self, folder: str, limit: int | None):
        self.folder = Path(folder, "distinput-blocks")  # Nothing else is ever deleted.
        self.limit = limit

    async def read(self, file: File, start: int, stop: int, download: Download) -> bytes:
        name = hashlib.sha256(repr((file.path, file.version, file.size)).encode()).hexdigest()[:32]

        async def part(first: int) -> memoryview:
            path = self.folder / name[:2] / f"{name}-{first // BLOCK_BYTES}"
            if not (block := _under_way.get(key := (os.getpid(), path))) or block.done():
                fetch = partial(download, first, min(first + BLOCK_BYTES, file.size))
                block = _under_way[key] = asyncio.ensure_future(self._block(path, fetch))
            return memoryview(await asyncio.shield(block))[max(start - first, 0) : stop - first]

        return b"".join(
            await asyncio.gather(*map(part, range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES)))
        )

    async def _block(self, path: Path, download: Callable[[], Awaitable[bytes]]) -> bytes:
        if (data := await in_thread("cache", _THREADS, partial(_load, path))) is None:
            data = await download()
            try:
                await in_thread("cache", _THREADS, partial(self._save, path, data))
            except OSError as error:  # A full disk costs only the caching.
                _warn_once(self.folder, error.strerror)
        return data

    def _save(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self.folder / "used", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as count:
            # The lock lasts through the write, since making room counts only what is on disk.
            fcntl.flock(count, fcntl.LOCK_EX)
            if not self._reserve(count.fileno(), len(data) + _CHECKSUM_BYTES):
                return
            descriptor, draft = tempfile.mkstemp(dir=path.parent)
            try:
                with open(descriptor, "wb") as stream:
                    stream.writelines([_checksum(data), data])
                os.replace(draft, path)
            except OSError:
                os.unlink(draft)
                raise

    def _reserve(self, count: int, size: int) -> bool:
        """Count a block before it is written, so that a kill can only leave the count too high."""
        used = int.from_bytes(os.pread(count, 8, 0))
        limit = (shutil.disk_usage(self.folder).free + used) // 2 if self.limit is None else self.limit
        if size > limit:
            return False
        if used + size > limit:
            used = self._evict(int(limit * _KEPT_SHARE) - size)
        os.pwrite(count, (used + size).to_bytes(8), 0)
        return True

    def _evict(self, target: int) -> int:
        """Delete the least recently used blocks, and drafts that a kill has left. Returns the bytes kept."""
        blocks = []
        for path in self.folder.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                blocks.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in blocks)
        for _, size, path in sorted(blocks):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logging.getLogger("distinput").warning("Remote bytes are not being cached in %s: %s.", folder, cause)


def _load(path: Path) -> bytes | None:
    """A block, unless it is missing or, as after a power cut, damaged."""
    try:
        with path.open("rb", buffering=0) as stream:
            checksum, data = stream.read(_CHECKSUM_BYTES), stream.read()
            os.utime(stream.fileno())
    except OSError:
        return None
    return data if data and checksum == _checksum(data) else None


def _checksum(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES)
