import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import values
from record_files import tar_of

from distinput import Dataset
from distinput.errors import DataError
from distinput.formats.base import Misread
from distinput.formats.csv import CsvFormat
from distinput.formats.jsonl import JsonlFormat
from distinput.formats.parquet import ParquetFormat
from distinput.formats.tar import TarFormat
from distinput.formats.text import TextFormat
from distinput.formats.tfrecord import TFRecordFormat

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 77\n" % (b"f" * 64)
TAR = tar_of([("a.txt", b"one\ntwo\n")])
LINES = [TextFormat, CsvFormat, JsonlFormat]
pq.write_table(pa.table({"x": [1]}), PARQUET := io.BytesIO())


@pytest.mark.parametrize("form", [*LINES, ParquetFormat, TarFormat, TFRecordFormat])
@pytest.mark.parametrize("name", ["data", "data.gz"])
def test_a_git_lfs_pointer_is_called_one(tmp_path, form, name):
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises((DataError, Misread), match="git lfs pull"):
        values(form(), tmp_path / name)


@pytest.mark.parametrize("source", [Dataset.from_files, Dataset.from_npy])
def test_a_git_lfs_pointer_is_no_whole_file(tmp_path, source):
    (tmp_path / "data").write_bytes(POINTER)
    with pytest.raises(DataError, match="git lfs pull"):
        source(tmp_path / "data")


@pytest.mark.parametrize("form", LINES)
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("data", TAR, "from_tar"),
        ("data.gz", gzip.compress(TAR), "from_tar"),
        ("data", PARQUET.getvalue(), "from_parquet"),
        ("data", gzip.compress(b"a\n"), "compression='gzip'"),
        ("data", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "workbook"),
    ],
    ids=["tar", "tar.gz", "parquet", "gzip", "xls"],
)
def test_another_kind_of_file_is_refused_at_once(tmp_path, form, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=advice):
        values(form(), tmp_path / name)


@pytest.mark.parametrize(("name", "content"), [("1", TAR), ("1", POINTER), ("1.gz", POINTER)], ids=len)
def test_a_later_file_of_another_kind_is_never_skipped(tmp_path, name, content):
    (tmp_path / "0").write_text("a\n")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Misread, match="The file is a"):
        values(TextFormat(), tmp_path)


def test_utf16_is_never_skipped_into_garbage(tmp_path):
    (tmp_path / "data").write_text("one\ntwo\n", "utf-16")
    with pytest.raises(DataError, match="encoding='utf-16'"):
        list(Dataset.from_text(tmp_path / "data").ignore_errors())


@pytest.mark.parametrize("name", ["README_zh.md", "dataset_dict.json", "_change_data/0.txt"])
def test_more_that_lies_beside_shards(tmp_path, name):
    (tmp_path / "_change_data").mkdir()
    (tmp_path / name).write_text("other")
    (tmp_path / "0.txt").write_text("data")
    assert list(Dataset.from_text(tmp_path)) == ["data"]
