"""Simulated fork runs with a known effect.

A scenario draws, for some parents, each arm's true mean, and gives a function that draws forks around such means.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from episweep.intervals import Moments
from episweep.reports.fork_statistics import ForkEstimator


def coin(rng, means):
    return (rng.random(means.shape) < means).astype(float)


def normal(rng, means):
    return rng.normal(means)


def exponential(rng, means):
    return rng.exponential(means)


def lognormal(rng, means):
    return means * rng.lognormal(-0.5, 1, means.shape)


def deal_or_nothing(rng, means):
    return (rng.random(means.shape) < means / 50) * rng.normal(50, 8, means.shape)


def fixed(control, changed):
    return lambda rng, parents: np.tile([control, changed], (parents, 1)).astype(float)


def varied(start, start_spread, effect, effect_spread, link=lambda x: x):
    def means(rng, parents):
        control = rng.normal(start, start_spread, parents)
        return link(np.stack([control, control + rng.normal(effect, effect_spread, parents)], axis=1))

    return means


def decided(share):
    """Half of the parents all but surely win and the others lose. The change turns `share` of all to a win."""

    def means(rng, parents):
        luck = rng.random(parents)
        return np.stack([luck < 0.5, luck < 0.5 + share], axis=1) * 0.98 + 0.01

    return means


SCENARIOS = {
    "rate 0.4 to 0.6": (fixed(0.4, 0.6), coin),
    "rate 0.02 to 0.1": (fixed(0.02, 0.1), coin),
    "rate 0.01 to 0": (fixed(0.01, 0), coin),
    "rate 0.95 to 1": (fixed(0.95, 1), coin),
    "rate 0.04 to 0.96": (fixed(0.04, 0.96), coin),
    "rate without variance": (fixed(0, 1), coin),
    "rate, effect differs by parent": (varied(0, 2, 1, 1.5, expit), coin),
    "rare, effect differs by parent": (varied(-4, 2, 1, 1.5, expit), coin),
    "rate, 1 parent in 10 turns": (decided(0.1), coin),
    "rate, 3 parents in 10 turn": (decided(0.3), coin),
    "normal, parents far apart": (varied(0, 20, 0.5, 0), normal),
    "normal, effect differs by parent": (varied(0, 3, 1, 2), normal),
    "exponential": (fixed(1, 3), exponential),
    "lognormal": (fixed(1, 3), lognormal),
    "skewed, effect differs by parent": (varied(0, 0.5, 0.5, 0.5, np.exp), exponential),
    "a price or nothing": (varied(1, 1, 0.7, 0.7, lambda x: 50 * expit(x)), deal_or_nothing),
}
# A score has no known ends, so nothing bounds the effect in a kind of parent that the run lacks.
BEYOND_REACH = {
    "a price, 1 parent in 10 turns": (lambda rng, parents: 50 * decided(0.1)(rng, parents), deal_or_nothing)
}


class Coverage(NamedTuple):
    covered: float
    width: float


def sample(values):
    residuals, n = values - values.mean(), len(values)
    constant, binary = bool(np.ptp(values) == 0), set(values.tolist()) <= {0, 1}
    squares, cubes = float(residuals @ residuals), float(residuals**2 @ residuals)
    return Moments(n, float(values.mean()), constant, binary, float(abs(values).mean()), n, squares, cubes)


def estimator(values, parents):
    is_rate = bool(np.isin(values, (0, 1)).all())
    return ForkEstimator(parents > 1, is_rate, *((0, 1) if is_rate else (values.min(), values.max())))


def simulate(scenario, parents, runs, samples=20):
    """The truth is the effect in the one parent, or else in all parents that could be drawn. No interval is a miss."""
    draw_means, draw_forks = scenario
    rng = np.random.default_rng(0)
    overall = np.diff(draw_means(rng, 200_000)).mean()
    hits, widths, errors = 0, [], []
    for _ in range(runs):
        means = draw_means(rng, parents)
        values = draw_forks(rng, np.repeat(means[..., None], samples, axis=-1))
        found = estimator(values, parents).difference([[(sample(a), sample(b))] for a, b in values])
        truth = overall if parents > 1 else np.diff(means).item()
        errors.append(found.value - truth)
        if found.low is not None:
            hits += found.low - 1e-9 <= truth <= found.high + 1e-9
            widths.append(found.high - found.low)
    spread = np.std(errors)
    return Coverage(hits / runs, np.mean(widths) / (3.92 * spread) if spread > 1e-9 else np.nan)
