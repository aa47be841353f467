"""Plays a function as a task that calls its model through `episode.endpoint`, with OpenAI's own client."""

import episweep
from support.lazy import openai
from support.server import ToolCalls
from support.server_shapes import assistant_turns

HELLO = [{"role": "user", "content": "Hello."}]
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {}}}


def client_of(api, **options):
    return openai.AsyncOpenAI(base_url=api.base_url, api_key=api.key, **options)


def through_endpoint(use, **options):
    """The task whose metrics are those of `await use(client)`."""

    @episweep.task
    async def borrowed(params, episode):
        async with episode.endpoint("clerk") as api, client_of(api, **options) as client:
            return await use(client)

    return borrowed


def play(lab, server, task, *settings, model="openai/m"):
    """Run the task, and give the cause and the error of each episode that failed."""
    lab.run(f"model={model}", *server.overrides(), *settings, task=task)
    return failures(lab)


def failures(lab):
    return lab.sql("SELECT cause, error FROM episodes WHERE status != 'ok'")


async def say(client, text="Hello.", **sampling):
    completion = await client.chat.completions.create(model="any", messages=[HELLO[0] | {"content": text}], **sampling)
    return completion.choices[0].message.content


def look_twice(body):
    if assistant_turns(body) < 2:
        return ToolCalls(("look", {}), ("look", {"again": True}), text="Let me see." * assistant_turns(body))
    return "Two cats."
