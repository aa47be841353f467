import itertools
import random

import pytest

from episweep.tasks.negotiation.matchups import Matchup
from episweep.tasks.negotiation.report.cautions import deals_in_different_games, missing_cells
from episweep.tasks.negotiation.report.debias import debias
from episweep.tasks.negotiation.report.ratings import fit

TRUTH = {"a": 1200, "b": 1050, "c": 950, "d": 800}
DEAL_PAYS = (0.5, 0.9, 0.5, 0.65, 0.52, 0.55)


def matchup(starter, deals, players=("m", "m")):
    games = [{"soft": deal, "hard": False, "rounds": 1, "u0": 0.7 * deal, "u1": 0.3 * deal} for deal in deals]
    return Matchup("", "rent", players, starter, games)


def overall(*matchups):
    estimate = debias(matchups, lambda matchup, side: ["all"])["all"]
    return estimate.columns(["soft", "U", "U_star"]) | estimate.counts


def test_cells_have_equal_weight_however_many_games_they_hold():
    row = overall(matchup(0, [1, 1, 1, 0]), matchup(1, [0, 0]))
    assert (row["soft"], row["U"], row["U_star"], row["scored"]) == (0.375, 0.1875, 0.5, 6)


def test_no_deal_in_ten_games_is_not_reported_as_certain():
    row = overall(matchup(0, [0] * 5), matchup(1, [0] * 5))
    assert (row["soft"], row["soft_low"], row["soft_high"]) == (0, 0, pytest.approx(0.3085, abs=1e-4))
    assert row["U_star"] is None


def test_cells_of_one_game_give_no_interval():
    assert overall(matchup(0, [1]), matchup(1, [0]))["soft_low"] is None


@pytest.mark.slow
def test_debiased_intervals_cover_the_truth_about_as_often_as_they_claim():
    rng, covered = random.Random(0), 0
    for _ in range(200):
        row = overall(
            *(matchup(0, [rng.random() < p for _ in range(n)]) for p, n in [(0.2, 5), (0.5, 10), (0.8, 5)] * 2)
        )
        covered += row["soft_low"] <= 0.5 <= row["soft_high"]
    assert 0.9 <= covered / 200 <= 0.99


