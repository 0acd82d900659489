"""The sweep's hand-written loops that do not fit in a line."""

import gzip
import json
import tarfile
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.records import Example, read_records
from benchmarks.workloads import CONTEXT, chunks, column_chunks, pad, read_lines, read_member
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


def json_lines(paths: Sequence[str]) -> Iterator[Any]:
    return (json.loads(line) for path in paths for line in read_lines(path))


def whole_files(paths: Sequence[str]) -> Batches:
    for group in groups(paths):
        yield {
            "path": np.array(group, object),
            "bytes": np.array([Path(p).read_bytes() for p in group], object),
        }


def token_windows(paths: Sequence[str], size: int) -> Batches:
    files = [np.memmap(path, np.uint16, "r").reshape(-1, CONTEXT).view(np.ndarray) for path in paths]
    for rows in chunks(np.random.default_rng().permutation(sum(map(len, files))).tolist(), size):
        yield np.array([files[row % len(files)][row // len(files)] for row in rows])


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


def balanced(*sources: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The next row always comes from the source that has given the fewest tokens."""
    given = dict.fromkeys(map(iter, sources), 0)
    while given:
        source = min(given, key=given.__getitem__)
        if (row := next(source, None)) is None:
            del given[source]
        else:
            given[source] += len(row)
            yield row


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


def within_budget(rows: Sequence[np.ndarray], max_total: int) -> Batches:
    for window in slices(rows):
        batch: list[np.ndarray] = []
        for row in sorted(window, key=len):
            if (len(batch) + 1) * len(row) > max_total:
                yield pad(batch)
                batch = []
            batch.append(row)
        yield pad(batch)


def packed_whole(examples: Sequence[dict[str, np.ndarray]], length: int, size: int) -> Batches:
    """Best fit, longest first. It leaves out the segment ids and the positions."""
    packs: list[list[dict[str, np.ndarray]]] = []
    for window in slices(examples):
        rooms: list[tuple[int, int]] = []  # free tokens and the pack's number, in order
        for example in sorted(window, key=lambda example: -len(example["ids"])):
            if (at := bisect_right(rooms, (len(example["ids"]), -1))) == len(rooms):
                rooms.append((length, len(packs)))
                packs.append([])
            room, number = rooms.pop(at)
            packs[number].append(example)
            insort(rooms, (room - len(example["ids"]), number))
    for group in chunks(packs, size):
        yield {
            key: pad([np.concatenate([each[key] for each in pack]) for pack in group]) for key in examples[0]
        }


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
