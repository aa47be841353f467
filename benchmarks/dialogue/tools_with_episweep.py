"""The tool loop as an Episweep task."""

from dataclasses import dataclass

from lines import READER, page, request

from episweep import Episode, task


@dataclass(frozen=True)
class Params:
    turns: int = 60


@task
async def tool_loop(params: Params, episode: Episode) -> dict[str, float]:
    async def read(number: int) -> str:
        """Read one page of the archive.

        Args:
            number: The page's number.
        """
        return page(number)

    answer = await episode.agent("reader", system=READER, tools=[read]).reply(request(episode.seed, params.turns))
    return {"last_length": len(answer)}
