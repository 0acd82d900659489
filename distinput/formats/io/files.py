"""Finding files and opening them: local ones directly, the rest through fsspec."""

import glob
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from distinput.formats.io.streams import DECOMPRESSORS, DecodedStream, RemoteStream, retried

_BUFFER_BYTES = 1 << 14
_COMPRESSION_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".zlib": "zlib",
    ".zz": "zlib",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
}
# Markers go by name, since data may begin with an underscore too, as a camera's _DSC0001.JPG does.
_NOT_DATA = re.compile(
    r"(^|/)(\.[^/]*|_SUCCESS|_(common_|spark_)?metadata|_(started|committed)_[^/]*|_temporary"
    r"|[^/]*_\$folder\$|__MACOSX|Thumbs\.db|desktop\.ini)(/|$)"
)
_WILDCARD = re.compile(r"[*?\[]")


class NoFilesError(FileNotFoundError, ValueError):
    """A `files` argument matches nothing."""


@dataclass(frozen=True)
class File:
    path: str  # absolute if local, else a URL
    size: int  # as stored
    compression: str | None = None
    storage_options: dict[str, Any] | None = field(default=None, hash=False, repr=False)  # may hold secrets
    depth: int = field(default=0, compare=False)  # folders between it and the folder or glob that found it

    @property
    def is_local(self) -> bool:
        return "://" not in self.path

    def expect(self, ranges: Iterable[tuple[int, int | None]]) -> object:
        """Begin to fetch these ranges of the stored bytes, for as long as the result is held."""
        return None

    def open(self) -> IO[bytes]:
        """The decompressed bytes, buffered, and seekable forward. A passing read error is retried."""
        raw: io.RawIOBase
        if self.is_local:
            raw = io.FileIO(self.path)
        else:
            raw = RemoteStream(*_filesystem(self.path, self.storage_options), self.size)
        stored = io.BufferedReader(raw, _BUFFER_BYTES)
        if self.compression and self.size:
            return io.BufferedReader(DecodedStream(stored, DECOMPRESSORS[self.compression]), _BUFFER_BYTES)
        return stored


def find_files(
    files: Any, compression: str | None = "infer", storage_options: dict[str, Any] | None = None
) -> tuple[File, ...]:
    """Resolve a path, glob, folder, URL or list of those. No match is a `FileNotFoundError`."""
    codec = compression.lower() if isinstance(compression, str) else compression
    if codec not in (None, "", "infer", *DECOMPRESSORS):
        raise ValueError(f"compression must be 'infer', None or one of {list(DECOMPRESSORS)}, not {codec!r}.")
    if not isinstance(storage_options, dict | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    found = []
    for pattern in _patterns(files):
        is_url = "://" in pattern
        matches = sorted(_match_url(pattern, storage_options) if is_url else _match_local(pattern))
        if not matches:
            raise NoFilesError(f"No files match {pattern!r}.")
        for path, size, depth in matches:
            chosen = _compression_of(path) if codec == "infer" else codec or None
            found.append(File(path, size, chosen, storage_options, depth))
    if not found:
        raise NoFilesError("No files were given: the list is empty.")
    return tuple(found)


def _patterns(files: Any) -> Iterator[str]:
    if isinstance(files, set | frozenset):
        files = sorted(files)
    for entry in files if isinstance(files, Iterable) and not isinstance(files, str | bytes) else [files]:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(f"files must be a path, a glob, a URL or a list of those, not {entry!r}.")
        yield str(os.fsdecode(entry)).removeprefix("file://")


def _compression_of(path: str) -> str | None:
    name = path.partition("?")[0] if path.startswith("http") else path
    return _COMPRESSION_BY_SUFFIX.get(name[name.rfind(".") :].lower())


def _match_local(pattern: str) -> Iterable[tuple[str, int, int]]:
    """The path, size and depth of each match. A name that exists is taken as written, not as a glob."""
    path = os.path.expanduser(pattern)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        names = [name for name in glob.glob(path, recursive=True) if not os.path.isdir(name)]
        root = _fixed_folder(path)
    else:
        if stat.S_ISREG(status.st_mode):
            return [(os.path.abspath(path), status.st_size, 0)]
        if not stat.S_ISDIR(status.st_mode):
            raise ValueError(f"{pattern!r} is not a regular file, so it cannot be read once for each epoch.")
        root = os.path.join(path, "")
        walk = os.walk(root, onerror=_raise, followlinks=True)
        names = [os.path.join(folder, name) for folder, _, names in walk for name in names]
    return {
        (os.path.abspath(name), os.path.getsize(name), depth)
        for name, depth in _data_files(names, root, path)
    }


def _match_url(url: str, storage_options: dict[str, Any] | None) -> Iterable[tuple[str, int, int]]:
    filesystem, path = _filesystem(url, storage_options)
    filesystem.invalidate_cache()
    try:
        info = retried(lambda: filesystem.info(path))
    except FileNotFoundError:
        root, entries = _fixed_folder(path), retried(lambda: filesystem.glob(path, detail=True))
    else:
        if info["type"] != "directory":
            return [(url, _size_in(info), 0)]
        root, entries = path.rstrip("/") + "/", retried(lambda: filesystem.find(path, detail=True))
    # What surrounds the path, such as a host or the other links of a chained URL, is kept.
    at = url.find(path.lstrip("/"), 0 if "://" in path else url.index("://") + 3)
    before, after = url[:at], url[at + len(path.lstrip("/")) :].lstrip("/")
    names = [name for name, info in entries.items() if info["type"] != "directory" and name[-1] != "/"]
    return [
        (
            before + name.lstrip("/") + after if at >= 0 else filesystem.unstrip_protocol(name),
            _size_in(entries[name]),
            depth,
        )
        for name, depth in _data_files(names, root, path)
    ]


def _data_files(names: Iterable[str], root: str, pattern: str) -> Iterator[tuple[str, int]]:
    """Each name with its depth below `root`, less hidden files and markers that were not asked for."""
    asked_for = _NOT_DATA.search(pattern[len(root) :])
    for name in names:
        below = name[len(root) :].lstrip("/")
        if asked_for or not _NOT_DATA.search(below):
            yield name, below.count("/")


def _fixed_folder(pattern: str) -> str:
    fixed = _WILDCARD.split(pattern, maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]


def _size_in(info: dict[str, Any]) -> int:
    if info.get("size") is None:
        raise ValueError(f"The server does not give the size of {info['name']}. Download it first.")
    return int(info["size"])


def _filesystem(url: str, storage_options: dict[str, Any] | None) -> tuple[Any, str]:
    import fsspec  # a slow import, which local files do without

    return fsspec.url_to_fs(url, **storage_options or {})


def _raise(error: OSError) -> None:
    raise error