def rental_games(rng, chances, player="a", opponent="a"):
    """The six games at the shipped size, 120 in all. Whoever plays, a deal pays `DEAL_PAYS` on average."""
    seatings = dict.fromkeys([(player, opponent), (opponent, player)])

    def game(chance, mean):
        deal, gain, split = rng.random() < chance, rng.uniform(-0.08, 0.08) * (mean > 0.5), rng.uniform(-0.2, 0.2)
        split *= mean < 0.8
        return {"soft": deal, "u0": deal * (mean + gain + split), "u1": deal * (mean + gain - split)}

    return [
        Matchup("", f"game{n}", players, starter, [game(chance, mean) for _ in range(10 // len(seatings))])
        for n, (chance, mean) in enumerate(zip(chances, DEAL_PAYS, strict=True))
        for players in seatings
        for starter in (0, 1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("opponent", ["a", "b"])
@pytest.mark.parametrize("chances", [(0.35, 0.46, 0.12, 0.25, 0.19, 0.06), (0.88, 0.75, 0.6, 0.56, 0.68, 0.6)])
def test_intervals_of_u_star_cover_the_truth_though_some_set_ups_have_no_deal(chances, opponent):
    rng, truth, covered, widths = random.Random(0), sum(DEAL_PAYS) / 6, 0, []
    for _ in range(100):
        found = debias(rental_games(rng, chances, "a", opponent), lambda matchup, side: [matchup.players[side]])
        _, low, high = found["a"].columns(["U_star"]).values()
        covered += low <= truth <= high
        widths.append(high - low)
    assert covered >= 90 and sorted(widths)[50] < 0.25


def test_a_note_compares_models_on_the_games_in_which_both_made_a_deal():
    def self_play(player, **pays):
        games = {name: [{"soft": pay > 0, "u0": pay, "u1": pay}] for name, pay in pays.items()}
        return [Matchup("", name, (player, player), 0, played) for name, played in games.items()]

    steady = self_play("a", rent=0.5, duration=0.9)
    assert list(deals_in_different_games(steady + self_play("b", rent=0.5, duration=0.8))) == []
    [note] = deals_in_different_games(steady + self_play("b", rent=0, duration=0.8))
    assert "do not cover the same games" in note and "(duration), U_star is a 0.900; b 0.800" in note


def test_a_pairing_that_lacks_a_seating_or_a_starter_is_named():
    played = [matchup(0, [1], ("a", "b")), matchup(1, [1], ("a", "b")), matchup(0, [], ("b", "a"))]
    assert missing_cells(played) == ["b v a in rent with starter 0", "b v a in rent with starter 1"]


def simulate(rng, pairs, games, draws=0.0):
    deals = []
    for a, b in pairs:
        chance = 1 / (1 + 10 ** ((TRUTH[b] - TRUTH[a]) / 400))
        draw = draws * 2 * min(chance, 1 - chance)
        deals += [
            (a, b, won) for won in rng.choices([1, 0.5, 0], [chance - draw / 2, draw, 1 - chance - draw / 2], k=games)
        ]
    return deals


def test_seven_wins_a_draw_and_two_losses_make_a_gap_of_170():
    ratings = fit([("a", "b", 1)] * 7 + [("b", "a", 0.5)] + [("b", "a", 1)] * 2)
    assert [ratings.rating(name).value for name in "ab"] == pytest.approx([1085.2, 914.8], abs=0.05)
    assert ratings.chance("a", "b").value == pytest.approx(8 / 11)


def test_ratings_recover_the_known_order_from_a_chain_of_games_in_any_order():
    deals = simulate(random.Random(0), ["ab", "bc", "cd"], 300)
    ratings = fit(deals)
    assert sorted(TRUTH, key=lambda name: ratings.rating(name).value, reverse=True) == list("abcd")
    assert fit(reversed(deals)).rating("a").columns("a") == pytest.approx(ratings.rating("a").columns("a"))


@pytest.mark.parametrize(("games", "draws"), [(10, 0), (40, 0), (40, 0.6)])
@pytest.mark.slow
def test_rating_intervals_cover_the_truth_about_as_often_as_they_claim(games, draws):
    rng = random.Random(0)
    fits = [fit(simulate(rng, itertools.combinations(TRUTH, 2), games, draws)) for _ in range(250)]
    covered = [
        ratings.rating(name).low <= TRUTH[name] <= ratings.rating(name).high for ratings in fits for name in TRUTH
    ]
    assert 0.93 <= sum(covered) / len(covered) <= 0.98


@pytest.mark.slow
def test_a_placed_model_leaves_its_anchors_fixed_and_inherits_their_uncertainty():
    rng, covered = random.Random(0), 0
    for _ in range(300):
        anchors = fit(simulate(rng, ["ab", "bd", "ad"], 20))
        placed = fit(simulate(rng, ["ca"], 100), anchors)
        assert placed.rating("b").columns("b") == pytest.approx(anchors.rating("b").columns("b"))
        covered += placed.rating("c").low <= TRUTH["c"] - (1200 + 1050 + 800) / 3 + 1000 <= placed.rating("c").high
    assert 0.92 <= covered / 300 <= 0.98


def test_an_unbeaten_model_has_a_finite_rating_and_a_real_interval():
    rating, low, high = fit([("a", "b", 1)] * 5).rating("a").columns("a").values()
    assert low < 1100 < rating < high < 2000


def test_models_that_no_chain_of_deals_connects_are_not_rated():
    assert fit([("a", "b", 1), ("b", "c", 0), ("x", "y", 1)]).players == ["a", "b", "c"]
    assert fit([("x", "y", 1)], anchors=fit([("a", "b", 1)])).players == ["a", "b"]
