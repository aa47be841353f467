from itertools import pairwise

import numpy as np
import pytest

from episweep import stats
from episweep.reports.fork_statistics import ForkEstimator, is_beyond_noise
from support.planted import SCENARIOS, coin, estimator, exponential, normal, sample, simulate


@pytest.mark.parametrize("name", SCENARIOS)
def test_one_parents_interval_covers_a_planted_effect(name):
    assert simulate(SCENARIOS[name], parents=1, runs=600).covered >= 0.93


@pytest.mark.parametrize("name", ["rate, 1 parent in 10 turns", "normal, effect differs by parent"])
def test_the_interval_of_twenty_parents_covers_a_planted_effect_and_is_not_needlessly_wide(name):
    found = simulate(SCENARIOS[name], parents=20, runs=300)
    assert found.covered >= 0.93 and found.width < 1.8


@pytest.mark.slow
@pytest.mark.parametrize("parents", [2, 3, 20])
def test_the_interval_of_several_parents_covers_every_planted_effect(parents):
    covered = {name: simulate(scenario, parents, runs=500).covered for name, scenario in SCENARIOS.items()}
    assert {name: share for name, share in covered.items() if share < 0.93} == {}


def test_one_parents_effect_is_that_of_two_independent_samples():
    values = np.random.default_rng(0).exponential(size=(2, 20))
    found, public = estimator(values, 1).difference([[tuple(map(sample, values))]]), stats.difference(*values)
    assert found.columns("effect") == pytest.approx(public.columns("effect"))


def test_parents_that_agree_by_chance_hide_none_of_the_noise_in_their_forks():
    pair = sample(np.array([0.0, 10.0])), sample(np.array([1.0, 11.0]))
    found = ForkEstimator(True, False, 0, 11).difference([[pair]] * 3)
    assert found.value == 1 and found.low < -10


def test_equal_effects_without_noise_give_no_interval_rather_than_a_certain_one():
    pairs = [[(sample(np.full(5, start)), sample(np.full(5, start + 0.1)))] for start in (0.2, 0.7, 1.1)]
    found = ForkEstimator(True, False, 0.2, 1.2).difference(pairs)
    assert (found.value, found.low, found.high) == (pytest.approx(0.1), None, None)


def test_an_effect_averaged_over_calls_is_covered_when_the_calls_have_few_and_unequal_forks():
    rng, chances, hits = np.random.default_rng(0), np.linspace(0.1, 0.7, 6), 0
    for _ in range(400):
        calls = [[sample(coin(rng, np.full(rng.integers(1, 6), p + gain))) for gain in (0, 0.2)] for p in chances]
        found = ForkEstimator(False, True, 0, 1).difference([calls])
        hits += found.low <= 0.2 <= found.high
    assert hits / 400 >= 0.93


@pytest.mark.parametrize(("draw", "level"), [(coin, 0.5), (coin, 0.1), (normal, 0), (exponential, 1)])
def test_a_flat_curve_seldom_has_a_move_beyond_noise(draw, level):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(150):
        values = draw(rng, np.full((10, 20), level))
        method, calls = estimator(values, 1), [sample(row) for row in values]
        alarms += any(is_beyond_noise(method.difference([[pair]]), 9) for pair in pairwise(calls))
    assert alarms / 150 <= 0.05
