import gzip
import json
import random
from itertools import pairwise
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import (
    blocks_of,
    check_cuts,
    damaged,
    prepared,
    quarters,
    quick,
    records,
    rows_of,
    saved,
    values,
    values_in,
)

from distinput import Dataset
from distinput.errors import DataError
from distinput.formats import jsonl
from distinput.formats.base import BadRecord
from distinput.formats.jsonl import JsonlFormat
from distinput.spec import ArraySpec

ROWS = [
    {"id": 1, "day": "2024-01-02", "tokens": [], "meta": {"score": 1.0, "ok": True}},
    {"id": 2, "day": "2024-01-03", "tokens": [3, 4], "meta": {"score": 0.5, "ok": False}},
]


def dumped(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


CLEAN = dumped(ROWS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        "".join("\ufeff" + dumped([row]) for row in ROWS),
        CLEAN.replace("\n", "\r"),
        json.dumps(ROWS),
        "\ufeff\n " + json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\n\n",
        CLEAN.replace("\n", " \n\n\t\n  "),
        CLEAN.replace("1.0", "1"),
        dumped([ROWS[0], dict(reversed(ROWS[1].items()))]),
    ],
)
def test_files_as_people_save_them(content):
    assert values_in(JsonlFormat(), content) == ROWS
    form = JsonlFormat(dtypes={"meta.score": float})
    assert values_in(form, content) == ROWS
    assert form.spec() == {
        "id": ArraySpec((), np.dtype("int64")),
        "day": ArraySpec((), np.dtype(object)),
        "tokens": ArraySpec((None,), np.dtype("int64")),
        "meta": {"score": ArraySpec((), np.dtype("float64")), "ok": ArraySpec((), np.dtype(bool))},
    }


def test_a_missing_key_is_a_null():
    content = '{"f": 0.5, "s": "NA", "m": {"n": 1}, "l": [1]}\n{}\n'
    assert values_in(JsonlFormat(), content)[1] == {"f": "NaN", "s": None, "m": None, "l": None}
    assert values_in(JsonlFormat(), '{"i": 1, "b": true}\n{}\n')[1] == {"i": "NaN", "b": None}
    filled = values_in(JsonlFormat(fill={"m.n": -1, "l": []}), content)
    assert filled[1] == {"f": "NaN", "s": None, "m": {"n": -1}, "l": []}


def test_columns_and_stated_types():
    dtypes = {"tokens": "int16", "meta.score": "float32", "day": "datetime64[D]", "new": pa.list_(pa.int8())}
    form = JsonlFormat(["tokens", "meta", "day", "new"], dtypes=dtypes, fill={"new": [7]})
    row = values_in(form, CLEAN)[1]
    assert (list(row), row["day"].day, row["new"]) == (["tokens", "meta", "day", "new"], 3, [7])
    assert (form.spec()["tokens"].dtype, form.spec()["meta"]["score"].dtype) == ("int16", "float32")


def prepared_on_first_line(form, path):
    sample = JsonlFormat._sample
    with mock.patch.object(JsonlFormat, "_sample", lambda *args, **options: sample(*args, **options)[:1]):
        form, (file,) = prepared(form, path)
    return form, file


def elements(form, file):
    """With their types, which `records` hides."""
    return [row for block in form.read(file, 0, None) for row in rows_of(block)]


@pytest.mark.parametrize("columns", [None, ["x"]])
@pytest.mark.parametrize(
    "cells",
    [
        [[{"role": "user", "content": [{"text": "hi"}]}, {"role": "bot", "calls": [{"n": 1}]}]],
        [[[0, 4, "CITY"]], []],
        [["a", "b"], []],
        [{"a": 1}, {"b": 2}, None],
        [{}],
        [{"n": 1, "l": [2]}],
        [1, "?", [2]],
        ["half \ud83d", "\ude00"],
    ],
    ids=ascii,
)
def test_what_is_irregular_stays_as_written(columns, cells):
    with saved(dumped({"x": cell, "y": 0} for cell in cells)) as path:
        form, (file,) = prepared(JsonlFormat(columns), path)
        assert json.dumps([row["x"] for row in elements(form, file)]) == json.dumps(cells)


@pytest.mark.parametrize("columns", [None, ["x"]])
@pytest.mark.parametrize(
    ("early", "late"),
    [
        (None, 2.5),
        (1, 0.5),
        (1, 2**70),
        ("a", 1),
        (True, None),
        ([1], [1, None]),
        ([1], ["a"]),
        ([1], None),
        ({"a": 1}, {"a": 2, "b": [{}]}),
        ({"a": "x"}, {"b": "y"}),
    ],
    ids=str,
)
def test_a_late_type_or_key_is_kept(columns, early, late):
    with saved(dumped({"x": cell, "y": 0} for cell in (early, late, early))) as path:
        form, file = prepared_on_first_line(JsonlFormat(columns), path)
        assert [row["x"] for _, row in records(form, file)] == [early, late, early]


