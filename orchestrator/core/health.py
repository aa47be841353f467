"""Whether a model is up, from how its calls end. One that is down gets a single cheap probe at a time."""

import math
from enum import Enum, auto

from episweep.core.enums import members_only

# So many requests, sent one after another, must all fail before a model counts as down. Chance alone rarely does that.
_FAILURES_IN_A_ROW = 8
_MOST_REMEMBERED = 10_000
# After an outage, this many calls may be in flight. Each reply allows some more, until the limit is lifted.
_FIRST_WINDOW, _WINDOW_GROWTH, _LAST_WINDOW = 8, 4, 2048


@members_only
class ModelState(Enum):
    UP = auto()
    DOWN = auto()  # its calls are held, and probes go one at a time
    RECOVERING = auto()  # a probe was answered, and its calls go a few at a time
    STOPPED = auto()  # its episodes stay pending until a resume


class Health:
    """One model's state. `served_at` is the time of its last reply, and carries over from workload to workload."""

    def __init__(self, served_at: float = -math.inf) -> None:
        self.state = ModelState.UP
        self.served_at = served_at
        self.in_flight = 0
        self.window = math.inf
        self.failing: set[str] = set()  # the episodes that have met a failure since its last reply
        self.given_up = 0  # the episodes that have failed for good since then
        self.says_loading = False
        self.recovered_at = -math.inf  # when a probe was last answered
        self.down_since: float | None = None
        self.failed_probes = 0
        self.probe_at = 0.0
        self._sent = self._sent_when_down = 0
        self._failed: set[int] = set()

    @property
    def is_worth_waiting_for(self) -> bool:
        """An address that has never answered is more likely wrong than down."""
        return self.answered_at > -math.inf or self.says_loading

    @property
    def answered_at(self) -> float:
        return max(self.served_at, self.recovered_at)

    def send(self) -> int:
        """A request goes out. Gives its number."""
        self.in_flight += 1
        self._sent += 1
        return self._sent

    def served(self, number: int, now: float) -> None:
        self.served_at, self.given_up = now, 0
        self.failing.clear()
        # A reply to a request from before the outage says nothing of the present.
        if self.down_since is not None and number > self._sent_when_down:
            self.down_since = None
        if self.state is ModelState.RECOVERING:
            self.window += _WINDOW_GROWTH
            if self.window >= _LAST_WINDOW:
                self.state, self.window = ModelState.UP, math.inf

    def ends_a_row_of_failures(self, number: int) -> bool:
        """Note that a request failed. Gives whether enough of its neighbours did too."""
        if len(self._failed) > _MOST_REMEMBERED:
            self._failed.clear()
        self._failed.add(number)
        first = last = number
        while first - 1 in self._failed and last - first < _FAILURES_IN_A_ROW:
            first -= 1
        while last + 1 in self._failed and last - first < _FAILURES_IN_A_ROW:
            last += 1
        return last - first + 1 >= _FAILURES_IN_A_ROW

    def go_down(self, now: float, probe_at: float) -> None:
        if self.state in (ModelState.UP, ModelState.RECOVERING):
            self.state, self.window, self.failed_probes, self.probe_at = ModelState.DOWN, 0, 0, probe_at
            self._sent_when_down = self._sent
            self.down_since = now if self.down_since is None else self.down_since

    def recover(self, now: float) -> None:
        if self.state is ModelState.DOWN:
            self.state, self.window, self.recovered_at = ModelState.RECOVERING, _FIRST_WINDOW, now
            self._failed.clear()
