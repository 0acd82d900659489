"""Random pipelines as plain data, for property tests.

A recipe is a list of steps `(name, *arguments)`, a source first. Elements are int64 numbers until the
steps that batch them. Every pipeline is finite, and raises nothing.

Unseeded steps draw new seeds in each `build`, so compare like with like: one built dataset, one epoch.
"""

import gzip
import hashlib
import os
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from file_formats import FORMATS
from hypothesis import strategies as st

import distinput as di

D = di.Dataset
FILE_STRIDE = 1000  # Line `i` of file `f` holds the number `f * FILE_STRIDE + i`.


def affine(x):
    return x * 3 + 1


def same(x):
    return x


def not_multiple(modulus, x):
    return x % modulus != 0


def fail_on_multiple(modulus, x):
    if x % modulus == 0:
        raise ValueError(f"bad example {x}")
    return x


def jitter(x, rng):
    return x * 8 + rng.integers(8)


def pair_up(a, b):
    return a * 7 + b


def expand(x):
    """0 to 3 numbers."""
    return D.range(x * 4, x * 4 + x % 4)


def read_numbers(path):
    return D.from_text(path).map(int)


def count_to(count):
    yield from range(count)


def tokens(x):
    """1 to 5 tokens, none of them 0, which pads."""
    return np.full(x % 5 + 1, x + 1)


def as_record(x):
    return {"id": x, "pair": np.array([x, -x], np.float32), "name": f"n{x}"}


