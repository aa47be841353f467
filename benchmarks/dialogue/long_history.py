"""The tool loop with results that never repeat each other, so that their size on disk means something."""

import base64
import re
from dataclasses import dataclass
from pydoc_data.topics import topics
from random import Random

from lines import READER, request

from episweep import Episode, task

WORDS = re.findall(r"\b[A-Za-z]+\b[,.]?", " ".join(topics.values()))


@dataclass(frozen=True)
class Params:
    turns: int = 60
    result_bytes: int = 4000
    screenshots: bool = False


@task(max_calls=10_000)
async def long_history(params: Params, episode: Episode) -> dict[str, float]:
    def read(number: int) -> object:
        """Read one page of the archive."""
        rng, size = Random(f"{episode.seed} {number}"), params.result_bytes
        if not params.screenshots:
            return " ".join(rng.choices(WORDS, k=size // 5))[:size]
        # Like a PNG, random bytes do not compress.
        image = base64.b64encode(rng.randbytes(size)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}

    agent = episode.agent("reader", system=READER, tools=[read], max_tool_turns=params.turns)
    await agent.reply(request(episode.seed, params.turns))
    return {"messages": len(agent.history)}
