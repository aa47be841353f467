"""Decides which episode starts next, within the slots, the quota and the budget."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from episweep.core.state import ActiveEpisode, Lane, PendingEpisode, Workload

# Before any episode of a lane is scored, one is taken to cost this many of its replies, or of its first reservation.
_REPLIES_PER_EPISODE, _RESERVATIONS_PER_EPISODE = 50, 10
# Under a budget, this many episodes start before the first reply hints at their price.
_FIRST_EPISODES = 4


class Scheduler:
    """Under a budget, only episodes up to the `cutoff` order may call: what is left goes to finishing the oldest."""

    def __init__(self, workload: Workload) -> None:
        self.cutoff = math.inf
        self._workload, self._lanes = workload, workload.lanes
        self._spare_usd = math.inf

    def forecast(self, active: Iterable[ActiveEpisode], left_usd: float) -> None:
        """Estimate what the running episodes, oldest first, will still cost, to decide whether another may start."""
        episodes, dearest = list(active), dict.fromkeys(self._lanes, 0.0)
        for episode in episodes:
            if episode.spent_usd > dearest[lane := episode.pending.progress.lane]:
                dearest[lane] = episode.spent_usd
        for lane, most in dearest.items():
            # The cheapest episodes end first, and before any has, only single calls hint at the price.
            if lane.scored:
                lane.episode_usd = max(lane.scored_usd / lane.scored, 1.5 * most)
            elif lane.replies:
                lane.episode_usd = max(_REPLIES_PER_EPISODE * lane.spent_usd / lane.replies, 10 * most)
            else:
                lane.episode_usd = max(_RESERVATIONS_PER_EPISODE * lane.first_max_cost_usd, 10 * most)
        self.cutoff = math.inf
        for episode in episodes:
            progress = episode.pending.progress
            whole = progress.scored_usd / progress.scored if progress.scored else progress.lane.episode_usd
            left_usd -= max(whole - episode.spent_usd, episode.spent_usd / 10)
            if left_usd < 0:
                self.cutoff = episode.order - (episode is not episodes[0])
                break
        self._spare_usd = left_usd

    def next_episodes(self, active: int, limit: int, room: Callable[[Lane], int]) -> Iterator[PendingEpisode]:
        """The episodes to start now, at most `limit`. The caller starts each before it takes the next."""
        lanes, concurrency = [lane for lane in self._lanes if lane.is_open], self._workload.concurrency
        share = concurrency / max(1, len(lanes))
        # A slow lane may borrow the slots of a throttled one, but not those that it needs to speed up again.
        kept = sum(min(share / 2, max(0, share - lane.active)) for lane in lanes) if len(lanes) > 1 else 0
        queue = [(lane.active >= share, lane.taken / lane.total, at, room(lane)) for at, lane in enumerate(lanes)]
        heapq.heapify(queue)
        while queue and active < concurrency and limit > 0:
            is_over_share, _, at, left = heapq.heappop(queue)
            lane = lanes[at]
            if left <= 0 or (is_over_share and concurrency - active <= int(kept)):
                continue
            if (active and not self._affords(lane, lanes)) or not (pending := _take(lane)):
                continue
            yield pending
            active, limit = active + 1, limit - 1
            self._spare_usd -= lane.episode_usd
            heapq.heappush(queue, (lane.active >= share, lane.taken / lane.total, at, left - 1))

    def _affords(self, lane: Lane, lanes: Sequence[Lane]) -> bool:
        if self._spare_usd == math.inf:
            return True
        if not lane.episode_usd:
            return bool(lane.replies or lane.scored) or lane.active < _FIRST_EPISODES
        # Leave the other lanes the money to catch up, or a fast model would get the whole budget.
        done = lane.taken / lane.total
        behind = sum(other.episode_usd * max(0, done * other.total - other.taken) for other in lanes)
        return self._spare_usd >= lane.episode_usd + behind


def _take(lane: Lane) -> PendingEpisode | None:
    while lane.ready:
        if not (pending := lane.ready.popleft()).progress.is_stopped:
            lane.taken += pending.place is None
            return pending
    if lane.unrecalled or lane.is_recalling:
        return None
    for pending in lane.new or ():
        lane.taken += not pending.progress.is_dropped
        if not pending.progress.is_stopped:
            return pending
    lane.new = None
    return None
