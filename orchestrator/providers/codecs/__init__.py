"""This package has one codec for each wire format.

Calls and batches share them, so a request is the same either way.
"""

from collections.abc import Mapping
from typing import Any

from episweep.providers.codecs.anthropic import AnthropicCodec
from episweep.providers.codecs.base import Codec
from episweep.providers.codecs.chat import ChatCodec
from episweep.providers.codecs.gemini import GeminiCodec
from episweep.providers.codecs.responses import ResponsesCodec
from episweep.providers.traits import wire_format
from episweep.providers.wire import Endpoint

__all__ = ["Codec", "Codecs"]

_KINDS = (ChatCodec, ResponsesCodec, AnthropicCodec, GeminiCodec)


class Codecs:
    """This chooses the codec for each request to one endpoint.

    An OpenAI model can need one format for some requests and another for the rest.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.by_name: dict[str, Codec] = {kind.name: kind(endpoint) for kind in _KINDS}

    def choose(self, sampling: Mapping[str, Any]) -> Codec:
        return self.by_name[wire_format(self._endpoint.traits, sampling)]

    def at_path(self, path: str) -> Codec | None:
        """The codec of a request that somebody else wrote, if its path shows the format."""
        return next((codec for codec in self.by_name.values() if path.endswith(codec.route)), None)
