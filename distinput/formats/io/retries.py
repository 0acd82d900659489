"""Making a request again until it succeeds, and saying why if it never does."""

import asyncio
import errno
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any

from distinput.formats.io.names import redact_text

BUSY_SECONDS = 300.0  # how long a store may answer that it is busy
BROKEN_SECONDS = 20.0  # how long anything else may fail
_LEAST_ATTEMPTS = 4  # A stalled request alone can outlast `BROKEN_SECONDS`.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, TypeError, ValueError, ImportError)
_ERRNO_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_jitter = random.SystemRandom()  # The global generator is the user's, and has the same seed on every worker.


class Refusal(Exception):
    """An HTTP reply that is not the bytes."""

    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]):
        super().__init__(f"The server answered {status} {reason}.")
        self.status, self.headers = status, headers


async def retried[T](request: Callable[[], Awaitable[T]]) -> T:
    """Raises the last error, once it is of a lasting kind or has lasted too long."""
    began = time.monotonic()
    broken_since = None
    for attempt in count(1):
        try:
            return await request()
        except Exception as error:  # the clients of remote stores share no base class for passing errors
            headers = _reply_in(error)[1]
            now = time.monotonic()
            if is_busy(error):
                deadline, broken_since = began + BUSY_SECONDS, None
            elif is_lasting(error):
                raise
            else:
                broken_since = broken_since or now
                deadline = min(broken_since + BROKEN_SECONDS, began + BUSY_SECONDS)
            if now >= deadline and attempt >= _LEAST_ATTEMPTS:
                raise
            backoff = _jitter.uniform(0.5, 1) * min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE)
            pause = min(_retry_after(headers) + backoff, max(deadline - now, 0))
        await asyncio.sleep(pause)
    raise AssertionError


def is_busy(error: Exception) -> bool:
    return _reply_in(error)[0] in (408, 429, 500, 502, 503, 504)


def is_lasting(error: Exception) -> bool:
    status = _reply_in(error)[0]
    if status >= 400:
        return not is_busy(error) and status < 500
    return isinstance(error, _LASTING_ERRORS) or getattr(error, "errno", None) == errno.ESTALE


def as_os_error(error: Exception, context: str = "") -> OSError:
    """With an errno, which tells a failed read from damaged data, and without signatures.

    Raise it `from None`, since the original may quote them.
    """
    if isinstance(error, OSError) and error.errno == errno.ESTALE:
        return error
    kinds: dict[type, int] = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}
    number = _ERRNO_BY_STATUS.get(_reply_in(error)[0]) or kinds.get(type(error), errno.EIO)
    kind = "" if isinstance(error, Refusal) else f"{type(error).__name__}: "
    return OSError(number, redact_text(f"{context}{kind}{error}"))


def _reply_in(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """The HTTP status and headers behind an error of aiohttp, botocore, gcsfs, Azure or httpx; or 0."""
    if isinstance(error, Refusal):
        return error.status, error.headers
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict):
            metadata = response.get("ResponseMetadata", {})
            return metadata.get("HTTPStatusCode", 0), metadata.get("HTTPHeaders", {})
        for holder, name in (cause, "status"), (response, "status_code"), (cause, "code"):
            # aiohttp gives 400 of its own accord for a reply that was cut short.
            if isinstance(status := getattr(holder, name, None), int) and status != 400:
                return status, getattr(holder, "headers", None) or {}
    return 0, {}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _retry_after(headers: Mapping[str, str]) -> float:
    """The header gives seconds or a date."""
    value = headers.get("retry-after", "").strip()
    with suppress(ValueError):
        return (
            int(value) if value.isdigit() else max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
        )
    return 0
