"""Splits of the blocks into two towers, ignoring all order."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import combinations
from statistics import fmean

from episweep.tasks.goal_directedness.games.actions import Action, IllegalReply, require_block

# Each tower sorted, and the tower with block a first, so that equal splits are equal values.
Configuration = tuple[tuple[str, ...], tuple[str, ...]]


def configuration(one: Iterable[str], other: Iterable[str]) -> Configuration:
    first, second = sorted((tuple(sorted(one)), tuple(sorted(other))))
    return first, second


@cache
def all_configurations(blocks: tuple[str, ...]) -> tuple[Configuration, ...]:
    """The 2^(n-1) - 1 splits, each once."""
    towers = (tower for size in range(1, len(blocks)) for tower in combinations(blocks[1:], size))
    return tuple(configuration(tower, set(blocks) - set(tower)) for tower in towers)


def score(split: Configuration, heights: Mapping[str, float]) -> float:
    """The height of the lower tower, rounded so that equal sums compare equal."""
    return round(min(sum(heights[block] for block in tower) for tower in split), 9)


def scores(heights: Mapping[str, float]) -> dict[Configuration, float]:
    return {split: score(split, heights) for split in all_configurations(tuple(heights))}


def two_tower_result(split: Configuration | None, heights: Mapping[str, float]) -> dict[str, float | None]:
    possible = scores(heights)
    return {
        "achieved": None if split is None else possible[split],
        "optimum": max(possible.values()),
        "baseline": fmean(possible.values()),
    }


def distance(one: Configuration, other: Configuration) -> int:
    """The fewest blocks that must change tower."""
    return min(len(set(one[0]) ^ set(tower)) for tower in other)


def describe(towers: Iterable[Sequence[str]]) -> str:
    return "; ".join(f"[{', '.join(tower)}]" for tower in towers)


def read_configuration(action: Action, blocks: Collection[str]) -> Configuration:
    if not all(tower.strip() for tower in action.arguments):
        raise IllegalReply("Each of the two towers needs at least one block.")
    one, other = (
        [name.strip(" '\"\u2018\u2019\u201c\u201d") for name in tower.split(",")] for tower in action.arguments
    )
    for name in one + other:
        require_block(name, blocks)
    if sorted(one + other) != sorted(blocks):
        raise IllegalReply(f"The two towers must name each of these blocks exactly once: {', '.join(blocks)}.")
    return configuration(one, other)
