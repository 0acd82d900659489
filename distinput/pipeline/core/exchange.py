"""Where workers that run the same plan divide its work: one computes each task, and all use the result.

Workers make the same calls here in the same order, so an operation may steer only by the plan and by
published facts. It computes and looks at elements inside a task, and elsewhere only picks them.
"""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from distinput.pipeline.core.blocks import Block


class Part(NamedTuple):
    """Some of a task's result. Other workers get a block that is lazy, and has no origins yet."""

    block: Block | None
    facts: Any = None  # small, and picklable: every worker gets them
    failures: list[int] | None = None  # those that count as known, if not all that the block has
    is_last: bool = False  # Known to be, so the task can end with it and let go of what it holds.


# Called at once by its owner, which may start a download then. Its parts are drawn later.
Task = Callable[[], Iterator[Part]]


class Exchange:
    """The exchange of a process that works alone."""

    size = 1
    worker = 0
    session: Any = None  # Parts may be used in a later session only if they are kept.
    memo: dict[
        Any, Any
    ]  # what operations have agreed on or learnt in this session, if there are other workers

    @property
    def nbytes(self) -> int:
        """Of this worker's parts that some worker has not come to yet."""
        return 0

    def clock(self) -> float:
        """Seconds of work, which read the same on every worker at the same point of the plan."""
        return perf_counter()

    def submit(
        self, stage: str, task: Task, owner: int | None = None, keep: bool = False, weight: int = 1
    ) -> Iterator[Part]:
        """The parts of `task`. Unless it names an `owner`, workers share a stage's tasks by `weight`."""
        return task()

    def gather(self, stage: str, fact: Any) -> list[Any]:
        """Every worker's `fact`."""
        told = [self.submit(stage, lambda: iter([Part(None, fact)]), worker) for worker in range(self.size)]
        return [next(parts).facts for parts in told]


ALONE = Exchange()
