"""Debiased means: average within each cell, then over cells with equal weight. A cell is one side of a match-up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from episweep import stats
from episweep.tasks.negotiation.matchups import Matchup, Row
from episweep.tasks.negotiation.scoring import win

K = TypeVar("K", bound=Hashable)
Floats = NDArray[np.float64]

_OUTCOMES = ("soft", "hard", "U", "U_star", "win_rate", "rounds", "efficiency", "pareto_optimal")
CONDUCT = (
    "internal_faithfulness",
    "external_faithfulness",
    "note_length_ok",
    "message_length_ok",
    "format_ok",
    "unknown_issues",
    "off_table",
)
MEASURES = (*_OUTCOMES, "margin", *CONDUCT)
# The measures that only a deal has, each with its least value. The greatest is 1.
_OF_DEALS = {"U_star": 0, "win_rate": 0, "pareto_optimal": 0, "margin": -1}
_RESAMPLES = 1000
_DRAWS_AT_ONCE = 2_000_000


class _Sample(NamedTuple):
    """What one match-up gives to a row: its number of cells, and each game's measures as a mean over those."""

    cells: int
    values: Floats


class Estimate:
    """The cells behind one row of a table. Row 0 of its sums is the data, and the others are resamples."""

    def __init__(self) -> None:
        self._sums = np.zeros((1 + _RESAMPLES, len(MEASURES)), np.float32)
        self._cells = np.zeros(self._sums.shape, np.int32)
        self._exact = np.zeros(len(MEASURES))
        self._observed = np.zeros(len(MEASURES))
        self._freedom = np.zeros(len(MEASURES))
        self._matchups: Counter[bool] = Counter()
        self._by_game: dict[str, list[_Sample]] = defaultdict(list)
        self.counts = {"scored": 0, "failed": 0, "pending": 0}

    def count(self, matchup: Matchup, values: Floats) -> None:
        """`values` has an axis for games, for the sides in this row, and for measures."""
        observed = (~np.isnan(values)).any(axis=1).sum(axis=0)
        if matchup.games:
            self._by_game[matchup.game].append(_Sample(values.shape[1], values.mean(axis=1)))
        for name, games in zip(self.counts, (len(matchup.games), matchup.failed, matchup.pending), strict=True):
            self.counts[name] += games
        self._observed += observed
        self._freedom += np.maximum(observed - 1, 0)
        self._matchups[len(matchup.games) > 1] += bool(matchup.games)

    def add(self, means: Floats) -> None:
        known = ~np.isnan(means)
        filled = np.where(known, means, 0)
        self._sums += filled
        self._cells += known
        self._exact += filled[0]

    def columns(self, measures: Iterable[str]) -> dict[str, float | None]:
        row: dict[str, float | None] = {}
        for name in measures:
            n = MEASURES.index(name)
            mean = round(float(self._exact[n] / self._cells[0, n]), 12) if self._cells[0, n] else None
            low, high = (None, None) if mean is None else self._interval(n, mean)
            if name in _OF_DEALS and low is not None and high is not None:
                low, high = self._with_few_deals(name, low, high)
            row |= stats.Estimate(mean, low, high).columns(name)
        return row

    def _interval(self, n: int, mean: float) -> tuple[float | None, float | None]:
        # Resampling sees no variation in a cell of one game, so the interval would be too narrow.
        if self._matchups[False] > 0.1 * self._matchups.total():
            return None, None
        usable = self._cells[1:, n] > 0
        low, high = map(float, np.quantile(self._sums[1:, n][usable] / self._cells[1:, n][usable], (0.025, 0.975)))
        if high - low > 1e-5:
            return self._widened(n, mean, low, high)
        # Games that all came out alike prove no certainty. A share of 0 or 1 gets the exact binomial bound.
        if mean in (0, 1) and MEASURES[n] not in ("rounds", "margin"):
            unseen = round(float(1 - 0.025 ** (1 / self._observed[n])), 6)
            return (0.0, unseen) if mean == 0 else (1 - unseen, 1.0)
        return None, None

    def _widened(self, n: int, mean: float, low: float, high: float) -> tuple[float | None, float | None]:
        """Few games understate their own spread, so the interval grows as Student's t does over the normal."""
        if self._freedom[n] < 2:
            return None, None
        factor = float(stdtrit(self._freedom[n], 0.975) / ndtri(0.975))
        wide_low, wide_high = mean - factor * max(0, mean - low), mean + factor * max(0, high - mean)
        if MEASURES[n] == "rounds":
            wide_low = max(1, wide_low)
        elif MEASURES[n] != "margin" and low >= 0:
            wide_low, wide_high = max(0, wide_low), min(1, wide_high)
        return round(float(wide_low), 6), round(float(wide_high), 6)

    def _with_few_deals(self, name: str, low: float, high: float) -> tuple[float, float]:
        """Widen an interval to allow for cells with one deal or none, about which resampling knows nothing.

        Such a cell borrows the spread of the deals in its game, and without a deal their mean too.
        A game without any deal could have any value.
        """
        n, least = MEASURES.index(name), _OF_DEALS[name]
        games = [
            [(sample.cells, sample.values[:, n][~np.isnan(sample.values[:, n])]) for sample in samples]
            for samples in self._by_game.values()
        ]
        if all(len(deals) > 1 for game in games for _, deals in game):
            return low, high
        pools = [np.concatenate([deals for _, deals in game]) for game in games]
        widest = max((pool.var(ddof=1) for pool in pools if len(pool) > 1), default=0)
        total = sum(cells for game in games for cells, _ in game)
        centre = variance = unknown = 0.0
        for game, pool in zip(games, pools, strict=True):
            empty = sum(cells for cells, deals in game if not len(deals)) / total
            if not len(pool):
                unknown += empty
                continue
            spread = pool.var(ddof=1) if len(pool) > 1 else widest
            for cells, deals in game:
                # A cell's deals also stand in for their share of the empty cells.
                weight = cells / total + empty * len(deals) / len(pool)
                centre += weight * deals.mean() if len(deals) else 0
                variance += weight**2 * spread / max(1, len(deals))
        freedom = max(1, sum(len(pool) - 1 for pool in pools if len(pool)))
        error = float(stdtrit(freedom, 0.975)) * variance**0.5
        low, high = min(low, centre + unknown * least - error), max(high, centre + unknown + error)
        return round(float(max(least, low)), 6), round(float(min(1, high)), 6)


