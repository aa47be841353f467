"""Decides which episode starts next. Cells that draw on the same quotas share a lane, so no lane holds up another."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from episweep.engine.agenda import Share
from episweep.engine.history import History
from episweep.engine.routes import Pool
from episweep.engine.state import Job, Play, Track

_RECALL = 1000


class Lane:
    """Episodes that have begun go first. `silent` counts those just started, whose first calls are yet to come."""

    def __init__(self, members: Sequence[tuple[Track, Share]]) -> None:
        self.tracks = [track for track, _ in members]
        self.routes = {route for track in self.tracks for route in track.routes.values()}
        self.pools: set[Pool] = {route.pool for route in self.routes if not route.is_batched}
        self.total = sum(track.todo for track in self.tracks)
        self.taken = self.active = self.silent = self.ended = self.answers = 0
        self.spent_on_ended = self.spent = self.first_bound = self.guess = 0.0
        self.ready: deque[Job] = deque()
        again = sorted((turn, at, was) for at, (_, share) in enumerate(members) for turn, was in share.again)
        self._unrecalled = deque(again)
        self._recalling = False
        self._new = heapq.merge(*(zip(share.new(), repeat(at)) for at, (_, share) in enumerate(members)))
        self._exhausted = False
        self.is_held = False
        for track in self.tracks:
            track.lane = self

    @property
    def progress(self) -> float:
        return self.taken / self.total

    @property
    def is_open(self) -> bool:
        left = self.ready or self._unrecalled or self._recalling or not self._exhausted
        return bool(left) and not all(track.stopped for track in self.tracks)

    @property
    def needs_recall(self) -> bool:
        return bool(self._unrecalled) and not self._recalling and len(self.ready) < _RECALL

    def room(self) -> int:
        if self.is_held or any(route.is_in_doubt for route in self.routes):
            return 0
        # A model that fails again and again gets no further episodes until it answers.
        if any(route.resting and len(route.failing) >= 10 and not route.halted for route in self.routes):
            return 0
        return min((pool.room() for pool in self.pools), default=256) - self.silent

    def take(self) -> Job | None:
        while self.ready:
            if not (job := self.ready.popleft()).track.stopped:
                self.taken += job.place is None
                return job
        if self._unrecalled or self._recalling:
            return None
        for (seed, _, case), at in self._new:
            self.taken += 1
            if not self.tracks[at].stopped:
                return Job(self.tracks[at], case, seed)
        self._exhausted = True
        return None

    def begin_recall(self) -> list[Job]:
        self._recalling = True
        turns = [self._unrecalled.popleft() for _ in range(min(_RECALL, len(self._unrecalled)))]
        return [Job(self.tracks[at], case, seed, was) for (seed, _, case), at, was in turns]

    def end_recall(self, jobs: Iterable[Job]) -> None:
        self._recalling = False
        self.ready += jobs


def recall(history: History, jobs: Sequence[Job]) -> None:
    found = history.recall({job.id: job.track.accepted for job in jobs})
    for job in jobs:
        job.earlier, job.recorded = found[job.id]


def lanes_of(members: Iterable[tuple[Track, Share]]) -> list[Lane]:
    grouped: dict[frozenset[Pool], list[tuple[Track, Share]]] = {}
    for track, share in members:
        if track.todo:
            grouped.setdefault(frozenset(route.pool for route in track.routes.values()), []).append((track, share))
    return [Lane(each) for each in grouped.values()]


class Scheduler:
    """Starts episodes only while the slots, the quota and the projected budget have room for them.

    Under a budget, only episodes up to the `cutoff` order may call: what is left goes to finishing the oldest.
    """

    def __init__(self, lanes: list[Lane], concurrency: int) -> None:
        self.lanes, self.concurrency = lanes, concurrency
        self.cutoff = math.inf
        self.money = math.inf

    def forecast(self, plays: Sequence[Play], left: float) -> None:
        """`plays` come oldest first."""
        dearest = dict.fromkeys(self.lanes, 0.0)
        for play in plays:
            if play.spent > dearest[lane := play.job.track.lane]:
                dearest[lane] = play.spent
        for lane, most in dearest.items():
            # The cheapest episodes end first, and before any has, only single calls hint at the price.
            if lane.ended:
                lane.guess = max(lane.spent_on_ended / lane.ended, 1.5 * most)
            else:
                lane.guess = max(50 * lane.spent / lane.answers if lane.answers else 10 * lane.first_bound, 10 * most)
        self.cutoff = math.inf
        for play in plays:
            track = play.job.track
            left -= max((track.spent / track.ended if track.ended else track.lane.guess) - play.spent, play.spent / 10)
            if left < 0:
                self.cutoff = play.order - (play is not plays[0])
                break
        self.money = left

    def jobs(self, active: int, limit: int) -> Iterator[Job]:
        """The episodes to start now, at most `limit`. The caller starts each before it takes the next."""
        lanes = [lane for lane in self.lanes if lane.is_open]
        share = self.concurrency / max(1, len(lanes))
        # A slow lane may borrow the slots of a throttled one, but not those that it needs to speed up again.
        kept = sum(min(share / 2, max(0, share - lane.active)) for lane in lanes) if len(lanes) > 1 else 0
        queue = [(lane.active >= share, lane.progress, at, lane.room()) for at, lane in enumerate(lanes)]
        heapq.heapify(queue)
        while queue and active < self.concurrency and limit > 0:
            is_over_share, _, at, room = heapq.heappop(queue)
            lane = lanes[at]
            if room <= 0 or (is_over_share and self.concurrency - active <= int(kept)):
                continue
            if (active and not self._affords(lane, lanes)) or not (job := lane.take()):
                continue
            yield job
            active, limit, self.money = active + 1, limit - 1, self.money - lane.guess
            heapq.heappush(queue, (lane.active >= share, lane.progress, at, room - 1))

    def _affords(self, lane: Lane, lanes: Sequence[Lane]) -> bool:
        if self.money == math.inf:
            return True
        if not lane.guess:
            return bool(lane.answers or lane.ended) or lane.active < 4
        # Leave the other lanes the money to catch up, or a fast model would get the whole budget.
        behind = sum(other.guess * max(0, lane.progress * other.total - other.taken) for other in lanes)
        return self.money >= lane.guess + behind
