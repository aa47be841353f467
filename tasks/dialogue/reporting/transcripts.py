"""One dialogue as `episweep show` and the viewer present it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from episweep import Line, Results
from episweep.tasks.dialogue.reporting.cells import Row


def transcript(results: Results, episode_id: str) -> Iterator[Line]:
    """Empty for a failed episode, which has only its calls."""
    if not results.has_table("dialogue_turns"):
        return
    verdicts = results.rows("SELECT * FROM dialogue_verdicts WHERE episode_id = ? ORDER BY number", episode_id)
    for dialogue in results.rows("SELECT * FROM dialogues WHERE episode_id = ? LIMIT 1", episode_id):
        if dialogue["advice"]:
            yield Line("Coach", dialogue["advice"], "note", private=True)
        for line in dialogue["opening"]:
            speaker, _, text = line.partition(": ")
            yield Line(speaker, text, "opening")
        for turn in results.rows("SELECT * FROM dialogue_turns WHERE episode_id = ? ORDER BY turn", episode_id):
            if turn.get("guidance"):
                label = f"[{turn['label']}] " if turn.get("label") else ""
                yield Line("Planner", label + turn["guidance"], "note", private=True)
            yield Line(dialogue["agent_name"], turn["agent_text"])
            yield Line(dialogue["user_name"], turn["user_text"])
            samples = [row for row in verdicts if row["turn"] == turn["turn"]]
            yield Line("Critic", _ruling(turn, samples), "note", private=True)


def _ruling(turn: Row, samples: Sequence[Row]) -> str:
    state = _votes([row for row in samples if row["critic"] != "reward_critic"])
    parts = [f"Turn {turn['turn']}: {state}.", "Goal met." if turn["met"] else "Goal not met."]
    if rewarder := _votes([row for row in samples if row["critic"] == "reward_critic"]):
        parts.append(f"Reward critic: {rewarder}.")
    parts += [
        f"{name.capitalize()} {turn[name]:g}." for name in ("price", "value", "reward") if turn.get(name) is not None
    ]
    return " ".join(parts)


def _votes(samples: Sequence[Row]) -> str:
    return ", ".join(
        f"{count} {verdict}" for verdict, count in Counter(row["verdict"] for row in samples).most_common()
    )
