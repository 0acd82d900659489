"""Listing and fetching from stores, many requests at once. They all run on fsspec's event loop."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

from fsspec.asyn import get_loop
from fsspec.utils import glob_translate

from distinput.formats.io import names
from distinput.formats.io.read_ahead import MAX_REQUEST_BYTES
from distinput.formats.io.retries import as_os_error, is_lasting, retried
from distinput.formats.io.stores import Entry, Store

if TYPE_CHECKING:
    from distinput.formats.io.disk_cache import DiskCache
    from distinput.formats.io.files import File


_LOOK_UPS = 64  # at once
MAX_FETCHES = 256  # at once, for one call


def fetch(file: File, start: int, stop: int) -> Future[bytes]:
    """Fails with an `OSError` that has an errno."""
    return asyncio.run_coroutine_threadsafe(_fetch(file, start, stop), get_loop())


def fetch_all(ranges: Sequence[tuple[File, int, int]]) -> list[bytes | OSError]:
    async def outcome(each: tuple[File, int, int]) -> bytes | OSError:
        try:
            return await _fetch(*each)
        except OSError as error:
            return error

    return _wait(_map(outcome, ranges, MAX_FETCHES))


def match_all(
    urls: Sequence[str], options: dict[str, Any], cache: DiskCache | None
) -> list[list[names.Match]]:
    """The files that each URL names: itself, those below it, or those that match it."""
    stores: dict[tuple[str, str], Store] = {}

    async def match(url: str) -> list[names.Match]:
        if (place := _place(url)) not in stores:
            stores[place] = _store_type(url)(url, options, cache)
        context = f"Cannot list {names.redact(url)}. "
        try:
            return await _match(stores[place], url)
        except ImportError, TypeError:
            raise
        except ValueError as error:
            raise ValueError(names.redact_text(f"{context}{error}")) from None
        except Exception as error:
            raise as_os_error(error, context) from None

    return _wait(_map(match, urls, _LOOK_UPS))


async def _fetch(file: File, start: int, stop: int) -> bytes:
    store = file.store
    assert store is not None

    async def attempt(start: int, stop: int) -> bytes:
        if len(data := await store.read(file, start, stop)) != stop - start:
            raise OSError(f"Asked for {stop - start} bytes at byte {start}, and got {len(data)}.")
        return data

    async def download(start: int, stop: int) -> bytes:
        try:
            return await retried(partial(attempt, start, stop))
        except Exception as error:
            raise as_os_error(error) from None

    if start == stop:
        return b""
    if store.cache and file.version:
        return await store.cache.read(file, start, stop, download)
    if stop - start <= 2 * MAX_REQUEST_BYTES:
        return await download(start, stop)
    starts = range(start, stop, MAX_REQUEST_BYTES)
    return b"".join(await _map(lambda at: download(at, min(at + MAX_REQUEST_BYTES, stop)), starts, 8))


async def _match(store: Store, url: str) -> list[names.Match]:
    key, link = await store.key_of(url), names.name_of(url)
    is_glob = names.has_wildcard(link.partition("://")[2])
    try:
        entry = await _if_present(partial(store.stat, key))
    except Exception as error:
        # A store may refuse a wildcard as a name, and yet list its folder.
        if not (is_glob and is_lasting(error)):
            raise
        entry = None
    if entry and not entry.is_folder:
        return [_found(store, url, entry, 0)]
    if entry:
        root, pattern, folder_url = names.name_of(key).rstrip("/") + "/", "**", link.removesuffix("/") + "/"
    elif is_glob:
        root, folder_url = names.fixed_folder(key), names.fixed_folder(link)
        pattern = key[len(root) :]
    else:
        return []
    fits = re.compile(glob_translate(pattern)).match
    entries = await _walk(store, root, pattern.split("/"))
    paths = names.data_among(filter(fits, entries), pattern)
    # What surrounds the path is kept: a host, an account, or the other links of a chained URL.
    before, _, after = url.partition(link)

    async def found(path: str) -> names.Match:
        if (entry := entries[path]).size is None:
            entry = await retried(partial(store.stat, entry.key))
        return _found(store, before + folder_url + path + after, entry, path.count("/"))

    return await _map(found, paths, _LOOK_UPS)


async def _walk(store: Store, root: str, pattern: list[str]) -> dict[str, Entry]:
    """The files below `root` in folders that `pattern` may reach. fsspec's own walk hides failures."""
    files, folders, depth = {}, [root], 0
    prefix = root.lstrip("/")
    while folders:
        whole = "**" in pattern[: depth + 1]
        listings = [partial(store.list, folder, whole) for folder in folders]
        folders = []
        for entry in (entry for each in await _map(_if_present, listings, _LOOK_UPS) for entry in each or ()):
            path = entry.key.lstrip("/")[len(prefix) :]
            name = path.rstrip("/").split("/")[depth:]
            if not entry.is_folder:
                if path and not path.endswith("/"):
                    files[path] = entry
            elif any(name) and (whole or (depth + 1 < len(pattern) and fnmatchcase(name[0], pattern[depth]))):
                folders.append(entry.key)
        depth += 1
    return files


async def _if_present[T](request: Callable[[], Awaitable[T]]) -> T | None:
    try:
        return await retried(request)
    except Exception as error:
        if isinstance(as_os_error(error), FileNotFoundError):
            return None
        raise


def _found(store: Store, url: str, entry: Entry, depth: int) -> names.Match:
    if entry.size is None:
        raise ValueError(f"The server does not give the size of {url}. Download it first.")
    return names.Match(url, entry.size, depth, entry.version, store, entry.key)


def _place(url: str) -> tuple[str, str]:
    """What is left of `url` without its path. URLs that agree in it share a file system."""
    link, _, chain = url.partition("::")
    protocol, _, rest = link.partition("://")
    if chain:
        return protocol, chain
    return protocol, rest.partition("/")[0] + ("" if protocol.startswith("http") else rest.partition("?")[2])


def _store_type(url: str) -> type[Store]:
    """Imported late, since their libraries are optional."""
    protocol = url.partition("://")[0]
    if protocol in ("s3", "s3a") and "::" not in url:
        from distinput.formats.io.s3_store import S3Store

        return S3Store
    if protocol in ("http", "https"):
        from distinput.formats.io.http_store import HttpStore

        return HttpStore
    return Store


async def _map[T, U](request: Callable[[T], Awaitable[U]], items: Sequence[T], at_once: int) -> list[U]:
    """The results in order. The first failure cancels the rest."""
    results: list[Any] = [None] * len(items)
    work = enumerate(items)

    async def run() -> None:
        for number, item in work:
            results[number] = await request(item)

    tasks = [asyncio.ensure_future(run()) for _ in range(min(at_once, len(items)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return results


def _wait[T](work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, get_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C
