import gzip
import shutil
import subprocess
import tarfile

import pytest
from record_files import flip, read, read_clean, read_cut, read_values, save, tar_of

from distinput.formats.base import Misread
from distinput.formats.io.files import find_files
from distinput.formats.tar import TarFormat

TAR = TarFormat()
FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}
PAIRS = [(f"{key}.{extension}", key.encode()) for key in "abc" for extension in ("jpg", "cls")]
SAMPLES = [{"__key__": key, "jpg": key.encode(), "cls": key.encode()} for key in "abc"]
MEMBER = 1024


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_archives_as_people_make_them(tmp_path, format):
    deep = "d" * 90 + "/" + "e" * 60
    members = [
        ("./", {"type": tarfile.DIRTYPE}),
        ("./LICENSE", b"no extension"),
        ("./v1.0/", {"type": tarfile.DIRTYPE}),
        ("./v1.0/._a.jpg", b"macOS"),
        ("./v1.0/a.JPG", b"image"),
        ("./v1.0/._a.seg.png", b"macOS"),
        ("./v1.0/.DS_Store", b"macOS"),
        ("./v1.0/a.seg.png", b""),
        ("latest", {"type": tarfile.SYMTYPE, "linkname": "v1.0"}),
        (f"{deep}/é 1.txt", bytes(1024)),
        (f"{deep}/é 1.cls", b"1"),
        (f"{deep}/é 2.txt", b"two"),
    ]
    file = save(tmp_path / "file.tar", tar_of(members, format))
    assert read_values(TAR, file) == [
        {"__key__": "v1.0/a", "jpg": b"image", "seg.png": b""},
        {"__key__": f"{deep}/é 1", "txt": bytes(1024), "cls": b"1"},
        {"__key__": f"{deep}/é 2", "txt": b"two"},
    ]
    assert read_cut(TAR, file, range(0, file.size, 256)) == read_clean(TAR, file)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_no_cut_parts_a_long_name_from_its_member(tmp_path, format):
    names = [f"{'n' * 110}{index}.{extension}" for index in range(120) for extension in "ab"]
    file = save(tmp_path / "file.tar", tar_of([(name, b"x") for name in names], format))
    whole = read_clean(TAR, file)
    assert len(whole) == 120
    assert read_cut(TAR, file, range(file.size // 2, file.size // 2 + 9000, 256)) == whole


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
@pytest.mark.parametrize("name", ["file.tar", "file.tar.gz", "file.tgz"])
def test_archives_of_the_tar_program(tmp_path, name):
    for member, data in PAIRS:
        (tmp_path / member).write_bytes(data)
    command = ["tar", "-cf" if name.endswith("tar") else "-czf", name, *(member for member, _ in PAIRS)]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert read_values(TAR, *find_files(tmp_path / name)) == SAMPLES


def test_a_global_header_and_a_pax_size(tmp_path):
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"size": "3"}
    head = tarfile.TarInfo.create_pax_global_header({"comment": "a commit"}) + info.tobuf()
    file = save(tmp_path / "file.tar", head + b"abc".ljust(2048, b"\0"))
    assert read_values(TAR, file) == [{"__key__": "a", "txt": b"abc"}]


def test_joined_archives_are_read_whole(tmp_path):
    file = save(tmp_path / "file.tar", tar_of(PAIRS) + tar_of([]) + tar_of(PAIRS))
    assert read_values(TAR, file) == SAMPLES * 2
    assert read_cut(TAR, file, range(0, file.size, 700)) == read_clean(TAR, file)


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (("b.JPG", b"again"), "has the extension 'jpg' twice"),
        (("b.__key__", b"x"), "'__key__' twice"),
        (("b.txt", {"type": tarfile.SYMTYPE, "linkname": "x" * 200}), "'b.txt' is a symbolic link"),
        (("b.txt", {"type": tarfile.LNKTYPE, "linkname": "a.cls"}), "is a hard link"),
        (("b.txt", {"type": tarfile.FIFOTYPE}), "is a special file"),
        (("b.txt", {"pax_headers": {"GNU.sparse.major": "1"}}), "is a sparse file"),
    ],
)
def test_a_bad_sample_is_named_and_its_neighbours_kept(tmp_path, member, cause):
    file = save(tmp_path / "file.tar", tar_of([*PAIRS[:3], member, *PAIRS[3:]]))
    good, skipped, error = read(TAR, file)
    assert (list(good.values()), list(skipped), error) == (SAMPLES[::2], [2 * MEMBER], None)
    assert cause in skipped[2 * MEMBER]


