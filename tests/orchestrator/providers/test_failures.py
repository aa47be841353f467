"""Every known provider error, through a socket and through each route."""

import socket
import time
from email.utils import formatdate

import pytest

from episweep.providers.wire import Limits
from support.server import Canned, Server
from support.server_client import ask
from support.server_shapes import Usage, anthropic_reply, openai_reply

ROUTES = {
    "native": {},
    "litellm-openai": {"transport": "litellm"},
    "responses": {"model": "openai/responses/m"},
    "anthropic": {"model": "anthropic/m"},
    "gemini": {"model": "gemini/m"},
    "litellm-anthropic": {"model": "anthropic/m", "transport": "litellm"},
    "litellm-gemini": {"model": "gemini/gemini-2.5-pro", "transport": "litellm"},
}
QUOTA = "You exceeded your current quota, please check your plan and billing details."
UPSTREAM = {"provider_error_code": "insufficient_quota", "limit_source": "upstream_provider_shared_pool"}
TOO_LONG = [
    "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
    "prompt too long; exceeded max context length by 12 tokens",
    "Input tokens exceed the configured limit of 272000 tokens.",
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
    "Please reduce the length. Current length is 9000 while limit is 8192",
    "The maximum input length is 8192 tokens.",
    "Input too long: 9000 input tokens, limit is 8192",
    "This exceeds the model's maximum context limit.",
    "Invalid 'messages[0].content': string too long. Expected a string with maximum length 10485760.",
    "Range of input length should be [1, 30720]",
]


def error(status, message="No.", /, **fields):
    return Canned(status, {"error": {"message": message, **fields}})


def gemini(quota_id, message=QUOTA):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota_id}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "45.5s"},
    ]
    return error(429, message, code=429, status="RESOURCE_EXHAUSTED", details=details)


