"""What the stages of a running pipeline share: its timings, its threads, and whether it is cancelled."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

from distinput.threads import run_beside_caller


class Cancelled(BaseException):
    """Ends a run. It is no `Exception`, so that it is not taken for the failure of an element."""


@dataclass(slots=True)
class Habit:
    """What is known of how a user function uses the global generators."""

    calls: int = 0  # that were seeded and checked
    draws: bool = False
    slow: bool = False


class Meter:
    """Each stage's own time: a stage that calls into another is not charged for it."""

    def __init__(self, locks_code: bool = False) -> None:
        self.locks_code = locks_code  # A worker has one lock for all of its user code instead.
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.skipped = 0
        self.file: str | None = None
        self.parallel_calls = 1  # the most threads of any map so far, those inside a flat_map included
        self.on_open: Callable[[str], None] | None = None
        self.habits: defaultdict[Hashable, Habit] = defaultdict(Habit)
        self.steering: set[Hashable] = set()  # the functions whose draws may decide where examples fall
        self._pools: dict[Hashable, ThreadPoolExecutor] = {}
        self._cancelled = False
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

    def pool(self, name: Hashable, threads: int) -> ThreadPoolExecutor:
        """A function's threads. They last until `close`, since it may keep a client in each."""
        if (pool := self._pools.get(name)) is None:
            pool = self._pools[name] = ThreadPoolExecutor(threads, "distinput-map", run_beside_caller)
        return pool

    def close(self) -> None:
        """End the threads, once they are idle. A later epoch starts others."""
        self._pools = {}  # A pool's threads end when it is dropped.

    def cancel(self) -> None:
        """From any thread: make the run raise `Cancelled` before its next element."""
        self._cancelled = True
        self.close()

    def reset(self) -> None:
        """For the next run. A cache may hold lazy blocks of the last, so that must not stay cancelled."""
        self._cancelled = False

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled

    def opening(self, file: str) -> None:
        self.file = file
        if self.on_open:
            self.on_open(file)

    def stage(self, name: str) -> Meter:
        """Use as `with meter.stage(name):`, and never yield inside it."""
        self.check()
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
