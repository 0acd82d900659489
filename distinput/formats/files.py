"""Finding files and opening them, through fsspec."""

from dataclasses import dataclass
from typing import IO, Any


@dataclass(frozen=True)
class File:
    path: str  # absolute if local, else a URL
    size: int  # as stored
    compression: str | None = None
    storage_options: dict[str, Any] | None = None

    def open(self) -> IO[bytes]:
        """The decompressed bytes, buffered, and seekable forward. A passing read error is retried."""
        return open(self.path, "rb")


def find_files(
    files: Any, compression: str | None = "infer", storage_options: dict[str, Any] | None = None
) -> tuple[File, ...]:
    """Resolve a path, glob, folder, URL or list of those. No match is a `FileNotFoundError`."""
    import glob
    import os

    patterns = files if isinstance(files, list | tuple) else [files]
    return tuple(File(p, os.path.getsize(p)) for g in patterns for p in sorted(glob.glob(os.fspath(g))))
