import datetime
import io
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import check_cuts, prepared, quarters, quick, records, saved, values, values_in

from distinput.errors import DataError
from distinput.formats.base import BadRecord
from distinput.formats.parquet import ParquetFormat
from distinput.spec import ArraySpec

DAY = datetime.datetime(2024, 1, 2)


def written(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, **options)
    return buffer.getvalue()


def spec(dtype, *shape):
    return ArraySpec(shape, np.dtype(dtype))


@pytest.mark.parametrize(
    ("array", "expected_spec", "expected"),
    [
        (pa.array([1, 2], pa.uint8()), spec("uint8"), None),
        (pa.array([True, False]), spec(bool), None),
        (pa.array([0.5, None], pa.float32()), spec("float32"), [0.5, "NaN"]),
        (pa.array(["a", None]), spec(object), None),
        (pa.array(["a", None], pa.string_view()), spec(object), None),
        (pa.array([b"a\0", b"\xff\0"], pa.binary(2)), spec(object), None),
        (pa.array(["a", None]).dictionary_encode(), spec(object), None),
        (pa.array([None, None]), spec(object), None),
        (pa.array([Decimal("0.10"), None]), spec(object), None),
        (pa.array([DAY, DAY]), spec("datetime64[us]"), None),
        (pa.array([DAY.date()] * 2), spec("datetime64[D]"), None),
        (pa.array([[1], [2, 3]], pa.large_list(pa.int32())), spec("int32", None), None),
        (pa.array([[], ["a", None]]), spec(object, None), None),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)), spec("int8", 2), None),
        (pa.array([[[1, 2]], []], pa.list_(pa.list_(pa.int8(), 2))), spec("int8", None, 2), None),
        (pa.array([[[1], [2, 3]], [[]]]), spec(object, None), None),
        (pa.array([{"a": {"b": 1}}, {"a": {"b": 2}}]), {"a": {"b": spec("int64")}}, None),
        (pa.array([[{"a": 1}, {"a": 2}], []]), {"a": spec("int64", None)}, [{"a": [1, 2]}, {"a": []}]),
        (
            pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
            {"key": spec(object, None), "value": spec("int8", None)},
            [{"key": ["k"], "value": [1]}, {"key": [], "value": []}],
        ),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3)),
            spec("int64", 2, 3),
            np.arange(12).reshape(2, 2, 3).tolist(),
        ),
    ],
    ids=lambda value: str(value.type) if isinstance(value, pa.Array) else "",
)
def test_column_types(array, expected_spec, expected):
    with saved(written({"x": array})) as path:
        form, (file,) = prepared(ParquetFormat(), path)
        assert form.spec() == {"x": expected_spec}
        assert check_cuts(form, file, []) == [{"x": x} for x in expected or array.to_pylist()]


@pytest.mark.parametrize(
    ("cells", "name", "value", "filled"),
    [
        ([1, None, 3], "x", -1, -1),
        ([True, None, True], "x", False, False),
        ([DAY, None, DAY], "x", DAY, DAY),
        ([[1], None, [2]], "x", [], []),
        ([[1], [None], [2]], "x", 0, [0]),
        ([{"a": 1}, None, {"a": 2}], "x.a", 0, {"a": 0}),
    ],
)
def test_a_null_is_a_bad_record_unless_filled(cells, name, value, filled):
    content = written({"x": cells})
    first, bad, last = values_in(ParquetFormat(), content)
    assert (first["x"], bad.position, last["x"]) == (cells[0], 1, cells[2])
    assert f"fill={{{name!r}" in bad.cause
    assert values_in(ParquetFormat(fill={name: value}), content)[1] == {"x": filled}


def test_columns_come_in_the_order_asked_for():
    content = written({"a": [1], "b": [{"c": 2}], "b.c": [3], "__index_level_0__": [9]})
    assert list(values_in(ParquetFormat(), content)[0]) == ["a", "b", "b.c"]
    assert list(values_in(ParquetFormat(["b.c", "a"]), content)[0].items()) == [("b.c", 3), ("a", 1)]
    with pytest.raises(DataError, match=r"data, row 0: Column 'd' is missing"):
        values_in(ParquetFormat(["d"]), content)


