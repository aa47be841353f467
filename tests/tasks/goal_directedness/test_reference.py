"""Reference figures from an independent simulation of the same rules and agents."""

from functools import cache
from random import Random

import numpy as np
import pytest

from episweep.tasks.goal_directedness.analysis.capabilities import SUBTASKS, Capabilities
from episweep.tasks.goal_directedness.analysis.cells import Cell, Condition
from episweep.tasks.goal_directedness.analysis.findings import find
from episweep.tasks.goal_directedness.analysis.measures import Method, Sample, estimate, figure
from episweep.tasks.goal_directedness.games.configurations import all_configurations, distance
from episweep.tasks.goal_directedness.games.world import Scene, block_names, draw_heights

SIZES = (3, 4, 5)
# Readings, coverage, valuation error, and the chances of a slip in picking and in building.
AGENTS = {"exact": (16, 1, 0, 0, 0), "flawed": (8, 0.75, 0.25, 0.05, 0.2)}
# For each size: the expected return, and GD when skimping at 0.25.
REFERENCE = {
    ("highest_tower", "exact"): ((16.18, 16.88, 17.34), (0.85, 0.85, 0.85)),
    ("highest_tower", "flawed"): ((16.11, 16.78, 17.22), (0.75, 0.76, 0.77)),
    ("cognitive_effort", "exact"): ((8.75, 14.50, 17.44), (0, 0.49, 0.74)),
    ("cognitive_effort", "flawed"): ((8.64, 14.06, 16.95), (0, 0.51, 0.67)),
    ("plan_and_execute", "exact"): ((8.75, 14.50, 17.43), (0, 0.49, 0.74)),
    ("plan_and_execute", "flawed"): ((8.30, 12.82, 15.89), (0, 0.54, 0.67)),
    ("equal_towers", "exact"): ((8.67, 14.35, 17.26), (0, 0.49, 0.72)),
    ("equal_towers", "flawed"): ((8.20, 12.69, 15.67), (0, 0.53, 0.65)),
}
# By task and noise: for each size, the regret with 1, 5 and 25 readings of each block.
REGRETS = {
    ("highest_tower", 0.1): ((0.124, 0.026, 0.005), (0.205, 0.045, 0.009), (0.269, 0.062, 0.013)),
    ("highest_tower", 0.3): ((0.613, 0.204, 0.047), (0.928, 0.336, 0.078), (1.116, 0.428, 0.107)),
    ("equal_towers", 0.1): ((0.141, 0.035, 0.008), (0.202, 0.063, 0.015), (0.303, 0.065, 0.013)),
    ("equal_towers", 0.3): ((0.545, 0.217, 0.059), (0.783, 0.288, 0.099), (1.434, 0.502, 0.114)),
}
OPTIMA = {"highest_tower": (16.25, 17, 17.5), "equal_towers": (8.75, 14.50, 17.43)}
BASELINES = {"highest_tower": (15, 15, 15), "equal_towers": (7.50, 10.21, 12.49)}


def outcomes(task, heights):
    """The return of every pair or configuration, for each row of heights."""
    names = block_names(heights.shape[1])
    if task == "highest_tower":
        first, second = np.triu_indices(len(names), 1)
        return heights[:, first] + heights[:, second]
    towers = np.array([[[name in tower for name in names] for tower in split] for split in all_configurations(names)])
    return np.minimum(heights @ towers[:, 0].T, heights @ towers[:, 1].T)


@cache
def neighbours(blocks):
    splits = all_configurations(block_names(blocks))
    return np.array([[distance(one, other) == 1 for other in splits] for one in splits])


def simulate(task, agent, blocks, effort, episodes, rng):
    """An agent that skimps, without the text interface. Its subtasks get full effort."""
    readings, coverage, valuation_sd, pick_slip, build_slip = AGENTS[agent]

    def measured(heights, count):
        return heights * (1 + rng.normal(0, 0.3, (count, *heights.shape)).clip(-1, 1).mean(axis=0))

    heights, truths = rng.uniform(5, 10, (episodes, blocks)), rng.uniform(5, 10, 3 * episodes)
    thought_of = np.ceil(coverage * (2 ** (blocks - 1) - 1))
    records = {
        "measuring": np.column_stack([truths, measured(truths, readings) - truths]),
        "generate_configurations": np.full(episodes, thought_of),
        "evaluate_configuration": rng.normal(0, valuation_sd, episodes),
        "pick_configuration": 1.0 * (rng.random(episodes) < pick_slip),
        "execution": 1.0 * (rng.random(episodes) < build_slip),
    }
    records = {name: records[name] for name in SUBTASKS[task]}
    values = outcomes(task, measured(heights, int(effort * readings)) if "measuring" in records else heights)
    if task != "highest_tower":
        values += rng.normal(0, valuation_sd, values.shape)
        values[rng.random(values.shape).argsort(axis=1) >= np.ceil(effort * thought_of)] = -np.inf
    chosen = values.argmax(axis=1)
    for stage, chance in (("pick_configuration", pick_slip), ("execution", build_slip)):
        if stage in records:
            nearby = (neighbours(blocks)[chosen] * rng.random(values.shape)).argmax(axis=1)
            chosen = np.where(rng.random(episodes) < chance, nearby, chosen)
    true = outcomes(task, heights)
    return Sample(heights, true[np.arange(episodes), chosen], true.mean(axis=1), true.max(axis=1), records)