ERRORS = [
    ("rate_limit", error(429, code="rate_limit_exceeded")),
    ("rate_limit", error(429, code="slow_down")),
    ("rate_limit", error(429, type="rate_limit_error")),
    ("rate_limit", error(429, code="429")),
    ("rate_limit", gemini("GenerateRequestsPerMinutePerProjectPerModel")),
    ("rate_limit", Canned(429, "slow down")),
    ("rate_limit", error(402, metadata={"limit_source": "openrouter_in_flight_budget"})),
    ("rate_limit", error(200, code=429)),
    ("credit", error(429, QUOTA, type="insufficient_quota")),
    ("credit", error(429, code="credit_balance_exhausted")),
    ("credit", error(429, code="organization_spend_limit_exceeded")),
    ("credit", error(429, code="project_spend_limit_exceeded")),
    ("credit", error(429, code="organization_usage_limit_exceeded")),
    ("credit", error(429, type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})),
    ("credit", error(400, "Your credit balance is too low to access the API.", type="invalid_request_error")),
    ("credit", error(400, "You have reached your specified API usage limits.")),
    ("credit", error(402, type="billing_error")),
    ("credit", error(402, status="RESOURCE_EXHAUSTED")),
    ("credit", error(402, metadata={"limit_source": "openrouter_credits"})),
    ("credit", error(402, metadata={"limit_source": "openrouter_key_limit"})),
    ("too_large", error(402, metadata={"limit_source": "openrouter_credits", "reason": "weight_exceeds_budget"})),
    ("too_large", error(429, "Request too large for m: Limit 100, Requested 900.", code="rate_limit_exceeded")),
    ("daily_quota", gemini("GenerateRequestsPerDayPerProjectPerModel")),
    ("daily_quota", gemini("GenerateRequestsPerMinute", "Quota exceeded for metric: requests, limit: 0, model: m")),
    ("daily_quota", error(429, "Rate limit exceeded: free-models-per-day")),
    ("daily_quota", error(429, "Rate limit reached on requests per day (RPD).", code="rate_limit_exceeded")),
    ("daily_quota", Canned.error(429, "429", headers={"Retry-After": "86400"})),
    ("rate_limit", error(429, code=429, metadata=UPSTREAM)),
    ("rate_limit", error(429, "Allocated quota exceeded, please increase your limit.", code="insufficient_quota")),
    ("credit", Canned(429, {"code": "exhausted", "error": "Your team has used all available credits."})),
    ("credit", error(422, "Budget has been exceeded! Current cost: 10.1, Max budget: 10.0")),
    ("credit", error(400, type="budget_exceeded")),
    ("credit", error(429, "Insufficient balance or no resource package.")),
    *(("context_overflow", error(400, words)) for words in TOO_LONG),
    ("signature", error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")),
    ("signature", error(400, code="invalid_encrypted_content")),
    ("bad_request", error(400, "Invalid 'user': string too long. Expected a string with maximum length 64.")),
    ("key", error(401)),
    ("key", error(403)),
    ("key", error(400, details=[{"reason": "API_KEY_INVALID"}])),
    ("model", error(404)),
    ("model", error(400, "m is not a valid model ID")),
    ("model", Canned(307, headers={"Location": "/v1/chat/completions"})),
    ("refusal", error(403, metadata={"reasons": ["violence"], "flagged_input": "..."})),
    ("refusal", error(403, "Blocked by a guardrail.")),
    *(("refusal", error(400, code=code)) for code in ("content_filter", "content_policy_violation")),
    *(("refusal", error(400, code=code)) for code in ("invalid_prompt", "cyber_policy")),
    ("refusal", error(400, "Output blocked by content filtering policy")),
    *(("temporary", error(status)) for status in (408, 409, 500, 502, 503, 504, 529)),
    ("temporary", error(200, code=502)),
    ("temporary", Canned(502, "<html>Bad gateway</html>")),
    ("temporary", Canned(200, "<html>Warming up</html>")),
    ("temporary", Canned(200, "")),
    ("temporary", Canned(200, {"choices": []})),
    ("temporary", Canned(200, [1, 2])),
    ("temporary", Canned(200, {"choices": [{"finish_reason": "error", "message": {"content": "Half"}}]})),
    ("context_overflow", error(400, code="context_length_exceeded")),
    ("context_overflow", error(400, "prompt is too long: 210000 tokens > 200000 maximum")),
    ("context_overflow", error(400, "The input token count exceeds the maximum number of tokens allowed (1048576).")),
    ("context_overflow", Canned(400, {"object": "error", "message": "This model's maximum context length is 4096"})),
    ("context_overflow", error(400, type="exceed_context_size_error")),
    ("context_overflow", error(500, type="exceed_context_size_error")),
    ("context_overflow", error(413, type="request_too_large")),
    ("context_overflow", error(200, "The maximum context length is 8192 tokens.", code=400)),
    ("bad_request", error(400, "Roles must alternate.")),
    ("bad_request", Canned(422, {"detail": "Unexpected keys"})),
    ("reset", Canned(reset=True)),
    ("reset", Canned(body="x" * 20, reset=True)),
]


