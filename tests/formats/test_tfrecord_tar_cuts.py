"""What TFRecord and tar have in common: cuts, resuming, flat memory and damage."""

import gzip
import io
import pickle
import random
import tracemalloc
from dataclasses import dataclass, field
from typing import NamedTuple

import fsspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from record_files import even_cuts, flip, frames, ranges, read, read_clean, read_cut, save, tar_of

from distinput.formats.io.files import File, find_files
from distinput.formats.tar import TarFormat
from distinput.formats.tfrecord import TFRecordFormat

quick = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


class Kind(NamedTuple):
    format: object
    write: object
    payload: object


def write_samples(payloads):
    """Every third key is long enough for a pax header, and differs from its neighbours only there."""
    keys = [f"{'k' * 120 * (index % 3 == 0)}{index}" for index in range(len(payloads))]
    pairs = zip(keys, payloads, strict=True)
    return tar_of(member for key, data in pairs for member in [(f"{key}.bin", data), (f"{key}.cls", b"1")])


@pytest.fixture(params=["tfrecord", "tar"])
def kind(request):
    if request.param == "tar":
        return Kind(TarFormat(), write_samples, lambda sample: sample["bin"])
    return Kind(TFRecordFormat(), frames, lambda record: record)


def noise(count, size):
    rng = random.Random(0)
    return [rng.randbytes(rng.randint(size // 2, size * 3 // 2)) for _ in range(count)]


@dataclass(frozen=True)
class CountedFile(File):
    counts: list = field(default_factory=list)

    def open(self, buffer_bytes=1 << 14):
        counts = self.counts

        class Counting(io.RawIOBase):
            def __init__(self, stream):
                self.stream, self.seek, self.close = stream, stream.seek, stream.close
                self.readable = self.seekable = lambda: True

            def readinto(self, buffer):
                counts.append(self.stream.readinto(buffer))
                return counts[-1]

        return io.BufferedReader(Counting(io.FileIO(self.path)), buffer_bytes)


@quick
@given(data=st.data())
def test_small_files_read_the_same_however_cut(kind, tmp_path, data):
    plain = st.binary(max_size=40) | st.integers(0, 1500).map(bytes)
    payloads = data.draw(st.lists(plain | st.lists(plain, max_size=3).map(kind.write), max_size=12))
    file = save(tmp_path / "file", kind.write(payloads))
    whole = read_clean(kind.format, file)
    assert [kind.payload(record) for _, record in whole] == payloads
    assert read_cut(kind.format, file, data.draw(st.lists(st.integers(0, file.size), max_size=6))) == whole


@pytest.mark.parametrize("content", ["noise", "zeros", "all nested", "some nested", "one archive"])
def test_large_files_read_the_same_however_cut(kind, tmp_path, content):
    small = noise(4000 if kind.write is frames else 300, 60)
    payloads = {
        "noise": lambda: small,
        "zeros": lambda: [bytes(len(data)) for data in small],
        "all nested": lambda: [kind.write(small[: len(small) // 8])] * 20,
        "some nested": lambda: [kind.write(small[:3]) if i % 50 == 49 else x for i, x in enumerate(small)],
        "one archive": lambda: [kind.write(small)],
    }[content]()
    file = save(tmp_path / "file", kind.write(payloads))
    whole = read_clean(kind.format, file)
    assert [kind.payload(record) for _, record in whole] == payloads
    assert read_cut(kind.format, file, random.Random(1).sample(range(file.size), 25)) == whole


def test_a_cut_that_cannot_be_told_from_a_boundary_is_an_error(kind, tmp_path):
    small = noise(4000 if kind.write is frames else 200, 60)
    file = save(tmp_path / "file", kind.write([*small, kind.write(small), *small]))
    first, _ = ranges(kind.format, file, [file.size // 2])
    good, _, error = read(kind.format, file, *first)
    assert len(good) == len(small)
    assert "not between two records" in error.cause
    proven = kind.format.boundary(file, file.size // 2)
    assert len(read_clean(kind.format, file, proven)) == len(small)
    assert f"record {len(small) + 1} " in kind.format.locate(file, error.position)


@pytest.mark.parametrize(("count", "size"), [(1000, 2000), (200, 10_000), (60, 50_000)])
def test_each_of_four_workers_reads_a_quarter(kind, tmp_path, count, size):
    stored = save(tmp_path / "file", kind.write(noise(count, size)))
    kind.format.block_bytes = 1 << 18  # A usual block would hold the whole file.
    total = 0
    for worker in range(4):
        file = CountedFile(stored.path, stored.size)
        span = [kind.format.align(file, file.size * edge // 4) for edge in (worker, worker + 1)]
        total += len(read_clean(kind.format, file, *span))
        assert 0.18 < sum(file.counts) / file.size < 0.33
    assert total == count


def test_guesses_read_little_beyond_the_next_record(tmp_path):
    form, stored = TFRecordFormat(), save(tmp_path / "file", frames(noise(3000, 3000)))
    file = CountedFile(stored.path, stored.size)
    cuts = [form.guess(file, file.size * part // 8) for part in range(9)]
    assert sum(file.counts) < file.size / 50
    assert cuts == [form.boundary(stored, file.size * part // 8) for part in range(9)]


def test_a_remote_file_is_cut_like_a_local_one(kind, tmp_path):
    data = kind.write(noise(300, 2000))
    url = f"memory://{tmp_path.name}/file"
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe(url, data)
    (file,) = find_files(url)
    whole = read_clean(kind.format, save(tmp_path / "file", data))
    assert read_cut(kind.format, file, even_cuts(file, 4)) == whole
    filesystem.rm(url)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_reading_resumes_at_any_record(kind, tmp_path, suffix):
    data = kind.write(noise(12, 100))
    file = save(tmp_path / f"file{suffix}", gzip.compress(data) if suffix else data)
    whole = read_clean(kind.format, file)
    copy = pickle.loads(pickle.dumps(kind.format))
    for index, (position, _) in enumerate(whole):
        assert read_clean(copy, file, position) == whole[index:]
        assert copy.locate(file, position) == f"record {index + 1} (byte {position})"


def test_a_zero_byte_file_has_no_records(kind, tmp_path):
    file = save(tmp_path / "file", b"")
    assert read_clean(kind.format, file) == read_cut(kind.format, file, [0]) == []


def test_memory_is_flat(kind, tmp_path):
    file = save(tmp_path / "file", kind.write([bytes(50_000)] * 1000))
    tracemalloc.start()
    count = sum(len(block.positions) for block in kind.format.read(file, 0, None))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 1000
    assert peak < 4 * kind.format.block_bytes < file.size / 3


def test_a_truncated_gzip_keeps_the_records_before_the_cut(kind, tmp_path):
    data = gzip.compress(kind.write(noise(100, 1000)))
    file = save(tmp_path / "file.gz", data[: len(data) // 2])
    good, _, error = read(kind.format, file)
    assert 40 < len(good) < 60
    assert "ended before" in error.cause
    assert kind.format.locate(file, error.position).startswith(f"record {len(good) + 1} ")


def test_a_compressed_file_without_its_suffix_gets_a_hint(kind, tmp_path):
    good, _, error = read(kind.format, save(tmp_path / "file", gzip.compress(kind.write(noise(5, 1000)))))
    assert not good
    assert "compression" in error.cause


@pytest.mark.parametrize("count", [10, 400])
def test_damage_is_reported_and_never_misread_however_cut(kind, tmp_path, count):
    data = kind.write([b"\xaa" * 400] * count)
    clean = read_clean(kind.format, save(tmp_path / "file", data))
    starts = dict(clean)
    is_tar = kind.write is write_samples
    headers = {offset for offset in range(0, len(data), 512) if data.startswith(b"ustar", offset + 257)}
    rng = random.Random(count)
    for trial in range(3000 // (count + 20) + 20):
        index, is_truncated = rng.randrange(1, max(starts)), trial % 3 == 0
        file = save(
            tmp_path / "file", data[:index] if is_truncated else flip(data, index, rng.randint(1, 255))
        )
        records, reported = [], False
        for span in ranges(kind.format, file, [rng.randrange(file.size) for _ in range(3)]):
            good, skipped, error = read(kind.format, file, *span)
            records += good.items()
            reported |= bool(skipped or error)
        positions = [position for position, _ in records]
        assert positions == sorted(set(positions))
        if is_tar and not is_truncated and index - index % 512 not in headers:
            continue  # tar has no checksum over anything but headers
        assert all(starts[position] == record for position, record in records)
        assert reported or records == clean or (not is_tar and file.size in starts)
