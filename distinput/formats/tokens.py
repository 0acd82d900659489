"""Flat files of tokens: raw, `.npy`, or Megatron's `.bin` with its `.idx`."""

import io
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy

from distinput.errors import DataError
from distinput.formats.io.files import File, file_of, look_up, read_all
from distinput.formats.io.names import compression_of, name_of
from distinput.formats.kinds import LFS_POINTER, is_lfs_pointer

_HEAD_BYTES = 4096
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


@dataclass(frozen=True, eq=False)
class TokenFile:
    file: File
    dtype: np.dtype
    offset: int  # of the first token, in bytes
    count: int


def token_files(files: Sequence[File], dtype: Any) -> list[TokenFile]:
    """Reads headers only. `dtype` is that of raw files, and the others must agree with it."""
    given = None if dtype is None else np.dtype(dtype)
    if given is not None and given.kind not in "iu":
        raise ValueError(f"dtype must be an integer type, not {given}.")
    indexes = _indexes(files)
    # A raw file has no header, but one this small may stand in for the real file.
    headed = [file for file in files if _is_npy(file) or file.size < _HEAD_BYTES] + list(indexes.values())
    heads = dict(zip(headed, _read([(file, 0, min(file.size, _HEAD_BYTES)) for file in headed]), strict=True))
    found = []
    for file in files:
        try:
            index = heads[indexes[file]] if file in indexes else b""
            found.append(_token_file(file, heads.get(file, b""), index, given))
        except ValueError as error:
            raise _refusal(file, error) from None
    _check_ends(
        [(each, indexes[each.file], heads[indexes[each.file]]) for each in found if each.file in indexes]
    )
    return found


def _token_file(file: File, head: bytes, index: bytes, given: np.dtype | None) -> TokenFile:
    if is_lfs_pointer(head):
        raise ValueError(f"The file is {LFS_POINTER}.")
    if name_of(file.path).endswith(".idx"):
        raise ValueError("This is an index. Name the .bin beside it.")
    if compression_of(file.url):
        raise ValueError("A compressed file cannot be read at random. Decompress it first.")
    offset, count = 0, None
    if head.startswith(npy.MAGIC_PREFIX):
        stream = io.BytesIO(head)
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, is_by_column, dtype = read_header(stream)
        offset, count = stream.tell(), math.prod(shape)
        if is_by_column and count not in shape:
            raise ValueError("The array is stored by column. Save np.ascontiguousarray of it.")
    elif index.startswith(_INDEX_MAGIC) and len(index) >= _INDEX_HEADER.size:
        dtype = np.dtype(_INDEX_TYPES.get(_INDEX_HEADER.unpack_from(index)[2], float))
    elif given is None:
        raise ValueError("The file has no header and no Megatron .idx to give its type. Pass dtype=.")
    else:
        dtype = given
    if dtype.kind not in "iu":
        raise ValueError(f"Tokens are integers, but the file holds {dtype}.")
    if given is not None and given.name != dtype.name:
        raise ValueError(f"The file holds {dtype}, not {given}. Leave dtype out.")
    stored, rest = divmod(file.size - offset, dtype.itemsize)
    if count is None and rest:
        raise ValueError(
            f"{file.size} bytes are no whole number of {dtype}: it is cut short, or of another type."
        )
    if count is not None and stored < count:
        raise ValueError(f"The file is truncated: it holds {stored} of its {count} tokens.")
    return TokenFile(file, dtype, offset, stored if count is None else count)


def _indexes(files: Sequence[File]) -> dict[File, File]:
    """The `.idx` beside each `.bin` that has one. A signature is good for no other file."""
    urls = {
        file: file.path.replace(name, name.removesuffix(".bin") + ".idx")
        for file in files
        if (name := name_of(file.path)).endswith(".bin") and not file.secret_url
    }
    indexes: dict[File, File] = {}
    for store in {file.store for file in urls}:
        wanted = {file: url for file, url in urls.items() if file.store is store}
        try:
            matches = look_up(
                list(wanted.values()), *((store.options, store.cache) if store else (None, None))
            )
        except PermissionError:  # how S3 says "no such file" to those who may not list
            continue
        indexes |= {file: file_of(matches[url][0]) for file, url in wanted.items() if matches[url]}
    return indexes


def _check_ends(indexed: list[tuple[TokenFile, File, bytes]]) -> None:
    """An index holds each sequence's length, then where each begins. The last must end with the file."""
    checked, ranges = [], []
    for tokens, index, head in indexed:
        is_megatron = head.startswith(_INDEX_MAGIC) and len(head) >= _INDEX_HEADER.size
        if is_megatron and (sequences := _INDEX_HEADER.unpack_from(head)[3]):
            lengths_end, starts_end = (_INDEX_HEADER.size + width * sequences for width in (4, 12))
            if starts_end > index.size:
                raise _refusal(index, "The index is truncated.")
            checked.append(tokens)
            ranges += [(index, lengths_end - 4, lengths_end), (index, starts_end - 8, starts_end)]
    numbers = [int.from_bytes(data, "little") for data in _read(ranges)]
    for tokens, length, start in zip(checked, numbers[::2], numbers[1::2], strict=True):
        if (end := start + length * tokens.dtype.itemsize) != tokens.file.size:
            raise _refusal(tokens.file, f"It has {tokens.file.size} bytes, but its .idx describes {end}.")


def _is_npy(file: File) -> bool:
    return name_of(file.path).lower().endswith(".npy")


def _read(ranges: list[tuple[File, int, int]]) -> list[bytes]:
    found = []
    for (file, _, _), data in zip(ranges, read_all(ranges), strict=True):
        if isinstance(data, OSError):
            raise _refusal(file, data) from data
        found.append(data)
    return found


def _refusal(file: File, cause: object) -> DataError:
    return DataError(f"from_tokens: {file.path}: {cause}", "from_tokens", file=file.path)
