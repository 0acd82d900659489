"""Mistakes are refused where they are written."""

import numpy as np
import pytest

import distinput as di

D = di.Dataset
numbers = D.range(6)
rows = D.from_tensor_slices(np.zeros((4, 3), np.uint8))

MISTAKES = [
    (TypeError, "sources", lambda: D([1, 2])),
    (TypeError, "integer", lambda: D.range(1.5)),
    (ValueError, "zero", lambda: D.range(0, 5, 0)),
    (ValueError, "int64", lambda: D.range(2**63)),
    (ValueError, "first axis", lambda: D.from_tensor_slices(3)),
    (ValueError, "first axis", lambda: D.from_tensor_slices({})),
    (ValueError, r"\(2,\), \(3,\)", lambda: D.from_tensor_slices(([1, 2], [1, 2, 3]))),
    (TypeError, "__len__", lambda: D.from_sequence(iter([1]))),
    (TypeError, "needs a function", lambda: D.from_generator(iter([1]))),
    (ValueError, "No files match", lambda: D.from_text("no-such-*.txt")),
    (ValueError, "No files match", lambda: D.from_npy("no-such.npy")),
    (ValueError, "empty", lambda: D.list_files([])),
    (TypeError, "path", lambda: D.list_files(3)),
    (ValueError, "at least one", lambda: D.zip()),
    (TypeError, "datasets", lambda: D.zip(numbers, [1])),
    (TypeError, "datasets", lambda: D.sample_from_datasets(numbers)),
    (ValueError, "weights", lambda: D.sample_from_datasets([numbers], [1, 2])),
    (ValueError, "weights", lambda: D.sample_from_datasets([numbers] * 2, [1, -1])),
    (ValueError, "weights", lambda: D.sample_from_datasets([numbers] * 2, [0, 0])),
    (ValueError, "weights", lambda: D.sample_from_datasets([numbers] * 2, [1, np.nan])),
    (TypeError, "alike", lambda: D.sample_from_datasets([numbers, rows])),
    (TypeError, "alike", lambda: numbers.concatenate(numbers.enumerate())),
    (ValueError, "alike", lambda: numbers.concatenate(numbers.map(float))),
    (TypeError, "datasets", lambda: numbers.concatenate([1])),
    (TypeError, "map needs a function", lambda: numbers.map(3)),
    (TypeError, "filter needs a function", lambda: numbers.filter(None)),
    (TypeError, "flat_map needs a function", lambda: numbers.flat_map(numbers)),
    (ValueError, "num_parallel_calls", lambda: numbers.map(abs, 0)),
    (TypeError, "seed", lambda: numbers.random_map(abs, "1")),
    (ValueError, "cycle_length", lambda: numbers.interleave(D.range, 0)),
    (ValueError, "block_length", lambda: numbers.interleave(D.range, 1, 0)),
    (ValueError, "max_errors", lambda: numbers.ignore_errors(-1)),
    (ValueError, "buffer_size", lambda: numbers.shuffle(0)),
    (TypeError, "buffer_size", lambda: numbers.shuffle(True)),
    (ValueError, "endless", lambda: numbers.repeat().shuffle()),
    (ValueError, "endless", lambda: numbers.repeat().flat_map(D.range).shuffle()),
    (ValueError, "count", lambda: numbers.repeat(-2)),
    (TypeError, "count", lambda: numbers.take(None)),
    (ValueError, "count", lambda: numbers.skip(-2)),
    (ValueError, "num_shards", lambda: numbers.shard(0, 0)),
    (ValueError, "between 0 and 1", lambda: numbers.shard(2, 2)),
    (TypeError, "index", lambda: numbers.shard(2, di.SHARD_HINT)),
    (TypeError, "start", lambda: numbers.enumerate(0.5)),
    (ValueError, "buffer_size", lambda: numbers.prefetch(-2)),
    (ValueError, "size", lambda: numbers.batch(0)),
    (TypeError, "size", lambda: numbers.ragged_batch(2.0)),
    (ValueError, "padded_shapes", lambda: rows.padded_batch(2, [4, 4])),
    (ValueError, "padded_shapes", lambda: rows.padded_batch(2, {"x": 4})),
    (ValueError, "padding_values", lambda: rows.padded_batch(2, padding_values={"x": 4})),
    (ValueError, "no batch axis", lambda: numbers.unbatch()),
    (ValueError, "no batch axis", lambda: numbers.rebatch(2)),
    (ValueError, "greater than zero", lambda: rows.rebatch([0, 0])),
    (ValueError, "shift", lambda: numbers.window(2, 0)),
    (ValueError, "stride", lambda: numbers.window(2, 1, 0)),
    (ValueError, "rise", lambda: rows.bucket_by_sequence_length(len, [4, 4], [1, 1, 1])),
    (ValueError, "one more", lambda: rows.bucket_by_sequence_length(len, [4], [1])),
    (ValueError, "length", lambda: rows.pack(0)),
    (ValueError, "1-D", lambda: numbers.pack(4)),
    (ValueError, "ROWS", lambda: numbers.with_options(auto_shard_policy="rows")),
    (TypeError, "endless", lambda: len(numbers.repeat())),
    (TypeError, "Dataset", lambda: di.auto_shard([1], 2, 0)),
    (ValueError, r"^num_workers must be greater than zero\.$", lambda: di.auto_shard(numbers, 0, 0)),
    (ValueError, "^index must be between 0 and 2$", lambda: di.auto_shard(numbers, 3, 3)),
    (ValueError, "not divisible", lambda: di.InputContext(1, 0, 3).get_per_replica_batch_size(4)),
]


@pytest.mark.parametrize(("kind", "message", "mistake"), MISTAKES)
def test_a_mistake_is_refused_at_once(kind, message, mistake):
    with pytest.raises(kind, match=message):
        mistake()