def test_half_an_emoji_in_a_key():
    rows = [{"a": 1, "\ud83d": 2}]
    assert values_in(JsonlFormat(), dumped(rows)) == rows


def test_columns_cannot_name_a_part():
    with pytest.raises(DataError, match=r"whole keys, not \['meta.ok'\]"):
        values_in(JsonlFormat(["meta.ok"]), CLEAN)


def test_a_late_column_is_kept_where_it_shows():
    rows = [{"a": 1}, {"a": 2, "rare": [1, "x"]}, [3], {"a": 4}]
    with saved(dumped(rows)) as path:
        assert elements(*prepared_on_first_line(JsonlFormat(), path)) == rows


def test_naming_a_part_makes_columns_of_it():
    content = dumped([{"turns": [{"n": 1}, {"s": "a"}], "tags": ["x", None], "meta": {}}])
    form = JsonlFormat(dtypes={"meta.s": str}, fill={"turns.n": 0, "tags.item": ""})
    assert values_in(form, content) == [
        {"turns": {"n": [1, 0], "s": [None, "a"]}, "tags": ["x", ""], "meta": {"s": None}}
    ]
    assert form.spec()["tags"] == ArraySpec((None,), np.dtype(object))


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-3, 3)
    | st.sampled_from([0.5, np.nan, 2**63, 10**25, "a", "NaN,"])
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@settings(quick, max_examples=300)
@given(
    st.sampled_from([1, 0.5, "a", True, [1], [0.5], {"a": 1}, {"a": {"b": [1]}, "b": "a"}]),
    st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), max_size=4),
    st.sampled_from([None, ["x"]]),
)
def test_a_row_does_not_depend_on_its_neighbours(first, rows, columns):
    with saved(dumped([{"x": first}, *rows])) as path:
        fill = {"x.a": None} if isinstance(first, dict) else None  # which makes columns of its fields
        form, file = prepared_on_first_line(JsonlFormat(columns, fill=fill), path)
        bounds = [position for position, _ in records(form, file)]
        alone = [
            row
            for start, stop in pairwise([*bounds, file.size])
            for block in form.read(file, start, stop)
            for row in rows_of(block)
        ]
        assert repr(alone) == repr(elements(form, file))
        assert len(alone) == len(rows) + 1


@quick
@given(
    st.lists(
        st.recursive(st.text('a"\\,[]{}\n'), lambda inner: st.lists(inner, max_size=3), max_leaves=4),
        max_size=5,
    ),
    st.sampled_from([None, 1]),
    st.integers(1, 30),
)
def test_an_array_gives_its_items_from_any_of_them_on(items, indent, block):
    with saved(gzip.compress(json.dumps(items, indent=indent).encode()), "data.gz") as path:
        form, (file,) = prepared(JsonlFormat(), path)
        with blocks_of(block):
            whole = list(records(form, file))
            assert [value for _, value in whole] == items
            for index, (position, _) in enumerate(whole):
                assert list(records(form, file, position)) == whole[index:]
                assert form.locate(file, position).startswith(f"record {index + 1} ")


@pytest.mark.parametrize(
    ("rest", "cause"),
    [("", "not closed"), ('{"a": 2', "not closed"), ("2}", "not closed"), ("]\n,[1]", "Text follows")],
)
def test_a_damaged_array_is_reported_after_its_items(rest, cause):
    with saved('[\n{"a": 1},' + rest) as path:
        form, (file,) = prepared(JsonlFormat(), path)
        seen = []
        with pytest.raises(BadRecord, match=cause):
            seen.extend(value for _, value in records(form, file))
        assert seen == [{"a": 1}]


def test_arrays_and_lines_in_one_folder(tmp_path):
    (tmp_path / "0").write_text(CLEAN)
    (tmp_path / "1").write_text(json.dumps(ROWS))
    assert values(JsonlFormat(), tmp_path) == ROWS * 2
    (tmp_path / "0").write_text("[1, 2]\n[3]\n")
    assert values(JsonlFormat(), tmp_path) == [[1, 2], [3], ROWS]


def test_nan_is_a_null_outside_strings():
    text = 'a \\" NaN, b'
    rows = values_in(JsonlFormat(), dumped([{"s": text, "x": [np.nan, 1.5]}, {"s": np.nan, "x": []}]))
    assert rows == [{"s": text, "x": ["NaN", 1.5]}, {"s": None, "x": []}]


def test_lines_longer_than_a_block():
    rows = [{**ROWS[1], "day": "x" * size} for size in (1, 3 << 20, 1)]
    assert values_in(JsonlFormat(), dumped(rows)) == rows


def test_numbers_that_only_python_parses():
    rows = [{"x": -np.inf}, {"x": 10**30}, {"x": 0.5}]
    assert values_in(JsonlFormat(), dumped(rows)) == [{"x": -np.inf}, {"x": 1e30}, {"x": 0.5}]


