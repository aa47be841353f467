"""This module gives the means and differences of forks their 95% intervals.

A *sample* is the scored forks of one parent, call and arm. They are independent draws, but only given that parent.
So a run with one parent gets intervals over its forks, and a run with several gets intervals over its parents.
Every parent has the same weight, and so has every call within a parent.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, pow, sqrt
from statistics import fmean
from typing import Any

from episweep.intervals import Moments, mean_interval, quantile, reach, unpaired_interval
from episweep.stats import Estimate

CONTROL, CHANGED = "control", "changed"
# For each parent, a sample or a pair of samples for each of its calls.
Samples = Sequence[Sequence[Moments]]
Pairs = Sequence[Sequence[tuple[Moments, Moments]]]


@dataclass(frozen=True)
class ForkEstimator:
    """This computes one metric's figures. `least` and `most` are its range in the whole run, or 0 and 1 for a rate."""

    by_parent: bool
    is_rate: bool
    least: float
    most: float

    def columns(
        self, parents: Sequence[Sequence[Mapping[str, Moments]]], arms: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """Each arm's mean and their difference, and the counts behind them, from each parent's calls by arm.

        A call counts only where both arms have a value, so that the difference is that of the two means.
        Where there is no such call, each arm stands alone.
        """
        paired = [kept for calls in parents if (kept := [call for call in calls if len(call) == len(arms)])]
        figures: dict[str, Any] = {}
        counts = {"parents": len(paired or parents)} if self.by_parent else {}
        for arm in arms:
            own = [found for calls in paired or parents if (found := [call[arm] for call in calls if arm in call])]
            figures |= self.mean(own).columns(arm)
            counts[f"n_{arm}" if len(arms) > 1 else "n"] = sum(sample.n for calls in own for sample in calls)
        if len(arms) > 1:
            pairs = [[(call[CONTROL], call[CHANGED]) for call in calls] for calls in paired]
            figures |= self.difference(pairs).columns("difference")
        return figures, counts

    def mean(self, parents: Samples) -> Estimate:
        if not parents:
            return Estimate(n=0)
        if self.by_parent:
            means = [fmean(sample.mean for sample in calls) for calls in parents]
            return self._over_parents(means, _noise(parents), 0, 1)
        sample = self._pooled(parents[0])
        below, above = reach(sample, self.least, self.most)
        if sample.n < 2 or not 0 < below + above < inf:
            return Estimate(sample.mean, n=sample.n)
        return Estimate(sample.mean, sample.mean - below, sample.mean + above, n=sample.n)

    def difference(self, parents: Pairs) -> Estimate:
        """The second sample of each pair less the first. `n` counts the units: parents, or the smaller side's forks."""
        if not parents:
            return Estimate(n=0)
        first, second = ([[pair[side] for pair in calls] for calls in parents] for side in (0, 1))
        if not self.by_parent:
            a, b = self._pooled(first[0]), self._pooled(second[0])
            low, high = unpaired_interval(a, b, self.least, self.most)
            return Estimate(b.mean - a.mean, low, high, n=min(a.n, b.n))
        gaps = [fmean(b.mean - a.mean for a, b in calls) for calls in parents]
        # A rate can move only as far as its start leaves room. The fewer the parents, the less they show of that.
        starts, room = [fmean(a.mean for a in calls) for calls in first], min(2 * _unseen(len(parents)), 1)
        lowest, highest = -max(*starts, room), max(1 - min(starts), room)
        return self._over_parents(gaps, _noise(first) + _noise(second), lowest, highest)

    def change_to(self, outcome: float, sample: Moments) -> Estimate:
        """One parent's own outcome, which is known exactly, less the mean of its forks."""
        found = self.mean([[sample]])
        value, low, high = (None if end is None else outcome - end for end in (found.value, found.high, found.low))
        return Estimate(value, low, high, n=found.n)

    def _pooled(self, samples: Sequence[Moments]) -> Moments:
        """The samples as one, in which each has the same weight, at Kish's effective size."""
        if len(samples) == 1:
            return replace(samples[0], binary=self.is_rate)
        mean, size = fmean(s.mean for s in samples), round(len(samples) / fmean(1 / s.n for s in samples))
        shifted = [(sample, sample.mean - mean) for sample in samples]
        squares = size * fmean(s.squares / s.n + gap * gap for s, gap in shifted)
        cubes = size * sum((s.cubes + 3 * gap * s.squares) / s.n + gap * gap * gap for s, gap in shifted) / len(samples)
        constant = all(s.constant and s.mean == samples[0].mean for s in samples)
        return Moments(size, samples[0].mean if constant else mean, constant, self.is_rate, mean, size, squares, cubes)

    def _over_parents(self, values: Sequence[float], noise: float, lowest: float, highest: float) -> Estimate:
        """The mean of one value for each parent. For a rate, a parent's value could be `lowest` to `highest`."""
        count, mean = len(values), fmean(values)
        if count < 2:
            return Estimate(mean, n=count)
        residuals = [value - mean for value in values]
        # A few parents can agree by chance, more closely than the noise of their own forks allows.
        squares = max(sum(r * r for r in residuals), noise * count * (count - 1))
        # Rounding leaves equal differences a hair apart, which must not pass for a spread.
        constant = sqrt(squares / count) <= 1e-12 * max(abs(self.least), abs(self.most))
        sample = Moments(count, mean, constant, False, 0, count, squares, sum(r * r * r for r in residuals))
        # A handful of parents shows even less of its skew than twenty forks do.
        low, high = mean_interval(sample, skew_factor=3)
        if not self.is_rate:
            return Estimate(mean, low, high, n=count)
        # Often most parents are decided already, and a change turns a few around. The run may have none of those.
        unseen = _unseen(count)
        low = min(mean - unseen * (mean - lowest), mean if low is None else low)
        high = max(mean + unseen * (highest - mean), mean if high is None else high)
        return Estimate(mean, max(low, -1 if lowest < 0 else 0), min(high, 1), n=count)


def _unseen(parents: int) -> float:
    """The share of all parents that a kind can have, and still be missing from one run in twenty."""
    return 1 - pow(0.05, 1 / parents)


def _noise(parents: Samples) -> float:
    """The variance that the chance in the forks alone gives to the mean over parents."""
    variances = (
        sum(sample.squares / sample.n / max(sample.n - 1, 1) for sample in calls) / len(calls) ** 2 for calls in parents
    )
    return sum(variances) / len(parents) ** 2


def exact(value: float) -> Moments:
    """A parent's own outcome, as a sample without noise."""
    return Moments(1, value, True, value in (0, 1), abs(value), 1, 0, 0)


def is_beyond_noise(move: Estimate, looks: int) -> bool:
    """Whether a move's interval still leaves out 0 when it is widened, by Bonferroni's rule, for `looks` moves."""
    if move.value is None or move.low is None or move.high is None or not move.n:
        return False
    towards_zero = move.value - move.low if move.value > 0 else move.high - move.value
    return abs(move.value) > towards_zero * quantile(move.n - 1, looks) / quantile(move.n - 1)
