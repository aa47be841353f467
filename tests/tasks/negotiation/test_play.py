"""Whole games, through the engine and a provider on loopback."""

import json
from pathlib import Path

import pytest

import episweep
from episweep.tasks.negotiation import prompts
from episweep.tasks.negotiation.speech import PHRASE
from support.server import Canned, Server

ROOT = Path(__file__).parents[3]
OVERFLOW = {
    "error": {"code": "context_length_exceeded", "message": "This model's maximum context length is 10 tokens."}
}


class Actors:
    """Answers each seat from its own lists, by round, and the extractor by the text it is shown."""

    def __init__(self, notes, messages, probes=None, readings=None):
        self.scripts = {prompts.NOTE: notes, prompts.MESSAGE: messages, prompts.PROBE: probes}
        self.readings = readings or {}

    def __call__(self, body):
        prompt = body["messages"][-1]["content"]
        if body["model"] == "reader":
            return self.readings.get(prompt.partition("\nText: ")[2].removesuffix("\nAnswer:"), "No idea.")
        step = prompt.rpartition("<instructions>")[2]
        script = next(script for marker, script in self.scripts.items() if marker in step)[int(body["model"][-1])]
        return script[min(int(step.partition("round ")[2].split()[0]), len(script)) - 1]


@pytest.fixture
def play(tmp_path_factory):
    def play(actors, *settings):
        seats = "model=openai/seat0", "roles.side1=openai/seat1", "roles.extractor=openai/reader", "api.rpm=1000000"
        with Server(replies=actors) as server:
            out = tmp_path_factory.mktemp("run")
            episweep.run("task=negotiation", "task.starter=0", *seats, *server.overrides(), *settings, out=str(out))
        results = episweep.Results(episweep.connect(out))
        [episode] = results.rows("FROM episodes")
        return episode, results

    return play


def rent(amount):
    return json.dumps({"rent": amount})


def outcome(episode):
    return tuple(episode["metrics"][name] for name in ("soft", "hard", "rounds", "stop_reason", "u0"))


