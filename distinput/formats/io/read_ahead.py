"""Fetching the ranges of remote files that are expected, before they are read and within a budget.

An expectation *waits* until it is first read, and is *active* from then on. Waiting ones are begun in the
order in which they were made. Active ones share a budget evenly, each as a window that slides along.
"""

import os
import weakref
from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from distinput.formats.io.streams import StoredStream
from distinput.locks import Lock

if TYPE_CHECKING:
    from distinput.formats.io.files import File

WAITING_BYTES = 64 << 20
ACTIVE_BYTES = 64 << 20
MAX_BYTES = 256 << 20  # in the process, with what suspended iterators hold
MAX_WINDOW_BYTES = 32 << 20
MAX_REQUEST_BYTES = 4 << 20
MIN_REQUEST_BYTES = 64 << 10  # Whatever the budget, an active expectation gets one such request ahead.
_FIRST_REQUEST_BYTES = 1 << 20
_MAX_WAITING = 256
_STALE_BYTES = 3 * MAX_WINDOW_BYTES  # A chunk that goes unused while this much is requested was skipped.
_MAX_GAP_BYTES = 1 << 20
_FIRST_GUESS_BYTES, _DOUBLINGS = 4 << 10, 6  # for a reader that goes on past what was expected

Range = tuple[int, int]


class _Ledger:
    """What this process expects. It holds nothing alive: dropping an expectation is what ends it."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.held = 0
        self.by_file: weakref.WeakValueDictionary[Any, weakref.WeakSet[Expectation]]
        self.by_file = weakref.WeakValueDictionary()
        self.by_number: weakref.WeakValueDictionary[int, Expectation] = weakref.WeakValueDictionary()
        self.active: weakref.WeakSet[Expectation] = weakref.WeakSet()
        self.last_number = -1
        self.last_read = -1

    def of(self, file: File) -> weakref.WeakSet[Expectation]:
        return self.by_file.setdefault((file.store, file.key), weakref.WeakSet())

    def begin_waiting(self) -> None:
        """Those after the last one read come first, so a suspended iterator cannot starve another."""
        room = WAITING_BYTES
        for number in range(self.last_read + 1, min(self.last_number, self.last_read + _MAX_WAITING) + 1):
            if (expectation := self.by_number.get(number)) and not expectation.is_active:
                # A long one needs only a start, and leaves room for the files that are read beside it.
                window = MAX_WINDOW_BYTES if expectation.size <= MAX_WINDOW_BYTES else MAX_REQUEST_BYTES
                # With little under way the reader is about to wait, and short requests end sooner.
                request_bytes = min(max(self.held // 8, _FIRST_REQUEST_BYTES), MAX_REQUEST_BYTES)
                expectation.fill(0, min(window, room), request_bytes)
                if (room := room - expectation.held) <= 0 or self.held >= MAX_BYTES:
                    return


_ledger = _Ledger()


def _forget_requests() -> None:
    """The thread that served the parent's requests does not run in a forked child."""
    global _ledger
    _ledger = _Ledger()


os.register_at_fork(after_in_child=_forget_requests)


class _Chunk:
    """One request. Dropping it cancels or frees."""

    def __init__(self, file: File, start: int, stop: int, clock: int):
        from distinput.formats.io.remote import fetch

        self.start, self.stop = start, stop
        self.served = 0
        self.last_used = clock
        self.future = fetch(file, start, stop)
        self.ledger = _ledger
        self.ledger.held += stop - start

    def take(self, position: int, most: int) -> memoryview:
        data = memoryview(self.future.result())[position - self.start :][:most]
        self.served += len(data)
        return data

    def __del__(self) -> None:
        if getattr(self, "ledger", None) is _ledger:
            self.ledger.held -= self.stop - self.start
            self.future.cancel()


