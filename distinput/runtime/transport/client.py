"""Reaching a strategy's actors from any process, by name."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing import connection
from time import monotonic, sleep
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayActorError, RayError

from distinput.errors import DistinputError, StallError, WorkerError
from distinput.runtime.cluster import embedded
from distinput.runtime.protocol.host import RETRY_SECONDS
from distinput.runtime.transport.failed import Failed, raised
from distinput.runtime.transport.forks import check_not_forked
from distinput.runtime.transport.local_calls import Listener, LocalCall

# Ray's memory monitor fails calls with an error of its own, and the actor is restarted as after any death.
LOST_CALL = (ActorUnavailableError, OutOfMemoryError)
ANSWER_SECONDS = 2.0  # for a question that the caller can do without
CLOSED = "The strategy is closed."
_CHECK_SECONDS = 0.1
_CAUSE_SECONDS = 5.0
_GONE = "The strategy's actors are gone: it was closed, or its restarts ran out."

# Sends a call, and returns a `LocalCall` or a Ray reference. We retry calls ourselves, since Ray prints a
# line for each retry.
Call = Callable[[], Any]


class Cancelled(Exception):
    """Whoever was waiting has gone."""


@dataclass
class Client:
    """Plain data, so that it can be pickled into a process that has not joined Ray yet."""

    address: embedded.Address
    name: str
    workers: int
    buffers: int
    timeout: float
    failure: DistinputError | None = None  # why the actors are gone, once this process knows
    handles: dict[str, Any] = field(default_factory=dict, repr=False)
    joined: bool = False
    supervised: bool = False  # whether the supervisor has this very object, and so sets its `failure`
    asks_why: bool = True  # whether to wait for the cause of a death, which workers and buffers must not
    restarts: bool = True  # whether the actors that it calls come back after a death
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"handles": {}, "joined": False, "supervised": False}

    def actor_name(self, role: str, number: int) -> str:
        return f"{self.name}-{role}-{number}"

    def actor(self, role: str, number: int) -> Any:
        self._join()
        if (name := self.actor_name(role, number)) not in self.handles:
            if embedded.has_ended(self.address, self.timeout):  # Ray would wait for it without end.
                raise self.failure or WorkerError(_GONE)
            try:
                self.handles[name] = ray.get_actor(name, self.address.namespace)
            except ValueError:
                raise self._gone() from None
        return self.handles[name]

    def listen(self, actor: Any, role: str, number: int) -> Listener:
        return Listener(actor, self.actor_name(role, number), self.secret)

    def call(self, role: str, number: int, method: str, *arguments: Any) -> Call:
        """Over a socket if it can be, and otherwise through Ray."""

        def send() -> Any:
            self._join()
            local = LocalCall.send(self.actor_name(role, number), self.secret, method, arguments)
            return local or getattr(self.actor(role, number), method).remote(*arguments)

        return send

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def get(
        self,
        calls: Sequence[Call],
        stalled: Callable[[list[int]], str] | None = None,
        cancelled: Callable[[], bool] | None = None,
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
            reply = _outcome(refs[position], _CHECK_SECONDS, large)
            if isinstance(reply, LOST_CALL) and (self.restarts or isinstance(reply, RayActorError)):
                sleep(RETRY_SECONDS)
                refs[position] = calls[position]()
            elif isinstance(reply, RayActorError | OutOfMemoryError):
                raise self._gone(f"\n\n{reply}")
            elif not isinstance(reply, TimeoutError):
                if isinstance(reply, RayError):
                    raise reply
                results.append(raised(reply))
                continue
            if cancelled and cancelled():
                raise Cancelled
            if stalled and monotonic() > deadline:
                later = range(position + 1, len(refs))
                late = [position, *(n for n in later if isinstance(_outcome(refs[n], 0.0), TimeoutError))]
                raise StallError(f"Waited {self.timeout:g} s for {stalled(late)}.")
        return results

    def ask(
        self, method: str, *arguments: Any, cancelled: Callable[[], bool] | None = None, briefly: bool = False
    ) -> Any:
        """Call the first buffer. A caller that can be cancelled has no deadline."""
        stalled = None if cancelled else lambda _: "buffer 0, which does not answer"
        grace = min(0.0, ANSWER_SECONDS - self.timeout) if briefly else 0.0
        return self.get([self.call("buffer", 0, method, *arguments)], stalled, cancelled, grace)[0]

    def coordinate(self, job: str, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of a job's coordinator, with the options of `ask`."""
        return self.ask("coordinate", job, method, *arguments, **options)

    def _join(self) -> None:
        check_not_forked()
        self.check()
        if not (self.joined and ray.is_initialized()):
            embedded.join(self.address, self.timeout)
            self.joined, self.handles = True, {}

    def _gone(self, details: str = "") -> DistinputError:
        """For an actor that is dead for good. The supervisor knows more, but may be a moment from saying."""
        deadline = monotonic() + _CAUSE_SECONDS
        while self.supervised and not self.failure and monotonic() < deadline:
            sleep(RETRY_SECONDS)
        for number in range(self.buffers if self.asks_why else 0):
            name, seconds = self.actor_name("buffer", number), deadline - monotonic()
            if self.failure or seconds <= 0:
                break
            # None is looked up by name, since Ray may be on its way out.
            local, handle = LocalCall.send(name, self.secret, "failure", (seconds,)), self.handles.get(name)
            ref = local or (handle and handle.failure.remote(seconds))
            if ref and isinstance(told := _outcome(ref, seconds), DistinputError):
                return told
        return self.failure or WorkerError(_GONE + details)


def allow_blocking_calls() -> None:
    """Ray warns of any `ray.get` in an async actor, even one in a thread where it blocks no event loop."""
    os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"


def answers(refs: Sequence[Any], timeout: float = ANSWER_SECONDS) -> list[Any]:
    """What each call returned, or `None` for one that failed or is still out after `timeout`."""
    deadline = monotonic() + timeout
    outcomes = (_outcome(ref, max(0.0, deadline - monotonic())) for ref in refs)
    return [None if isinstance(outcome, Exception | Failed) else outcome for outcome in outcomes]


def finished(refs: Sequence[Any]) -> list[Any]:
    """Waits until some of the calls have been answered, and returns those."""
    local: list[Any] = [ref for ref in refs if isinstance(ref, LocalCall)]
    remote = [ref for ref in refs if not isinstance(ref, LocalCall)]
    if not local:
        return ray.wait(remote)[0]
    while True:
        if ready := connection.wait(local, _CHECK_SECONDS) or (remote and ray.wait(remote, timeout=0)[0]):
            return ready


def reply_to(ref: Any, timeout: float | None = None, large: bool = False) -> Any:
    """The call's envelope. What this raises is about the transport, never from the method."""
    if isinstance(ref, LocalCall):
        return ref.result(timeout)
    # A `get` that times out would start a transfer from another node all over again.
    if large and not ray.wait([ref], timeout=timeout)[0]:
        raise TimeoutError
    return ray.get(ref, timeout=timeout)


def _outcome(ref: Any, timeout: float, large: bool = False) -> Any:
    """The call's envelope, or the error that stands in its way."""
    try:
        return reply_to(ref, timeout, large)
    except (TimeoutError, RayError) as error:
        return error.with_traceback(None)
