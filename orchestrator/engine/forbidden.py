"""Tells the two meanings of a 403 apart: the key may not use the model, or a firewall dislikes one prompt."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from episweep.engine.routes import Route
from episweep.engine.state import Call
from episweep.providers.wire import Answer

if TYPE_CHECKING:
    from episweep.engine.coordinator import Coordinator

# So many episodes in a row, with no reply between them, mean that the key is at fault.
_ENOUGH = 20
# Seconds in which another episode may still make its first call.
_QUIET = 0.5


class Forbidden:
    """Holds a forbidden call until the model's other calls show which it is."""

    def __init__(self, coordinator: "Coordinator") -> None:
        self._coordinator = coordinator
        self.held: dict[Route, dict[Call, Answer]] = {}
        self._in_a_row: Counter[Route] = Counter()
        self._counted_at: dict[Route, float] = {}
        self._last_at = 0.0

    def hold(self, call: Call, answer: Answer, now: float) -> None:
        self._last_at, held = now, self.held.setdefault(call.route, {})
        held[call] = answer
        call.route.is_in_doubt = len(held) >= _ENOUGH
        if call.route.served_at >= (call.first_at or now):
            self.fail(call.route)

    def fail(self, route: Route) -> None:
        """The key works, so the held calls' own episodes fail."""
        route.is_in_doubt = False
        for call, answer in self.held.pop(route).items():
            self._coordinator.abort(call.play, "forbidden", answer.error)

    def tend(self, now: float) -> None:
        """Decide for the models that have no other call left to learn from."""
        coordinator = self._coordinator
        for route, held in list(self.held.items()) if now - self._last_at > _QUIET else ():
            calls = (call for link in coordinator.links for call in link.calls.values())
            others = (call for call in calls if call.route is route and call not in held)
            # A call that waits for money may be waiting for the held episodes to end.
            if any(call.sent_at is not None or not coordinator.calls.short_of_money for call in others):
                continue
            if self._is_the_key(route, held):
                coordinator.calls.halt(route, "key", next(iter(held.values())))
            self.fail(route)

    def _is_the_key(self, route: Route, held: dict[Call, Answer]) -> bool:
        batch = self._coordinator.batch
        earlier = (row["served_model"] for row in batch.history.ledger if row["model"] == route.name)
        has_worked = route.served_at > -math.inf or any(earlier)
        if self._counted_at.get(route) != route.served_at:
            self._in_a_row[route], self._counted_at[route] = 0, route.served_at
        # A resume retries the episodes that failed so before, and nothing else may be left to succeed.
        self._in_a_row[route] += sum(not (has_worked and call.play.job.was == "failed") for call in held)
        has_more = any(lane.is_open for lane in batch.scheduler.lanes if route in lane.routes)
        return self._in_a_row[route] >= _ENOUGH or not (has_worked or has_more)
