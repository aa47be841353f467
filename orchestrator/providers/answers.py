"""From a response's bytes to an answer, in OpenAI's shape or Anthropic's. Nothing in a body is trusted."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from episweep.providers.failures import failure
from episweep.providers.wire import Answer

# Far above any real call. A larger count is a fault, and would empty the budget on paper.
_MOST_TOKENS = 100_000_000
_MOST_USD = 10_000
_DEEPEST = 100
_LONGEST_ERROR = 1000
_SURROGATE = re.compile("[\ud800-\udfff]")
_BLOCKED = {"content_filter", "refusal", "safety", "recitation", "prohibited_content", "blocklist", "spii"}
_ANTHROPIC_ENDINGS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
}
_Count = Annotated[int, Meta(ge=0, le=_MOST_TOKENS)]


# The ordinary reply, decoded in one pass. Whatever does not fit these types takes the tolerant path.
class _Message(Struct, gc=False):
    content: str
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: tuple[()] | None = None


class _Choice(Struct, gc=False):
    message: _Message
    finish_reason: Literal["stop", "length"]
    error: None = None


class _Details(Struct, gc=False):
    cached_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    reasoning_tokens: _Count = 0


class _Usage(Struct, gc=False):
    prompt_tokens: Annotated[int, Meta(gt=0, le=_MOST_TOKENS)]
    completion_tokens: _Count
    total_tokens: _Count = 0
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    cost: None = None
    prompt_cache_hit_tokens: None = None
    cache_creation_input_tokens: None = None


class _Completion(Struct, gc=False):
    choices: tuple[_Choice]
    usage: _Usage
    model: str | None = None
    system_fingerprint: str | None = None
    service_tier: str | None = None
    error: None = None
    timings: None = None


_decode_ordinary = msgspec.json.Decoder(_Completion).decode


def read(status: int, raw: bytes, headers: Mapping[str, str]) -> Answer:
    """The answer in an HTTP response."""
    if status == 200:
        try:
            body = _decode_ordinary(raw)
        except (ValueError, RecursionError):
            pass
        else:
            choice, usage = body.choices[0], body.usage
            message, inputs, outputs = choice.message, usage.prompt_tokens_details, usage.completion_tokens_details
            answer = Answer(
                http_status=200,
                text=message.content,
                reasoning=message.reasoning or message.reasoning_content or None,
                finish_reason=choice.finish_reason,
                served_model=body.model,
                fingerprint=body.system_fingerprint,
                input_tokens=usage.prompt_tokens,
                output_tokens=usage.completion_tokens,
                service_tier=body.service_tier,
            )
            if inputs or outputs:
                if inputs:
                    answer.cache_read_tokens, answer.cache_write_tokens = (
                        inputs.cached_tokens,
                        inputs.cache_write_tokens,
                    )
                answer.reasoning_tokens = outputs.reasoning_tokens if outputs else 0
                _reconcile(answer, usage.total_tokens)
            return answer
    return interpret(status, decode(raw), headers)


def decode(raw: bytes) -> Any:
    """JSON as plain values without lone surrogates, or the text if it is not JSON."""
    text = raw.decode("utf-8-sig", errors="replace")
    try:
        return mend(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return text


def mend(value: Any, secrets: Iterable[str] = (), depth: int = 0) -> Any:
    """A copy in which every text is valid Unicode and holds none of the secrets."""
    if depth > _DEEPEST:
        raise ValueError(f"nested more than {_DEEPEST} levels deep")
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        for secret in secrets:
            value = value.replace(secret, "[key]")
        return value
    if isinstance(value, Mapping):
        return {mend(name, secrets): mend(item, secrets, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mend(item, secrets, depth + 1) for item in value]
    return float(value) if type(value) is int and 2**63 <= abs(value) < 2**1000 else value  # the journal's range


def interpret(status: int, body: Any, headers: Mapping[str, str]) -> Answer:
    """The answer in a decoded body."""
    if status >= 300:
        return failure(status, body, headers)
    if not isinstance(body, dict):
        return Answer("temporary", f"The reply is not a JSON object: {body}", status)
    choice = at(body, "choices", 0)
    if body.get("error") or at(choice, "error") or at(choice, "finish_reason") == "error":
        answer = failure(status, body.get("error") or at(choice, "error") or "the host failed mid-reply", headers)
    elif is_anthropic(body):
        return _anthropic(status, body)
    elif isinstance(at(choice, "message"), dict) or at(choice, "finish_reason") == "content_filter":
        answer = _openai(status, choice)
    else:
        answer = Answer("temporary", "The reply has no choices.", status)
    answer.served_model, answer.service_tier = _text(body.get("model")), _text(body.get("service_tier"))
    answer.fingerprint = _text(body.get("system_fingerprint")) or _text(body.get("provider"))
    _openai_usage(answer, body)
    return answer


def is_anthropic(body: Mapping[str, Any]) -> bool:
    return isinstance(body.get("content"), list) and "stop_reason" in body


def at(value: Any, *path: str | int) -> Any:
    """What lies at a path through decoded JSON, or None."""
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and step < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value <= _MOST_TOKENS and value % 1 == 0 else None


def _usd(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value <= _MOST_USD else None


def _joined(blocks: list[Any], kind: str) -> str:
    return "".join(_text(at(block, kind)) or "" for block in blocks if at(block, "type") == kind)


def _openai(status: int, choice: dict[str, Any]) -> Answer:
    message = choice.get("message")
    content, calls = at(message, "content"), at(message, "tool_calls")
    if not isinstance(content, str | list | None):
        return Answer("temporary", "The reply's content is not text.", status)
    answer = Answer(
        http_status=status,
        text=_joined(content, "text") if isinstance(content, list) else content or "",
        reasoning=_text(at(message, "reasoning")) or _text(at(message, "reasoning_content")) or None,
        tool_calls=[call for call in calls if isinstance(call, dict)] or None if isinstance(calls, list) else None,
        finish_reason=_text(choice.get("finish_reason")),
    )
    # LiteLLM turns every ending that it does not know into `stop`.
    native = (_text(at(choice, "provider_specific_fields", "native_finish_reason")) or "").lower()
    refusal = _text(at(message, "refusal"))
    if refusal or answer.finish_reason in _BLOCKED or native in _BLOCKED:
        answer.cause = "refusal"
        answer.error = refusal or f"The provider blocked the reply ({native or answer.finish_reason})."
    elif native == "error":
        answer.cause, answer.error = "temporary", "The host failed mid-reply."
    elif native.startswith("malformed"):
        answer.finish_reason = native
    return answer


def _openai_usage(answer: Answer, body: dict[str, Any]) -> None:
    usage = body.get("usage")
    inputs = at(usage, "prompt_tokens_details")
    answer.reported_usd = _usd(at(usage, "cost"))
    if answer.reported_usd is not None and at(usage, "is_byok"):
        answer.reported_usd += _usd(at(usage, "cost_details", "upstream_inference_cost")) or 0
    answer.input_tokens = _count(at(usage, "prompt_tokens"))
    answer.output_tokens = _count(at(usage, "completion_tokens"))
    if not answer.input_tokens and not answer.output_tokens:  # servers that do not count write zeros
        answer.input_tokens = answer.output_tokens = None
    reads = at(inputs, "cached_tokens") or at(usage, "prompt_cache_hit_tokens") or at(body, "timings", "cache_n")
    writes = at(inputs, "cache_write_tokens") or at(usage, "cache_creation_input_tokens")
    kept = at(inputs, "cache_creation_token_details", "ephemeral_1h_input_tokens")
    answer.cache_read_tokens, answer.cache_write_tokens = _count(reads) or 0, _count(writes) or 0
    answer.cache_write_1h_tokens = _count(kept) or 0
    answer.reasoning_tokens = _count(at(usage, "completion_tokens_details", "reasoning_tokens")) or 0
    _reconcile(answer, _count(at(usage, "total_tokens")))


def _reconcile(answer: Answer, total: int | None) -> None:
    """Make every part fit its whole, so that no cost comes out negative."""
    inputs, outputs = answer.input_tokens or 0, answer.output_tokens or 0
    if answer.reasoning_tokens and total == inputs + outputs + answer.reasoning_tokens:  # counted apart, and billed
        outputs = answer.output_tokens = outputs + answer.reasoning_tokens
    answer.reasoning_tokens = min(answer.reasoning_tokens, outputs)
    if answer.cache_read_tokens + answer.cache_write_tokens > inputs:
        answer.cache_read_tokens = answer.cache_write_tokens = 0
    answer.cache_write_1h_tokens = min(answer.cache_write_1h_tokens, answer.cache_write_tokens)


def _anthropic(status: int, body: dict[str, Any]) -> Answer:
    blocks, usage, ending = body["content"], body.get("usage"), _text(body["stop_reason"])
    calls = [
        {
            "id": block.get("id"),
            "type": "function",
            "function": {"name": block.get("name"), "arguments": json.dumps(block.get("input"))},
        }
        for block in blocks
        if at(block, "type") == "tool_use"
    ]
    answer = Answer(
        http_status=status,
        text=_joined(blocks, "text"),
        reasoning=_joined(blocks, "thinking") or None,
        tool_calls=calls or None,
        finish_reason=_ANTHROPIC_ENDINGS.get(ending or "", ending),
        served_model=_text(body.get("model")),
        output_tokens=_count(at(usage, "output_tokens")),
        cache_read_tokens=_count(at(usage, "cache_read_input_tokens")) or 0,
        cache_write_tokens=_count(at(usage, "cache_creation_input_tokens")) or 0,
        cache_write_1h_tokens=_count(at(usage, "cache_creation", "ephemeral_1h_input_tokens")) or 0,
        reasoning_tokens=_count(at(usage, "output_tokens_details", "thinking_tokens")) or 0,
        service_tier=_text(at(usage, "service_tier")),
    )
    if (fresh := _count(at(usage, "input_tokens"))) is not None:
        answer.input_tokens = fresh + answer.cache_read_tokens + answer.cache_write_tokens
    if ending == "refusal":
        answer.cause, answer.error = "refusal", "The model refused to answer."
    _reconcile(answer, None)
    return answer


class Scrubber:
    """Takes keys out of an answer, in case the provider echoes them, and cuts its error to one line."""

    def __init__(self, secrets: Iterable[str | None]) -> None:
        self._in_errors = sorted({secret for secret in secrets if secret and len(secret) > 3}, key=len, reverse=True)
        # Local servers take placeholders such as EMPTY, and a reply may well use that word.
        self._in_replies = [secret for secret in self._in_errors if len(secret) >= 8]

    def __call__(self, answer: Answer) -> Answer:
        if answer.error is not None:
            answer.error = self.line(answer.error)
        for secret in self._in_replies:
            if answer.tool_calls or secret in (
                f"{answer.text} {answer.reasoning} {answer.finish_reason} "
                f"{answer.served_model} {answer.fingerprint} {answer.service_tier}"
            ):
                for field in Answer.__struct_fields__:
                    setattr(answer, field, mend(getattr(answer, field), (secret,)))
        return answer

    def line(self, text: str) -> str:
        # Cut last, or half a key could remain.
        words = " ".join(mend(text, self._in_errors)[: 4 * _LONGEST_ERROR].split())
        return "".join(filter(str.isprintable, words))[:_LONGEST_ERROR]