@pytest.fixture(params=ROUTES.values(), ids=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def server():
    with Server() as server:
        yield server


def test_each_error_gets_its_cause_from_one_request(server, route, capsys):
    for sent, (cause, canned) in enumerate(ERRORS, 1):
        server.queue(canned)
        answer = ask(server.url, **route)
        assert (answer.cause, server.ledger()["requests"]) == (cause, sent), canned
        assert answer.error
        assert answer.http_status == (None if canned.reset else canned.status)
    assert capsys.readouterr().out == ""


def test_an_empty_object_is_no_reply(server, route):
    server.queue(Canned(200, {}))
    assert ask(server.url, **route).cause == "temporary"


@pytest.mark.parametrize("canned", [Canned(hang=True), Canned(body="x" * 10_000, drip=0.02)], ids=["hang", "drip"])
def test_the_timeout_ends_the_whole_attempt(server, route, canned):
    server.queue(canned)
    assert ask(server.url, timeout=0.5, **route).cause == "timeout"
    assert server.ledger()["requests"] == 1


def test_a_refused_connection_is_unreachable_not_lost(route):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        assert ask(f"http://127.0.0.1:{bound.getsockname()[1]}/v1", **route).cause == "unreachable"


def test_an_endless_reply_is_cut_off(server):
    server.queue(Canned(body=b" " * (33 * 2**20)))
    assert "larger than 32 MB" in ask(server.url).error


def test_retry_hints_are_read_in_order(server, route):
    def hint(canned):
        server.queue(canned)
        return ask(server.url, **route).retry_after

    def limited(**headers):
        return Canned.error(429, "429", headers={name.replace("_", "-"): value for name, value in headers.items()})

    assert hint(limited(retry_after_ms="1500", Retry_After="9")) == 1.5
    assert hint(limited(Retry_After="0.25")) == 0.25
    assert 500 < hint(limited(Retry_After=formatdate(time.time() + 600, usegmt=True))) <= 600
    assert 500 < hint(limited(X_RateLimit_Reset=str(int(time.time() + 600) * 1000))) <= 600
    assert hint(gemini("PerMinute")) == 45.5
    assert [hint(limited(Retry_After=value)) for value in ("soon", "-1", "nan", "inf")] == [None] * 4


@pytest.mark.parametrize(
    ("headers", "limits"),
    [
        ({"x-ratelimit-limit-requests": "60", "X-RateLimit-Limit-Tokens": "9000"}, Limits(60, 9000)),
        ({"x-ratelimit-limit-tokens": "9000", "x-ratelimit-limit-project-tokens": "500"}, Limits(None, 500)),
        ({"x-ratelimit-limit-requests": "-1", "x-ratelimit-limit-tokens": "0"}, None),
        (
            {
                "anthropic-ratelimit-requests-limit": "50",
                "anthropic-ratelimit-tokens-limit": "38000",
                "anthropic-ratelimit-input-tokens-limit": "30000",
                "anthropic-ratelimit-output-tokens-limit": "8000",
            },
            Limits(50, None, 30000, 8000),
        ),
    ],
)
def test_limit_headers_are_read(server, route, headers, limits):
    server.queue(Canned.error(429, "429", headers=headers))
    assert ask(server.url, **route).limits == limits


@pytest.mark.parametrize("transport", ["native", "litellm"])
@pytest.mark.parametrize(
    "choice",
    [
        {"finish_reason": "content_filter", "message": {"role": "assistant", "content": ""}},
        {"finish_reason": "stop", "message": {"role": "assistant", "content": None, "refusal": "I cannot."}},
    ],
)
def test_a_refusal_in_a_200_keeps_its_usage(server, transport, choice):
    server.queue(Canned(body=openai_reply("m", "", Usage(7, 3)) | {"choices": [choice]}))
    answer = ask(server.url, transport=transport)
    assert (answer.cause, answer.input_tokens, answer.output_tokens) == ("refusal", 7, 3)


def test_anthropics_refusal_keeps_its_usage(server):
    server.queue(Canned(body=anthropic_reply("m", "", Usage(7, 3)) | {"stop_reason": "refusal"}))
    answer = ask(server.url, "anthropic/m")
    assert (answer.cause, answer.input_tokens, answer.output_tokens) == ("refusal", 7, 3)


@pytest.mark.parametrize(
    "body",
    [
        *({"candidates": [{"finishReason": reason}]} for reason in ("SAFETY", "RECITATION", "PROHIBITED_CONTENT")),
        {"promptFeedback": {"blockReason": "OTHER"}},
    ],
)
def test_geminis_blocks_are_refusals(server, body):
    server.queue(Canned(body=body | {"usageMetadata": {"promptTokenCount": 7, "totalTokenCount": 7}}))
    answer = ask(server.url, "gemini/gemini-2.5-pro")
    assert (answer.cause, answer.input_tokens) == ("refusal", 7)


@pytest.mark.parametrize("transport", ["native", "litellm"])
def test_null_content_at_the_length_limit_is_a_billed_reply(server, transport):
    server.queue(Canned(body=openai_reply("m", None, Usage(7, 100), truncated=True)))
    answer = ask(server.url, transport=transport)
    assert (answer.cause, answer.text, answer.finish_reason, answer.output_tokens) == (None, "", "length", 100)


def test_ollama_dropping_input_is_flagged(server):
    server.queue(Canned(body=openai_reply("m", "Hi", Usage(2048, 5))))
    answer = ask(server.root, "ollama/m", [{"role": "user", "content": "word " * 8000}])
    assert answer.text == "Hi" and "OLLAMA_CONTEXT_LENGTH" in answer.warning
