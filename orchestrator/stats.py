"""This module gives studies and users the 95% intervals of Episweep's reports.

Each function returns an `Estimate`. None and NaN are missing values, and are left out. Other bad input raises
`ValueError`. NumPy loads on first use, because workers import this module with any task whose report uses it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from episweep import intervals
from episweep.intervals import Interval, Moments

__all__ = ["Estimate", "bootstrap", "difference", "from_error", "mean", "rate"]

_Labels = Iterable[Hashable] | None
_RESAMPLES = 2000
_DRAWS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Estimate:
    """This holds a figure, the ends of its 95% interval, its standard error, and the number of values behind it.

    Whatever the values cannot tell is None.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None
    error: float | None = None
    n: int | None = None

    def columns(self, name: str) -> dict[str, float | None]:
        """The columns `name`, `name_low` and `name_high`, which a `Table` or `Chart` shows as one figure."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean(values: Iterable[Any], *, clusters: _Labels = None, seeds: _Labels = None) -> Estimate:
    """The mean, with Student's interval corrected for skew.

    Values with the same label in `clusters`, such as a case's id, count as one unit. `seeds` are labels that cut
    across the clusters, for when every case was played with the same seeds.
    """
    return _estimate(_moments(_numbers("values", values), clusters, seeds), intervals.mean_interval)


def rate(values: Iterable[Any], *, clusters: _Labels = None, seeds: _Labels = None) -> Estimate:
    """The share of values that are 1 or True, with Wilson's interval. `clusters` and `seeds` are as in `mean`."""
    numbers = _numbers("values", values)
    if others := [number for number in numbers if number not in (None, 0, 1)]:
        raise ValueError(f"A rate takes only 0, 1, False and True, not {others[0]}. For other numbers use stats.mean.")
    return _estimate(_moments(numbers, clusters, seeds), intervals.rate_interval)


def difference(
    a: Iterable[Any], b: Iterable[Any], *, paired: bool = False, clusters: _Labels = None, seeds: _Labels = None
) -> Estimate:
    """The mean of `b` less the mean of `a`. If both hold only 0 and 1, they are taken as rates.

    With `paired`, the two values at one position belong together, and `clusters` and `seeds` label the pairs.
    """
    first, second = _numbers("a", a), _numbers("b", b)
    known = {number for number in first + second if number is not None}
    rates = known <= {0, 1}
    if paired:
        if len(first) != len(second):
            raise ValueError(f"Paired values need one length, but a has {len(first)} and b has {len(second)}.")
        gaps = [None if x is None or y is None else y - x for x, y in zip(first, second, strict=True)]
        interval = intervals.rate_difference_interval if rates else intervals.mean_interval
        return _estimate(_moments(gaps, clusters, seeds), interval)
    if clusters is not None or seeds is not None:
        raise ValueError("clusters and seeds label pairs. Pass paired=True, or pass one mean for each cluster.")
    one, other = _moments(first), _moments(second)
    if one is None or other is None:
        return Estimate(n=sum(sample.n for sample in (one, other) if sample))
    low, high = intervals.unpaired_interval(one, other, *((0, 1) if rates else (min(known), max(known))))
    error = math.sqrt(one.variance + other.variance) if min(one.n, other.n) > 1 else None
    return Estimate(other.mean - one.mean, low, high, error, one.n + other.n)


