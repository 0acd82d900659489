"""A shard's chunks, from when they are made until no reader can want them."""

from collections.abc import Callable

from distinput.runtime.protocol.messages import Chunk, Job, Pull, Terms, linger

_SEND_AT = 0.45  # of the budget, so that one part is being made while the other is read
_PATIENT_BYTES = 4 << 20  # wait half as long as a chunk with nothing in it
_MAX_CHUNKS = 4096


class Outbox:
    def __init__(self, job: Job, retire: Callable[[Chunk], None]):
        self.pull = Pull(job.id, 0, 0, 0, None, [], [], Terms(0, 0, {}))  # the latest
        self.budget = 0
        self.nbytes = 0
        self.sends = 0  # in this incarnation
        self._max_chunks = job.depth or _MAX_CHUNKS
        self._retire = retire
        self._ready: list[Chunk] = []
        self._sent: list[Chunk] = []
        self._serial = 0
        self._ready_bytes = 0
        self._largest = 0  # of its recent chunks, which is the room that the next may need

    def accept(self, pull: Pull) -> None:
        """Take up a pull of this incarnation or a later one, and retire what the buffer no longer holds."""
        if pull.incarnation > self.pull.incarnation:
            self.send()
            self._serial = self.sends = 0
        self.pull, sent, self._sent = pull, self._sent, []
        for chunk in sent:
            if any(low <= chunk.id <= high for low, high in pull.held):
                self._sent.append(chunk)
            else:
                self.nbytes -= chunk.nbytes
                self._retire(chunk)

    def has_room(self, other_bytes: int = 0) -> bool:
        """Two chunks are always allowed, however large they are."""
        fits = self.nbytes + self._largest + other_bytes <= self.budget
        if fits and len(self._sent) + len(self._ready) < self._max_chunks:
            return True
        return sum(chunk.id[0] == self.pull.incarnation for chunk in self._sent[-2:] + self._ready[-2:]) < 2

    def add(self, chunk: Chunk) -> bool:
        """Returns `False`, and retires the chunk, if its incarnation has ended."""
        if chunk.id[0] != self.pull.incarnation:
            self._retire(chunk)
            return False
        self._ready.append(chunk._replace(id=(chunk.id[0], self._serial)))
        self._serial += 1
        self.nbytes += chunk.nbytes
        self._ready_bytes += chunk.nbytes
        self._largest = max(self._largest * 7 // 8, chunk.nbytes)
        return True

    def patience(self) -> float:
        """How many seconds the chunks that are ready may wait for more. Large ones keep slots in use."""
        if self._ready[-1].snapshot is None or self._ready_bytes >= self.budget * _SEND_AT:
            return 0
        return linger(self.sends) / (1 + self._ready_bytes / _PATIENT_BYTES)

    def send(self) -> list[Chunk]:
        chunks, self._ready, self._ready_bytes = self._ready, [], 0
        self._sent += chunks
        self.sends += bool(chunks)
        return chunks
