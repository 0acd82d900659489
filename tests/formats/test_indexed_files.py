"""`from_tokens` and `from_files`."""

import itertools
import os
import struct
import tracemalloc

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distinput as di
from distinput.formats.io.local import MAX_OPEN_FILES

D = di.Dataset


def megatron(prefix, tokens, code=4):
    """Two documents, in the layout of Megatron's IndexedDataset."""
    tokens.tofile(f"{prefix}.bin")
    half = len(tokens) // 2
    with open(f"{prefix}.idx", "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3))
        index.write(struct.pack("<2i2q3q", half, len(tokens) - half, 0, half * tokens.itemsize, 0, 1, 2))


def test_windows_are_those_of_each_file_in_any_order(tmp_path):
    folders = itertools.count()
    writers = [
        lambda prefix, tokens: np.save(prefix, tokens.astype(">u2")),
        lambda prefix, tokens: np.save(prefix, tokens.astype("u2").reshape(1, -1)),
        lambda prefix, tokens: megatron(prefix, tokens.astype("i4")),
        lambda prefix, tokens: megatron(prefix, tokens.astype("u2"), 8),
    ]
    files = st.lists(st.tuples(st.sampled_from(writers), st.integers(0, 60)), min_size=1, max_size=4)

    @settings(max_examples=60)
    @given(files, st.integers(1, 9), st.integers(1, 12))
    def check(files, length, stride):
        (folder := tmp_path / str(next(folders))).mkdir()
        expected = []
        for number, (write, count) in enumerate(files):
            write(folder / str(number), tokens := np.arange(count) + 100 * number)
            expected += [tokens[at : at + length].tolist() for at in range(0, count - length + 1, stride)]
        windows = D.from_tokens(folder, length, stride=stride)
        assert len(windows) == len(expected) and [window.tolist() for window in windows] == expected
        order = list(D.range(len(expected)).shuffle(seed=1))
        batches = list(windows.shuffle(seed=1).batch(16))
        assert [row for batch in batches for row in batch.tolist()] == [expected[row] for row in order]
        assert all(batch.dtype == windows.element_spec.dtype and batch.dtype.isnative for batch in batches)

    check()


def test_a_trillion_tokens_start_at_once(tmp_path):
    for number in range(100):
        (path := tmp_path / f"{number}.bin").touch()
        os.truncate(path, 2 * 10**10)  # sparse
    tracemalloc.start()
    windows = D.from_tokens(tmp_path, 2000, dtype="uint16")
    batch = next(iter(windows.shuffle().batch(8)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(windows) == 5 * 10**8 and batch.shape == (8, 2000) and peak < 32 << 20


def test_many_token_files_hold_few_descriptors(tmp_path):
    for number in range(200):
        np.full(16, number, np.uint8).tofile(tmp_path / f"{number:03}.bin")
    windows, before = D.from_tokens(tmp_path, 2, dtype="uint8"), psutil.Process().num_fds()
    assert next(iter(windows.batch(1600)))[::8, 0].tolist() == list(range(200))
    assert psutil.Process().num_fds() <= before + MAX_OPEN_FILES


def cut(path, count):
    os.truncate(path, os.path.getsize(path) - count)


@pytest.mark.parametrize(
    ("write", "dtype", "cause"),
    [
        (lambda: np.arange(4).tofile("a.bin"), None, "Pass dtype="),
        (lambda: np.zeros(5, "u1").tofile("a.bin"), "uint16", "no whole number of uint16"),
        (lambda: np.arange(4).tofile("a.bin.gz"), "int64", "compressed"),
        (lambda: np.save("a.npy", np.zeros(4)), None, "holds float64"),
        (lambda: np.save("a.npy", np.zeros((2, 3), int, "F")), None, "by column"),
        (lambda: (np.save("a.npy", np.arange(4)), cut("a.npy", 8)), None, "holds 3 of its 4"),
        (lambda: megatron("a", np.arange(4, dtype="i4")), "uint16", "holds int32, not uint16"),
        (lambda: (megatron("a", np.arange(4, dtype="i4")), cut("a.bin", 4)), None, ".idx describes 16"),
        (lambda: (megatron("a", np.arange(4, dtype="i4")), cut("a.idx", 30)), None, "index is truncated"),
        (lambda: np.array(b"version https://git-lfs.github.com/spec/v1").tofile("a.bin"), "uint8", "LFS"),
    ],
)
def test_bad_token_files_are_refused_by_name(tmp_path, monkeypatch, write, dtype, cause):
    monkeypatch.chdir(tmp_path)
    write()
    with pytest.raises(di.DataError, match=rf"/a\..*{cause}"):
        D.from_tokens(".", 2, dtype=dtype)


def test_a_checkpoint_of_tokens_needs_the_same_windows_and_a_failure_names_its_token(tmp_path):
    np.arange(12, dtype="u2").tofile(path := tmp_path / "a.bin")
    windows = iter(D.from_tokens(path, 4, dtype="u2"))
    next(windows)
    resumed = iter(D.from_tokens(path, 4, dtype="u2"))
    resumed.load_state_dict(windows.state_dict())
    assert next(resumed)[0] == 4
    with pytest.raises(di.CheckpointError, match="stride"):
        iter(D.from_tokens(path, 4, dtype="u2", stride=2)).load_state_dict(windows.state_dict())
    with pytest.raises(di.DataError, match=r"a\.bin, token 8"):
        list(D.from_tokens(path, 4, dtype="u2").map(lambda window: 1 // int(window[0] != 8)))


@pytest.fixture
def pets(tmp_path):
    for name in "dog/a.jpg", "dog/puppies/b.jpg", "cat/c.jpg", "cat/.DS_Store", "classes.txt", "README.md":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


def test_files_come_whole_and_sorted(pets):
    (pets / "empty.gz").touch()
    contents = [b"cat/c.jpg", b"classes.txt", b"dog/a.jpg", b"dog/puppies/b.jpg", b""]
    expected = [
        {"path": f"{pets}/{content.decode() or 'empty.gz'}", "bytes": content} for content in contents
    ]
    assert list(D.from_files(pets)) == expected and len(D.from_files(pets)) == 5


def test_labels_are_the_ranks_of_the_top_folders(pets):
    def labels(files):
        return {file["bytes"].decode()[-5]: file["label"] for file in D.from_files(files, labels=True)}

    assert labels(pets) == labels(pets / "**/*.jpg") == {"a": 1, "b": 1, "c": 0}
    assert labels([pets / "dog/a.jpg", pets / "cat/c.jpg"]) == {"a": 1, "c": 0}


def test_a_file_that_has_gone_fails_in_its_place_and_is_never_skipped(pets):
    files = iter(D.from_files(pets / "*/*.jpg").ignore_errors())
    (pets / "dog/a.jpg").unlink()
    assert next(files)["bytes"] == b"cat/c.jpg"
    with pytest.raises(di.DataError, match="FileNotFoundError") as caught:
        next(files)
    assert caught.value.file == f"{pets}/dog/a.jpg"


def test_workers_give_the_batches_of_one_process(pets, strategies):
    def labels():
        return (
            D.from_files(pets, labels=True)
            .repeat(5)
            .shuffle(seed=0)
            .map(lambda f: f["label"] + 2 * len(f["bytes"]))
            .batch(4)
        )

    with strategies(2, 2).distribute_dataset(labels()) as steps:
        assert [np.concatenate(step.values).tolist() for step in steps] == [
            batch.tolist() for batch in labels()
        ]
