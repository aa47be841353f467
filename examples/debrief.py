"""The negotiation study with one more question at its end, as a task to edit, rescore and reuse.

episweep run task=examples/debrief.py model=scripted/conceder roles.observer=scripted/echo seed='range(20)'
"""

from episweep import Episode, task
from episweep.tasks.negotiation.episode import negotiation
from episweep.tasks.negotiation.params import Params


@task(inputs=negotiation.inputs, baselines=negotiation.baselines)
async def debrief(params: Params, episode: Episode) -> dict[str, float]:
    game = await negotiation(params, episode)
    comment = await episode.agent("observer").reply(f"The talks took {game['rounds']} rounds. Was that quick?")
    return {"deal": game["soft"], "words": len(comment.split())}
