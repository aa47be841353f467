"""What the engine and the transports say to each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from msgspec import Raw, Struct

from episweep.authoring.reply import SIGNED, Message

T = TypeVar("T")
# Recorded, raised in the task and never retried.
FINAL = frozenset({"refusal", "context_overflow"})
# The request itself is at fault: its episode fails.
REJECTED = frozenset({"bad_request", "too_large"})
# No request to this model can succeed: the model stops, and its episodes stay pending.
HALTING = frozenset({"credit", "key", "model", "package", "daily_quota"})
# The request was sent and may have been billed, but no answer came.
LOST = frozenset({"timeout", "reset", "crash"})
# Worth another attempt. `unreachable` means that no connection was made. A `rate_limit` is retried without bound.
TEMPORARY = frozenset({"temporary", "unreachable"}) | LOST
# The provider would not take its signed reasoning back. The call goes once more, without it.
SIGNATURE = "signature"
# The task's defaults did not suit the model. The call goes again at once, with a better fit.
REFIT = "refit"
# A batch did not get to the request. It costs nothing, and is sent again without counting as a failure.
UNSERVED = frozenset({"expired", "cancelled"})


class EncodedMessage(dict[str, Any]):
    """This is a message that keeps its JSON, because a long history sends it again and again. Never change one."""

    __slots__ = ("json", "raw", "translation", "translator")

    def __init__(self, message: Message, json: bytes) -> None:
        super().__init__(message)
        self.json = json
        self.raw = None if SIGNED in message else Raw(json)  # for a format that takes the message as it is
        self.translator: Callable[[Message], Any] | None = None
        self.translation: Any = None


def translated(message: Message, translate: Callable[[Message], T]) -> T:
    """What a codec makes of a message. An `EncodedMessage` keeps that for the next call, so never change it."""
    if type(message) is not EncodedMessage:
        return translate(message)
    if message.translator != translate:
        message.translation, message.translator = translate(message), translate
    translation: T = message.translation
    return translation


class Traits(Struct, frozen=True):
    """What is known of a model. The defaults describe one of which nothing is."""

    format: str = "chat"  # the codec of an ordinary request
    family: str = ""  # `openai`, `anthropic` or `gemini`, whoever hosts it
    is_known: bool = False
    max_input: int | None = None
    max_output: int | None = None
    can_think: bool = False
    thinks: bool = False  # unless it is told not to
    always_thinks: bool = False
    can_stop_thinking: bool = False
    takes_effort: bool = False  # a level of effort, and not a budget of tokens
    lowest_effort: str = "low"
    takes_sampling: bool = True
    takes_logprobs: bool = True
    takes_later_system: bool = False
    can_stream: bool = True
    has_responses: bool = False
    tools_need_responses: bool = False
    can_think_between_tools: bool = False  # it always thinks, but can keep its thoughts to the gaps between tool calls
    takes_budget_too: bool = False  # a budget of tokens, although it takes a level of effort


class Endpoint(Struct, frozen=True):
    """Where one model's requests go. It holds the key, so it is never stored or logged."""

    model: str
    transport: Literal["native", "litellm"]
    base_url: str | None = None
    key: str | None = None
    timeout: float = 600.0
    cache: bool = True
    # The provider's other variables on the driver (a region, an API version), for workers on other machines.
    environment: dict[str, str] = {}
    provider: str = "openai"  # LiteLLM's name for it
    name: str = ""  # the model without the provider's prefix
    own_url: bool = False  # the user set `base_url`, so no credential but `key` may go there
    traits: Traits = Traits()
    stream: bool = False
    headers: dict[str, str] = {}  # from `api.header_env`, and as secret as the key
    ca_bundle: str | None = None
    replicas: tuple[str, ...] = ()  # all addresses, if there are several; `base_url` is then the first

    def __repr__(self) -> str:
        return f"Endpoint({self.model!r})"


class Limits(Struct, frozen=True, array_like=True):
    """A provider's quota for one minute, as its headers state it."""

    requests: float | None = None
    tokens: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None


class Answer(Struct, array_like=True, gc=False):
    """The outcome of one request. `cause` is None for a reply, else `rate_limit` or a member of a set above.

    Its text holds no key and no lone surrogate. Workers send it by position, so add fields at the end.
    """

    cause: str | None = None
    error: str | None = None
    http_status: int | None = None
    text: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    finish_reason: str | None = None
    served_model: str | None = None
    fingerprint: str | None = None
    input_tokens: int | None = None  # includes cache reads and writes
    output_tokens: int | None = None  # includes reasoning
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0  # the part of the writes that is kept for an hour
    reasoning_tokens: int = 0
    reported_usd: float | None = None
    service_tier: str | None = None
    retry_after: float | None = None
    limits: Limits | None = None  # only when they differ from the last that this transport saw
    logprobs: list[dict[str, Any]] | None = None
    signed: str | None = None  # the reasoning that the provider wants back with the history
    speed: str | None = None
    region: str | None = None
    may_be_billed: bool = False  # a failure that does not show that nothing was charged
    went_silent: bool = False  # lost after a long wait, as when something on the way drops idle connections
    is_loading: bool = False  # the server says that it is still starting
    warning: str | None = None  # a sentence that follows the model's name
    opens_thought: bool = False  # its thoughts had no opening tag, so the chat template holds that

    @property
    def is_empty(self) -> bool:
        return not (self.tool_calls or self.logprobs or (self.text and not self.text.isspace()))


class BatchError(Exception):
    """A request about a batch failed. After `submit`, `unsure` says that the batch may exist all the same."""

    def __init__(self, answer: Answer, unsure: bool = False) -> None:
        super().__init__(answer.error)
        self.answer, self.unsure = answer, unsure


class BatchResults(NamedTuple):
    answers: dict[str, Answer]  # by custom id
    otherwise: Answer  # for a request that has no line


class Transport(Protocol):
    """One endpoint's client on one worker."""

    async def send(
        self, messages: Sequence[Message], sampling: Mapping[str, Any], thread: str, stream: bool = False
    ) -> Answer:
        """Send exactly one request, within the endpoint's timeout. Every failure comes back as an answer.

        `thread` is the same for the requests of one agent in one episode, which tend to share a prefix.
        `stream` asks for a stream even if the endpoint does not.
        """
        ...

    async def close(self) -> None: ...
