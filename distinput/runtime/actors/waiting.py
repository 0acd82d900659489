"""Running the protocol on an event loop, with calls through Ray."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import ray
from ray.exceptions import RayActorError

from distinput.runtime.protocol.host import Gone, Host, Unreachable
from distinput.runtime.transport.client import LOST_CALL, Client
from distinput.runtime.transport.failed import raised


class Signal:
    """Wakes whoever waits for some state to change."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        waiters, self._waiters = self._waiters, set()
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], Any], timeout: float | None = None) -> Any:
        """What `condition` returns once that is true, or `None` after `timeout`."""
        try:
            async with asyncio.timeout(timeout):
                while not (result := condition()):
                    waiter = asyncio.get_running_loop().create_future()
                    self._waiters.add(waiter)
                    try:
                        await waiter
                    finally:
                        self._waiters.discard(waiter)
        except TimeoutError:
            return None
        return result


class RayHost(Host):
    def __init__(self, client: Client):
        self.workers, self.buffers = client.workers, client.buffers
        self.tasks: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        self._client = client

    def signal(self) -> Signal:
        return Signal()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def call(self, role: str, number: int, method: str, *arguments: Any) -> Any:
        if self._client.failure or not ray.is_initialized():
            raise Gone
        try:
            if method == "watch":  # Only Ray's error says why an actor died.
                reply = await self._client.actor(role, number).watch.remote(*arguments)
            else:
                reply = await self._client.call(role, number, method, *arguments)()
        except LOST_CALL as error:
            raise Unreachable(str(error)) from None
        except RayActorError as error:
            raise Gone(str(error)) from None
        return raised(reply)
