import datetime
import io
import json
import pickle
import random
import sys
from decimal import Decimal
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import check_cuts, prepared, quarters, quick, records, saved, values, values_in

from distinput.errors import DataError
from distinput.formats import parquet_rows
from distinput.formats.base import BadRecord, is_damage
from distinput.formats.parquet import ParquetFormat
from distinput.nest import leaves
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
    second = values_in(ParquetFormat(["x"], filters=[("n", "=", 1)]), written({"x": array, "n": [0, 1]}))
    assert second == [{"x": (expected or array.to_pylist())[1]}]


def folder_of(path, *shards):
    for index, shard in enumerate(shards):
        (path / str(index)).write_bytes(shard if isinstance(shard, bytes) else written(shard))
    return path


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("cells", "gap", "fill", "filled"),
    [
        ([1, None], "NaN", {"x": -1}, -1),
        ([True, None], "NaN", {"x": False}, False),
        ([DAY, None], None, {"x": DAY}, DAY),
        ([{"a": 1}, None], {"a": "NaN"}, {"x.a": 0}, {"a": 0}),
    ],
)
def test_gaps_read_as_pandas_reads_them_unless_filled(cells, gap, fill, filled, statistics):
    content = written({"x": cells}, write_statistics=statistics)
    form = ParquetFormat()
    assert values_in(form, content) == [{"x": cells[0]}, {"x": gap}]
    assert leaves(form.spec())[0].dtype.kind in "fM"
    assert values_in(ParquetFormat(fill=fill), content)[1] == {"x": filled}


@pytest.mark.parametrize("statistics", [True, False])
def test_gaps_never_round_a_value(statistics):
    content = written({"a": [2**53 + 1, None], "b": [None, -(2**60)]}, write_statistics=statistics)
    with pytest.raises(DataError, match=r"fill=\{'a': 0, 'b': 0\}"):
        values_in(ParquetFormat(), content)
    assert values_in(ParquetFormat(fill={"a": 0, "b": 0}), content)[0] == {"a": 2**53 + 1, "b": 0}


def test_null_lists_and_items_are_bad_records_unless_filled():
    content = written({"v": [[1], None, [None]], "w": [[[2]], None, [[None], None]]})
    _, cells, items = values_in(ParquetFormat(), content)
    assert "fill={'v': [], 'w': []}" in cells.cause and "fill={'v.item': 0, 'w.item': []}" in items.cause
    fill = {"v": [], "v.item": 0, "w": [], "w.item": [], "w.item.item": 9}
    assert values_in(ParquetFormat(fill=fill), content)[1:] == [
        {"v": [], "w": []},
        {"v": [0], "w": [[9], []]},
    ]
    assert values_in(ParquetFormat(["v"], fill={"v": 7}), content)[2] == {"v": [7]}


def test_nested_columns_are_pruned():
    content = written({"n": [1], "u": [{"a": 1, "b": {"c": 2, "d": 3}}], "l": [[{"a": 4, "b": 5}]]})
    assert values_in(ParquetFormat(["l.b", "u.b.d", "u.a"]), content) == [
        {"l": {"b": [5]}, "u": {"a": 1, "b": {"d": 3}}}
    ]
    with pytest.raises(DataError, match=r"\['u.z', 'm'\] are missing"):
        values_in(ParquetFormat(["u.a", "u.z", "m"]), content)


def test_far_dates_from_spark():
    content = written({"x": [datetime.datetime(9999, 12, 31)]}, use_deprecated_int96_timestamps=True)
    assert values_in(ParquetFormat(), content) == [{"x": datetime.datetime(9999, 12, 31)}]


class RefusedType(pa.ExtensionType):
    """Like the types that importing Ray Data registers, when they meet pickled metadata."""

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, details):
        raise ValueError("The metadata reached the registered type.")


@pytest.mark.parametrize(
    ("extension", "details", "cells", "shapes"),
    [
        ("tensor_v2", b"[2, 3]", [range(6)], [(2, 3)]),
        ("tensor", pickle.dumps((1, 300)), [range(300)], [(1, 300)]),
        (
            "variable_shaped_tensor",
            b"2",
            [{"data": range(6), "shape": shape} for shape in [(2, 3), (6, 1)]],
            [(2, 3), (6, 1)],
        ),
    ],
    ids=["json", "pickled", "varying"],
)
@pytest.mark.parametrize("is_imported", [False, True])
def test_tensors_of_ray_data_keep_their_shape(
    tmp_path, request, is_imported, extension, details, cells, shapes
):
    array = pa.array(json.loads(json.dumps(cells, default=list)))
    metadata = {"ARROW:extension:name": f"ray.data.arrow_{extension}", "ARROW:extension:metadata": details}
    field = pa.field("x", array.type, metadata=metadata)
    nested = pa.StructArray.from_arrays([array], fields=[field])
    pq.write_table(pa.table([array, nested], pa.schema([field, ("in", nested.type)])), tmp_path / "data")
    if is_imported and "ray.data" not in sys.modules:  # which takes seconds to import
        name = metadata["ARROW:extension:name"]
        pa.register_extension_type(RefusedType(array.type, name))
        request.addfinalizer(lambda: pa.unregister_extension_type(name))
    assert [np.shape(row["x"]) for row in values(ParquetFormat(["x"]), tmp_path)] == shapes
    assert [np.shape(row["in"]["x"]) for row in values(ParquetFormat(["in"]), tmp_path)] == shapes


