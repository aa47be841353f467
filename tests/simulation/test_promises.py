"""Every promise holds in the first seeded runs. `benchmarks/simulation.py` plays many more."""

from collections import Counter

from simulation.faults import KINDS
from simulation.world import QUICK_SEEDS, simulate


def test_no_promise_is_broken_whatever_goes_wrong():
    struck, outcomes = Counter(), set()
    for seed in QUICK_SEEDS:
        world = simulate(seed)
        struck += world.faults.struck
        outcomes |= {request.outcome for request in world.provider.log}
    # A simulation in which nothing goes wrong would pass too.
    assert struck["crashes"] > 10 * len(QUICK_SEEDS) and struck.keys() >= set(KINDS)
    assert outcomes >= {"503", "429", "reset", "timeout", "unreachable", "garbled", "broken off", "all thought"}


def test_a_seed_repeats_its_run_exactly():
    for seed in range(1, 6):
        first, second = simulate(seed), simulate(seed)
        assert first.provider.log == second.provider.log and first.disk.calls == second.disk.calls
