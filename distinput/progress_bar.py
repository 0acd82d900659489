"""A progress bar over one epoch."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic


def progress[Item](steps: Iterable[Item], description: str = "", total: int | None = None) -> Iterator[Item]:
    """Yield from `steps` under a bar on stderr. The total comes from `cardinality()` where that knows it."""
    from rich import progress as bars
    from rich.console import Console

    with suppress(TypeError):  # `to_torch` and `to_jax` have the method even if their source does not
        if total is None and hasattr(steps, "cardinality") and (known := steps.cardinality()) >= 0:
            total = known
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (
        label,
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task(description, total=total)
        done, due = 0, 0.0
        try:
            for step in steps:
                yield step
                done += 1
                if monotonic() > due:
                    bar.update(task, completed=done, refresh=True)
                    due = monotonic() + 0.1
            bar.update(task, total=done)
        finally:
            bar.update(task, completed=done)
