"""The distinct messages of an episode. Each is checked, hashed and journalled once, however often it is sent."""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from operator import is_
from typing import Any, NamedTuple

import msgspec

from episweep.authoring.reply import SIGNED, GrowingPrompt, Message
from episweep.providers.untrusted import mend
from episweep.providers.wire import EncodedMessage
from episweep.storage.records import Text

IMAGE_TOKENS = 4096
# Claude and Gemini refuse an empty turn, and a conversation cannot do without its user's.
NO_TEXT = "(no text)"
_IMAGE = re.compile(rb'"type":"(?:input_)?image(?:_url)?"')
_INLINE_IMAGE = re.compile(rb'("data:image/)[^"]*')
_DOCUMENT = re.compile(rb'"type":"(?:(?:input_)?file|document|(?:input_)?(?:audio|video)(?:_url)?)"|"file_?[dD]ata":')
# A second copy of a larger message, such as an image, would cost more memory than it saves time.
_LARGEST_KEPT_JSON = 32 << 10
_TEXT_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id"}
_CALL_FIELDS = ("id", "type", "function")
_encode = msgspec.json.Encoder(
    enc_hook=lambda value: str.__str__(value) if isinstance(value, str) else dict(value)
).encode


class Thought(NamedTuple):
    """A reply's signed reasoning, which only its own `speaker` may send back. It can count as `tokens` of input."""

    speaker: tuple[str, str]
    signed: str
    tokens: int


class Attachments(NamedTuple):
    """What a prompt holds beside plain text. `is_rich` means any more than roles, text and signed reasoning."""

    is_rich: bool = False
    images: int = 0
    has_documents: bool = False


_PLAIN, _RICH = Attachments(), Attachments(is_rich=True)


class Prompt(NamedTuple):
    """The `places` of a request's messages, their `size` in all, and their `digests` in a row."""

    places: list[int]
    size: int
    digests: bytes


_NO_PROMPT = Prompt([], 0, b"")


class _SentPrompt(NamedTuple):
    """A speaker's last prompt, with the task's own list and message objects, and what those held when it was sent."""

    source: Sequence[Message]
    given: list[Message]
    copies: list[Message]
    prompt: Prompt


