import bz2
import gzip
import io
import lzma
import os
import random
import shutil
import subprocess
import sys
import time
import zipfile
import zlib
from unittest import mock

import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from record_files import tar_of

import distinput as di
from distinput.formats.io import local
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


def put(folder, contents):
    for name, content in contents.items():
        fsspec.url_to_fs(folder, auto_mkdir=True)[0].pipe(f"{folder}/{name}", content)


def listed(files, source=None):
    return [file.path.rpartition("/")[2] for file in find_files(files, source=source)]


def test_braces_expand_in_order_and_every_name_must_exist(folder):
    put(folder, {f"shard-{number:03}.tar": b"x" for number in range(8, 12)} | {"{x,y}.txt": b"odd"})
    assert listed(f"{folder}/shard-{{009..011}}.tar") == ["shard-009.tar", "shard-010.tar", "shard-011.tar"]
    assert names(f"{folder}/{{b,a}}.*") == ["b.txt", "a.txt"]
    assert names(f"{folder}/{{x,y}}.txt") == ["odd"]
    with pytest.raises(FileNotFoundError, match=r"shard-012\.tar"):
        find_files(f"{folder}/shard-{{010..013}}.tar")
    with pytest.raises(ValueError, match="more than 1,000,000"):
        find_files(f"{folder}/{{0..99999999999}}")


def test_a_doubled_slash_in_a_glob(tmp_path):
    (tmp_path / "a.txt").write_text("x")
    assert names(f"{tmp_path}//*.txt") == ["x"]


def test_documents_and_logs_are_not_data_unless_named(folder):
    others = ["README.md", "readme.txt", "LICENSE", "dataset_info.json", "_delta_log/0.checkpoint.parquet"]
    put(f"{folder}/set", dict.fromkeys([*others, "license_plates.txt", "notice.txt"], b"x"))
    assert listed(f"{folder}/set") == listed(f"{folder}/set/*.txt") == ["license_plates.txt", "notice.txt"]
    assert listed(f"{folder}/set/README.md") == listed(f"{folder}/*/README.md") == ["README.md"]


@pytest.mark.parametrize(
    ("source", "data", "others"),
    [
        ("from_tar", "0.tar 1.tar.gz 2.tgz", "0.idx 0.parquet 0_stats.json sizes.txt"),
        ("from_parquet", "000001_0 a.snappy.parquet", "a.csv convert.py schema.json"),
        ("from_tfrecord", "train.tfrecord-0-of-1", "features.json train.tfindex"),
        ("from_jsonl", "a.jsonl.zst b.json c.txt", "a.jsonl.idx a_stats.json index.json notes.md"),
        ("from_jsonl", "player_stats.json team_stats.json", ""),
        ("from_csv", "a.csv b.data c.tsv", "a.parquet datapackage.json"),
        ("from_text", "a.txt b.csv c.md d.py", "a.txt.idx"),
        ("from_tokens", "a.bin b.npy", "a.idx tokenizer.json"),
        ("from_files", "a.idx a.jpg a.json", ""),
    ],
)
def test_shards_are_told_from_the_files_beside_them(tmp_path, source, data, others):
    put(str(tmp_path), dict.fromkeys(f"{data} {others}".split(), b"x"))
    assert listed(tmp_path, source) == listed(tmp_path / "*", source) == data.split()
    assert (
        listed([tmp_path / name for name in f"{data} {others}".split()], source) == f"{data} {others}".split()
    )


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_padding_hides_no_stream(tmp_path, suffix):
    first, second = (COMPRESSORS[suffix](text) for text in (b"a\n", b"b\n"))
    (path := tmp_path / f"data.{suffix}").write_bytes(first + bytes(70_000) + second + bytes(4))
    assert list(di.Dataset.from_text(path)) == ["a", "b"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_later_stream_that_is_damaged_at_its_start_is_an_error(tmp_path, suffix):
    good = COMPRESSORS[suffix](b"a\n")
    (path := tmp_path / f"data.{suffix}").write_bytes(good + b"?" + good[1:] + good)
    with pytest.raises(di.DataError, match=path.name):
        list(di.Dataset.from_text(path))


def test_zstd_with_a_long_window(tmp_path):
    # As `zstd --long=31` writes to a pipe: no size, a window of 2 GiB, and here one raw block.
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])
    (path := tmp_path / "long.zst").write_bytes(header + (4 << 3 | 1).to_bytes(3, "little") + b"a\nb\n")
    assert list(di.Dataset.from_text(path)) == ["a", "b"]