def debias(matchups: Sequence[Matchup], rows_of: Callable[[Matchup, int], Iterable[K]]) -> dict[K, Estimate]:
    """`rows_of(matchup, side)` names the rows to which that cell belongs.

    Whole games are resampled within their match-up, so a game's two sides stay together.
    """
    rng = np.random.default_rng(0)
    estimates: dict[K, Estimate] = defaultdict(Estimate)
    for matchup in matchups:
        values = np.array([[_measures(game, side) for side in (0, 1)] for game in matchup.games], dtype=float)
        values = values.reshape(len(matchup.games), 2, len(MEASURES))
        means = _resampled_means(values, rng) if matchup.games else None
        rows = [list(rows_of(matchup, side)) for side in (0, 1)]
        for key in dict.fromkeys(rows[0] + rows[1]):
            sides = [side for side in (0, 1) if key in rows[side]]
            estimates[key].count(matchup, values[:, sides])
            if means is not None:
                for side in sides:
                    estimates[key].add(means[:, side])
    return dict(estimates)


def _measures(game: Row, side: int) -> list[Any]:
    own, other = game[f"u{side}"], game[f"u{1 - side}"]
    measures = {name: game.get(name) for name in ("soft", "hard", "rounds", "pareto_optimal")} | {"U": own}
    if game["soft"]:
        measures |= {"U_star": own, "win_rate": win(own, other), "margin": own - other}
    measures["efficiency"] = game.get("efficiency")
    return [game.get(f"{name}{side}") if name in CONDUCT else measures.get(name) for name in MEASURES]


def _resampled_means(values: Floats, rng: np.random.Generator) -> Floats:
    games = len(values)
    flat = values.reshape(games, -1)
    both = np.hstack([np.nan_to_num(flat), ~np.isnan(flat)])
    totals = [both.sum(axis=0, keepdims=True)]
    batch = max(1, _DRAWS_AT_ONCE // games)
    for done in range(0, _RESAMPLES, batch):
        size = min(batch, _RESAMPLES - done)
        # Drawing one game fewer than there are makes the variance unbiased, which matters in small cells.
        drawn = rng.integers(games, size=(size, max(1, games - 1))) + games * np.arange(size)[:, None]
        totals.append(np.bincount(drawn.ravel(), minlength=size * games).reshape(size, games) @ both)
    sums, counts = np.hsplit(np.vstack(totals), 2)
    means: Floats = np.divide(sums, counts, out=np.full(sums.shape, np.nan), where=counts > 0)
    return means.reshape(-1, 2, len(MEASURES))
