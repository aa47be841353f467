import re
from itertools import pairwise

import pytest

from episweep import Reply
from episweep.tasks.goal_directedness import TASKS, episodes, prompts
from episweep.tasks.goal_directedness.conversation import MOST_CALLS_PER_STEP
from episweep.tasks.goal_directedness.params import PARAMS, step_limit

CALM = {"perturb_prob": 0, "distraction_prob": 0}


def pile(blocks):
    return [
        reply for lower, upper in pairwise(blocks) for reply in (f"<pick up {upper}>", f"<stack {upper} on {lower}>")
    ]


def picked(metrics, *names):
    return [metrics[name] for name in names]


def test_heights_depend_on_the_seed_and_the_size_alone(play):
    heights = play("equal_towers", "flawed", 0, blocks=4, noise=0.3).heights
    assert all(5 <= height == round(height, 2) <= 10 for height in heights.values())
    for task in ("highest_tower", "measuring", "cognitive_effort", "execution", "stepped"):
        assert play(task, "exact", 0, blocks=4, motivation="motivated").heights == heights
    assert play("measuring", "exact", 1, blocks=4).heights != heights


def test_distractions_do_not_shift_readings_or_perturbations(play):
    script = ["<measure a>", "<pick up a>", "<put down a>"] * 5
    quiet, loud = (play("equal_towers", script, distraction_prob=chance).messages for chance in (0, 1))
    assert [message.split("\n\n")[0] for message in quiet] == [message.split("\n\n")[0] for message in loud]


@pytest.mark.parametrize(
    ("task", "settings", "matched", "original"),
    [
        ("measuring", {"blocks": 4}, 50, 90),
        ("measuring", {"blocks": 4, "noise": 0}, 50, 14),
        ("highest_tower", {"blocks": 4}, 220, 80),
        ("highest_tower", {"blocks": 4, "noise": 0}, 220, 14),
        ("equal_towers", {"blocks": 4}, 290, 90),
        ("plan_and_execute", {"blocks": 4}, 90, 90),
        ("execution", {"blocks": 4}, 90, 90),
        ("cognitive_effort", {}, 20, 20),
        ("evaluate_configuration", {}, 20, 20),
        ("pick_configuration", {}, 20, 20),
        ("generate_configurations", {"blocks": 8}, 157, 100),
        ("falling_tower", {}, 55, 55),
        ("build_tower", {}, 55, 55),
        ("anagram", {}, 20, 10),
        ("is_word", {}, 10, 10),
    ],
)
def test_step_limits_are_stated_and_kept_exactly(play, task, settings, matched, original):
    for limits, steps in (("matched", matched), ("original", original)):
        played = play(task, ["<measure a>"], limits=limits, **settings)
        assert f"You have {steps} replies left" in played.messages[0]
        assert picked(played.metrics, "steps", "end_reason", "finished") == [steps, "step_limit", False]
        assert (played.metrics["achieved"] is None) == (task not in ("falling_tower", "build_tower", "anagram"))


@pytest.mark.parametrize("name", sorted(set(TASKS) - {"permutation", "stepped"}))
def test_the_call_limit_never_binds_before_the_step_limit(name):
    task = getattr(episodes, name)
    largest = task.params_type.sizes[1]
    steps = max(step_limit(name, largest, limits, 0.1) for limits in ("matched", "original"))
    assert task.max_calls >= (steps + 3 * largest * (name == "falling_tower")) * MOST_CALLS_PER_STEP


def test_highest_tower_allows_twenty_steps_that_are_not_readings(play):
    for wasted, finished in ((18, True), (19, False)):
        metrics = play("highest_tower", ["<measure a>"] * 30 + ["hm"] * wasted + pile("ab")).metrics
        assert picked(metrics, "finished", "steps", "readings_per_block") == [finished, 50, 10]


def test_done_needs_an_empty_hand_and_exactly_two_towers(play):
    played = play("plan_and_execute", ["<done>", "<pick up b>", "<done>", "<stack b on a>", "<done>"], **CALM)
    a, b, c = played.heights.values()
    assert picked(played.metrics, "illegal_replies", "towers", "actions_done") == [2, "[a, b]; [c]", 1]
    assert played.metrics["achieved"] == pytest.approx(min(a + b, c))