def npy(fill):
    np.save(buffer := io.BytesIO(), np.full(8, ord(fill), np.uint16))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "write", "read"),
    [
        ("a.gz", lambda fill: gzip.compress(fill * 9), di.Dataset.from_text),
        ("a.tar", lambda fill: tar_of([("0.txt", fill)]), di.Dataset.from_tar),
        ("a.npy", npy, di.Dataset.from_npy),
        ("a.npy", npy, lambda path: di.Dataset.from_tokens(path, 1)),
        ("a.npy", npy, lambda path: di.Dataset.from_tokens(path, 8)),
        ("a.jpg", bytes, di.Dataset.from_files),
    ],
)
def test_a_replacement_of_the_same_size_is_refused_and_never_skipped(tmp_path, name, write, read):
    (path := tmp_path / name).write_bytes(write(b"a"))
    os.utime(path, (1e9, 1e9))
    dataset = read(path).ignore_errors()
    assert list(dataset)
    (tmp_path / "new").write_bytes(write(b"b"))
    (tmp_path / "new").replace(path)
    with pytest.raises(di.DataError, match=f"{name}.*has changed"):
        list(dataset)


def test_a_replacement_in_another_file_system_is_refused(folder):
    (file,) = find_files(f"{folder}/a.txt")
    time.sleep(0.02)  # past the clock's tick
    fsspec.url_to_fs(folder)[0].rm(f"{folder}/a.txt")  # memory:// tells only when a file was made.
    put(folder, {"a.txt": b"A.TXT"})
    with pytest.raises(OSError, match="has changed"):
        content_of(file)


def test_another_machine_may_have_its_own_copy(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("one")
    (file,) = find_files(path)
    monkeypatch.setattr(local, "_HOST", "another")
    os.utime(path, (1e9, 1e9))
    assert content_of(file) == b"one"
    path.write_text("two")
    with pytest.raises(OSError, match="has changed"):
        content_of(file)


def test_a_copied_folder_resumes_a_checkpoint(tmp_path):
    put(f"{tmp_path}/here", {"a.txt": b"1\n2\n", "b.txt": b"3\n"})
    lines = iter(di.Dataset.from_text(tmp_path / "here"))
    assert next(lines) == "1"
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    resumed = iter(di.Dataset.from_text(tmp_path / "there"))
    resumed.load_state_dict(lines.state_dict())
    assert list(resumed) == ["2", "3"]


def test_suspended_streams_hold_few_descriptors(tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    (file,), before = find_files(tmp_path), psutil.Process().num_fds()
    streams = [file.open() for _ in range(300)]
    for start in 0, 20_000:
        assert all(stream.read(20_000) == CONTENT[start : start + 20_000] for stream in streams)
        assert psutil.Process().num_fds() <= before + local.MAX_OPEN_FILES
    for stream in streams:
        stream.close()
    assert psutil.Process().num_fds() <= before


class Cluster(fsspec.AbstractFileSystem):
    """Like HDFS, its paths leave out the host; like the Hub, it has only fsspec's default `cat_file`."""

    protocol = "cluster"
    fetched = 0

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")

    def ls(self, path, detail=True):
        if path.rstrip("/") not in ("", "/set"):
            raise FileNotFoundError(path)
        if not path.rstrip("/"):
            return [{"name": "/set", "type": "directory", "size": 0}]
        return [{"name": "/set/a", "type": "file", "size": len(CONTENT)}]

    def _open(self, path, mode="rb", **options):
        return ClusterFile(self, path, mode, cache_type=options.get("cache_type", "readahead"))


class ClusterFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        Cluster.fetched += len(CONTENT[start:end])
        return CONTENT[start:end]


def test_listing_keeps_the_host_and_reading_fetches_no_more_than_asked():
    fsspec.register_implementation("cluster", Cluster)
    for pattern in "set", "set/", "s*/*", "set/a":
        (file,) = find_files(f"cluster://box@account.example:8020/{pattern}")
        assert file.path == "cluster://box@account.example:8020/set/a"
    assert file.read(100, 200) == CONTENT[100:200] and Cluster.fetched == 100


def test_a_member_of_an_archive_is_decompressed_once_for_all_its_ranges(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(50):
            archive.writestr(f"set/{number:02}", CONTENT[number:9000])
    files = find_files(f"zip://set::{tmp_path}/all.zip")
    assert files[0].path == f"zip://set/00::{tmp_path}/all.zip"
    monkeypatch.setattr(zipfile, "ZipExtFile", opened := mock.Mock(wraps=zipfile.ZipExtFile))
    for start in 3000, 1000, 0:
        for number, file in enumerate(files):
            assert file.read(start, start + 1000) == CONTENT[number + start :][:1000]
    assert opened.call_count == 50