class Prompts:
    """A prompt is a list of places in `messages`, which holds copies that the task cannot change.

    A message's digest leaves out its signed reasoning, so a request's key does not depend on it.
    """

    __slots__ = (
        "_attached",
        "_blank",
        "_digests",
        "_journalled",
        "_last",
        "_places",
        "_plain",
        "_rich",
        "_sizes",
        "messages",
        "thoughts",
    )

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.thoughts: dict[str, Thought] = {}  # by the reference that the task sees
        self._digests: list[bytes] = []
        self._sizes = array("q")
        self._plain: dict[str, dict[Any, int]] = defaultdict(dict)  # places by role and content
        self._places: dict[Any, int] = {}  # those of all other messages
        self._rich: set[int] = set()
        self._attached: dict[int, Attachments] = {}
        self._blank: set[int] = set()
        self._journalled = 0
        self._last: dict[tuple[str, str], _SentPrompt] = {}  # by speaker, once any message is rich

    def prompt(self, messages: Sequence[Message], speaker: tuple[str, str]) -> Prompt:
        """`speaker` is the name and the model of the agent that sends the messages."""
        if not self._rich:
            return self._extended(_NO_PROMPT, self._look_up(messages, speaker))
        source, given, copies, last = self._last.get(speaker) or _SentPrompt((), [], [], _NO_PROMPT)
        count = len(given)
        has_only_grown = messages is source and type(source) is GrowingPrompt
        now = messages if type(messages) is GrowingPrompt else list(messages)
        # Comparing is far quicker than encoding. The objects must be the same, as `==` ignores the order of keys.
        if has_only_grown or (all(map(is_, now, given)) and now[:count] == copies):
            places = self._look_up(new := now[count:], speaker)
        else:
            kept = {id(each): at for each, copy, at in zip(given, copies, last.places, strict=True) if each == copy}
            places = [kept[key] if (key := id(each)) in kept else self._look_up([each], speaker)[0] for each in now]
            new, given, copies, last = now, [], [], _NO_PROMPT
        given += new
        copies += map(self._as_given, new, places)
        self._last[speaker] = _SentPrompt(messages, given, copies, prompt := self._extended(last, places))
        return prompt

    def _extended(self, prompt: Prompt, places: list[int]) -> Prompt:
        size = sum(map(self._sizes.__getitem__, places), prompt.size)
        return Prompt(prompt.places + places, size, prompt.digests + b"".join(map(self._digests.__getitem__, places)))

    def _as_given(self, message: Message, place: int) -> Message:
        copy = self.messages[place]
        return {**copy, SIGNED: message[SIGNED]} if SIGNED in message else copy

    def _look_up(self, messages: Sequence[Message], speaker: tuple[str, str]) -> list[int]:
        plain, prompt = self._plain, []
        for message in messages:
            try:
                if len(message) == 2:
                    place = plain[message["role"]].get(message["content"])
                elif len(message) == 3:
                    place = self._places.get((message["role"], message["content"], message[SIGNED], speaker))
                else:
                    place = None
            except (KeyError, TypeError):
                place = None
            prompt.append(self._add(message, speaker) if place is None else place)
        return prompt

    def _add(self, message: Message, speaker: tuple[str, str]) -> int:
        if not isinstance(message.get("role") if hasattr(message, "get") else None, str):
            raise TypeError(f"A message is a mapping with a role and content, not {message!r:.80}.")
        if SIGNED not in message:
            return self._place(message, None)
        thought = self.thoughts.get(reference := str(message[SIGNED]))
        plain = {name: value for name, value in message.items() if name != SIGNED}
        if thought and (thought.speaker != speaker or plain["role"] != "assistant"):
            thought = None
            if calls := plain.get("tool_calls"):  # which can carry signatures of their own
                plain["tool_calls"] = [{name: call[name] for name in _CALL_FIELDS if name in call} for call in calls]
        place = self._place(plain, thought)
        if place not in self._rich:
            self._places[plain["role"], plain["content"], reference, speaker] = place
        return place

    def _place(self, message: Message, thought: Thought | None) -> int:
        role, content = message["role"], message.get("content")
        is_plain = type(content) is str and type(role) is str and len(message) == 2
        copy: Any = {"role": role, "content": content} if is_plain else message
        try:
            encoded = _encode(copy)
        except UnicodeEncodeError:
            encoded = _encode(copy := mend(copy))
        digest = sha256(encoded).digest()
        known, key = (self._plain[role], content) if is_plain and not thought else (self._places, (digest, thought))
        if key in known:
            return known[key]
        place = known[key] = len(self.messages)
        size = len(encoded)
        if not is_plain:
            is_flat = {*map(type, copy), *map(type, copy.values())} == {str}  # as a tool's result is
            copy = dict(copy) if is_flat else _sharing_texts(msgspec.json.decode(encoded), message)
            self._rich.add(place)
            if not (isinstance(content, str | None) and copy.keys() <= _TEXT_FIELDS):
                images = len(_IMAGE.findall(encoded))
                self._attached[place] = Attachments(True, images, bool(_DOCUMENT.search(encoded)))
                # An image's tokens do not follow from its bytes, nor from those of its address.
                size = len(_INLINE_IMAGE.sub(rb"\1", encoded)) + IMAGE_TOKENS * images
        elif not content or content.isspace():
            self._blank.add(place)
        if thought:
            copy[SIGNED] = thought.signed
            size += max(thought.tokens, len(thought.signed))
        if not is_plain and len(encoded) <= _LARGEST_KEPT_JSON:
            copy = EncodedMessage(copy, _encode(copy) if thought else encoded)
        self.messages.append(copy)
        self._digests.append(digest[:12])
        self._sizes.append(size)
        return place

    def without_blanks(self, prompt: list[int]) -> list[int]:
        """The prompt for a provider that refuses empty messages. The record then shows what was really sent."""
        if self._blank.isdisjoint(prompt):
            return prompt
        kept = (place for place in prompt if place not in self._blank or self.messages[place]["role"] == "user")
        return [self._place({"role": "user", "content": NO_TEXT}, None) if at in self._blank else at for at in kept]

    def take_fresh(self) -> list[Text]:
        """The messages that the journal does not have yet."""
        start, self._journalled = self._journalled, len(self.messages)
        return list(map(self._text, range(start, self._journalled)))

    def _text(self, place: int) -> Text:
        message = self.messages[place]
        if place in self._rich:
            return (
                message["role"],
                None,
                (message.json if type(message) is EncodedMessage else _encode(message)).decode(),
            )
        return message["role"], message["content"], _encode(message).decode() if SIGNED in message else None

    def attachments(self, prompt: Sequence[int]) -> Attachments:
        if not self._rich or self._rich.isdisjoint(prompt):
            return _PLAIN
        if not self._attached or not (found := [self._attached[at] for at in prompt if at in self._attached]):
            return _RICH
        return Attachments(True, sum(each.images for each in found), any(each.has_documents for each in found))


def _sharing_texts(copy: Any, given: Any) -> Any:
    """The copy with the given value's own strings, which take no more memory and compare at once."""
    if type(copy) is not type(given):
        return copy
    if type(copy) is dict:
        return {name: _sharing_texts(value, given.get(name)) for name, value in copy.items()}
    if type(copy) is list:
        return list(map(_sharing_texts, copy, given))
    return given if type(copy) is str and copy == given else copy
