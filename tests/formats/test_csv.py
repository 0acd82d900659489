import csv
import hashlib
import io
import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import (
    blocks_of,
    check_cuts,
    comparable,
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
from distinput.formats import csv as csv_format
from distinput.formats.base import BadRecord, Misread
from distinput.formats.csv import CsvFormat
from distinput.formats.lines import LineFormat
from distinput.spec import ArraySpec

CLEAN = "id,name,score\n1,ann,0.5\n2,bob,2\n"
ROWS = [{"id": 1, "name": "ann", "score": 0.5}, {"id": 2, "name": "bob", "score": 2.0}]


@pytest.fixture
def short_sample(monkeypatch):
    """Only the first row decides the types."""
    sample = CsvFormat._sample
    monkeypatch.setattr(CsvFormat, "_sample", lambda *args: [next(sample(*args)).slice(0, 1)])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("id", '"id"'), {}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("ann", "'ann'"), {"quote": "'"}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", ":"), {"delimiter": ":"}),
        (CLEAN.rstrip(), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("\n", ",,,\r\n"), {}),
        ("\n" + CLEAN.replace("\n", "\n\n,,\n  \n"), {}),
        ('"id","name","score"\n"1","ann","0.5"\n"2","bob","2"', {}),
        ("id, name, score\n1, ann, 0.5\n2, bob, 2\n", {}),
        ('A 5" title\n\n' + CLEAN, {"skip_lines": 1}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN, {"header": ["id", "name", "score"]}),
        ("\ufeff" + CLEAN.partition("\n")[2], {"header": ["id", "name", "score"]}),
    ],
)
def test_files_as_people_save_them(content, options):
    assert values_in(CsvFormat(**options), content) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Report\n" + CLEAN, "skip_lines"),
        ("Report\n\n" + CLEAN.replace(",", ";"), "skip_lines"),
        ("Report,,2024\n" + CLEAN, "skip_lines"),
        ("1.5,2\n3,4\n", "looks like a row"),
        ("5.5,red\n4.5,blue\n", "looks like a row"),
        ("ann,0,1\nbob,3,1\n", "looks like a row"),
        ("ann,1950,2010\nbob,1931,1999\n", "looks like a row"),
        ("ham,Hello\nspam,Win\nham,Bye\n", "looks like a row"),
        ("Go.\tVa !\nRun.\tCours !\n", "looks like a row"),
        ("1.5,?,a\n2.5,3,b\n", "looks like a row"),
        ("img_1.jpg,cat\nimg_20.jpg,dog\n", "looks like a row"),
        ("a,b,c\n1,2,3\n?,-,4\n", r"\['a', 'b'\] have .* null_values=\['-', '\?'\]"),
        ("a,b\n" + "1,x\n" * 999 + "?,x\n", "null_values"),
        ("a,b\n" + "1.5,x\n" * 9 + "unknown,x\n", "null_values"),
        ("a,b\n1,x\n#DIV/0!,x\n", "null_values"),
        ("a;b\n1,5;2,5\n", "dtypes={'a': str, 'b': str}"),
        (f"a,b,c\n{2**53 + 1},{-(2**60)},1\n,,\n,,1\n", "fill={'a': 0, 'b': 0}"),
        ("a,a\n1,2\n", "More than one column is named 'a'"),
        ("a;b\n1;2,5\n", "'2,5'"),
        ("a,b;c\n1,2;3\n", "Pass delimiter="),
        (CLEAN.encode("utf-16"), "encoding="),
        (CLEAN.encode("utf-16-le"), "UTF-16"),
    ],
)
def test_ambiguous_files_are_refused_with_the_cause(content, cause):
    with pytest.raises(DataError, match=f"data, line 1: .*{cause}"):
        values_in(CsvFormat(), content)


