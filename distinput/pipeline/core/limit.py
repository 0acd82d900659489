"""How much to compute in one go."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from distinput.pipeline.core.memory import compacted, size_of
from distinput.pipeline.core.meter import Meter

_LOOK_SECONDS = 0.0002  # Measuring every element would cost more than many functions do.


class Limit(NamedTuple):
    """Each stage stops once it has taken `seconds` or made `nbytes`, but not before `least` elements."""

    seconds: float = math.inf
    nbytes: float = math.inf
    least: int = 1
    is_stacked: bool = False  # The elements are only to be stacked, so no function sees their strides.

    def fitting(self, count: int, each: float) -> int:
        """How many of `count` elements of `each` bytes it allows."""
        return int(min(count, max(self.least, self.nbytes / max(each, 1))))


NO_LIMIT = Limit()


class Watch:
    """Tells a loop that makes elements when its limit is spent. It looks once `due` has passed."""

    __slots__ = ("_counted", "_deadline", "_limit", "_meter", "_nbytes", "due")

    def __init__(self, limit: Limit, meter: Meter | None):
        self._limit = limit
        self._meter = meter
        self._counted = self._nbytes = 0
        self.due = perf_counter()
        self._deadline = self.due + limit.seconds

    def kept(self, element: Any) -> Any:
        """What to hold of an element while the others are made."""
        return compacted(element) if self._limit.is_stacked else element

    def spent(self, made: Sequence[Any]) -> bool:
        """`made` is all the elements so far. Raises `Cancelled` if the run has been."""
        if self._meter:
            self._meter.check()
        if self._limit.nbytes < math.inf and (new := len(made) - self._counted):
            # The last one may be what took the time, so it does not stand for the others.
            self._nbytes += size_of(made[-1]) + (new > 1 and (new - 1) * size_of(made[-1 - new // 2]))
            self._counted = len(made)
        now = perf_counter()
        over = now > self._deadline or self._nbytes > self._limit.nbytes
        self.due = now + _LOOK_SECONDS
        return over and len(made) >= self._limit.least
