"""This module speaks OpenAI's Chat Completions, as most other servers do too."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct
from yarl import URL

from episweep.authoring.reply import SIGNED, Message
from episweep.providers.answers import reconcile, set_ending, split_thoughts
from episweep.providers.codecs.base import DONE, Codec, Json
from episweep.providers.codecs.parts import Slot, sign, slots_of
from episweep.providers.endpoints import counts_max_tokens
from episweep.providers.untrusted import MOST_TOKENS, at, count, mend, objects, text, usd
from episweep.providers.wire import Answer, EncodedMessage, Endpoint, translated

_REFUSES_MAX_TOKENS = re.compile(r"(ft:)?(o\d|gpt-[5-9])")
# Where OpenRouter, Google and LiteLLM put what the provider wants back with the history.
_SIGNED_FIELDS = ("reasoning_details", "extra_content", "thinking_blocks", "reasoning_items")
_CALL_FIELDS = ("id", "type", "function")
# In a stream, these fields of a message come piece by piece. Any other comes whole.
_PIECEWISE = {"content", "reasoning", "reasoning_content", "refusal", "arguments", "text", "summary", "thinking"}
_Count = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_CallField = Literal["id", "type", "function", "index"]


# The ordinary reply, decoded in one pass. Whatever does not fit these types takes the tolerant path.
class _Message(Struct, gc=False):
    """This is the message of an ordinary reply: text or tool calls, with no signed reasoning."""

    content: str | None
    reasoning: str | None = None
    reasoning_content: None = None
    refusal: None = None
    tool_calls: list[dict[_CallField, str | _Count | dict[str, str]]] | None = None
    reasoning_details: None = None
    extra_content: None = None
    thinking_blocks: None = None
    reasoning_items: None = None
    provider_specific_fields: None = None


class _Choice(Struct, gc=False):
    """This is the one choice of an ordinary reply."""

    message: _Message
    finish_reason: Literal["stop", "length", "tool_calls"]
    error: None = None
    logprobs: None = None
    native_finish_reason: None = None
    provider_specific_fields: None = None


class _Details(Struct, gc=False):
    """This holds the token counts that are part of a larger count."""

    cached_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    reasoning_tokens: _Count = 0


class _TokenCounts(Struct, gc=False):
    """This is the usage of an ordinary reply."""

    prompt_tokens: Annotated[int, Meta(gt=0, le=MOST_TOKENS)]
    completion_tokens: _Count
    total_tokens: _Count = 0
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    cost: None = None
    prompt_cache_hit_tokens: None = None
    cache_creation_input_tokens: None = None


class _Completion(Struct, gc=False):
    """This decodes an ordinary reply quickly. Any other fails to fit, and is read field by field."""

    choices: tuple[_Choice]
    usage: _TokenCounts
    model: str | None = None
    system_fingerprint: str | None = None
    service_tier: str | None = None
    provider: None = None
    error: None = None
    timings: None = None


_decode_ordinary = msgspec.json.Decoder(_Completion).decode


def openai_credentials(endpoint: Endpoint) -> dict[str, str]:
    headers = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    if endpoint.provider == "openai" and not endpoint.own_url:
        for variable, header in ("ORGANIZATION", "Organization"), ("ORG_ID", "Organization"), ("PROJECT_ID", "Project"):
            if value := endpoint.environment.get(f"OPENAI_{variable}"):
                headers[f"OpenAI-{header}"] = value
    return headers


class ChatCodec(Codec):
    """This writes requests and reads replies in the Chat Completions format."""

    name, route = "chat", "chat/completions"

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._renamed: dict[str, str] = {}
        if counts_max_tokens(endpoint) or (endpoint.provider == "openai" and _REFUSES_MAX_TOKENS.match(self._model)):
            self._renamed = {"max_tokens": "max_completion_tokens"}
        elif endpoint.provider not in ("openai", "litellm_proxy"):  # Ollama ignores the newer name
            self._renamed = {"max_completion_tokens": "max_tokens"}
        # LiteLLM names the same reasoning otherwise than the provider does.
        self._format = self.name if endpoint.transport == "native" else "litellm"

    def _credentials(self) -> dict[str, str]:
        return openai_credentials(self._endpoint)

    def _request(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Json:
        if self._renamed:
            sampling = {self._renamed.get(name, name): value for name, value in sampling.items()}
        sent = [
            (each.raw or translated(each, self._unpacked))
            if type(each) is EncodedMessage
            else (self._unpacked(each) if SIGNED in each else each)
            for each in messages
        ]
        return {"model": self._model, "messages": sent, **sampling}

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        """The messages, each with its signed reasoning in the fields in which it came."""
        return [self._unpacked(message) if SIGNED in message else dict(message) for message in messages]

    def _unpacked(self, message: Message) -> Message:
        plain = {name: value for name, value in message.items() if name != SIGNED}
        for slot in slots_of(message, self._format):
            plain |= slot.fields
        return plain

    def streamed(self, url: URL, body: Json) -> tuple[URL, Json]:
        if self._endpoint.provider == "mistral":  # it counts unasked, and refuses a field that it does not know
            return super().streamed(url, body)
        return url, body | {"stream": True, "stream_options": {"include_usage": True}}

    def read(self, status: int, raw: bytes, headers: Mapping[str, str]) -> Answer:
        try:
            body = _decode_ordinary(raw) if status == 200 else None
        except (ValueError, RecursionError):
            body = None
        if not body:
            return super().read(status, raw, headers)
        choice, usage = body.choices[0], body.usage
        answer = Answer(
            http_status=200,
            text=choice.message.content or "",
            tool_calls=cast(list[Json], choice.message.tool_calls) or None,
            reasoning=choice.message.reasoning or None,
            finish_reason=choice.finish_reason,
            served_model=body.model,
            fingerprint=body.system_fingerprint,
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            service_tier=body.service_tier,
        )
        if inputs := usage.prompt_tokens_details:
            answer.cache_read_tokens, answer.cache_write_tokens = inputs.cached_tokens, inputs.cache_write_tokens
        if outputs := usage.completion_tokens_details:
            answer.reasoning_tokens = outputs.reasoning_tokens
        reconcile(answer, usage.total_tokens)
        split_thoughts(answer)
        return answer

    def _inner_error(self, body: Json) -> Any:
        return at(body, "choices", 0, "error")

    def _answer(self, body: Json) -> Answer:
        choice = at(body, "choices", 0)
        message = at(choice, "message")
        if not isinstance(at(message, "content"), str | list | None):
            answer = Answer("temporary", "The reply's content is not text.")
        elif isinstance(message, dict) or at(choice, "finish_reason") == "content_filter":
            answer = self._reply(choice, message if isinstance(message, dict) else {})
        else:
            answer = Answer("temporary", "The reply has no choices.")
        answer.served_model, answer.service_tier = text(body.get("model")), text(body.get("service_tier"))
        answer.fingerprint = text(body.get("system_fingerprint")) or text(body.get("provider"))
        _read_usage(answer, body)
        return answer

    def _reply(self, choice: Json, message: Json) -> Answer:
        content = message.get("content")
        answer = Answer(
            text=text(content) or _joined(content, "text"),
            reasoning=text(message.get("reasoning")) or text(message.get("reasoning_content")),
            tool_calls=mend(objects(message.get("tool_calls"))) or None,
            logprobs=mend(objects(at(choice, "logprobs", "content"))) or None,
        )
        answer.reasoning = answer.reasoning or _joined(content, "thinking") or _joined(content, "reasoning") or None
        # OpenRouter and LiteLLM turn endings that they do not know into `stop`, and keep the original beside it.
        native = choice.get("native_finish_reason") or at(choice, "provider_specific_fields", "native_finish_reason")
        set_ending(answer, text(native))
        if not answer.cause and answer.finish_reason != "length":
            set_ending(answer, text(choice.get("finish_reason")))
        if refusal := text(message.get("refusal")):
            answer.cause, answer.error = "refusal", refusal
        answer.signed = self._signed(message, answer)
        return answer

    def _signed(self, message: Json, answer: Answer) -> str | None:
        fields = {name: message[name] for name in _SIGNED_FIELDS if message.get(name)}
        if signatures := at(message, "provider_specific_fields", "thought_signatures"):
            fields["provider_specific_fields"] = {"thought_signatures": signatures}
        # DeepSeek and others want their plain thoughts back in a tool loop. Some servers refuse them anywhere else.
        if (answer.tool_calls or self._endpoint.provider == "deepseek") and message.get("reasoning_content"):
            fields["reasoning_content"] = message["reasoning_content"]
        has_signed_calls = any(call.keys() - {*_CALL_FIELDS, "index"} for call in answer.tool_calls or ())
        return sign(self._format, [Slot("thought", fields)]) if fields or has_signed_calls else None

    def _assemble(self, events: list[Json]) -> Json | None:
        body: Json = {}
        choice: Json = {"message": {}}
        is_over = is_counted = False
        for event in events:
            body |= {name: value for name, value in event.items() if value}
            for chunk in event.get("choices") or ():
                _extend(choice["message"], _flattened(chunk.get("delta") or chunk.get("message") or {}))
                if entries := at(chunk, "logprobs", "content"):
                    choice.setdefault("logprobs", {"content": []})["content"] += entries
                choice |= {k: chunk[k] for k in ("finish_reason", "native_finish_reason", "error") if chunk.get(k)}
            is_over = bool(choice.get("finish_reason") or choice.get("error") or body.get("error"))
            is_counted |= is_over and bool(event.get("usage"))
        if choice.get("error") or body.get("error"):
            if not is_counted:  # some servers count as they go, and the usage so far would pass for the whole
                body.pop("usage", None)
        elif not (is_counted or (is_over and events[-1] is DONE)):  # the usage follows the finish reason
            return None
        for call in objects(choice["message"].get("tool_calls")):
            call.pop("index", None)
        return body | {"object": "chat.completion", "choices": [choice]}


def _flattened(delta: Json) -> Json:
    """Mistral streams its content as lists of parts while it thinks, and as plain text after that."""
    if not isinstance(content := delta.get("content"), list):
        return delta
    return delta | {"content": _joined(content, "text"), "reasoning": _joined(content, "thinking")}


def _extend(whole: Json, delta: Json) -> None:
    """Add a stream's next piece of a message, or of one of its tool calls or reasoning details."""
    for name, value in delta.items():
        if isinstance(value, str) and name in _PIECEWISE and isinstance(whole.get(name), str):
            whole[name] += value
        elif isinstance(value, dict):
            whole[name] = whole.get(name) or {}
            _extend(whole[name], value)
        elif isinstance(value, list):
            items = whole[name] = whole.get(name) or []
            for item in value:
                begun = next((each for each in reversed(items) if _continues(item, each)), None)
                items.append(item) if begun is None else _extend(begun, item)
        elif value or (value is not None and name not in whole):
            whole[name] = value


