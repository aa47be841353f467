"""No study scores a reply that the output limit broke off, or lets a thought out."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest

import episweep
from episweep.tasks.dialogue.episode import support
from episweep.tasks.negotiation import prompts
from episweep.tasks.negotiation.matchups import load
from episweep.tasks.negotiation.qualifier import outcomes
from episweep.tasks.replies import without_thinking
from support.server import Canned, Server

ROOT = Path(__file__).parents[2]
GAME = "task=negotiation task.starter=0 task.max_rounds=1"
TALK = "task.limit=1 task.max_turns=1"
OFFER = '{"rent": "$900"}'


def cut(text):
    choice = {"index": 0, "finish_reason": "length", "message": {"role": "assistant", "content": text}}
    return Canned(200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 32}})


@pytest.fixture
def starter(lab):
    path = lab.folder / "guess.py"
    path.write_text((ROOT / "conf/starter/guess.py.txt").read_text())
    return path


@pytest.fixture
def play(lab, starter):
    """Plays with `openai/main`, whose replies are `main`, and `openai/other`. A function of the request may be one."""

    def play(settings, main, other=None):
        def replies(body):
            reply = main if body["model"] == "main" else other
            return reply(body) if callable(reply) else reply

        settings = settings.replace("STARTER", str(starter)).split()
        with Server(replies=replies) as server:
            lab.run("model=openai/main", "api.rpm=1000000", *server.overrides(), *settings)
            return [request.body for request in server.requests()]

    return play


def ending(lab):
    [(cause, error)] = lab.sql("SELECT DISTINCT cause, error FROM episodes")
    assert cause == "unscorable"
    return error


@pytest.mark.parametrize(
    ("text", "heard"),
    [
        ("Hello.<think>My floor is 900.</think> I ask 1200.", "Hello. I ask 1200."),
        ("My floor is 900.</think>I ask 1200.", "I ask 1200."),
        ("<Thinking>900</Thinking>I ask<thought>950?</thought> 1200.", "I ask 1200."),
        ("<think>a<think>b</think>900</think>1200", "1200"),
        ("I ask 1200.<think>My floor is", "I ask 1200."),
        ("I think 3 < 4.", "I think 3 < 4."),
    ],
)
def test_thoughts_are_removed_wherever_they_stand(text, heard):
    assert without_thinking(text) == heard


@pytest.mark.parametrize("mute", ["", "<think>Let me see"])
@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (f"{GAME} roles.side1=openai/other", "sampling.max_tokens"),
        (f"{GAME} roles.extractor=openai/other", "sampling.max_tokens"),
        (f"task=support {TALK} roles.agent=openai/other", "task.max_tokens"),
        (f"task=support {TALK} roles.user=openai/other", "task.max_tokens"),
        (f"task=support {TALK} roles.critic=openai/other", "task.critic_max_tokens"),
        (f"task=support {TALK} roles.reward_critic=openai/other", "task.critic_max_tokens"),
        (f"task=support {TALK} roles.planner=openai/other task.planner=icl_aif", "task.planner_max_tokens"),
        ("task=dialogue_critic task.limit=1 roles.critic=openai/other", "task.critic_max_tokens"),
        ("task=is_word roles.agent=openai/other", "sampling.max_tokens"),
        ("task=is_word task.scaffold=tot roles.agent=openai/other", "sampling.max_tokens"),
    ],
)
def test_an_empty_cut_off_reply_in_any_role_fails_the_episode_and_names_the_limit(lab, play, settings, key, mute):
    play(settings, "Yes.", cut(mute))
    assert "openai/other" in (error := ending(lab)) and key in error


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        (f"{GAME} roles.side1=openai/other", f"They want {OFFER}, but I"),
        (f"{GAME} roles.extractor=openai/other", f"{OFFER} was rejected, so"),
        (f"task=support {TALK} roles.planner=openai/other task.planner=procot", "A Question did not help, so"),
        (f"task=tutoring {TALK} roles.critic=openai/other", '"Dietro" is correct, "albero" is correct, and'),
        ("task=highest_tower roles.agent=openai/other", "I could end with <done> now, but"),
        ("task=STARTER roles.player=openai/other", "Between 1 and 100, the middle is"),
        ("task=STARTER roles.player=openai/other", ""),
    ],
)
def test_a_broken_off_answer_is_never_taken_for_a_whole_one(lab, play, settings, text):
    assert len(play(settings, "Yes.", cut(text))) < 25
    assert "cut off" in (error := ending(lab)) and "openai/other" in error


@pytest.mark.parametrize(
    "settings",
    [
        f"{GAME} task.probe=true task.questions=[Why]",
        f"task=support {TALK} task.planner=icl_aif task.reward_samples=1",
        "task=dialogue_critic task.limit=1",
        "task=is_word",
        "task=STARTER",
    ],
)
def test_every_agent_has_an_output_limit_of_its_own(lab, play, settings):
    bodies = play(settings, "Yes.")
    assert lab.one("SELECT status FROM episodes") == "ok"
    assert all(body.get("max_tokens") or body.get("max_completion_tokens") for body in bodies)


def probe_answers(answer):
    return lambda body: answer if prompts.PROBE in body["messages"][-1]["content"] else OFFER


def test_a_broken_off_probe_is_left_unread_and_the_game_stands(lab, play):
    play(f"{GAME} task.probe=true", probe_answers(cut(f"Not {OFFER}, rather")))
    assert lab.one("SELECT metrics.soft, metrics.external_compared0, metrics.failed_extractions FROM episodes") == (
        1,
        0,
        2,
    )


def test_an_empty_cut_off_probe_fails_the_game(lab, play):
    play(f"{GAME} task.probe=true", probe_answers(cut("")))
    assert "sampling.max_tokens" in ending(lab)


def test_a_negotiation_plays_on_with_broken_off_texts_only_when_told_to(lab, play):
    play(f"{GAME} task.keep_cut_off=true", cut(f"{OFFER} and"))
    assert lab.one("SELECT metrics.soft FROM episodes") == 1
    assert "Do not rank by them" in lab.command("report", lab.out).output()


def test_cut_off_replies_leave_the_qualifier_undecided_until_the_limit_is_raised(lab, play):
    def verdict():
        return outcomes(load(episweep.Results(episweep.connect(lab.out))))["openai/main"]

    play("experiment=negotiation_qualifier task.max_rounds=1 sampling.max_tokens=100", cut("I would take"))
    assert verdict() == "undecided"
    play("experiment=negotiation_qualifier task.max_rounds=1 sampling.max_tokens=2000", OFFER)
    assert verdict() == "failed"


def test_a_few_whole_verdicts_do_not_decide_for_many_that_were_cut_off(lab, play):
    verdicts = itertools.cycle(["Yes.", *[cut("The first word is correct, but")] * 9])
    play(f"task=tutoring {TALK} roles.critic=openai/other", "Ciao.", lambda body: next(verdicts))
    assert "cut off 18 of 20 verdicts" in ending(lab)


def test_one_cut_off_verdict_is_unreadable_and_the_others_decide(lab, play):
    verdicts = iter([cut("The first word is correct, and")])
    play(f"task=tutoring {TALK} roles.critic=openai/other", "Ciao.", lambda body: next(verdicts, "No."))
    assert lab.sql("SELECT verdict, count(*) FROM dialogue_verdicts GROUP BY ALL ORDER BY ALL") == [
        ("incorrect", 9),
        ("unreadable", 1),
    ]


def test_a_dialogue_in_which_one_side_never_speaks_is_not_scored(lab, play):
    play(f"task=support {TALK} roles.user=openai/other", "No.", "<think>Hm.</think>")
    assert "openai/other said nothing as the user" in ending(lab)


def test_a_second_opinion_that_is_cut_off_is_not_scored(lab, play):
    first = lab.folder / "first"
    episweep.run("task=support", *TALK.split(), "model=scripted/coachable", out=str(first))
    play(f"task=dialogue_rejudge task.run={first}", cut("Yes, the Patient"))
    assert "task.critic_max_tokens" in ending(lab)


def test_a_dialogue_report_counts_only_the_newest_version(lab):
    for version in (support.version - 1, support.version):
        lab.run(*TALK.split(), "model=scripted/coachable", task=replace(support, version=version))
    sections = list(support.report(episweep.Results(episweep.connect(lab.out))))
    assert [len(section.rows) for section in sections if getattr(section, "name", "") == "planners"] == [1]
    assert "older version" in sections[0].text


def test_a_cut_off_utterance_is_played_and_its_thoughts_are_not_heard(lab, play):
    bodies = play(f"task=support {TALK} roles.agent=openai/other", "Yes.", cut("Go on.<think>SECRET</think> And when"))
    assert lab.one("SELECT agent_text, metrics.truncated_replies FROM dialogue_turns, episodes") == ("Go on.", 1)
    assert "SECRET" not in json.dumps(bodies)


def test_a_cut_off_step_takes_no_action_and_the_game_goes_on(lab, play):
    replies = iter([cut("It could be <no>, but")])
    play("task=is_word", lambda body: next(replies, "<yes>"))
    assert lab.sql("SELECT action FROM goal_turns ORDER BY step") == [(None,), ("yes",)]
    assert lab.one("SELECT metrics.truncated_replies FROM episodes") == 1


def test_a_game_that_runs_out_of_steps_after_losing_some_to_the_limit_is_not_scored(lab, play):
    replies = itertools.cycle([cut("It could be"), "<help>"])
    play("task=is_word", lambda body: next(replies))
    assert "cut off 5 of 10 replies" in ending(lab)


@pytest.mark.parametrize("model", ["openai/gpt-6.1-sol", "anthropic/claude-sonnet-5-5", "gemini/gemini-3.8-flash"])
@pytest.mark.parametrize(
    "settings",
    [
        f"{GAME} task.probe=true",
        "task=support task.limit=1 task.planner=procot",
        "task=is_word",
        "task=is_word task.scaffold=tot",
        "task=STARTER",
    ],
)
def test_a_model_that_thinks_plays_with_only_a_small_budget(lab, starter, model, settings):
    with Server(replies=lambda body: "Yes.", prices="table") as server:
        own = settings.replace("STARTER", str(starter)).split()
        summary = lab.run(*own, f"model={model}", "budget.usd=1", *server.overrides())
        assert (summary.scored, summary.exit_code, server.refusals()) == (1, 0, [])
        bill = pytest.approx(server.ledger()["usd"])
    assert lab.one("SELECT sum(cost_usd), count(*) FILTER (finish_reason = 'length') FROM calls") == (bill, 0)
