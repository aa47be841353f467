"""One limiter for all workers: requests, tokens and calls in flight."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from episweep.core.pace import Pace

N = TypeVar("N", bound=float)
UNITS = ("requests", "tokens", "input tokens", "output tokens")
# What a call takes of each unit.
Charge = tuple[float, float, float, float]
# Clocks differ, and requests bunch on their way.
_MARGIN = 0.985
# Without a hint from the provider, each 429 in a row doubles the pause.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
MOST_WAITING = 256
_UNPACED = 1e6  # requests a second


def lowest(limits: Iterable[N | None]) -> N | None:
    return min(filter(None, limits), default=None)


class Meter:
    """Spaces out amounts. The strictest providers allow a burst of one second; this one stays within half of that.

    An amount that goes is added to `debt`.
    """

    __slots__ = ("_at", "_credit", "burst_seconds", "debt", "rate")

    def __init__(self, rate: float) -> None:
        self.rate, self.burst_seconds = rate, 0.25
        self.debt = self._credit = self._at = 0.0

    def wait(self, amount: float, now: float) -> float:
        """Not above 0 if the amount may go. Every call passes here, and `min` and `max` would double its time."""
        rate = self.rate
        debt = self.debt - (now - self._at) * rate
        self.debt = debt = debt if debt > 0.0 else 0.0
        self._at, usual = now, rate * self.burst_seconds
        burst = usual if amount <= usual else 2 * usual - amount
        return (debt - burst if burst > 0.0 else debt) / rate

    def correct(self, excess: float, is_last: bool) -> None:
        """A call took `excess` more than was charged.

        If others have gone since, the provider's second has passed: a refund would be a burst, so it is only a credit.
        """
        if is_last:
            self.debt = max(0.0, self.debt + excess)
        elif (credit := self._credit - excess) < 0:
            self.debt, self._credit = self.debt - credit, 0.0
        elif credit <= 2 * self.rate:
            self._credit = credit
        else:
            self._credit = min(credit, max(2 * self.rate, -4 * excess))

    def forgive_burst(self, old_rate: float) -> None:
        """A burst that the old rate allowed would take minutes to pay off at a far lower one."""
        self.debt = max(0.0, self.debt - max(0.0, old_rate - self.rate) * self.burst_seconds)

    def fill(self, now: float) -> None:
        self.debt, self._at = self.rate / 4, now


class Quota:
    """The lower of what the user states and what headers say holds, for each unit; 429s can lower the pace further.

    Under `api.share`, so does the lowest that another run knows, and this run gets a part of each limit.
    """

    def __init__(self, stated: Sequence[float | None], max_in_flight: int | None = None, ramp: bool = True) -> None:
        self.in_flight = 0
        self.limits: list[float | None] = [None] * len(UNITS)
        self.used = [0.0, 0.0]
        self._advertised: list[float | None] = [None] * len(UNITS)
        self._heard: Sequence[float | None] = [None] * len(UNITS)
        self._pace_part, self._leading_pace = 1.0, math.inf
        self.refusals = 0
        self.parts: Sequence[float] = [1.0] * len(UNITS)
        self._meters: dict[int, Meter] = {}
        self._pace = Pace(ramp and not any(stated))
        self._pacer = Meter(self._pace.rate)
        self._paused_until = self._resumed_at = self._changed_at = -math.inf
        self._refused_at: float | None = None
        self._pauses = 0
        self.state(stated, max_in_flight)

    def state(self, stated: Sequence[float | None], max_in_flight: int | None) -> None:
        self._stated, self.max_in_flight = stated, max_in_flight
        self.known = [lowest(pair) for pair in zip(stated, self._advertised, strict=True)]
        for unit, pair in enumerate(zip(self.known, self._heard, strict=True)):
            self.limits[unit] = limit = lowest(pair)
            if limit:
                self._meters.setdefault(unit, Meter(0)).rate = _MARGIN * limit / 60 * max(self.parts[unit], 1e-9)
            else:
                self._meters.pop(unit, None)
        self.fewest_tokens = lowest(self.limits[1:]) or math.inf  # a call within this cannot be too large

    def change(self, stated: Sequence[float | None], max_in_flight: int | None, now: float) -> None:
        """The user states other limits while calls flow."""
        rates = {unit: meter.rate for unit, meter in self._meters.items()}
        for meter in self._meters.values():
            meter.wait(0, now)  # The time until now counts at the old rate.
        self._stated, self.max_in_flight = stated, max_in_flight
        self._restate(now)
        for unit in rates.keys() & self._meters.keys():
            self._meters[unit].forgive_burst(rates[unit])

    def advertise(self, limits: Sequence[float | None], now: float) -> None:
        self._advertised = [new or old for new, old in zip(limits, self._advertised, strict=True)]
        self._restate(now)

    def divide(self, heard: Sequence[float | None], parts: Sequence[float], pace: float | None, now: float) -> None:
        """Take these fractions of the limits, of which other runs know those that are `heard`.

        If no limit is known, take that of the requests from the pace: the own, or another run's `pace` if lower.
        """
        for meter in self._meters.values():
            meter.wait(0, now)  # The time until now counts at the old rate.
        # The only run that knew a limit may have left.
        latest = zip(heard, self._heard, self.known, strict=True)
        self._heard, self.parts = [new if new or known else old for new, old, known in latest], parts
        self._restate(now)
        if not self._meters:
            self._pace_part, self._leading_pace = max(parts[0], 1e-9), pace or math.inf

    def overhear(self, sent: int, refused: int, since: float, now: float) -> None:
        """Other runs have made requests. With only 429s to learn from, they teach as much as the own."""
        if self._meters:
            return
        for _ in range(sent if self._pace.rate < _UNPACED else 0):
            self._pace.admitted(now)
            if self._pace.has_been_refused:  # Until then, replies quicken the pace, and these have not come yet.
                self._pace.succeeded()
        for _ in range(refused):
            self._slow_down(since, None, now)

    @property
    def whole_pace(self) -> float | None:
        """The requests a second that 429s have taught for all runs together, if no limit is known."""
        return None if self._meters or self._pace.rate >= _UNPACED else self._pace.rate

    def expect_change(self) -> None:
        """A run has come or gone, so what 429s have taught under a known limit is out of date."""
        if self._meters:
            self._pace.release()

    def _restate(self, now: float) -> None:
        before = list(self.limits)
        self.state(self._stated, self.max_in_flight)
        if self.limits != before:
            self._changed_at, self._refused_at = now, None
            self._pace.release()
            self._pace_part, self._leading_pace = 1.0, math.inf

    def wait(self, charge: Charge, now: float) -> float:
        """Seconds until the call may go; infinite while too many are in flight. If 0, it counts as sent."""
        if now < self._paused_until:
            return self._paused_until - now
        if self.max_in_flight and self.in_flight >= self.max_in_flight:
            return math.inf
        pace, pacer, wait = self._pace, self._pacer, 0.0
        if self._refused_at is not None:
            # Refusals under the advertised limit mean that others draw on it. They must not starve this run.
            rates = (
                limit / 60 / max(amount, 1) for limit, amount in zip(self._advertised, charge, strict=True) if limit
            )
            pace.learn(self._refused_at, floor=min(rates, default=0) / 6)
            self._refused_at, self._resumed_at, pacer.rate = None, now, self._own_pace()
            pacer.fill(now)
        if is_paced := pace.rate < _UNPACED:
            pacer.rate, pacer.burst_seconds = self._own_pace(), pace.burst_seconds
            wait = pacer.wait(1, now)
        for unit, meter in self._meters.items():
            if (longer := meter.wait(charge[unit], now)) > wait:
                wait = longer
        if wait > 0:
            return wait
        for unit, meter in self._meters.items():
            meter.debt += charge[unit]
        if is_paced:
            pacer.debt += 1
        pace.admitted(now)
        self.in_flight += 1
        return 0.0

    def settle(self, charged: Charge, actual: Charge | None) -> None:
        """The call has ended, having taken `actual` if it was served."""
        self.in_flight -= 1
        if actual:
            self._pauses = 0
            self._pace.succeeded()
            self.used[0] += 1
            self.used[1] += actual[1]
            for unit, meter in self._meters.items():
                meter.correct(actual[unit] - charged[unit], is_last=not self.in_flight)

    def refuse(self, sent_at: float, retry_after: float | None, now: float) -> float:
        """A call met a 429. Gives the seconds that it should rest, if the others need not."""
        self.in_flight -= 1
        self.refusals += 1
        return self._slow_down(sent_at, retry_after, now)

    def _slow_down(self, sent_at: float, retry_after: float | None, now: float) -> float:
        if not self._pace.refused():
            return retry_after or 1.0
        if sent_at < self._resumed_at:
            return retry_after or 0.0
        if now >= self._paused_until:
            self._pauses += 1
            # A refusal that comes with new headers needs no further explanation.
            if now - self._changed_at > 2:
                self._refused_at = now
        backoff = min(_FIRST_PAUSE * 2 ** min(self._pauses - 1, 7), _LONGEST_PAUSE)
        self._paused_until = max(self._paused_until, now + (retry_after or backoff))
        return 0.0

    def too_large(self, charge: Charge) -> str | None:
        for unit in self._meters:
            if unit and (limit := self.limits[unit]) and charge[unit] > limit:
                return f"The call needs about {charge[unit]:.0f} {UNITS[unit]}, and the quota is {limit:.0f} a minute."
        return None

    def _own_pace(self) -> float:
        rate, leading = self._pace.rate, self._leading_pace
        return self._pace_part * (rate if rate < leading else leading)

    def calls_per_second(self, charge: Charge) -> float:
        return min([self._own_pace(), *(meter.rate / max(charge[unit], 1) for unit, meter in self._meters.items())])

    def line_length(self, charge: Charge, most_in_flight: float = math.inf) -> int:
        """How many calls should wait, so that the quota never idles."""
        wanted = min(self.calls_per_second(charge), self.max_in_flight or math.inf, most_in_flight) / 2
        return max(2, int(min(wanted, MOST_WAITING)))

    def binding(self, charge: Charge, now: float) -> str:
        """What holds calls back now."""
        if now < self._paused_until:
            return f"a rate limit, for {self._paused_until - now:.0f} s more"
        if self.max_in_flight and self.in_flight >= self.max_in_flight:
            return f"its {self.max_in_flight} calls in flight"
        for unit, meter in self._meters.items():
            if meter.rate / max(charge[unit], 1) <= self.calls_per_second(charge):
                part = f"{self.parts[unit]:.0%} of " * (self.parts[unit] < 1)
                return f"{part}the quota of {self.limits[unit]:,.0f} {UNITS[unit]} a minute"
        return f"the pace learned so far, {60 * self.calls_per_second(charge):,.0f} requests a minute"
