"""S3. s3fs lists and finds credentials, and ranges are plain signed HTTP requests.

A read through s3fs takes several times the processor time, and does not tell which version it got.
"""

import hashlib
import hmac
import math
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from distinput.formats.io.remote import MAX_FETCHES
from distinput.formats.io.retries import Refusal, is_lasting
from distinput.formats.io.stores import Store, open_filesystem

try:
    import aiohttp
    from botocore.utils import get_environ_proxies
    from yarl import URL
except ImportError as error:
    raise ImportError("Reading from S3 needs s3fs: pip install 'distinput[s3]'.") from error

from distinput.formats.io.http_store import get, read_range

if TYPE_CHECKING:
    from distinput.formats.io.files import File

_LOOK_UPS = 64  # at once
_LOCATED_SECONDS = 300.0  # so that one passing refusal does not slow the rest of a long run
_ALGORITHM = "AWS4-HMAC-SHA256"
_EMPTY_BODY = hashlib.sha256().hexdigest()


class _Bucket(NamedTuple):
    url: str  # to which a key is added
    region: str | None  # to sign for, unless requests are anonymous


class S3Store(Store):
    _http: Any = None  # for its session
    _bucket: _Bucket | None = None
    _located_at = -math.inf
    _region: str | None = None  # once a refusal has named it

    async def read(self, file: File, start: int, stop: int) -> bytes:
        filesystem = await self.filesystem()
        name, key, version = filesystem.split_path(file.key)
        if time.monotonic() > self._located_at + _LOCATED_SECONDS:
            self._bucket, self._located_at = await _locate(filesystem, name), time.monotonic()
        if not (bucket := self._bucket) or version:
            return await super().read(file, start, stop)
        url, signed = URL(bucket.url + quote(key), encoded=True), {}
        if bucket.region:
            credentials = (await filesystem.get_s3(name))._get_credentials()  # They renew themselves.
            now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            signed = sign(url, await credentials.get_frozen_credentials(), bucket.region, now)
        try:
            sent = await get(self._http, url, f"bytes={start}-{stop - 1}", **signed)
            return await read_range(sent, file, start, stop)
        except aiohttp.ClientSSLError:
            pass  # botocore has certificates of its own.
        except Refusal as refusal:
            if refusal.status >= 400 and not is_lasting(refusal):
                raise
            if (region := refusal.headers.get("x-amz-bucket-region", self._region)) != self._region:
                self._region = region
                await self.connect(again=True)
        data = await super().read(file, start, stop)  # If this is refused too, botocore says why.
        located = await _locate(await self.filesystem(), name)
        self._bucket = None if located == bucket else located  # The same request would be refused again.
        return data

    def _new_filesystem(self, options: dict[str, Any]) -> tuple[Any, str]:
        config = {"signature_version": "s3v4", "max_pool_connections": _LOOK_UPS}
        config |= options.get("config_kwargs") or {}
        options = {"use_listings_cache": False, **options, "config_kwargs": config}
        if self._region:
            options["client_kwargs"] = {**(options.get("client_kwargs") or {}), "region_name": self._region}
        filesystem, key = super()._new_filesystem(options)
        filesystem.connect()
        self._http = open_filesystem("http://", {"get_client": _session})[0]
        return filesystem, key


async def _session(**options: Any) -> aiohttp.ClientSession:
    """aiohttp's usual 100 connections would leave the processor idle while small objects are awaited."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=MAX_FETCHES), **options)


def sign(url: URL, credentials: Any, region: str, now: str) -> dict[str, str]:
    """The Signature Version 4 headers of a GET with no query. botocore's would double the request's cost."""
    headers = {"x-amz-content-sha256": _EMPTY_BODY, "x-amz-date": now}
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    covered = {"host": url.host_port_subcomponent, **headers}
    names, lines = ";".join(covered), "".join(f"{name}:{value}\n" for name, value in covered.items())
    request = hashlib.sha256(f"GET\n{url.raw_path}\n\n{lines}\n{names}\n{_EMPTY_BODY}".encode()).hexdigest()
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"{_ALGORITHM}\n{now}\n{scope}\n{request}".encode()
    signature = hmac.digest(_signing_key(credentials.secret_key, scope), text, "sha256").hex()
    fields = f"Credential={credentials.access_key}/{scope}, SignedHeaders={names}, Signature={signature}"
    return headers | {"Authorization": f"{_ALGORITHM} {fields}"}


@lru_cache(16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for text in scope.split("/"):
        key = hmac.digest(key, text.encode(), "sha256")
    return key


async def _locate(filesystem: Any, name: str) -> _Bucket | None:
    """Where botocore sends this bucket's requests, or `None` if they take more than a plain signature."""
    client = (await filesystem.get_s3(name)).meta
    has_proxy = client.config.proxies or get_environ_proxies(client.endpoint_url).keys() & {"http", "https"}
    if has_proxy or client.config.client_cert or filesystem.req_kw or filesystem.s3_additional_kwargs:
        return None
    example = URL(await filesystem._url(f"{name}/key"), encoded=True)
    url = str(example.with_query(None)).removesuffix("key")
    if not example.query:
        return _Bucket(url, None)
    scope = example.query.get("X-Amz-Credential", "").split("/")[-3:]
    is_plain = example.query.get("X-Amz-Algorithm") == _ALGORITHM and scope[1] == "s3"
    return _Bucket(url, scope[0]) if is_plain else None
