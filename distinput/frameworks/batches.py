"""What `to_torch` and `to_jax` return: epochs and checkpoints over a source that is read ahead."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from distinput.errors import check_int
from distinput.frameworks.convert import Transfer
from distinput.frameworks.read_ahead import PAUSED, ReadAhead


class DeviceBatches:
    """The batches of a source, on a device. Each `iter()` ends the iterator before it."""

    def __init__(self, source: Iterable[Any], transfer: Transfer, prefetch: int):
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"batches must be iterable, not {type(source).__name__}.")
        self._source: Any = source
        self._transfer = transfer
        self._prefetch = check_int("prefetch", prefetch, minimum=0)
        # The user's own iterator is never closed, and what was read ahead of it serves the next loop.
        self._borrowed = isinstance(source, Iterator) and not getattr(source, "restarts", False)
        self._reader: ReadAhead | None = None
        self._end_iterator: weakref.finalize | None = None

    def __iter__(self) -> DeviceIterator:
        iterator = DeviceIterator(self._next_reader(), self._borrowed)
        self._end_iterator = iterator.close
        return iterator

    def state_dict(self) -> Any:
        """The source's state as of the last batch yielded, however many were read ahead."""
        if self._reader is None and hasattr(self._source, "state_dict"):
            return self._source.state_dict()
        return (self._reader or self._next_reader()).state_dict()

    def load_state_dict(self, state: Any, **options: Any) -> None:
        """End the present iterator. The next `iter()` carries on from `state`."""
        if self._borrowed or not hasattr(self._source, "load_state_dict"):
            self._next_reader().load_state_dict(state, **options)
        else:
            self._drop_reader()
            self._source.load_state_dict(state, **options)

    @property
    def epoch(self) -> int:
        """The epoch that the next `iter()` is in."""
        return self._source.epoch - self._opened_early()

    def set_epoch(self, epoch: int) -> None:
        """End the present iterator, and make `epoch` the next. The rest of it, if just loaded, is kept."""
        set_epoch = self._source_method("set_epoch")
        if not (self._opened_early() and epoch == getattr(self, "epoch", None)):
            self._drop_reader()
            set_epoch(epoch)

    def close(self) -> None:
        """End the present iterator, and close the source, unless that is the user's own iterator."""
        self._end()
        if not self._borrowed and hasattr(self._source, "close"):
            self._source.close()

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def cardinality(self) -> Any:
        """The source's `cardinality()`."""
        return self._source_method("cardinality")()

    def _source_method(self, name: str) -> Any:
        if not hasattr(self._source, name):
            raise TypeError(f"The {type(self._source).__name__} of batches has no {name}().")
        return getattr(self._source, name)

    def _drop_reader(self) -> None:
        """Before the source is moved, which makes what was read from it stale."""
        self._end()
        if self._reader is not None and self._opened_early():
            self._reader.close()
        self._reader = None

    def _opened_early(self) -> bool:
        """Whether the source has begun the next loop's epoch already, for the sake of its state."""
        return self._reader is not None and self._end_iterator is None and not self._borrowed

    def _end(self) -> None:
        if self._end_iterator is not None:
            self._end_iterator()

    def _next_reader(self) -> ReadAhead:
        """The next loop's reader. It is opened early for a source whose state is on its iterator alone."""
        self._end()
        if self._reader is None or (self._end_iterator is not None and not self._borrowed):
            self._reader = ReadAhead(self._source, self._transfer, self._prefetch)
        self._end_iterator = None
        return self._reader


class DeviceIterator:
    """One loop over `DeviceBatches`. `close()` ends it, as does dropping it."""

    def __init__(self, reader: ReadAhead, borrowed: bool):
        self._reader = reader
        self.close = weakref.finalize(self, reader.pause if borrowed else reader.close)

    def __iter__(self) -> DeviceIterator:
        return self

    def __next__(self) -> Any:
        try:
            while self.close.alive:
                if (batch := self._reader.take()) is not PAUSED:
                    return batch
            raise StopIteration
        finally:
            del self  # A traceback that is kept, as after Ctrl-C in a notebook, must not keep the thread.

    def state_dict(self) -> Any:
        """The source's state as of the last batch yielded, however many were read ahead."""
        return self._reader.state_dict()

    def load_state_dict(self, state: Any, **options: Any) -> None:
        """Drop what was read ahead, and carry on from `state`."""
        if not self.close.alive:
            raise ValueError("This iterator was ended. Load the state into a new one.")
        self._reader.load_state_dict(state, **options)
