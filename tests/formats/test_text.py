import gzip
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import blocks_of, check_cuts, prepared, quarters, quick, records, saved, values, values_in

from distinput.formats import lines
from distinput.formats.base import BadRecord, Misread
from distinput.formats.csv import CsvFormat
from distinput.formats.jsonl import JsonlFormat
from distinput.formats.text import TextFormat


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", []),
        ("\ufeff", []),
        ("\n", [""]),
        ("\ufeffa\r\n\r\nb", ["a", "", "b"]),
        ("a\rb\u2028c\x0c\r\r\n\ufeffd\r", ["a\rb\u2028c\x0c\r", "\ufeffd\r"]),
    ],
)
def test_lines_end_only_at_newlines(content, expected):
    assert values_in(TextFormat(), content) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252", "utf-8-sig"])
def test_other_encodings(encoding):
    with saved("café\r\n€\nend".encode(encoding)) as path:
        form, (file,) = prepared(TextFormat(encoding), path)
        whole = list(records(form, file))
        assert [line for _, line in whole] == ["café", "€", "end"]
        assert list(records(form, file, whole[1][0])) == whole[1:]
        assert form.locate(file, whole[2][0]) == "line 3"
        assert form.can_cut(file) == (encoding == "utf-8-sig")


@pytest.mark.parametrize("last", ["", "\r", "\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_whose_lines_end_with_returns(tmp_path, encoding, last):
    (tmp_path / "0").write_bytes(f"é\r\rc{last}".encode(encoding))
    (tmp_path / "1").write_bytes("d\re\nf\n".encode(encoding))
    form, (file, other) = prepared(TextFormat(encoding), tmp_path)
    whole = list(records(form, file))
    assert [line for _, line in [*whole, *records(form, other)]] == ["é", "", "c", "d\re", "f"]
    assert list(records(form, file, whole[2][0])) == whole[2:]
    assert form.locate(file, whole[2][0]) == "line 3"


def test_returns_in_a_later_file_never_make_one_long_line(tmp_path):
    (tmp_path / "0").write_bytes(b"a\n")
    (tmp_path / "1").write_bytes(b"b\rc\r")
    with pytest.raises(Misread, match=r"lone \\r"):
        values(TextFormat(), tmp_path)


def test_an_unknown_encoding_is_refused():
    with pytest.raises(ValueError, match="not a text encoding"):
        TextFormat("hex")


def test_a_line_that_is_not_utf8_is_stepped_over():
    first, bad, last = values_in(TextFormat(), b"a\ncaf\xe9\nb\n")
    assert (first, bad.position, last) == ("a", 2, "b")
    assert "0xe9" in bad.cause and "encoding=" in bad.cause


@quick
@given(
    st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\r\n", "é".encode(), b"\xef\xbb\xbf", b"\xff"])),
    st.lists(st.integers(0, 30), max_size=5),
    st.integers(1, 9),
)
def test_any_cut_gives_the_same_records(pieces, cuts, block):
    content = b"".join(pieces)
    with saved(content) as path, blocks_of(block):
        form, (file,) = prepared(TextFormat(), path)
        cuts = [min(cut, file.size) for cut in cuts]
        found = check_cuts(form, file, cuts) if form.can_cut(file) else None
    if b"\xff" not in content and form.can_cut(file):
        expected = content.decode("utf-8-sig").replace("\r\n", "\n").split("\n")
        assert found == (expected if expected[-1] else expected[:-1])


def test_four_workers_each_read_a_quarter():
    counts, shares = quarters(TextFormat(), b"a line of some length\n" * 100_000)
    assert counts == [25_000] * 4
    assert max(shares) < 0.29


def test_a_truncated_stream_gives_its_whole_lines_and_then_an_error():
    content = gzip.compress("".join(f"{number}\n" for number in range(50_000)).encode())
    with saved(content[: len(content) // 2], "data.gz") as path:
        form, (file,) = prepared(TextFormat(), path)
        seen = []
        with pytest.raises(BadRecord, match="EOFError") as caught:
            seen.extend(line for _, line in records(form, file))
        assert len(seen) > 20_000 and seen == list(map(str, range(len(seen))))
        assert form.locate(file, caught.value.position) == f"line {len(seen) + 1}"


@pytest.mark.parametrize("content", [b"a\n", b"a\nb\nc\n"])
def test_a_file_that_changed_is_refused(content):
    with saved("a\nb\n") as path:
        form, (file,) = prepared(TextFormat(), path)
        path.write_bytes(content)
        with pytest.raises(OSError, match="has changed"):
            list(records(form, file))


def test_a_record_past_the_limit_is_refused_without_reading_it_all(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.write(b"ok\n")
        file.truncate(1 << 36)
    with pytest.raises(BadRecord, match=f"limit of {lines.MAX_RECORD_BYTES:,}") as caught:
        values(TextFormat(), tmp_path)
    assert caught.value.position == 3


@pytest.mark.parametrize(
    "form", [TextFormat(), CsvFormat(delimiter="|", header=True), JsonlFormat()], ids=lambda f: f.name
)
def test_memory_stays_flat(form, tmp_path):
    (tmp_path / "data.gz").write_bytes(gzip.compress((b'{"a": "%s"}\n' % (b"x" * 1000)) * 1000) * 64)
    form, (file,) = prepared(form, tmp_path)
    tracemalloc.start()
    count = sum(len(block.positions) for block in form.read(file, 0, None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 63_999
    assert peak < 16 << 20
