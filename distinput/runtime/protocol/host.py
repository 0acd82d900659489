"""What the protocol needs of the process that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

RETRY_SECONDS = 0.02


class Unreachable(Exception):
    """A call or its reply was lost, as when the actor dies. The call may or may not have taken effect."""


class Gone(Exception):
    """The actor will not come back. The supervisor says why."""


class Signal(Protocol):
    """Wakes whoever waits for some state to change."""

    def notify(self) -> None: ...

    async def until(self, condition: Callable[[], Any], timeout: float | None = None) -> Any:
        """What `condition` returns once that is true, or `None` after `timeout`."""


class Host(ABC):
    workers: int
    buffers: int

    @abstractmethod
    def signal(self) -> Signal: ...

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` beside the caller. It must deal with its own errors."""

    @abstractmethod
    async def call(self, role: str, number: int, method: str, *arguments: Any) -> Any:
        """What an actor's method returns or raises. Also raises `Unreachable` and `Gone`."""

    async def deliver(self, role: str, number: int, method: str, *arguments: Any) -> Any:
        """Like `call`, again and again until it is answered. The method must be safe to repeat."""
        while True:
            try:
                return await self.call(role, number, method, *arguments)
            except Unreachable:
                await self.pause()

    async def pause(self) -> None:
        await self.signal().until(lambda: False, RETRY_SECONDS)
