"""Which replica a call goes to, and what happens when one dies."""

from collections import Counter, defaultdict

import pytest

from simulation.scenario import Model, Outage, Scenario
from simulation.world import World

FOR_EVER = 1e9


def world_with(*outages, replicas=3, api=None, episodes=90, **scenario):
    model = Model(api={"timeout": 20.0} | (api or {}), slots=(512,) * replicas, outages=outages, latency=1)
    return World(Scenario((model,), episodes, **{"turns": ("ask",) * 6, "tick": 0.25, "concurrency": 12} | scenario))


def replies(world):
    return [each for each in world.provider.log if each.outcome == "reply" and each.prompt.key != "probe"]


def replicas_by_episode(world):
    used = defaultdict(set)
    for request in replies(world):
        used[request.prompt.episode].add(request.prompt.replica)
    return used


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("concurrency", [1, 12, 1000])
@pytest.mark.parametrize("api", [{}, {"rpm": 600}, {"max_in_flight": 6}])
def test_an_agent_stays_on_one_replica_and_the_load_is_even(api, concurrency, workers):
    turns = ("gather", "ask", "step", "ask")
    world = world_with(api=api, concurrency=concurrency, remote_workers=workers, turns=turns).finish()
    assert {len(used) for used in replicas_by_episode(world).values()} == {1}
    loads = Counter(request.prompt.replica for request in replies(world))
    assert len(loads) == 3 and max(loads.values()) < 1.3 * min(loads.values())
    urls = world.scenario.models[0].urls
    assert Counter(row.base_url for row in world.disk.calls) == {urls[at]: load for at, load in loads.items()}


def test_a_thousand_episodes_that_start_at_once_are_spread_evenly():
    world = world_with(episodes=1000, concurrency=1000, turns=("ask",) * 2).finish()
    loads = Counter(request.prompt.replica for request in replies(world)).values()
    assert max(loads) < 1.15 * min(loads)


def test_a_replica_that_hangs_from_the_start_does_not_hold_back_the_others():
    world = world_with(Outage("timeout", 0, FOR_EVER, replica=0), api={"timeout": 600.0}, concurrency=1000).finish()
    assert sum(request.at < 30 for request in replies(world)) >= 6 * (90 - 8)


@pytest.mark.parametrize("concurrency", [2, 12])
@pytest.mark.parametrize("kind", ["unreachable", "503", "reset", "timeout", "404"])
def test_a_dead_replica_is_dropped_and_later_taken_back(kind, concurrency):
    outage = Outage(kind, 10, 120, replica=1)
    world = world_with(outage, concurrency=concurrency, episodes=45 * concurrency).finish()
    [driver] = world.drivers
    there = [request for request in world.provider.log if request.prompt.replica == 1]
    dropped = [request for request in there if 70 < request.at < outage.end]
    assert 0 < len(dropped) < 10 and {request.prompt.key for request in dropped} == {"probe"}
    assert any(outage.end < request.at < outage.end + 60 for request in there if request.prompt.key != "probe")
    assert sum(len(used) > 1 for used in replicas_by_episode(world).values()) <= concurrency
    told = " ".join(driver.notices.values())
    assert "m1.test/v1 of m is dropped" in told and "m1.test/v1 of m answers again" in told and "is down" not in told


@pytest.mark.parametrize("kind", ["unreachable", "404"])
def test_a_wrong_address_among_the_replicas_costs_no_retry(kind):
    world = world_with(Outage(kind, 0, FOR_EVER, replica=0), api={"retries": 0}).finish()
    assert len(world.drivers) == 1


@pytest.mark.parametrize("first_back", [0, 1, 2])
def test_when_all_replicas_die_the_run_waits_for_whichever_comes_back(first_back):
    outages = [Outage("unreachable", 5 + at, 300 if at == first_back else FOR_EVER, at) for at in range(3)]
    [driver] = world_with(*outages).finish().drivers
    assert 300 < driver.ended_at < 450


def test_replicas_that_have_never_answered_are_given_up_quickly():
    driver = world_with(Outage("unreachable", 0, FOR_EVER)).command()
    assert (driver.workload.exit_code, driver.workload.failed) == (3, 0) and driver.ended_at < 30


@pytest.mark.parametrize("poisoned", [1, 10])
def test_prompts_that_always_fail_end_only_their_own_episodes(poisoned):
    driver = world_with(quirks=dict.fromkeys(range(poisoned), "poison")).command()
    assert (driver.workload.scored, driver.workload.failed) == (90 - poisoned, poisoned)
    assert poisoned > 1 or not any("dropped" in text for text in driver.notices.values())


def test_a_replica_that_dies_leaves_the_others_their_own_part_of_max_in_flight():
    world = world_with(Outage("unreachable", 0, FOR_EVER, replica=0), replicas=2, api={"max_in_flight": 6}).finish()
    log = replies(world)
    assert max(sum(other.at <= each.at < other.at + other.seconds - 1e-6 for other in log) for each in log) == 3
