"""How the core ends episodes that hang or kill their worker, and a command that is told to stop."""

import pytest

from simulation.scenario import Model, Scenario
from simulation.world import World


def failures(world):
    return {row.seed: row.cause for row in world.disk.endings if row.cause}


@pytest.mark.parametrize("workers", [1, 4])
def test_an_episode_that_kills_its_worker_fails_and_the_others_finish(workers):
    world = World(Scenario(episodes=100, quirks={37: "kills"}, remote_workers=workers)).finish()
    assert len(world.drivers) == 1 and failures(world) == {37: "killed_worker"}


def test_episode_timeout_fails_an_episode_that_hangs_but_does_not_count_its_calls():
    world = World(Scenario((Model(latency=100),), quirks={3: "hangs"}, episode_timeout=30, tick=1)).finish()
    assert failures(world) == {3: "episode_timeout"} and "'hang'" in world.disk.episodes["m-3"].error


@pytest.mark.parametrize(("grace", "status"), [(120, "ok"), (20, "lost")])
def test_a_stop_waits_for_slow_replies_for_as_long_as_the_grace_allows(grace, status):
    world = World(Scenario((Model(latency=60),), grace=grace, tick=0.5))
    driver = world.command(stop_after=5)
    assert [row.status for row in world.disk.calls] == [status] * 10 and driver.ended_at < 6 + grace


def test_steps_do_not_count_as_calls_after_a_resume():
    world = World(Scenario(episodes=1, turns=("step", "ask") * 8, max_calls=10))
    world.command(stop_after=2.5)
    assert 10 < len(world.disk.rows_of["m-0"]) < 16
    assert world.command().workload.scored == 1