def write_files(folder, sizes):
    """Text files of these many lines. The same sizes give the same files."""
    home = Path(folder) / hashlib.sha256(repr(list(sizes)).encode()).hexdigest()[:12]
    home.mkdir(parents=True, exist_ok=True)
    paths = [home / f"{number:03}.txt" for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")  # Another process may be reading it.
            draft.write_text("".join(f"{number * FILE_STRIDE + line}\n" for line in range(size)))
            draft.replace(path)
    return list(map(str, paths))


def converted(paths, suffix, write):
    """For each text file, another that holds `write(its lines)`."""
    for path in map(Path, paths):
        if not (other := path.with_suffix(f".{suffix}")).exists():
            (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(write(path.read_text().split()))
            draft.replace(other)
        yield other


def read_format(name, paths):
    write, text_of = FORMATS[name]
    return getattr(D, f"from_{name}")(list(converted(paths, name, write))).map(text_of).map(int)


def read_gzip(paths):
    return read_numbers(list(converted(paths, "gz", lambda lines: gzip.compress("\n".join(lines).encode()))))


def read_tokens(paths):
    files = converted(paths, "bin", lambda lines: np.array(lines, np.int64).tobytes())
    return D.from_tokens(list(files), 1, dtype="int64").map(np.sum)


def size_of_file(file):
    return len(file["bytes"])


_SOURCES = {
    "range": D.range,
    "slices": lambda count: D.from_tensor_slices(np.arange(count)),
    "sequence": lambda count: D.from_sequence(list(range(count))),
    "generator": lambda count: D.from_generator(partial(count_to, count)),
}
_FILE_SOURCES = {
    "text": read_numbers,
    "listing": lambda paths: D.list_files(paths).flat_map(read_numbers),
    "interleaved listing": lambda paths: D.list_files(paths).interleave(read_numbers, 2),
    "gzip": read_gzip,
    "token files": read_tokens,
    "whole files": lambda paths: D.from_files(paths).map(size_of_file),
    **{name: partial(read_format, name) for name in FORMATS if name != "text"},
}
_STEPS = {
    "map": lambda d, threads: d.map(affine, num_parallel_calls=threads),
    "vector_map": lambda d: d.map(affine, vectorized=True),
    "random_map": lambda d, seed: d.random_map(jitter, seed),
    "filter": lambda d, modulus, vectorized: d.filter(partial(not_multiple, modulus), vectorized),
    "flat_map": lambda d: d.flat_map(expand),
    "interleave": lambda d, cycle, block: d.interleave(expand, cycle, block),
    "ignore_errors": lambda d, modulus: d.map(partial(fail_on_multiple, modulus)).ignore_errors(10**6),
    "fail": lambda d, modulus: d.map(partial(fail_on_multiple, modulus)),  # never drawn
    "cycle": lambda d, count: d.repeat().take(count),
    "enumerate": lambda d, start: d.enumerate(start).map(pair_up),
    "window": lambda d, *arguments: d.window(*arguments).unbatch(),
    "unbatch": lambda d, size, drop: d.batch(size, drop).unbatch(),
    "records": lambda d: d.map(as_record),
    "tokens": lambda d: d.map(tokens),
    "batch_map": lambda d, vectorized: d.map(same, vectorized=vectorized),
    "collate": lambda d, size: d.batch(size, collate_fn=np.array),
    "whole packs": lambda d, length, window: d.pack(length, split=False, window=window),
    "by size": lambda d, total, window: d.batch_by_size(len, total, window=window),
    "bucket": lambda d, sizes, drop: d.bucket_by_sequence_length(len, [3], sizes, drop_remainder=drop),
}
_JOINS = {
    "concatenate": D.concatenate,
    "zip": lambda d, other: D.zip(d, other).map(pair_up),
    "mix": lambda d, other, weight, seed: D.sample_from_datasets([d, other], [1, weight], seed),
}


def build(recipe, folder):
    """The dataset for `recipe`. Its files are written under `folder`, unless they are there already."""
    (name, argument), *steps = recipe
    in_files = name in _FILE_SOURCES
    dataset = _FILE_SOURCES[name](write_files(folder, argument)) if in_files else _SOURCES[name](argument)
    return extend(dataset, steps, folder)


def extend(dataset, steps, folder):
    for name, *arguments in steps:
        if name in _JOINS:
            dataset = _JOINS[name](dataset, build(arguments[0], folder), *arguments[1:])
        else:
            dataset = (_STEPS.get(name) or getattr(D, name))(dataset, *arguments)
    return dataset


def examples(recipe, values):
    """The examples (or tokens) in elements or replicas' values, which no plan may change."""
    padded = any(name == "tokens" for name, *_ in recipe)
    found = Counter()
    for value in values:
        if isinstance(value, dict):
            value = value["id"] if "id" in value else value["values"]
        if value is not None:
            numbers = np.ravel(value.values if isinstance(value, di.Ragged) else value)
            found.update((numbers[numbers != 0] if padded else numbers).tolist())
    return found


def plain(value):
    """A value as data that `==` compares exactly, dtypes and shapes included."""
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, tuple | list):
        return [plain(child) for child in value]
    if isinstance(value, di.Ragged):
        return ["ragged", plain(value.values), plain(value.offsets)]
    if isinstance(value, np.ndarray | np.generic):
        return (str(value.dtype), value.shape, value.tolist())
    return value


def rows_of(batch):
    """Each row as plain data, without its padding."""
    if isinstance(batch, dict):
        return [list(row) for row in zip(*map(rows_of, batch.values()), strict=True)]
    rows = [np.asarray(row).tolist() for row in batch]
    return [[x for x in row if x] if isinstance(row, list) else row for row in rows]


def _step(name, *arguments):
    return st.tuples(st.just(name), *arguments)


_counts = st.integers(0, 40) | st.integers(20, 60)
_small = st.integers(1, 5)
_flags = st.booleans()
_file_sizes = st.lists(st.integers(0, 12) | st.sampled_from([0, 1, 45]), min_size=1, max_size=6)


def sources():
    in_memory = st.tuples(st.sampled_from(list(_SOURCES)), _counts)
    return st.tuples(st.sampled_from(list(_FILE_SOURCES)), _file_sizes) | in_memory


def _steps(seeds, random, depth):
    steps = [
        _step("map", st.sampled_from([None, None, 3])),
        _step("vector_map"),
        _step("filter", st.integers(2, 5), _flags),
        _step("flat_map"),
        _step("interleave", _small, st.integers(1, 3)),
        _step("ignore_errors", st.integers(2, 7)),
        _step("repeat", st.sampled_from([2, 3, 1, 0])),
        _step("cycle", _counts),
        _step("take", _counts),
        _step("skip", st.integers(0, 12)),
        st.integers(1, 3).flatmap(lambda count: _step("shard", st.just(count), st.integers(0, count - 1))),
        _step("enumerate", st.integers(0, 3)),
        _step("cache"),
        _step("prefetch", st.just(1)),
        _step("window", st.integers(1, 3), _small, st.integers(1, 2), _flags),
        _step("unbatch", _small, _flags),
    ]
    if random:
        shuffle = _step("shuffle", st.none() | st.integers(1, 20), seeds, _flags)
        steps += [shuffle, shuffle.map(tuple), _step("random_map", seeds)]
    if depth:
        other = _recipes(seeds, random, depth - 1, 2)
        steps += [_step("concatenate", other), _step("zip", other)]
        steps += [_step("mix", other, st.sampled_from([1, 0.2, 3]), seeds)] if random else []
    return st.one_of(steps)


def _recipes(seeds, random, depth, most):
    steps = st.lists(_steps(seeds, random, depth), max_size=most)
    return st.builds(lambda source, steps: [source, *steps], sources(), steps)


def recipes(seeded=False, random=True):
    """Pipelines of numbers. Without `random`, there is no shuffle, mixing or `random_map`."""
    seeds = st.integers(0, 9)
    return _recipes(seeds if seeded else st.none() | seeds, random, 1, 4)


def batchings():
    """The steps that turn numbers into global batches."""
    size = st.integers(1, 12)
    batch = _step("batch", size, st.sampled_from([False, False, True]))
    as_tokens = _step("tokens")
    return st.one_of(
        st.tuples(batch),
        st.tuples(_step("records"), batch),
        st.tuples(batch, _step("batch_map", _flags)),
        st.tuples(batch, _step("rebatch", size | st.lists(size, min_size=2, max_size=3))),
        st.tuples(batch, _step("repeat", st.just(2))),
        st.tuples(as_tokens, _step("padded_batch", size)),
        st.tuples(as_tokens, _step("ragged_batch", size)),
        st.tuples(as_tokens, _step("bucket", st.tuples(size, size), _flags)),
        st.tuples(_step("collate", size)),
        st.tuples(as_tokens, _step("by size", st.integers(5, 30), size)),
        st.tuples(as_tokens, _step("whole packs", st.integers(5, 9), size), _step("batch", size)),
        st.tuples(as_tokens, _step("pack", st.integers(1, 9)), _step("batch", size)),
    )


def batched_recipes(seeded=False, random=True):
    """Pipelines that end in global batches, so that they can be distributed."""
    return st.builds(lambda head, tail: [*head, *tail], recipes(seeded, random), batchings())
