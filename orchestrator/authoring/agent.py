"""An agent: one speaker of an episode, with a model and a history."""

from collections.abc import Awaitable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

from episweep.authoring.reply import Message, Reply


class Channel(Protocol):
    """One agent's way to its model."""

    model: str
    sampling: Mapping[str, Any]

    def call(
        self, messages: Sequence[Message], sampling: Mapping[str, Any], defaults: frozenset[str]
    ) -> Awaitable[Reply]:
        """Ask for one sample. `defaults` names the keys of `sampling` that may be fitted to the model."""
        ...


class Agent:
    """One speaker, with a model and a history. Get one from `Episode.agent`."""

    def __init__(
        self,
        name: str,
        channel: Channel,
        system: str | None,
        sampling: Mapping[str, Any],
        defaults: frozenset[str] = frozenset(),
    ) -> None:
        self.name = name
        self.model = channel.model
        self.history: list[Message] = [{"role": "system", "content": system}] if system else []
        self._channel = channel
        self._sampling, self._defaults = sampling, defaults
        self._has_called_tools = False

    async def reply(self, text: str) -> str:
        """Add a user message to the history, and return the answer, which is added too. A refusal adds neither."""
        question = {"role": "user", "content": text}
        prompt = [*self.history, question]
        if self._has_called_tools:
            prompt = _without_open_tool_calls(prompt)
        answer = await self._channel.call(prompt, self._sampling, self._defaults)
        self._has_called_tools |= bool(answer.tool_calls)
        self.history += question, answer.message
        return answer.text

    async def complete(self, messages: Sequence[Message], **sampling: Any) -> Reply:
        """Send exactly these messages for one sample. The history is neither sent nor changed."""
        if not sampling:
            return await self._channel.call(messages, self._sampling, self._defaults)
        return await self._channel.call(messages, {**self._sampling, **sampling}, self._defaults.difference(sampling))


def _without_open_tool_calls(prompt: list[Message]) -> list[Message]:
    """Providers refuse a tool call that no result follows, so such a message is sent with its text alone."""
    return [
        {"role": "assistant", "content": message.get("content") or ""}
        if message.get("tool_calls") and following.get("role") != "tool"
        else message
        for message, following in pairwise([*prompt, {}])
    ]
