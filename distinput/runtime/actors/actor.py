"""What workers and buffers have in common: they die, come back empty, and are given their jobs again."""

import asyncio
import functools
import inspect
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from distinput.errors import DistinputError
from distinput.runtime.actors.waiting import Signal
from distinput.runtime.transport.client import Client, allow_blocking_calls
from distinput.runtime.transport.local_calls import Listener

Actor = TypeVar("Actor")
State = TypeVar("State")


def returns_errors(actor_class: type[Actor]) -> type[Actor]:
    """Makes an actor's methods return our errors, for `Client` to raise.

    Ray prints a raised error that nobody has asked for, and many calls are left unanswered on purpose.
    """

    def returning(method: Any) -> Any:
        @functools.wraps(method)
        async def wrapper(*arguments: Any, **keywords: Any) -> Any:
            try:
                return await method(*arguments, **keywords)
            except DistinputError as error:
                return error.with_traceback(None)

        return wrapper

    for name, method in inspect.getmembers(actor_class, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            setattr(actor_class, name, returning(method))
    return actor_class


class Restartable(Generic[State]):
    role: str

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
        """Returns only in another life. The driver keeps this call open, and so learns of a death."""
        if life == self._life:
            await asyncio.Future()
        return self._life

    async def ready(self) -> None:
        await self._changed.until(lambda: self._listener)

    async def _install_once(self, job: str, install: Callable[[], Awaitable[None]]) -> None:
        """The driver may ask twice: for a new job, and to restore all jobs."""
        if job not in self._installing:
            self._installing[job] = asyncio.ensure_future(install())
        await self._installing[job]

    async def _uninstall(self, job: str) -> State | None:
        if (installing := self._installing.pop(job, None)) and not installing.done():
            await asyncio.wait([installing])
        return self._jobs.pop(job, None)

    def _finish_restoring(self) -> str:
        self._listener = self._listener or self._client.listen(self, self.role, self._number)
        self._changed.notify()
        return self._life

    async def _job(self, job: str) -> State:
        if not self._listener:
            await self.ready()
        self._client.check()
        if job not in self._jobs:
            raise DistinputError("The distributed dataset is closed.")
        return self._jobs[job]
