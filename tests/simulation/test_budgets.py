"""How the core spends a budget that does not cover the run. Each command's bill is checked against the cap."""

import pytest

from simulation.scenario import Model, Scenario
from simulation.world import World


def share_in_scored_episodes(world):
    return sum(row.cost_usd for row in world.disk.episodes.values()) / world.provider.bill


@pytest.mark.parametrize(("turns", "episodes", "budget"), [(10, 2000, 3), (60, 500, 20)])
def test_the_budget_is_spent_on_whole_episodes_and_holds_across_a_resume(turns, episodes, budget):
    world = World(Scenario(episodes=episodes, turns=("ask",) * turns, prompt_growth=300, budget=budget, tick=0.25))
    first = world.command().workload
    assert (first.exit_code, first.failed) == (3, 0)
    assert world.provider.bill > 0.9 * budget and share_in_scored_episodes(world) > 0.7
    assert world.command().workload.exit_code == 3
    world.budget *= 2
    assert world.command().workload.scored > first.scored and world.provider.bill > 1.9 * budget


def test_a_fast_model_does_not_take_the_whole_budget():
    world = World(Scenario((Model("fast", latency=0.01), Model("slow", latency=2)), episodes=2000, budget=2))
    fewest, most = sorted(cell.scored for cell in world.command().workload.cells)
    assert fewest >= 0.8 * most > 50


def test_the_cap_holds_when_billed_replies_are_spoiled():
    world = World(Scenario((Model(flaky=0.33),), episodes=400, budget=0.1))
    assert world.command().workload.exit_code == 3
    assert world.provider.bill > 0.09 and world.disk.spend().lost_calls


def test_one_crash_ties_up_at_most_a_quarter_of_the_budget():
    scenario = Scenario((Model(api={"rpm": 1e6}),), episodes=300, budget=100, max_tokens=128_000, crashes=1)
    assert 10 < World(scenario).finish().disk.spend().held_usd <= 25


def test_a_forbidden_prompt_in_a_batch_does_not_wait_for_episodes_that_wait_for_its_money():
    scenario = Scenario((Model(api={"batch": True}),), quirks={0: "forbidden"}, budget=0.005, tick=1)
    world = World(scenario)
    assert world.command().workload.exit_code == 3
    assert world.disk.episodes["m-0"].cause == "forbidden"