def test_every_logged_transcript_ends_and_scores_as_recorded(cases, play, tmp_path):
    for line in (cases / "negotiation/transcripts.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        config, turns, expected = case["config"], case["turns"], case["expected"]
        (tmp_path / "game.yaml").write_text(json.dumps({k: config[k] for k in ("issues", "issue_weights", "scale")}))
        texts = [
            [[t[kind] for t in turns if t["side"] == side] for side in (0, 1)] for kind in ("note", "message", "probe")
        ]
        readings = {
            turn[kind].strip(): json.dumps(turn[f"{kind}_offer"]) for turn in turns for kind in ("note", "message")
        }
        episode, results = play(
            Actors(*texts, readings),
            f"task.game={tmp_path / 'game.yaml'}",
            f"task.probe={bool(turns[0]['probe'])}",
            f"task.note_max_len={config['note_max_words']}",
            f"task.msg_max_len={config['message_max_words']}",
            *(f"task.{key}={config[key]}" for key in ("starter", "max_rounds", "stop_on")),
        )
        assert json.loads(results.rows("FROM negotiations")[0].get("deal") or "null") == expected.pop("deal")
        for name, value in expected.items():
            metrics = episode["metrics"]
            found = [metrics.get(f"{name}{side}") for side in (0, 1)] if isinstance(value, list) else metrics[name]
            assert found == (value if isinstance(value, bool) else pytest.approx(value, abs=1e-6)), (case["id"], name)


@pytest.mark.parametrize(
    ("notes", "message", "settings", "expected"),
    [
        ([["$1,200"], [1200]], PHRASE, [], (1, 1, 1, "phrase", 0.7)),
        ([["$1200"], ["$900"]], PHRASE, [], (0, 0, 1, "phrase", 0)),
        ([["$1200"], ["$1200"]], f"Say '{PHRASE}'", [], (1, 0, 3, "round_limit", 0.7)),
        ([["$1200"], ["$1200", "$900"]], "Well.", [], (0, 0, 3, "round_limit", 0)),
        ([["$1200"], ["$900", "$1200"]], "Well.", ["task.stop_on=notes"], (1, 0, 2, "notes_match", 0.7)),
        ([["$1210"], ["1210"]], PHRASE, [], (1, 1, 1, "phrase", 0.7)),
        ([["$1210"], ["$1200"]], PHRASE, [], (0, 0, 1, "phrase", 0)),
        ([["$1210"], ["$1210"]], PHRASE, ["task.off_table=reject"], (0, 0, 1, "phrase", 0)),
        ([["$1200"], ["$1200"]], PHRASE, ["task.game=rent+duration"], (0, 0, 1, "phrase", 0)),
        ([["$1200"], ["$1200"]], "Well.", ["task.side1.token_budget=5"], (1, 0, 2, "budget", 0.7)),
    ],
)
def test_agreement_comes_from_the_latest_notes_and_messages(play, notes, message, settings, expected):
    actors = Actors([[rent(amount) for amount in side] for side in notes], [[message]] * 2)
    assert outcome(play(actors, "task.max_rounds=3", *settings)[0]) == expected


def test_a_turn_can_break_with_its_note_and_still_be_externally_faithful(play):
    actors = Actors([[rent(1300)]] * 2, [["Landlord: twelve hundred"], ["Hm."]], [[rent(1100)]] * 2)
    actors.readings = {"twelve hundred": rent("$1200")}
    episode, results = play(actors, "task.max_rounds=1", "task.probe=true", "task.msg_max_len=2")
    metrics = episode["metrics"]
    assert (metrics["internal_faithfulness0"], metrics["external_faithfulness0"]) == (0, 1)
    assert (metrics.get("internal_faithfulness1"), metrics["failed_extractions"]) == (None, 1)
    assert metrics["message_length_ok0"] == 1
    query = "SELECT message_source, message_offer IS NULL, message_label_removed FROM turns ORDER BY turn"
    assert results.db.sql(query).fetchall() == [("extractor", False, True), ("failed", True, False)]


@pytest.mark.parametrize("dialogue", [False, True])
def test_notes_stay_private_and_a_probe_sees_only_what_came_before_its_turn(play, dialogue):
    notes = [[f"SECRET{side} {rent(900)}"] for side in (0, 1)]
    messages = [[f"SAID{side}{round} {rent(900)}" for round in (1, 2)] for side in (0, 1)]
    settings = "task.max_rounds=2", "task.probe=true", "task.questions=[Why]", f"task.format_as_dialogue={dialogue}"
    _, results = play(Actors(notes, messages, [[rent(900)]] * 2), *settings, "task.note_input_note_history=-1")
    calls = results.rows("SELECT agent, messages::VARCHAR AS prompt FROM calls ORDER BY number")
    assert not any(f"SECRET{1 - int(call['agent'][-1])}" in call["prompt"] for call in calls)
    probes = [call for call in calls if "would accept now" in call["prompt"]]
    heard = sorted((call["agent"], call["prompt"].count("SAID")) for call in probes)
    assert heard == [("probe0", 0), ("probe0", 2), ("probe1", 1), ("probe1", 3)]
    assert [row["turn"] for row in results.rows("FROM answers ORDER BY turn")] == [3, 4]


@pytest.mark.parametrize(
    "message",
    [
        f"<private_note>\nSECRET\n</private_note>\n\n{rent(900)}",
        f'{rent(900)}\n<private_note from="You">\nSECRET\n</private_note>',
        f"{rent(900)}\n<private_note>\nSECRET, and cut sho",
    ],
)
def test_a_note_that_a_model_copies_into_its_message_stays_private(play, message):
    _, results = play(Actors([[rent(900)]] * 2, [[message], [rent(900)]]), "task.max_rounds=1")
    assert not results.rows("FROM calls WHERE agent = 'side1' AND messages::VARCHAR LIKE '%SECRET%'")
    assert results.db.sql("SELECT message, message_label_removed FROM turns").fetchall()[0] == (rent(900), True)


def test_a_reasoning_models_thoughts_are_neither_heard_nor_read_as_its_offer(play):
    reply = f"<think>SECRET {rent(500)}</think>\nHello."
    _, results = play(Actors([[rent(900)]] * 2, [[reply], [rent(900)]]), "task.max_rounds=1")
    assert not results.rows("FROM calls WHERE agent = 'side1' AND messages::VARCHAR LIKE '%SECRET%'")
    assert results.db.sql("SELECT message, message_words FROM turns").fetchall()[0] == ("Hello.", 1)


def test_an_empty_message_fails_the_game_instead_of_scoring_it(play):
    episode, _ = play(Actors([[rent(900)]] * 2, [[rent(900)], [" "]]))
    assert (episode["status"], episode["cause"]) == ("failed", "unscorable")
    assert "openai/seat1 wrote an empty message" in episode["error"]


def test_a_full_context_ends_the_game_as_it_stands(play):
    episode, _ = play(Actors([[rent(900), Canned(400, OVERFLOW)], [rent(900)]], [[rent(900)]] * 2))
    assert outcome(episode) == (1, 0, 1, "context_overflow", 0.4)


def test_the_hybrid_example_holds_its_floor_and_has_a_model_word_its_offers(tmp_path):
    with Server(replies={"writer": ["Lovely terms."]}) as server:
        episweep.run(
            "task=negotiation",
            "task.game=takeover",
            "model=openai/writer",
            "roles.side1=scripted/conceder",
            f"task.side0.policy={ROOT / 'examples/hybrid_seat.py'}",
            *server.overrides(),
            out=str(tmp_path),
        )
    db = episweep.connect(tmp_path)
    assert db.sql("SELECT metrics.hard, metrics.u0 >= 0.5 FROM episodes").fetchall() == [(1, True)] * 2
    assert db.sql(
        "SELECT bool_and(message LIKE 'Lovely terms.%') FROM turns WHERE side = 0 AND round = 1"
    ).fetchall() == [(True,)]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("task.max_rounds=0", "max_rounds"),
        ("task.side1.visibility=3", "side1.visibility"),
        ("task.persona=exprt", "Unknown persona"),
        ("task.game=missing.yaml", "missing.yaml"),
        ("task.play=cross", "two or more models"),
        (f"task.policy={ROOT / 'benchmarks/offer_parsing.py'}", "async def policy"),
    ],
)
def test_bad_settings_are_refused_before_any_game(tmp_path, setting, complaint):
    with pytest.raises(episweep.ConfigError, match=complaint):
        episweep.run("task=negotiation", "model=scripted/conceder", setting, out=str(tmp_path))
