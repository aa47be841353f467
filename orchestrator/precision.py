"""When a cell has had enough seeds.

The rule looks only at whole prefixes of seeds, at checkpoints that follow from the results before them. So the order
in which episodes end, a crash or another engine cannot change where a cell stops.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, sqrt

import numpy as np
from numpy.typing import NDArray

from episweep.intervals import Interval, Moments, mean_interval, rate_interval

MINIMUM = 30
# A rate has known ends. Any other score may hide a rare, far outcome: one of 1 in 20 shows by then 98% of the time.
_MINIMUM_FOR_SCORES = 80
# Cochran's rule: a mean is near enough to normal after this many values for each unit of squared skewness.
_PER_SKEW = 25
_MOST_FOR_SKEW = 400
_MOST_GROWTH = 4
_LEAST_GROWTH = 1.05


@dataclass(frozen=True)
class Scores:
    """One cell's values of the metric, summed for each seed with a scored episode. A seed has a value for each case.

    `places` has those seeds' places in the order of play, ascending. `ended` is how many seeds from the first have no
    episode left to play, and `bound` how many the cell may take.
    """

    places: NDArray[np.intp]
    counts: NDArray[np.float64]
    totals: NDArray[np.float64]
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    binary: NDArray[np.bool_]
    ended: int
    bound: int


@dataclass(frozen=True)
class Look:
    """What a prefix shows. `needed` is the length of prefix that it suggests; if it is enough, its own."""

    seeds: int
    needed: float
    sample: Moments | None
    interval: Interval = (None, None)

    @property
    def is_enough(self) -> bool:
        return self.needed <= self.seeds


def decide(group: Sequence[Scores], half_width: float, begun: int = 0) -> tuple[int, list[Look] | None]:
    """How many seeds the cells of a group should have now, and if they have them and stop there, what each shows.

    The first `begun` seeds are paid for in part, so the group does not stop short of them.
    """
    taken, bound = MINIMUM, max(cell.bound for cell in group)
    while all(cell.ended >= min(taken, cell.bound) for cell in group):
        looks = [look(cell, min(taken, cell.bound), half_width) for cell in group]
        needed = max((each.needed for each, cell in zip(looks, group, strict=True) if taken < cell.bound), default=0)
        if needed > taken:
            taken = min(ceil(min(max(needed, _LEAST_GROWTH * taken, taken + 10), _MOST_GROWTH * taken)), bound)
        elif taken < begun:
            taken = begun
        else:
            return min(taken, bound), looks
    return min(max(taken, begun), bound), None


def look(cell: Scores, seeds: int, half_width: float) -> Look:
    if not (scored := np.searchsorted(cell.places, seeds)):
        # More seeds would only buy more failures.
        return Look(seeds, seeds, None)
    if not len(has := np.flatnonzero(cell.counts[:scored])):
        return Look(seeds, inf, None)
    counts, totals = cell.counts[has], cell.totals[has]
    residuals = totals - counts * (mean := totals.sum() / counts.sum())
    with np.errstate(over="ignore", invalid="ignore"):
        squares, cubes = (float((residuals**power).sum()) for power in (2, 3))
    constant = bool(cell.lows[has].min() == cell.highs[has].max())
    is_rate = bool(cell.binary[has].all())
    sample = Moments(int(counts.sum()), float(mean), constant, is_rate, abs(float(mean)), len(counts), squares, cubes)
    needed = _needed(sample, half_width) * seeds / sample.clusters
    return Look(seeds, needed, sample, _interval(sample))


def _interval(sample: Moments) -> Interval:
    return rate_interval(sample) if sample.binary else mean_interval(sample)


def _needed(sample: Moments, half_width: float) -> float:
    """How many seeds with a value it takes, if further ones are like these."""
    if sample.clusters < MINIMUM:
        return MINIMUM
    # Nothing but zeros may be a rate, or the common value of some other score.
    least = max(sample.clusters, _MINIMUM_FOR_SCORES) if sample.constant else sample.clusters
    if not sample.binary:
        if sample.constant or not sample.squares:
            return _MINIMUM_FOR_SCORES
        if not abs(sample.cubes) < inf:
            return inf
        # A sample that has not yet met the long tail looks precise and is off-centre. Stopping whenever the interval
        # is narrow would pick exactly those, so wait for more seeds the more skewed the values may be.
        skewness = abs(sample.cubes) / sample.squares / sqrt(sample.squares) * sqrt(least) + 2 * sqrt(6 / least)
        least = max(least, _MINIMUM_FOR_SCORES, min(ceil(_PER_SKEW * skewness**2), _MOST_FOR_SKEW))

    def is_narrow(clusters: int) -> bool:
        times = clusters / sample.clusters
        grown = replace(sample, n=round(sample.n * times), clusters=clusters)
        low, high = _interval(replace(grown, squares=sample.squares * times, cubes=sample.cubes * times))
        return low is not None and high is not None and max(high - sample.mean, sample.mean - low) <= half_width

    return least + bisect_left(range(least, _MOST_GROWTH * least), True, key=is_narrow)
