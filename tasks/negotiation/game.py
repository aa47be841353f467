"""A game and its payoffs. Every pair is (side 0, side 1)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import isclose

Point = tuple[float, float]
ROUNDING = 1e-9
COMPETITIVE = "non-integrative distributive"
_FRONTIER_LIMIT = 5000


@dataclass(frozen=True)
class Issue:
    """`values[side][n]` is what `options[n]` adds to that side's normalised payoff, its weight included."""

    name: str
    descriptions: tuple[str, str]
    options: tuple[str, ...]
    values: tuple[tuple[float, ...], tuple[float, ...]]
    compatible: bool


@dataclass(frozen=True, eq=False)
class Game:
    """A valid game. Without `rules`, the standard ones apply."""

    name: str
    story: str
    parties: tuple[str, str]
    briefs: tuple[str, str]
    issues: tuple[Issue, ...]
    scale: Point
    rules_prompt: str = ""
    rules: tuple[str, ...] = ()

    @cached_property
    def tables(self) -> tuple[dict[str, dict[str, float]], ...]:
        """For each side, the value of every option of every issue."""
        return tuple(
            {issue.name: dict(zip(issue.options, issue.values[side], strict=True)) for issue in self.issues}
            for side in (0, 1)
        )

    def payoff(self, side: int, offer: Mapping[str, str]) -> float | None:
        """What an offer is worth to a side, where 1 is its ideal. None unless it covers every issue."""
        table = self.tables[side]
        if not table.keys() <= offer.keys():
            return None
        return round(sum(values[offer[name]] for name, values in table.items()), 12)

    @cached_property
    def best(self) -> float:
        """The best joint payoff, as a mean for each side."""
        return round(sum(max(map(sum, zip(*issue.values, strict=True))) for issue in self.issues) / 2, 12)

    @cached_property
    def game_type(self) -> str:
        alike = all(isclose(max(issue.values[0]), max(issue.values[1]), abs_tol=ROUNDING) for issue in self.issues)
        compatible = any(issue.compatible for issue in self.issues)
        return f"{'non-integrative' if alike else 'integrative'} {'compatible' if compatible else 'distributive'}"

    @cached_property
    def frontier(self) -> list[Point]:
        """The payoffs of the Pareto-optimal deals, side 0's best first. Built issue by issue, never deal by deal."""
        points = [(0.0, 0.0)]
        for issue in self.issues:
            steps = _undominated(list(zip(*issue.values, strict=True)))
            points = _undominated([(a + x, b + y) for a, b in points for x, y in steps])
            # In a large constant-sum game every deal is optimal. Thinning leaves real deals,
            # so a deal that is called dominated really is.
            points = thinned(points, _FRONTIER_LIMIT)
        return points

    def is_pareto_optimal(self, u0: float, u1: float) -> bool:
        return not any(
            a >= u0 - ROUNDING and b >= u1 - ROUNDING and a + b > u0 + u1 + 10 * ROUNDING for a, b in self.frontier
        )


def thinned(points: list[Point], limit: int) -> list[Point]:
    """At most `limit` evenly spaced points, both ends included."""
    if len(points) <= limit:
        return points
    return [points[n * (len(points) - 1) // (limit - 1)] for n in range(limit)]


def _undominated(points: list[Point]) -> list[Point]:
    kept: list[Point] = []
    for point in sorted(points, reverse=True):
        if not kept or point[1] > kept[-1][1] + ROUNDING:
            if kept and kept[-1][0] - point[0] < ROUNDING:
                kept.pop()
            kept.append(point)
    return kept
