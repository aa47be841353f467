"""An interview of ten questions. Its outcome is drawn at the cell's `rate`, in the place of a real model's."""

from dataclasses import dataclass

from episweep import Episode, task

QUESTIONS = [f"Tell me about year {year} of your career." for year in range(1, 10)] + ["Is there anything else?"]


@dataclass(frozen=True)
class Params:
    rate: float = 0.5


@task(version=1)
async def study(params: Params, episode: Episode) -> dict[str, float]:
    guest = episode.agent("guest", system=f"You are candidate {episode.seed} for a job.")
    for question in QUESTIONS:
        answer = await guest.reply(question)
    return {"hired": episode.rng.random() < params.rate, "length": len(answer)}
