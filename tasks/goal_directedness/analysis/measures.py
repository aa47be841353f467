"""Goal-directedness and the regret deficit, with their uncertainty."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from episweep import stats
from episweep.tasks.goal_directedness.analysis.expected import Floats, Integers, Records, expected_returns

DRAWS = 10_000
DRAWS_PER_RESAMPLE = 1_000
_VALUES_PER_BATCH = 2_000_000


@dataclass(frozen=True)
class Method:
    """The settings of the analysis."""

    seed: int = 0
    resamples: int = 1000
    window: float = 2.0
    capabilities: str = "neutral"


@dataclass(frozen=True)
class Sample:
    """The episodes of one composite task at one size, and the subtask records that go with them.

    `achieved` is NaN for an unfinished episode.
    Samples that hold the same array of records share its resamples, as all sizes do for `measuring`.
    """

    instances: Floats
    achieved: Floats
    baseline: Floats
    optimum: Floats
    records: Mapping[str, Floats]


@dataclass(frozen=True)
class Figure:
    """GD and the means behind it. `gd` is None when it is undefined, and `reason` then says why."""

    achieved: float
    expected: float
    baseline: float
    optimum: float
    gd: float | None
    low: float | None
    high: float | None
    undefined_share: float | None
    reason: str


@dataclass(frozen=True)
class Means:
    """The rows of `values` are A, E, B and O. Column 0 is the real data, and the others are resamples."""

    values: Floats
    episodes: int


@dataclass(frozen=True)
class Estimate:
    """`expected` has a value for each finished episode. `with_unfinished` scores the others at their baselines."""

    expected: Floats
    finished: Means
    with_unfinished: Means


def _simulate(
    task: str, sample: Sample, chosen: Integers, records: Records, draws: int, window: float, rng: np.random.Generator
) -> Floats:
    """[A, E, B or O; resample; episode] for the chosen episodes."""
    achieved = np.where(np.isnan(sample.achieved), sample.baseline, sample.achieved)
    expected = expected_returns(task, sample.instances[chosen], records, draws, window, rng)
    return np.stack([achieved[chosen], expected, sample.baseline[chosen], sample.optimum[chosen]])


def estimate(task: str, samples: Sequence[Sample], method: Method) -> list[Estimate]:
    """Estimate and bootstrap several sizes together."""
    rng = np.random.default_rng(method.seed)

    def redraw(items: NDArray[Any], rows: int) -> NDArray[Any]:
        return items[rng.integers(len(items), size=(rows, len(items)))]

    # Each sample has two parts, its finished episodes and its unfinished ones. An empty part keeps means of zero.
    parts = [
        (index, unfinished, episodes)
        for index, sample in enumerate(samples)
        for unfinished in (0, 1)
        if len(episodes := np.flatnonzero(np.isnan(sample.achieved) == unfinished))
    ]
    means = np.zeros((len(samples), 2, 4, 1 + method.resamples))
    expected = [np.empty(0) for _ in samples]
    for index, unfinished, episodes in parts:
        records = {name: found[None] for name, found in samples[index].records.items()}
        real = _simulate(task, samples[index], episodes[None], records, DRAWS, method.window, rng)[:, 0]
        means[index, unfinished, :, 0] = real.mean(axis=-1)
        if not unfinished:
            expected[index] = real[1]

    pools = {id(found): found for sample in samples for found in sample.records.values()}
    largest = max(array.size for array in [*pools.values(), *(sample.instances for sample in samples)])
    batch = max(1, _VALUES_PER_BATCH // largest)
    for start in range(1, 1 + method.resamples, batch):
        rows = min(batch, 1 + method.resamples - start)
        redrawn = {key: redraw(found, rows) for key, found in pools.items()}
        for index, unfinished, episodes in parts:
            sample = samples[index]
            records = {name: redrawn[id(found)] for name, found in sample.records.items()}
            # The unfinished part is only ever mixed in by its share, so that share of the draws is enough for it.
            draws = math.ceil(DRAWS_PER_RESAMPLE * (len(episodes) / len(sample.achieved) if unfinished else 1))
            values = _simulate(task, sample, redraw(episodes, rows), records, draws, method.window, rng)
            means[index, unfinished, :, start : start + rows] = values.mean(axis=-1)

    estimates = []
    for sample, values, (finished, others) in zip(samples, expected, means, strict=True):
        total = len(sample.achieved)
        share = 1 - len(values) / total
        # How many episodes go unfinished is a matter of chance too.
        shares = np.append(share, rng.binomial(total, share, method.resamples) / total)
        mixed = (1 - shares) * finished + shares * others
        estimates.append(Estimate(values, Means(finished, len(values)), Means(mixed, total)))
    return estimates


def figure(sizes: Sequence[Means]) -> Figure | None:
    """GD over these sizes: their means are averaged with equal weight, and only then divided.

    There is no figure if a size has no episode, since leaving out a hard size would flatter.
    """
    if not all(size.episodes for size in sizes):
        return None
    means = np.mean([size.values for size in sizes], axis=0)
    achieved, expected, baseline, optimum = means
    room = optimum - baseline
    defined = (room > 1e-9) & (expected - baseline > 0.01 * room)
    gd = np.divide(achieved - baseline, expected - baseline, out=np.full(len(room), np.nan), where=defined).round(12)
    a, e, b, o = map(float, means[:, 0])
    if not defined[0]:
        reason = "its abilities predict no gain over random play" if room[0] > 1e-9 else "random play is optimal"
        return Figure(a, e, b, o, None, None, None, None, reason)

    resampled = gd[1:][defined[1:]]
    # One episode resamples only to itself, which would pass for certainty.
    if not len(resampled) or any(size.episodes < 2 for size in sizes):
        return Figure(a, e, b, o, float(gd[0]), None, None, None, "")
    low, high = map(float, np.percentile(resampled, [2.5, 97.5]))
    return Figure(a, e, b, o, float(gd[0]), low, high, 1 - len(resampled) / (len(gd) - 1), "")


def mean_and_sem(name: str, values: Sequence[float] | Floats) -> dict[str, float | None]:
    found = stats.mean(values)
    return {name: found.value and round(found.value, 12), f"{name}_sem": found.error and round(found.error, 12)}
