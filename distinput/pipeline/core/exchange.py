"""Where workers that run the same plan divide its work: one computes each task, and all use the result.

Workers make the same calls here in the same order, so an operation may steer only by the plan and by
published facts. It computes and looks at elements inside a task, and elsewhere only picks them.
"""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from distinput.pipeline.core.blocks import Block


class Part(NamedTuple):
    """Some of a task's result. Its owner gives a computed block, and workers get a lazy one."""

    block: Block | None
    facts: Any = None  # small, and picklable: every worker gets them


Task = Callable[[], Iterator[Part]]


class Exchange:
    """The exchange of a process that works alone."""

    size = 1

    def clock(self) -> float:
        """Seconds of work, which read the same on every worker at the same point of the plan."""
        return perf_counter()

    def submit(self, stage: str, task: Task) -> Iterator[Part]:
        """The parts of `task`."""
        return task()


ALONE = Exchange()
