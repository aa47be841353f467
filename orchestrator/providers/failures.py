"""What a provider's error means. The status alone misleads, so the body is read first."""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

import msgspec

from episweep.errors import ConfigError
from episweep.providers.wire import Answer, Limits

# A rate limit that lasts longer than this many seconds is a spent quota, not a pace to keep.
_LONGEST_PAUSE = 3600

# What writing a request raises if the task's messages or sampling have the wrong shape.
UNSENDABLE = (ConfigError, AttributeError, LookupError, TypeError, ValueError, RecursionError)
# A gateway answers so when it has passed the request on, and then lost the reply.
_GATEWAY_LOSSES = {408, 502, 504, 520, 524}
# A filter that blocks a reply, or Azure's for a prompt, runs on tokens that are billed.
_BILLED_BLOCK = re.compile(r'"content_filter"|content filtering')
_LOADING = re.compile(r"\b(loading|warming up|starting up|initiali[sz]ing|not ready|being loaded)", re.IGNORECASE)

# The first rule that fits decides: its cause, the statuses it holds for (None: any), and what the error says.
_RULES = [
    (cause, statuses, re.compile(pattern, re.IGNORECASE))
    for cause, statuses, pattern in (
        ("rate_limit", {402}, r"openrouter_in_flight_budget"),
        ("too_large", {402}, r"weight_exceeds_budget"),
        # Alibaba calls its limit for a minute `insufficient_quota`, and OpenRouter passes on its hosts' own codes.
        ("rate_limit", {429}, r'"limit_source":"upstream|"provider_error_code"|"provider_name":"|aliyun|alibabacloud'),
        ("rate_limit", {429}, r"allocated quota exceeded|Throttling\.\w*Quota"),
        (
            "credit",
            None,
            r"insufficient_quota|credit_balance_exhausted|_(spend|usage)_limit_exceeded|enforced_spend_limit_reached"
            r"|billing_error|billing_hard_limit|credit balance is too low|reached your specified"
            r"|used all available credits|budget has been exceeded|budget_exceeded|ExceededBudget|insufficient.balance"
            r"|exceeded_current_quota_error|(have any|out of|insufficient|no remaining) credits|spending (cap|limit)",
        ),
        ("too_large", {413, 429}, r'"request too large'),
        ("daily_quota", {429}, r'quotaId":"[^"]*PerDay|limit: 0(?![\d.]\d|\d)|per-day|per day \([RT]PD\)'),
        ("key", {400}, r"API_KEY_INVALID|invalid_api_key|incorrect api key"),
        ("refusal", {403}, r'moderation|guardrail|"flagged_input"|"reasons":|"patterns":'),
        (
            "context_overflow",
            {400, 422, 500},
            r"context_length_exceeded|prompt is too long|exceeds the maximum number of tokens allowed"
            r"|maximum (context|model|prompt) length|exceed_context_size_error|input is too long"
            r"|exceeds? (the )?(available |model's )?context (size|window|length|limit)"
            r"|longer than the (model's context|maximum model) length|(prompt|input) too long|maximum context limit"
            r"|input tokens exceed the configured limit|`inputs` tokens \+ `max_new_tokens` must be"
            r"|current length is \d+ while limit is|maximum input length is|too many (input|prompt) tokens"
            r"|string too long. expected a string with maximum length \d{6}|ContextWindowExceeded"
            r"|reduce the length of the (messages|prompt)|exceeded model token limit|range of input length should be"
            r"|greater than the context length|context (length|window) (exceeded|of only)",
        ),
        (
            "signature",
            {400},
            r"invalid .?signature.? in .?thinking|invalid_encrypted_content|encrypted content.* could not be"
            r"|(corrupted|invalid) thought.signature|thought.signature is not valid|bound to a different conversation",
        ),
        (
            "refusal",
            {400},
            r'"(content_filter|content_policy_violation|invalid_prompt|(cyber|bio)_policy)"|content filtering',
        ),
        ("model", {400}, r"model_not_found|not a valid model id|invalid model|model identifier is invalid"),
    )
]
_BY_STATUS = {
    401: "key",
    402: "credit",
    403: "key",
    404: "model",
    405: "model",
    407: "key",
    408: "temporary",
    409: "temporary",
    413: "context_overflow",
    425: "temporary",
    429: "rate_limit",
}
# The status that an error stands for when it arrives without one: inside a 200, or as a line of a batch.
_BY_TYPE = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "content_filter": 400,
    "content_policy_violation": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "request_too_large": 413,
    "invalid_prompt": 400,
    "bio_policy": 400,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
