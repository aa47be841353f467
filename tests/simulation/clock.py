"""Simulated time, which jumps from one event to the next."""

import heapq
import itertools

# The calendar's time when the steady clock shows 0.
EPOCH = 1_800_000_000.0


class Clock:
    def __init__(self):
        self.now = 0.0
        self._due = []
        self._tickets = itertools.count()

    @property
    def wall(self):
        return EPOCH + self.now

    def after(self, seconds, process, action, *args):
        """Call `action` later, unless its `process` has died by then."""
        heapq.heappush(self._due, (self.now + seconds, next(self._tickets), process, action, args))

    def advance(self):
        """Run the next event."""
        self.now, _, process, action, args = heapq.heappop(self._due)
        if process.is_alive:
            action(*args)

    def sleep(self, seconds):
        until = self.now + seconds
        while self._due and self._due[0][0] <= until:
            self.advance()
        self.now = until
