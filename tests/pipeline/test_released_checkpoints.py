"""Checkpoints that a release wrote, for every source and operation that has a state of its own.

Each line of `released/*.jsonl` has a checkpoint of one of the pipelines below, and a digest of the rest
that the release went on to yield. Users hold checkpoints like these: never regenerate them, and change
neither the pipelines, nor the names of their functions, nor `released/files`.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from block_sizes import odd_blocks
from pipelines import plain
from simulation import Simulation

import distinput as di

D = di.Dataset
RELEASED = Path(__file__).parent / "released"
FILES = RELEASED / "files"


def count():
    yield from range(30)


def noisy(x, rng):
    return x, rng.bit_generator.random_raw()  # NumPy keeps the raw stream the same in every version.


def keyed(dataset):
    """With each element's random key in it, so that the digest covers those too."""
    return dataset.random_map(lambda *x, rng: noisy(x, rng))


def inner(x):
    return D.range(x * 10, x * 10 + x * 5 % 7).shuffle()


def tokens(x):
    return np.full(x % 5 + 1, x + 1)


def inverse(x):
    return 60 // int(x % 4)


def numbers():
    return D.from_generator(count)


def lines():
    return D.from_text(FILES / "*.txt").map(int)


PIPELINES = {
    "range": lambda: D.range(5, 50, 2),
    "from_tensors": lambda: D.from_tensors([1, 2]).repeat(9),
    "from_tensor_slices": lambda: D.from_tensor_slices({"x": np.arange(12), "y": list("abcdefghijkl")}),
    "from_npy": lambda: D.from_npy(FILES / "rows.npy"),
    "from_sequence": lambda: D.from_sequence(list(range(12))),
    "from_generator": numbers,
    "list_files": lambda: D.list_files(FILES / "*.txt").shuffle().flat_map(D.from_text),
    "from_text": lambda: lines().shuffle(4),
    "from_text, gzip": lambda: D.from_text(FILES / "lines.gz"),
    "from_csv": lambda: D.from_csv(FILES / "table.csv"),
    "from_jsonl": lambda: D.from_jsonl(FILES / "table.jsonl"),
    "from_parquet": lambda: D.from_parquet(FILES / "table.parquet"),
    "from_tfrecord": lambda: D.from_tfrecord(FILES / "records.tfrecord"),
    "from_tar": lambda: D.from_tar(FILES / "samples.tar"),
    "zip": lambda: D.zip({"a": numbers(), "b": lines()}),
    "sample_from_datasets": lambda: D.sample_from_datasets([numbers(), lines(), D.range(4)], [1, 2, 3]),
    "filter": lambda: numbers().filter(lambda x: x % 3).filter(lambda x: x != 7, vectorized=True),
    "flat_map": lambda: D.range(12).flat_map(inner),
    "interleave": lambda: D.range(12).interleave(inner, 3),
    "interleave, blocks": lambda: numbers().interleave(inner, 4, 3),
    "ignore_errors": lambda: numbers().map(inverse).ignore_errors(),
    "shuffle": lambda: numbers().shuffle(7).shuffle(4, seed=1, reshuffle_each_iteration=False),
    "repeat": lambda: lines().repeat().take(70),
    "skip, shard": lambda: numbers().skip(3).shard(3, 1),
    "concatenate": lambda: numbers().concatenate(lines()).concatenate(D.range(5)),
    "enumerate": lambda: numbers().enumerate(4),
    "cache": lambda: numbers().shuffle(5).cache().repeat(2).prefetch(),
    "batch": lambda: numbers().batch(4, drop_remainder=True),
    "padded_batch": lambda: numbers().map(tokens).padded_batch(3),
    "ragged_batch": lambda: numbers().map(tokens).ragged_batch(3),
    "unbatch": lambda: numbers().map(tokens).unbatch(),
    "rebatch": lambda: numbers().batch(4).rebatch([3, 1, 2]),
    "window": lambda: numbers().window(3, 2, 2),
    "bucket_by_sequence_length": lambda: numbers().map(tokens).bucket_by_sequence_length(len, [3], [2, 4]),
    "pack": lambda: numbers().map(tokens).pack(4),
    "auto_shard, files": lambda: di.auto_shard(lines().shuffle(4), 2, 1),
    "auto_shard, dealt": lambda: di.auto_shard(D.range(20).flat_map(inner), 3, 1),
}
DISTRIBUTED = {
    "rows": lambda: keyed(D.range(50).shuffle()).batch(7),
    "batches": lambda: keyed(D.range(50).batch(7)).map(lambda x, bits: x[0] + int(bits % 9)),
    "shares of files": lambda: keyed(lines().shuffle(4)).batch(5),
    "shares of elements": lambda: keyed(D.range(20).flat_map(inner)).batch(5),
}


def digest(values):
    return hashlib.sha256(repr(plain(values)).encode()).hexdigest()[:16]


def rest_of(name, state, topology=None):
    if topology:
        return [step.values for step in Simulation(DISTRIBUTED[name](), *topology).steps(state)]
    iterator = iter(keyed(PIPELINES[name]()))
    iterator.load_state_dict(state)
    return list(iterator)


@pytest.mark.parametrize("name", PIPELINES | DISTRIBUTED)
def test_a_released_checkpoint_restores_to_the_same_rest(name):
    samples = [
        json.loads(line) for path in RELEASED.glob("*.jsonl") for line in path.read_text().splitlines()
    ]
    own = [sample for sample in samples if sample["name"] == name]
    assert own
    for seed, sample in enumerate(own):
        arguments = name, sample["state"], sample.get("topology")
        assert digest(rest_of(*arguments)) == sample["rest"]
        with odd_blocks(seed):
            assert digest(rest_of(*arguments)) == sample["rest"]


def test_a_released_checkpoint_of_a_folder_finishes_its_epoch_with_the_readme(tmp_path):
    (tmp_path / "README.md").write_text("About\nthis\n")
    for name, start in ("a", 0), ("b", 10):
        (tmp_path / f"{name}.txt").write_text("".join(f"{n}\n" for n in range(start, start + 10)))
    state = (
        '{"epoch":0,"seeds":[],"pipeline":[{"source":"from_text","count":3,"digest":"ce161d7037f34f9c",'
        '"files":[["README.md",11],["a.txt",20],["b.txt",30]],"settings":{"encoding":"utf-8"}},'
        '"shuffle(4, seed=2)"],"layout":null,"lanes":[[[[[0,[0,0]],0],0],0]],'
        '"check":2395102919,"step":6,"low":6}'
    )
    dataset = D.from_text(tmp_path).shuffle(4, seed=2)
    (first := iter(dataset)).load_state_dict({"version": 2, "state": state})
    rest = [next(first)]
    (second := iter(dataset)).load_state_dict(first.state_dict())
    assert " ".join([*rest, *second]) == "5 6 9 this About 8 11 10 12 13 15 17 14 16 19 18"
    assert sorted(map(int, dataset)) == list(range(20))
