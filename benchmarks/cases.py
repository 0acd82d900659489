"""The sweep's cases: a pipeline, and a hand-written loop that gives the same values."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import loops
from benchmarks.digest import checksum, digest
from benchmarks.inputs import Inputs
from benchmarks.loops import BATCH, groups, shuffled, slices, stacked
from benchmarks.timing import Consumer
from benchmarks.workloads import CONTEXT, chunks, column_chunks, example_features, pad, read_lines, tokenize
from distinput import Dataset

# Rows in the large input: for work on whole arrays, on each row, and for slow work on each row.
MANY, SOME, FEW = 262_144, 65_536, 16_384
A_TENTH = [("i0", "<", 10_000)]


class Case(NamedTuple):
    rows: int
    pipeline: Callable[[Inputs], Dataset]
    by_hand: Callable[[Inputs], Iterable[Any]]
    digest: Consumer = digest


def vectors(x: Inputs) -> Dataset:
    return Dataset.from_tensor_slices(x.vectors)


def tokens(x: Inputs) -> Dataset:
    return Dataset.from_sequence(x.tokens)


def count_to(stop: int) -> Iterator[int]:
    yield from range(stop)


def double(value: Any) -> Any:
    return value * 2


def is_even(number: Any) -> Any:
    return number % 2 == 0


def flip(row: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return row[::-1] if rng.random() < 0.5 else row


def last_turn(chat: dict[str, Any]) -> str:
    return chat["messages"][-1]["content"]


def refuse_two(number: int) -> int:
    if number == 2:
        raise ValueError("A bad record.")
    return number


def run_of(length: int, start: int) -> Dataset:
    return Dataset.range(start, start + length)


def runs_of(length: int, x: Inputs) -> list[np.ndarray]:
    return [np.arange(start, start + length) for start in range(0, x.rows, length)]


def flat_mapped(length: int) -> Case:
    return Case(
        SOME,
        lambda x: Dataset.range(0, x.rows, length).flat_map(partial(run_of, length)).batch(BATCH),
        lambda x: slices(np.concatenate(runs_of(length, x))),
    )


def interleaved(length: int) -> Case:
    return Case(
        SOME,
        lambda x: Dataset.range(0, x.rows, length).interleave(partial(run_of, length), 4).batch(BATCH),
        lambda x: slices(
            np.concatenate([np.stack(runs, 1).ravel() for runs in chunks(runs_of(length, x), 4)])
        ),
    )


CASES = {
    # Shapes of data
    "MNIST, shuffled 32-row batches": Case(
        60_000,
        lambda x: Dataset.from_tensor_slices(x.mnist).shuffle().batch(32),
        lambda x: loops.shuffled_columns(x.mnist, 32),
    ),
    "5 MB rows, shuffled": Case(
        32,
        lambda x: Dataset.from_tensor_slices(x.huge_rows).shuffle().batch(4),
        lambda x: shuffled(x.huge_rows, 4),
    ),
    "200 columns, shuffled": Case(
        FEW,
        lambda x: Dataset.from_tensor_slices(x.wide).shuffle().batch(256),
        lambda x: loops.shuffled_columns(x.wide, 256),
    ),
    "strings, shuffled": Case(
        SOME,
        lambda x: Dataset.from_tensor_slices(x.strings).shuffle().batch(BATCH),
        lambda x: shuffled(x.strings),
    ),
    "tiny files": Case(
        10_000, lambda x: Dataset.from_text(x.tiny_files).batch(BATCH), lambda x: loops.lines(x.tiny_files)
    ),
    "three-step epochs": Case(
        3072,
        lambda x: vectors(x).shuffle().batch(-(-x.rows // 3)),
        lambda x: shuffled(x.vectors, -(-x.rows // 3)),
    ),
    # Sources
    "range": Case(MANY, lambda x: Dataset.range(x.rows).batch(BATCH), lambda x: slices(np.arange(x.rows))),
    "from_tensors": Case(
        SOME,
        lambda x: Dataset.from_tensors(x.vectors[0]).repeat(x.rows).batch(BATCH),
        lambda x: slices(np.tile(x.vectors[0], (x.rows, 1))),
    ),
    "from_tensor_slices": Case(MANY, lambda x: vectors(x).batch(BATCH), lambda x: slices(x.vectors)),
    "from_npy": Case(
        MANY,
        lambda x: Dataset.from_npy(x.npy).batch(BATCH),
        lambda x: map(np.array, slices(np.load(x.npy, mmap_mode="r"))),
    ),
    "from_sequence": Case(
        SOME,
        lambda x: Dataset.from_sequence(x.vectors).batch(BATCH),
        lambda x: stacked(x.vectors[row] for row in range(x.rows)),
    ),
    "from_generator": Case(
        SOME,
        lambda x: Dataset.from_generator(partial(count_to, x.rows)).batch(BATCH),
        lambda x: stacked(count_to(x.rows)),
    ),
    "list_files": Case(
        10_000,
        lambda x: Dataset.list_files(x.tiny_files).batch(BATCH),
        lambda x: stacked(x.tiny_files, object),
    ),
    "from_files": Case(
        10_000,
        lambda x: Dataset.from_files(x.tiny_files).batch(BATCH),
        lambda x: loops.whole_files(x.tiny_files),
    ),
    "from_tokens, shuffled": Case(
        FEW,
        lambda x: Dataset.from_tokens(x.token_files, CONTEXT, dtype="uint16").shuffle().batch(64),
        lambda x: loops.token_windows(x.token_files, 64),
    ),
    "from_text": Case(MANY, lambda x: Dataset.from_text(x.text).batch(BATCH), lambda x: loops.lines(x.text)),
    "from_text, gzip": Case(
        SOME,
        lambda x: Dataset.from_text(x.gzipped).batch(BATCH),
        lambda x: loops.lines(x.gzipped, loops.read_gzipped),
    ),
    "from_csv": Case(
        MANY,
        lambda x: Dataset.from_csv(x.csv).batch(BATCH),
        lambda x: loops.tables(x.csv, pyarrow.csv.read_csv),
    ),
    "from_jsonl": Case(
        SOME,
        lambda x: Dataset.from_jsonl(x.jsonl).batch(BATCH),
        lambda x: loops.tables(x.jsonl, pyarrow.json.read_json),
    ),
    "from_parquet": Case(
        MANY,
        lambda x: Dataset.from_parquet(x.parquet).batch(BATCH),
        lambda x: loops.tables(x.parquet, lambda path: pyarrow.parquet.ParquetFile(path).read()),
    ),
    "from_jsonl, chat turns": Case(
        FEW,
        lambda x: Dataset.from_jsonl(x.chats).map(last_turn).batch(BATCH),
        lambda x: stacked(map(last_turn, loops.json_lines(x.chats)), object),
    ),
    "from_parquet, filters": Case(
        MANY,
        lambda x: Dataset.from_parquet(x.parquet, filters=A_TENTH).batch(BATCH),
        lambda x: loops.tables(x.parquet, partial(pyarrow.parquet.read_table, filters=A_TENTH)),
    ),
    "from_tfrecord": Case(
        FEW,
        lambda x: Dataset.from_tfrecord(x.tfrecord).batch(BATCH),
        lambda x: stacked(loops.records(x.tfrecord), object),
    ),
    "from_tfrecord, features": Case(
        FEW,
        lambda x: Dataset.from_tfrecord(x.tfrecord, example_features()).batch(BATCH),
        lambda x: loops.examples(x.tfrecord),
    ),
    "from_tar": Case(
        4096, lambda x: Dataset.from_tar(x.tar).batch(BATCH), lambda x: loops.tar_samples(x.tar)
    ),
    "zip": Case(
        MANY,
        lambda x: Dataset.zip({"x": vectors(x), "y": Dataset.range(x.rows)}).batch(BATCH),
        lambda x: column_chunks({"x": x.vectors, "y": np.arange(x.rows)}, BATCH),
    ),
    "sample_from_datasets": Case(
        SOME,
        lambda x: Dataset.sample_from_datasets([vectors(x), vectors(x)]).batch(BATCH),
        lambda x: loops.mixed(x.vectors, x.vectors),
    ),
    "sample_from_datasets, by size": Case(
        FEW,
        lambda x: Dataset.sample_from_datasets({"a": tokens(x), "b": tokens(x)}, size=len).padded_batch(
            BATCH
        ),
        lambda x: map(pad, groups(loops.balanced(x.tokens, x.tokens))),
    ),
    # Functions
    "map": Case(
        FEW, lambda x: vectors(x).map(double).batch(BATCH), lambda x: stacked(map(double, x.vectors))
    ),
    "map, vectorized": Case(
        MANY,
        lambda x: vectors(x).map(double, vectorized=True).batch(BATCH),
        lambda x: map(double, slices(x.vectors)),
    ),
    "map, two threads": Case(
        FEW, lambda x: vectors(x).map(double, 2).batch(BATCH), lambda x: loops.threaded(double, x.vectors, 2)
    ),
    "map, after batch": Case(
        MANY, lambda x: vectors(x).batch(BATCH).map(double), lambda x: map(double, slices(x.vectors))
    ),
    "random_map": Case(
        FEW,
        lambda x: vectors(x).random_map(flip).batch(BATCH),
        lambda x: stacked(map(partial(flip, rng=x.rng), x.vectors)),
    ),
    "filter": Case(
        SOME,
        lambda x: Dataset.range(x.rows).filter(is_even).batch(BATCH),
        lambda x: stacked(filter(is_even, x.numbers)),
    ),
    "filter, vectorized": Case(
        MANY,
        lambda x: Dataset.range(x.rows).filter(is_even, vectorized=True).batch(BATCH),
        lambda x: slices(x.numbers[is_even(x.numbers)]),
    ),
    "flat_map": flat_mapped(256),
    "flat_map, 8 rows each": flat_mapped(8),
    "interleave": interleaved(256),
    "interleave, 8 rows each": interleaved(8),
    "ignore_errors": Case(
        SOME,
        lambda x: Dataset.range(x.rows).map(refuse_two).ignore_errors().batch(BATCH),
        lambda x: stacked(loops.surviving(refuse_two, x.numbers)),
    ),
    # Order
    "shuffle": Case(MANY, lambda x: vectors(x).shuffle().batch(BATCH), lambda x: shuffled(x.vectors)),
    "shuffle, windows": Case(
        MANY,
        lambda x: vectors(x).shuffle(4096).batch(BATCH),
        lambda x: (batch for window in chunks(x.vectors, 4096) for batch in shuffled(window)),
    ),
    "shuffle, files": Case(
        MANY,
        lambda x: Dataset.from_text(x.text).shuffle(SOME).batch(BATCH),
        lambda x: (batch for path in x.text for batch in shuffled(np.array(read_lines(path), object))),
    ),
    "repeat": Case(
        SOME,
        lambda x: vectors(x).repeat(3).batch(BATCH),
        lambda x: (batch for _ in range(3) for batch in slices(x.vectors)),
    ),
    "take": Case(
        MANY, lambda x: vectors(x).take(x.rows // 2).batch(BATCH), lambda x: slices(x.vectors[: x.rows // 2])
    ),
    "skip": Case(
        MANY, lambda x: vectors(x).skip(x.rows // 2).batch(BATCH), lambda x: slices(x.vectors[x.rows // 2 :])
    ),
    "shard": Case(
        MANY, lambda x: vectors(x).shard(4, 1).batch(BATCH), lambda x: slices(x.vectors[1::4].copy())
    ),
    "concatenate": Case(
        SOME,
        lambda x: vectors(x).concatenate(vectors(x)).batch(BATCH),
        lambda x: (batch for part in (x.vectors, x.vectors) for batch in slices(part)),
    ),
    "enumerate": Case(
        MANY,
        lambda x: vectors(x).enumerate().batch(BATCH),
        lambda x: zip(slices(np.arange(x.rows)), slices(x.vectors), strict=True),
    ),
    # The first pass is the warm-up, so the loop by hand has only to slice what it kept.
    "cache": Case(SOME, lambda x: vectors(x).map(np.copy).cache().batch(BATCH), lambda x: slices(x.vectors)),
    "prefetch": Case(
        MANY, lambda x: vectors(x).shuffle().batch(BATCH).prefetch(2), lambda x: shuffled(x.vectors)
    ),
    # Grouping
    "batch, collate_fn": Case(
        SOME, lambda x: tokens(x).batch(BATCH, collate_fn=pad), lambda x: map(pad, slices(x.tokens))
    ),
    "batch_by_size": Case(
        SOME, lambda x: tokens(x).batch_by_size(len, 8192), lambda x: loops.within_budget(x.tokens, 8192)
    ),
    "padded_batch": Case(
        FEW,
        lambda x: Dataset.from_tensor_slices(x.strings).map(tokenize).padded_batch(BATCH),
        lambda x: map(pad, groups(map(tokenize, x.strings))),
    ),
    "ragged_batch": Case(
        SOME, lambda x: tokens(x).ragged_batch(BATCH), lambda x: map(loops.ragged, slices(x.tokens))
    ),
    "unbatch": Case(
        SOME,
        lambda x: Dataset.from_tensor_slices(x.vectors.reshape(-1, 4, 4)).unbatch().batch(BATCH),
        lambda x: slices(x.vectors.reshape(-1, 4)),
    ),
    "rebatch": Case(MANY, lambda x: vectors(x).batch(100).rebatch(BATCH), lambda x: slices(x.vectors)),
    "window": Case(
        MANY,
        lambda x: Dataset.range(x.rows).window(4, 2, drop_remainder=True).batch(BATCH),
        lambda x: map(np.array, slices(sliding_window_view(x.numbers, 4)[::2])),
    ),
    "bucket_by_sequence_length": Case(
        SOME,
        lambda x: tokens(x).bucket_by_sequence_length(len, [32, 64], [BATCH] * 3),
        lambda x: loops.bucketed(x.tokens, [32, 64]),
    ),
    "pack": Case(
        SOME,
        lambda x: tokens(x).pack(512).batch(64),
        lambda x: loops.packed(x.tokens, 512, 64),
        lambda batch: checksum(batch["values"]),
    ),
    "pack, whole examples": Case(
        FEW,
        lambda x: Dataset.from_sequence(x.labelled_tokens).pack(512, split=False).batch(64),
        lambda x: loops.packed_whole(x.labelled_tokens, 512, 64),
        lambda batch: checksum(batch["ids"]) + checksum(batch["labels"]),
    ),
}
