import random
import re

import pytest

import episweep
from episweep.tasks.dialogue.reporting.critics import accuracy_report, rejudge_report
from episweep.tasks.dialogue.reporting.planners import report
from episweep.tasks.dialogue.reporting.transcripts import transcript

# For each item: its list price and target, and the turn and price of the deal.
DEALS = {"lamp": (150, 100, 2, 135), "car": (6200, 3100, 5, 5000), "desk": (265, 243, 8, 265), "boat": (9, 5, 99, 0)}


def tables(sections):
    return {section.name: section.rows for section in sections if not isinstance(section, episweep.Note)}


def haggling(body):
    """A guided buyer gets the deals above. An unguided one closes every deal but the last at turn 5."""
    text = body["messages"][-1]["content"]
    if body["model"] == "planner":
        return "greet" if "Guided." not in text else "counter"
    if body["model"] == "critic":
        _, _, turn, price = DEALS[re.search(r"what does the (\w+) cost", text)[1]]
        done = text.count("Guided.") >= turn or (price and text.count("Plain.") >= 5)
        return f"Deal at ${price}." if done else "No deal."
    if body["model"] == "agent":
        return "Guided." if "For your next reply" in body["messages"][0]["content"] else "Plain."
    return "Hm."


@pytest.fixture
def compared(play, write_cases, listing):
    file = write_cases([listing(listed, target, item) for item, (listed, target, _, _) in DEALS.items()])
    settings = "task.planner=standard,proactive", "roles.planner=openai/planner", "task.critic_samples=1"
    return play(haggling, "task=bargaining", f"task.cases={file}", *settings)[0]


def test_the_report_gives_the_figures_of_a_worked_example(compared):
    found = tables(report(compared))
    [row] = [row for row in found["planners"] if row["planner"] == "proactive"]
    assert (row["success_rate"], row["average_turns"], row["relative_success"]) == (0.75, 5.75, 0)
    assert row["sale_to_list"] == pytest.approx(0.1718, abs=1e-4)
    assert row["success_rate_low"] < 0.75 < row["success_rate_high"]
    assert (row["planned"], row["scored"], row["critic_samples"], row["deal_quorum"]) == (4, 4, 1, 1)

    [row] = [row for row in found["success_by_turn"] if row["planner"] == "proactive"]
    assert [row[f"turn_{turn}"] for turn in range(1, 9)] == [0, 0.25, 0.25, 0.25, 0.5, 0.5, 0.5, 0.75]
    assert (found["relative_curve"][4]["turn"], found["relative_curve"][4]["relative_success"]) == (5, -0.25)

    assert {row["label"]: row["share"] for row in found["label_shares"]} == {"greet": 4 / 23, "counter": 19 / 23}
    assert found["label_entropy"][0]["entropy_bits"] == pytest.approx(0.6666, abs=1e-4)

    assert {row["role"] for row in found["cost_by_role"]} == {"agent", "user", "critic", "planner"}
    [billed] = compared.rows("SELECT sum(cost_usd) AS usd FROM calls")
    assert sum(row["cost_usd"] for row in found["cost_by_role"]) == pytest.approx(billed["usd"])

    [episode] = compared.rows("FROM episodes WHERE metrics.turns = 2")
    lines = list(transcript(compared, episode["episode_id"]))
    assert [line.speaker for line in lines] == ["Buyer", "Seller", *["Planner", "Buyer", "Seller", "Critic"] * 2]
    assert lines[-1].text == "Turn 2: 1 deal. Goal met. Price 135. Value 0.3. Reward 0.3."


def test_a_planner_is_compared_only_with_a_standard_that_met_the_same_conditions(play, tmp_path):
    for settings in (["task.max_turns=1"], ["task.max_turns=2", "task.planner=proactive"]):
        results, _ = play(lambda body: "Yes.", "task=support", "task.critic_samples=1", *settings, out=tmp_path / "run")
    rows = tables(report(results))["planners"]
    assert {(row["planner"], row["setting"]) for row in rows} == {
        ("standard", "max_turns=1"),
        ("proactive", "max_turns=2"),
    }
    assert all("relative_success" not in row for row in rows)


def test_judging_again_asks_only_the_new_critic_and_bounds_what_it_cannot_know(compared, play):
    def stricter(body):
        return "No deal." if "lamp" in str(body) else haggling(body)

    results, bodies = play(stricter, "task=dialogue_rejudge", f"task.run={compared.folder}", "task.critic_samples=1")
    assert {body["model"] for body in bodies} == {"critic"}
    [row] = [row for row in tables(rejudge_report(results))["rejudged"] if "proactive" in row["source"]]
    assert (row["first_success_rate"], row["success_rate"], row["change"]) == (0.75, 0.5, -0.25)
    assert (row["cut_short"], row["at_most"], row["average_turns"]) == (1, 0.75, 7.25)


def test_critic_f1_is_given_for_one_sample_and_for_all(play, write_cases, listing):
    pairs = [
        ("deal", "Deal at $9."),
        ("deal", "No."),
        ("no_deal", "No."),
        ("no_deal", "No."),
        ("no_deal", "Deal at $9."),
    ]
    file = write_cases(listing(verdict=gold, dialog=[{"speaker": "usr", "text": f"<{said}>"}]) for gold, said in pairs)
    settings = "task=dialogue_critic", f"task.transcripts={file}"
    results, _ = play(lambda body: re.search("<(.*)>", str(body))[1], *settings)
    [row] = tables(accuracy_report(results))["critic_f1"]
    assert (row["f1_one_sample"], row["f1_all_samples"]) == pytest.approx((0.5833, 0.5833), abs=1e-4)


def test_many_samples_beat_one_where_the_critic_is_noisy(play, write_cases):
    rng = random.Random(0)
    opening = {"emotion_type": "fear", "problem_type": "work", "situation": "Help."}
    rows = [
        opening | {"verdict": gold, "dialog": [{"speaker": "usr", "text": f"<{gold}>"}]}
        for gold in ["same", "solved"] * 20
    ]

    def noisy(body):
        return re.search("<(.*)>", str(body))[1] if rng.random() < 0.6 else rng.choice(["worse", "better"])

    settings = "task=dialogue_critic", "task.of=support", f"task.transcripts={write_cases(rows)}"
    [row] = tables(accuracy_report(play(noisy, *settings, "task.critic_samples=15")[0]))["critic_f1"]
    assert row["gain"] == pytest.approx(row["f1_all_samples"] - row["f1_one_sample"])
    assert row["gain"] > 0
