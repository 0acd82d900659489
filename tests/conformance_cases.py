"""Reads the recorded cases in conformance/, and translates between their notation and distinput."""

import json
from pathlib import Path

import numpy as np

import distinput as di
from distinput.nest import leaves, map_leaves
from distinput.spec import spec_of

BATCHING = {"batch", "padded_batch", "batch_per_replica"}


def load(kind):
    lines = (Path(__file__).parent / "conformance" / f"{kind}.jsonl").read_text().splitlines()
    return [Case(json.loads(line)) for line in lines]


class Case(dict):
    """One recorded line, and what follows from it."""

    @property
    def quirk(self):
        return self.get("tf_quirk", "").partition(":")[0]

    @property
    def workers(self):
        return self.get("workers", self.get("num_workers", 1))

    @property
    def replicas(self):
        return self.workers * self["replicas_per_worker"]

    @property
    def operations(self):
        return [name for name, *_ in self["pipeline"]]

    @property
    def batched(self):
        return bool(BATCHING.intersection(self.operations)) and "unbatch" not in self.operations

    @property
    def batch_size(self):
        return next((args[0] for name, *args in self["pipeline"] if name in BATCHING), None)

    @property
    def drops_remainder(self):
        return any(isinstance(last, dict) and last.get("drop_remainder") for *_, last in self["pipeline"])

    @property
    def lines(self):
        return [line for lines in self["files"].values() for line in lines]

    def write_files(self, folder):
        for name, lines in self.get("files", {}).items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines))

    def examples(self, values):
        """The examples in some values, in order and in the recorded notation, without their padding."""
        values = [value for value in values if value is not None]
        if self.batched:
            values = [row for value in values for row in split_rows(value)]
        if "padded_batch" in self.operations:
            values = [np.trim_zeros(row, "b") for row in values]
        return [encode(value) for value in values]


# Pipelines


def parse_int(line):
    return np.int64(int(line))


def add_100(x):
    return x + 100


def is_even(x):
    return x % 2 == 0


def is_negative(x):
    return x < 0


def to_pair(x):
    return x, np.array([x, x + 0.5], np.float32)


def to_dict(x):
    return dict(zip(("id", "vec"), to_pair(x), strict=True))


def to_nested(x):
    return {"id": x, "mat": np.full((2, 3), x, np.int32)}, is_even(x)


def to_ragged(x):
    return np.full(x % 4 + 1, x + 1, np.int64)


def to_ragged_dict(x):
    return {"id": x, "seq": to_ragged(x)}


def count_up(x):
    return di.Dataset.range(10 * x, 11 * x)


def twice(x):
    return di.Dataset.from_tensors(x).repeat(2)


def build(pipeline, folder, context=None):
    dataset = None
    for name, *args in pipeline:
        has_keywords = name != "tensor_slices" and args and isinstance(args[-1], dict)
        keywords = args.pop() if has_keywords else {}
        dataset = _apply(dataset, name, args, keywords, folder, context)
    return dataset


def _apply(dataset, name, args, keywords, folder, context):
    match name:
        case "range":
            return di.Dataset.range(*args)
        case "tensor_slices":
            return di.Dataset.from_tensor_slices(decode(args[0]))
        case "list_files" | "text_lines":
            source = di.Dataset.list_files if name == "list_files" else di.Dataset.from_text
            return source(str(folder / (args[0] if args else "*")))
        case "zip":
            return di.Dataset.zip(dataset, *(build(other, folder, context) for other in args))
        case "concatenate":
            args = [build(args[0], folder, context)]
        case "flat_map_lines" | "interleave_lines":
            name, args = name.removesuffix("_lines"), [di.Dataset.from_text]
        case "map" | "filter" | "flat_map" | "interleave":
            args = [globals()[args[0]]]
        case "bucket_by_sequence_length":
            args = [len, *args]
        case "padded_batch":
            plural = {"padded_shape": "padded_shapes", "padding_value": "padding_values"}
            keywords = {plural.get(key, key): value for key, value in keywords.items()}
        case "shard":
            args = [di.SHARD_HINT if arg == "SHARD_HINT" else arg for arg in args]
        case "shard_by_input_pipeline":
            name, args = "shard", [context.num_input_pipelines, context.input_pipeline_id]
        case "batch_per_replica":
            name, args = "batch", [context.get_per_replica_batch_size(args[0])]
    return getattr(dataset, name)(*args, **keywords)


def build_for_worker(case, folder, context):
    recorded = case["contexts"][context.input_pipeline_id]
    assert {name: getattr(context, name) for name in recorded} == recorded
    return build(case["pipeline"], folder, context)


# Values


def encode(value):
    if isinstance(value, tuple):
        return {"tuple": [encode(child) for child in value]}
    if isinstance(value, dict):
        return {"dict": {key: encode(child) for key, child in value.items()}}
    if isinstance(value, np.ndarray) and value.size == 0:
        return {"empty": list(value.shape), "dtype": value.dtype.name}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def decode(recorded):
    match recorded:
        case None:
            return None
        case {"tuple": children}:
            return tuple(map(decode, children))
        case {"dict": children}:
            return {key: decode(child) for key, child in children.items()}
        case {"empty": shape, "dtype": dtype}:
            return np.empty(shape, dtype)
    return np.array(recorded)


def split_rows(batch):
    (size,) = {len(leaf) for leaf in leaves(batch)}
    return [map_leaves(lambda leaf, row=row: leaf[row], batch) for row in range(size)]


def assert_fits(value, spec, spec_of_leaf=spec_of):
    """`value` has the structure, dtypes and row shape of a recorded spec."""
    match spec:
        case {"tuple": children}:
            assert isinstance(value, tuple)
            for child, child_spec in zip(value, children, strict=True):
                assert_fits(child, child_spec, spec_of_leaf)
        case {"dict": children}:
            assert isinstance(value, dict) and value.keys() == children.keys()
            for key, child_spec in children.items():
                assert_fits(value[key], child_spec, spec_of_leaf)
        case _:
            found = spec_of_leaf(value)
            assert found.dtype == np.dtype(object if spec["dtype"] == "string" else spec["dtype"])
            assert len(found.shape) == len(spec["shape"])
            for size, wanted in zip(found.shape[1:], spec["shape"][1:], strict=True):
                assert wanted is None or size in (wanted, None)