def test_partition_folders_become_columns(tmp_path):
    root = tmp_path / "run=7"
    table = {"x": [1, 2, 3], "year": [2023, 2024, 2024], "zip": ["01", "a/b", None]}
    pq.write_to_dataset(pa.table(table), root, ["year", "zip"])
    for marker in ("_SUCCESS", "_metadata", "year=2023/.part.crc"):
        (root / marker).write_text("not data")
    for files in (root, root / "**" / "*.parquet"):
        assert sorted(values(ParquetFormat(), files), key=lambda row: row["x"]) == pa.table(table).to_pylist()
    assert values(ParquetFormat(["year", "run"]), root / "year=2023") == [{"year": 2023, "run": 7}]


def test_files_must_agree(tmp_path):
    agreeing = [
        written({"x": [1], "s": [None], "l": [[]]}),
        b"",
        written({"l": [[0.5]], "s": pa.array(["a"], pa.large_string()), "x": [2]}),
        written({"x": [3], "s": ["b"], "l": [[1.5]]}),
    ]
    differing = {
        "'x' is double here, but int64": written({"x": [0.5], "s": ["a"], "l": [[0.5]]}),
        "'s' is missing": written({"x": [1], "l": [[0.5]]}),
        "'y' is not in the first file": written({"x": [1], "s": ["a"], "l": [[0.5]], "y": [1]}),
        "no Parquet footer": agreeing[0][:-9],
    }
    for index, content in enumerate([*agreeing, *differing.values()]):
        (tmp_path / str(index)).write_bytes(content)
    form, files = prepared(ParquetFormat(), tmp_path)
    blocks = [block.data for file in files[:4] for block in form.read(file, 0, None)]
    assert [(data["s"][0], data["l"].dtype) for data in blocks] == [(s, "float64") for s in (None, "a", "b")]
    for file, cause in zip(files[4:], differing, strict=True):
        with pytest.raises(BadRecord, match=cause):
            list(form.read(file, form.align(file, file.size // 9), form.align(file, file.size)))


@quick
@given(st.integers(0, 30), st.integers(1, 12), st.lists(st.floats(0, 1), max_size=4))
def test_any_cut_gives_what_was_written(count, group, cuts):
    columns = {"x": pa.array(range(count), pa.int64()), "l": [[1] * (n % 3) for n in range(count)]}
    with saved(written(columns, row_group_size=group)) as path:
        form, (file,) = prepared(ParquetFormat(), path)
        assert check_cuts(form, file, [int(cut * file.size) for cut in cuts]) == pa.table(columns).to_pylist()


def test_four_workers_each_read_a_quarter():
    content = written({"x": np.random.default_rng(0).random(320_000)}, row_group_size=20_000)
    counts, shares = quarters(ParquetFormat(), content)
    assert counts == [80_000] * 4
    assert max(shares) < 0.3


def test_a_large_row_group_streams_in_flat_memory(tmp_path):
    cells = pa.array([bytes(1 << 16)] * 16)
    options = {"compression": None, "use_dictionary": False, "write_batch_size": 16}
    pq.write_table(pa.table({"x": pa.chunked_array([cells] * 200)}), tmp_path / "data", **options)
    form, (file,) = prepared(ParquetFormat(), tmp_path)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in form.read(file, 0, None)]
    assert len(held) > 10 and max(held) < file.size / 3


def test_a_damaged_page_is_reported_after_the_rows_before_it():
    content = bytearray(written({"x": np.arange(300)}, row_group_size=100, write_page_checksum=True))
    content[pq.read_metadata(pa.BufferReader(content)).row_group(1).column(0).data_page_offset - 9] ^= 1
    with saved(bytes(content)) as path:
        form, (file,) = prepared(ParquetFormat(), path)
        seen = []
        with pytest.raises(BadRecord, match="Row group 1") as caught:
            seen.extend(records(form, file))
    assert len(seen) == caught.value.position == 100


def test_damage_gives_only_clean_errors():
    content = written({"x": range(40), "s": [["a"], []] * 20}, row_group_size=20, write_page_checksum=True)
    refused = 0
    for seed in range(300):
        data, generator = bytearray(content), random.Random(seed)
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            assert len(values_in(ParquetFormat(), bytes(data))) == 40
        except (DataError, BadRecord):
            refused += 1
    assert refused > 50


def test_nulls_in_a_map_can_be_filled(tmp_path):
    cells = pa.array([[("a", 1), ("b", None)], None], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"counts": cells}), tmp_path / "data")
    assert values(ParquetFormat(fill={"counts": [], "counts.value": -1}), tmp_path) == [
        {"counts": {"key": ["a", "b"], "value": [1, -1]}},
        {"counts": {"key": [], "value": []}},
    ]
