"""Where the members of an all-reduce meet."""

from collections.abc import Callable, Sequence
from typing import Any

from distinput.errors import DistinputError, StallError
from distinput.runtime.protocol.host import Signal

Key = tuple[float, int]  # a generation, and the number of a round in it


class Superseded(DistinputError):
    """The round belongs to a generation that has been given up."""


class Hub:
    """Giving a value again is harmless, so calls can be retried."""

    def __init__(self, members: int, role: str, changed: Signal):
        self._members = members
        self._role = role
        self._generation = 0.0
        self._values: dict[Key, dict[int, Any]] = {}
        self._results: dict[Key, Any] = {}
        self._changed = changed

    def supersede(self, generation: float) -> None:
        """Give up the rounds of all earlier generations."""
        if generation > self._generation:
            self._generation, self._values = generation, {}
            self._changed.notify()

    async def meet(
        self,
        key: Key,
        member: int,
        value: Any,
        combine: Callable[[Sequence[Any]], Any],
        timeout: float | None = None,
    ) -> Any:
        """`combine` of every member's value for the round `key`."""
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
