"""What a model call returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens as the provider reported them. Input includes the cached tokens, and output includes reasoning."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Reply:
    """One sample from a model. `text` is empty if the model wrote none; tool calls are in OpenAI's shape."""

    text: str
    finish_reason: str | None
    usage: Usage
    tool_calls: list[dict[str, Any]]

    @property
    def truncated(self) -> bool:
        """Whether the output limit cut the reply short."""
        return self.finish_reason == "length"
