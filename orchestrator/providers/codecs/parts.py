"""This module takes a message in OpenAI's shape apart, and puts signed reasoning back between its parts."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from episweep.authoring.reply import SIGNED, Message
from episweep.providers.untrusted import mend

Json = dict[str, Any]
# LiteLLM keeps Gemini's signature in the id of a tool call, behind this.
ID_SEPARATOR = "__thought__"
_SYSTEM = ("system", "developer")


class Slot(Struct, array_like=True, gc=False):
    """This records the place of one part of a reply.

    The message itself holds the text and the tool calls, so a task can edit them.

    A `thought` is all in `fields`. For a `text` of `length` characters or a `call`, those are the provider's additions.
    """

    kind: Literal["thought", "text", "call"]
    fields: Json = {}
    length: int = 0


class _Signed(Struct, gc=False):
    """This stores a reply's slots, with the wire format in which they can be sent back."""

    format: str
    slots: list[Slot]


_decode_signed = msgspec.json.Decoder(_Signed).decode


def sign(format: str, slots: list[Slot]) -> str:
    """The signed reasoning of a reply, as it is stored."""
    return msgspec.json.encode(_Signed(format, slots)).decode()


def slots_of(message: Message, format: str) -> Sequence[Slot]:
    """The message's signed reasoning, unless it came in another wire format, which could not read it."""
    if not (stored := message.get(SIGNED)):
        return ()
    signed = _decode_signed(stored)
    return signed.slots if signed.format == format else ()


def without_signed(messages: Sequence[Message]) -> list[Message]:
    return [{name: value for name, value in message.items() if name != SIGNED} for message in messages]


def split_system(messages: Sequence[Message], takes_later: bool) -> tuple[Sequence[Message], Sequence[Message]]:
    """The leading system messages, and the conversation.

    A later one keeps its place as a user's message, though behind any tool results. A model that `takes_later` system
    messages takes one only between the user's turn and its own, so there it waits for the end of the user's turn.
    """
    start = next((place for place, message in enumerate(messages) if message["role"] not in _SYSTEM), len(messages))
    leading, rest = messages[:start], messages[start:]
    if {message["role"] for message in rest}.isdisjoint(_SYSTEM):
        return leading, rest
    placed: list[Message] = []
    waiting: list[Json] = []
    for message in [*rest, {"role": "assistant"}]:
        if message["role"] in _SYSTEM:
            waiting += [part for part in marked_parts(message) if text_of([part]).strip()]
            continue
        if waiting and (message["role"] == "assistant" or (message["role"] == "user" and not takes_later)):
            role = "system" if takes_later and placed[-1]["role"] != "assistant" else "user"
            placed.append({"role": role, "content": waiting})
            waiting = []
        placed.append(message)
    return leading, placed[:-1]


def arrange(
    message: Message, slots: Sequence[Slot], text: Callable[[str, Json], Json], call: Callable[[Json, Json], Json]
) -> list[Json]:
    """An assistant's parts in the order in which it wrote them. `text` and `call` each write one part."""
    words, calls, parts = text_of(message.get("content")), list(message.get("tool_calls") or ()), []
    texts_left = sum(slot.kind == "text" for slot in slots)
    for slot in slots:
        if slot.kind == "thought":
            parts.append(slot.fields)
        elif slot.kind == "text":
            texts_left -= 1
            piece, words = (words[: slot.length], words[slot.length :]) if texts_left else (words, "")
            if piece.strip():
                parts.append(text(piece, slot.fields))
        elif calls:
            parts.append(call(calls.pop(0), slot.fields))
    if words.strip():
        parts.append(text(words, {}))
    return parts + [call(each, {}) for each in calls]


def parts_of(content: Any) -> Sequence[Json]:
    """A message's content as a list of typed parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content or ()]


def marked_parts(message: Message) -> Sequence[Json]:
    """A message's parts, the last of which carries any cache breakpoint of the message itself."""
    parts = parts_of(message.get("content"))
    if parts and "cache_control" in message:
        return [*parts[:-1], {**parts[-1], "cache_control": message["cache_control"]}]
    return parts


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in parts_of(content))


def image_of(part: Json) -> Json:
    """The `url` and `detail` of an `image_url` part, which may also be written as the address alone."""
    return {"url": image} if isinstance(image := part["image_url"], str) else image


def inline_data(url: str) -> tuple[str, str] | None:
    """The media type and the base64 text of a data URL. None for any other address."""
    head, _, data = url.partition(",")
    return (head[5:].partition(";")[0], data) if head.startswith("data:") else None


def tool_call(id: Any, name: Any, arguments: Any) -> Json:
    """A tool call in OpenAI's shape, whose arguments are JSON text."""
    written = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    return {"id": mend(id), "type": "function", "function": {"name": mend(name), "arguments": written}}


def own_id(call_id: str) -> str:
    return call_id.partition(ID_SEPARATOR)[0]


def schema_of(response_format: Mapping[str, Any]) -> Any:
    """The schema that a `response_format` names, in OpenAI's spelling or LiteLLM's."""
    return response_format.get("json_schema", {}).get("schema") or response_format.get("response_schema")


def arguments_of(call: Mapping[str, Any]) -> Any:
    """A tool call's arguments as an object. A model that wrote broken JSON sees again what it wrote."""
    written = call["function"].get("arguments") or "{}"
    try:
        arguments = json.loads(written) if isinstance(written, str) else written
    except ValueError:
        arguments = written
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}


def as_list(stop: Any) -> list[Any]:
    return [stop] if isinstance(stop, str) else list(stop)