@pytest.mark.parametrize(
    ("cells", "dtype", "expected"),
    [
        (["1", "-2"], "int64", [1, -2]),
        (["1", "2.5", "", "NA", " 1e3"], "float64", [1, 2.5, "NaN", "NaN", 1000]),
        (["TRUE", "false"], "bool", [True, False]),
        (["1", "", "NA", str(2**53)], "float64", [1, "NaN", "NaN", 2**53]),
        (["true", "", "false"], "float64", [1, "NaN", 0]),
        (["1", "2", "X"], "object", ["1", "2", "X"]),
        (["01", "?"], "object", ["01", "?"]),
        (["1", str(2**64 - 1)], "uint64", [1, 2**64 - 1]),
        (["1", str(2**64)], "object", ["1", str(2**64)]),
        (["12", "007"], "object", ["12", "007"]),
        (["+4930", "+3110"], "object", ["+4930", "+3110"]),
        (["NA", "null", "DE", "", '""'], "object", ["NA", "null", "DE", None, ""]),
        (["2024-01-02", "0x1f"], "object", ["2024-01-02", "0x1f"]),
    ],
)
def test_inferred_types(cells, dtype, expected):
    form = CsvFormat(["x"])
    assert values_in(form, "n,x\n" + "".join(f"0,{cell}\n" for cell in cells)) == [{"x": x} for x in expected]
    assert form.spec() == {"x": ArraySpec((), np.dtype(dtype))}


def test_stated_types_and_fill():
    dtypes = {"a": "int8", "b": str, "c": "datetime64[D]", "d": np.float32}
    form = CsvFormat(["d", "c", "b", "a"], dtypes=dtypes, fill={"a": -1, "b": "?", "d": 0})
    rows = values_in(form, "a,b,c,d\n007,1,2024-01-02,1\nNA,,2024-01-03,NaN\n")
    assert [(row["a"], row["b"], row["c"].day, row["d"]) for row in rows] == [(7, "1", 2, 1), (-1, "?", 3, 0)]
    assert [str(spec.dtype) for spec in form.spec().values()] == [
        "float32",
        "datetime64[D]",
        "object",
        "int8",
    ]


@pytest.mark.parametrize(
    "content",
    [
        "land,2019,2020\nde,1,2\n",
        "0,1,2,y\n1,1,1,a\n",
        ",0,1\n0,5,6\n",
        "x1,score\nx2,3\n",
        "q,a\nWhy?,So.\n",
    ],
)
def test_headers_that_are_no_rows(content):
    (row,) = values_in(CsvFormat(), content)
    assert list(row) == content.split("\n")[0].split(",")


