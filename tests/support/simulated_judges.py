"""Simulates judges that err, to see how often the corrected interval holds the truth."""

import numpy as np

from episweep.intervals import Moments
from episweep.reports.agreement import corrected

LABELS = 100


def rate(truth, episodes, false_alarms=0.0):
    """The judge misses a fifth of the true cases."""

    def draw(rng):
        labels = rng.random(episodes) < truth
        return labels, rng.random(episodes) < np.where(labels, 0.8, false_alarms)

    return truth, draw


def rating(episodes):
    """On a scale from 1 to 10, the judge is generous, noisy and shy of the ends."""

    def draw(rng):
        labels = rng.integers(1, 11, episodes)
        return labels, np.round(0.7 * labels + rng.normal(3, 1, episodes))

    return 5.5, draw


def simulate(truth, draw, trials):
    """The share of intervals that hold the truth, and their median width."""
    rng, hits, widths = np.random.default_rng(0), 0, []
    for _ in range(trials):
        labels, judged = draw(rng)
        is_rate, labels, judged = labels.dtype == bool, labels.astype(float), judged.astype(float)
        count, residuals = len(judged), judged - judged.mean()
        sums = (residuals**2).sum(), (residuals**3).sum()
        everyone = Moments(count, judged.mean(), np.ptp(judged) == 0, is_rate, abs(judged).mean(), count, *sums)
        found = corrected(everyone, judged[:LABELS], labels[:LABELS], is_rate)
        hits += found.low <= truth <= found.high
        widths.append(found.high - found.low)
    return hits / trials, float(np.median(widths))
