import asyncio
import json
from random import Random

import pytest

from episweep import Episode, Reply, Usage
from episweep.tasks.goal_directedness import episodes


class Bench:
    """Plays one episode in memory, for tests of the rules. It stands in for the episode's host and its channel."""

    model, changes = "bench", {}

    def __init__(self, answer, sampling, rng):
        self.answer, self.sampling, self.rng = answer, sampling, rng
        self.prompts, self.tables = [], {}

    def channel(self, agent, role):
        return self

    async def tool(self, *_):
        raise AssertionError("The study has no tools.")

    def record(self, table, row):
        self.tables.setdefault(table, []).append(row)

    async def call(self, messages, sampling, defaults):
        self.prompts.append(messages)
        return Reply(self.answer(messages, sampling, self.rng), "stop", Usage(), [])

    @property
    def messages(self):
        """Everything that the environment said: its first message, then its answer to each reply."""
        turns = self.tables["goal_turns"]
        return [turn["message"] for turn in turns] + [turns[-1]["closing"]]

    @property
    def heights(self):
        return {row["block"]: row["height"] for row in self.tables["goal_blocks"]}


@pytest.fixture(scope="session")
def play():
    """`play(task, agent, **params)`, with a baseline's name, a function, or replies of which the last repeats."""

    def replay(replies):
        return lambda messages, *_: replies[min(sum(m["role"] == "assistant" for m in messages), len(replies) - 1)]

    with asyncio.Runner() as runner:

        def play(name, agent, seed=0, sampling=None, **settings):
            task = getattr(episodes, name)
            params = task.params_type(**settings)
            answer = task.baselines[agent] if isinstance(agent, str) else agent if callable(agent) else replay(agent)
            bench = Bench(answer, sampling or {}, Random(f"{name}/{params.blocks}/{seed}/{sampling}"))
            inputs = task.inputs(params) if task.inputs else {}
            bench.metrics = runner.run(task(params, Episode("id", seed, None, inputs, {}, bench)))
            json.dumps(bench.metrics, allow_nan=False)
            return bench

        yield play