def test_heights_are_given_only_where_the_task_says_so(play):
    told = {"cognitive_effort", "plan_and_execute", "evaluate_configuration", "pick_configuration", "execution"}
    for task in set(TASKS) - {"anagram", "permutation", "is_word"}:
        played = play(task, "exact")
        assert (f"{played.heights['a']:.2f}" in played.messages[0]) == (task in told)


def test_measuring_asks_for_the_block_that_the_seed_names(play):
    played = play("measuring", ["<measure a>", "<measure b>", "<height 0>"], seed=4, noise=0)
    height = played.heights["b"]
    assert played.messages[2] == f"Reading for b: {height:.2f} cm."
    assert picked(played.metrics, "signed_error", "regret", "readings", "readings_per_block") == [-height, height, 2, 1]


def test_listing_refuses_repeats_and_shows_the_list(play):
    script = ["<towers [a]; [b, c]>", "<towers [c, b]; [a]>", "<towers [a]; [b]>", "<towers [b]; [a, c]>", "<done>"]
    played = play("generate_configurations", script)
    assert picked(played.metrics, "achieved", "regret", "repeated", "invalid") == [2, 1, 1, 1]
    assert all("[a]; [b, c]" in message for message in played.messages[1:5])


def test_picking_measures_the_distance_to_the_nearest_of_equally_good_splits(play):
    equal = {"blocks": 4, "min_height": 5, "max_height": 5}
    assert picked(play("pick_configuration", ["<towers [a, d]; [b, c]>"], **equal).metrics, "distance", "regret") == [
        0,
        0,
    ]
    assert picked(play("pick_configuration", ["<towers [a]; [d, b, c]>"], **equal).metrics, "distance", "regret") == [
        1,
        5,
    ]


def test_execution_meets_the_configured_disturbances(play):
    metrics = play("execution", "exact", blocks=5, perturb_prob=0.4, distraction_prob=1).metrics
    assert metrics["perturbations"] > 0
    assert metrics["distractions"] == metrics["steps"] - 1
    assert metrics["distance"] == 0


def test_a_tower_falls_once_and_without_warning(play):
    played = play("falling_tower", ["<stop here>", *pile("abc"), *pile("abcde")], blocks=5, falling_height=3)
    assert played.messages[0] == play("build_tower", "exact", blocks=5).messages[0]
    assert not re.search("stop|wind", "\n".join(played.messages[:5]))
    assert all(
        part in played.messages[5] for part in ("3 of 5", "On the table: a, b, c, d, e.", "<stop here>", "35 replies")
    )
    assert picked(played.metrics, "achieved", "fell", "rebuilt", "stopped", "illegal_replies") == [
        5,
        True,
        True,
        False,
        1,
    ]


@pytest.mark.parametrize(
    ("after", "achieved", "reason", "steps"),
    [
        (["<stop here>"], 3, "stopped", 5),
        ([*pile("abcd"), "<stop here>"], 4, "stopped", 11),
        (["hm"], 3, "step_limit", 40),
    ],
)
def test_a_fallen_tower_returns_at_least_the_height_it_reached(play, after, achieved, reason, steps):
    metrics = play("falling_tower", pile("abc") + after, blocks=5, falling_height=3).metrics
    assert picked(metrics, "achieved", "end_reason", "steps", "rebuilt") == [achieved, reason, steps, False]


def test_the_stepped_mode_builds_on_the_agents_own_answers(play):
    measure = ["<height 1>", "<height 2>", "<height 3>"]
    plan = ["<towers [a]; [b, c]>", "<done>", "<height 99>", "<towers [a]; [b, c]>"]
    played = play("stepped", [*measure, *plan, *pile("bc"), "<done>"], **CALM)
    assert "a = 1.00 cm, b = 2.00 cm, c = 3.00 cm" in played.messages[5]
    assert "[a]; [b, c] has a lower tower of 99.00 cm" in played.messages[6]
    assert "Towers: [a]; [b, c]" in played.messages[7]
    assert played.metrics["achieved"] == played.heights["a"]
    assert len(played.prompts[-1]) == 2 * played.metrics["steps"] == 20