WORDS = ["".join(letters) for letters in itertools.product("bcdfg", "aeiou", "klmnp", "aeiou")]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("question,answer", "how far is the {0},not far from {1}"),
        ("english,french", "{0}!,{1}."),
        ("zh,en", "{0}\u3002,{1}"),
        ("image.path,caption", "{0}.jpg,{1}"),
        ("path,speaker", "clips/{0},{1}"),
        ("path,speaker", "/{1}/{0},{1}"),
        ("url,title", "https://{0}.example/{1},{1}"),
        ("mail,name", "{0}@{1}.example,{1}"),
        ("sha,name", "{3},{1}"),
        ("word,class", "{0},{2}"),
    ],
)
def test_a_file_of_words_is_read_with_a_header_and_refused_without(header, row):
    pairs = enumerate(itertools.pairwise(WORDS))
    rows = [row.format(*pair, WORDS[-1 - n // 3], hashlib.sha1(b"%d" % n).hexdigest()) for n, pair in pairs]
    assert len(values_in(CsvFormat(), "\n".join([header, *rows]))) == len(rows)
    with pytest.raises(DataError, match=r"looks like a row.*header=False"):
        values_in(CsvFormat(), "\n".join(rows))
    assert len(values_in(CsvFormat(header=False), "\n".join(rows))) == len(rows)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Timestamp,What did you like most?", "1/2/2024 9:00,I liked the {0} most."),
        ("Would you come again?,What did you like most?", "yes,I liked the {0} most."),
        ("What is your name?,What did you like most?", "{0},I liked the {0} most."),
        ("baka,meaning", "{0},{0}"),
    ],
)
def test_a_header_may_be_like_some_of_its_cells(header, row):
    assert len(values_in(CsvFormat(), "\n".join([header, *map(row.format, WORDS)]))) == len(WORDS)


def test_shards_without_a_header_are_told_by_their_first_rows(tmp_path):
    (tmp_path / "0.csv").write_text("cat,chat\ndog,chien\n")
    (tmp_path / "1.csv").write_text("cow,vache\n")
    with pytest.raises(DataError, match=r"1\.csv.*header=False"):
        values(CsvFormat(), tmp_path)


def test_the_advice_for_ambiguous_files_works():
    assert values_in(CsvFormat(header=True), "10,20\n1,2\n") == [{"10": 1, "20": 2}]
    form = CsvFormat(null_values=["?", "-999"])
    assert values_in(form, 'a,b\n1,x\n ?,"?"\n-999,NA\n') == [
        {"a": 1, "b": "x"},
        {"a": "NaN", "b": None},
        {"a": "NaN", "b": "NA"},
    ]
    assert values_in(CsvFormat(fill={"a": 0}), f"a,b\n{2**53 + 1},x\n,x\n")[0]["a"] == 2**53 + 1


def test_new_arguments_leave_old_checkpoints_valid():
    assert CsvFormat().settings().keys() == {
        "columns",
        "dtypes",
        "fill",
        "delimiter",
        "header",
        "skip_lines",
        "encoding",
    }
    assert CsvFormat().settings() == CsvFormat(header=True).settings() != CsvFormat(quote=None).settings()


def test_a_late_gap_is_nan_unless_a_float_would_round_its_column(short_sample):
    with saved(f"n,id\n1,{2**60}\n,2\n3,\n4,5\n") as path:
        form, (file,) = prepared(CsvFormat(), path)
        first, gap, bad, last = (value for _, value in records(form, file))
    assert [first, gap, last] == [{"n": 1, "id": 2**60}, {"n": "NaN", "id": 2}, {"n": 4, "id": 5}]
    assert type(first["n"]) is int and "fill={'id': 0}" in bad.cause


def test_a_column_with_gaps_takes_late_floats_but_rounds_no_integer(monkeypatch):
    sample = CsvFormat._sample
    monkeypatch.setattr(CsvFormat, "_sample", lambda *args: [next(sample(*args)).slice(0, 2)])
    *good, bad = values_in(CsvFormat(), f"n,s\n1,a\n,a\n2.5,a\n{2**53 + 1},a\n")
    assert [row["n"] for row in good] == [1, "NaN", 2.5] and "would round" in bad.cause


@pytest.mark.parametrize("cells", [['"Wait.', "Here.", 'Stay."'], ['"Go," she said.'], ["a", '"b', "c"]])
def test_quotation_marks_in_a_tsv_never_join_rows_silently(cells):
    content = "n\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells))
    with pytest.raises(DataError, match="quote=None"):
        values_in(CsvFormat(), content)
    with saved(content) as path:
        form, (file,) = prepared(CsvFormat(quote=None), path)
        assert [row["text"] for row in check_cuts(form, file, range(file.size))] == cells


def test_quotation_marks_join_no_rows_of_a_tsv_with_one_column():
    with saved('text\n"Wait.\nStay."\n', "data.tsv") as path:
        with pytest.raises(DataError, match="quote=None"):
            prepared(CsvFormat(), path)
        assert values(CsvFormat(quote=None), path) == [{"text": '"Wait.'}, {"text": 'Stay."'}]


def test_quoted_lines_in_a_tsv():
    assert values_in(CsvFormat(), 'n\ttext\n1\t"a\nb"\n') == [{"n": 1, "text": "a\nb"}]
    assert values_in(CsvFormat(trust_quotes=True), 'n\ttext\n1\t"a\n\tb"\n') == [{"n": 1, "text": "a\n\tb"}]


def test_no_header():
    assert values_in(CsvFormat(header=False), "1,a\n2,b\n") == [{"f0": 1, "f1": "a"}, {"f0": 2, "f1": "b"}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"3,cat", "2 fields and the header 3"),
        (b"3,cat,1,1", "4 fields"),
        (b"3.5,cat,1", "'id' is int64, judging by the first rows, but has '3.5'"),
        (b"03,cat,1", "'03'"),
        (b"99999999999999999999,cat,1", "dtypes="),
        (b'3,"a "b" c",1', "closing quote"),
        (b'3,""b,1', "closing quote"),
        (b"3,caf\xe9,1", "encoding="),
        (b"3,a,1\r4,b,1", "stands alone"),
        (b"id,name,score", "repeats the header"),
    ],
)
def test_a_bad_row_is_stepped_over(row, cause, short_sample):
    with saved(CLEAN.encode().replace(b"\n2", b"\n" + row + b"\n2")) as path:
        form, (file,) = prepared(CsvFormat(), path)
        first, bad, last = (value for _, value in records(form, file))
        assert [first, last] == ROWS
        assert cause in bad.cause
        assert form.locate(file, bad.position) == "line 3"


