import base64
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from record_files import checksummed, flip, frames, read, read_values, save

from distinput.formats.feature import Feature
from distinput.formats.io.files import find_files
from distinput.formats.tfrecord import TFRecordFormat

RECORDED = Path(__file__).parents[1] / "conformance" / "tfrecord"
EXPECTED = json.loads((RECORDED / "expected.json").read_text("utf-8"))
RAW = TFRecordFormat()
PAYLOADS = [b"zero", b"one!", b"two!", b"last"]
FRAME = 20


@pytest.mark.parametrize("name", EXPECTED["files"])
def test_files_written_by_tensorflow(name):
    records = EXPECTED["records"][EXPECTED["files"][name]["records"]]
    assert read_values(RAW, *find_files(RECORDED / name)) == list(map(base64.b64decode, records))


@pytest.mark.parametrize("suffix", ["", ".gz", ".zlib"])
def test_examples_written_by_tensorflow(suffix):
    dtypes = {"int64_list": np.int64, "float_list": np.float32, "bytes_list": bytes}
    examples = EXPECTED["examples"]
    kinds = {name: kind for example in examples for name, lists in example.items() for kind in lists}
    features = {name: Feature(dtypes[kind], [None]) for name, kind in kinds.items()}
    rows = read_values(TFRecordFormat(features), *find_files(RECORDED / f"examples.tfrecord{suffix}"))
    for row, example in zip(rows, examples, strict=True):
        for name, kind in kinds.items():
            values = example.get(name, {}).get(kind, [])
            if kind == "bytes_list":
                assert row[name].tolist() == list(map(base64.b64decode, values))
            else:
                assert row[name].tobytes() == np.array(values, object).astype(dtypes[kind]).tobytes()


@pytest.mark.parametrize("byte", range(12, FRAME))
def test_a_wrong_data_checksum_costs_one_record(tmp_path, byte):
    good, skipped, error = read(RAW, save(tmp_path / "file", flip(frames(PAYLOADS), FRAME + byte)))
    assert list(good.values()) == [b"zero", b"two!", b"last"]
    assert list(skipped) == [FRAME]
    assert "checksum of its data" in skipped[FRAME]
    assert error is None


@pytest.mark.parametrize("byte", range(12))
def test_a_wrong_length_checksum_ends_the_read(tmp_path, byte):
    file = save(tmp_path / "file", flip(frames(PAYLOADS), 2 * FRAME + byte, 1))
    good, _, error = read(RAW, file)
    assert list(good.values()) == PAYLOADS[:2]
    assert "checksum of its length" in error.cause
    assert RAW.locate(file, error.position) == "record 3 (byte 40)"


@pytest.mark.parametrize("missing", range(1, FRAME))
def test_truncation(tmp_path, missing):
    file = save(tmp_path / "file", frames(PAYLOADS)[:-missing])
    good, _, error = read(RAW, file, 0, RAW.align(file, file.size))
    assert list(good.values()) == PAYLOADS[:3]
    assert (error.position, "truncated" in error.cause) == (3 * FRAME, True)


@pytest.mark.parametrize("length", [2**30 + 1, 2**60, 2**64 - 1])
def test_an_oversized_frame_is_refused(tmp_path, length):
    file = save(tmp_path / "file", frames(PAYLOADS) + checksummed(struct.pack("<Q", length)) + bytes(99))
    good, _, error = read(RAW, file)
    assert list(good.values()) == PAYLOADS
    assert f"claims {length:,} bytes, over the limit of 1,073,741,824" in error.cause
    assert RAW.align(file, file.size - 5) == file.size


def test_records_larger_than_a_block(tmp_path):
    payloads = [b"", b"a" * 3_000_000, b"", b"b" * (2**20 - 16), b"c"]
    assert read_values(RAW, save(tmp_path / "file", frames(payloads))) == payloads


@pytest.mark.parametrize(
    ("features", "error"),
    [({}, ValueError), (["id"], TypeError), ({"id": int}, TypeError), ({1: Feature(int)}, TypeError)],
)
def test_bad_features(features, error):
    with pytest.raises(error, match="features"):
        TFRecordFormat(features)


def test_settings_tell_features_apart():
    features = [Feature(int), Feature("int32"), Feature(int, 2), Feature(int, default=0), Feature(str)]
    formats = [RAW, *(TFRecordFormat({"x": feature}) for feature in features)]
    assert len({json.dumps(format.settings()) for format in formats}) == len(formats)
