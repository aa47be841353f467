"""A task of one's own: episweep run task=examples/small_talk.py model=scripted/echo task.turns=2,4 seed='range(5)'"""

from dataclasses import dataclass

from episweep import Episode, task


@dataclass(frozen=True)
class Params:
    turns: int = 6


@task
async def small_talk(params: Params, episode: Episode) -> dict[str, float]:
    host = episode.agent("host", system="You are the host.", defaults={"max_tokens": 1000})
    guest = episode.agent("guest", system="You are the guest.", defaults={"max_tokens": 1000})
    text = f"Topic {episode.rng.randrange(100)}, seed {episode.seed}."
    for turn in range(params.turns):
        text = await (guest if turn % 2 else host).reply(text)
    return {"last_words": len(text.split())}
