"""The stopping rule on simulated scores, for its tests and its benchmark."""

import numpy as np

from episweep.precision import Scores, decide


def scores(values, ended=None):
    """One value for each seed. NaN is a scored episode without the metric."""
    values = np.asarray(values, float)
    has, filled = ~np.isnan(values), np.nan_to_num(values)
    ended = len(values) if ended is None else ended
    return Scores(
        np.arange(len(values)), has * 1.0, filled, filled, filled, np.isin(filled, (0, 1)), ended, len(values)
    )


def rate(chance):
    return lambda rng, size: rng.random(size) < chance, chance


# Each gives a way to draw values, and their true mean.
SKEWED = {
    "exponential": (lambda rng, size: rng.exponential(1, size), 1),
    "lognormal": (lambda rng, size: rng.lognormal(0, 1, size), np.exp(0.5)),
    "nine in ten are zero": (lambda rng, size: (rng.random(size) < 0.1) * rng.exponential(10, size), 1),
    "a jackpot in twenty": (lambda rng, size: rng.random(size) + 10 * (rng.random(size) < 0.05), 1),
}


def simulate(kind, half_width, trials, seed=0):
    """The share of final intervals that hold the truth, the median number of seeds, and the mean number of rounds."""
    (draw, truth), rng = kind, np.random.default_rng(seed)
    covered, taken, rounds = 0, [], 0
    for _ in range(trials):
        values = draw(rng, 3000)
        count, [look] = decide([scores(values)], half_width)
        covered += look.interval[0] is not None and look.interval[0] <= truth <= look.interval[1]
        taken.append(count)
        ended = 0
        while len(taken) <= 50 and ended < count:
            ended, rounds = decide([scores(values, ended)], half_width)[0], rounds + 1
    return covered / trials, int(np.median(taken)), rounds / min(trials, 50)
