import bz2
import gzip
import lzma
import random
import subprocess
import sys
import zipfile
import zlib

import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from distinput.formats.io.files import find_files

COMPRESSORS = {
    "gz": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
CONTENT = random.Random(0).randbytes(20_000) + b"a" * 600_000


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    names = ["b.txt", "a.txt", "_DSC1.txt", "k=1/c.txt", "_SUCCESS", ".a.txt.crc", "_temporary/0/d.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
        MemoryFileSystem().pipe(f"{tmp_path}/{name}", name.encode())
    yield str(tmp_path) if request.param == "local" else f"memory://{tmp_path}"
    MemoryFileSystem().rm(str(tmp_path), recursive=True)


def content_of(file):
    with file.open() as stream:
        return stream.read()


def names(files):
    return [content_of(file).decode() for file in find_files(files)]


def test_a_folder_gives_its_data_files_sorted(folder):
    assert names(folder) == names(f"{folder}/") == ["_DSC1.txt", "a.txt", "b.txt", "k=1/c.txt"]
    assert [file.depth for file in find_files(folder)] == [0, 0, 0, 1]


def test_globs_match_files_and_skip_markers_unless_named(folder):
    assert names(f"{folder}/*") == ["_DSC1.txt", "a.txt", "b.txt"]
    assert names(f"{folder}/**/[a-d].txt") == ["a.txt", "b.txt", "k=1/c.txt"]
    assert names(f"{folder}/_SUCCESS") == ["_SUCCESS"]
    assert names(f"{folder}/_temporary/*/*") == ["_temporary/0/d.txt"]


def test_a_list_keeps_its_order_and_repeats(folder):
    assert names([f"{folder}/b.txt", f"{folder}/[ab].txt"]) == ["b.txt", "a.txt", "b.txt"]


@pytest.mark.parametrize("error", [ValueError, FileNotFoundError])
def test_no_match_is_an_error_even_beside_a_match(folder, error):
    with pytest.raises(error, match=r"No files match .*\*.csv"):
        find_files([f"{folder}/a.txt", f"{folder}/*.csv"])
    with pytest.raises(error, match="empty"):
        find_files([])


def test_a_name_that_exists_is_not_a_glob_and_becomes_absolute(tmp_path, monkeypatch):
    (tmp_path / "a[1].txt").write_text("x")
    monkeypatch.chdir(tmp_path)
    assert [(file.path, file.size) for file in find_files("a[1].txt")] == [(str(tmp_path / "a[1].txt"), 1)]
    assert names([tmp_path, f"file://{tmp_path}", "*.txt"]) == ["x"] * 3


def test_a_chained_url_reads_inside_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.txt", "one")
        archive.writestr("b.txt", "two")
    assert names(f"zip://*.txt::{tmp_path}/all.zip") == ["one", "two"]


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="files must be"):
        find_files(3)
    with pytest.raises(ValueError, match="compression must be"):
        find_files(tmp_path, "rar")
    with pytest.raises(TypeError, match="storage_options"):
        find_files(tmp_path, storage_options="key")


def test_storage_options_stay_out_of_messages(folder):
    (file,) = find_files(f"{folder}/a.txt", storage_options={"secret": "hunter2"})
    assert "hunter2" not in repr(file)
    assert file in {file}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_members_are_joined_and_truncation_is_an_error(tmp_path, suffix):
    path, member = tmp_path / f"data.{suffix}", COMPRESSORS[suffix](CONTENT)
    path.write_bytes(member * 2)
    with find_files(path)[0].open() as stream:
        assert stream.read() == CONTENT * 2
        for offset in (5, len(CONTENT) + 7):
            stream.seek(offset)
            assert stream.read(9) == (CONTENT * 2)[offset : offset + 9]
    assert content_of(find_files(path, None)[0]) == member * 2
    for length in (len(member) // 2, len(member) - 1):
        path.write_bytes(member[:length])
        with pytest.raises((EOFError, OSError)):
            content_of(find_files(path)[0])


def test_compression_can_be_named(tmp_path):
    (tmp_path / "data").write_bytes(gzip.compress(b"x"))
    assert content_of(find_files(tmp_path, "GZIP")[0]) == b"x"


def test_local_text_needs_neither_arrow_nor_fsspec():
    code = "import sys, distinput.formats.text; print({'pyarrow', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
