"""Reading through a `Format` as workers do, for the tests of text and tables."""

import pickle
import tempfile
import uuid
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import settings

from distinput.formats.base import BadRecord, Lines
from distinput.formats.io.files import find_files
from distinput.formats.lines import LineFormat
from distinput.nest import map_leaves, unzip

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@contextmanager
def saved(content, name="data"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        yield path


@contextmanager
def blocks_of(size):
    """Make the readers of lines take tiny blocks, so that records straddle them."""
    chunks = LineFormat._chunks

    def tiny(self, *args, block_bytes=None):
        return chunks(self, *args, block_bytes=size)

    with mock.patch.object(LineFormat, "_chunks", tiny):
        yield


def prepared(form, files):
    found = find_files(files)
    form.prepare(found)
    return pickle.loads(pickle.dumps(form)), found


def plain(value):
    if isinstance(value, np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return "NaN" if value != value else value


def rows_of(block):
    return list(block.data) if isinstance(block.data, list | Lines) else unzip(iter, block.data)


def records(form, file, start=0, stop=None):
    """`(position, value)` pairs, in which a bad record that was stepped over is its `BadRecord`."""
    for block in form.read(file, start, stop):
        if isinstance(block, BadRecord):
            yield block.position, block
        else:
            rows = rows_of(block)
            yield from zip(block.positions.tolist(), (map_leaves(plain, row) for row in rows), strict=True)


def values(form, files):
    form, found = prepared(form, files)
    return [value for file in found for _, value in records(form, file)]


def values_in(form, content):
    with saved(content) as path:
        return values(form, path)


def comparable(pairs):
    return [(position, str(value) if isinstance(value, BadRecord) else value) for position, value in pairs]


def check_cuts(form, file, cuts):
    """Any cutting, and any resumption, gives what one pass gives. Returns that."""
    whole = comparable(records(form, file))
    bounds = [form.align(file, byte) for byte in [0, *sorted(cuts), file.size]]
    assert bounds == sorted(bounds)
    parts = [pair for start, stop in pairwise(bounds) for pair in records(form, file, start, stop)]
    assert comparable(parts) == whole
    if whole:
        middle = len(whole) // 2
        assert comparable(records(form, file, whole[middle][0])) == whole[middle:]
    return [value for _, value in whole]


def quarters(form, content):
    """For each of four workers on one remote file: its records, and the share of the bytes it fetched."""
    path = f"/{uuid.uuid4()}"
    MemoryFileSystem().pipe(path, content)
    form, (file,) = prepared(form, f"memory://{path}")
    fetched = []

    def fetch(self, path, start, end):
        fetched.append(end - start)
        return content[start:end]

    counts, shares = [], []
    with mock.patch.object(MemoryFileSystem, "cat_file", fetch):
        for worker in range(4):
            fetched.clear()
            start, stop = (form.guess(file, file.size * part // 4) for part in (worker, worker + 1))
            counts.append(sum(len(block.positions) for block in form.read(file, start, stop)))
            shares.append(sum(fetched) / file.size)
    MemoryFileSystem().rm(path)
    return counts, shares


def damaged(content, random):
    data = bytearray(content)
    for _ in range(random.randint(1, 4)):
        at = random.randrange(len(data))
        data[at : at + random.randint(0, 2)] = random.choice([random.randbytes(1), b'"', b"\n", b"\0", b"}"])
    return bytes(data)