def test_columns_come_in_the_order_asked_for():
    content = written({"a": [1], "b": [{"c": 2}], "b.c": [3], "__index_level_0__": [9]})
    assert list(values_in(ParquetFormat(), content)[0]) == ["a", "b", "b.c"]
    assert list(values_in(ParquetFormat(["b.c", "a"]), content)[0].items()) == [("b.c", 3), ("a", 1)]
    with pytest.raises(DataError, match=r"data, row 0: The columns \['d'\] are missing"):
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


@pytest.mark.parametrize(
    ("old", "new", "dtype", "expected"),
    [
        (pa.array([1], pa.int32()), [2**40], "int64", [1, 2**40]),
        ([1], [0.5], "float64", [1, 0.5]),
        ([None], [1], "float64", ["NaN", 1]),
        ([None], pa.array(["a"], pa.large_string()), "object", [None, "a"]),
        ([[]], [[1]], "int64", [[], [1]]),
        (pa.array([[1]], pa.large_list(pa.int8())), [[300]], "int64", [[1], [300]]),
        ([2**63 - 1], [Decimal("0.25")], "object", [2**63 - 1, Decimal("0.25")]),
        ([Decimal("1.5")], [Decimal("100.25")], "object", [Decimal("1.5"), Decimal("100.25")]),
        (
            pa.array([DAY], pa.timestamp("ms", "UTC")),
            pa.array([DAY], pa.timestamp("us", "+01:00")),
            "datetime64[us]",
            [DAY, DAY],
        ),
        ([{"a": 1}], [{"b": "x", "a": 2}], "int64", [{"a": 1, "b": None}, {"a": 2, "b": "x"}]),
        ([[{"a": 1}]], [[{"b": 2}]], "float64", [{"a": [1], "b": ["NaN"]}, {"a": ["NaN"], "b": [2]}]),
    ],
    ids=lambda value: "",
)
def test_types_widen_as_schemas_evolve(tmp_path, old, new, dtype, expected):
    form = ParquetFormat()
    assert values(form, folder_of(tmp_path, {"x": old}, {"x": new})) == [{"x": x} for x in expected]
    assert leaves(form.spec())[0].dtype == dtype


def test_added_columns_and_empty_shards(tmp_path):
    empty = {"x": pa.array([], pa.string()), "gone": []}
    folder_of(tmp_path, empty, b"", {"x": [1]}, {"n": [7], "s": ["a"], "l": [[1]], "x": [2]})
    with pytest.raises(DataError, match=r"2, row 0: .*fill=\{'l': \[\]\}"):
        values(ParquetFormat(), tmp_path)
    assert values(ParquetFormat(fill={"l": []}), tmp_path) == [
        {"x": 1, "n": "NaN", "s": None, "l": []},
        {"x": 2, "n": 7, "s": "a", "l": [1]},
    ]
    assert values(ParquetFormat(["n"], fill={"n": 0}), tmp_path) == [{"n": 0}, {"n": 7}]
    assert values(ParquetFormat(["s"]), tmp_path) == [{"s": None}, {"s": "a"}]


def test_shards_that_cannot_be_one_table_are_refused_at_once(tmp_path):
    folder_of(tmp_path, {"a": [1], "b": ["x"], "text": ["t"]}, {"a": ["1"], "b": [[1]], "body": ["t"]})
    with pytest.raises(DataError, match=r"'a' is int64 in .*0, but string in .*1; 'b' is"):
        prepared(ParquetFormat(), tmp_path)
    with pytest.raises(DataError, match=r"1, row 0: The columns \['text'\] are missing"):
        prepared(ParquetFormat(["text"]), tmp_path)
    assert values(ParquetFormat(["text"], fill={"text": None}), tmp_path) == [{"text": "t"}, {"text": None}]


def test_widening_never_rounds(tmp_path):
    good, bad, _ = values(ParquetFormat(), folder_of(tmp_path, {"x": [1, 2**53 + 1]}, {"x": [0.5]}))
    assert good == {"x": 1} and "'x' is double in the dataset" in bad.cause


