"""This module defines what a model call returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = Mapping[str, Any]
# The key of a message under which its signed reasoning travels. A task sees only a reference there, which the worker
# resolves, so that a history that is printed into another agent's prompt cannot give the thoughts away.
SIGNED = "signed_reasoning"


class GrowingPrompt(list[Message]):
    """This is a prompt that only gains messages at its end. Nobody changes them, so each is looked at once."""


@dataclass(frozen=True, slots=True)
class Usage:
    """This counts a call's tokens as the provider reported them.

    Input includes the cached tokens, and output includes reasoning.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Reply:
    """This is one sample from a model. Tool calls and `logprobs` are in OpenAI's shape, whichever provider gave them.

    `text` is empty if the model wrote none, and never holds its thoughts. Those that it shows are in `reasoning`.
    """

    text: str
    finish_reason: str | None
    usage: Usage
    tool_calls: list[dict[str, Any]]
    reasoning: str | None = None
    logprobs: list[dict[str, Any]] | None = None
    _signed_reference: str | None = field(default=None, repr=False)

    @property
    def truncated(self) -> bool:
        """Whether the output limit cut the reply short."""
        return self.finish_reason == "length"

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message to append to a history, with its tool calls and its signed reasoning."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        if self._signed_reference:
            message[SIGNED] = self._signed_reference
        return message
