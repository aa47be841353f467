"""How the core paces calls, across workers and models."""

import pytest

from simulation.promises import quota_figures
from simulation.scenario import Model, Outage, Scenario
from simulation.world import World


def most_at_once(log):
    return max(sum(other.at <= each.at < other.at + other.seconds for other in log) for each in log)


@pytest.mark.parametrize("startup_lag", [0, 0.6, 2])
@pytest.mark.parametrize("latency", [0.05, 0.5])
def test_four_workers_follow_a_falling_quota_from_bare_429s_even_if_they_are_slow_to_begin(latency, startup_lag):
    model = Model(latency=latency, quota=((0, 10), (20, 5)))
    world = World(Scenario((model,), episodes=100, remote_workers=4, startup_lag=startup_lag)).finish()
    used, refused = quota_figures(world)
    assert used > 0.75 and refused < 0.03


def test_workers_that_are_slow_to_begin_do_not_burst_past_a_stated_quota():
    model = Model(api={"rpm": 600}, quota=((0, 10),))
    world = World(Scenario((model,), episodes=50, remote_workers=4, startup_lag=2)).finish()
    assert quota_figures(world)[1] == 0


def test_a_slow_model_gets_all_its_calls_within_seconds_although_no_worker_has_answered():
    world = World(Scenario((Model(latency=60),), episodes=300, turns=("ask",), remote_workers=4, tick=0.25)).finish()
    assert world.provider.log[-1].at < 10


def test_rate_limits_never_fail_an_episode():
    model = Model(api={"retries": 0}, outages=(Outage("429", 0, 300),))
    assert len(World(Scenario((model,), tick=0.5)).finish().drivers) == 1


def test_half_an_hour_of_429s_stops_the_model():
    driver = World(Scenario((Model(outages=(Outage("429", 1, 86_400),)),), episodes=50, tick=5)).command()
    assert "long-term quota" in next(iter(driver.workload.reasons)) and 1800 < driver.ended_at < 1900


def test_a_long_outage_does_not_count_towards_that_half_hour():
    model = Model(outages=(Outage("503", 1, 2000), Outage("429", 2001, 60)))
    assert len(World(Scenario((model,), episodes=50, tick=5)).finish().drivers) == 1


def test_a_pool_holds_one_quota_for_several_models():
    models = tuple(Model(name, {"rpm": 600, "pool": "both"}) for name in "ab")
    log = World(Scenario(models, episodes=50)).finish().provider.log
    assert 9.5 < len(log) / log[-1].at <= 10


def test_a_throttled_model_does_not_hold_up_the_others():
    models = Model("slow", {"rpm": 6}), Model("fast", {"rpm": 1e6})
    log = World(Scenario(models, episodes=20, turns=("ask",), concurrency=4, tick=0.25)).finish().provider.log
    assert max(request.at for request in log if request.prompt.model == "fast") < 10


@pytest.mark.parametrize(("api", "concurrency"), [({"max_in_flight": 3}, 1000), ({}, 3)])
def test_a_cap_holds_and_is_reached_across_workers(api, concurrency):
    world = World(Scenario((Model(api=api),), concurrency=concurrency, remote_workers=2)).finish()
    assert most_at_once(world.provider.log) == 3


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("api", [{"max_in_flight": 1}, {"rpm": 60}])
def test_39_of_40_queued_calls_that_the_task_cancels_are_not_sent(api, workers):
    world = World(Scenario((Model(api=api),), episodes=1, turns=("cancel 39",), remote_workers=workers)).finish()
    # The second call may have left before the task saw the first reply.
    assert len(world.provider.log) <= 2
