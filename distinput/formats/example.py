"""Parsing blocks of `tf.train.Example` into columns, without TensorFlow."""

import math
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from distinput.formats.example_layout import BYTES_LIST, FLOAT_LIST, INT64_LIST, MISSING, Cells, Layout
from distinput.formats.feature import Feature, cast
from distinput.formats.gather import gather_joined, gather_slices
from distinput.ragged import Ragged, offsets_of

Faults = dict[int, str]  # why each bad row is bad


def _message_classes() -> list[Any]:
    """Example and its lists, in a private pool so that they cannot clash with TensorFlow's."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    schema: dict[str, list[tuple[Any, Any, str]]] = {
        "BytesList": [(many, field.TYPE_BYTES, "value")],
        "FloatList": [(many, field.TYPE_FLOAT, "value")],
        "Int64List": [(many, field.TYPE_INT64, "value")],
        "Feature": [(one, "BytesList", "bytes"), (one, "FloatList", "floats"), (one, "Int64List", "ints")],
        "Entry": [(one, field.TYPE_BYTES, "key"), (one, "Feature", "value")],
        "Features": [(many, "Entry", "entries")],
        "Example": [(one, "Features", "features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto2")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for number, (label, kind, name) in enumerate(fields, 1):
            added = message.field.add(name=name, number=number, label=label)
            if isinstance(kind, str):
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = kind
            if message_name == "Feature":
                added.oneof_index = 0
            elif message_name in ("FloatList", "Int64List"):
                added.options.packed = True
        if message_name == "Feature":
            message.oneof_decl.add(name="kind")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return [classes[name] for name in ("Example", "BytesList", "FloatList", "Int64List")]


_Example, _BytesList, _FloatList, _Int64List = _message_classes()
_LISTS = {
    BYTES_LIST: ("a bytes_list", _BytesList, object),
    FLOAT_LIST: ("a float_list", _FloatList, np.float32),
    INT64_LIST: ("an int64_list", _Int64List, np.int64),
}


class Columns:
    """A block of parsed Examples. Any slice without a bad row is a dict of columns."""

    def __init__(self, features: dict[str, Feature], flat: list[Ragged]):
        self._features = features
        self._flat = flat

    def __getitem__(self, rows: slice) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for (name, feature), flat in zip(self._features.items(), self._flat, strict=True):
            cells = flat[rows]
            columns[name] = values = cells.values.reshape(-1, *feature.fixed_shape)
            if feature.is_variable:
                columns[name] = Ragged(values, cells.offsets // math.prod(feature.fixed_shape))
        return columns


def parse_examples(payloads: list[bytes], features: dict[str, Feature], faults: Faults) -> Columns:
    """Parse a block. Each bad row is added to `faults`, unless it is there already."""
    keys = [name.encode() for name in features]
    layout = Layout(payloads, keys)
    if layout.irregular.any():
        payloads = payloads.copy()
        for row in np.flatnonzero(layout.irregular).tolist():
            try:
                payloads[row] = _regularize(payloads[row])
            except DecodeError:
                payloads[row] = b""
                faults.setdefault(row, "It is not a tf.train.Example. Leave out `features` to get its bytes.")
        layout = Layout(payloads, keys)
    flat = []
    for (name, feature), key in zip(features.items(), keys, strict=True):
        problems: Faults = {}
        flat.append(_column(layout, layout.cells[key], feature, problems))
        for row, problem in problems.items():
            faults.setdefault(row, f"Feature {name!r} {problem}.")
    return Columns(features, flat)


def _regularize(payload: bytes) -> bytes:
    """The same Example, in the layout that writers produce."""
    example = _Example.FromString(payload)
    example.DiscardUnknownFields()
    example.features.SetInParent()
    for entry in example.features.entries:
        entry.key = entry.key  # an absent key is an empty one, and is now written
        entry.value.SetInParent()
    return example.SerializeToString()


def _column(layout: Layout, cells: Cells, feature: Feature, problems: Faults) -> Ragged:
    """The flat values of one feature in each record, checked, converted and with defaults filled in."""
    kind = BYTES_LIST if feature.is_string else FLOAT_LIST if feature.dtype.kind == "f" else INT64_LIST
    present, missing = cells.kinds == kind, cells.kinds == MISSING
    for row in np.flatnonzero(~present & ~missing).tolist():
        problems[row] = f"is {_LISTS[cells.kinds[row]][0]}, but {feature} needs {_LISTS[kind][0]}"

    rows = np.flatnonzero(present)
    counts = np.zeros(len(present), np.int64)
    values, counts[rows] = _decode_lists(layout, kind, cells.starts[rows], cells.stops[rows])
    problems.update(dict.fromkeys(np.flatnonzero(counts < 0).tolist(), "is not valid protobuf"))
    column = _convert(Ragged(values, offsets_of(counts.clip(0))), feature.dtype, problems)

    size = math.prod(feature.fixed_shape)
    misfits = counts % size != 0 if feature.is_variable else counts != size
    for row in np.flatnonzero(present & misfits).tolist():
        needed = f"a multiple of {size}" if feature.is_variable else size
        problems.setdefault(row, f"has {counts[row]} values, but shape {feature.shape} needs {needed}")

    if feature.default is not None and missing.any():
        values = np.concatenate([column.values, feature.default.ravel()])
        with_default = Ragged(values, np.append(column.offsets, len(values)))
        return with_default[np.where(missing, len(column), np.arange(len(column)))]
    if not feature.is_variable:
        problems.update(dict.fromkeys(np.flatnonzero(missing).tolist(), "is missing, and has no default"))
    return column


def _decode_lists(
    layout: Layout, kind: int, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values of these list messages end to end, and how many each has: -1 if it is invalid."""
    _, message, dtype = _LISTS[kind]
    filled = stops > starts
    is_one_field, content_starts = layout.only_field(starts[filled], stops[filled])
    counts = filled.astype(np.int64)
    if is_one_field.all():
        if kind == BYTES_LIST:
            return np.array(gather_slices(layout.data, content_starts, stops[filled]), object), counts
        # Protobuf reads messages laid end to end as one, with their lists joined.
        joined = gather_joined(layout.data, starts[filled], stops[filled])
        if (values := _decode_list(message, joined)) is not None:
            if kind == FLOAT_LIST:
                counts[filled] = (stops[filled] - content_starts) // 4
            else:
                counts[filled] = _count_varints(joined, (stops - starts)[filled]) - 2  # less tag and length
            return np.array(values, dtype), counts

    lists = [_decode_list(message, cell) for cell in gather_slices(layout.data, starts, stops)]
    counts[:] = [-1 if values is None else len(values) for values in lists]
    return np.array([value for values in lists if values for value in values[:]], dtype), counts


def _decode_list(message: Any, data: bytes) -> Any:
    try:
        return message.FromString(data).value
    except DecodeError:
        return None


def _count_varints(data: bytes, sizes: np.ndarray) -> np.ndarray:
    """How many varints end in each of the consecutive pieces of `data` that have these sizes."""
    return np.add.reduceat(np.frombuffer(data, np.uint8) < 0x80, offsets_of(sizes)[:-1], dtype=np.int32)


def _convert(column: Ragged, dtype: np.dtype, problems: Faults) -> Ragged:
    values = column.values
    if dtype.kind == "S" or dtype == values.dtype:
        return column
    if dtype.kind == "U":
        converted, lost = np.empty_like(values), np.zeros(len(values), bool)
        for index, value in enumerate(values):
            try:
                converted[index] = value.decode()
            except UnicodeDecodeError:
                lost[index] = True
    else:
        converted, lost = cast(values, dtype)
    for index in np.flatnonzero(lost).tolist():
        row = int(column.offsets.searchsorted(index, "right")) - 1
        unfit = "bytes that are not UTF-8" if dtype.kind == "U" else f"{values[index]}, which is no {dtype}"
        problems.setdefault(row, f"holds {unfit}")
    return Ragged(converted, column.offsets)
