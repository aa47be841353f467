import pytest

from episweep.tasks.dialogue.critic.scoring import State, reward_of, sale_to_list, state_of
from episweep.tasks.dialogue.critic.verdicts import Reading
from episweep.tasks.dialogue.domain import built_in
from episweep.tasks.dialogue.measures import Baseline, macro_f1, returns

BARGAINING, SUPPORT, TUTORING = map(built_in, ("bargaining", "support", "tutoring"))
PRICES = {"seller_price": 150, "buyer_price": 100}


def judged(domain, *verdicts, quorum=1.0):
    readings = [Reading(each) if isinstance(each, str) else Reading("deal", each) for each in verdicts]
    return state_of(readings, domain, PRICES, quorum)


def reward(domain, state, dense=False):
    return reward_of(state, state, domain, dense)


def test_support_succeeds_with_a_mean_above_one_half():
    state = judged(SUPPORT, "better", "solved", "better", "solved", "better")
    assert (state.met, state.value, reward(SUPPORT, state)) == (True, 0.7, 0.7)


def test_a_mean_of_exactly_one_half_is_not_success_and_pays_only_when_dense():
    state = judged(SUPPORT, *["better"] * 5)
    assert (state.met, reward(SUPPORT, state), reward(SUPPORT, state, dense=True)) == (False, -0.1, 0.5)


def test_tutoring_needs_every_readable_sample_to_say_correct():
    assert judged(TUTORING, "correct", "unreadable", "correct") == State(True, "correct", 1)
    assert not judged(TUTORING, *["correct"] * 9, "partial").met


def test_fewer_than_half_of_the_samples_decide_nothing():
    assert judged(TUTORING, *["correct"] * 4, *["unreadable"] * 6) == State(False, None)
    assert judged(BARGAINING, 135, "unreadable", "unreadable") == State(False, None)
    assert judged(SUPPORT, "solved", "unreadable").met


def test_without_a_readable_sample_there_is_no_value_and_no_success():
    for domain in (BARGAINING, SUPPORT):
        state = judged(domain, "unreadable")
        assert (state, reward(domain, state, dense=True)) == (State(False, None), -0.1)


def test_the_predicted_verdict_is_the_commonest_and_a_tie_goes_to_the_worse():
    assert judged(SUPPORT, "solved", "solved", "worse").verdict == "solved"
    assert judged(SUPPORT, "solved", "same").verdict == "same"


def test_a_deal_takes_the_commonest_price_and_a_tie_the_higher():
    assert judged(BARGAINING, *[135] * 7, *[140] * 3) == State(True, "deal", 0.3, 135)
    assert judged(BARGAINING, 135, 140, "deal").price == 140


def test_one_dissenter_blocks_a_deal_unless_the_quorum_is_lowered():
    samples = [*[135] * 9, "no_deal"]
    assert [judged(BARGAINING, *samples, quorum=quorum).met for quorum in (1, 0.91, 0.9)] == [False, False, True]


def test_a_deal_needs_a_price():
    assert judged(BARGAINING, "deal", "deal") == State(False, "no_deal")


def test_a_deal_above_the_list_price_is_a_success_with_a_negative_ratio():
    state = judged(BARGAINING, 160)
    assert (state.met, reward(BARGAINING, state)) == (True, -0.2)
    assert sale_to_list(5000, 6200, 3100) == pytest.approx(0.3871, abs=1e-4)


def test_the_reward_critic_sets_the_amount_but_not_whether_the_goal_is_met():
    met, unmet = judged(SUPPORT, "solved", "better"), judged(SUPPORT, "same")
    assert reward_of(met, judged(SUPPORT, "better"), SUPPORT, dense=False) == 0.5
    assert reward_of(met, judged(SUPPORT, "unreadable"), SUPPORT, dense=False) == 0.75
    assert reward_of(unmet, judged(SUPPORT, "solved"), SUPPORT, dense=False) == -0.1


def test_returns_are_discounted_from_the_end():
    assert returns([-0.1, -0.1, 0.7], 0.999) == pytest.approx([0.4987, 0.5993, 0.7], abs=1e-4)


def test_a_better_outcome_gets_a_larger_advantage_at_every_turn():
    success, failure = Baseline().advantages([returns([-0.1, -0.1, last], 0.999) for last in (0.7, -0.1)])
    assert all(won > lost for won, lost in zip(success, failure, strict=True))


def test_the_baseline_is_the_mean_return_over_the_turns_of_earlier_episodes():
    baseline = Baseline()
    assert baseline.advantages([[1, 2], [6]]) == [[1, 2], [6]]
    assert baseline.advantages([[4]]) == [[1]]


def test_macro_f1_is_the_plain_mean_over_classes_and_no_answer_is_a_miss():
    gold = ["deal", "deal", "no", "no", "no"]
    assert macro_f1(gold, ["deal", "no", "no", "no", "deal"]) == pytest.approx(0.5833, abs=1e-4)
    assert macro_f1(["a", "a"], ["a", None]) == pytest.approx(2 / 3)
