import numpy as np
import pytest

from episweep.precision import decide
from support.stopping_rule import SKEWED, rate, scores, simulate

COIN = np.random.default_rng(1).random(2000) < 0.5


@pytest.mark.parametrize(("chance", "most_seeds"), [(0.0015, 130), (0.02, 130), (0.5, 395), (0.98, 130)])
def test_final_intervals_of_rates_hold_the_truth_after_few_rounds(chance, most_seeds):
    coverage, seeds, rounds = simulate(rate(chance), 0.05, trials=400)
    assert coverage >= 0.93 and seeds <= most_seeds and rounds <= 5


@pytest.mark.parametrize("name", SKEWED)
@pytest.mark.parametrize("trials", [300, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_final_intervals_of_skewed_scores_hold_the_truth(name, trials):
    # A short simulation has a standard error of 1.3 points.
    assert simulate(SKEWED[name], 0.5, trials)[0] >= (0.93 if trials > 1000 else 0.91)


def test_no_cell_stops_before_thirty_seeds_with_a_value():
    assert decide([scores(COIN)], 0.4)[0] == 30
    assert decide([scores(np.where(np.arange(2000) % 4, np.nan, COIN))], 0.4)[0] in range(117, 130)


def test_a_rate_that_has_never_happened_is_not_taken_for_certain():
    count, [look] = decide([scores(np.zeros(500))], 0.01)
    assert count == 381 and look.interval == pytest.approx((0, 0.01), abs=1e-4)


@pytest.mark.parametrize(("value", "half_width"), [(7, 0.05), (0, 0.2), (0, 5)])
def test_a_score_that_never_varies_stops_at_eighty_seeds(value, half_width):
    assert decide([scores(np.full(500, value))], half_width)[0] == 80


def test_results_beyond_a_checkpoint_do_not_move_it():
    final, _ = decide([scores(COIN)], 0.05)
    asked = {decide([scores(COIN, ended)], 0.05)[0] for ended in range(final)}
    assert len(asked) <= 4 and max(asked) == final


def test_a_group_waits_for_its_slowest_and_follows_its_noisiest():
    quiet = scores(np.zeros(2000))
    assert decide([quiet, scores(COIN, ended=29)], 0.05) == (30, None)
    assert decide([quiet, scores(COIN)], 0.05)[0] == decide([scores(COIN)], 0.05)[0]


def test_seeds_that_were_begun_are_kept():
    assert decide([scores(COIN)], 0.2, begun=500)[0] == 500


def test_huge_values_take_every_seed():
    count, [look] = decide([scores(COIN * 1e300)], 1)
    assert count == 2000 and not look.is_enough
