"""Large sweeps take time in proportion to their cells. These tests count calls, so a busy machine cannot fail them."""

import copy
import cProfile
import pstats
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from episweep.preview import preview
from episweep.sweep.grids import overlay, overlay_all
from episweep.sweep.layers import nested
from episweep.sweep.typed import merged
from support.server import Server

TASK = """
@dataclass
class Params:
    level: int = 0

@task
async def ask(params: Params, episode):
    await episode.agent("solver").reply(f"Level {params.level}")
"""
SWEEPS = {
    "values": lambda cells: {"model": "openai/m", "task.level": range(cells)},
    "models": lambda cells: {
        "models": {f"m{at}": {"id": "openai/m", "sampling": {"seed": at}} for at in range(cells)},
        "sweep": {"model": [f"m{at}" for at in range(cells)]},
    },
}
NAMES = st.sampled_from("abc")
KEYS = st.lists(NAMES, min_size=1, max_size=3).map(tuple)
VALUES = st.recursive(st.integers(0, 9), lambda inner: st.dictionaries(NAMES, inner), max_leaves=4)


@pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
def test_planning_a_half_played_sweep_is_linear_in_its_cells(lab, monkeypatch, sweep):
    monkeypatch.setattr("episweep.planning.evidence._CPU_FOR_REHEARSALS", 0)
    counts = []
    with Server() as server:
        settings = [lab.task(TASK), f"out={lab.out}", *server.overrides()]
        # The first size only warms up imports and caches.
        for cells in (2, 80, 160, 240):
            lab.run(*settings, sweep(cells // 2))
            with cProfile.Profile() as profile:
                assert preview([*settings, sweep(cells)])["pending"] == cells // 2
            counts.append(pstats.Stats(profile).total_calls)
    assert counts[3] - counts[2] < 1.01 * (counts[2] - counts[1])


@given(st.lists(st.lists(st.dictionaries(KEYS, st.lists(VALUES, max_size=1), max_size=3), max_size=2), max_size=6))
def test_layers_laid_by_halves_equal_layers_laid_one_by_one(layers):
    assert repr(overlay_all(layers)) == repr(reduce(overlay, layers, [{}]))


@given(st.dictionaries(KEYS, VALUES, max_size=6))
def test_a_tree_merges_its_keys_in_order_and_leaves_their_values_alone(values):
    before = copy.deepcopy(values)
    trees = [reduce(lambda inner, name: {name: inner}, reversed(key), value) for key, value in values.items()]
    assert repr(nested(values)) == repr(reduce(merged, trees, {}))
    assert values == before
