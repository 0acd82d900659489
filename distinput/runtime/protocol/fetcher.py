"""A reader's side of one iteration: what it asks of the buffers, and what it makes of their answers."""

from collections.abc import Sequence
from typing import Any

from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.protocol.messages import Ending, Fetch, Missing, Order, Reader, identity
from distinput.sharding.timetable import Layout


class Fetcher:
    def __init__(self, job: str, reader: Reader | None, iteration: int, start: Position, layout: Layout):
        self.shards: dict[int, list[int]] = {}  # behind each buffer that is read from
        for route in layout.routes:
            if reader is None or reader[0] in route.replicas:
                self.shards.setdefault(route.group, []).append(route.shard)
        self._request = Fetch(job, reader, iteration, identity(start), start.step, None, 0)
        self._order = Order(0, iteration, start, start, layout)

    def request(self, consumed: int, step: int | None) -> Fetch:
        return self._request._replace(consumed=consumed, step=step)

    def obstacle(self, replies: Sequence[Any], position: Position) -> Ending | Order | None:
        """Why not every buffer has served: the iteration was left, or it takes a new order."""
        for reply in replies:
            if type(reply) is Ending:
                return reply
        for reply in replies:
            if type(reply) is Missing:
                return self._order._replace(incarnation=reply.incarnation, position=position)
        return None

    def hear(self, answer: int | Ending) -> Ending | None:
        """The coordinator's answer to `demand` or `reset`. Later requests wait for its incarnation."""
        if isinstance(answer, Ending):
            return answer
        self._request = self._request._replace(incarnation=answer)
        return None
