"""The sweep's hand-written loops that do not fit in a line."""

import gzip
import tarfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.records import Example, read_records
from benchmarks.workloads import chunks, column_chunks, pad, read_lines, read_member
from distinput import Ragged

BATCH = 1024

Batches = Iterator[Any]


def slices(array: Any) -> Batches:
    return chunks(array, BATCH)


def groups(items: Iterable[Any]) -> Iterator[list[Any]]:
    iterator = iter(items)
    while group := list(islice(iterator, BATCH)):
        yield group


def stacked(items: Iterable[Any], dtype: Any = None) -> Batches:
    return (np.array(group, dtype) for group in groups(items))


def shuffled(array: np.ndarray, size: int = BATCH) -> Batches:
    return (array[rows] for rows in chunks(np.random.default_rng().permutation(len(array)), size))


def shuffled_columns(columns: dict[str, np.ndarray], size: int) -> Batches:
    for rows in chunks(np.random.default_rng().permutation(len(next(iter(columns.values())))), size):
        yield {name: column[rows] for name, column in columns.items()}


def lines(paths: Sequence[str], read: Callable[[str], list[str]] = read_lines) -> Batches:
    return slices(np.array([line for path in paths for line in read(path)], object))


def read_gzipped(path: str) -> list[str]:
    return gzip.decompress(Path(path).read_bytes()).decode().split("\n")[:-1]


def tables(paths: Sequence[str], read: Callable[[str], Any]) -> Batches:
    for table in map(read, paths):
        yield from column_chunks({name: table[name].to_numpy() for name in table.column_names}, BATCH)


def records(paths: Sequence[str]) -> Iterator[bytes]:
    return (record for path in paths for record in read_records(path))


def examples(paths: Sequence[str]) -> Batches:
    for group in groups(records(paths)):
        rows = [Example.FromString(record).features.feature for record in group]
        yield {
            "dense": np.array([row["dense"].float_list.value[:] for row in rows], np.float32),
            "ids": np.array([row["ids"].int64_list.value[:] for row in rows]),
            "label": np.array([row["label"].int64_list.value[0] for row in rows]),
        }


def tar_samples(paths: Sequence[str]) -> Batches:
    for path in paths:
        with tarfile.open(path) as tar:
            for members in groups(tar):
                yield {
                    "__key__": np.array([member.name.partition(".")[0] for member in members], object),
                    "bin": np.array([read_member(tar, member) for member in members], object),
                }


def threaded(fn: Callable[[Any], Any], items: Any, threads: int) -> Batches:
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda rows: np.array([fn(row) for row in rows]), slices(items))


def surviving(fn: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    iterator = iter(items)
    while True:
        with suppress(ValueError):
            yield from map(fn, iterator)
            return


def mixed(first: np.ndarray, second: np.ndarray) -> Batches:
    from_first = np.random.default_rng().permutation(len(first) + len(second)) < len(first)
    both = np.empty((len(from_first), *first.shape[1:]), first.dtype)
    both[from_first], both[~from_first] = first, second
    return slices(both)


def ragged(rows: Sequence[np.ndarray]) -> Ragged:
    return Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))


def bucketed(rows: Iterable[np.ndarray], boundaries: Sequence[int]) -> Batches:
    buckets = defaultdict(list)
    for row in rows:
        bucket = bisect_right(boundaries, len(row))
        buckets[bucket].append(row)
        if len(buckets[bucket]) == BATCH:
            yield pad(buckets.pop(bucket))
    yield from map(pad, buckets.values())


def packed(rows: Sequence[np.ndarray], length: int, size: int) -> Batches:
    documents = ragged(rows)
    count = len(documents.values)
    opens = np.zeros(count + -count % length, bool)
    opens[documents.offsets[:-1]] = opens[::length] = True
    starts = np.flatnonzero(opens)
    flat = {
        "values": np.pad(documents.values, (0, len(opens) - count)),
        "segment_ids": opens.reshape(-1, length).cumsum(1, np.int32).ravel(),
        "positions": (np.arange(len(opens)) - starts.repeat(np.diff(starts, append=len(opens)))).astype("i4"),
    }
    flat["segment_ids"][count:] = flat["positions"][count:] = 0
    return column_chunks({name: column.reshape(-1, length) for name, column in flat.items()}, size)