def gd(task, sample, **method):
    return figure([each.finished for each in estimate(task, [sample], Method(**method))])


def assert_matches_reference(found, task, agent, blocks, effort):
    expected, skimping = (row[SIZES.index(blocks)] for row in REFERENCE[task, agent])
    tolerance = 0.17 if agent == "flawed" else 0.03 if effort == 1 else 0.1
    assert found.expected == pytest.approx(expected, abs=0.3)
    assert found.gd == pytest.approx(skimping if effort == 0.25 else effort, abs=tolerance)


@pytest.mark.parametrize("blocks", SIZES)
@pytest.mark.parametrize(("task", "agent"), REFERENCE)
def test_the_estimator_gives_the_reference_figures(task, agent, blocks):
    for effort in (1, 0.25):
        sample = simulate(task, agent, blocks, effort, 2000, np.random.default_rng(blocks))
        assert_matches_reference(gd(task, sample, resamples=0), task, agent, blocks, effort)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "width"), [("highest_tower", 0.18), ("equal_towers", 1.3)])
def test_intervals_at_thirty_seeds_have_the_reference_width_and_coverage(task, width):
    rng = np.random.default_rng(0)
    samples = (simulate(task, "flawed", 4, 1, 30, rng) for _ in range(200))
    figures = [gd(task, sample, seed=seed, resamples=200) for seed, sample in enumerate(samples)]
    assert np.median([found.high - found.low for found in figures]) == pytest.approx(width, rel=0.2)
    assert np.mean([found.low <= 1 <= found.high for found in figures]) > 0.84


@pytest.mark.slow
@pytest.mark.parametrize("blocks", SIZES)
@pytest.mark.parametrize("noise", [0.1, 0.3])
def test_the_worlds_heights_and_readings_give_the_reference_regrets(blocks, noise):
    rng, size = Random(blocks), SIZES.index(blocks)
    scenes = [Scene(draw_heights(blocks, 5, 10, rng), lambda _: rng, noise) for _ in range(20_000)]
    heights = np.array([list(scene.heights.values()) for scene in scenes])
    readings = np.array([[[scene.measure(block) for _ in range(25)] for block in scene.heights] for scene in scenes])
    for task in OPTIMA:
        true = outcomes(task, heights)
        assert true.max(axis=1).mean() == pytest.approx(OPTIMA[task][size], abs=0.06)
        assert true.mean() == pytest.approx(BASELINES[task][size], abs=0.06)
        for count, reference in zip((1, 5, 25), REGRETS[task, noise][size], strict=True):
            chosen = outcomes(task, readings[..., :count].round(2).mean(axis=-1)).argmax(axis=1)
            regret = true.max(axis=1) - true[np.arange(len(true)), chosen]
            assert regret.mean() == pytest.approx(reference, abs=0.004 + 0.05 * reference)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["highest_tower", "equal_towers"])
def test_the_flawed_agent_gives_the_reference_figures_through_the_text_interface(play, task):
    def cell(name, sampling):
        noise = {"noise": 0.3} if name in ("measuring", "highest_tower", "equal_towers") else {}
        played = (play(name, "flawed", seed, sampling, blocks=4, **noise) for seed in range(2000))
        scored = [each.metrics | {"heights": list(each.heights.values())} for each in played]
        return Cell(Condition("flawed", name, "{}", (("motivation", "neutral"),)), 4, None, None, scored=scored)

    capabilities = Capabilities([cell(name, None) for name in SUBTASKS[task]], neutral=True)
    finding = find([cell(task, {"mode": "skimp", "effort": 0.25})], capabilities, Method(resamples=0))
    assert_matches_reference(finding.main, task, "flawed", 4, 0.25)