def test_a_damaged_shard_is_reported_when_it_is_read(tmp_path):
    form, (_, file) = prepared(ParquetFormat(), folder_of(tmp_path, {"x": [1]}, written({"x": [1]})[:-9]))
    assert form.row_groups(file) is None
    with pytest.raises(BadRecord, match="no Parquet footer"):
        list(form.read(file, form.align(file, file.size // 9), form.align(file, file.size)))


@pytest.mark.parametrize(
    ("filters", "groups"),
    [
        ([("day", ">=", 95)], 1),
        ([[("day", "<", 3), ("s", "=", "a")], [("day", "in", {41, 57})]], 3),
        (pc.field("u", "b") > 78, 3),
        ([("gap", "!=", 1)], 10),
        ([("day", "<", 0)], 0),
        (pc.scalar(True), 10),
    ],
    ids=str,
)
def test_filters_skip_row_groups_and_keep_positions(filters, groups):
    days = range(100)
    table = {
        "day": days,
        "s": ["a", "b"] * 50,
        "u": [{"a": -n, "b": n} for n in days],
        "gap": [1, None, 2, 3] * 25,
    }
    with saved(written(table, row_group_size=10)) as path:
        form, (file,) = prepared(ParquetFormat(["u.a"], filters=filters), path)
        found = [pair for group in form.row_groups(file) for pair in records(form, file, *group[:2])]
        assert found == [
            (n, {"u": {"a": -n}}) for n in pq.read_table(path, filters=filters)["day"].to_pylist()
        ]
        assert len(form.row_groups(file)) == groups


def test_filters_skip_partitions_without_opening_them(tmp_path):
    pq.write_to_dataset(pa.table({"x": range(6), "year": [1, 1, 2, 2, 3, 3]}), tmp_path, ["year"])
    (tmp_path / "year=3" / "damaged.parquet").write_text("?")
    assert values(ParquetFormat(["x"], filters=[("year", "=", 2), ("x", ">", 2)]), tmp_path) == [{"x": 3}]
    assert values(ParquetFormat(filters=[("year", "=", 7)]), tmp_path) == []


def test_filters_on_a_column_that_was_added(tmp_path):
    folder_of(tmp_path, {"x": [1]}, {"x": [2, 3], "n": [0, 1]})
    assert values(ParquetFormat(["x"], filters=[("n", "=", 1)]), tmp_path) == [{"x": 3}]


@pytest.mark.parametrize(
    "filters", [[("z", "=", 1)], [("x", "=", "a")], [("x", "~", 1)], "x > 1", [], pc.field("x")], ids=str
)
def test_bad_filters_are_refused_at_once(tmp_path, filters):
    with pytest.raises((DataError, ValueError), match="filters"):
        prepared(ParquetFormat(filters=filters), folder_of(tmp_path, {"x": [1]}))


@pytest.mark.parametrize("block_bytes", [1 << 20, 16])
def test_a_replaced_file_is_never_taken_for_damage(tmp_path, block_bytes):
    form, (file,) = prepared(ParquetFormat(), folder_of(tmp_path, {"x": [1, 2]}))
    folder_of(tmp_path, {"x": range(99)})
    form.block_bytes = block_bytes
    with pytest.raises(BadRecord, match="has changed") as caught:
        list(records(form, file))
    assert not is_damage(caught.value)


def test_batches_follow_the_block_size(tmp_path):
    form, (file,) = prepared(ParquetFormat(), folder_of(tmp_path, {"x": range(5000)}))
    form.block_bytes = 1 << 14
    assert [len(block.positions) for block in form.read(file, 100, 3000)] == [900, 1000, 1000]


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
        except DataError, BadRecord:
            refused += 1
    assert refused > 50


def test_nulls_in_a_map_can_be_filled(tmp_path):
    cells = pa.array([[("a", 1), ("b", None)], None], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"counts": cells}), tmp_path / "data")
    assert values(ParquetFormat(fill={"counts": [], "counts.value": -1}), tmp_path) == [
        {"counts": {"key": ["a", "b"], "value": [1, -1]}},
        {"counts": {"key": [], "value": []}},
    ]


def test_a_lack_of_memory_is_never_damage(tmp_path, monkeypatch):
    form, (file,) = prepared(ParquetFormat(), folder_of(tmp_path, {"x": [1]}))
    monkeypatch.setattr(parquet_rows, "open_reader", mock.Mock(side_effect=pa.ArrowMemoryError()))
    with pytest.raises(BadRecord) as caught:
        list(records(form, file))
    assert not is_damage(caught.value)
