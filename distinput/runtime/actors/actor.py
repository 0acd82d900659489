"""What workers and buffers have in common: they die, come back empty, and are given their jobs again."""

import asyncio
import functools
import inspect
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from distinput.errors import DistinputError
from distinput.runtime.actors.waiting import Signal
from distinput.runtime.protocol.messages import DATASET_CLOSED
from distinput.runtime.transport.client import Client, allow_blocking_calls
from distinput.runtime.transport.failed import Failed
from distinput.runtime.transport.local_calls import Listener


def returns_errors[Actor](actor_class: type[Actor]) -> type[Actor]:
    """Makes an actor's methods return their errors as `Failed`, for the caller to raise.

    Ray prints a raised error that nobody has asked for, and many calls are left unanswered on purpose.
    """

    def returning(method: Any) -> Any:
        @functools.wraps(method)
        async def wrapper(*arguments: Any, **keywords: Any) -> Any:
            try:
                return await method(*arguments, **keywords)
            except DistinputError as error:
                return Failed(error.with_traceback(None))
            except Exception as error:
                return Failed.of(error, actor_class.__name__)

        return wrapper

    for name, method in inspect.getmembers(actor_class, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            setattr(actor_class, name, returning(method))
    return actor_class


class Restartable[State]:
    role: str
    _restore: Callable[..., Awaitable[None]]

    def __init__(self, client: Client, number: int):
        allow_blocking_calls()
        client.asks_why = False
        self._client = client
        self._number = number
        self._life = secrets.token_hex(8)
        self._jobs: dict[str, State] = {}
        self._installing: dict[str, asyncio.Future[None]] = {}
        self._listener: Listener | None = None  # once it has its jobs again
        self._changed = Signal()

    async def watch(self, life: str) -> str:
        """Returns only in another life. The supervisor keeps this call open, and so learns of a death."""
        if life == self._life:
            await asyncio.Future()
        return self._life

    async def restore(self, life: str | None, *arguments: Any) -> str:
        """Take up the jobs again, unless the call was meant for an earlier life. Returns this life."""
        if life in (None, self._life) and not self._listener:
            await self._restore(*arguments)
            self._listener = self._listener or self._client.listen(self, self.role, self._number)
            self._changed.notify()
        return self._life

    async def ready(self) -> None:
        await self._changed.until(lambda: self._listener or self._client.failure)

    async def _install_once(self, job: str, install: Callable[[], Awaitable[None]]) -> None:
        """The supervisor may ask twice: for a new job, and to restore all jobs."""
        if job not in self._installing:
            self._installing[job] = asyncio.ensure_future(install())
        await self._installing[job]

    async def _uninstall(self, job: str) -> State | None:
        if (installing := self._installing.pop(job, None)) and not installing.done():
            await asyncio.wait([installing])
        return self._jobs.pop(job, None)

    async def _job(self, job: str) -> State:
        if not self._listener:
            await self.ready()
        self._client.check()
        if job not in self._jobs:
            raise DistinputError(DATASET_CLOSED)
        return self._jobs[job]
