"""What both APIs share: a request in the terms of an agent's call, and the checks that lead to it."""

import json
import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from episweep.authoring.reply import Reply

Json = dict[str, Any]
# A client may print a reply's time into a later prompt, so it must be the same in a replay. Some take 0 for "now".
CREATED = 1_700_000_000
# These change no reply, and often hold random values, which would keep a replay from finding its calls.
_LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)
_HANDLED = ("model", "stream", "stream_options", "store")
_REMEDIES = {
    "n": "One call is one sample, so make several calls.",
    "functions": "Use tools.",
    "function_call": "Use tools.",
    "truncation": "Let the client shorten its history.",
    "conversation": "Send the history, or use previous_response_id.",
}
_PARAMETER_REMEDY = "Leave it out. If it is a parameter of the provider's own, set it under sampling in the sweep."


@dataclass
class ClientRequest:
    """A client's request, with messages and sampling as `Agent.complete` takes them.

    The prompt is the `instructions`, the conversation of the `previous` response, and then the `messages`.
    """

    messages: list[Json]
    sampling: Json
    instructions: list[Json] = field(default_factory=list)
    previous: str | None = None
    is_stored: bool = False


class ClientReply(NamedTuple):
    """A reply, with the id under which the client knows it."""

    id: str
    reply: Reply

    @property
    def is_cut_off(self) -> bool:
        # An empty, cut-off reply notes that its ending was read, and then passes for one that the task has dealt with.
        return bool(object.__getattribute__(self.reply, "finish_reason") == "length")

    @property
    def tool_calls(self) -> list[Json]:
        """The tool calls without the provider's additions, which can hold signed reasoning."""
        calls = []
        for index, call in enumerate(self.reply.tool_calls):
            # Some local servers give no id, or the arguments as an object.
            id, arguments = call.get("id") or f"call_{self.id}{index}", call["function"].get("arguments") or {}
            written = arguments if isinstance(arguments, str) else json.dumps(arguments)
            calls.append(tool_call(id, call["function"]["name"], written))
        return calls


class Dialect(Protocol):
    """A module that translates one API. `read` raises `ValueError` for what it cannot honour."""

    def read(self, body: Json) -> ClientRequest: ...
    def whole(self, body: Json, completion: ClientReply) -> Json: ...
    def stream(self, body: Json, completion: ClientReply) -> Iterable[str]: ...


def refused(what: str, value: Any, remedy: str) -> ValueError:
    return ValueError(f"The endpoint cannot take {what} {reprlib.repr(value)}. {remedy}")


def given(value: Any, what: str) -> Json:
    """An object's fields, without those that a client has only filled with null or an empty list."""
    if not isinstance(value, dict):
        raise refused(what, value, "It must be a JSON object.")
    return {name: inner for name, inner in value.items() if inner is not None and inner != []}


def listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise refused(what, value, "It must be a list.")
    return value


def only(fields: Json, known: Collection[str], what: str) -> None:
    if unknown := fields.keys() - known:
        raise refused(f"{what} with the field", min(unknown), "Leave the field out.")


def parameters(body: Json, known: Collection[str], neutral: Json) -> Json:
    """The request's `known` parameters. Any other is refused, unless it has the `neutral` value, which asks nothing."""
    found = {name: value for name, value in given(body, "the request").items() if name not in (*_LABELS, *_HANDLED)}
    for name, value in found.items():
        if name not in known and value != neutral.get(name):
            raise refused(f"the parameter {name:.80} =", value, _REMEDIES.get(name, _PARAMETER_REMEDY))
    # Providers refuse these without tools, where they mean nothing.
    if "tools" not in found:
        found.pop("parallel_tool_calls", None)
        if found.get("tool_choice") in ("auto", "none"):
            del found["tool_choice"]
    return {name: value for name, value in found.items() if name in known}


def role_of(role: str) -> str:
    """OpenAI treats a developer's message as a system message, and most other servers know only the latter."""
    return "system" if role == "developer" else role


def content_of(parts: list[Json]) -> str | list[Json]:
    """A message's parts, or just its text if it has no more, since not every server takes parts."""
    if len(parts) <= 1 and all(part.keys() == {"type", "text"} for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def event(data: Json, name: str | None = None) -> str:
    """One server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"
