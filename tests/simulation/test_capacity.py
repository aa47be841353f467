"""How the core finds the concurrency of a user's own server, with no setting."""

from statistics import median

import pytest

from simulation.own_servers import play, use_of_capacity
from simulation.scenario import Model, Outage, Scenario
from simulation.world import World


def late_latency(world):
    log = world.provider.log
    return median(request.seconds for request in log[len(log) // 2 :])


@pytest.mark.parametrize(
    ("slots", "episodes", "latency", "timeout"),
    [(1, 100, 2, 600), (1, 100, 40, 600), (1, 100, 1, 10), (32, 600, 4, 600), (32, 600, 4, 20)],
)
def test_a_server_is_kept_full_with_a_short_line_and_no_timeout(slots, episodes, latency, timeout):
    world = play(episodes, slots=(slots,), latency=latency, api={"timeout": float(timeout)})
    assert use_of_capacity(world) >= 0.9 and late_latency(world) < 10 * latency


@pytest.mark.slow
def test_a_server_with_512_slots_is_kept_full():
    assert use_of_capacity(play(10_000, turns=2, slots=(512,), latency=4)) >= 0.9


@pytest.mark.parametrize(("slots", "episodes"), [(1, 200), pytest.param(32, 2000, marks=pytest.mark.slow)])
def test_replies_of_very_uneven_length_do_not_mislead_it(slots, episodes):
    world = play(episodes, slots=(slots,), latency=5, unevenness=1.3)
    lengths = sorted(request.work for request in world.provider.log)
    assert lengths[-1] > 500 * lengths[0] and use_of_capacity(world) >= 0.9


@pytest.mark.slow
def test_prompts_that_grow_until_calls_take_30_times_as_long_do_not_mislead_it():
    growing = {"turns": 20, "prompt_growth": 3000, "prefill": 0.5, "latency": 1}
    assert use_of_capacity(play(400, slots=(32,), **growing)) >= 0.9
    alone = sum(1 + 0.5 * (0.5 + 3 * turn) for turn in range(20))
    assert play(100, slots=(10**6,), **growing).drivers[0].ended_at < 1.1 * alone


def test_a_server_whose_throughput_rises_smoothly_gets_a_large_batch():
    assert use_of_capacity(play(1000, slots=(256,), knee=16, latency=2)) >= 0.9


def test_a_server_that_first_has_to_load_its_model_ends_up_with_a_short_line():
    world = play(300, slots=(1,), latency=1, cold_start=30)
    assert use_of_capacity(world) >= 0.9 and late_latency(world) < 20


def test_each_replica_gets_the_load_that_it_can_take():
    assert use_of_capacity(play(1000, slots=(32, 2), latency=2)) >= 0.9


@pytest.mark.parametrize(("latency", "most_delay"), [(0.1, 0.1), (0.5, 0.3), (2, 2.5)])
def test_a_server_without_a_limit_is_hardly_slower_than_a_provider(latency, most_delay):
    own, hosted = (play(1000, turns=2, slots=slots, latency=latency) for slots in [(10**6,), ()])
    assert own.drivers[0].ended_at < hosted.drivers[0].ended_at + most_delay


@pytest.mark.parametrize("api", [{"rpm": 1e8}, {"max_in_flight": 500, "rpm": 1e8}])
def test_a_stated_limit_is_trusted_from_the_first_moment(api):
    assert play(500, turns=1, slots=(10**6,), latency=30, api=api).provider.log[-1].at < 5


def test_replies_too_slow_even_for_the_first_few_calls_fail_no_episode():
    world = World(Scenario((Model(slots=(1,), latency=150),), episodes=40, tick=20))
    assert world.command().workload.scored == 40
    late = [request.at for request in world.provider.log if request.outcome == "timeout"]
    assert late and max(late) < 1200


def test_a_server_that_hung_for_a_while_is_soon_full_again():
    hang = Outage("timeout", 20, 300)
    log = play(1000, slots=(64,), latency=2, outages=(hang,), api={"timeout": 60.0}).provider.log
    back = min(request.at for request in log if request.at > hang.end)
    assert sum(back + 30 < request.at < back + 60 for request in log) > 0.9 * 30 * 64 / 2
