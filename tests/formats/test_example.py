import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from record_files import flip, frames, read, read_values, save

from distinput.formats.example import _Example, parse_examples
from distinput.formats.feature import Feature
from distinput.formats.tfrecord import TFRecordFormat
from distinput.ragged import Ragged
from distinput.spec import ArraySpec


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def ints(*values):
    return field(3, field(1, b"".join(map(varint, values))))


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


def entry(name, value):
    return field(1, field(1, name.encode()) + field(2, value))


def example(**features):
    return field(1, b"".join(entry(name, value) for name, value in features.items()))


def parse(features, payloads):
    faults = {}
    columns = parse_examples(payloads, features, faults)
    assert faults == {}
    return columns[0 : len(payloads)]


def test_columns_have_the_dtype_and_shape_of_their_spec():
    features = {
        "label": Feature(bool),
        "pixels": Feature(np.uint8, (2, 2)),
        "boxes": Feature("float64", (None, 2)),
        "image": Feature(bytes),
        "words": Feature(str, [None]),
    }
    fixed = {"pixels": ints(1, 2, 3, 255), "image": strings(b"a\0")}
    first = example(label=ints(1), boxes=floats(1, 2, 3, 4), words=strings("é".encode(), b""), **fixed)
    columns = parse(features, [first, example(**fixed, label=ints(0), unused=ints(9))])
    assert list(columns) == list(features)
    assert columns["label"].tolist() == [True, False]
    assert columns["pixels"].tolist() == [[[1, 2], [3, 255]]] * 2
    assert columns["image"].tolist() == [b"a\0"] * 2
    assert isinstance(columns["boxes"], Ragged)
    assert [row.tolist() for row in columns["boxes"]] == [[[1, 2], [3, 4]], []]
    assert [row.tolist() for row in columns["words"]] == [["é", ""], []]
    specs = {name: ArraySpec(column.shape[1:], column.dtype) for name, column in columns.items()}
    assert specs == TFRecordFormat(features).spec()


@pytest.mark.parametrize(
    ("feature", "value", "expected"),
    [
        (Feature(int, default=-1), ints(5), [-1, 5, -1]),
        (Feature(float, 2, default=0), floats(1, 2), [[0, 0], [1, 2], [0, 0]]),
        (Feature(int, (1, 2), default=[7, 8]), ints(1, 2), [[[7, 8]], [[1, 2]], [[7, 8]]]),
        (Feature(int, [None], default=[7, 8]), ints(), [[7, 8], [], [7, 8]]),
        (Feature(bytes, default="?"), strings(b"a"), [b"?", b"a", b"?"]),
        (Feature(str, default=b""), strings(b"a"), ["", "a", ""]),
    ],
)
def test_a_default_fills_absent_and_unset_features(feature, value, expected):
    column = parse({"x": feature}, [example(), example(x=value), example(x=b"")])["x"]
    assert [np.asarray(row).tolist() for row in column] == expected
    assert column.dtype == feature.spec().dtype


@pytest.mark.parametrize(
    ("feature", "good", "bad", "cause"),
    [
        (Feature(int), ints(1), example(y=ints(1)), "'x' is missing, and has no default"),
        (Feature(int, default=0), ints(1), example(x=floats(1)), "'x' is a float_list"),
        (Feature(int, default=0), ints(1), example(x=ints()), "has 0 values, but shape () needs 1"),
        (Feature(float, 2), floats(1, 2), example(x=floats(1, 2, 3)), "has 3 values"),
        (Feature(int, (None, 2)), ints(1, 2), example(x=ints(1)), "needs a multiple of 2"),
        (Feature(bytes), strings(b"a"), example(x=strings(b"a", b"b")), "has 2 values"),
        (Feature("uint8"), ints(1), example(x=ints(256)), "holds 256, which is no uint8"),
        (Feature("uint64"), ints(1), example(x=ints(-1)), "holds -1"),
        (Feature("float16"), floats(1), example(x=floats(1e6)), "which is no float16"),
        (Feature(str), strings(b"a"), example(x=strings(b"\xff")), "not UTF-8"),
        (Feature(int), ints(1), example(x=field(3, field(1, b"\x80"))), "not valid protobuf"),
        (Feature(int), ints(1), b"\xff\xd8 a JPEG", "not a tf.train.Example"),
        (Feature(int), ints(1), example(x=ints(1))[:-1], "not a tf.train.Example"),
    ],
)
def test_a_bad_example_is_named_and_its_neighbours_kept(tmp_path, feature, good, bad, cause):
    format, good = TFRecordFormat({"x": feature}), example(x=good)
    file = save(tmp_path / "file", frames([good, bad, good, good]))
    kept, skipped, error = read(format, file)
    [(position, message)] = skipped.items()
    assert cause in message
    assert format.locate(file, position).startswith("record 2 ")
    assert error is None
    clean = read_values(format, save(tmp_path / "clean", frames([good] * 3)))
    np.testing.assert_equal(list(kept.values()), clean)


def test_lengths_that_make_up_for_each_other_are_both_bad():
    faults = {}
    parse_examples([example(x=ints(1)), example(x=ints(1, 2, 3))], {"x": Feature(int, 2)}, faults)
    assert list(faults) == [0, 1]


