"""Tells the two meanings of a 403 apart: the key may not use the model, or a firewall dislikes one prompt."""

import math
from collections import Counter

from episweep.core.effects import Context
from episweep.core.episodes import Episodes
from episweep.core.notices import stop_reason
from episweep.core.routes import Route
from episweep.core.state import AT_PROVIDER, Call, CallState, Lane, Workload
from episweep.providers.wire import Answer

# So many episodes in a row, with no reply between them, mean that the key is at fault.
_ENOUGH = 20
# Seconds in which another episode may still make its first call.
_QUIET = 0.5


class Forbidden:
    """Holds a forbidden call until the model's other calls show which it is."""

    def __init__(self, context: Context, workload: Workload, episodes: Episodes) -> None:
        self.held: dict[Route, dict[Call, Answer]] = {}
        # Models that have billed for thoughts without a reply, which they do only for a key that may use them.
        self.billed: set[Route] = set()
        self._context, self._workload, self._episodes = context, workload, episodes
        self._in_a_row: Counter[Route] = Counter()
        self._counted_at: dict[Route, float] = {}
        self._last_at = 0.0

    def hold(self, call: Call, answer: Answer) -> None:
        call.state, self._last_at = CallState.HELD, self._context.now
        self.held.setdefault(call.route, {})[call] = answer
        if call.route.health.served_at >= call.sent_at:
            self.fail(call.route)

    def has_enough(self, lane: Lane) -> bool:
        """Whether further episodes of the lane would teach nothing new."""
        return any(len(self.held.get(route, ())) >= _ENOUGH for route in lane.routes)

    def fail(self, route: Route) -> None:
        """The key works, so the held calls' own episodes fail."""
        for call, answer in self.held.pop(route).items():
            if call.state is CallState.HELD:
                self._episodes.abort(call.episode, "forbidden", answer.error)

    def tend(self, is_short_of_money: bool) -> None:
        """Decide for the models that have no other call left to learn from."""
        for route, held in list(self.held.items()) if self._context.now - self._last_at > _QUIET else ():
            others = (call for call in self._episodes.calls_to(route) if call not in held)
            # A call that waits for money may be waiting for the held episodes to end.
            if any(call.state in AT_PROVIDER or not is_short_of_money for call in others):
                continue
            if self._is_the_key(route, held):
                self._episodes.stop_model(route, stop_reason(route, "key", next(iter(held.values())).error))
            self.fail(route)

    def _is_the_key(self, route: Route, held: dict[Call, Answer]) -> bool:
        served_at = route.health.served_at
        has_replied = served_at > -math.inf or any(model == route.name for _, model in self._workload.served)
        has_worked = has_replied or route in self.billed
        if self._counted_at.get(route) != served_at:
            self._in_a_row[route], self._counted_at[route] = 0, served_at
        # A resume retries the episodes that failed so before, and nothing else may be left to succeed.
        self._in_a_row[route] += sum(not (has_worked and call.episode.pending.was == "failed") for call in held)
        return self._in_a_row[route] >= _ENOUGH or not (has_worked or self._workload.has_more_for(route))
