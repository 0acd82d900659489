"""Every format through `Dataset` and `auto_shard`."""

import gc
import gzip
import threading
import tracemalloc
import uuid
import warnings
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from block_sizes import odd_blocks
from file_formats import FORMATS, frame, parquet, tar
from fsspec.implementations.memory import MemoryFileSystem
from simulation import Simulation
from support import eventually

import distinput as di
from distinput import nest
from distinput.formats import csv
from distinput.pipeline.core import cursor
from distinput.pipeline.ops import file_reader

D = di.Dataset


for_formats = pytest.mark.parametrize("name", FORMATS)


def texts_of(count, file=0, width=0):
    return [f"f{file}r{row}".ljust(width, "x") for row in range(count)]


def write(name, texts):
    return FORMATS[name][0](texts)


def read(name, files, **options):
    return getattr(D, f"from_{name}")(files, **options).map(FORMATS[name][1])


@pytest.fixture
def remote():
    """Puts bytes in a store, and gives their URL."""
    folder = f"/{uuid.uuid4()}"

    def put(content, name="data"):
        MemoryFileSystem().pipe(f"{folder}/{name}", content)
        return f"memory://{folder}/{name}"

    yield put
    MemoryFileSystem().rm(folder, recursive=True)


@for_formats
@pytest.mark.parametrize("sizes", [[40], [4] * 9, [1, 60, 2], [0, 5, None, 0], [None, 0]], ids=str)
def test_every_record_arrives_once(tmp_path, name, sizes):
    for file, size in enumerate(sizes):
        (tmp_path / str(file)).write_bytes(b"" if size is None else write(name, texts_of(size, file)))
    expected = [text for file, size in enumerate(sizes) for text in texts_of(size or 0, file)]
    dataset = read(name, tmp_path)
    assert list(dataset) == expected
    dataset = dataset.shuffle(5)
    for workers in 2, 3, 7:
        found = [text for index in range(workers) for text in di.auto_shard(dataset, workers, index)]
        assert sorted(found) == sorted(expected)
    steps = list(Simulation(dataset.batch(6), 3, 2).steps())
    for done in range(0, len(steps), 3):
        rest = Simulation(dataset.batch(6), 2, 4).steps(steps[done].state)
        values = [value for step in [*steps[: done + 1], *rest] for value in step.values if value is not None]
        assert sorted(np.concatenate(values)) == sorted(expected)


@pytest.mark.parametrize("name", ["text", "jsonl", "parquet"])
def test_four_workers_each_fetch_about_a_quarter(remote, name):
    content = write(name, texts_of(4000, width=500))
    dataset, fetched = read(name, remote(content)), []

    def fetch(self, path, start, end):
        fetched.append(end - start)
        return content[start:end]

    for index in range(4):
        shard = di.auto_shard(dataset, 4, index)
        with mock.patch.object(MemoryFileSystem, "cat_file", fetch):
            fetched.clear()
            assert len(list(shard)) == pytest.approx(1000, abs=20)
        assert sum(fetched) < 0.36 * len(content)