def test_a_wrong_checksum_is_the_cause_given(tmp_path):
    file = save(tmp_path / "file", flip(frames([example(x=ints(1))]), 13))
    _, skipped, _ = read(TFRecordFormat({"x": Feature(int)}), file)
    assert "checksum" in skipped[0]


UNUSUAL = {
    "unpacked": example(x=field(3, b"\x08\x01\x08\x02")),
    "two packed runs": example(x=field(3, field(1, b"\x01") + field(1, b"\x02"))),
    "two lists": example(x=ints(1) + ints(2)),
    "a list replaced by another kind": example(x=floats(9) + ints(1, 2)),
    "a key twice": field(1, entry("x", ints(9)) + entry("y", ints(9)) + entry("x", ints(1, 2))),
    "joined examples": example(x=ints(9)) + example(x=ints(1, 2)),
    "value before key": field(1, field(1, field(2, ints(1, 2)) + field(1, b"x"))),
    "an entry without key or value": field(1, field(1, b"") + entry("x", ints(1, 2))),
    "a SequenceExample": example(x=ints(1, 2)) + field(2, entry("x", field(1, ints(9)))),
    "a padded length": example(x=field(3, b"\x0a\x82\x00\x01\x02")),
}


@pytest.mark.parametrize("payload", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_encodings(payload):
    payloads = [example(x=ints(3, 4)), payload, example(x=ints(5, 6))]
    assert parse({"x": Feature(int, 2)}, payloads)["x"].tolist() == [[3, 4], [1, 2], [5, 6]]


VARIABLE = {"a": Feature(int, [None]), "b": Feature(float, [None]), "long": Feature(bytes, [None])}
LIST_NAMES = {"a": "ints", "b": "floats", "long": "bytes"}


def assert_agrees_with_protobuf(payloads):
    """Damage inside a feature that nobody asked for may go unseen; all else must match."""
    faults = {}
    columns = parse_examples(payloads, VARIABLE, faults)
    for row, payload in enumerate(payloads):
        alone = {}
        parse_examples([payload], VARIABLE, alone)
        assert faults.get(row) == alone.get(0)
        try:
            found = {item.key: item.value for item in _Example.FromString(payload).features.entries}
        except DecodeError:
            continue
        found = {name: found[name.encode()] for name in VARIABLE if name.encode() in found}
        is_bad = any(value.WhichOneof("kind") not in (None, LIST_NAMES[key]) for key, value in found.items())
        assert (row in faults) == is_bad
        for name, column in ({} if is_bad else columns[row : row + 1]).items():
            expected = getattr(found[name], LIST_NAMES[name]).value[:] if name in found else []
            np.testing.assert_equal(column.values.tolist(), expected)


values = st.one_of(
    st.just(b""),
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=30).map(lambda items: ints(*items)),
    st.lists(st.floats(width=32), max_size=40).map(lambda items: floats(*items)),
    st.lists(st.binary(max_size=200), max_size=2).map(lambda items: strings(*items)),
)
entries = st.builds(entry, st.sampled_from([*VARIABLE, "", "c", "a\0", "lone"]), values)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(entries, max_size=4).map(lambda items: field(1, b"".join(items))), min_size=1))
def test_any_features_in_any_order(payloads):
    assert_agrees_with_protobuf(payloads)


def test_mutated_examples():
    rng = random.Random(0)
    payload = example(a=ints(1, -1, 300), b=floats(1, 2), long=strings(b"x" * 130))
    mutants = [flip(payload, index, bits) for index in range(66) for bits in (1, 2, 8, 16, 128)]
    mutants += [payload[:size] for size in range(66)] + [rng.randbytes(rng.randrange(9)) for _ in range(99)]
    assert_agrees_with_protobuf([*mutants, payload])


@pytest.mark.parametrize(
    ("given_dtype", "name"),
    [
        *[(dtype, "int64") for dtype in (int, "int", "int64", np.int64, np.dtype("int64"))],
        *[(dtype, "float32") for dtype in (float, "float", "float32", np.float32)],
        *[(dtype, "bytes") for dtype in (bytes, "bytes", "string", object, np.bytes_, np.dtype("S5"))],
        *[(dtype, "str") for dtype in (str, "str", np.str_)],
    ],
)
def test_dtype_spellings(given_dtype, name):
    assert Feature(given_dtype).dtype.name == name


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((None,), TypeError),
        (("text",), TypeError),
        ((complex,), TypeError),
        ((int, (2, None)), ValueError),
        ((int, (-1,)), ValueError),
        ((int, "2"), TypeError),
        ((int, (), 0.5), ValueError),
        ((int, (), "0"), TypeError),
        (("uint8", (), -1), ValueError),
        ((int, 2, [1, 2, 3]), ValueError),
        ((bytes, (), 0), TypeError),
    ],
)
def test_bad_feature_arguments(arguments, error):
    with pytest.raises(error):
        Feature(*arguments)


def test_describing_features_does_not_import_protobuf():
    code = "import sys, distinput.formats.tfrecord; print('google.protobuf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
