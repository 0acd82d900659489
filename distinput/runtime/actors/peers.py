"""How a worker's shard reaches the other workers: their facts on the board, and their rows."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from distinput.runtime.protocol.host import Host
from distinput.runtime.transport import pickler
from distinput.runtime.transport.arena import Arena, Location
from distinput.sharding.board import Session, Sync, Synced
from distinput.sharding.encoding import Encoded
from distinput.sharding.exchange import Abandoned, Holdings, Transport, WorkerExchange
from distinput.sharding.exchanged import Pick

# Runs a coroutine on the worker's event loop, and waits for it unless the shard is told to stop.
Wait = Callable[[Coroutine[Any, Any, Any]], Any]


class Peers(Transport):
    """One job's exchange in one worker."""

    def __init__(self, host: Host, job: str, worker: int, node: str):
        self._host = host
        self._job = job
        self._worker = worker
        self._arena = Arena(worker, node)
        self._holdings = Holdings()
        self._wait: Wait

    def exchange(self, session: Session, budget: int, wait: Wait) -> WorkerExchange:
        self._wait = wait
        return WorkerExchange(self._worker, self._host.workers, session, self, self._holdings, budget)

    def serve(self, wanted: list[tuple[Location, Pick]]) -> list[Encoded] | None:
        """For a worker on another machine. `None` if the parts went with this worker's last life."""
        parts = [(self._arena.open(location), pick) for location, pick in wanted]
        return (
            [pick.to_send(part) for part, pick in parts if part] if all(part for part, _ in parts) else None
        )

    def sync(self, sync: Sync) -> Synced:
        return self._wait(self._sync(sync))

    def dumps(self, facts: Any) -> bytes:
        return pickler.dumps(facts)

    def write(self, encoded: Encoded) -> tuple[Location, int]:
        location = self._arena.write(encoded)
        return location, location.size

    def free(self, location: Location) -> None:
        self._arena.free(location)

    def open(self, location: Location, lease: object) -> Encoded | None:
        return self._arena.open(location, lease)

    def fetch(self, wanted: Sequence[tuple[Location, Pick]]) -> list[Encoded]:
        by_owner: dict[int, list[tuple[Location, Pick]]] = {}
        for location, pick in wanted:
            by_owner.setdefault(location.worker, []).append((location, pick))
        replies = self._wait(self._fetch(by_owner))
        if None in replies:
            raise Abandoned
        sent = dict(zip(by_owner, map(iter, replies), strict=True))
        return [next(sent[location.worker]) for location, _ in wanted]

    async def _sync(self, sync: Sync) -> Synced:
        while True:
            if synced := await self._host.deliver("buffer", 0, "sync", self._job, sync):
                return synced

    async def _fetch(self, by_owner: dict[int, Any]) -> list[Any]:
        calls = (
            self._host.deliver("worker", owner, "rows", self._job, each) for owner, each in by_owner.items()
        )
        return await asyncio.gather(*calls)
