"""Block sizes follow the clock. Here they follow a seed instead, and are tiny."""

import random
from contextlib import contextmanager
from unittest import mock

from pipelines import plain

import distinput as di
from distinput.formats.lines import LineFormat
from distinput.pipeline.core import cursor
from distinput.pipeline.ops import file_reader


@contextmanager
def odd_blocks(seed):
    chance = random.Random(seed)
    chunks, ready = LineFormat._chunks, cursor.Cursor.ready
    most = chance.choice([1, 3, 10, 1000])

    def count(self, multiple=1):
        # Workers must cut the same tasks, so each pace has a sequence of its own.
        return multiple * vars(self).setdefault("chance", random.Random(seed)).randint(1, most)

    def tiny_chunks(self, *arguments, block_bytes=None):
        return chunks(self, *arguments, block_bytes=chance.randint(1, 5 * most))

    def some_ready(self, limit=chance.choice([2, 7, 1000])):  # noqa: B008
        return ready(self, limit)

    with (
        mock.patch.object(cursor.Pace, "count", count),
        mock.patch.object(cursor.Cursor, "ready", some_ready),
        mock.patch.object(cursor, "_SMALL_BLOCK_ROWS", chance.choice([1, 4, 1024])),
        mock.patch.object(cursor, "_MERGED_ROWS", chance.choice([4, 4096])),
        mock.patch.object(cursor, "_MERGE_SECONDS", 60),
        mock.patch.object(file_reader, "_RANGE_BYTES", chance.choice([7, 40, 1000])),
        mock.patch.object(LineFormat, "_chunks", tiny_chunks),
    ):
        yield


@contextmanager
def one_row_blocks():
    with (
        mock.patch.object(cursor.Pace, "count", lambda self, multiple=1: 1),
        mock.patch.object(cursor, "_MERGE_SECONDS", 0),
    ):
        yield


def outcomes(iterator):
    """Each element as plain data, or the first line of the error raised in its place."""
    while True:
        try:
            yield plain(next(iterator))
        except di.DataError as error:
            yield str(error).splitlines()[0]
        except StopIteration:
            return
