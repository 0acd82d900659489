"""Reaching a strategy's actors from any process, by name."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayActorError, RayError

from distinput.errors import DistinputError, StallError, WorkerError
from distinput.runtime import embedded

RETRY_SECONDS = 0.02
_CHECK_SECONDS = 0.1

# Sends a call and returns its reference. We retry calls ourselves, since Ray prints a line for each retry.
Call = Callable[[], Any]


class Cancelled(Exception):
    """Whoever was waiting has gone."""


@dataclass
class Link:
    """Plain data, so that it can be pickled into a process that has not joined Ray yet."""

    address: embedded.Address
    name: str
    workers: int
    buffers: int
    timeout: float
    failure: DistinputError | None = None  # why the actors are gone, once this process knows
    handles: dict[str, Any] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"handles": {}}

    def actor_name(self, role: str, number: int) -> str:
        return f"{self.name}-{role}-{number}"

    def actor(self, role: str, number: int) -> Any:
        self.check()
        name = self.actor_name(role, number)
        if name not in self.handles or not ray.is_initialized():
            embedded.join(self.address, self.timeout)
            try:
                self.handles[name] = ray.get_actor(name, self.address.namespace)
            except ValueError:
                raise self._gone() from None
        return self.handles[name]

    def call(self, role: str, number: int, method: str, *arguments: Any) -> Call:
        return lambda: getattr(self.actor(role, number), method).remote(*arguments)

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def get(
        self,
        calls: Sequence[Call],
        stalled: Callable[[list[int]], str] | None = None,
        cancelled: Callable[[], bool] = bool,
        grace: float = 0.0,
        large: bool = False,
    ) -> list[Any]:
        """Make the calls, again if their actor is restarted, and return the results.

        Given `stalled`, which describes the calls that are still out, it gives up after the timeout.
        """
        deadline = monotonic() + self.timeout + grace
        refs, results = [call() for call in calls], list[Any]()
        while (position := len(results)) < len(refs):
            self.check()
            try:
                # A `get` that times out would start a transfer from another node all over again.
                if not large or ray.wait([refs[position]], timeout=_CHECK_SECONDS)[0]:
                    results.append(raised(ray.get(refs[position], timeout=_CHECK_SECONDS)))
                    continue
            except GetTimeoutError:
                pass
            except ActorUnavailableError:
                sleep(RETRY_SECONDS)
                refs[position] = calls[position]()
            except RayActorError:
                raise self._gone() from None
            if cancelled():
                raise Cancelled
            if stalled and monotonic() > deadline:
                ready = set(ray.wait(refs, num_returns=len(refs), timeout=0)[0]) - {refs[position]}
                late = [number for number, ref in enumerate(refs) if ref not in ready]
                raise StallError(f"Waited {self.timeout:g} s for {stalled(late)}.")
        return results

    def ask(self, method: str, *arguments: Any, cancelled: Callable[[], bool] | None = None) -> Any:
        """Call the first buffer, which keeps the schedule. A caller that can be cancelled has no deadline."""
        stalled = None if cancelled else lambda _: "buffer 0, which does not answer"
        return self.get([self.call("buffer", 0, method, *arguments)], stalled, cancelled or bool)[0]

    async def deliver(self, call: Call) -> Any:
        """Like `get`, for one call from an actor's event loop."""
        while True:
            try:
                return raised(await call())
            except ActorUnavailableError:
                await asyncio.sleep(RETRY_SECONDS)

    def _gone(self) -> DistinputError:
        return self.failure or WorkerError(
            "The strategy's actors are gone: it was closed, or its restarts ran out."
        )


def raised(result: Any) -> Any:
    """An actor's answer, unless that is an error."""
    if isinstance(result, DistinputError):
        raise result
    return result


def allow_blocking_calls() -> None:
    """Ray warns of any `ray.get` in an async actor, even one in a thread where it blocks no event loop."""
    os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"


def answers(refs: Sequence[Any], timeout: float) -> list[Any]:
    """What each call returned, or `None` for one that failed or is still out after `timeout`."""
    ready = set(ray.wait(list(refs), num_returns=len(refs), timeout=timeout)[0])

    def answer(ref: Any) -> Any:
        try:
            return raised(ray.get(ref)) if ref in ready else None
        except (RayError, DistinputError):
            return None

    return list(map(answer, refs))