def bootstrap(rows: Iterable[Iterable[Any]], statistic: Callable[[Any], Any], *, clusters: _Labels = None) -> Estimate:
    """Any figure that follows from column totals, such as a ratio, with a percentile interval that resamples clusters.

    `statistic` gets an array with one row of totals for each resample, and returns one figure for each row.
    """
    import numpy as np

    table = [_numbers("each row", row) for row in _listed("rows", rows)]
    if len(widths := sorted({len(row) for row in table})) > 1:
        raise ValueError(f"All rows need one length, but some have {widths[0]} values and some {widths[-1]}.")
    labels = _labels("clusters", clusters, len(table))
    kept = [index for index, row in enumerate(table) if None not in row]
    if not kept:
        return Estimate(n=0)
    # In order of their labels, so that the order of the rows does not change what is drawn.
    units = sorted(dict.fromkeys(labels[index] for index in kept), key=str)
    places = {unit: place for place, unit in enumerate(units)}
    totals = np.zeros((len(units), widths[0]))
    np.add.at(totals, [places[labels[index]] for index in kept], np.array([table[index] for index in kept], float))

    def figures(sums: Any) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            found = np.asarray(statistic(sums), float)
        if found.shape != sums.shape[:1]:
            raise ValueError("statistic must return one figure for each row of totals, as in t[:, 0] / t[:, 1].")
        return found

    rng, chances = np.random.default_rng(0), np.full(len(units), 1 / len(units))
    batch = max(1, _DRAWS_AT_ONCE // len(units))
    sizes = [min(batch, _RESAMPLES - done) for done in range(0, _RESAMPLES, batch)]
    spread = figures(np.vstack([rng.multinomial(len(units), chances, size) @ totals for size in sizes]))
    value, spread = float(figures(totals.sum(0, keepdims=True))[0]), spread[np.isfinite(spread)]
    if not math.isfinite(value):
        return Estimate(n=len(kept))
    low, high = map(float, np.percentile(spread, [2.5, 97.5])) if len(spread) else (value, value)
    # Resampling clusters that all agree shows no spread, which is not the same as certainty.
    if math.isclose(low, high, rel_tol=1e-12, abs_tol=1e-12):
        return Estimate(value, n=len(kept))
    return Estimate(value, low, high, float(spread.std()), len(kept))


def from_error(value: float, error: float, *, freedom: float = math.inf) -> Estimate:
    """The interval of a figure whose standard error you know: normal, or Student's with these degrees of freedom."""
    if not (math.isfinite(value) and 0 <= error < math.inf and freedom > 0):
        raise ValueError(
            "Pass a finite value, a finite error of 0 or more, and freedom above 0, "
            f"not {value}, {error} and {freedom}."
        )
    half = intervals.quantile(freedom) * error
    return Estimate(float(value), float(value - half), float(value + half), float(error))


def _estimate(sample: Moments | None, interval: Callable[[Moments], Interval]) -> Estimate:
    if sample is None:
        return Estimate(n=0)
    low, high = interval(sample)
    return Estimate(sample.mean, low, high, math.sqrt(sample.variance) if sample.clusters > 1 else None, sample.n)


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable) or hasattr(items, "columns"):
        raise ValueError(f"Pass {name} as a list or an array, not as {type(items).__name__}.")
    # Arrow's and NumPy's own lists hold plain values, with None for a null or a masked one.
    convert = getattr(items, "to_pylist", None) or getattr(items, "tolist", None)
    return list(convert() if convert else items)


def _is_missing(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType" or (isinstance(item, float) and math.isnan(item))


def _numbers(name: str, items: Iterable[Any]) -> list[float | None]:
    numbers: list[float | None] = []
    for position, item in enumerate(_listed(name, items)):
        try:
            number = math.nan if _is_missing(item) else math.inf if isinstance(item, str | bytes) else float(item)
        except (TypeError, ValueError, OverflowError):
            number = math.inf
        if math.isinf(number):
            raise ValueError(
                f"Item {position} of {name} is {item!r:.60}. Pass a finite number, or None for a missing one."
            )
        numbers.append(None if math.isnan(number) else number)
    return numbers


def _labels(name: str, given: _Labels, count: int) -> list[Hashable]:
    """A value without a label is a group of its own."""
    labels = [None] * count if given is None else _listed(name, given)
    if len(labels) != count:
        raise ValueError(f"Pass one label in {name} for each value. There are {count} values and {len(labels)} labels.")
    for label in labels:
        if not isinstance(label, Hashable):
            raise ValueError(f"{name} holds {label!r:.60}. Label each value with a text, a number or a tuple.")
    return [(None, position) if _is_missing(label) else label for position, label in enumerate(labels)]


def _moments(numbers: Sequence[float | None], clusters: _Labels = None, seeds: _Labels = None) -> Moments | None:
    """The sums that `intervals.moments` has DuckDB compute."""
    if seeds is not None and clusters is None:
        raise ValueError("seeds cut across clusters. To group values by seed alone, pass the seeds as clusters.")
    by_cluster, by_seed = _labels("clusters", clusters, len(numbers)), _labels("seeds", seeds, len(numbers))
    known = {position: number for position, number in enumerate(numbers) if number is not None}
    if not known:
        return None
    values, count = known.values(), len(known)
    constant = min(values) == max(values)
    centre = min(values) if constant else sum(values) / count

    def residuals(labels: Sequence[Hashable]) -> list[float]:
        totals: dict[Hashable, float] = defaultdict(float)
        for position, value in known.items():
            totals[labels[position]] += value
        sizes = Counter(labels[position] for position in known)
        return [total - sizes[label] * centre for label, total in totals.items()]

    of_clusters, of_seeds = residuals(by_cluster), [] if seeds is None else residuals(by_seed)
    return Moments(
        n=count,
        mean=centre,
        constant=constant,
        binary=set(values) <= {0, 1},
        magnitude=sum(map(abs, values)) / count,
        clusters=len(of_clusters),
        squares=sum(r * r for r in of_clusters),
        cubes=sum(r * r * r for r in of_clusters),
        seeds=len(of_seeds),
        seed_squares=sum(r * r for r in of_seeds) * len(of_seeds) / max(len(of_seeds) - 1, 1),
        value_squares=sum((value - centre) * (value - centre) for value in values),
    )
