"""Shared memory between a worker and the readers on its node.

A slot is a file with no name, which readers reach through the worker's entry in /proc. So the kernel
frees it when the last process lets go, however that process ends. A slot is written again only after
its readers have said that no view of it is alive; in any doubt, the worker just closes it.
"""

import ctypes
import mmap
import os
import secrets
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any

from distinput.runtime.protocol.messages import Region

_SMALL_BYTES = 1 << 17  # Smaller regions share a slot, and are copied out.
_SHARED_SLOTS = 16  # that fill a pool's budget
_MIN_SHARED_BYTES = 1 << 20
_MAX_LENT = 32
_MOST_SLACK = 4  # A short last chunk may use a full one's slot, but a kept value holds all of it.
# A slot holds two file descriptors and a mapping one, and a process is often allowed only 1,024. Past these
# limits, regions of any size share slots, and a reader gets copies.
_MAX_SLOTS = 128  # in a process
_MIN_SLOTS = 8  # that a pool may have, however many the others hold
_MAX_MAPPED = 256

_libc = ctypes.CDLL(None, use_errno=True)
_slots: weakref.WeakSet[Slot] = weakref.WeakSet()
_mapped: weakref.WeakKeyDictionary[mmap.mmap, weakref.finalize] = weakref.WeakKeyDictionary()


class Copy(bytearray):
    """A region's bytes in private memory. Unlike a plain `bytearray`, it can be referred to weakly."""


class Slot:
    def __init__(self, size: int):
        self.name = f"distinput-{secrets.token_hex(8)}"
        self._file = _nameless_file(self.name)
        self._file.truncate(size)
        self.memory = mmap.mmap(self._file.fileno(), size)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.use = 0
        self.touched = 0  # bytes that have been written, and so take up memory
        self.readers: set[int] = set()  # who may still have a view
        self.regions = 0  # that the buffer may still hand out
        weakref.finalize(self, self._file.close)
        _slots.add(self)


def _nameless_file(name: str) -> Any:
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # From libc, because conda-forge's Pythons are built without `os.memfd_create`.
    close_on_exec = 1
    if (descriptor := _libc.memfd_create(name.encode(), close_on_exec)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return open(descriptor, "r+b", buffering=0)


class SlotPool:
    """One job's slots in one worker."""

    def __init__(self, worker: int, node: str, readers: int, budget: int):
        self._worker = worker
        self._node = node
        self._readers = readers
        self._budget = budget
        self._lock = threading.Lock()
        self._open: dict[str, Slot] = {}
        self._free: list[Slot] = []
        self._lent: list[Slot] = []
        self._shared: Slot | None = None
        self._filled = 0
        self._is_closed = False

    @property
    def lent_bytes(self) -> int:
        """Of slots that readers have consumed and not released. A user may keep them, so this has a limit."""
        with self._lock:
            return min(sum(slot.touched for slot in self._lent), self._budget // 4)

    def allocate(self, size: int) -> tuple[Region, memoryview]:
        with self._lock:
            own = self._own(size) if size >= _SMALL_BYTES else None
            slot, offset = (own, 0) if own else self._share(size)
            slot.regions += 1
            slot.touched = max(slot.touched, offset + size)
            self._open[slot.name] = slot
            if self._is_closed:  # A shard was in mid-chunk, and nobody will read it.
                self._open, self._shared = {}, None
            region = Region(self._worker, self._node, slot.path, slot.name, slot.use, offset, size)
        return region, memoryview(slot.memory)[offset : offset + size]

    def retire(self, region: Region) -> None:
        """The buffer will not hand `region` out again."""
        with self._lock:
            if (slot := self._open.get(region.slot)) is None:  # The pool was closed.
                return
            slot.regions -= 1
            if slot.use and slot.readers:
                self._lent.append(slot)
                if len(self._lent) > _MAX_LENT:
                    del self._open[self._lent.pop(0).name]
            elif slot.use:
                self._free.append(slot)
            elif not slot.regions:
                del self._open[slot.name]
                self._shared = None if slot is self._shared else self._shared

    def release(self, key: str, reader: int | None) -> None:
        """A reader, or all of them, has no view left of one use of a slot."""
        name, _, use = key.rpartition("/")
        with self._lock:
            if (slot := self._open.get(name)) and slot.use == int(use):
                slot.readers -= slot.readers.copy() if reader is None else {reader}
                if not slot.readers and slot in self._lent:
                    self._lent.remove(slot)
                    self._free.append(slot)

    def read(self, region: Region) -> memoryview | None:
        with self._lock:
            slot = self._open.get(region.slot)
            if slot is None or slot.use != region.use:
                return None
            return memoryview(slot.memory)[region.offset : region.offset + region.size]

    def close(self) -> None:
        with self._lock:
            self._open, self._free, self._lent, self._shared = {}, [], [], None
            self._is_closed = True

    def _share(self, size: int) -> tuple[Slot, int]:
        if self._shared is None or self._filled + size > len(self._shared.memory):
            self._make_room(size)
            self._shared, self._filled = Slot(max(size, self._budget // _SHARED_SLOTS, _MIN_SHARED_BYTES)), 0
        self._filled += size
        return self._shared, self._filled - size

    def _own(self, size: int) -> Slot | None:
        """A slot for one region, unless that would take too many file descriptors."""
        fitting = [each for each in self._free if size <= len(each.memory) <= _MOST_SLACK * size]
        slot = min(fitting, key=lambda each: len(each.memory), default=None)
        if slot:
            self._free.remove(slot)
        else:
            self._make_room(size)
            if len(_slots) >= _MAX_SLOTS and len(self._open) >= _MIN_SLOTS and not self._close_spare():
                return None
            slot = Slot(size + size // 4)  # Pages that are never written cost nothing.
        slot.use += 1
        slot.readers = set(range(self._readers))
        return slot

    def _make_room(self, size: int) -> None:
        """The slot lent last stays: its reader holds that memory anyway, and a new one is slow to fill."""
        while self._free or len(self._lent) > 1:
            if size + sum(slot.touched for slot in self._open.values()) <= self._budget:
                return
            self._close_spare()

    def _close_spare(self) -> bool:
        if not (spare := self._free or self._lent):
            return False
        del self._open[spare.pop(0).name]
        return True


def key_of(region: Region) -> str:
    return f"{region.slot}/{region.use}"


def open_slot(path: str, name: str) -> Any:
    """The slot's file, or `None` if /proc does not lead to it."""
    try:
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    except OSError:  # The worker has died, or is in another container.
        return None
    if name in os.readlink(f"/proc/self/fd/{file.fileno()}"):
        return file
    file.close()  # The worker has died, and its number gone to another process.
    return None


def open_region(region: Region, released: Callable[[], None]) -> Any:
    """The region's bytes, writable and private to the caller, or `None` if /proc does not lead to them.

    `released` is called once the slot is not needed any more.
    """
    if (file := open_slot(region.path, region.slot)) is None:
        return None
    with file:
        if region.use and len(_mapped) < _MAX_MAPPED:
            memory = mmap.mmap(file.fileno(), region.size, access=mmap.ACCESS_COPY)
            _mapped[memory] = weakref.finalize(memory, released)
            _mapped[memory].atexit = False
            return memory
        copy = Copy(region.size)
        file.seek(region.offset)
        if file.readinto(copy) != region.size:
            return None
    released()
    return copy


def _never_release() -> None:
    """A forked child has views too, and a page that it has not written would show the slot's next use."""
    for mapping in _mapped.keyrefs():
        if (memory := mapping()) is not None:
            _mapped[memory].detach()


os.register_at_fork(before=_never_release)
