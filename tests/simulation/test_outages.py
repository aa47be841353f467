"""What the core does when a model fails: retries, probes, waiting, and giving up."""

from itertools import pairwise

import pytest

from simulation.scenario import Model, Outage, Scenario
from simulation.world import World

FOR_EVER = 1e9


def world_with(*outages, api=None, **scenario):
    return World(Scenario((Model(api=api or {}, outages=outages),), tick=0.5, **scenario))


def probes(world):
    return [request for request in world.provider.log if request.prompt.key == "probe"]


@pytest.mark.parametrize("episodes", [1, 100])
@pytest.mark.parametrize(
    ("kind", "seconds"), [("503", 120), ("503", 600), ("unreachable", 600), ("timeout", 600), ("429", 600)]
)
def test_a_run_outlasts_an_outage_without_a_command(kind, seconds, episodes):
    world = world_with(Outage(kind, 0.5, seconds), api={"timeout": 60.0}, episodes=episodes).finish()
    [driver] = world.drivers
    assert (driver.workload.scored, driver.workload.failed) == (episodes, 0)
    assert seconds < driver.ended_at < seconds + 120


def test_half_a_minute_of_resets_ties_up_little_of_a_large_budget():
    # Each call reserves $1.28, as one without max_tokens does.
    outage = Outage("reset", 3, 30)
    world = world_with(outage, api={"rpm": 1e6}, episodes=1000, budget=1000, max_tokens=128_000).finish()
    late = [request for request in world.provider.log if outage.start + 1 < request.at < outage.end]
    assert len(world.drivers) == 1 and 0 < world.disk.spend().held_usd < 1000 / 3
    assert late and all(request.prompt.key == "probe" for request in late)
    assert all(first.at + first.seconds < second.at <= first.at + 21 for first, second in pairwise(probes(world)))
    assert sum(probe.usd for probe in probes(world)) < 0.01


@pytest.mark.parametrize("wait", [0, 300, 3600])
def test_a_model_that_stays_down_stops_after_outage_wait_and_fails_no_episode(wait):
    world = world_with(Outage("503", 1, 5000), api={"outage_wait": wait}, episodes=50)
    first = world.command()
    assert (first.workload.exit_code, first.workload.failed) == (3, 0)
    assert wait < first.ended_at < wait + 30
    assert world.finish().drivers[-1].workload.scored == 50


@pytest.mark.parametrize("episodes", [2, 100])
@pytest.mark.parametrize(("kind", "seconds"), [("unreachable", 15), ("503", 75), ("timeout", 4 * 60 + 5)])
def test_an_address_that_has_never_answered_is_given_up_quickly(kind, seconds, episodes):
    driver = world_with(Outage(kind, 0, FOR_EVER), api={"timeout": 60.0}, episodes=episodes).command()
    assert (driver.workload.exit_code, driver.workload.failed) == (3, 0) and driver.ended_at < seconds


def test_a_short_outage_wait_also_holds_for_an_address_that_has_never_answered():
    assert world_with(Outage("503", 0, FOR_EVER), api={"outage_wait": 2}).command().ended_at < 10


def test_a_404_is_an_outage_only_for_a_model_that_has_replied():
    restarted = world_with(Outage("404", 2, 300), episodes=100).command().workload
    assert (restarted.scored, restarted.exit_code) == (100, 0)
    misspelt = world_with(Outage("404", 0, FOR_EVER)).command()
    assert (misspelt.workload.exit_code, misspelt.workload.failed) == (3, 0) and misspelt.ended_at < 2


def test_a_server_that_says_it_is_loading_is_waited_for():
    assert len(world_with(Outage("loading", 0, 1500)).finish().drivers) == 1


def test_a_model_that_is_down_leaves_its_slots_to_the_others():
    models = Model("down", outages=(Outage("503", 1, 600),)), Model("up")
    world = World(Scenario(models, episodes=30, concurrency=4, tick=0.5)).finish()
    assert max(request.at for request in world.provider.log if request.prompt.model == "up") < 60


def test_a_model_without_credit_stops_alone_and_at_once():
    models = Model("poor", outages=(Outage("no credit", 1, 600),)), Model("rich")
    driver = World(Scenario(models, episodes=30)).command()
    assert driver.workload.cells[1].scored == 30 and driver.workload.failed == 0
    assert driver.workload.exit_code == 3 and driver.ended_at < 10


@pytest.mark.parametrize("concurrency", [1, 2, 1000])
def test_prompts_that_always_fail_end_only_their_own_episodes_on_every_resume(concurrency):
    world = world_with(quirks={0: "poison", 1: "poison"}, concurrency=concurrency)
    for driver in (world.command(), world.command()):
        assert (driver.workload.scored, driver.workload.failed, list(driver.workload.reasons)) == (8, 2, [])


def test_the_retries_of_failing_prompts_back_off_although_probes_are_answered():
    world = world_with(episodes=40, quirks=dict.fromkeys(range(30), "poison"))
    assert world.command().workload.failed == 30
    attempts = [each.at for each in world.provider.log if (each.prompt.episode, each.outcome) == ("m-0", "poison")]
    assert len(attempts) == 10 and attempts[-1] - attempts[0] > 30


def test_a_prompt_that_was_failing_alone_waits_out_an_outage_like_any_other():
    world = world_with(Outage("reset", 6, 600), episodes=2, quirks={0: "poison"}).finish()
    assert world.disk.episodes["m-0"].error.endswith("poison") and len(world.drivers) == 1


def test_a_model_that_answers_only_probes_stops_before_it_fails_the_whole_run():
    driver = world_with(Outage("all but probes", 2, FOR_EVER), episodes=500, concurrency=50).command()
    assert (driver.workload.failed, driver.workload.exit_code) == (20, 3)


def test_every_episode_finishes_when_a_fifth_of_all_requests_fail():
    world = World(Scenario((Model(flaky=0.2),), episodes=200)).finish()
    assert len(world.drivers) == 1 and world.disk.spend().lost_calls > 20


@pytest.mark.parametrize("concurrency", [1, 1000])
@pytest.mark.parametrize("api", [{}, {"batch": True}])
def test_a_forbidden_prompt_fails_its_episode_alone_on_every_resume(api, concurrency):
    world = world_with(api=api, episodes=4, turns=("ask",), quirks={0: "forbidden"}, concurrency=concurrency)
    for driver in (world.command(), world.command()):
        assert (driver.workload.scored, driver.workload.failed, list(driver.workload.reasons)) == (3, 1, [])


@pytest.mark.parametrize("episodes", [1, 500])
def test_a_key_that_is_always_forbidden_stops_the_model(episodes):
    world = world_with(Outage("403", 0, FOR_EVER), api={"rpm": 6000}, episodes=episodes)
    workload = world.command().workload
    assert (workload.failed, workload.exit_code) == (0, 3) and len(world.provider.log) < 150
