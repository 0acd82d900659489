"""One job's state in one buffer: its turns, how far each reader has got, and what a reader may be given."""

from distinput.runtime.messages import (
    NEVER,
    ChunkId,
    Fetch,
    Job,
    Missing,
    News,
    Order,
    Reader,
    Served,
    Stop,
    Terms,
    identity,
)
from distinput.runtime.track import Track
from distinput.runtime.waiting import Signal

_MAX_ROUNDS = 4096  # bounds what a buffer with no data keeps for a reader that has paused


class Timeline:
    def __init__(self, job: Job, group: int):
        self.job = job
        self.group = group
        self.order = Order(0)
        self.changed = Signal()
        self.tracks: dict[int, Track] = {}
        self.current: Track | None = None  # whose steps are being agreed on
        self._news = News()
        self._cursors: dict[Reader | None, tuple[int, int]] = {}  # a turn, and the steps consumed in it

    def obey(self, order: Order) -> None:
        self.order, self.current = order, None
        # Earlier turns stay for readers that are a few steps behind.
        self.tracks = {turn: each for turn, each in self.tracks.items() if order.layout and turn < order.turn}
        if order.layout and order.start and order.position:
            track = Track(order.turn, identity(order.start), order.layout, self.group, order.position.step)
            self.current = self.tracks[order.turn] = track
        self.changed.notify()

    def hear(self, news: News) -> None:
        if news.version > self._news.version:
            self._news = news
            self._trim()

    def move(self, reader: Reader | None, turn: int, consumed: int) -> None:
        self._cursors[reader] = max(self._cursors.get(reader, (0, 0)), (turn, consumed))
        self._trim()

    def after_round(self) -> None:
        if self.current and self.current.ending:
            self.current = self.track(self.current.turn + 1) if self._goes_on else None
        self._trim()

    def track(self, turn: int) -> Track | None:
        """The track of a turn in this incarnation, unless every reader is past it."""
        for later in range(self.current.turn + 1, turn + 1) if self.current else ():
            if later not in self.tracks:
                start = self.tracks[later - 1].start.next_epoch()
                self.tracks[later] = Track(later, start, self.job.layout, self.group, 0)
        return self.tracks.get(turn)

    def answer(self, request: Fetch, step: int) -> Served | Missing | Stop | None:
        """What to tell a reader that wants `step`, or `None` if it has to wait."""
        if self.order.incarnation < request.incarnation:
            return None
        stop, track = self._news.stop(request.turn), self.tracks.get(request.turn)
        if stop and step >= stop.step:
            if not (track and track.has_only_its_end_from(step)):
                return stop
            stop = None
        if track is None:
            return None if self._comes_later(request) else Missing(self.order.incarnation)
        if track.start != request.start or step < track.first:
            return Missing(self.order.incarnation)
        if step < track.released or (track.ending and not track.ending.left):
            return track.serve(step, stop.step if stop else NEVER, request.reader and request.reader[0])
        # If another buffer has ended the turn for a reader that left, the news is on its way.
        return None if track.ending or track.turn >= self.order.turn else Missing(self.order.incarnation)

    def can_agree(self) -> bool:
        if (track := self.current) is None:
            return False
        return (track.frontier > track.released and len(track.rounds) < _MAX_ROUNDS) or self.must_end()

    def must_end(self) -> bool:
        """Whether the current turn has come to a failure, or to where a reader left it."""
        track = self.current
        return track is not None and (track.failed or self.left_at(track.turn) <= track.released)

    def busy_before(self, turn: int) -> bool:
        """Whether a new order would cut off an earlier turn that somebody may still be reading."""
        return self.current is not None and self.current.turn < turn and self.current.ending is None

    def left_at(self, turn: int) -> float:
        return stop.step if (stop := self._news.stop(turn)) else NEVER

    def terms(self) -> Terms:
        stops = {turn: stop.step for turn, stop in self._news.stops.items()}
        return Terms(self.current.turn if self.current else NEVER, self._news.begun, stops)

    def held(self, lane: int) -> tuple[list[tuple[ChunkId, ChunkId]], int]:
        """The runs of a lane's chunks that readers may still want, and how many chunks that is."""
        runs = [run for track in self.tracks.values() if (run := track.chunks.get(lane))]
        return [(run[0].id, run[-1].id) for run in runs], sum(map(len, runs))

    def awaited_lanes(self) -> list[int]:
        track = self.current
        return [lane for lane, edge in track.frontiers.items() if edge <= track.released] if track else []

    def is_clogged(self) -> bool:
        return self.current is not None and len(self.current.rounds) >= _MAX_ROUNDS

    def slowest_readers(self) -> list[Reader]:
        cursors = {r: self._cursor(r) for track in self.tracks.values() for r in self._readers(track)}
        return [reader for reader, cursor in cursors.items() if cursor == min(cursors.values())]

    @property
    def _goes_on(self) -> bool:
        return self.job.reads_ahead and self.order.layout == self.job.layout

    def _comes_later(self, request: Fetch) -> bool:
        """Whether the lanes will get to the reader's turn by themselves."""
        if self.current is None or not self._goes_on or request.turn <= self.current.turn:
            return False
        following = self.current.start.next_epoch()
        return request.start == following._replace(
            epoch=following.epoch + request.turn - self.current.turn - 1
        )

    def _readers(self, track: Track) -> list[Reader]:
        replicas = track.layout.replicas_of(self.group)
        return [(replica, reader) for replica in replicas for reader in range(self.job.readers)]

    def _cursor(self, reader: Reader) -> tuple[int, int]:
        return max(self._cursors.get(reader, (0, 0)), self._cursors.get(None, (0, 0)))

    def _trim(self) -> None:
        for turn, track in list(self.tracks.items()):
            slowest, consumed = min(map(self._cursor, self._readers(track)), default=(NEVER, 0))
            # A turn that is only old waits for its readers' next fetch, which says which slots are free.
            left_at = stop.step if (stop := self._news.stops.get(turn)) else NEVER
            track.trim(NEVER if slowest > turn else consumed if slowest == turn else 0, left_at)
            if slowest > turn and track is not self.current and (track.ending or turn < self.order.turn):
                del self.tracks[turn]
        self.changed.notify()
