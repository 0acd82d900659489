"""Reading ahead, faults, versions, secrets and the disk cache, against a store of our own."""

import errno
import gc
import gzip
import io
import json
import os
import pickle
import random
import subprocess
import sys
import time
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("s3fs")

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from mock_store import MockStore
from yarl import URL

import distinput as di
from distinput.formats.io import disk_cache, http_store, read_ahead, retries, s3_store
from distinput.formats.io.files import find_files

D, KB = di.Dataset, 1 << 10
CONTENT = random.Random(0).randbytes(1024 * KB)
LINES = [f"line {number}" for number in range(20_000)]
TEXT = "\n".join(LINES).encode()


@pytest.fixture(scope="module")
def server():
    with MockStore() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture
def store(server, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    server.clear()
    return server


@pytest.fixture(params=["s3", "http"])
def place(request, store):
    """The URL of the store's folder, and its options."""
    return ("s3://data", store.options) if request.param == "s3" else (f"{store.url}/data", {})


@pytest.fixture
def small_budgets(monkeypatch):
    for name, value in list(vars(read_ahead).items()):
        if name.endswith("_BYTES"):
            monkeypatch.setattr(read_ahead, name, value // 128)


def remote_files(store, count, content=CONTENT, cache=None):
    for number in range(count):
        store.put(f"{number:03}", content)
    files = find_files("s3://data", None, store.options, cache)
    store.forget()
    return files


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_folders_globs_and_odd_names(store, place):
    root, options = place
    for key in "set/a.txt", "set/empty.txt", "set/k=1/b+c.txt", "set/README.md", "settle/d.txt":
        store.put(key, b"" if "empty" in key else key.encode())
    for pattern in "set", "set/", "set/**/*.txt":
        lines = D.from_text(f"{root}/{pattern}", storage_options=options)
        assert list(lines) == ["set/a.txt", "set/k=1/b+c.txt"]
    assert list(D.list_files(f"{root}/set*/[ad].txt", storage_options=options)) == [
        f"{root}/set/a.txt",
        f"{root}/settle/d.txt",
    ]
    for missing in "nothing", "nothing/*":
        with pytest.raises(FileNotFoundError, match="No files match"):
            D.from_text(f"{root}/{missing}", storage_options=options)


def test_urls_are_looked_up_together_and_whole_files_fetched_together(store, place):
    for number in range(40):
        store.put(str(number), b"%d" % number)
    store.delay = 0.2
    files = D.from_files(f"{place[0]}/{{0..39}}", storage_options=place[1])
    assert store.most_in_flight > 4
    store.forget()
    assert [int(file["bytes"]) for file in files] == list(range(40))
    assert store.most_in_flight > 4 and len(store.times) == 40


@pytest.mark.parametrize("fault", ["reset", "cut", "short", "stall", 500, 503])
def test_faults_change_nothing(store, place, monkeypatch, fault):
    monkeypatch.setattr(http_store, "STALL_SECONDS", 0.3)
    store.put("a.txt", TEXT), store.put("b.txt.gz", gzip.compress(TEXT))
    lines = D.from_text(f"{place[0]}/*.txt*", storage_options=place[1])
    store.faults += [fault, fault, None, fault]
    assert list(lines) + list(lines) == LINES * 4 and not store.faults


def test_faults_change_no_step(server, strategies, request):
    store = MockStore()  # of its own, since the workers read on into the next epoch
    request.addfinalizer(store.server_close), request.addfinalizer(store.shutdown)
    store.put("tokens.bin", np.arange(1200, dtype=np.uint16).tobytes())
    store.put("a.txt", TEXT[:3000]), store.put("b.txt", TEXT[3000:6000])
    tokens = D.from_tokens("s3://data/*.bin", 20, dtype="uint16", storage_options=store.options)
    lines = D.from_text("s3://data/*.txt", storage_options=store.options)

    def steps(source):
        with strategies(2, 2).distribute_dataset(source.shuffle(100, seed=0).batch(8)) as dist:
            return [[value.tolist() for value in step.values] for step in dist]

    expected = steps(tokens), steps(lines)
    store.faults += ["reset", "cut", 503]
    faults = cycle([None, "reset", None, "cut", None, None, 503, None, "short"])
    store.answer = lambda request: next(faults)
    assert (steps(tokens), steps(lines)) == expected and len(expected[0]) == 8


def test_retry_after_is_obeyed_in_listing_and_reading(store):
    store.put("a.txt", b"one")
    store.faults += [429, None, 429]
    assert list(D.from_text(f"{store.url}/a.txt")) == ["one"]
    assert store.times[1] - store.times[0] >= 1 and store.times[3] - store.times[2] >= 1


def test_a_throttle_outlasts_the_patience_for_other_failures(store, monkeypatch):
    monkeypatch.setattr(retries, "BROKEN_SECONDS", 0)
    (file,) = remote_files(store, 1)
    store.faults += [503] * 7
    assert file.read(0, 10) == CONTENT[:10]
    store.answer = lambda request: "cut"
    with pytest.raises(OSError) as caught:
        file.read(0, 10)
    assert caught.value.errno == errno.EIO


def test_requests_begin_short_and_grow(store, small_budgets, monkeypatch):
    monkeypatch.setattr(read_ahead, "_ledger", read_ahead._Ledger())  # Earlier tests may have left requests.
    files = remote_files(store, 8, CONTENT[: 64 * KB])
    _held = [file.expect([(0, None)]) for file in files]
    assert all(file.read(0, file.size) == CONTENT[: 64 * KB] for file in files)
    first, last = (
        [stop - start for key, start, stop in store.ranges if key == name] for name in ("000", "007")
    )
    assert first == [8 * KB] * 8 and last == [32 * KB] * 2


def test_a_failed_prefetch_is_made_again_when_it_is_read(store):
    store.put("a", CONTENT)
    (file,) = find_files(f"{store.url}/a")
    store.faults.append(403)
    held = file.expect([(0, None)])
    wait_until(lambda: not held.chunk_at(0))
    assert file.read(0, 10) == CONTENT[:10]


@pytest.mark.parametrize("pattern", ["a.txt", "*.txt", "sub/"])
def test_a_refusal_is_not_a_missing_file(store, place, pattern):
    store.answer = lambda request: 403
    with pytest.raises(PermissionError, match="Cannot list"):
        D.from_text(f"{place[0]}/{pattern}", storage_options=place[1])


def test_a_folder_that_cannot_be_listed_is_not_left_out(store, place):
    store.put("set/a/0.txt", b"x"), store.put("set/b/0.txt", b"x")
    store.answer = lambda request: 403 if "set/b" in request.path.replace("%2F", "/") else None
    with pytest.raises(PermissionError):
        D.from_text(f"{place[0]}/set/*/*.txt", storage_options=place[1])


@pytest.mark.parametrize("new", [CONTENT[::-1], CONTENT[:10]], ids=["same size", "shorter"])
def test_a_replaced_object_is_never_mixed_in(store, place, new):
    store.put("a", CONTENT)
    with find_files(f"{place[0]}/a", None, place[1])[0].open() as stream:
        assert stream.read(10) == CONTENT[:10]
        store.put("a", new)
        with pytest.raises(OSError, match="has changed"):
            stream.read()


def test_a_server_without_ranges_serves_small_files_only(store, monkeypatch):
    store.put("a", CONTENT)
    store.serves_ranges = False
    assert find_files(f"{store.url}/a")[0].read(5, 9) == CONTENT[5:9]
    monkeypatch.setattr(http_store, "MAX_BYTES_WITHOUT_RANGES", KB)
    with pytest.raises(ValueError, match="does not serve byte ranges"):
        find_files(f"{store.url}/a")


@pytest.mark.parametrize("query", ["X-Amz-Date={0}&X-Amz-Signature=hush%2F{0}", "se={0}&sp=r&sig=hush{0}"])
def test_a_signature_stays_out_of_errors_and_checkpoints_and_a_fresh_one_resumes(store, monkeypatch, query):
    monkeypatch.setattr(retries, "BROKEN_SECONDS", 0)
    store.put("a.txt.gz", gzip.compress(b"1\n2\n3\n"))
    store.answer = lambda request: None if request.path.endswith((query.format(1), query.format(2))) else 403
    first, fresh, expired = (f"{store.url}/a.txt.gz?{query.format(number)}" for number in (1, 2, 3))
    lines = iter(D.from_text(first))
    assert next(lines) == "1" and "hush" not in json.dumps(lines.state_dict())
    resumed = iter(dataset := D.from_text(fresh))
    resumed.load_state_dict(lines.state_dict())
    assert list(resumed) == ["2", "3"] and "hush" not in dataset.explain()
    for fault in 403, 404, "reset":
        store.answer = lambda request, fault=fault: fault
        for attempt in (lambda: list(dataset)), (lambda: D.from_text(expired)):
            with pytest.raises((di.DataError, OSError), match=r"a\.txt\.gz") as caught:
                attempt()
            assert "hush" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("token", [None, "session/token=="])
@pytest.mark.parametrize("url", ["https://b.s3.example/a%20b/%C3%A9%2B~.txt", "http://127.0.0.1:9000/b//k"])
def test_requests_are_signed_as_botocore_signs_them(url, token):
    credentials, request = Credentials("id", "secret", token), AWSRequest("GET", url)
    S3SigV4Auth(credentials, "s3", "eu-west-1").add_auth(request)
    ours = s3_store.sign(URL(url, encoded=True), credentials, "eu-west-1", request.headers["X-Amz-Date"])
    assert {name.lower(): value for name, value in ours.items()} == {
        name.lower(): value for name, value in request.headers.items()
    }


def test_what_a_plain_request_is_refused_goes_through_s3fs(store):
    (file,) = remote_files(store, 1)
    store.answer = lambda request: None if "botocore" in request.headers["User-Agent"].lower() else 400
    assert file.read(0, 5) + file.read(5, 9) == CONTENT[:9]


def test_a_worker_learns_the_region_of_a_bucket(store):
    store.put("a", CONTENT)
    store.answer = lambda request: None if "/eu-west-1/" in request.headers["Authorization"] else 301
    files = find_files("s3://data/a", None, store.options)
    (file,) = pickle.loads(pickle.dumps(files))
    assert file.read(0, 5) == CONTENT[:5]
    store.forget()
    assert file.read(5, 9) == CONTENT[5:9] and len(store.times) == 1


def test_anonymous_requests_are_not_signed(store):
    store.put("a", CONTENT)
    store.answer = lambda request: 403 if "Authorization" in request.headers else None
    (file,) = find_files("s3://data/a", None, {"endpoint_url": store.url, "anon": True})
    store.forget()
    assert file.read(5, 9) == CONTENT[5:9] and len(store.times) == 1


def test_expected_ranges_are_joined_fetched_once_and_forgotten(store):
    (file,) = remote_files(store, 1)
    ranges = [(900 * KB, None), (0, 100 * KB), (101 * KB, 200 * KB)]
    held = [file.expect(ranges), file.expect(ranges[1:])]
    with file.open() as stream:
        for start in 150 * KB, 0, 900 * KB, 200 * KB - 10:
            stream.seek(start)
            assert stream.read(10) == CONTENT[start : start + 10]
    assert sorted(store.ranges) == [("000", 0, 200 * KB), ("000", 900 * KB, 1024 * KB)]
    held.clear()
    assert file.read(0, 10) == CONTENT[:10] and len(store.ranges) == 3


@pytest.mark.parametrize("in_turn", [1, 4])
def test_long_files_flow_within_the_budget(store, small_budgets, in_turn):
    gc.collect()  # Earlier tests' readers share the budget.
    files, before, most = remote_files(store, 8), read_ahead._ledger.held, 0
    held = [file.expect([(0, None)]) for file in files]
    for first in range(0, len(files), in_turn):
        streams = [file.open() for file in files[first : first + in_turn]]
        for start in range(0, len(CONTENT), 16 * KB):
            assert all(stream.read(16 * KB) == CONTENT[start : start + 16 * KB] for stream in streams)
            most = max(most, read_ahead._ledger.held - before)
        del held[:in_turn], streams
    assert store.sent == 8 * len(CONTENT)
    assert len(store.ranges) < 1.6 * store.sent / read_ahead.MAX_REQUEST_BYTES  # One for each read is 2.
    assert read_ahead.MAX_WINDOW_BYTES <= most <= read_ahead.MAX_BYTES and read_ahead._ledger.held == before


def test_a_reader_that_runs_past_its_range_soon_asks_for_more(store):
    (file,) = remote_files(store, 1, b"x" * 1024 * KB)
    with file.open() as stream:
        assert len(stream.readline()) == file.size and len(store.ranges) < 12


def test_a_suspended_reader_does_not_starve_another(store, small_budgets):
    files = remote_files(store, 16, CONTENT[: 128 * KB])
    suspended, running = ([file.expect([(0, None)]) for file in part] for part in (files[:12], files[12:]))
    assert suspended[0].held and not suspended[-1].held
    assert files[12].read(0, 1) == CONTENT[:1] and all(each.held for each in running)


def test_any_reads_beside_any_expectations_give_the_bytes(store, small_budgets):
    (file,) = remote_files(store, 1)
    ranges = st.tuples(st.integers(0, 1100), st.integers(0, 300)).map(lambda r: (r[0] * 999, sum(r) * 999))

    @settings(max_examples=25)
    @given(st.lists(st.lists(ranges, max_size=3), max_size=3), st.lists(ranges, max_size=5))
    def check(expected, reads):
        held = [file.expect(each) for each in expected]
        with file.open() as stream:
            for start, stop in reads:
                stream.seek(start)
                assert stream.read(stop - start) == CONTENT[start:stop]
                held = held[1:]

    check()


def test_a_forked_child_reads_on_and_so_does_its_parent(store):
    store.put("a", CONTENT)
    store.delay = 0.1
    program = f"""
import os, zlib
from distinput.formats.io.files import find_files
(file,) = find_files("s3://data/a", None, {store.options})
stream = file.open()
head, held = stream.read(9), file.expect([(0, None)])
if child := os.fork():
    os.wait()
print(zlib.crc32(head + stream.read()), flush=True)
os._exit(0)  # as multiprocessing's children do
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert done.stdout.split() == [str(zlib.crc32(CONTENT))] * 2, done.stderr


def test_remote_tokens_fetch_their_windows_only(store):
    np.save(buffer := io.BytesIO(), np.arange(100_000, dtype=np.int32))
    store.put("a.npy", buffer.getvalue())
    windows = D.from_tokens("s3://data", 101, stride=100, storage_options=store.options)
    store.forget()
    assert [window[0] for window in windows] == list(range(0, 99_900, 100)) and len(store.ranges) < 8
    store.forget()
    assert all((np.diff(window) == 1).all() for window in windows.shuffle().take(9)) and store.sent <= 9 * 404


class TestDiskCache:
    @pytest.fixture(autouse=True)
    def small_blocks(self, monkeypatch):
        monkeypatch.setattr(disk_cache, "BLOCK_BYTES", 64 * KB)

    def contents(self, store, **cache):
        files = D.from_files("s3://data", storage_options=store.options, **cache)
        store.forget()
        return [file["bytes"] for file in files]

    def stored(self, folder):
        return list(folder.glob("*/*/*"))

    def test_other_ranges_and_other_runs_fetch_nothing_until_the_version_changes(self, store, tmp_path):
        (file,) = remote_files(store, 1, cache=disk_cache.DiskCache(tmp_path, None))
        starts = range(0, len(CONTENT), 50_000)
        held = [file.expect([(start, start + 50_000)]) for start in starts]
        assert b"".join(file.read(start, start + 50_000) for start in starts) == CONTENT
        assert held and store.sent == len(CONTENT)
        assert self.contents(store, cache_dir=tmp_path) == [CONTENT] and not store.sent
        store.put("000", CONTENT[::-1])
        assert self.contents(store, cache_dir=tmp_path) == [CONTENT[::-1]]

    def test_damaged_blocks_are_fetched_again(self, store, tmp_path):
        store.put("a", CONTENT)
        self.contents(store, cache_dir=tmp_path)
        cut, zeroed, empty, *_ = self.stored(tmp_path)
        os.truncate(cut, 999), zeroed.write_bytes(bytes(zeroed.stat().st_size)), empty.write_bytes(b"")
        assert self.contents(store, cache_dir=tmp_path) == [CONTENT] and store.sent == 3 * 64 * KB

    def test_several_users_keep_to_the_limit_and_delete_nothing_else(self, store, tmp_path):
        (tmp_path / "mine").write_text("kept")
        contents = [CONTENT[number:] for number in range(3)]
        for number, content in enumerate(contents):
            store.put(str(number), content)
        with ThreadPoolExecutor(3) as pool:
            runs = pool.map(
                lambda _: self.contents(store, cache_dir=tmp_path, cache_bytes=900 * KB), range(3)
            )
            assert list(runs) == [contents] * 3
        assert 0 < sum(path.stat().st_size for path in self.stored(tmp_path)) <= 900 * KB
        assert (tmp_path / "mine").read_text() == "kept"

    def test_a_full_disk_and_a_kill_in_mid_write_lose_nothing(self, store, tmp_path):
        store.put("a", CONTENT)
        program = f"""
import os, resource, zlib
import distinput as di
files = di.Dataset.from_files("s3://data", storage_options={store.options}, cache_dir="{tmp_path}")
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
print(zlib.crc32(next(iter(files))["bytes"]), flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
os.replace = lambda *_: os.kill(os.getpid(), 9)
list(files)
"""
        done = subprocess.run(
            [sys.executable, "-B", "-c", program], capture_output=True, text=True, timeout=100
        )
        assert (done.returncode, done.stdout) == (-9, f"{zlib.crc32(CONTENT)}\n"), done.stderr
        assert done.stderr.count("not being cached") == 1
        (draft,) = self.stored(tmp_path)
        assert self.contents(store, cache_dir=tmp_path, cache_bytes=1500 * KB) == [CONTENT]
        assert not draft.exists()

    def test_bad_arguments(self, tmp_path):
        with pytest.raises(ValueError, match="needs a cache_dir"):
            D.from_text(__file__, cache_bytes=1)
        with pytest.raises(ValueError, match="cache_bytes must be greater"):
            D.from_text(__file__, cache_dir=tmp_path, cache_bytes=0)
