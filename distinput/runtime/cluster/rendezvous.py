"""Bringing the ranks of a training job into one Ray, through the job's own means of talking."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from distinput.errors import DistinputError
from distinput.runtime.cluster import embedded

_DISCARD_PORT = 9


class Ranks(ABC):
    """The processes of a training job. All must make the same calls here, in the same order."""

    rank: int
    size: int

    @abstractmethod
    def gather[T](self, value: T) -> list[T]:
        """Every rank's `value`."""

    @abstractmethod
    def broadcast[T](self, value: T) -> T:
        """Rank 0's `value`."""

    def assemble(self) -> None:  # noqa: B027
        """Wait for all, and name those who do not come, where a `gather` could wait without end."""

    def meeting_host(self) -> str:
        """A machine that all ranks reach over the job's network."""
        return socket.gethostname()

    def each[T](self, make: Callable[[], T]) -> list[T]:
        """What `make` returns on every rank. If it raises on one, this raises on all."""
        return self._share(make, self.gather)

    def first[T](self, make: Callable[[], T]) -> T:
        """What `make` returns or raises on rank 0, which alone calls it."""
        return self._share(make if self.rank == 0 else None, lambda outcome: [self.broadcast(outcome)])[0]

    def _share[T](self, make: Callable[[], T] | None, send: Callable[[Any], list[Any]]) -> list[T]:
        try:
            outcome = make and make(), None
        except Exception as error:
            if self.size > 1:
                from distinput.runtime.transport.failed import Failed  # which imports Ray

                send((None, Failed.of(error, f"rank {self.rank}").error))
            raise
        values, errors = zip(*send(outcome), strict=True)
        for failure in errors:
            if failure is not None:
                raise failure
        return list(values)


def meet(ranks: Ranks, timeout: float = 600.0, modules: Sequence[str] = ()) -> list[str]:
    """Connect every rank to rank 0's Ray until it exits, and return each one's node.

    If rank 0 has no Ray, it starts one, to which the first rank of every other machine adds a node.
    The actors of each such node share one import of `modules`.
    """
    session = embedded.address().session if embedded.is_connected() else None
    machines, sessions = zip(*ranks.gather((_machine(), session)), strict=True)
    if session and len(set(sessions)) == 1:
        embedded.acquire(timeout)
    else:
        _connect(ranks, machines, sessions, timeout, modules)
    import ray  # Late, so that it is loaded while the node starts.

    return ranks.gather(ray.get_runtime_context().get_node_id())


def _connect(
    ranks: Ranks,
    machines: Sequence[str],
    sessions: Sequence[str | None],
    timeout: float,
    modules: Sequence[str],
) -> None:
    neighbours = [rank for rank, machine in enumerate(machines) if machine == machines[ranks.rank]]
    spans_machines = len(neighbours) < ranks.size
    ip = _own_ip(ranks) if spans_machines else embedded.LOOPBACK

    def start() -> embedded.Address:
        embedded.acquire(timeout, ip, modules)
        return embedded.address()

    address = ranks.first(start)
    if spans_machines and address.is_confined:
        raise DistinputError(
            "The ranks are on several machines, and rank 0 is in a Ray that only its own can reach. "
            "Close the Strategy that started it, or make that later."
        )
    has_node = 0 in neighbours or any(sessions[rank] == address.session for rank in neighbours)
    own_ip = ip if address.is_embedded else None
    is_host = ranks.rank == neighbours[0] and not has_node
    ranks.each(
        lambda: (
            embedded.join(address, timeout, own_ip, starts_node=True, modules=modules) if is_host else None
        )
    )
    ranks.each(lambda: embedded.join(address, timeout, own_ip))


def _machine() -> str:
    """Equal for processes that share a loopback interface and see each other, which containers may not."""
    try:
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text(), *spaces])
    except OSError:
        return socket.gethostname()


def _own_ip(ranks: Ranks) -> str:
    """This machine's address on the network over which the ranks met."""

    def resolve() -> str | None:
        with suppress(OSError):  # A machine may well resolve its own name to loopback, and the others not.
            ip = socket.gethostbyname(ranks.meeting_host())
            return None if embedded.is_loopback(ip) else ip
        return None

    def route() -> str:
        if not meeting:
            raise DistinputError(f"No rank resolves {ranks.meeting_host()} to an outward IPv4 address.")
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((meeting, _DISCARD_PORT))  # This looks up the route, and sends nothing.
            return probe.getsockname()[0]

    meeting = next(filter(None, ranks.gather(resolve())), None)
    return ranks.each(route)[ranks.rank]