def test_a_rare_word_among_numbers_is_a_bad_row():
    *good, bad = values_in(CsvFormat(), "x\n" + "1\n" * 99 + "#DIV/0!\n")
    assert good == [{"x": 1}] * 99 and "'#DIV/0!'" in bad.cause


def test_a_column_without_a_name_is_never_dropped_silently():
    assert values_in(CsvFormat(), ",x\n0,a\n") == [{"": 0, "x": "a"}]
    good, bad = values_in(CsvFormat(), "x,,\na,,\nb,,note\n")
    assert good == {"x": "a"} and "has no name" in bad.cause


@pytest.mark.parametrize(
    ("content", "cause", "options"),
    [
        ("Report,,\n" + CLEAN, "skip_lines=", {"skip_lines": 1}),
        ("sep=,\n" + CLEAN, "skip_lines=", {"skip_lines": 1}),
        (CLEAN.removeprefix("id,"), r"header=\[names\]", {"header": list(ROWS[0]), "skip_lines": 1}),
    ],
)
def test_a_file_without_a_good_row_is_refused_with_advice_that_works(content, cause, options):
    with saved(content) as path, pytest.raises(DataError, match=f"line 2: .*{cause}"):
        prepared(CsvFormat(), path)
    assert values_in(CsvFormat(**options), content) == ROWS


def test_sparks_escaped_quotes_are_named():
    assert "in Spark" in values_in(CsvFormat(), 'n,text\n1,a\n2,"say \\"hi\\" now"\n')[1].cause


def test_an_unclosed_quote_is_reported():
    *good, bad = values_in(CsvFormat(), CLEAN + '3,cat,"1\n4,dog,1\n')
    assert good == ROWS and "never closed" in bad.cause


def test_files_share_one_schema(tmp_path):
    contents = ["", "x,y\n", "x,y\n1,a\n", "y,x\nb,2.5\n", "x\n3\n", "x,y,z\n4,c,0\n"]
    for index, content in enumerate(contents):
        (tmp_path / f"{index}.csv").write_text(content)
    form, files = prepared(CsvFormat(), tmp_path)
    columns = [block.data["x"] for file in files[:4] for block in form.read(file, 0, None)]
    assert [(column.tolist(), column.dtype) for column in columns] == [([1], "float64"), ([2.5], "float64")]
    for file, cause in zip(files[4:], ["'y'. are missing", "'z'. are not in the first"], strict=True):
        with pytest.raises(BadRecord, match=cause):
            list(form.read(file, 0, None))
    assert values(CsvFormat(["x"]), tmp_path) == [{"x": x} for x in (1, 2.5, 3, 4)]
    assert values(CsvFormat(), tmp_path / "0.csv") == []


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"columns": "id"}, TypeError),
        ({"columns": ["id", "id"]}, ValueError),
        ({"dtypes": {"id": "decimal"}}, ValueError),
        ({"dtypes": [int]}, TypeError),
        ({"delimiter": "::"}, ValueError),
        ({"quote": ",", "delimiter": ","}, ValueError),
        ({"null_values": [-1]}, TypeError),
        ({"header": 0}, TypeError),
        ({"skip_lines": -1}, ValueError),
        ({"columns": ["age"]}, DataError),
        ({"dtypes": {"age": int}}, DataError),
        ({"fill": {"id": 0.5}}, DataError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=r"(?i)columns?|dtypes|delimiter|header|skip_lines|null_values"):
        values_in(CsvFormat(**options), CLEAN)


