"""A file, local or remote, as it was when it was listed; and what a `files` argument lists."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from distinput.formats.io import local, names, read_ahead
from distinput.formats.io.streams import DECOMPRESSORS, DecodedStream

if TYPE_CHECKING:  # These import asyncio and fsspec, which local files do without.
    from distinput.formats.io.disk_cache import DiskCache
    from distinput.formats.io.stores import Store

_BUFFER_BYTES = 1 << 14


class NoFilesError(FileNotFoundError, ValueError):
    """A `files` argument matches nothing."""


@dataclass(frozen=True)
class File:
    """Reading one that has changed since it was listed is an `OSError`."""

    path: str  # absolute if local, else a URL without its signature or password
    size: int  # as stored
    compression: str | None = None
    depth: int = field(default=0, compare=False)  # folders between it and the folder or glob that found it
    version: Any = None  # such as an ETag; no part of a checkpoint, so that files may be copied
    store: Store | None = field(default=None, compare=False, repr=False)
    key: str = field(default="", compare=False, repr=False)  # its name in `store`
    secret_url: str | None = field(default=None, compare=False, repr=False)  # if `path` leaves something out

    @property
    def is_local(self) -> bool:
        return self.store is None

    @property
    def url(self) -> str:
        """What opens the file again. Keep it out of errors and checkpoints."""
        return self.secret_url or self.path

    def expect(self, ranges: Iterable[tuple[int, int | None]]) -> object:
        """Begin to fetch these ranges of the stored bytes, for as long as the result is held."""
        return None if self.is_local else read_ahead.expect(self, ranges)

    def read(self, start: int, stop: int) -> bytes:
        """A range of the stored bytes, as far as it lies in the file."""
        start, stop = max(start, 0), min(stop, self.size)
        if start >= stop:
            return b""
        return local.read(self, start, stop) if self.is_local else read_ahead.read(self, start, stop)

    def open(self, buffer_bytes: int = _BUFFER_BYTES) -> IO[bytes]:
        """The decompressed bytes, buffered, and seekable forward."""
        raw = local.LocalStream(self) if self.is_local else read_ahead.RemoteStream(self)
        stored = io.BufferedReader(raw, buffer_bytes)
        if self.compression and self.size:
            return io.BufferedReader(DecodedStream(stored, DECOMPRESSORS[self.compression]), buffer_bytes)
        return stored


def read_all(ranges: Sequence[tuple[File, int, int]]) -> list[bytes | OSError]:
    """Each range's stored bytes, or why they cannot be had. Remote ones are all requested at once."""
    remote = [(file, start, stop) for file, start, stop in ranges if not file.is_local]
    fetched: Iterator[bytes | OSError] = iter(())
    if remote:
        from distinput.formats.io.remote import fetch_all

        fetched = iter(fetch_all(remote))

    def read(file: File, start: int, stop: int) -> bytes | OSError:
        try:
            return local.read(file, start, stop) if file.is_local else next(fetched)
        except OSError as error:
            return error

    return [read(*each) for each in ranges]


class Listing(NamedTuple):
    files: tuple[File, ...]
    with_side_files: tuple[File, ...]  # such as a README, which checkpoints of formats 1 and 2 count


def find_files(files: Any, *options: Any, **keywords: Any) -> tuple[File, ...]:
    return list_files(files, *options, **keywords).files


def list_files(
    files: Any,
    compression: str | None = "infer",
    storage_options: dict[str, Any] | None = None,
    cache: DiskCache | None = None,
    source: str | None = None,
) -> Listing:
    """Resolve a path, glob, folder, URL or list of those. No match is a `FileNotFoundError`.

    `source`, such as "from_tar", tells its shards from the other files in their folder.
    """
    codec = compression.lower() if isinstance(compression, str) else compression
    if codec not in (None, "", "infer", *DECOMPRESSORS):
        raise ValueError(f"compression must be 'infer', None or one of {list(DECOMPRESSORS)}, not {codec!r}.")
    if not isinstance(storage_options, dict | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if not (entries := list(_entries(files))):
        raise NoFilesError("No files were given: the list is empty.")
    expansions = [names.expand_braces(entry) for entry in entries]
    matches = look_up([pattern for patterns in expansions for pattern in patterns], storage_options, cache)
    found, every = [], []
    for entry, patterns in zip(entries, expansions, strict=True):
        if missing := [pattern for pattern in patterns if not matches[pattern]]:
            patterns = [entry]  # Its braces may be part of a name.
            if entry in missing or not (literal := look_up(patterns, storage_options, cache))[entry]:
                raise NoFilesError(f"No files match {names.redact(missing[0])!r}.")
            matches |= literal
        for pattern in patterns:
            if not (shards := names.shards_among(matches[pattern], pattern, source)):
                raise NoFilesError(f"No files match {names.redact(pattern)!r}, but for documents.")
            urls = {match.url for match in shards}
            for match in matches[pattern]:
                every.append(
                    file_of(match, names.compression_of(match.url) if codec == "infer" else codec or None)
                )
                found += every[-1:] if match.url in urls else []
    return Listing(tuple(found), tuple(every))


def look_up(
    patterns: Sequence[str], storage_options: dict[str, Any] | None, cache: DiskCache | None
) -> dict[str, list[names.Match]]:
    """The sorted matches of each path, glob, folder or URL."""
    distinct = dict.fromkeys(patterns)
    matches = {pattern: local.match(pattern) for pattern in distinct if "://" not in pattern}
    if urls := [pattern for pattern in distinct if "://" in pattern]:
        from distinput.formats.io.remote import match_all

        matches |= zip(urls, match_all(urls, storage_options or {}, cache), strict=True)
    return {pattern: sorted(found, key=lambda match: match.url) for pattern, found in matches.items()}


def file_of(match: names.Match, compression: str | None = None) -> File:
    path = names.redact(match.url)
    secret_url = None if path == match.url else match.url
    return File(path, match.size, compression, match.depth, match.version, match.store, match.key, secret_url)


def _entries(files: Any) -> Iterator[str]:
    if isinstance(files, set | frozenset):
        files = sorted(files)
    for entry in files if isinstance(files, Iterable) and not isinstance(files, str | bytes) else [files]:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(f"files must be a path, a glob, a URL or a list of those, not {entry!r}.")
        yield str(os.fsdecode(entry)).removeprefix("file://")