@pytest.mark.parametrize("groups", [1, 3, 4])
def test_too_few_row_groups_leave_no_worker_idle(tmp_path, groups):
    (tmp_path / "rows").write_bytes(parquet(texts_of(120), 120 // groups))
    (tmp_path / "empty").touch()
    simulation = Simulation(read("parquet", tmp_path).batch(8), 4, 4)
    assert [step.rows for step in simulation.steps()][:14] == [[2, 2, 2, 2]] * 14


@for_formats
def test_memory_stays_flat_as_a_file_grows(tmp_path, name):
    def peak(count):
        texts = texts_of(count, width=20_000)
        content = parquet(texts, 30) if name == "parquet" else write(name, texts)
        (path := tmp_path / str(count)).write_bytes(content)
        iterator, most = iter(read(name, path).shuffle(8).batch(4)), 0
        tracemalloc.start()
        try:
            for _ in iterator:
                most = max(most, tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
        finally:
            tracemalloc.stop()
        return most

    with mock.patch.object(cursor, "_MERGE_SECONDS", 60):  # as if reading took no time
        few, many = (1020, 2040) if name == "parquet" else (120, 1200)  # enough to refill 16 open row groups
        assert peak(many) < peak(few) + (5 << 20)


@pytest.mark.parametrize(
    ("name", "damage", "record", "kept"),
    [
        ("text", lambda data: data.replace(b"f0r2", b"\xff"), "line 3", [0, 1, 3]),
        ("csv", lambda data: data.replace(b'r2"', b'r2",3'), "line 4", [0, 1, 3]),
        ("jsonl", lambda data: data.replace(b'r2"}', b"r2"), "line 3", [0, 1, 3]),
        ("parquet", lambda data: data.replace(b"f0r2", b"f0r\xff"), "row 2", [0, 1, 3]),
        ("tfrecord", lambda data: data.replace(b"f0r2", b"f0r9"), "record 3 (byte 40)", [0, 1, 3]),
        ("tfrecord", lambda data: data[:50], "record 3 (byte 40)", [0, 1]),
        ("tar", lambda data: data[:2562], "(byte 2048)", [0, 1]),
    ],
)
def test_damage_is_reported_in_its_place(tmp_path, name, damage, record, kept):
    (path := tmp_path / "data").write_bytes(damage(write(name, texts_of(4))))
    dataset, found = read(name, path), []
    with pytest.raises(di.DataError) as caught:
        found.extend(dataset)
    assert found == texts_of(2)
    assert (caught.value.stage, caught.value.file) == (f"from_{name}", str(path))
    assert caught.value.record.endswith(record)
    assert list(dataset.ignore_errors()) == [f"f0r{row}" for row in kept]


def test_a_damaged_archive_may_be_skipped(tmp_path, caplog):
    (tmp_path / "a.gz").write_bytes(b"not gzip")
    (tmp_path / "b.bz2").write_bytes(b"not bzip")
    (tmp_path / "c.gz").write_bytes(gzip.compress(b"fine\n"))
    assert list(D.from_text(tmp_path).ignore_errors()) == ["fine"]
    assert ["the rest of a source" in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize("name", [*FORMATS, "text.gz", "tar.gz"])
@pytest.mark.parametrize("error", [ConnectionError, FileNotFoundError, RuntimeError])
def test_a_failed_fetch_is_never_skipped(remote, monkeypatch, name, error):
    name, _, suffix = name.partition(".")
    content = write(name, texts_of(9))
    dataset = read(name, remote(gzip.compress(content) if suffix else content, f"data.{suffix}"))
    monkeypatch.setattr("distinput.formats.io.retries.BROKEN_SECONDS", 0)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", mock.Mock(side_effect=error("outage")))
    with pytest.raises(di.DataError, match=r"outage.*ignore_errors cannot tell"):
        list(dataset.ignore_errors())


@for_formats
def test_a_file_that_has_gone_is_never_skipped(tmp_path, name):
    (path := tmp_path / "data").write_bytes(write(name, texts_of(3)))
    failing = D.from_tensors("a").map(lambda text: text + 1)
    dataset = read(name, path)
    path.unlink()
    for hidden in dataset, failing.concatenate(dataset).batch(2), D.zip(failing, dataset):
        with pytest.raises(di.DataError, match=r"\[Errno 2\]"):
            list(hidden.ignore_errors())


@pytest.mark.parametrize("name", ["csv", "tfrecord", "tar"])
def test_no_cut_falls_inside_a_record_that_looks_like_many(tmp_path, monkeypatch, name):
    monkeypatch.setattr(csv, "SAMPLE_BYTES", 1)
    if name == "csv":
        content = b"a,text\n" + b"1,x\n" * 300_000 + b'2,"' + b"3,y\n" * 500_000 + b'"\n'
    elif name == "tar":
        inner = tar(texts_of(3000)).decode()
        content = tar([*texts_of(600), inner])
    else:
        content = write(name, texts_of(9000)) + frame(write(name, texts_of(30_000)))
    (path := tmp_path / "data").write_bytes(content)
    dataset = getattr(D, f"from_{name}")(path)
    count = {"csv": 300_001, "tar": 601, "tfrecord": 9001}[name]
    assert (
        sum(
            len(nest.leaves(batch)[0]) for n in range(3) for batch in di.auto_shard(dataset.batch(9000), 3, n)
        )
        == count
    )
    monkeypatch.setattr(file_reader, "_RANGE_BYTES", len(content) // 7)
    assert sum(sum(step.rows) for step in Simulation(dataset.batch(9000), 1, 3).steps()) == count


@pytest.mark.parametrize("seed", range(8))
def test_a_list_column_stays_ragged_beside_a_bad_row(tmp_path, seed):
    (path := tmp_path / "data").write_text('{"ids": [1, 2]}\n' * 9 + "{\n" + '{"ids": [3]}\n' * 9)
    source = D.from_jsonl(path)
    with odd_blocks(seed):
        for dataset in source.shuffle(4), source.ignore_errors(), source.shuffle(4).cache():
            lengths = dataset.map(lambda rows: rows["ids"].lengths, vectorized=True).ignore_errors(1)
            assert sorted(lengths) == [1] * 9 + [2] * 9


@for_formats
def test_a_break_leaves_nothing_behind(tmp_path, name):
    (path := tmp_path / "data").write_bytes(write(name, texts_of(300, width=9000)))
    before = set(threading.enumerate())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        for _ in read(name, path).map(len, 2).prefetch():
            break
        for thread in threading.enumerate():
            if thread.name == "distinput-prefetch":  # It ends with the block that it is making.
                thread.join(20)
        gc.collect(1)
    assert not caught
    eventually(lambda: set(threading.enumerate()) <= before)
