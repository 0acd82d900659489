import json
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import (
    blocks_of,
    check_cuts,
    damaged,
    prepared,
    quarters,
    quick,
    records,
    saved,
    values,
    values_in,
)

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
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CLEAN = dumped(ROWS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", " \n\n\t\n  "),
        CLEAN.replace("1.0", "1"),
        dumped([ROWS[0], dict(reversed(ROWS[1].items()))]),
    ],
)
def test_files_as_people_save_them(content):
    form = JsonlFormat()
    assert values_in(form, content) == ROWS
    assert form.spec() == {
        "id": ArraySpec((), np.dtype("int64")),
        "day": ArraySpec((), np.dtype(object)),
        "tokens": ArraySpec((None,), np.dtype("int64")),
        "meta": {"score": ArraySpec((), np.dtype("float64")), "ok": ArraySpec((), np.dtype(bool))},
    }


def test_a_missing_key_is_a_null():
    content = '{"f": 0.5, "s": "NA", "m": {"n": 1}, "l": [1]}\n{}\n'
    assert "fill={'m.n'" in values_in(JsonlFormat(), content)[1].cause
    filled = values_in(JsonlFormat(fill={"m.n": -1, "l": []}), content)
    assert filled[1] == {"f": "NaN", "s": None, "m": {"n": -1}, "l": []}


def test_columns_and_stated_types():
    dtypes = {"tokens": "int16", "meta.score": "float32", "day": "datetime64[D]", "new": pa.list_(pa.int8())}
    form = JsonlFormat(["tokens", "meta", "day", "new"], dtypes=dtypes, fill={"new": [7]})
    row = values_in(form, CLEAN)[1]
    assert (list(row), row["day"].day, row["new"]) == (["tokens", "meta", "day", "new"], 3, [7])
    assert (form.spec()["tokens"].dtype, form.spec()["meta"]["score"].dtype) == ("int16", "float32")


def test_an_object_that_never_has_keys_is_left_out():
    assert values_in(JsonlFormat(), '{"a": 1, "meta": {}, "l": [{}]}') == [{"a": 1}]
    assert values_in(JsonlFormat(dtypes={"meta.s": str}), '{"meta": {}}') == [{"meta": {"s": None}}]
    with pytest.raises(DataError, match="no columns"):
        values_in(JsonlFormat(), '{"meta": {}}')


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
    with pytest.raises(DataError, match=r"'a' .* 64 bits"):
        values_in(JsonlFormat(), dumped([{"a": 2**64}]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1', "not one JSON object"),
        (b'{"a": 1} {"a": 2}', "Extra data"),
        (b"[", "one JSON array"),
        (b"null", "not an object"),
        (b"[1]", "not an object"),
        (b'{"a": 1.5}', "'a' is int64, but has 1.5"),
        (b'{"a": "1"}', "'a' is int64, but has \"1\""),
        (b'{"a": 99999999999999999999}', "dtypes="),
        (b'{"a": 1, "b": 2}', "Key 'b'"),
        (b'{"a": 1, "a": 2}', "more than once"),
        (b'{"a": 1, "s": "\xe9"}', "encoding="),
        (b'{"s": "x"}', "fill={'a'"),
        (b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "too deeply"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_line_is_stepped_over(line, cause, monkeypatch):
    good = b'{"a": 0, "s": "x"}\n'
    monkeypatch.setattr(jsonl, "SAMPLE_BYTES", len(good))
    with saved(good + line + b"\n" + good) as path:
        form, (file,) = prepared(JsonlFormat(), path)
        first, bad, last = (value for _, value in records(form, file))
        assert first == last == {"a": 0, "s": "x"}
        assert cause in bad.cause
        assert form.locate(file, bad.position) == "line 2"


def test_objects_that_share_or_span_lines_do_not_cancel_out():
    rows = values_in(JsonlFormat(), '{"a": 1}\n{"a": 2}{"a": 3}\n{"a":\n4}\n')
    assert [isinstance(row, BadRecord) for row in rows] == [False, True, True, True]


def test_the_odd_value_out_is_the_bad_one():
    bad, *good = values_in(JsonlFormat(), dumped([{"a": "?"}, {"a": 1}, {"a": 2}]))
    assert bad.position == 0 and good == [{"a": 1}, {"a": 2}]


def test_missing_columns_and_different_schemas(tmp_path):
    for name, row in {"1": {"a": "x"}, "2": {"a": "y", "b": "z"}}.items():
        (tmp_path / name).write_text(dumped([row]))
    (tmp_path / "0").write_text("")
    with pytest.raises(DataError, match="1, line 1: Column 'b' is missing"):
        values(JsonlFormat(), tmp_path)
    with pytest.raises(DataError, match="Column 'c' is missing"):
        values(JsonlFormat(["a", "c"]), tmp_path)
    assert values(JsonlFormat(["a"]), tmp_path) == [{"a": "x"}, {"a": "y"}]
    assert [row["b"] for row in values(JsonlFormat(dtypes={"b": str}), tmp_path)] == [None, "z"]
    assert values(JsonlFormat(), tmp_path / "0") == []


def test_a_json_document_is_not_json_lines():
    with pytest.raises(DataError, match=r"line 1: .*JSON"):
        values_in(JsonlFormat(), json.dumps(ROWS, indent=2))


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
