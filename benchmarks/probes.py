"""Changes made to running actors from outside, so that the library needs no switches for benchmarks."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cache
from time import thread_time
from typing import Any

import ray
from ray.actor import ActorHandle

from distinput.pipeline.core.meter import Meter
from distinput.runtime.actors import worker
from distinput.runtime.actors.feeder import Feeder
from distinput.runtime.client.reader import Reading
from distinput.runtime.metrics import Gauges
from distinput.runtime.transport.local_calls import LocalCall

_KEEPERS_OF_STATS = [
    (Meter, "stage"),
    (Meter, "__exit__"),
    (worker, "_status"),
    (Gauges, "record_worker"),
    (Feeder, "record"),
    (Reading, "unreported"),
]


def everywhere(fn: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call `fn` in this process and in every named actor, which all of a strategy's are."""
    actors: list[Any] = [ray.get_actor(name) for name in ray.util.list_named_actors()]
    refs = [actor.__ray_call__.remote(lambda _: fn(*arguments)) for actor in actors]
    return [fn(*arguments), *ray.get(refs)]


def stats_seconds() -> float:
    """The processor time that this process has spent keeping stats, since it was first asked."""
    return sum(_stats_log().copy())


def hide_warnings() -> None:
    """`ignore_errors` warns in every epoch."""
    logging.getLogger("distinput").setLevel(logging.ERROR)


def calls_sent() -> Counter[str]:
    """The actor calls that this process has sent since it was first asked, by method."""
    return Counter(name for name in _call_log().copy() if name != "__ray_call__")


@cache
def _stats_log() -> list[float]:
    log: list[float] = []

    def timed(fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = thread_time(), fn(*arguments)
            log.append(thread_time() - start)
            return result

        return call

    for owner, name in _KEEPERS_OF_STATS:
        setattr(owner, name, timed(getattr(owner, name)))
    return log


@cache
def _call_log() -> list[str]:
    log: list[str] = []  # Appending is safe from any thread; adding to a count is not.
    through_ray, locally = ActorHandle._actor_method_call, LocalCall.send

    def logged_through_ray(handle: Any, method_name: str, *arguments: Any, **keywords: Any) -> Any:
        log.append(method_name)
        return through_ray(handle, method_name, *arguments, **keywords)

    def logged_locally(name: str, secret: bytes, method: str, arguments: Any) -> LocalCall | None:
        if call := locally(name, secret, method, arguments):
            log.append(method)
        return call

    ActorHandle._actor_method_call = logged_through_ray  # type: ignore[method-assign,assignment]
    LocalCall.send = logged_locally  # type: ignore[method-assign,assignment]
    return log