class Expectation:
    def __init__(self, file: File, ranges: list[Range]):
        self.file = file
        self.size = sum(stop - start for start, stop in ranges)
        self.number: int | None = None  # its place among the waiting
        self.is_active = False
        self._unrequested = list(ranges)
        self._chunks: list[_Chunk] = []
        self._requested = 0
        self._siblings = _ledger.of(file)  # The set lasts as long as one of its members.
        self._siblings.add(self)

    @property
    def held(self) -> int:
        return sum(chunk.stop - chunk.start for chunk in self._chunks)

    def chunk_at(self, position: int) -> _Chunk | None:
        """Not one that has failed: the store may be back by now."""
        chunk = next((chunk for chunk in self._chunks if chunk.start <= position < chunk.stop), None)
        return None if chunk and chunk.future.done() and chunk.future.exception() else chunk

    def unrequested_at(self, position: int) -> Range | None:
        at = self._first_unrequested_after(position)
        return next((rest for rest in self._unrequested[at : at + 1] if rest[0] <= position), None)

    def covers(self, start: int, stop: int) -> bool:
        while start < stop:
            if chunk := self.chunk_at(start):
                start = chunk.stop
            elif rest := self.unrequested_at(start):
                start = rest[1]
            else:
                return False
        return True

    def fill(self, position: int, window: int, request_bytes: int) -> None:
        """Request what follows `position`, until `window` bytes are held."""
        while self._unrequested and self.held < window and _ledger.held < MAX_BYTES:
            if not self._request(position, request_bytes):
                return

    def read_at(self, position: int, wanted: int, chunk: _Chunk | None = None) -> _Chunk:
        """Move the window to `position`. Without its `chunk`, that is requested whatever the budget."""
        was_waiting, self.is_active = not self.is_active, True
        _ledger.active.add(self)
        window = min(ACTIVE_BYTES // len(_ledger.active), MAX_WINDOW_BYTES)
        request_bytes = min(max(window // 4, MIN_REQUEST_BYTES), MAX_REQUEST_BYTES)
        if self._unrequested:
            self._chunks = [each for each in self._chunks if not self._is_spent(each, position)]
        if not chunk:
            has_room = self.held < window and _ledger.held < MAX_BYTES
            least = request_bytes if has_room else MIN_REQUEST_BYTES
            self._request(position, min(max(wanted, least), MAX_REQUEST_BYTES))
            chunk = self._chunks[-1]
        chunk.last_used = self._requested
        self.fill(position, window, request_bytes)
        if self._chunks == [chunk]:
            self._request(position, MIN_REQUEST_BYTES)
        if was_waiting and self.number is not None:
            _ledger.last_read = self.number
            _ledger.begin_waiting()
        return chunk

    def _is_spent(self, chunk: _Chunk, position: int) -> bool:
        # Readers step over padding and gaps, so not quite all of a chunk is ever served.
        is_read = chunk.stop <= position and chunk.served >= (chunk.stop - chunk.start) * 3 // 4
        is_here = chunk.start <= position < chunk.stop
        return is_read or (not is_here and self._requested - chunk.last_used > _STALE_BYTES)

    def _first_unrequested_after(self, position: int) -> int:
        return bisect_right(self._unrequested, position, key=itemgetter(1))

    def _request(self, position: int, size: int) -> bool:
        """About `size` of the first unrequested bytes from `position` on, if there are any."""
        if (at := self._first_unrequested_after(position)) == len(self._unrequested):
            return False
        first, stop = self._unrequested[at]
        # A short rest, at either end, is not worth a request of its own.
        start = position if position - first >= size // 4 else first
        end = start + size if stop - start >= size * 5 // 4 else stop
        self._unrequested[at : at + 1] = [rest for rest in [(first, start), (end, stop)] if rest[0] < rest[1]]
        self._requested += end - start
        self._chunks.append(_Chunk(self.file, start, end, self._requested))
        return True


def expect(file: File, ranges: Iterable[tuple[int, int | None]]) -> Expectation | None:
    clipped = [(max(start, 0), file.size if stop is None else min(stop, file.size)) for start, stop in ranges]
    if not (joined := _join(clipped)):
        return None
    with _ledger.lock:
        for other in _ledger.of(file):
            if all(other.covers(*each) for each in clipped):  # as a whole file does its row groups
                return other
        expectation = Expectation(file, joined)
        expectation.number = _ledger.last_number = _ledger.last_number + 1
        if not _ledger.by_number:
            _ledger.last_read = expectation.number - 1
        _ledger.by_number[expectation.number] = expectation
        _ledger.begin_waiting()
    return expectation


def read(file: File, start: int, stop: int) -> bytes:
    stream, parts = RemoteStream(file), []
    stream.seek(start)
    while start < stop:
        parts.append(stream.take(stop - start))
        start += len(parts[-1])
    return b"".join(parts)


class RemoteStream(StoredStream):
    def __init__(self, file: File):
        super().__init__(file.size)
        self._file = file
        self._chunk: _Chunk | None = None
        self._own: Expectation | None = None  # for bytes that nobody expected
        self._streak = (0, 0, 0)  # the latest unbroken run of such bytes, and its number of requests

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size or not len(buffer):
            return 0
        data = self.take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def take(self, most: int) -> memoryview:
        """At least one byte, which the file must have."""
        position, chunk = self._position, self._chunk
        if not (chunk and chunk.start <= position < chunk.stop and chunk.ledger is _ledger):
            with _ledger.lock:
                chunk = self._chunk = self._chunk_at(position, most)
        data = chunk.take(position, most)
        self._position += len(data)
        return data

    def close(self) -> None:
        self._chunk = self._own = None
        super().close()

    def _chunk_at(self, position: int, wanted: int) -> _Chunk:
        # Where the margins of two overlap, the one that is being read has the rest of what is wanted.
        candidates = sorted(_ledger.of(self._file), key=lambda expectation: not expectation.is_active)
        for expectation in candidates:
            if chunk := expectation.chunk_at(position):
                return expectation.read_at(position, wanted, chunk)
        for expectation in candidates:
            if expectation.unrequested_at(position):
                return expectation.read_at(position, wanted)
        # Requests grow with the streak: long scans make few, and short ones waste little.
        first, last, requests = self._streak
        if not (requests and 0 <= position - last < MIN_REQUEST_BYTES):
            first, requests = position, 0
        least = _FIRST_GUESS_BYTES << min(requests, _DOUBLINGS) if requests else 0
        stop = min(position + max(wanted, least, (position - first) // 16), self._size)
        self._streak = first, stop, requests + 1
        self._own = Expectation(self._file, [(position, stop)])
        return self._own.read_at(position, wanted)


def _join(ranges: list[Range]) -> list[Range]:
    """Sorted, and joined across gaps that add at most an eighth to them."""
    joined: list[Range] = []
    for start, stop in sorted(ranges):
        if start >= stop:
            continue
        if joined and start - joined[-1][1] <= min((stop - start) // 8, _MAX_GAP_BYTES):
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined
