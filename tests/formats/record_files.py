"""Writing TFRecord and tar files, and reading them back as workers do."""

import io
import struct
import tarfile
from itertools import pairwise

import google_crc32c

from distinput.formats.base import BadRecord
from distinput.formats.io.files import File, find_files


def checksummed(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def frames(payloads):
    return b"".join(checksummed(struct.pack("<Q", len(data))) + checksummed(data) for data in payloads)


def tar_of(members, format=tarfile.PAX_FORMAT):
    """Each member is a name and either its bytes or the fields of its `TarInfo`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            fields, data = (content, b"") if isinstance(content, dict) else ({"size": len(content)}, content)
            for field, value in fields.items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def save(path, data) -> File:
    path.write_bytes(data)
    return find_files(path)[0]


def read(format, file, start=0, stop=None):
    """The good records and the skipped causes by position, and the error that ended the read, if any."""
    good, skipped = {}, {}
    try:
        for block in format.read(file, start, stop):
            if isinstance(block, BadRecord):
                skipped[block.position] = block.cause
                continue
            rows = block.data
            if isinstance(rows, dict):
                rows = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
            assert len(rows)
            good.update(zip(block.positions.tolist(), rows, strict=True))
    except BadRecord as error:
        return good, skipped, error
    return good, skipped, None


def read_clean(format, file, start=0, stop=None):
    good, skipped, error = read(format, file, start, stop)
    assert (skipped, error) == ({}, None)
    return list(good.items())


def read_values(format, file):
    return [value for _, value in read_clean(format, file)]


def ranges(format, file, cuts):
    boundaries = [format.align(file, byte) for byte in [0, *sorted(cuts), file.size]]
    assert boundaries == sorted(boundaries)
    return list(pairwise(boundaries))


def read_cut(format, file, cuts):
    return [pair for span in ranges(format, file, cuts) for pair in read_clean(format, file, *span)]


def even_cuts(file, parts):
    return [file.size * part // parts for part in range(1, parts)]


def flip(data, index, bits=0xFF):
    return data[:index] + bytes([data[index] ^ bits]) + data[index + 1 :]
