"""One attempt at each thing that is asked of a store, through its fsspec file system."""

import asyncio
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import cache, partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary, finalize

import fsspec
from fsspec.archive import AbstractArchiveFileSystem

from distinput.formats.io.streams import changed, check_size

if TYPE_CHECKING:
    from distinput.formats.io.disk_cache import DiskCache
    from distinput.formats.io.files import File


REQUEST_SECONDS = 120.0
_THREAD_SAFE = {"hf", "hdfs", "arrow_hdfs", "webhdfs"}  # The others, such as ftp, have one connection.
_THREADS = 16
_LISTED_FLAT = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}  # One listing gives all below a folder.
_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "CRC",
    "Last-Modified",
    "mtime",
    "modify",
    "created",
)

# A forked child that freed its parent's file systems would close connections that the parent is using.
_filesystems: WeakValueDictionary[int, Any] = WeakValueDictionary()
_inherited: list[Any] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_filesystems.values()))


class Entry(NamedTuple):
    key: str
    is_folder: bool
    size: int | None = None
    version: tuple[str, str] | None = None


class Store:
    """The file system at `url`. It travels without its connection, which each process makes for itself."""

    def __init__(self, url: str, options: dict[str, Any], cache: DiskCache | None):
        self.url, self.options, self.cache = url, options, cache
        self.protocol = url.partition("://")[0]
        self._connections: dict[int, tuple[Any, str]] = {}  # by process, since none survives a fork
        self._extracted: defaultdict[int, _Extracted] = defaultdict(_Extracted)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.options, self.cache)

    async def filesystem(self) -> Any:
        if os.getpid() not in self._connections:
            await self.connect()
        return self._connections[os.getpid()][0]

    async def connect(self, again: bool = False) -> None:
        def connect() -> None:
            if again or os.getpid() not in self._connections:
                self._connections[os.getpid()] = self._new_filesystem(self.options)

        await in_thread("connect", 1, connect)  # A file system may use the event loop as it is made.

    async def key_of(self, url: str) -> str:
        filesystem = await self.filesystem()
        if url == self.url:
            return self._connections[os.getpid()][1]
        return filesystem._strip_protocol(url.partition("::")[0])

    async def stat(self, key: str) -> Entry:
        (await self.filesystem()).invalidate_cache(key)
        return _entry(await self._call("info", key))._replace(key=key)

    async def list(self, folder: str, whole: bool) -> list[Entry]:
        """What is in `folder`; or, if `whole` and that is quicker, every file below it."""
        (await self.filesystem()).invalidate_cache(folder)
        if whole and self.protocol in _LISTED_FLAT:
            return [_entry(info) for info in (await self._call("find", folder, detail=True)).values()]
        return [_entry(info) for info in await self._call("ls", folder, detail=True)]

    async def read(self, file: File, start: int, stop: int) -> bytes:
        filesystem = await self.filesystem()
        if isinstance(filesystem, AbstractArchiveFileSystem):
            data = await self._run(partial(self._extracted[os.getpid()].read, filesystem, file, start, stop))
        elif type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file and not filesystem.async_impl:
            data = await self._run(partial(_read_exactly, filesystem, file.key, start, stop))
        else:
            request = self._call("cat_file", file.key, start=start, end=stop)
            data = await asyncio.wait_for(request, REQUEST_SECONDS)
        # fsspec does not tell which version it read. The Hub allows few look-ups, and can pin a revision.
        if self.protocol != "hf" and (file.version or len(data) != stop - start):
            check_version(file, await self.stat(file.key))
        return data

    def _new_filesystem(self, options: dict[str, Any]) -> tuple[Any, str]:
        return open_filesystem(self.url, options)

    async def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        filesystem = await self.filesystem()
        if filesystem.async_impl and "::" not in self.url:
            return await getattr(filesystem, f"_{method}")(*arguments, **keywords)
        return await self._run(partial(getattr(filesystem, method), *arguments, **keywords))

    async def _run[T](self, work: Callable[[], T]) -> T:
        return await in_thread(self.protocol, _THREADS if self.protocol in _THREAD_SAFE else 1, work)


class _Extracted:
    """Seeking in an archive's member decompresses it from its start, so one read in parts is copied."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}
        self._copies: IO[bytes] | None = None

    def read(self, archive: Any, file: File, start: int, stop: int) -> bytes:
        if file.key not in self._offsets:
            with archive.open(file.key, "rb") as member:
                if not start:
                    return member.read(stop)
                self._add(file, member)
        assert self._copies is not None
        return os.pread(self._copies.fileno(), stop - start, self._offsets[file.key] + start)

    def _add(self, file: File, member: IO[bytes]) -> None:
        if self._copies is None:
            self._copies = tempfile.TemporaryFile()  # noqa: SIM115
            finalize(self, self._copies.close)
        offset = self._copies.seek(0, os.SEEK_END)
        if offset + file.size > shutil.disk_usage(tempfile.gettempdir()).free:
            self._offsets.clear()
            offset = self._copies.seek(self._copies.truncate(0))
        shutil.copyfileobj(member, self._copies)
        self._copies.flush()
        self._offsets[file.key] = offset


def open_filesystem(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    filesystem, key = fsspec.url_to_fs(url, **options)
    _filesystems[id(filesystem)] = filesystem
    return filesystem, key


def check_version(file: File, now: Entry) -> None:
    if now.size is not None:
        check_size(file.size, now.size)
    if file.version and now.version and now.version[0] == file.version[0] and now.version != file.version:
        raise changed(f"its {now.version[0]} was {file.version[1]}, and is now {now.version[1]}")


def version_in(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    """The best field and its value, which listings and replies spell in different ways."""
    for name in _VERSION_FIELDS:
        if value := fields.get(name):
            value = value.timestamp() if isinstance(value, datetime) else value
            return name, str(value).removeprefix("W/").strip('"')
    return None


async def in_thread[T](pool: str, threads: int, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_pool(os.getpid(), pool, threads), work)


@cache
def _pool(process: int, name: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"distinput-{name}")


def _entry(info: dict[str, Any]) -> Entry:
    size, version = info.get("size"), version_in(info)
    return Entry(info["name"], info["type"] == "directory", None if size is None else int(size), version)


def _read_exactly(filesystem: Any, key: str, start: int, stop: int) -> bytes:
    """The default `cat_file` would read 5 MiB ahead."""
    with filesystem.open(key, "rb", cache_type="none") as stream:
        stream.seek(start)
        return stream.read(stop - start)