_RETRY_DELAY = re.compile(r'"retryDelay":"([\d.]+)s"')
_LIMIT_HEADERS = (
    "x-ratelimit-limit-requests",
    "x-ratelimit-limit-tokens",
    "x-ratelimit-limit-project-tokens",
    "anthropic-ratelimit-requests-limit",
    "anthropic-ratelimit-tokens-limit",
    "anthropic-ratelimit-input-tokens-limit",
    "anthropic-ratelimit-output-tokens-limit",
)


def failure(status: int, body: Any, headers: Mapping[str, str]) -> Answer:
    """The answer for an error. `body` is the decoded JSON, or the text if it is not JSON."""
    if isinstance(body, list) and body:  # Gemini wraps some errors in a list
        body = body[0]
    error = body.get("error") or body if isinstance(body, dict) else body
    said = msgspec.json.encode(error).decode()
    meant = _inner_status(error) if status < 300 else status
    cause = next(
        (cause for cause, statuses, words in _RULES if (not statuses or meant in statuses) and words.search(said)),
        _BY_STATUS.get(meant, "model" if meant < 400 else "bad_request" if meant < 500 else "temporary"),
    )
    wait = _retry_after(headers, said)
    if cause == "rate_limit" and wait and wait > _LONGEST_PAUSE:
        cause = "daily_quota"

    message = error.get("message") if isinstance(error, dict) else error
    if not isinstance(message, str) or '"raw":' in said:  # OpenRouter keeps the host's own words in `raw`
        message = said
    if 300 <= status < 400:
        message = f"redirects to {headers.get('location')}, and redirects are not followed. Check api.base_url."
    source = f"HTTP {status}" if status >= 300 else "The provider reports"
    answer = Answer(cause, f"{source}: {message or 'no explanation'}", status, retry_after=wait)
    answer.may_be_billed = status in _GATEWAY_LOSSES or (cause == "refusal" and bool(_BILLED_BLOCK.search(said)))
    answer.is_loading = cause == "temporary" and bool(_LOADING.search(said))
    return answer


def unsendable(error: Exception) -> Answer:
    """The answer for a request that could not even be written."""
    reason = f"a message or parameter has no {error}, or an unknown value" if isinstance(error, KeyError) else error
    return Answer("bad_request", f"The request cannot be sent: {reason}")


def _inner_status(error: Any) -> int:
    for name in ("code", "type") if isinstance(error, dict) else ():
        code = str(error.get(name))
        if re.fullmatch(r"[45][0-9][0-9]", code):
            return int(code)
        if code in _BY_TYPE:
            return _BY_TYPE[code]
    return 500


def _number(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if 0 <= value < 1e15 else None


def _retry_after(headers: Mapping[str, str], said: str) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if hint := headers.get("retry-after"):
        if (seconds := _number(hint)) is not None:
            return seconds
        with suppress(ValueError, OverflowError):
            return max(0.0, parsedate_to_datetime(hint).timestamp() - time())
    if match := _RETRY_DELAY.search(said):
        return _number(match[1])
    if epoch_ms := _number(headers.get("x-ratelimit-reset")):  # OpenRouter's
        return max(0.0, epoch_ms / 1000 - time()) or None
    return None


class LimitWatch:
    """Reads the quota from response headers, and reports it when it changes."""

    def __init__(self, provider: str) -> None:
        self._seen: tuple[str | None, ...] = (None,) * len(_LIMIT_HEADERS)
        self._daily_requests = provider == "groq"  # it uses OpenAI's header for a day's requests

    def changed(self, headers: Mapping[str, str]) -> Limits | None:
        stated = tuple(map(headers.get, _LIMIT_HEADERS))
        if stated == self._seen:
            return None
        self._seen = stated
        # Azure writes 0 and -1 for unknown.
        requests, tokens, project, its_requests, tightest, inputs, outputs = (_number(s) or None for s in stated)
        if tightest in (inputs, outputs, (inputs or 0) + (outputs or 0)):  # then it is no limit of its own
            tightest = None
        tokens = min(filter(None, (tokens, project, tightest)), default=None)
        limits = Limits(None if self._daily_requests else requests or its_requests, tokens, inputs, outputs)
        return None if limits == Limits() else limits
