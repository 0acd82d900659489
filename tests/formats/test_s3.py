"""Remote storage, against an S3 server that this module starts on loopback."""

import gzip
import io
import os
import threading

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import check_cuts, records

from distinput.formats.csv import CsvFormat
from distinput.formats.io.files import find_files
from distinput.formats.jsonl import JsonlFormat
from distinput.formats.parquet import ParquetFormat
from distinput.formats.text import TextFormat

s3fs = pytest.importorskip("s3fs")
moto_app = pytest.importorskip("moto.moto_server.werkzeug_app")
serving = pytest.importorskip("werkzeug.serving")

NUMBERS = list(range(5000))
LINES = "".join(f"{number}\n" for number in NUMBERS).encode()


class FlakyServer:
    """Moto's S3, which breaks off every other download while `is_flaky` is set."""

    def __init__(self):
        self.app = moto_app.create_backend_app("s3")
        self.is_flaky = False
        self.downloads = 0

    def __call__(self, environ, start_response):
        body = b"".join(self.app(environ, start_response))
        if self.is_flaky and "HTTP_RANGE" in environ:
            self.downloads += 1
            if self.downloads % 2:
                return [body[: len(body) // 2]]
        return [body]


@pytest.fixture(scope="module")
def store():
    app = FlakyServer()
    server = serving.make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    options = {"key": "testing", "secret": "testing", "endpoint_url": f"http://127.0.0.1:{server.port}"}
    parquet = io.BytesIO()
    pq.write_table(pa.table({"x": NUMBERS}), parquet, row_group_size=2000)
    contents = {
        "numbers.txt": LINES,
        "numbers.txt.gz": gzip.compress(LINES),
        "numbers.csv": b"x\n" + LINES,
        "numbers.jsonl": b"".join(b'{"x": %d}\n' % number for number in NUMBERS),
        "table/part=1/numbers.parquet": parquet.getvalue(),
        "table/_SUCCESS": b"",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(s3fs.S3FileSystem, "retries", 1)  # leaves the retrying to distinput
        filesystem = fsspec.filesystem("s3", **options)
        filesystem.mkdir("bucket")
        for name, content in contents.items():
            filesystem.pipe(f"bucket/{name}", content)
        yield app, options
    server.shutdown()


@pytest.mark.parametrize(
    ("form", "name", "expected"),
    [
        (TextFormat(), "*.txt", list(map(str, NUMBERS))),
        (CsvFormat(), "numbers.csv", [{"x": x} for x in NUMBERS]),
        (JsonlFormat(), "numbers.jsonl", [{"x": x} for x in NUMBERS]),
        (ParquetFormat(), "table", [{"x": x, "part": 1} for x in NUMBERS]),
    ],
    ids=["text", "csv", "jsonl", "parquet"],
)
def test_formats_are_read_and_cut(store, form, name, expected):
    files = find_files(f"s3://bucket/{name}", storage_options=store[1])
    form.prepare(files)
    assert check_cuts(form, *files, [files[0].size // 2]) == expected


@pytest.mark.parametrize("name", ["numbers.txt", "numbers.txt.gz"])
def test_broken_downloads_are_retried_without_loss(store, monkeypatch, name):
    app, options = store
    (file,) = find_files(f"s3://bucket/{name}", storage_options=options)
    monkeypatch.setattr(app, "is_flaky", True)
    monkeypatch.setattr(app, "downloads", 0)
    assert [line for _, line in records(TextFormat(), file)] == list(map(str, NUMBERS))
    assert app.downloads >= 2


def test_no_match(store):
    with pytest.raises(FileNotFoundError, match="No files match 's3://bucket/nothing"):
        find_files("s3://bucket/nothing*", storage_options=store[1])
