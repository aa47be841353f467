"""Undisturbed sweeps on simulated servers of the user's own, for the tests and `benchmarks/capacity.py`."""

from simulation.scenario import Model, Scenario
from simulation.world import World


def play(episodes, turns=4, prompt_growth=0, seed=0, **model):
    """`finish` checks that no request has timed out."""
    model = Model(**model)
    settings = {"tick": min(1, model.latency / 4), "max_tokens": 4000, "prompt_growth": prompt_growth}
    world = World(Scenario((model,), episodes, ("ask",) * turns, **settings), seed, most_events=10**7).finish()
    assert len(world.drivers) == 1
    return world


def use_of_capacity(world):
    """Over the whole run, so that the search and the last episodes count against it."""
    capacity = sum(server.capacity for server in world.provider.servers["m"])
    return sum(request.work for request in world.provider.log) / capacity / world.drivers[0].ended_at
