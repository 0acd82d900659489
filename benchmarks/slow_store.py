"""A folder as the S3 bucket `data` on this machine, with the delays of a real store inside one region."""

import asyncio
import os
import socket
import subprocess
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch
from xml.sax.saxutils import escape

from benchmarks.settings import ROOT

BUCKET = "data"
REQUEST_SECONDS, CONNECTION_BYTES_A_SECOND = 0.03, 80e6

_WRITE_BYTES, _KEYS_A_PAGE = 1 << 20, 1000


@contextmanager
def slow_store(folder: Path) -> Iterator[None]:
    """Meanwhile, the environment sends the S3 clients of new processes to this store."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "benchmark",
            "AWS_SECRET_ACCESS_KEY": "benchmark",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [sys.executable, "-m", __name__, str(folder)]
        with subprocess.Popen(command, stdin=listener, cwd=ROOT) as server:
            try:
                with patch.dict(os.environ, variables, clear=True):
                    yield
            finally:
                server.kill()


def endpoint() -> str:
    return os.environ["AWS_ENDPOINT_URL"]


def serve(folder: Path, listener: socket.socket) -> None:
    from aiohttp import web  # TensorFlow's interpreter imports this module, and lacks aiohttp.

    @cache
    def sizes() -> dict[str, int]:
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}

    async def respond(request: web.BaseRequest) -> web.StreamResponse:
        await asyncio.sleep(REQUEST_SECONDS)
        key = request.path.removeprefix(f"/{BUCKET}").removeprefix("/")
        if not key:
            return web.Response(text=_listing(sizes(), **request.query), content_type="application/xml")
        if (size := sizes().get(key)) is None:
            return web.Response(status=404, text="<Error><Code>NoSuchKey</Code></Error>")
        if not (wanted := range(size)[request.http_range]) and size:
            return web.Response(status=416, text="<Error><Code>InvalidRange</Code></Error>")
        response = web.StreamResponse(headers={"ETag": f'"{size}"', "Accept-Ranges": "bytes"})
        response.content_length, response.last_modified = len(wanted), 0
        if "Range" in request.headers:
            response.set_status(206)
            response.headers["Content-Range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
        with suppress(ConnectionError), open(os.path.join(folder, key), "rb", buffering=0) as file:
            await response.prepare(request)
            loop = asyncio.get_running_loop()
            due = loop.time()
            for start in wanted[::_WRITE_BYTES] if request.method == "GET" else ():
                size = min(_WRITE_BYTES, wanted.stop - start)
                due += size / CONNECTION_BYTES_A_SECOND
                await asyncio.sleep(due - loop.time())
                # A real store takes none of the loader's processor time, so the kernel copies long pieces.
                if size < _WRITE_BYTES // 8 or not request.transport or request.transport.is_closing():
                    await response.write(os.pread(file.fileno(), size, start))
                else:
                    await loop.sendfile(request.transport, file, start, size)
        return response

    async def run() -> None:
        handler = web.Server(respond, access_log=None)
        server = await asyncio.get_running_loop().create_server(handler, sock=listener, backlog=1024)
        await server.serve_forever()

    asyncio.run(run())


def _listing(sizes: dict[str, int], prefix: str = "", delimiter: str = "", **query: str) -> str:
    """One page of ListObjectsV2. A name that ends in the delimiter stands for all the keys under it."""
    below = (key[len(prefix) :] for key in sizes if key.startswith(prefix))
    names = sorted(
        {prefix + ("".join(rest.partition(delimiter)[:2]) if delimiter else rest) for rest in below}
    )
    first = bisect_right(names, query.get("continuation-token") or query.get("start-after", ""))
    page = names[first : first + min(int(query.get("max-keys", _KEYS_A_PAGE)), _KEYS_A_PAGE)]
    entries = [
        f"<Contents><Key>{escape(name)}</Key><Size>{sizes[name]}</Size><ETag>&quot;{sizes[name]}&quot;</ETag>"
        "<LastModified>1970-01-01T00:00:00Z</LastModified></Contents>"
        if name in sizes
        else f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
        for name in page
    ]
    truncated = first + len(page) < len(names)
    entries.append(f"<IsTruncated>{str(truncated).lower()}</IsTruncated>")
    if truncated:
        entries.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
    return f"<ListBucketResult><KeyCount>{len(page)}</KeyCount>{''.join(entries)}</ListBucketResult>"


if __name__ == "__main__":
    serve(Path(sys.argv[1]), socket.socket(fileno=sys.stdin.fileno()))
