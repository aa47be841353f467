"""Sets of seeds as sorted, disjoint, half-open spans, so that a million seeds cost two numbers."""

from collections.abc import Iterable, Iterator
from itertools import chain, starmap

Seeds = tuple[tuple[int, int], ...]


def union(*sets: Iterable[tuple[int, int]]) -> Seeds:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(chain(*sets)):
        if merged and low <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        elif low < high:
            merged.append((low, high))
    return tuple(merged)


def of(values: Iterable[int]) -> Seeds:
    if isinstance(values, range) and values.step == 1:
        return union([(values.start, values.stop)])
    return union((value, value + 1) for value in values)


def minus(seeds: Seeds, removed: Seeds) -> Seeds:
    if not removed:
        return seeds
    left, at = [], 0
    for low, high in seeds:
        while at < len(removed) and removed[at][0] < high:
            if low < removed[at][0]:
                left.append((low, removed[at][0]))
            low = max(low, removed[at][1])
            if low > high:
                break
            at += 1
        if low < high:
            left.append((low, high))
    return tuple(left)


def both(seeds: Seeds, others: Seeds) -> Seeds:
    return minus(seeds, minus(seeds, others))


def below(seeds: Seeds, limit: int) -> Seeds:
    return tuple((low, min(high, limit)) for low, high in seeds if low < limit)


def first(seeds: Seeds, number: int) -> Seeds:
    taken = []
    for low, high in seeds:
        if number > 0:
            taken.append((low, min(high, low + number)))
            number -= high - low
    return tuple(taken)


def count(seeds: Seeds) -> int:
    return sum(high - low for low, high in seeds)


def each(seeds: Seeds) -> Iterator[int]:
    return chain.from_iterable(starmap(range, seeds))
