"""The shared memory in which a worker keeps the parts that it has computed for the exchange.

It is a few large slots, which each worker on the machine maps once. Space is used again lowest first, so
the pages that are ever touched stay close to the most that is held at once.
"""

import mmap
import pickle
import struct
import weakref
from bisect import insort
from typing import Any, NamedTuple

import numpy as np

from distinput.runtime.transport import pickler
from distinput.runtime.transport.shared_memory import Slot, open_slot
from distinput.sharding.encoding import Encoded

_FIRST_SLOT_BYTES = 128 << 20
_ALIGNMENT = 64
_LENGTH = struct.Struct("Q")


class Location(NamedTuple):
    worker: int
    node: str
    path: str
    slot: str
    offset: int
    size: int


class Arena:
    def __init__(self, worker: int, node: str):
        self._worker = worker
        self._node = node
        self._slots: dict[str, tuple[Slot, list[tuple[int, int]]]] = {}  # each with its gaps
        self._live: set[Location] = set()
        self._mapped: dict[str, tuple[str, Any]] = {}  # other workers' slots, by path

    def write(self, part: Encoded) -> Location:
        """The layout is the index's length, the index, and then the arrays that it lists."""
        buffers: list[pickle.PickleBuffer] = []
        header = pickler.dumps(part, buffers.append)
        arrays = [buffer.raw() for buffer in buffers]
        index = pickle.dumps((header, list(map(len, arrays))))
        pieces = [memoryview(_LENGTH.pack(len(index)) + index), *arrays]
        slot, offset = self._allocate(size := sum(_aligned(len(piece)) for piece in pieces))
        location = Location(self._worker, self._node, slot.path, slot.name, offset, size)
        for piece in pieces:
            slot.memory[offset : offset + len(piece)] = piece
            offset += _aligned(len(piece))
        self._live.add(location)
        return location

    def free(self, location: Location) -> None:
        self._live.remove(location)
        gaps = self._slots[location.slot][1]
        insort(gaps, (location.offset, location.offset + location.size))
        joined = gaps[:1]
        for start, stop in gaps[1:]:
            joined[-1:] = [(joined[-1][0], stop)] if joined[-1][1] == start else [joined[-1], (start, stop)]
        gaps[:] = joined

    def open(self, location: Location, lease: object = None) -> Encoded | None:
        """The part in place, unless it is out of reach. Its arrays hold on to `lease`."""
        if (memory := self._memory(location)) is None:
            return None
        whole = np.frombuffer(memoryview(memory).toreadonly(), np.uint8, location.size, location.offset)
        weakref.finalize(whole, id, lease).atexit = False
        [length] = _LENGTH.unpack_from(whole.data)
        header, sizes = pickle.loads(whole.data[_LENGTH.size : _LENGTH.size + length])
        offset, arrays = _aligned(_LENGTH.size + length), []
        for size in sizes:
            arrays.append(whole[offset : offset + size])
            offset += _aligned(size)
        return pickle.loads(header, buffers=arrays)

    def _memory(self, location: Location) -> Any:
        if location.worker == self._worker:
            return self._slots[location.slot][0].memory if location in self._live else None
        if location.node != self._node:
            return None
        if self._mapped.get(location.path, [None])[0] != location.slot:
            # A worker that has been restarted has another path, and its old slots must not be held.
            self._mapped = {path: each for path, each in self._mapped.items() if _is_open(path, each[0])}
            memory = None
            if file := open_slot(location.path, location.slot):
                with file:
                    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapped[location.path] = location.slot, memory
        return self._mapped[location.path][1]

    def _allocate(self, size: int) -> tuple[Slot, int]:
        for slot, gaps in self._slots.values():
            for number, (start, stop) in enumerate(gaps):
                if stop - start >= size:
                    gaps[number : number + 1] = [(start + size, stop)] if stop - start > size else []
                    return slot, start
        slot = Slot(max(size, _FIRST_SLOT_BYTES << len(self._slots)))
        self._slots[slot.name] = slot, [(0, len(slot.memory))]
        return self._allocate(size)


def _is_open(path: str, slot: str) -> bool:
    if file := open_slot(path, slot):
        file.close()
    return file is not None


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
