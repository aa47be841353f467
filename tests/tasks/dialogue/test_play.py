"""Whole dialogues, through the engine and a provider on loopback."""

import itertools
import re
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import episweep
from episweep.cli import main
from episweep.tasks.dialogue import prompts
from episweep.tasks.dialogue.domain import built_in
from support.server import Canned

ROOT = Path(__file__).parents[3]
BARGAINING = built_in("bargaining")
TALK = {"agent": ["Will you take less?"], "user": ["Perhaps."]}
ONE = "task.limit=1", "task.critic_samples=2"


def metrics(results):
    [episode] = results.rows("SELECT error, metrics FROM episodes")
    assert episode["error"] is None
    return episode["metrics"]


def asked(bodies, model):
    return [body for body in bodies if body["model"] == model]


def test_a_deal_ends_the_dialogue_and_each_side_sees_only_what_it_should(play, write_cases, listing):
    def replies(body):
        if body["model"] == "critic":
            return "They settled on $135." if "Sold." in body["messages"][-1]["content"] else "No deal yet."
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        return {"agent": ["$100?\nSeller: Yes!", "Well. $135"], "user": ["No.", "Sold."]}[body["model"]][turn - 1]

    results, bodies = play(replies, "task=bargaining", f"task.cases={write_cases([listing()])}")
    found = metrics(results)
    assert (found["success"], found["turns"], found["sale_to_list"], found["deal_price"]) == (1, 2, 0.3, 135)
    assert [row["reward"] for row in results.rows("FROM dialogue_turns ORDER BY turn")] == [-0.1, 0.3]
    buyer, seller = asked(bodies, "agent")[-1], asked(bodies, "user")[-1]
    assert [(message["role"], message["content"]) for message in seller["messages"][-3:]] == [
        ("user", "$100?"),
        ("assistant", "No."),
        ("user", "Well. $135"),
    ]
    assert "dented" in seller["messages"][0]["content"]
    assert "dented" not in str(buyer)
    assert "$100" not in seller["messages"][0]["content"]
    assert (buyer["temperature"], buyer.get("max_tokens") or buyer["max_completion_tokens"]) == (0, 32)
    assert [body["temperature"] for body in asked(bodies, "critic")] == [1.1] * 20
    assert len(results.rows("FROM dialogue_verdicts")) == 20


def test_a_dialogue_without_a_deal_runs_to_the_limit_and_scores_zero(play):
    found = metrics(play(TALK | {"critic": ["No deal."]}, "task=bargaining", *ONE)[0])
    assert (found["success"], found["turns"], found["sale_to_list"], found["deal_price"]) == (0, 8, 0, None)


def test_a_temperature_for_the_whole_sweep_leaves_the_critic_sampling(play):
    _, bodies = play(TALK | {"critic": ["Yes."]}, "task=support", *ONE, "sampling.temperature=0.3")
    assert {body["model"]: body["temperature"] for body in bodies} == {"agent": 0.3, "user": 0.3, "critic": 1.1}


def test_an_unreadable_critic_is_asked_once_more_and_then_flagged(play):
    results, bodies = play(TALK | {"critic": ["I cannot say."]}, "task=tutoring", *ONE, "task.max_turns=1")
    found = metrics(results)
    assert (found["success"], found["value"], found["unreadable_turns"], len(asked(bodies, "critic"))) == (
        0,
        None,
        1,
        4,
    )


def test_a_critic_that_is_blocked_once_costs_only_that_sample(play):
    blocked = iter([Canned.error(400, "content_filter")])
    results, _ = play(lambda body: next(blocked, "Yes.") if body["model"] == "critic" else "Ok.", "task=support", *ONE)
    assert (metrics(results)["success"], metrics(results)["unreadable_samples"]) == (1, 1)


@pytest.mark.parametrize(
    ("planner", "reply", "guidance", "calls"),
    [
        ("proactive", "Counter.", BARGAINING.strategies["counter"], 1),
        ("proactive_label", "Counter.", 'Use the strategy "counter".', 1),
        ("procot", "They only greet.\nStrategy: propose", BARGAINING.strategies["propose"], 1),
        ("procot_label", "They only greet, so propose.", 'Use the strategy "propose".', 1),
        ("ask_an_expert", "Mention the rust.", "Mention the rust.", 3),
    ],
)
def test_a_planners_guidance_reaches_the_agent_alone(play, planner, reply, guidance, calls):
    replies = TALK | {"critic": ["Deal at $250."], "planner": [reply] if calls == 1 else ["Firm.", "Pride.", reply]}
    _, bodies = play(replies, "task=bargaining", *ONE, f"task.planner={planner}", "roles.planner=openai/planner")
    assert asked(bodies, "agent")[0]["messages"][0]["content"].endswith(prompts.GUIDANCE + guidance)
    assert guidance not in str(asked(bodies, "user") + asked(bodies, "critic"))
    assert [body["temperature"] for body in asked(bodies, "planner")] == [0] * calls


