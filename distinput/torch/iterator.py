"""One epoch of a loader, as the training loop sees it."""

import sys
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from distinput.errors import DistinputError
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.cluster.rendezvous import Ranks
from distinput.threads import in_thread
from distinput.torch.plan import Delivery
from distinput.torch.steps import Seat


@dataclass(eq=False)
class Progress:
    """How far an iterator has got. The loader holds this, so that dropping the iterator ends its reading."""

    start: Position
    skipped: int
    began: float
    steps: int = 0
    seat: Seat | None = None  # of the last step
    count: Any = None
    has_ended: bool = False
    waited: float = 0.0
    is_dropped: bool = False

    remainder = -1  # tells Accelerate that no batch is padded

    @property
    def end_of_dataloader(self) -> bool:
        """What Accelerate asks."""
        return self.has_ended

    @property
    def is_void(self) -> bool:
        """Whether the iterator went unread, like the one by which Lightning checks for an iterable."""
        return self.is_dropped and not (self.steps or self.has_ended)

    def position(self) -> Position:
        seat, step = self.seat, self.start.step + self.skipped + self.steps
        if self.has_ended:
            return self.start.next_epoch()
        if seat is None:
            return self.start
        return self.start._replace(step=step, snapshots=(checkpoint.snapshot(seat.mark, step),))


class LoaderIterator:
    def __init__(self, loader: Any, deliveries: Iterator[Any], progress: Progress, ranks: Ranks):
        self._loader = loader  # whose workers end when it is dropped
        self._deliveries = deliveries
        self._progress = progress
        self._ranks = ranks
        self._has_count = loader.count_fn is not None
        weakref.finalize(self, setattr, progress, "is_dropped", True)
        self._leave = weakref.finalize(self, _tell_accelerate(progress))

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        progress, start = self._progress, perf_counter()
        delivery, count = next(self._deliveries, (None, None))
        progress.waited += perf_counter() - start
        if delivery is None:
            if progress.steps and not progress.has_ended:
                raise DistinputError("This iterator was interrupted. Go on from the loader's state_dict().")
            progress.has_ended = True
            self._leave()
            raise StopIteration
        seat, has_failed = delivery.seat, delivery.error is not None or (count is not None and count < 0)
        progress.seat, progress.steps, progress.has_ended = seat, progress.steps + 1, seat.is_last
        if seat.is_last:  # Not every loop asks again, and other ranks may have ended by the time one does.
            self._deliveries = iter(())
        if has_failed:
            self._raise(delivery, all_know=count is not None)
        progress.count = _plain(count) if self._has_count else seat.total
        return delivery.batch

    def _raise(self, delivery: Delivery, all_know: bool) -> None:
        def own() -> None:
            if isinstance(delivery.error, StopIteration):  # It would pass for the end of the epoch.
                raise RuntimeError("The dataset or collate_fn raised StopIteration.") from delivery.error
            if delivery.error is not None:
                raise delivery.error

        if not all_know:
            own()
        self._ranks.assemble()
        self._ranks.each(own)


class Pinned:
    """Deliveries in page-locked memory. Each is copied while the one before is in use."""

    def __init__(self, deliveries: Iterator[Any], ahead: bool):
        self._deliveries = deliveries
        self._ahead = ahead
        self._device = torch.accelerator.current_device_index()
        self._following: Future[Any] | None = None

    def __iter__(self) -> Pinned:
        return self

    def __next__(self) -> Any:
        if self._following:
            self._following.exception()  # Ctrl-C while it waits must not lose the step.
        following, self._following = self._following, None
        delivery, count = following.result() if following else self._pin_next()
        if self._ahead and not delivery.seat.is_last:
            self._following = in_thread(self._pin_next, "pin-memory")
        return delivery, count

    def _pin_next(self) -> Any:
        delivery, count = next(self._deliveries)
        with torch.accelerator.device_index(self._device):  # A new thread would use the first.
            return delivery._replace(batch=pin_memory(delivery.batch)), count


def can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"


def _plain(count: Any) -> int | float:
    return int(count) if count == int(count) else count


def _tell_accelerate(progress: Progress) -> Any:
    """Makes `accelerator.accumulate` sync at the last batch, as for its own loaders. Returns the undo."""
    kind = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    if not (kind and kind._shared_state):
        return lambda: None
    (state := kind())._add_dataloader(progress)
    return lambda: state._remove_dataloader(progress)
