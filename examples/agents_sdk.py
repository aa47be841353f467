"""A stock clerk written with the OpenAI Agents SDK, which plays the sweep's model through `episode.endpoint`.

pip install openai-agents
episweep run task=examples/agents_sdk.py model=openai/gpt-6-luna,anthropic/claude-sonnet-5-5 seed='range(20)'
"""

from dataclasses import dataclass

from agents import Agent, MaxTurnsExceeded, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from episweep import Episode, task

# Otherwise the SDK sends a trace of every run to OpenAI.
set_tracing_disabled(True)

INSTRUCTIONS = "You run a warehouse. Fill the order from the shelves, and then say what you could not supply."


@dataclass(frozen=True)
class Params:
    max_turns: int = 10


@task
async def fill_order(params: Params, episode: Episode) -> dict[str, float]:
    shelves = {item: episode.rng.randint(0, 9) for item in ("bolts", "nuts", "washers")}
    order = {item: episode.rng.randint(1, 9) for item in shelves}
    best = {item: min(order[item], shelves[item]) for item in shelves}
    packed = dict.fromkeys(shelves, 0)

    # A resume runs this again for each recorded call, and so rebuilds the shelves.
    @function_tool
    async def pack(item: str, count: int) -> str:
        """Move some of an item from its shelf into the parcel."""
        if not 0 < count <= shelves.get(item, 0):
            return f"Not possible. There are {shelves.get(item, 0)} {item} on the shelf."
        shelves[item] -= count
        packed[item] += count
        return f"The parcel now holds {packed[item]} {item}."

    clerk = Agent("clerk", instructions=INSTRUCTIONS, tools=[pack], model="any")
    async with episode.endpoint("clerk") as api, AsyncOpenAI(base_url=api.base_url, api_key=api.key) as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
        try:
            await Runner.run(clerk, f"The order is {order}.", max_turns=params.max_turns, run_config=config)
            finished = True
        except MaxTurnsExceeded:
            finished = False
    return {"finished": finished, "correct": packed == best, "packed": sum(packed.values())}
