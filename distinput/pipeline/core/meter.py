"""Where a running pipeline spends its time, and where it is now."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter


class Meter:
    """Each stage's own time: a stage that calls into another is not charged for it."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.skipped = 0
        self.file: str | None = None
        self.parallel_calls = 1  # the most threads of any map so far, those inside a flat_map included
        self.on_open: Callable[[str], None] | None = None
        self._stages: list[str] = []
        self._since = 0.0

    @property
    def current(self) -> str | None:
        return next(iter(self._stages[-1:]), None)  # Another thread may be asking.

    def so_far(self) -> dict[str, float]:
        """The seconds in each stage, the one that is running included."""
        seconds = dict(self.seconds.copy())
        if stage := self.current:
            seconds[stage] = seconds.get(stage, 0) + perf_counter() - self._since
        return seconds

    def successor(self) -> "Meter":
        """A meter for another thread, which counts on from here."""
        meter = Meter()
        meter.seconds, meter.skipped = self.seconds.copy(), self.skipped
        return meter

    def opening(self, file: str) -> None:
        self.file = file
        if self.on_open:
            self.on_open(file)

    def stage(self, name: str) -> "Meter":
        """Use as `with meter.stage(name):`, and never yield inside it."""
        self._charge()
        self._stages.append(name)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._charge()
        self._stages.pop()

    def _charge(self) -> None:
        now = perf_counter()
        if self._stages:
            self.seconds[self._stages[-1]] += now - self._since
        self._since = now
