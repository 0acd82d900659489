"""Stores that are read with plain HTTP requests, whose replies tell the version that they hold."""

import asyncio
import html
import re
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

import aiohttp
import fsspec
from yarl import URL

from distinput.formats.io.names import name_of, redact
from distinput.formats.io.retries import Refusal, is_lasting
from distinput.formats.io.stores import REQUEST_SECONDS, Entry, Store, check_version, version_in
from distinput.formats.io.streams import changed

if TYPE_CHECKING:
    from distinput.formats.io.files import File

STALL_SECONDS = 10.0  # without a byte
MAX_BYTES_WITHOUT_RANGES = 16 << 20
_LOOK_UPS = 64  # at once, through s3fs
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

    async def read(self, file: "File", start: int, stop: int) -> bytes:
        return await _read(await self._get(file.key, f"bytes={start}-{stop - 1}"), file, start, stop)

    async def _get(self, url: str, byte_range: str | None) -> AbstractAsyncContextManager[Any]:
        filesystem = await self.filesystem()
        # A signature covers the URL as it is spelt.
        target = URL(url, encoded=True) if redact(url) != url else filesystem.encode_url(url)
        return await _get(filesystem, target, byte_range)


class S3Store(Store):
    """s3fs finds credentials, lists and signs. Its own reads take over twice the processor time."""

    _http: Any = None  # for its session
    _is_direct: bool | None = None

    async def read(self, file: "File", start: int, stop: int) -> bytes:
        filesystem = await self.filesystem()
        if self._is_direct is None:
            self._is_direct = await _signature_is_enough(filesystem)
        if self._is_direct:
            url = URL(await filesystem._url(file.key), encoded=True)
            try:
                return await _read(
                    await _get(self._http, url, f"bytes={start}-{stop - 1}"), file, start, stop
                )
            except (Refusal, aiohttp.ClientSSLError) as error:
                # botocore learns a bucket's region and has its own certificates, and words a refusal best.
                if isinstance(error, Refusal) and error.status >= 400 and not is_lasting(error):
                    raise
        return await super().read(file, start, stop)

    def _connect(self) -> None:
        self._http = fsspec.filesystem("http")
        super()._connect()

    def _options(self) -> dict[str, Any]:
        # URLs are otherwise signed in a way that newer buckets refuse.
        config = {"signature_version": "s3v4", "max_pool_connections": _LOOK_UPS}
        config |= self.options.get("config_kwargs") or {}
        return {"use_listings_cache": False, **self.options, "config_kwargs": config}


async def _signature_is_enough(filesystem: Any) -> bool:
    """Whether requests need no headers of their own, no proxy and no certificate."""
    from botocore.utils import get_environ_proxies

    client = (await filesystem.set_session()).meta
    has_headers = filesystem.req_kw or filesystem.s3_additional_kwargs
    has_proxy = client.config.proxies or get_environ_proxies(client.endpoint_url).keys() & {"http", "https"}
    return not (has_headers or has_proxy or client.config.client_cert)


async def _get(filesystem: Any, url: URL, byte_range: str | None) -> AbstractAsyncContextManager[Any]:
    session = await filesystem.set_session()
    timeout = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    options = {"timeout": timeout, "read_bufsize": 4 << 20, **filesystem.kwargs}
    if byte_range:
        headers = {**options.get("headers", {}), "Range": byte_range, "Accept-Encoding": "identity"}
        options |= {"headers": headers, "auto_decompress": False}
    return session.get(url, **options)


async def _read(request: AbstractAsyncContextManager[Any], file: "File", start: int, stop: int) -> bytes:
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
