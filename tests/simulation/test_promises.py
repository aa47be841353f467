"""Every promise holds in the first seeded runs. `benchmarks/simulation.py` plays many more."""

from collections import Counter

import pytest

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


RARE_SEEDS = {
    "a 403 from a model that has billed only thoughts": 4849,
    "the very last write fails": 8334,
    "one probe fails after a prompt that the server cannot take": 9722,
}


@pytest.mark.parametrize("seed", RARE_SEEDS.values(), ids=RARE_SEEDS.keys())
def test_a_rare_run_comes_to_its_end(seed):
    assert simulate(seed).disk.endings


def test_a_seed_repeats_its_run_exactly():
    for seed in range(1, 6):
        first, second = simulate(seed), simulate(seed)
        assert first.provider.log == second.provider.log and first.disk.calls == second.disk.calls