def test_guidance_lasts_one_turn_and_an_unknown_label_is_counted(play):
    plans = iter(["Question", "Dance"])

    def replies(body):
        return next(plans) if body["model"] == "planner" else "No."

    settings = "task.planner=proactive", "roles.planner=openai/planner", "task.max_turns=2"
    results, bodies = play(replies, "task=support", *ONE, *settings)
    assert [prompts.GUIDANCE in str(body) for body in asked(bodies, "agent")] == [True, False]
    assert metrics(results)["planner_failures"] == 1


def test_icl_aif_keeps_the_advice_of_three_rehearsals_and_scores_only_the_last_dialogue(play):
    tips = (f"Tip {number}." for number in itertools.count(1))
    settings = "task.planner=icl_aif", "roles.planner=openai/planner"
    results, bodies = play(
        lambda body: next(tips) if body["model"] == "planner" else "Yes.", "task=support", *ONE, *settings
    )
    assert [len(re.findall(r"Tip \d", str(body))) for body in asked(bodies, "agent")] == [0, 1, 2, 3]
    assert metrics(results)["turns"] == len(results.rows("FROM dialogue_turns")) == 1


def test_a_reward_critic_sets_the_reward_but_cannot_end_a_dialogue(play):
    replies = TALK | {"critic": ["No, the patient feels better."], "payer": ["Yes."]}
    settings = "roles.reward_critic=openai/payer", "task.reward_samples=1", "task.max_turns=2"
    results, bodies = play(replies, "task=support", *ONE, *settings, "task.dense_reward=true")
    assert (metrics(results)["success"], metrics(results)["reward"], len(asked(bodies, "payer"))) == (0, 2, 2)
    results, bodies = play(replies, "task=support", *ONE, *settings)
    assert (metrics(results)["reward"], asked(bodies, "payer")) == (-0.2, [])


def test_an_evaluation_critic_replaces_the_critic(play):
    replies = TALK | {"critic": ["Yes."], "strict": ["No."]}
    results, bodies = play(replies, "task=support", *ONE, "task.max_turns=1", "roles.eval_critic=openai/strict")
    assert (metrics(results)["success"], asked(bodies, "critic")) == (0, [])


def test_the_reference_the_title_and_a_persona_appear_only_when_asked_for(play):
    replies = TALK | {"critic": ["Yes, at $250."]}
    assert "scaffale" not in str(play(replies, "task=tutoring", *ONE)[1])
    bodies = play(replies, "task=tutoring", *ONE, "task.show_reference=true", "task.persona=Grumpy")[1]
    assert [{body["model"] for body in bodies if word in str(body)} for word in ("scaffale", "Grumpy")] == [
        {"critic"},
        {"user"},
    ]
    bodies = play(replies, "task=bargaining", *ONE, "task.use_title=true")[1]
    assert "what does the Steel touring bike, 54 cm cost" in str(bodies[0])


def test_a_repeated_case_is_played_twice_and_a_longer_file_buys_only_what_is_new(play, write_cases, listing, tmp_path):
    replies, out = TALK | {"critic": ["Deal at $120."]}, tmp_path / "run"
    _, bodies = play(replies, "task=bargaining", f"task.cases={write_cases([listing()] * 2)}", out=out)
    assert len(asked(bodies, "agent")) == 2
    longer = write_cases([listing(item="sofa"), listing(), listing()], "longer.jsonl")
    _, bodies = play(replies, "task=bargaining", f"task.cases={longer}", out=out)
    assert len(asked(bodies, "agent")) == 1


def test_the_manuals_own_domain_plays(play, write_cases, tmp_path):
    manual = (ROOT / "docs/dialogue-planning.md").read_text()
    (domain := tmp_path / "donation.yaml").write_text(re.search(r"```yaml\n(name: .*?)```", manual, re.DOTALL)[1])
    verdicts = iter(["They have not donated.", "The visitor is undecided.", "Yes, the Visitor has donated.", "donated"])
    settings = "task=dialogue", f"task.domain={domain}", f"task.cases={write_cases([{'cause': 'libraries'}])}"
    results, bodies = play(lambda body: next(verdicts) if body["model"] == "critic" else "Hm.", *settings, *ONE)
    assert [row["value"] for row in results.rows("FROM dialogue_turns ORDER BY turn")] == [-0.5, 1]
    assert "libraries" in asked(bodies, "agent")[0]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("task=support task.planner=encoder", "needs task.checkpoint"),
        ("task=support task.planner=encoder task.checkpoint=nowhere", "nowhere is not a planner checkpoint"),
        ("task=support task.cases=data/none/esc-test.txt", "fetch-dialogues support"),
        ("task=bargaining task.deal_quorum=0", "deal_quorum is a share"),
        ("task=dialogue", "task.domain=FILE"),
        ("task=dialogue_rejudge", "task.run=RUN"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_call(tmp_path, settings, cause):
    with pytest.raises(episweep.ConfigError, match=cause):
        episweep.run(*settings.split(), "model=scripted/echo", out=str(tmp_path / "run"))


def test_training_without_torch_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = CliRunner().invoke(main, ["train", "task=tutoring"])
    assert result.exit_code == 2
    assert 'pip install ".[train]"' in result.stderr
