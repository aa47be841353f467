"""The dialogue as an Episweep task."""

from dataclasses import dataclass

from lines import SYSTEMS, opening

from episweep import Episode, task


@dataclass(frozen=True)
class Params:
    turns: int = 20
    topic: int = 0


@task
async def dialogue(params: Params, episode: Episode) -> dict[str, float]:
    agents = [episode.agent(name, system=system) for name, system in SYSTEMS.items()]
    text = opening(episode.seed, params.topic)
    for turn in range(params.turns):
        text = await agents[turn % 2].reply(text)
    return {"last_length": len(text)}