def test_large_integers_are_never_rounded():
    rows = [{"a": 2**63 - 1, "b": 2**64 - 1}]
    assert values_in(JsonlFormat(), dumped(rows)) == rows
    rows = [{"a": 2**64, "b": 2**53 + 1}, {"a": 1, "b": None}]
    assert values_in(JsonlFormat(), dumped(rows)) == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1', "not one JSON value"),
        (b'{"a": 1} {"a": 2}', "Extra data"),
        (b"[1]", "has no columns"),
        (b'{"a": 1.5}', "'a' is int64, as dtypes= says, but has 1.5"),
        (b'{"a": "1"}', 'but has "1"'),
        (b'{"a": 99999999999999999999}', "dtypes="),
        (b'{"a": 1, "ignored": "\xe9"}', "encoding="),
        (b'{"a": 1, "s": "\xe9"}', "encoding="),
        (b'{"s": "x"}', "fill={'a'"),
        (b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "too deeply"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_line_is_stepped_over(line, cause):
    good = b'{"a": 0, "s": "x"}\n'
    with saved(good + line + b"\n" + good) as path:
        form, (file,) = prepared(JsonlFormat(["a", "s"], dtypes={"a": int}), path)
        first, bad, last = (value for _, value in records(form, file))
        assert first == last == {"a": 0, "s": "x"}
        assert cause in bad.cause
        assert form.locate(file, bad.position) == "line 2"


def test_objects_that_share_or_span_lines_do_not_cancel_out():
    rows = values_in(JsonlFormat(), '{"a": 1}\n{"a": 2}{"a": 3}\n{"a":\n4}\n')
    assert [isinstance(row, BadRecord) for row in rows] == [False, True, True, True]


def test_a_shard_that_lacks_a_requested_column_is_named(tmp_path, monkeypatch):
    for index in range(20):
        (tmp_path / f"{index:02}").write_text(dumped([{"body" if index == 6 else "text": "a"}] * 2))
    with pytest.raises(DataError, match=r"06, line 1: The columns \['text'\] are missing"):
        values(JsonlFormat(["text"]), tmp_path)
    with pytest.raises(DataError, match=r"\['b', 'c'\] are missing"):
        values(JsonlFormat(["text", "b", "c"]), tmp_path)
    assert values(JsonlFormat(["text"], fill={"text": None}), tmp_path)[11:13] == [
        {"text": "a"},
        {"text": None},
    ]
    assert values(JsonlFormat(), tmp_path)[12] == {"text": None, "body": "a"}
    monkeypatch.setattr(jsonl, "PROBED_FILES", 2)
    assert "['text'] are missing" in values(JsonlFormat(["text"]), tmp_path)[12].cause


def test_an_object_on_many_lines_is_refused():
    with pytest.raises(DataError, match=r"line 1: .*Each line must be one JSON value"):
        values_in(JsonlFormat(), json.dumps({"data": ROWS}, indent=2))


@quick
@given(
    st.lists(
        st.fixed_dictionaries({"s": st.text(), "l": st.lists(st.integers(-9, 9), max_size=3)}), max_size=6
    ),
    st.lists(st.floats(0, 1), max_size=4),
    st.integers(1, 60),
)
def test_any_cut_gives_what_was_written(rows, cuts, block):
    with saved(dumped(rows)) as path:
        form, (file,) = prepared(JsonlFormat(), path)
        with blocks_of(block):
            assert check_cuts(form, file, [int(cut * file.size) for cut in cuts]) == rows


def test_four_workers_each_read_a_quarter():
    counts, shares = quarters(JsonlFormat(), b'{"text": "%s"}\n' % (b"x" * 100) * 20_000)
    assert counts == [5000] * 4
    assert max(shares) < 0.29


def test_damage_never_moves_a_line():
    for seed in range(100):
        content = damaged(CLEAN.encode() * 3, random.Random(seed))
        rows = values_in(JsonlFormat(["id"]), content)
        lines = [line for line in content.split(b"\n") if line.strip(b" \t\r")]
        for row, line in zip(rows, lines, strict=True):
            assert isinstance(row, BadRecord) or row["id"] == json.loads(line.decode("latin-1"))["id"]


def test_late_types_and_chat_turns_reach_replicas(strategies, tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "SAMPLE_BYTES", 200)
    late = [{"n": 0.5, "s": "\ud83d"}, {"n": None, "s": [{"role": "user", "calls": [1]}]}]
    rows = [{"n": n, "s": "text"} for n in range(40)] + late
    (tmp_path / "rows.jsonl").write_text(dumped(rows))
    dataset = Dataset.from_jsonl(tmp_path / "rows.jsonl")
    with strategies(2, 2).distribute_dataset(dataset.take(41).batch(8)) as steps:
        found = [
            pair for step in steps for part in step.values for pair in zip(part["n"], part["s"], strict=True)
        ]
    assert found == [(row["n"], row["s"]) for row in rows[:41]]
    with strategies(2, 2).distribute_dataset(dataset.map(lambda row: json.dumps(row["s"])).batch(8)) as steps:
        assert [json.loads(s) for step in steps for part in step.values for s in part] == [
            row["s"] for row in rows
        ]
