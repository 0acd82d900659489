"""Reading over HTTP, where a reply tells which version it holds and why it refuses."""

import asyncio
import html
import re
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

import aiohttp
from yarl import URL

from distinput.formats.io.names import name_of, redact
from distinput.formats.io.retries import Refusal
from distinput.formats.io.stores import REQUEST_SECONDS, Entry, Store, check_version, version_in
from distinput.formats.io.streams import changed

if TYPE_CHECKING:
    from distinput.formats.io.files import File

STALL_SECONDS = 10.0  # without a byte
MAX_BYTES_WITHOUT_RANGES = 16 << 20
_LINK = re.compile(r"""<a\s[^>]*?href=["']?([^"'\s>]+)""", re.IGNORECASE)


class HttpStore(Store):
    """fsspec's session, but not its methods: they call every URL a file, and every failure a missing one."""

    async def key_of(self, url: str) -> str:
        return url

    async def stat(self, key: str) -> Entry:
        # A signed URL allows GET only.
        async with await self._get(key, "bytes=0-0") as reply:
            if reply.status == 416:
                return Entry(key, False, 0)
            _check_status(reply)
            name = urlsplit(key).path.rpartition("/")[2]
            is_page = reply.content_type == "text/html" and ("." not in name or reply.url.path.endswith("/"))
            if is_page or not name:
                return Entry(key, True)
            entry = _entry(key, reply)
            if reply.status == 206:
                await reply.read()  # so that the connection can be used again
            elif (entry.size or 0) > MAX_BYTES_WITHOUT_RANGES:
                raise ValueError("The server does not serve byte ranges. Download the file first.")
            return entry

    async def list(self, folder: str, whole: bool) -> list[Entry]:
        """The links of an index page that lead one step below it."""
        folder = name_of(folder).rstrip("/") + "/"
        async with await self._get(folder, None) as reply:
            _check_status(reply)
            page = await reply.text(errors="replace") if reply.content_type == "text/html" else ""
        links = {urljoin(folder, html.unescape(link)) for link in _LINK.findall(page)}
        child = re.compile(re.escape(folder) + r"[^/?#]+/?")
        return [Entry(link, link.endswith("/")) for link in links if child.fullmatch(link)]

    async def read(self, file: File, start: int, stop: int) -> bytes:
        return await read_range(await self._get(file.key, f"bytes={start}-{stop - 1}"), file, start, stop)

    async def _get(self, url: str, byte_range: str | None) -> AbstractAsyncContextManager[Any]:
        filesystem = await self.filesystem()
        # A signature covers the URL as it is spelt.
        target = URL(url, encoded=True) if redact(url) != url else filesystem.encode_url(url)
        return await get(filesystem, target, byte_range)


async def get(
    filesystem: Any, url: URL, byte_range: str | None, **signed: str
) -> AbstractAsyncContextManager[Any]:
    """A request in the session of fsspec's HTTP file system, and with its options."""
    session = await filesystem.set_session()
    timeout = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    options = {"timeout": timeout, "read_bufsize": 4 << 20, **filesystem.kwargs}
    if byte_range:
        headers = {**options.get("headers", {}), **signed, "Range": byte_range, "Accept-Encoding": "identity"}
        options |= {"headers": headers, "auto_decompress": False}
    return session.get(url, **options)


async def read_range(request: AbstractAsyncContextManager[Any], file: File, start: int, stop: int) -> bytes:
    async with request as reply, asyncio.timeout(REQUEST_SECONDS):
        if reply.status == 416:
            raise changed(f"it no longer reaches byte {start}")
        _check_status(reply)
        check_version(file, _entry(file.key, reply))
        if reply.status != 206:  # The server ignores ranges.
            return (await reply.read())[start:stop]
        if not (given := reply.headers.get("Content-Range", "")).startswith(f"bytes {start}-"):
            raise OSError(f"Asked for the bytes from {start}, and got {given!r}.")
        return await reply.read()


def _check_status(reply: Any) -> None:
    if reply.status not in (200, 206):
        raise Refusal(reply.status, reply.reason, reply.headers)


def _entry(key: str, reply: Any) -> Entry:
    size = reply.content_length
    if reply.status == 206:
        total = reply.headers.get("Content-Range", "").rpartition("/")[2]
        size = int(total) if total.isdigit() else None
    return Entry(key, False, size, version_in(reply.headers))
