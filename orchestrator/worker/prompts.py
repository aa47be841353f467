"""The distinct messages of an episode. Each is checked, hashed and journalled once, however often it is sent."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgspec

from episweep.authoring.reply import Message
from episweep.storage.records import Text

_IMAGE_TOKENS = 4096
_IMAGE = re.compile(rb'"type":"(?:input_)?image(?:_url)?"')
_INLINE_IMAGE = re.compile(rb'(?<="data:image/)[^"]*')
_encode = msgspec.json.Encoder(
    enc_hook=lambda value: str.__str__(value) if isinstance(value, str) else dict(value)
).encode


class Prompts:
    """A prompt is a list of places in `messages`, which holds copies that the task cannot change."""

    __slots__ = ("_fresh", "_places", "_rich", "digests", "messages", "sizes")

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.digests: list[bytes] = []
        self.sizes: list[int] = []
        self._places: dict[Any, int] = {}
        self._rich: set[int] = set()
        self._fresh: list[Text] = []

    def places(self, messages: Sequence[Message]) -> list[int]:
        known, prompt = self._places, []
        for message in messages:
            try:
                place = known.get((message["role"], message["content"])) if len(message) == 2 else None
            except (KeyError, TypeError):
                place = None
            prompt.append(self._add(message) if place is None else place)
        return prompt

    def _add(self, message: Message) -> int:
        role = message.get("role") if hasattr(message, "get") else None
        if not isinstance(role, str):
            raise TypeError(f"A message is a mapping with a role and content, not {message!r:.80}.")
        content, place = message.get("content"), len(self.messages)
        if type(content) is str and type(role) is str and len(message) == 2:
            encoded = _encode(copy := {"role": role, "content": content})
            self._places[role, content] = place
            self._fresh.append((role, content, None))
        elif (encoded := _encode(message)) in self._places:
            return self._places[encoded]
        else:
            copy = msgspec.json.decode(encoded)
            shown = copy.get("content") if isinstance(content, str | None) else _encode(content).decode()
            self._places[encoded] = place
            self._fresh.append((copy["role"], shown, encoded.decode()))
            self._rich.add(place)
        self.messages.append(copy)
        self.digests.append(sha256(encoded).digest()[:12])
        self.sizes.append(_size(encoded) if place in self._rich else len(encoded))
        return place

    def take_fresh(self) -> list[Text]:
        """The messages that the journal does not have yet."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def is_rich(self, prompt: Sequence[int]) -> bool:
        """Whether a message holds more than a role and text."""
        return bool(self._rich) and not self._rich.isdisjoint(prompt)


def _size(encoded: bytes) -> int:
    """A bound on the message's tokens. An image's do not follow from its bytes, nor from those of its address."""
    return len(_INLINE_IMAGE.sub(b"", encoded)) + _IMAGE_TOKENS * len(_IMAGE.findall(encoded))
