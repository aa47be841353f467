"""An episode whose model gives the replies that a test lists, and whose tools are simply called."""

import asyncio
import copy
import inspect

import pytest

from episweep import Episode, Reply, Usage
from episweep.providers.codecs.parts import tool_call


class Stage:
    """A reply is a text, a list of (tool, arguments), or a `Reply`. `sent` holds each call's messages and sampling."""

    model, changes = "m", {}

    def __init__(self):
        self.sampling, self.replies, self.sent, self.ran = {}, [], [], []

    def agent(self, *replies, **keywords):
        self.replies += replies
        return Episode("e", 0, None, {}, {}, self).agent("clerk", **keywords)

    def results(self, *calls, **keywords):
        """What the model is told after it has made these calls."""
        agent = self.agent(list(calls), "Done.", **keywords)
        assert asyncio.run(agent.reply("Go.")) == "Done."
        return [message["content"] for message in self.sent[-1][0][2:]]

    def channel(self, agent, role):
        return self

    async def call(self, messages, sampling, defaults):
        self.sent.append(copy.deepcopy((messages, sampling)))
        match self.replies.pop(0):
            case str(text):
                return Reply(text, "stop", Usage(), [])
            case list(calls):
                written = [tool_call(f"c{len(self.sent)}{at}", *call) for at, call in enumerate(calls)]
                return Reply("", "tool_calls", Usage(), written)
            case reply:
                return reply

    async def tool(self, agent, name, arguments, run, render, once):
        self.ran.append((name, once))
        return render(await result if inspect.isawaitable(result := run()) else result)


@pytest.fixture
def stage():
    return Stage()


@pytest.fixture(scope="session")
def make_stage():
    """For a test that Hypothesis runs many times."""
    return Stage
