"""This module gives ranges for the total of some quantity over episodes that are yet to be played."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp, log, sqrt
from statistics import fmean

# A few episodes that happen to be alike prove little, so one more is imagined that is this far from their mean.
_USUAL_SPREAD = 0.35
_WIDEST = log(10)


@dataclass(frozen=True)
class Range:
    """This gives the bounds of an uncertain quantity.

    `middle` is for comparing ranges, and is never shown: it would be taken for a promise.
    """

    low: float = 0.0
    middle: float = 0.0
    high: float = 0.0

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.middle + other.middle, self.high + other.high)

    def __mul__(self, other: "Range | float") -> "Range":
        other = other if isinstance(other, Range) else exactly(other)
        return Range(self.low * other.low, self.middle * other.middle, self.high * other.high)


def exactly(value: float) -> Range:
    return Range(value, value, value)


@dataclass(frozen=True)
class Measured:
    """This holds one cell's values in its ended episodes, their seeds and cases, and how many episodes are to come."""

    values: Sequence[float]
    seeds: Sequence[Hashable]
    cases: Sequence[Hashable]
    todo: Range
    has_new_seeds: bool = True
    has_new_cases: bool = False


def extrapolate(cells: Sequence[Measured]) -> Range:
    """A 99% range for the total of the episodes to come.

    Cells meet the same instances for the same seed or case, so their errors do not cancel. They are summed for each
    seed and for each case, and only those sums count as independent.
    """
    means = [fmean(cell.values) for cell in cells]
    total = sum((cell.todo * mean for cell, mean in zip(cells, means, strict=True)), Range())
    if not total.middle:
        return total
    by_seed: dict[Hashable, float] = defaultdict(float)
    by_case: dict[Hashable, float] = defaultdict(float)
    for cell, mean in zip(cells, means, strict=True):
        weight = cell.todo.middle / total.middle / len(cell.values)
        for value, seed, case in zip(cell.values, cell.seeds, cell.cases, strict=True):
            by_seed[seed] += weight * (value - mean)
            by_case[case] += weight * (value - mean)
    # Episodes to come vary too, which matters when they are few.
    future = sqrt(1 + sum(len(cell.values) for cell in cells) / sum(cell.todo.middle for cell in cells))
    width = _width(list(by_seed.values())) if len(by_seed) > 1 else _width(list(by_case.values()))
    if len(by_seed) == 1 and any(cell.has_new_seeds for cell in cells):
        width += _USUAL_SPREAD
    if len(by_seed) > 1 and any(cell.has_new_cases for cell in cells):
        width = sqrt(width**2 + _width(list(by_case.values())) ** 2)
    factor = exp(min(width * future, _WIDEST))
    return total * Range(1 / factor, 1, factor)


def _width(errors: Sequence[float]) -> float:
    """Half the interval's width on a log scale, which suits costs: they are positive and skewed."""
    from scipy.special import stdtrit

    count = len(errors)
    variance = (count**2 * sum(error**2 for error in errors) + _USUAL_SPREAD**2) / count**2
    return float(stdtrit(count, 0.995)) * sqrt(variance)


def bracket(means: Sequence[float], below: float, above: float) -> Range:
    """From the least of several stand-ins to the most, widened by these factors for being only stand-ins."""
    low, high = min(means), max(means)
    return Range(low / below, sqrt(low * high) or fmean(means), high * above)
