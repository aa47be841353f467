"""95% intervals that resample whole clusters: all episodes of one case, or of one sentence or listing."""

from collections.abc import Callable, Sequence
from typing import Any

RESAMPLES = 2000
_Z = 1.959964

Array = Any
Estimate = dict[str, float | None]


def estimate(
    name: str, clusters: Sequence[str], rows: Sequence[Sequence[float]], statistic: Callable[[Array], Array]
) -> Estimate:
    """`statistic` maps column totals to a figure, for many resamples at once: (resamples, columns) -> (resamples,)."""
    import numpy as np  # Here, because workers import this module with the task.

    if not rows:
        return _named(name)
    value, spread = _resample(clusters, rows, statistic)
    if not np.isfinite(value):
        return _named(name)
    low, high = map(float, np.percentile(spread, [2.5, 97.5]))
    # Resampling clusters that all agree shows no spread, which is not the same as certainty.
    return _named(name, value, low, high) if high - low > 1e-12 else _named(name, value)


def _resample(
    clusters: Sequence[str], rows: Sequence[Sequence[float]], statistic: Callable[[Array], Array]
) -> tuple[float, Array]:
    import numpy as np

    names, index = np.unique(clusters, return_inverse=True)
    totals = np.zeros((len(names), len(rows[0])))
    np.add.at(totals, index, rows)
    draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, spread = statistic(totals.sum(0, keepdims=True))[0], statistic(draws @ totals)
    return float(value), spread[np.isfinite(spread)]


def _named(name: str, value: float | None = None, low: float | None = None, high: float | None = None) -> Estimate:
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def ratio(name: str, clusters: Sequence[str], parts: Sequence[float], wholes: Sequence[float]) -> Estimate:
    return estimate(name, clusters, list(zip(parts, wholes, strict=True)), lambda sums: sums[:, 0] / sums[:, 1])


def mean(name: str, clusters: Sequence[str], values: Sequence[float]) -> Estimate:
    return ratio(name, clusters, values, [1] * len(values))


def rate(name: str, clusters: Sequence[str], hits: Sequence[float]) -> Estimate:
    """A share, with Wilson's interval for as many independent episodes as would give the resampled spread.

    Percentiles would call a rate of 0 certain. Without any spread, each cluster counts as one episode.
    """
    if not hits:
        return _named(name)
    share, spread = _resample(clusters, [(hit, 1) for hit in hits], lambda sums: sums[:, 0] / sums[:, 1])
    variance = float(spread.var())
    size = min(len(hits), share * (1 - share) / variance) if variance > 1e-12 else len(set(clusters))
    weight = _Z**2 / size
    centre = (share + weight / 2) / (1 + weight)
    reach = (weight * share * (1 - share) + weight**2 / 4) ** 0.5 / (1 + weight)
    return _named(name, share, min(share, max(0.0, centre - reach)), max(share, min(1.0, centre + reach)))


def entropy(name: str, clusters: Sequence[str], counts: Sequence[Sequence[float]]) -> Estimate:
    import numpy as np

    def bits(sums: Array) -> Array:
        shares = sums / sums.sum(1, keepdims=True)
        return (shares * np.log2(1 / np.where(shares > 0, shares, 1))).sum(1)

    return estimate(name, clusters, counts, bits)


def f1_columns(gold: Sequence[str], predicted: Sequence[str | None], classes: Sequence[str]) -> list[list[int]]:
    """For each class, its true positives; then for each class, its occurrences on either side."""
    return [
        [int(truth == guess == name) for name in classes] + [(truth == name) + (guess == name) for name in classes]
        for truth, guess in zip(gold, predicted, strict=True)
    ]


def macro_f1(sums: Array) -> Array:
    """From the totals of `f1_columns`, over the classes that are present."""
    hits, occurrences = sums[:, : sums.shape[1] // 2], sums[:, sums.shape[1] // 2 :]
    return (2 * hits / occurrences.clip(min=1)).sum(1) / (occurrences > 0).sum(1)