def _continues(item: Any, begun: Any) -> bool:
    if at(item, "index") is None or item["index"] != at(begun, "index"):
        return False
    return all(not item.get(name) or not begun.get(name) or item[name] == begun[name] for name in ("id", "type"))


def _joined(content: Any, kind: str) -> str:
    """The text of a list's parts of one type. Mistral nests a list of its own inside a thinking part."""
    found = (part.get(kind) or part.get("text") for part in objects(content) if part.get("type") == kind)
    return "".join(text(each) or _joined(each, "text") for each in found)


def _read_usage(answer: Answer, body: Json) -> None:
    usage = body.get("usage")
    inputs = at(usage, "prompt_tokens_details")
    answer.reported_usd = usd(at(usage, "cost"))
    if answer.reported_usd is not None and at(usage, "is_byok"):
        answer.reported_usd += usd(at(usage, "cost_details", "upstream_inference_cost")) or 0
    answer.input_tokens = count(at(usage, "prompt_tokens"))
    answer.output_tokens = count(at(usage, "completion_tokens"))
    if not answer.input_tokens and not answer.output_tokens:  # servers that do not count write zeros
        answer.input_tokens = answer.output_tokens = None
    reads = at(inputs, "cached_tokens") or at(usage, "prompt_cache_hit_tokens") or at(body, "timings", "cache_n")
    writes = at(inputs, "cache_write_tokens") or at(usage, "cache_creation_input_tokens")
    kept = at(inputs, "cache_creation_token_details", "ephemeral_1h_input_tokens")
    answer.cache_read_tokens, answer.cache_write_tokens = count(reads) or 0, count(writes) or 0
    answer.cache_write_1h_tokens = count(kept) or 0
    answer.reasoning_tokens = count(at(usage, "completion_tokens_details", "reasoning_tokens")) or 0
    reconcile(answer, count(at(usage, "total_tokens")))
