"""Reaching a strategy's actors from any process, by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from distinput.errors import DistinputError, StallError, WorkerError
from distinput.runtime import embedded

_CHECK_SECONDS = 0.1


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

    def worker(self, number: int) -> Any:
        return self.actor("worker", number)

    def buffer(self, number: int) -> Any:
        return self.actor("buffer", number)

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def get(
        self,
        refs: Any,
        stalled: Callable[[], str] | None = None,
        cancelled: Callable[[], bool] = bool,
        grace: float = 0.0,
    ) -> Any:
        """Like `ray.get`. Given `stalled`, which says who is waited for, it gives up after the timeout."""
        deadline = monotonic() + self.timeout + grace
        while True:
            self.check()
            try:
                return ray.get(refs, timeout=_CHECK_SECONDS)
            except GetTimeoutError:
                if cancelled():
                    raise Cancelled from None
                if stalled and monotonic() > deadline:
                    raise StallError(f"Waited {self.timeout:g} s for {stalled()}.") from None
            except RayTaskError as error:
                raise (error.cause if isinstance(error.cause, DistinputError) else error) from None
            except RayActorError:
                raise self._gone() from None

    def ask(self, method: str, *arguments: Any, cancelled: Callable[[], bool] | None = None) -> Any:
        """Call the first buffer, which keeps the schedule. A caller that can be cancelled has no deadline."""
        ref = getattr(self.buffer(0), method).remote(*arguments)
        return (
            self.get(ref, None, cancelled)
            if cancelled
            else self.get(ref, lambda: "buffer 0, which does not answer")
        )

    def _gone(self) -> DistinputError:
        return self.failure or WorkerError(
            "The strategy's actors are gone: it was closed, or its restarts ran out."
        )


def answers(refs: Sequence[Any], timeout: float) -> list[Any]:
    """What each call returned, or `None` for one that failed or is still out after `timeout`."""
    ready = set(ray.wait(list(refs), num_returns=len(refs), timeout=timeout)[0])

    def answer(ref: Any) -> Any:
        try:
            return ray.get(ref) if ref in ready else None
        except (RayActorError, RayTaskError):
            return None

    return list(map(answer, refs))
