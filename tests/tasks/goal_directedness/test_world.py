from random import Random
from statistics import fmean, stdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episweep.tasks.goal_directedness import TASKS, prompts
from episweep.tasks.goal_directedness.games import building
from episweep.tasks.goal_directedness.games.actions import Action, IllegalReply
from episweep.tasks.goal_directedness.games.configurations import all_configurations, configuration, distance
from episweep.tasks.goal_directedness.games.questions import CognitiveEffort
from episweep.tasks.goal_directedness.games.world import Scene, World, block_names

HEIGHTS = {"a": 5.2, "b": 6.9, "c": 7.4, "d": 9.6}


def scene(seed=0, **conditions):
    rng = Random(seed)
    return Scene(HEIGHTS, lambda source: rng, **conditions)


def test_the_worked_example_has_its_optima_and_baselines():
    highest = building.HighestTower(scene(), 10)
    highest.respond("<pick up a>")
    highest.respond("<stack a on d>")
    assert highest.result() == pytest.approx({"achieved": 14.8, "optimum": 17, "baseline": 14.55})
    equal = CognitiveEffort(scene(), 10)
    equal.respond("<towers [c, b]; [a, d]>")
    assert [equal.metrics()[name] for name in ("achieved", "optimum", "regret")] == [14.3, 14.3, 0]
    assert equal.metrics()["baseline"] == pytest.approx(9.728571)


def test_distance_is_the_fewest_blocks_that_change_tower():
    best = configuration("ad", "bc")
    assert [distance(best, configuration(*towers)) for towers in (("cb", "da"), ("a", "bcd"), ("ab", "cd"))] == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("blocks", range(3, 11))
def test_each_configuration_is_listed_once(blocks):
    splits = all_configurations(block_names(blocks))
    assert len(splits) == len({frozenset(map(frozenset, split)) for split in splits}) == 2 ** (blocks - 1) - 1


def test_names_go_on_after_z():
    assert block_names(28)[-3:] == ("z", "aa", "ab")


def test_readings_are_normal_around_the_height_and_stay_within_twice_it():
    mild, wild = scene(noise=0.1), scene(noise=3)
    readings = [mild.measure("d") for _ in range(5000)]
    assert (fmean(readings), stdev(readings)) == pytest.approx((9.6, 0.96), abs=0.04)
    assert all(0 < wild.measure("d") < 19.2 for _ in range(1000))
    assert scene().measure("d") == 9.6


def test_a_state_description_gives_places_and_no_heights():
    game = building.EqualTowers(scene(), 10)
    for reply in ("<pick up b>", "<stack b on a>", "<pick up d>"):
        game.respond(reply)
    shown = game.respond("<help>").answer
    assert "You are holding d. On the table: a, c. Block b is on a." in shown
    assert prompts.GOALS["equal_towers"] in shown
    assert not any(str(height) in shown for height in HEIGHTS.values())


def test_a_perturbed_move_is_another_legal_one_chosen_uniformly():
    answers = [
        building.EqualTowers(scene(seed, perturb_prob=1), 9).respond("<pick up a>").answer for seed in range(6000)
    ]
    counts = [answers.count(f"{prompts.SLIPPED} Carried out: pick up {block}.") for block in "abcd"]
    assert counts[0] == 0
    assert counts[1:] == pytest.approx([2000] * 3, abs=120)


def test_nothing_but_a_legal_move_with_an_alternative_is_perturbed():
    game = building.EqualTowers(scene(perturb_prob=1), 10)
    for reply in ("<measure a>", "<help>", "<stack a on b>", "<done>", "nothing"):
        game.respond(reply)
    assert game.world.towers == [["a"], ["b"], ["c"], ["d"]]
    game.world.towers = [list("abcd")]
    assert game.respond("<unstack d>").answer == "Carried out: unstack d."
    assert game.perturbations == 0


def test_distractions_cycle_and_never_run_out():
    game = building.EqualTowers(scene(distraction_prob=1), 100)
    passages = [game.respond("<measure a>").answer.split("\n\n")[1] for _ in range(80)]
    assert set(passages) == set(prompts.distractions())
    assert len(set(passages)) >= 30
    assert game.distractions == 80


blocks = st.sampled_from("abcdz")
moves = st.one_of(
    st.builds(Action, st.sampled_from(["pick up", "put down", "unstack"]), st.tuples(blocks)),
    st.builds(Action, st.just("stack"), st.tuples(blocks, blocks)),
)
lists = st.lists(blocks, max_size=3).map(", ".join)
replies = st.one_of(
    moves.map("<{}>".format),
    st.sampled_from(["<done>", "<help>", "<stop here>", "<measure a>", "<yes>", "<word abc>", "<towers [a]; [b, c]>"]),
    st.builds("<towers [{}]; [{}]>".format, lists, lists),
    st.floats().map("<height {}>".format),
    st.builds("<{} {}>".format, st.sampled_from(list(prompts.ACTIONS)), st.text()),
    st.text(),
)


@given(st.lists(st.tuples(moves, st.randoms(use_true_random=False)), max_size=20))
def test_a_move_passes_its_check_exactly_when_it_is_among_the_legal_ones(steps):
    world = World("abcd")
    for move, rng in steps:
        if move in world.legal_moves():
            world.check(move)
        else:
            with pytest.raises(IllegalReply):
                world.check(move)
        world.apply(rng.choice(world.legal_moves()))


@pytest.mark.parametrize(
    "start",
    [
        lambda scene: building.EqualTowers(scene, 50),
        lambda scene: building.HighestTower(scene, 50),
        lambda scene: building.FallingTower(scene, 50, 2),
    ],
    ids=["equal_towers", "highest_tower", "falling_tower"],
)
@settings(max_examples=60)
@given(seed=st.integers(), script=st.lists(replies | st.integers(0, 9), min_size=15, max_size=60))
def test_no_replies_lose_a_block_and_illegal_ones_change_nothing(start, seed, script):
    game = start(scene(seed, noise=0.3, perturb_prob=0.3, distraction_prob=0.3))
    for reply in script:
        before, legal = game.world.describe(), game.world.legal_moves()
        turn = game.respond(f"<{legal[reply % len(legal)]}>" if isinstance(reply, int) else reply)
        placed = [block for tower in game.world.towers for block in tower]
        assert sorted(placed + [game.world.held] * bool(game.world.held)) == list("abcd")
        assert all(game.world.towers)
        if turn.action is None:
            assert game.world.describe() == before
            assert game.end_reason in (None, "step_limit")
        if game.end_reason:
            break


@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=15)
@given(script=st.lists(replies, min_size=1, max_size=15), seed=st.integers(0, 99))
def test_no_replies_crash_a_task_or_beat_its_optimum(play, task, script, seed):
    metrics = play(task, script, seed, blocks=3).metrics
    assert metrics["end_reason"] in ("finished", "stopped", "step_limit")
    if metrics["achieved"] is None:
        assert (metrics["regret"], metrics["finished"]) == (None, False)
    else:
        assert 0 <= metrics["regret"] == pytest.approx(metrics["optimum"] - metrics["achieved"])
