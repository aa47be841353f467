"""This module measures how well two raters agree, and corrects a judge's mean for its bias with a sample of labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import hypot, sqrt
from statistics import fmean, stdev

from episweep import stats
from episweep.intervals import Moments, quantile, rate_interval
from episweep.stats import Estimate

# How often each pair of answers occurs, the first rater's first.
Pairs = Mapping[tuple[str, str], int]


def agreement(pairs: Pairs) -> Estimate:
    """The share of equal answers."""
    count = sum(pairs.values())
    return _rate(sum(n for (first, second), n in pairs.items() if first == second) / count, count)


def _rate(rate: float, size: float) -> Estimate:
    """A rate among so many independent values, with Wilson's interval."""
    count = max(1, round(size))
    return Estimate(rate, *rate_interval(Moments(count, rate, False, True, rate, count, 0, 0)))


def kappa(pairs: Pairs) -> float | None:
    """Cohen's kappa. It is not defined if both raters always give one and the same answer."""
    firsts, seconds, count = Counter[str](), Counter[str](), sum(pairs.values())
    for (first, second), n in pairs.items():
        firsts[first] += n
        seconds[second] += n
    by_chance = count**2 - sum(n * seconds[answer] for answer, n in firsts.items())
    return 1 - count * sum(n for (a, b), n in pairs.items() if a != b) / by_chance if by_chance else None


def weighted_kappa(pairs: Pairs) -> float | None:
    """Cohen's kappa for numbers, where a disagreement weighs as its square."""
    if len({answer for pair in pairs for answer in pair}) == 1:
        return None
    firsts, seconds, weights = [float(a) for a, _ in pairs], [float(b) for _, b in pairs], list(pairs.values())
    means = fmean(firsts, weights), fmean(seconds, weights)
    spreads = [
        fmean([(x - mean) ** 2 for x in side], weights) for side, mean in zip((firsts, seconds), means, strict=True)
    ]
    observed = fmean([(a - b) ** 2 for a, b in zip(firsts, seconds, strict=True)], weights)
    return 1 - observed / (sum(spreads) + (means[0] - means[1]) ** 2)


def corrected(everyone: Moments, judged: Sequence[float], labels: Sequence[float], is_rate: bool) -> Estimate:
    """Prediction-powered inference: the judge's mean over `everyone`, plus its mean error on the labelled episodes.

    Those must be a random sample of everyone. Two errors are then independent: that of the mean which labels for
    everyone would give, and that of having only some. Each gets an interval that holds for rare events and skew, and
    their reaches are added in squares (Zou and Donner's method).
    """
    bias = stats.difference(judged, labels, paired=True)
    assert bias.value is not None
    value = everyone.mean + bias.value
    value = min(max(value, 0.0), 1.0) if is_rate else value
    unlabelled = sqrt(max(0, 1 - len(labels) / everyone.n))
    if bias.low is None or bias.high is None or everyone.clusters < 2:
        return Estimate(value, n=len(labels))
    if is_rate:
        whole = _rate(value, everyone.effective_size)
    else:
        whole = stats.from_error(value, stdev(labels) / sqrt(_effective_size(everyone)), freedom=len(labels) - 1)
    if whole.low is None or whole.high is None:
        return Estimate(value, n=len(labels))
    low = value - hypot(value - whole.low, unlabelled * (bias.value - bias.low))
    high = value + hypot(whole.high - value, unlabelled * (bias.high - bias.value))
    return Estimate(value, *((max(low, 0.0), min(high, 1.0)) if is_rate else (low, high)), n=len(labels))


def _effective_size(sample: Moments) -> float:
    """The number of independent values that would say as much as these, which may come in clusters."""
    if sample.constant or sample.clusters == sample.n or not sample.variance:
        return sample.clusters
    return min(sample.n, sample.value_squares / sample.n / sample.variance) * (quantile() / sample.t) ** 2