def test_an_unsorted_archive_is_refused(tmp_path):
    _, _, error = read(TAR, save(tmp_path / "file.tar", tar_of(PAIRS[::2] + PAIRS[1::2])))
    assert "sample 'a' are not adjacent" in error.cause


@pytest.mark.parametrize("size", [2 * MEMBER + 512, 3 * MEMBER, 3 * MEMBER + 100, 4 * MEMBER - 1, 4 * MEMBER])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_truncation_never_yields_part_of_a_sample(tmp_path, size, suffix):
    data = tar_of(PAIRS)[:size]
    file = save(tmp_path / f"file.tar{suffix}", gzip.compress(data) if suffix else data)
    good, _, error = read(TAR, file)
    assert list(good.values()) == SAMPLES[:1]
    assert "truncated" in error.cause
    assert TAR.locate(file, error.position) == "record 2 (byte 2048)"


def test_a_corrupt_header(tmp_path):
    good, _, error = read(TAR, save(tmp_path / "file.tar", flip(tar_of(PAIRS), 3 * MEMBER)))
    assert list(good.values()) == SAMPLES[:1]
    assert (error.position, error.cause) == (2 * MEMBER, "The tar header at byte 3072 is corrupt.")


def test_a_zeroed_header_is_not_the_end(tmp_path):
    data = tar_of([("a.jpg", b""), ("a.cls", b""), ("b.jpg", b"")])
    good, _, error = read(TAR, save(tmp_path / "file.tar", data[:512] + bytes(512) + data[1024:]))
    assert (good, error.cause) == ({}, "The tar header at byte 512 is corrupt.")


@pytest.mark.parametrize("byte", [0, 2, 3, 8])
def test_a_corrupt_pax_header(tmp_path, byte):
    data = flip(tar_of([("n" * 120 + ".txt", b"x")]), 512 + byte, 0x40)
    _, _, error = read(TAR, save(tmp_path / "file.tar", data))
    assert "pax header at byte 0 is corrupt" in error.cause


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize(("name", "kept"), [("b.jpg", 1), ("skipped", 0)])
@pytest.mark.parametrize("size", [2**60, 2**80])
def test_an_oversized_member_is_refused(tmp_path, format, name, kept, size):
    info = tarfile.TarInfo(name)
    info.size = size
    file = save(tmp_path / "file.tar", tar_of(PAIRS)[: 2 * MEMBER] + info.tobuf(format) + bytes(2048))
    good, _, error = read(TAR, file)
    assert list(good.values()) == SAMPLES[:kept]
    assert f"claims {size:,} bytes, over the limit" in error.cause
    assert TAR.align(file, file.size // 2) == file.size


def test_an_oversized_member_costs_only_its_sample(tmp_path):
    info = tarfile.TarInfo("b.mp4")
    info.size = 3 << 30
    with open(tmp_path / "file.tar", "wb") as archive:
        archive.write(tar_of(PAIRS)[: 3 * MEMBER] + info.tobuf())
        archive.seek(info.size, 1)
        archive.write(tar_of(PAIRS[3:]))
    (file,) = find_files(tmp_path / "file.tar")
    good, skipped, error = read(TAR, file)
    assert (list(good.values()), error) == (SAMPLES[::2], None)
    assert "Sample 'b' claims" in skipped[2 * MEMBER]
    assert TAR.boundary(file, file.size // 2) == max(good)


def test_cuts_that_cross_are_an_error(tmp_path):
    small = [(f"{key}.cls", b"1") for key in range(400)]
    one_key = tar_of((f"clip.{frame}.jpg", b"1") for frame in range(400))
    file = save(tmp_path / "file", tar_of([*small[:200], ("clip.tar", one_key), *small[200:]]))
    tar, nested = TarFormat(), 200 * 1024
    good, _, error = read(tar, file, tar.align(file, nested), tar.align(file, nested + 100_000))
    assert not good
    assert isinstance(error, Misread) and "not between two records" in error.cause
