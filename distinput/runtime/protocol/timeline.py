"""One job's state in one buffer: its iterations, how far each reader has got, and what it may be given."""

from distinput.runtime.protocol.messages import (
    NEVER,
    ChunkId,
    Ending,
    Fetch,
    Job,
    Missing,
    News,
    Order,
    Reader,
    Served,
    Terms,
    identity,
)
from distinput.runtime.protocol.track import Track

_MAX_ROUNDS = 4096  # bounds what a buffer with no data keeps for a reader that has paused


class Timeline:
    def __init__(self, job: Job, group: int):
        self.job = job
        self.group = group
        self.order = Order(0)
        self.tracks: dict[int, Track] = {}
        self.current: Track | None = None  # whose steps are being agreed on
        self._news = News()
        self._cursors: dict[Reader | None, tuple[int, int]] = {}  # an iteration, and the steps consumed in it

    def obey(self, order: Order) -> None:
        # Earlier iterations stay for readers that are a few steps behind, unless a death has come between.
        keeps = order.layout and self.order.incarnation >= order.flushed
        self.tracks = {
            number: each for number, each in self.tracks.items() if keeps and number < order.iteration
        }
        self.order, self.current = order, None
        if order.layout and order.start and order.position:
            track = Track(
                order.iteration, identity(order.start), order.layout, self.group, order.position.step
            )
            self.current = self.tracks[order.iteration] = track

    def hear(self, news: News) -> None:
        if news.version > self._news.version:
            self._news = news
            self._trim()

    def move(self, reader: Reader | None, iteration: int, consumed: int) -> None:
        self._cursors[reader] = max(self._cursors.get(reader, (0, 0)), (iteration, consumed))
        self._trim()

    def after_round(self) -> None:
        if self.current and self.current.ending:
            self.current = self.track(self.current.iteration + 1) if self._goes_on else None
        self._trim()

    def track(self, iteration: int) -> Track | None:
        """The track of an iteration in this incarnation, unless every reader is past it."""
        for later in range(self.current.iteration + 1, iteration + 1) if self.current else ():
            if later not in self.tracks:
                start = self.tracks[later - 1].start.next_epoch()
                self.tracks[later] = Track(later, start, self.job.layout, self.group, 0)
        return self.tracks.get(iteration)

    def answer(self, request: Fetch, step: int) -> Served | Missing | Ending | None:
        """What to tell a reader that wants `step`, or `None` if it has to wait."""
        if self.order.incarnation < request.incarnation:
            return None
        stop, track = self._news.stop(request.iteration), self.tracks.get(request.iteration)
        if stop and step >= stop.step:
            if not (track and track.has_only_its_end_from(step)):
                return stop
            stop = None
        if track is None:
            return None if self._comes_later(request) else Missing(self.order.incarnation)
        if track.start != request.start or step < track.first:
            return Missing(self.order.incarnation)
        if step < track.released or (track.ending and not track.ending.left_by):
            return track.serve(step, stop.step if stop else NEVER, request.reader and request.reader[0])
        # If another buffer has ended the iteration for a reader that left, the news is on its way.
        return (
            None
            if track.ending or track.iteration >= self.order.iteration
            else Missing(self.order.incarnation)
        )

    def can_agree(self) -> bool:
        if (track := self.current) is None:
            return False
        return (track.frontier > track.released and len(track.rounds) < _MAX_ROUNDS) or self.must_end()

    def must_end(self) -> bool:
        """Whether the current iteration has come to a failure, or to where a reader left it."""
        track = self.current
        return track is not None and (track.failed or self.left_at(track.iteration) <= track.released)

    def busy_before(self, iteration: int) -> bool:
        """Whether a new order would cut off an earlier iteration that somebody may still be reading."""
        return self.current is not None and self.current.iteration < iteration and self.current.ending is None

    def left_at(self, iteration: int) -> float:
        return stop.step if (stop := self._news.stop(iteration)) else NEVER

    def terms(self) -> Terms:
        stops = {iteration: stop.step for iteration, stop in self._news.stops.items()}
        return Terms(self.current.iteration if self.current else NEVER, self._news.begun, stops)

    def held(self, shard: int) -> tuple[list[tuple[ChunkId, ChunkId]], int]:
        """The runs of a shard's chunks that readers may still want, and how many chunks that is."""
        runs = [run for track in self.tracks.values() if (run := track.chunks.get(shard))]
        return [(run[0].id, run[-1].id) for run in runs], sum(map(len, runs))

    def awaited_shards(self) -> list[int]:
        track = self.current
        return [shard for shard, edge in track.frontiers.items() if edge <= track.released] if track else []

    def is_clogged(self) -> bool:
        return self.current is not None and len(self.current.rounds) >= _MAX_ROUNDS

    def slowest_readers(self) -> list[Reader]:
        cursors = {r: self._cursor(r) for track in self.tracks.values() for r in self._readers(track)}
        return [reader for reader, cursor in cursors.items() if cursor == min(cursors.values())]

    @property
    def _goes_on(self) -> bool:
        return self.job.reads_ahead and self.order.layout == self.job.layout

    def _comes_later(self, request: Fetch) -> bool:
        """Whether the shards will get to the reader's iteration by themselves."""
        if self.current is None or not self._goes_on or request.iteration <= self.current.iteration:
            return False
        following = self.current.start.next_epoch()
        return request.start == following._replace(
            epoch=following.epoch + request.iteration - self.current.iteration - 1
        )

    def _readers(self, track: Track) -> list[Reader]:
        replicas = track.layout.replicas_of(self.group)
        return [(replica, reader) for replica in replicas for reader in range(self.job.readers)]

    def _cursor(self, reader: Reader) -> tuple[int, int]:
        return max(self._cursors.get(reader, (0, 0)), self._cursors.get(None, (0, 0)))

    def _trim(self) -> None:
        for iteration, track in list(self.tracks.items()):
            slowest, consumed = min(map(self._cursor, self._readers(track)), default=(NEVER, 0))
            # An old iteration waits for its readers' next fetch, which says which slots are free.
            left_at = stop.step if (stop := self._news.stops.get(iteration)) else NEVER
            track.trim(NEVER if slowest > iteration else consumed if slowest == iteration else 0, left_at)
            if (
                slowest > iteration
                and track is not self.current
                and (track.ending or iteration < self.order.iteration)
            ):
                del self.tracks[iteration]
