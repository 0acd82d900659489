"""Waiting inside an actor's event loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from distinput.errors import DistinputError, StallError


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


class Superseded(DistinputError):
    """The exchange belongs to a generation that has been given up."""


class Hub:
    """Where the members of an all-reduce meet. Giving a value again is harmless, so calls can be retried."""

    def __init__(self, members: int, role: str):
        self._members = members
        self._role = role
        self._generation = 0.0
        self._values: dict[tuple[float, int], dict[int, Any]] = {}
        self._results: dict[tuple[float, int], Any] = {}
        self._changed = Signal()

    def supersede(self, generation: float) -> None:
        """Give up the exchanges of all earlier generations."""
        if generation > self._generation:
            self._generation, self._values = generation, {}
            self._changed.notify()

    async def exchange(
        self,
        key: tuple[float, int],
        member: int,
        value: Any,
        combine: Callable[[Sequence[Any]], Any],
        timeout: float | None = None,
    ) -> Any:
        """`combine` of every member's value for `key`, a generation and a serial number."""
        self.supersede(key[0])
        if key[0] == self._generation and key not in self._results:
            values = self._values.setdefault(key, {})
            values[member] = value
            if len(values) == self._members:
                del self._values[key]
                try:
                    result = combine([values[each] for each in range(self._members)])
                except Exception as error:
                    result = error
                # All members are here, so they have the result before this one; a slow waiter may not yet.
                self._results = dict(list(self._results.items())[-1:]) | {key: result}
                self._changed.notify()
        if not await self._changed.until(lambda: key in self._results or key[0] < self._generation, timeout):
            absent = [
                f"{self._role} {each}" for each in range(self._members) if each not in self._values[key]
            ]
            raise StallError(f"all_reduce waited {timeout:g} s for {', '.join(absent)}.")
        if key not in self._results:
            raise Superseded("all_reduce was given up, because another replica failed.")
        if isinstance(result := self._results[key], Exception):
            raise result
        return result
