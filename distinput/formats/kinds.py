"""Telling what a file is, when it is not what its source reads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from distinput.errors import DataError
from distinput.formats.base import BadRecord, Misread
from distinput.formats.io.files import File
from distinput.formats.io.streams import read_until_failure

LFS_POINTER = "a Git LFS pointer, not the data. Fetch that with `git lfs pull`"
TAR = "a tar archive. Read it with from_tar, or unpack it"
PARQUET = "Parquet. Read it with from_parquet"
_HEAD_BYTES = 512
_POINTER_SIZES = range(126, 140)
_MARKS = {
    LFS_POINTER: re.compile(rb"version https://git-lfs\.github\.com/spec/"),
    TAR: re.compile(rb"(?s).{257}ustar(  )?\0"),
    PARQUET: re.compile(rb"PAR1\x15"),
    "a zip archive or a workbook. Unpack it, or save it as text": re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    "compressed with gzip. Pass compression='gzip'": re.compile(rb"\x1f\x8b\x08"),
    "compressed with zstd. Pass compression='zstd'": re.compile(rb"\x28\xb5\x2f\xfd"),
}


def is_lfs_pointer(head: bytes) -> bool:
    return bool(_MARKS[LFS_POINTER].match(head))


def check_no_pointer(source: str, files: Sequence[File]) -> None:
    """For files that may hold anything. It reads one at most: the first that has a pointer's size."""
    file = next((file for file in files if file.size in _POINTER_SIZES), None)
    with suppress(OSError):  # the reader meets it too, and reports it
        if file and is_lfs_pointer(file.read(0, file.size)):
            raise DataError(f"{source}: {file.path}: The file is {LFS_POINTER}.", file=file.path)


def check_kind(head: bytes, expected: str | None = None) -> None:
    """Raise if a file that begins with `head` is of a known kind other than `expected`."""
    kind = next((kind for kind, mark in _MARKS.items() if mark.match(head)), expected)
    if kind != expected:
        raise Misread(0, f"The file is {kind}.")


def check_file(file: File, expected: str | None = None) -> None:
    head = _head(file)
    # A pointer has the name of the file that it stands for, suffix and all.
    if not head and file.compression and is_lfs_pointer(stored := file.read(0, _HEAD_BYTES)):
        head = stored
    check_kind(head, expected)


@contextmanager
def naming_other_kinds(file: File, expected: str | None = None) -> Iterator[None]:
    """A file that fails at its first record may be of another kind, which is then the better cause."""
    try:
        yield
    except BadRecord as error:
        if error.position == 0:
            check_file(file, expected)
        raise


def _head(file: File) -> bytes:
    with file.open() as stream:
        return read_until_failure(stream, _HEAD_BYTES)[0]
