"""Calls to an actor on this machine, over a Unix socket: a Ray call costs ten times the processor time.

Each call is one connection. The socket has no file, so it ends with its actor. Since messages are
pickles, an actor reads only those that begin with its strategy's secret, and a caller talks only to a
process of its own user.
"""

import asyncio
import hmac
import io
import os
import pickle
import socket
import struct
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from ray import ObjectRef
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError

from distinput.runtime.transport.failed import Failed
from distinput.runtime.transport.pickler import Pickler

_SMALL_BYTES = 1 << 20  # Past this, Ray's object store is quicker.
_SEND_SECONDS = 0.1  # A call that is cut short does not unpickle, so it is safe to send again.
_READ_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("iII")  # process, user, group

_actor_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class ConnectionLost(ActorUnavailableError):
    def __init__(self) -> None:
        super().__init__("It closed the connection before it had answered.", None)


class Listener:
    """Answers local calls to an actor's methods, on its event loop."""

    def __init__(self, actor: Any, name: str, secret: bytes):
        self._actor = actor
        self._secret = secret
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        self._socket = _own(socket.socket(socket.AF_UNIX))
        os.register_at_fork(after_in_child=_close_actor_sockets)
        with suppress(OSError):  # Only Linux has such addresses. Elsewhere, all calls take Ray.
            self._socket.bind(f"\0{name}")
            self._socket.listen(socket.SOMAXCONN)
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):  # The caller has given up already.
            task = self._loop.create_task(self._answer(_own(self._socket.accept()[0])))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):  # The caller need not wait for the reply.
            if hmac.compare_digest(await self._loop.sock_recv(connection, len(self._secret)), self._secret):
                await self._loop.sock_sendall(connection, await self._run(await _read_all(connection)))

    async def _run(self, request: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(request)
            return _dumps(await getattr(self._actor, method)(*arguments), io.BytesIO())
        except Exception as error:  # The request or its result does not pickle.
            return _dumps(Failed.of(error, type(self._actor).__name__), io.BytesIO())


class LocalCall:
    """A call that has been sent. Await it, or ask for its `result`."""

    def __init__(self, connection: socket.socket):
        self._connection = connection
        self._pieces: list[bytes] = []
        weakref.finalize(self, connection.close).atexit = False

    @classmethod
    def send(cls, name: str, secret: bytes, method: str, arguments: tuple[Any, ...]) -> LocalCall | None:
        """`None` if the actor is not here or not reading, or the call is no `small_pickle`."""
        if (request := small_pickle((method, arguments))) is None:
            return None
        with suppress(OSError):  # The caller takes Ray instead.
            call = cls(connection := socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect(f"\0{name}")
            if _is_ours(connection):
                connection.settimeout(_SEND_SECONDS)
                connection.sendall(secret + request, socket.MSG_NOSIGNAL)
                connection.shutdown(socket.SHUT_WR)
                return call
        return None

    def fileno(self) -> int:
        return self._connection.fileno()

    def result(self, timeout: float | None) -> Any:
        """After a `TimeoutError` it can be asked again."""
        self._connection.settimeout(None if timeout is None else max(timeout, 1e-6))
        with suppress(ConnectionError):  # A reply that is cut short does not unpickle.
            while piece := self._connection.recv(_READ_BYTES):
                self._pieces.append(piece)
        return _opened(b"".join(self._pieces))

    def __await__(self) -> Generator[Any, None, Any]:
        self._connection.setblocking(False)
        return _opened((yield from _read_all(self._connection).__await__()))


class _Pickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ObjectRef | ActorHandle):
            raise pickle.PicklingError("Only Ray may carry its references, since it counts who holds them.")
        return super().reducer_override(value)


class _SmallStream(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _SMALL_BYTES:
            raise BufferError
        return super().write(data)


def small_pickle(message: Any) -> bytes | None:
    """`None` for what is better left to Ray: it is large, holds Ray's references or cannot be pickled."""
    with suppress(Exception):  # If it cannot be pickled at all, Ray says why.
        return _dumps(message, _SmallStream())
    return None


def _dumps(message: Any, stream: io.BytesIO) -> bytes:
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(message)
    return stream.getvalue()


def _own(connection: socket.socket) -> socket.socket:
    _actor_sockets.add(connection)
    connection.setblocking(False)
    return connection


def _close_actor_sockets() -> None:
    """Callers learn of a death when they close, so a forked child must not hold them open."""
    for connection in _actor_sockets:
        connection.close()


def _is_ours(connection: socket.socket) -> bool:
    """A process in another container has the number 0, and its user's number means nothing here."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(credentials)
    return process != 0 and user == os.geteuid()


async def _read_all(connection: socket.socket) -> bytes:
    loop, pieces = asyncio.get_running_loop(), []
    with suppress(ConnectionError):  # A message that is cut short does not unpickle.
        while piece := await loop.sock_recv(connection, _READ_BYTES):
            pieces.append(piece)
    return b"".join(pieces)


def _opened(reply: bytes) -> Any:
    try:
        return pickle.loads(reply)
    except EOFError, pickle.UnpicklingError:
        raise ConnectionLost from None