@quick
@given(
    st.lists(st.tuples(*[st.text('a,"\n\r', max_size=6)] * 2), max_size=12),
    st.lists(st.floats(0, 1), max_size=4),
    st.integers(1, 30),
)
def test_any_cut_gives_what_was_written(rows, cuts, block):
    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_ALL).writerows([("x", "y"), *rows])
    with saved(content.getvalue()) as path, pytest.MonkeyPatch.context() as patch:
        form, (file,) = prepared(CsvFormat(delimiter=","), path)
        patch.setattr(csv_format, "PROBE_BYTES", 2)
        with blocks_of(block):
            found = check_cuts(form, file, [int(cut * file.size) for cut in cuts])
    assert found == [{"x": x, "y": y} for x, y in rows]


@quick
@given(st.text('aa,,""\n\n\r\0\ufeff', max_size=50), st.lists(st.integers(0, 50), max_size=4))
def test_any_text_is_cut_consistently_and_read_as_python_reads_it(body, cuts):
    body = "a,a\n" + body  # A file without a good row is refused.
    with saved("x,y\n" + body) as path, pytest.MonkeyPatch.context() as patch:
        form, (file,) = prepared(CsvFormat(delimiter=",", header=True), path)
        patch.setattr(csv_format, "PROBE_BYTES", 1)
        found = check_cuts(form, file, [min(cut, file.size) for cut in cuts])
    expected = iter(csv.reader(io.StringIO(body, newline="")))
    assert all([row["x"] or "", row["y"] or ""] in expected for row in found if isinstance(row, dict))


@pytest.mark.parametrize("row", [b"%d,plain text,0.5\n", b'%d,"two\n1,""lines""",0.5\n'])
def test_four_workers_each_read_a_quarter(row):
    counts, shares = quarters(CsvFormat(), b"a,b,c\n" + b"".join(row % n for n in range(100_000, 200_000)))
    assert sum(counts) == 100_000 and min(counts) > 24_900
    assert max(shares) < 0.36


LOOKALIKE = "a,b\n" + "1,x\n" * 300_000 + '2,"' + "3,y\n" * 100_000 + '"\n' + "4,z\n" * 9


def test_a_long_field_that_looks_like_rows_is_not_cut():
    with saved(LOOKALIKE) as path:
        form, (file,) = prepared(CsvFormat(), path)
        assert form.align(file, file.size - 100_000) == file.size - 36


def test_a_cut_in_a_long_field_that_was_not_sampled_is_reported(monkeypatch):
    monkeypatch.setattr(csv_format, "SAMPLE_BYTES", 1)
    with saved(LOOKALIKE) as path:
        form, (file,) = prepared(CsvFormat(), path)
        with pytest.raises(BadRecord, match="not between two records") as caught:
            list(form.read(file, 0, form.align(file, file.size - 100_000)))
        assert form.locate(file, caught.value.position) == "line 300002"
        assert form.boundary(file, file.size - 100_000) == file.size - 36


@quick
@given(st.text('aa,,""\n\n', max_size=40), st.integers(4, 48))
def test_a_range_that_ends_cleanly_ended_at_a_true_boundary(body, byte):
    with saved("x,y\na,a\n" + body) as path:
        form, (file,) = prepared(CsvFormat(delimiter=",", header=True), path)
        whole, stop = comparable(records(form, file)), LineFormat.align(form, file, byte)
        try:
            before = comparable(records(form, file, 0, stop))
        except Misread:
            assert form.boundary(file, stop) > stop
        else:
            assert form.boundary(file, stop) == stop
            assert before + comparable(records(form, file, stop)) == whole


def test_damage_gives_only_clean_errors():
    refused = 0
    for seed in range(100):
        try:
            rows = values_in(CsvFormat(), damaged((CLEAN + '3,"c\n""d",1\n').encode(), random.Random(seed)))
            refused += any(isinstance(row, BadRecord) for row in rows)
        except DataError, BadRecord:
            refused += 1
    assert 20 < refused < 100