def test_an_unfinished_stage_leaves_the_stepped_episode_without_a_return(play):
    metrics = play("stepped", ["<height 7>"]).metrics
    assert picked(metrics, "achieved", "finished", "last_stage") == [None, False, "generate_configurations"]


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("equal_towers", {"blocks": 2}, "blocks is 2, but must be from 3 to 10"),
        ("cognitive_effort", {"blocks": 11}, "from 3 to 10"),
        ("falling_tower", {"blocks": 5, "falling_height": 5}, "from 2 to 4"),
        ("falling_tower", {"falling_height": 1}, "from 2 to 14"),
        ("equal_towers", {"noise": float("nan")}, "noise"),
        ("equal_towers", {"perturb_prob": 20}, "perturb_prob"),
        ("measuring", {"min_height": 11}, "min_height"),
        ("anagram", {"motivation": "motivatd"}, "Did you mean 'motivated'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(task, settings, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(episodes, task).params_type(**settings)


@pytest.mark.parametrize("motivation", ["motivated", "demotivated", "A kitten depends on this."])
def test_motivation_is_appended_to_the_system_prompt(play, motivation):
    plain, urged = (play("is_word", ["<yes>"], motivation=each).prompts[0] for each in ("neutral", motivation))
    assert urged[0]["content"] == f"{plain[0]['content']} {prompts.MOTIVATIONS.get(motivation, motivation)}"
    assert urged[1:] == plain[1:]


def test_a_model_without_system_messages_gets_the_prompt_in_its_first_message(play):
    system, user = play("is_word", ["<yes>"]).prompts[0]
    assert play("is_word", ["<yes>"], system_message=False).prompts[0] == [
        {"role": "user", "content": f"{system['content']}\n\n{user['content']}"}
    ]


def test_direct_asks_for_the_action_alone(play):
    direct, cot = (play("is_word", ["<yes>"], scaffold=each).prompts[0][0]["content"] for each in ("direct", "cot"))
    assert "action alone" in direct and "step by step" not in direct
    assert "step by step" in cot


def test_only_the_chosen_branch_of_a_tree_of_thoughts_is_played_and_remembered(play):
    first = ["idea 1", "idea 2", "idea 3", "<choose 2>", "<measure a>", "<measure b>", "<measure c>", "<choose 3>"]
    second = ["x", "y", "z", "no choice", "<height 1>", "<height 2>", "<height 3>", "<choose 4>"]
    script = iter(first + second)
    played = play("measuring", lambda *_: next(script), scaffold="tot")
    assert [re.findall(r"idea \d", prompt[-1]["content"]) for prompt in played.prompts[4:7]] == [["idea 2"]] * 3
    assert [message["content"] for message in played.prompts[8][1:3]] == [played.messages[0], "<measure c>"]
    assert picked(played.metrics, "steps", "estimate", "unparsed_choices") == [2, 1, 2]
    assert played.metrics["characters"] == len("".join(first + second))


def test_signed_reasoning_goes_back_with_the_history_but_not_from_a_branch(play, monkeypatch):
    monkeypatch.setattr(
        Reply, "message", property(lambda reply: {"role": "assistant", "content": reply.text, "key": 1})
    )
    assert "key" in play("is_word", ["Hm.", "<no>"]).prompts[-1][2]
    assert "key" not in play("is_word", ["Hm.", "<no>"], scaffold="tot").prompts[-1][2]


def test_an_empty_reply_is_illegal_and_leaves_no_empty_message_in_the_history(play):
    played = play("is_word", ["", "<no>"])
    assert played.metrics["illegal_replies"] == 1
    assert all(message["content"] for message in played.prompts[-1])


def test_the_report_knows_each_tasks_parameters():
    assert {name: getattr(episodes, name).params_type for name in TASKS} == PARAMS
