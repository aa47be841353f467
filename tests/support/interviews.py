"""A task of ten prompts, for tests that edit it, reuse its replies or fork it."""

INTERVIEW = """
QUESTIONS = [f"Question {number}?" for number in range(9)] + ["Anything else?"]

@dataclass(frozen=True)
class Params:
    mood: str = "calm"

@task
async def interview(params: Params, episode: Episode):
    guest = episode.agent("guest", system=f"You are {params.mood}.")
    for question in QUESTIONS:
        answer = await guest.reply(question)
    episode.record("last_words", text=answer, sizes=[len(answer), 1], more={"seed": episode.seed})
    return {"letters": len(answer), "mood": params.mood}
"""
OTHER_LAST_PROMPT = ("Anything else?", "Any last words?")
VERSION_2 = ("@task", "@task(version=2)")


def write(lab, *edits, code=INTERVIEW):
    """Write the task with each `(old, new)` replaced, and give the override that names it."""
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    return lab.task(code, "interview.py")
