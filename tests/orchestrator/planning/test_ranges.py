import numpy as np
import pytest

from episweep.planning.ranges import Measured, exactly, extrapolate

COSTS = {
    "even": lambda rng, shape: rng.uniform(1, 2, shape),
    "turns squared": lambda rng, shape: rng.integers(1, 20, shape) ** 2.0,
    "lognormal": lambda rng, shape: rng.lognormal(0, 1, shape),
    "fixed by the seed": lambda rng, shape: np.tile(rng.exponential(1, shape[1]), (shape[0], 1)),
}


def pilot_of(costs, seeds):
    todo = exactly(costs.shape[1] - seeds)
    return [Measured(cell[:seeds].tolist(), range(seeds), [None] * seeds, todo) for cell in costs]


@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize("shape", [(1, 20), (4, 100), (10, 400)])
def test_a_five_percent_pilot_gives_a_range_that_holds_the_rest(kind, shape):
    rng, seeds, held = np.random.default_rng(0), shape[1] // 20, 0
    for _ in range(200):
        found = extrapolate(pilot_of(costs := COSTS[kind](rng, shape), seeds))
        held += found.low <= costs[:, seeds:].sum() <= found.high
    # One seed shows no spread, and its range of a tenth to ten times cannot hold costs that vary 400-fold.
    assert held >= (0.95 if seeds > 1 else 0.8) * 200


def test_the_range_narrows_as_the_pilot_grows_but_never_closes():
    ranges = [extrapolate(pilot_of(np.ones((3, 2000)), seeds)) for seeds in (2, 10, 100)]
    few, some, many = (found.high / found.low for found in ranges)
    assert few > some > many > 1 and many < 1.03


def test_one_seed_of_many_cases_is_judged_by_its_cases():
    costs = np.random.default_rng(0).uniform(1, 2, 100).tolist()
    same, other = (
        extrapolate([Measured(costs, [0] * 100, range(100), exactly(1900), new, True)]) for new in (False, True)
    )
    assert other.low < same.low < 1.5 * 1900 < same.high < min(other.high, 1.2 * same.low)
