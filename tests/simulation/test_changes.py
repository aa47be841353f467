"""What `episweep set` and `drop` do to a live core. The seeded runs also change budgets and quotas at random."""

import math

import pytest

from episweep.core import events
from episweep.core.state import RunState
from simulation import promises
from simulation.scenario import Model, Outage, Scenario
from simulation.world import World


def play(scenario, **changes):
    """One command, in which each `at_SECONDS` function is called with the driver. Gives the world."""
    world = World(scenario)
    for name, change in changes.items():
        world.clock.after(float(name.removeprefix("at_")), world.board, lambda change=change: change(world.drivers[0]))
    world.command()
    return world


def sent_between(world, start, end, model="m"):
    return sum(start < request.at < end for request in world.provider.log if request.prompt.model == model)


def test_a_raised_budget_lets_the_same_command_finish():
    scenario = Scenario(episodes=200, turns=("ask",) * 10, budget=0.3)
    assert play(scenario).drivers[0].workload.exit_code == 3
    workload = play(scenario, at_2=lambda driver: driver.set_budget(100)).drivers[0].workload
    assert (workload.exit_code, workload.scored) == (0, 200)


@pytest.mark.parametrize("workers", [0, 2])
def test_episodes_that_ran_dry_go_on_after_a_raise_and_buy_nothing_twice(workers):
    models = Model("slow", latency=20, api={"timeout": 60}), Model("m")
    scenario = Scenario(models, 2, ("ask",) * 3, prompt_growth=400_000, budget=0.3, remote_workers=workers)

    def raise_it(driver):
        assert driver.workload.state is RunState.OUT_OF_BUDGET and driver.machine.episodes.unfunded
        driver.set_budget(200)

    world = play(scenario, at_10=raise_it)
    workload = world.drivers[0].workload
    assert (workload.scored, workload.exit_code, workload.reasons, len(world.provider.log)) == (4, 0, {}, 12)
    promises.check_run(world)


def test_a_budget_is_refused_below_what_is_in_flight_and_is_a_cap_just_above_it():
    def lower(driver):
        bill = driver.world.provider.bill
        assert "spent and reserved" in driver.set_budget(driver.ledger.spent.cost_usd * 1.001)
        assert driver.ledger.cap_usd == math.inf
        usd = bill
        while driver.set_budget(usd):
            usd *= 1.01

    world = play(Scenario((Model(api={"rpm": 6000}),), episodes=2000), at_3=lower)
    assert world.drivers[0].workload.exit_code == 3
    assert 0.8 * world.budget < world.provider.bill <= world.budget


def test_an_open_batch_counts_as_reserved():
    def lower(driver):
        assert driver.ledger.spent.cost_usd == 0 and "spent and reserved" in driver.set_budget(0.001)

    world = play(Scenario((Model(api={"batch": True}),), budget=10, tick=0.25), at_5=lower)
    assert world.drivers[0].workload.scored == 10 and world.budget == 10


def test_concurrency_goes_up_and_down():
    world = play(
        Scenario((Model(latency=1, api={"rpm": 1e6}),), episodes=150, concurrency=2),
        at_10=lambda driver: driver.step(events.ConcurrencySet(20)),
        at_20=lambda driver: driver.step(events.ConcurrencySet(4)),
    )
    rates = [sent_between(world, start, start + 5) / 5 for start in (4, 13, 26)]
    assert rates == pytest.approx([2, 20, 4], rel=0.3)


def test_a_quota_goes_down_at_once_and_up_again():
    world = play(
        Scenario((Model(api={"rpm": 6000}),), episodes=500),
        at_3=lambda driver: driver.set_quota(rpm=60),
        at_13=lambda driver: driver.set_quota(rpm=3000),
    )
    assert 8 <= sent_between(world, 3.1, 13) <= 11
    assert sent_between(world, 14, 19) == pytest.approx(250, rel=0.1)


def test_a_server_of_the_users_own_takes_a_limit_on_calls_in_flight_and_loses_it_again():
    world = play(
        Scenario((Model(latency=1, slots=(32, 32)),), episodes=1000, concurrency=64),
        at_10=lambda driver: driver.set_quota(max_in_flight=4),
        at_25=lambda driver: driver.set_quota(max_in_flight=None),
    )
    assert sent_between(world, 15, 25) <= 44 and sent_between(world, 30, 35) > 200
    promises.check_run(world)


@pytest.mark.parametrize("api", [{}, {"batch": True}])
def test_a_pause_sends_nothing_and_loses_nothing(api):
    model = Model(api=api, batch_seconds=2)
    world = play(Scenario((model,), episodes=20, concurrency=5, tick=0.25), at_1=lambda driver: driver.pause(100))
    assert sent_between(world, 5, 101) == 0 < sent_between(world, 101, 1000)
    assert (world.drivers[0].workload.scored, len(world.provider.log)) == (20, 60)


def test_a_pause_does_not_use_up_the_wait_for_an_outage():
    model = Model(api={"outage_wait": 100}, outages=(Outage("503", start=1, seconds=1040),))
    world = play(Scenario((model,), concurrency=3, tick=1), at_20=lambda driver: driver.pause(1000))
    assert world.drivers[0].workload.scored == 10


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dropped_cell_sends_no_more_and_the_others_finish(workers):
    models = Model("a", api={"pool": "one"}), Model("b", api={"pool": "one"})
    scenario = Scenario(models, episodes=100, concurrency=20, budget=10, remote_workers=workers)
    world = World(scenario)
    world.clock.after(2, world.board, lambda: world.drivers[0].step(events.CellsDropped({"a"})))
    workload = world.command().workload
    assert sent_between(world, 2.1, math.inf, "a") == 0 < sent_between(world, 0, 2, "a")
    assert (workload.exit_code, workload.cells[1].scored) == (0, 100) and not world.disk.spend().lost_calls
    world.finish()
