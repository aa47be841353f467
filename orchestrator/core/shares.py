"""Divides one quota among several runs by their demand. Each run works out the same division from what all say."""

import math
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from episweep.core.quota import UNITS, Charge, Quota, lowest

# A run says how it stands every `BEAT` seconds. One that has not done so for `_LEASE` sends nothing, and after
# `SILENCE` the others take its part.
BEAT, _LEASE, SILENCE = 0.2, 2.0, 3.0
# A run's use is averaged over about this many seconds.
_MEMORY = 2.0
# Calls come unevenly, so a run asks for twice what it uses, but for no more than this fraction of the quota on top.
_HEADROOM = 0.04
# So much of a quota is kept for a run that is idle, so that its next call need not wait.
_LEAST_DEMAND = 0.01
# A new run's demand is not known for this many seconds, so it gets an equal part.
_NEW = 1.0
_KINDS = len(UNITS) + 1
_OF_EACH_KIND = Meta(min_length=_KINDS, max_length=_KINDS)


class ShareNote(Struct, frozen=True):
    """What a run tells the others. Each list has an entry for each of `UNITS`, by the minute, and for calls in flight.

    `limits` are those of the whole quota, as far as this run knows them. `parts` are the fractions that it holds.
    If no limit is known, all runs divide the `pace` of the one that joined first, which learns from all their requests.
    """

    limits: Annotated[list[float | None], _OF_EACH_KIND]
    demand: Annotated[list[float], _OF_EACH_KIND]
    parts: Annotated[list[float], _OF_EACH_KIND]
    joined_at: float = math.inf  # on the machine's steady clock, which also tells the runs apart
    pace: float | None = None
    sent: int = 0
    refused: int = 0


class QuotaShare:
    """One run's place in a share. It never takes what another still holds, so a part changes hands in two beats."""

    def __init__(self, name: str, quota: Quota, max_in_flight: int | None) -> None:
        self.name, self.max_in_flight, self._quota = name, max_in_flight, quota
        self.runs = 1
        self._sent = 0
        self._last_notes: dict[float, ShareNote] = {}
        self._most_in_flight = math.inf
        self._taken, self._rates = [0.0] * len(UNITS), [0.0] * len(UNITS)
        self._divided_at = self._joined_at = self._valid_until = -math.inf

    def allows(self, now: float) -> bool:
        return now < self._valid_until and self._quota.in_flight < self._most_in_flight

    def take(self, charge: Charge) -> None:
        self._sent += 1
        self._taken = [taken + amount for taken, amount in zip(self._taken, charge, strict=True)]

    def divide(self, others: Sequence[ShareNote], waiting: int, typical: Charge, now: float) -> ShareNote:
        """Set this run's part, given the notes of the other live runs and how many of its own calls wait for quota."""
        self._overhear(others, now)
        self._average_use(now)
        quota, own = self._quota, [*self._quota.known, self.max_in_flight]
        heard = [lowest(other.limits[kind] for other in others) for kind in range(_KINDS)]
        limits = [lowest(pair) for pair in zip(own, heard, strict=True)]
        limits[:-1] = [limit or kept for limit, kept in zip(limits, quota.limits, strict=False)]
        first = min(others, key=lambda other: other.joined_at, default=None)
        pace = first.pace if first and first.joined_at < self._joined_at else None
        if quota.whole_pace and not any(limits[:-1]):
            limits[0] = 60 * (pace or quota.whole_pace)
        demand = self._demand(limits, waiting, typical, now)
        parts = []
        for kind, limit in enumerate(limits):
            wanted = [each[kind] / limit if limit else 1.0 for each in (demand, *(other.demand for other in others))]
            parts.append(max(0.0, min(fair_part(wanted), 1 - sum(other.parts[kind] for other in others))))
        if self.runs != len(others) + 1:
            self.runs = len(others) + 1
            quota.expect_change()
        quota.divide(heard[:-1], parts[:-1], pace, now)
        self._most_in_flight = math.inf
        if most := limits[-1]:
            self._most_in_flight = parts[-1] * most - 1e-6
            parts[-1] = max(parts[-1], (quota.in_flight - 1) / most)  # It cannot call back what it has sent.
        has_parts = all(part > 1e-6 for part, limit in zip(parts, limits, strict=True) if limit)
        self._valid_until = now + _LEASE if has_parts else -math.inf
        return ShareNote(own, demand, parts, self._joined_at, quota.whole_pace, self._sent, quota.refusals)

    def _overhear(self, others: Sequence[ShareNote], now: float) -> None:
        for other in others:
            if last := self._last_notes.get(other.joined_at):
                self._quota.overhear(other.sent - last.sent, other.refused - last.refused, now - 2 * BEAT, now)
        self._last_notes = {other.joined_at: other for other in others}

    def _average_use(self, now: float) -> None:
        if (seconds := now - self._divided_at) > SILENCE:
            self._joined_at = now
        elif seconds > 0:
            weight = 1 - math.exp(-seconds / _MEMORY)
            pairs = zip(self._rates, self._taken, strict=True)
            self._rates = [rate + weight * (taken / seconds - rate) for rate, taken in pairs]
        self._divided_at, self._taken = now, [0.0] * len(UNITS)

    def _demand(self, limits: Sequence[float | None], waiting: int, typical: Charge, now: float) -> list[float]:
        """What it has used of late and what would clear its line in a second, or else all that it can get."""
        demand = [
            60 * (rate + waiting * amount) + min(60 * rate, _HEADROOM * (limit or 0))
            for rate, amount, limit in zip(self._rates, typical, limits, strict=False)
        ]
        demand.append(self._quota.in_flight + waiting)
        if now < self._joined_at + _NEW:
            return [limit or 0.0 for limit in limits]
        # While the line is full, episodes are kept from starting, so it says nothing of how many more there are.
        if waiting >= 0.8 * self._quota.line_length(typical, self._most_in_flight):
            bounds = (limit / max(amount, 1) for limit, amount in zip(limits, typical, strict=False) if limit)
            calls = min(bounds, default=0.0)
            demand = [*map(max, demand, (calls * amount for amount in typical)), limits[-1] or 0.0]
        return demand


def fair_part(demands: Sequence[float]) -> float:
    """The first run's fraction. Those that want less than an equal part get all of it, and share what is left over."""
    demands = [max(demand, _LEAST_DEMAND) for demand in demands]
    left = 1.0
    for served, demand in enumerate(sorted(demands)):
        if demand >= (equal := left / (len(demands) - served)):
            return min(demands[0], equal)
        left -= demand
    return demands[0] + left / len(demands)
