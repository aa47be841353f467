"""How the test server fails: exact responses, each provider's usual errors, and replies spoiled after billing."""

import asyncio
import json
from dataclasses import dataclass, field

from aiohttp import web

from support import server_anthropic, server_gemini, server_responses
from support.server_shapes import error_body

FAULTS = ("500", "529", "reset", "html", "no-choices", "hang")
SPOILS = ("broken-json", "504", "reset", "stream-cut", "stream-error", "finish-reason")


@dataclass(frozen=True)
class Canned:
    """An exact response. `body` is JSON-like, text or bytes. It is not billed."""

    status: int = 200
    body: object = ""
    headers: dict[str, str] = field(default_factory=dict)
    hang: bool = False  # never answer
    drip: float = 0  # seconds between the body's bytes
    reset: bool = False  # drop the connection: before answering, or half-way through the body if there is one
    google_body: object = None  # replaces `body` on Gemini's routes

    @classmethod
    def error(cls, status, code, message="Refused.", headers=None):
        google_body = server_gemini.error(status, code, message)
        return cls(status, error_body(code, message), headers or {}, google_body=google_body)


@dataclass(frozen=True)
class Spoiled:
    """A reply that is billed, and then spoiled in one of the ways of `SPOILS`.

    "stream-cut" closes a stream in good order, but half-way. "finish-reason" is a whole reply, with its usage, that
    says it failed. A kind that cannot befall the request, such as that one on Anthropic's API, becomes "reset".
    """

    kind: str
    reply: object = None


def can_befall(kind, request, streamed):
    assert kind in SPOILS, kind
    return streamed if kind.startswith("stream") else kind != "finish-reason" or request.wire is not server_anthropic


def _error(wire, status, code, message, headers=None, **details):
    return Canned(status, wire.error(status, code, message, **details), headers or {})


def wrong_key(wire, given):
    if wire is server_gemini:
        message = "API key not valid. Please pass a valid API key."
        return _error(wire, 400, None, message, ErrorInfo={"reason": "API_KEY_INVALID", "domain": "googleapis.com"})
    return _error(wire, 401, "invalid_api_key", f"Incorrect API key provided: {given}.")


def no_credit(wire):
    if wire is server_gemini:
        return _error(wire, 402, None, "Your prepayment credits are depleted.")
    if wire is server_anthropic:
        return _error(wire, 400, None, "Your credit balance is too low to access the Anthropic API.")
    return _error(wire, 429, "insufficient_quota", "You exceeded your current quota.")


def rate_limited(wire, headers, wait):
    if wire is not server_gemini:
        hint = {} if wait is None else {"retry-after": str(wait)}
        return _error(wire, 429, "rate_limit_exceeded", "Rate limit reached.", headers | hint)
    quota = {"violations": [{"quotaId": "GenerateRequestsPerMinutePerProjectPerModel"}]}
    hint = {} if wait is None else {"RetryInfo": {"retryDelay": f"{wait}s"}}
    message = "You exceeded your current quota, please check your plan and billing details."
    return _error(wire, 429, None, message, QuotaFailure=quota, **hint)


def fault(wire, kind):
    empty = {server_gemini: {"candidates": []}, server_responses: {"id": "empty", "object": "response"}}
    return {
        "500": _error(wire, 500, "server_error", "Try again."),
        "529": _error(wire, 503 if wire is server_gemini else 529, "overloaded_error", "Overloaded."),
        "reset": Canned(reset=True),
        "html": Canned(body="<html>Warming up</html>"),
        "no-choices": Canned(body=empty.get(wire, {"id": "empty", "object": "chat.completion", "choices": []})),
        "hang": Canned(hang=True),
    }[kind]


def spoiled_body(kind, body, headers):
    """What arrives of a whole reply."""
    if kind == "504":
        return Canned(504, "<html><title>504 Gateway Time-out</title></html>")
    if kind == "broken-json":
        text = json.dumps(body)
        return Canned(body=text[: len(text) // 2], headers=headers | {"Content-Type": "application/json"})
    return Canned(body=body, headers=headers, reset=kind == "reset")


def spoiled_events(kind, events, wire):
    """What arrives of a stream. The event with the finish reason is never in its first half."""
    middle = (len(events) - 1) // 2
    if kind == "broken-json":
        return [*events[:middle], events[middle].rstrip()[:-5] + "\n\n", *events[middle + 1 :]]
    if kind in ("reset", "stream-cut", "stream-error"):
        return events[:middle] + ([wire.error_event()] if kind == "stream-error" else [])
    return events


async def play(http, canned, wire):
    if canned.hang:
        await asyncio.Event().wait()
    body = (wire is server_gemini and canned.google_body) or canned.body
    plain = isinstance(body, str | bytes)
    data = body if plain else json.dumps(body)
    data = data.encode() if isinstance(data, str) else data
    headers = {"Content-Type": "text/html" if plain else "application/json", **canned.headers}
    if not (canned.drip or canned.reset):
        return web.Response(status=canned.status, body=data, headers=headers)
    response = web.StreamResponse(status=canned.status, headers=headers | {"Content-Length": str(len(data))})
    if data:
        await response.prepare(http)
    for start in range(len(data) // 2 if canned.reset else len(data)):
        await response.write(data[start : start + 1])
        await asyncio.sleep(canned.drip)
    if canned.reset:
        http.transport.abort()
    return response


async def play_stream(http, events, headers, seconds, reset):
    """The events are spread evenly over the reply's time."""
    response = web.StreamResponse(headers=headers | {"Content-Type": "text/event-stream"})
    await response.prepare(http)
    for text in events:
        await asyncio.sleep(seconds / len(events))
        await response.write(text.encode())
    if reset:
        http.transport.abort()
    return response
