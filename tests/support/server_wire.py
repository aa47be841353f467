"""What the test server's wire formats share: a request, a reply before it takes a shape, refusals and signatures.

Each format is a module with these functions:

    blocks(body)                    the prompt, as `prompt_blocks` describes it
    limit(body)                     the output limit, or None
    thinking(request)               the most tokens of thought: 0 is off, inf is on, and None leaves it to the model
    check(request, style)           raises `Refused`; `style` is the server's setting `thoughts`
    tier(body)                      the service tier that serves it
    reply(turn)                     the whole body
    events(body, request)           that body as a stream: a list of texts
    error(status, code, message)    an error's body
    error_event()                   the end of a stream that failed
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from types import ModuleType

from support.server_models import Model


@dataclass
class Usage:
    input: int = 10  # includes the two cache counts
    output: int = 5  # includes the thinking
    read: int = 0
    written: int = 0
    thinking: int = 0
    for_an_hour: bool = False  # how long the written tokens are kept


class ToolCalls:
    """A reply that calls tools, each given as (name, arguments). OpenAI's formats send a text of arguments as it is."""

    def __init__(self, *calls, text=""):
        self.calls, self.text = calls, text

    def __repr__(self):
        return f"ToolCalls({self.calls!r}, text={self.text!r})"


@dataclass
class Request:
    path: str
    headers: dict[str, str]  # with lower-case names
    body: dict
    at: float
    wire: ModuleType | None = None
    name: str = ""  # the model, as the request names it
    model: Model | None = None
    stream: bool = False
    thinking: int = 0  # the tokens that the model thinks for, if the output limit allows
    refused: str | None = None  # the reason, if the provider would not take it
    reply: str | ToolCalls | None = None  # set if it was billed
    thought: str = ""
    spoiled: str | None = None
    usd: float = 0


@dataclass
class Turn:
    """One reply, in no format yet."""

    model: str
    said: str | ToolCalls | None
    usage: Usage
    truncated: bool = False
    thought: str = ""
    failed: bool = False  # ends with the format's finish reason for an error
    serial: str = "1"
    asked: dict = field(default_factory=dict)  # the request's body
    known: Model = field(default_factory=lambda: Model("m"))
    style: str = "reasoning_content"  # how Chat Completions shows the thought
    tier: str = "default"
    usd: float | None = None  # a cost to report

    @property
    def text(self):
        return self.said.text if isinstance(self.said, ToolCalls) else self.said

    @property
    def mute(self):
        """Whether thinking used up the output limit."""
        return self.truncated and self.usage.output == self.usage.thinking

    def id(self, prefix):
        """The id of a part of this reply. It tells `followed_a_thought` whether the model thought first."""
        return f"{prefix}_{'th0' if self.thought else ''}{self.serial}"

    def calls(self, prefix):
        """The tool calls, as (id, name, arguments)."""
        calls = self.said.calls if isinstance(self.said, ToolCalls) else ()
        return [(f"{self.id(prefix)}n{place}", *call) for place, call in enumerate(calls)]

    def written(self, arguments):
        """A call's arguments as JSON, which the output limit cuts like any text."""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return text[: len(text) // 2] if self.truncated else text


def followed_a_thought(part_id):
    return "_th0" in (part_id or "")


class Refused(Exception):
    def __init__(self, message, param=None, code=None, status=400, body=None):
        super().__init__(message)
        self.message, self.param, self.code, self.status, self.body = message, param, code, status, body


def signature(family, text):
    """Needs no state, so a history stays valid on another server. Like real ones, it differs in URL-safe base64."""
    return base64.b64encode(b"\xfb\xff\xfe" + hashlib.sha256(f"{family} {text}".encode()).digest()).decode()


def seal(family, serial):
    """A signature that stands alone, for thoughts that are not shown."""
    return base64.b64encode(serial.encode().ljust(12)).decode() + signature(family, serial)


def is_sealed(family, given):
    try:
        serial = base64.urlsafe_b64decode(given[:16]).decode().rstrip()
    except ValueError:
        return False
    return seal(family, serial) == given.replace("-", "+").replace("_", "/")


def unknown_key(given, allowed):
    """The first key that is not among the words of `allowed`."""
    words = allowed.split()
    return next((key for key in given if key not in words), None)


def subschemas(schema):
    """A JSON schema and every schema inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    named = [inner for key in ("properties", "$defs", "definitions") for inner in schema.get(key, {}).values()]
    for inner in [*named, schema.get("items"), *schema.get("anyOf", ())]:
        yield from subschemas(inner)


def as_text(part):
    """What stands in a prompt for a part that is no text. An image costs 1,000 tokens at most."""
    return json.dumps({key: value for key, value in part.items() if key != "cache_control"})[:4000]


def call_text(name, arguments):
    return f"{name}({arguments if isinstance(arguments, str) else json.dumps(arguments)})"


def pieces(text):
    """A text as a stream delivers it."""
    return re.findall(r"\s*\S{1,12}|\s+", text or "")


def token_entries(text, alternatives):
    """Log-probabilities, as OpenAI lists them."""

    def entry(token, logprob):
        return {"token": token, "logprob": logprob, "bytes": list(token.encode(errors="replace"))}

    def likeliest(token):
        return [entry(token + "~" * rank, -0.25 - 2 * rank) for rank in range(alternatives or 0)]

    return [entry(token, -0.25) | {"top_logprobs": likeliest(token)} for token in pieces(text)]


def event(data, named=False):
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"
