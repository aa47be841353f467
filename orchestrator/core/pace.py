"""Learns a request rate from nothing but 429s."""

import math
from bisect import bisect_right
from collections import deque

_FIRST_RATE = 10.0
_RAMP_BURST_SECONDS, _RAMP_BURST_CALLS = 0.05, 2.5
_WINDOW = 8.0
# A refusal before the probe is this old says that the estimate was no cure.
_SHORT = 7.0
# An unchanged limit refuses at about this age, so from here on the probe grows exponentially.
_LONG = 15.0


class Pace:
    """`rate` grows exponentially until the first refusal.

    The provider's allowance is empty at each refusal, so what it accepted between two of them is its true rate.
    The pace resumes just below that, and probes upward along a cubic: flat for seconds, then quick to follow a rise.
    """

    def __init__(self, ramp: bool) -> None:
        self.rate = _FIRST_RATE if ramp else math.inf
        self.estimate: float | None = None
        self._accepted: deque[float] = deque(maxlen=20_000)
        self._age = self._peak = 0.0
        self._is_proven = False
        self._since: float | None = None
        self._short_cycles: list[int] = []
        # While refusals look unrelated to the pace: their recent share, and the share at which to doubt that.
        self._noise: float | None = None
        self._noise_limit = 0.0

    @property
    def burst_seconds(self) -> float:
        """While the rate grows, it is soon far above the quota. Most of a long burst would then be refused."""
        return 0.25 if self.estimate else max(_RAMP_BURST_SECONDS, _RAMP_BURST_CALLS / self.rate)

    @property
    def has_been_refused(self) -> bool:
        return self.estimate is not None or self._noise is not None

    def admitted(self, now: float) -> None:
        self._accepted.append(now)
        if self.estimate is None:
            self.rate += 1.5 if self._noise is None else 0.05
        else:
            # The probe ages only while it is used. Each ends in a refusal, so a slow, proven pace ages by calls.
            self._age += min(1 / self.rate, 0.25 if self._is_proven else 2)
            self.rate = self.estimate * (0.95 + 1e-4 * self._age**3) * 1.5 ** max(0, self._age - _LONG)

    def succeeded(self) -> None:
        if self._noise is None:
            self.rate += 3 if self.estimate is None else 0
        else:
            self._noise *= 0.98
            # Doubt it after a while in any case.
            self._noise_limit *= 0.9999

    def refused(self) -> bool:
        """Whether the refusal is a reason to slow down."""
        if self._accepted:
            self._accepted.pop()
        if self._noise is not None:
            self._noise = 0.98 * self._noise + 0.02
            if self._noise < self._noise_limit:
                return False
            self._noise = None
        return True

    def release(self) -> None:
        """Forget the estimate."""
        self.rate, self.estimate, self._since, self._short_cycles = math.inf, None, None, []

    def learn(self, refused_at: float, floor: float) -> None:
        """Call after the pause that follows a refusal, when the refusals of the same volley have come in."""
        times = list(self._accepted)
        if self._since is None:
            # The last second alone may lie in a pause.
            start = min([refused_at - 1, *times[-10:][:1]])
        else:
            window = _WINDOW if self._age < _LONG + 2 else 2.0
            start = max(self._since, min(refused_at - window, times[-10] if len(times) >= 10 else -math.inf))
        count = len(times) - bisect_right(times, start)
        if not count and self._since is not None:
            return
        if self._since is not None and self._age < _SHORT:
            self._short_cycles.append(count)
        elif self._age > 2 * _SHORT:
            self._short_cycles = []
        self._is_proven = _SHORT <= self._age < _LONG + 2
        self._since, self._age = refused_at, 0.0
        self.estimate = max(floor, max(count, 1) / (refused_at - start))
        self.rate = 0.95 * self.estimate
        self._peak = max(self.rate, self._peak if self._short_cycles else 0)
        if len(self._short_cycles) == 3:
            # Slowing down has not helped: a share of all requests is refused, whatever their rate.
            self._noise = 3 / (3 + sum(self._short_cycles))
            self._noise_limit = min(0.7, 1.5 * self._noise + 0.15)
            self.release()
            self.rate = max(0.8 * self._peak, _FIRST_RATE)
