"""Running an epoch in the trainer's own process, for `num_workers=0`."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from distinput.pipeline.core.blocks import Rows
from distinput.pipeline.core.cursor import Cursor, Pace, forced
from distinput.pipeline.core.exchange import ALONE, Exchange, Part, Task
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import Blocks, Context, Node, State
from distinput.pipeline.core.origins import Failure, nowhere
from distinput.pipeline.dataset import Dataset
from distinput.runtime.cluster.rendezvous import Ranks
from distinput.torch.plan import Delivery, Epoch
from distinput.torch.sampling import Order


def run(epoch: Epoch, dataset: Any, order: Order | None, ranks: Ranks, meter: Meter) -> Iterator[Any]:
    """This rank's deliveries, each with the sum of its step's counts, or `None` if that is not known.

    Every rank follows the whole plan, and computes its own batches, none before it is asked for.
    """
    hands, exchange = epoch.steps(dataset, order), ALONE
    if epoch.settings.presharded:
        hands, exchange = _Redeemed(ranks, inputs=(hands,)), _RankExchange(ranks)
    else:
        hands = Dataset(hands).shard(ranks.size, ranks.rank).plan
    context = Context(meter, exchange=exchange)
    for _, block in forced(epoch.deliveries(hands, dataset), context, None, Pace(most=1)):
        delivery: Delivery
        for delivery in block.values():
            yield delivery, sum(ranks.gather(delivery.counted)) if epoch.settings.has_count else None


class _Ticket(NamedTuple):
    """Stands for an example, which only its owner has."""

    owner: int
    example: Any = None


class _Stream(NamedTuple):
    owner: int
    parts: Iterator[Part] | None  # on its owner
    arrived: deque[Part | None]


class _RankExchange(Exchange):
    """Each rank reads its own share, and tells the others only how many examples it has read."""

    def __init__(self, ranks: Ranks):
        self._ranks = ranks
        self._streams: list[_Stream] = []
        self._ticks = 0.0

    def clock(self) -> float:
        """Always late, so that no rank reads further ahead than it must."""
        self._ticks += 1
        return self._ticks

    def submit(
        self, stage: str, task: Task, owner: int | None = None, keep: bool = False, weight: int = 1
    ) -> Iterator[Part]:
        assert owner == len(self._streams), "There is one task for each rank."
        self._streams.append(stream := _Stream(owner, task() if owner == self._ranks.rank else None, deque()))
        return iter(lambda: self._next(stream), None)

    def _next(self, stream: _Stream) -> Part | None:
        if not stream.arrived:
            self._read_round()
        return stream.arrived.popleft()

    def _read_round(self) -> None:
        """Every rank whose last part is used up reads another, all at the same time."""
        own = self._streams[self._ranks.rank]
        assert own.parts is not None
        part = None if own.arrived else next(own.parts, None)
        examples = part.block.force().values() if part and part.block else []
        failures = {row: each for row, each in enumerate(examples) if type(each) is Failure}
        for stream, (rows, failed) in zip(
            self._streams, self._ranks.gather((len(examples), failures)), strict=True
        ):
            if not stream.arrived:
                held = examples if stream is own else [None] * rows
                tickets = [failed.get(row) or _Ticket(stream.owner, each) for row, each in enumerate(held)]
                stream.arrived.append(Part(Rows(tickets, nowhere(rows), bool(failed))) if rows else None)


@dataclass(frozen=True, eq=False)
class _Redeemed(Node):
    """This rank's hands, with examples for tickets. Only those that are lent cross between ranks."""

    ranks: Ranks

    def run(self, context: Context, state: State) -> Blocks:
        cursor, rank = Cursor(self.input, context, state), self.ranks.rank
        while cursor.fill(self.ranks.size):
            mark, step = cursor.mark(), cursor.take(self.ranks.size).force()
            hands = step.values()
            lent = {
                (seat, row): ticket
                for seat, hand in enumerate(hands)
                for row, ticket in enumerate(hand.examples)
                if type(ticket) is _Ticket and ticket.owner != seat
            }
            if lent:
                for theirs in self.ranks.gather({at: t for at, t in lent.items() if t.owner == rank}):
                    lent |= theirs
            tickets = [lent.get((rank, row), each) for row, each in enumerate(hands[rank].examples)]
            examples = [each.example if type(each) is _Ticket else each for each in tickets]
            yield (
                mark,
                Rows([hands[rank]._replace(examples=examples)], step.origins.take(slice(rank, rank + 1))),
            )

    def identity(self) -> str:
        return "this rank's batches"
