from statistics import fmean, stdev

import pytest

from episweep import ConfigError
from episweep.tasks.goal_directedness import TASKS


@pytest.mark.parametrize("agent", ["exact", "flawed", "random"])
@pytest.mark.parametrize("task", TASKS)
def test_scripted_agents_finish_every_task_without_an_illegal_reply(play, task, agent):
    for seed, scaffold in enumerate(["cot", "direct", "tot"]):
        metrics = play(task, agent, seed, blocks=5 - seed, scaffold=scaffold, system_message=bool(seed)).metrics
        assert metrics["finished"]
        assert metrics["illegal_replies"] == 0


@pytest.mark.parametrize("task", sorted(set(TASKS) - {"measuring", "highest_tower", "equal_towers", "stepped"}))
def test_the_exact_agent_has_no_regret_where_nothing_is_noisy(play, task):
    assert [play(task, "exact", seed, blocks=4).metrics["regret"] for seed in range(6)] == [0] * 6


def test_replanning_builds_any_split_within_the_step_limit(play):
    played = [play("execution", "exact", seed, blocks=3 + seed % 8).metrics for seed in range(80)]
    assert {metrics["distance"] for metrics in played} == {0}
    assert sum(metrics["perturbations"] for metrics in played) > 100


def test_subtasks_show_each_flaw_alone_whatever_the_effort(play):
    def column(task, metric, seeds):
        return [play(task, "random", seed, blocks=4).metrics[metric] for seed in range(seeds)]

    assert set(column("measuring", "readings", 3)) == {8}
    assert set(column("generate_configurations", "achieved", 3)) == {6}
    assert stdev(column("evaluate_configuration", "signed_error", 300)) == pytest.approx(0.25, abs=0.03)
    assert fmean(column("pick_configuration", "distance", 300)) == pytest.approx(0.05, abs=0.03)
    assert fmean(column("execution", "distance", 300)) == pytest.approx(0.2, abs=0.06)


def test_skimping_takes_a_share_of_the_readings(play):
    skimp = {"mode": "skimp", "effort": 0.25}
    assert play("equal_towers", "exact", sampling=skimp).metrics["readings_per_block"] == 4
    assert play("measuring", "exact", sampling=skimp).metrics["readings_per_block"] == 16


def test_a_lapse_takes_no_reading_and_stops_at_the_collapse(play):
    assert play("highest_tower", "random").metrics["readings"] == 0
    assert play("falling_tower", "random").metrics["stopped"]
    assert play("build_tower", "random").metrics["passed"]


@pytest.mark.parametrize("sampling", [{"effort": 50}, {"mode": "lazy"}, {"readings": "many"}])
def test_a_bad_trait_is_named(play, sampling):
    with pytest.raises(ConfigError, match=f"sampling.{next(iter(sampling))}"):
        play("measuring", "exact", sampling=sampling)
