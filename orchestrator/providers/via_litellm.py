"""The transport for every other provider. LiteLLM translates, and its request goes out over our own connections.

Left alone, LiteLLM resends on some failures, follows redirects, caps a host at 500 connections, reports a 529 as a
500 and drops the bodies that tell a spent balance from a rate limit. It has no one setting that reaches every
provider's client, but all of them end in httpx's `AsyncClient.send`. So that method is wrapped, for our calls alone.
"""

import asyncio
import os
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from threading import Lock
from typing import Any

import msgspec
from yarl import URL

from episweep.authoring.reply import Message
from episweep.errors import ConfigError
from episweep.providers import caching
from episweep.providers.answers import Scrubber, decode, interpret, is_anthropic, mend
from episweep.providers.endpoints import GUARDED, SECRET_NAME, api_url, check_sampling
from episweep.providers.failures import LimitWatch, failure
from episweep.providers.link import Broken, Link
from episweep.providers.wire import Answer, Endpoint, Limits

# Without these, LiteLLM fetches its tables from the internet, loads `.env` files and may send past httpx.
_OFFLINE = {
    "LITELLM_RUST": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_MODE": "PRODUCTION",
}
# Given no key, LiteLLM would look for the user's real one.
_NO_KEY = "no-key"
_PER_CONNECTION = frozenset({"host", "connection", "accept-encoding", "content-length", "content-encoding"})
_NOISE = r"Pydantic serializer warnings|Items? .* `ReadOnly` qualifier"
# Providers known to go through httpx. For any other, a rehearsal might really be sent.
_REHEARSED = frozenset({"anthropic", "azure", "gemini", "groq", "openai", "openrouter"})
_importing = Lock()


class _Settled(BaseException):
    """The outcome is known. It is no `Exception`, so that LiteLLM cannot catch it and try again."""


@dataclass
class _Attempt:
    transport: "LiteLLMTransport"
    deadline: asyncio.Timeout
    rehearsal: bool = False
    over: bool = False  # LiteLLM's background tasks inherit the attempt, and may post to the user's own loggers
    request: Any = None
    sent: set[str] = field(default_factory=set)
    body: Any = None
    answer: Answer | None = None  # as we read the response ourselves
    limits: Limits | None = None


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def _divert(httpx: Any) -> None:
    original: Callable[..., Awaitable[Any]] = httpx.AsyncClient.send

    @wraps(original)
    async def send(client: Any, request: Any, **options: Any) -> Any:
        attempt = _attempt.get()
        # Signing in and fetching an image are not the model's request.
        aside = request.method != "POST" or "urlencoded" in request.headers.get("content-type", "")
        if attempt is None or attempt.over or aside:
            return await original(client, request, **options)
        status, raw, headers = await attempt.transport.relay(attempt, request)
        kept = [(name, value) for name, value in headers.items() if name.lower() not in _PER_CONNECTION]
        return httpx.Response(status, headers=mend(kept), content=raw, request=request)

    httpx.AsyncClient.send = send


@cache
def _load() -> Any:
    os.environ.update(_OFFLINE)
    litellm: Any = import_module("litellm")
    litellm.suppress_debug_info = True  # it prints advice to standard output
    warnings.filterwarnings("ignore", message=_NOISE)
    for name in ("httpx", "httpx2"):
        if find_spec(name):
            _divert(import_module(name))
    return litellm


def load() -> Any:
    """Import LiteLLM. This takes seconds, so call it in a thread."""
    with _importing:
        return _load()


class LiteLLMTransport:
    def __init__(self, endpoint: Endpoint, litellm: Any) -> None:
        os.environ.update(endpoint.environment)
        self._endpoint, self._litellm = endpoint, litellm
        self._links: dict[str, tuple[URL, Link]] = {}
        self._limits = LimitWatch(endpoint.provider)
        secrets = [value for name, value in endpoint.environment.items() if SECRET_NAME.search(name)]
        self._scrub = Scrubber([endpoint.key, *secrets])
        self._keys = caching.CacheKeys() if caching.takes_cache_keys(endpoint) else None
        self._breakpoints = caching.Breakpoints() if caching.takes_breakpoints(endpoint) else None
        base_url = endpoint.base_url
        if base_url and endpoint.provider in ("anthropic", "openai", "hosted_vllm"):
            base_url = api_url(endpoint, "messages" if endpoint.provider == "anthropic" else "").removesuffix("/")
        signs_in_otherwise = not endpoint.own_url and (secrets or endpoint.provider not in ("anthropic", "openai"))
        self._keyless = not endpoint.key and not signs_in_otherwise
        self._settings = {
            "model": f"{endpoint.provider}/{endpoint.name}" if endpoint.name else endpoint.model,
            "api_base": base_url,
            "api_key": _NO_KEY if self._keyless else endpoint.key,
            "timeout": endpoint.timeout,
            "max_retries": 0,
            "num_retries": 0,
            "caching": False,
        }

    async def send(self, messages: Sequence[Message], sampling: Mapping[str, Any], thread: str) -> Answer:
        visit = None
        try:
            messages = mend(messages)  # also a copy, which LiteLLM is free to edit
            msgspec.json.encode(sampling := mend(sampling))  # LiteLLM would report this failure as the provider's
            if self._breakpoints:
                messages, visit = self._breakpoints.mark(messages, thread)
        except (TypeError, ValueError) as error:
            return self._scrub(Answer("bad_request", f"The request cannot be sent: {error}"))
        if self._keys and len(str(messages)) >= caching.SHORTEST_KEYED:
            sampling = {"prompt_cache_key": self._keys.key(messages, thread), **sampling}
        attempt = _Attempt(self, asyncio.timeout(self._endpoint.timeout))
        answer = await self._complete(attempt, messages, sampling)
        answer.limits = attempt.limits
        if self._breakpoints:
            self._breakpoints.settle(visit, billed=answer.cause is None)
        return self._scrub(answer)

    async def warm_up(self) -> None:
        """LiteLLM loads much of itself during its first call, which would use up a short timeout."""
        if self._endpoint.provider in _REHEARSED:
            await self.translate([{"role": "user", "content": "Hello"}], {})

    async def translate(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Any:
        """The httpx request that `send` would make, or an `Answer` that says why there is none. Sends nothing."""
        attempt = _Attempt(self, asyncio.timeout(None), rehearsal=True)
        answer = await self._complete(attempt, mend(messages), mend(sampling))
        return self._scrub(answer) if attempt.request is None else attempt.request

    async def _complete(self, attempt: _Attempt, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Answer:
        token = _attempt.set(attempt)
        try:
            if not GUARDED.isdisjoint(sampling):
                check_sampling(self._endpoint.model, sampling)
                sampling = {name: v for name, v in sampling.items() if name not in GUARDED or name.startswith("extra")}
            async with attempt.deadline:
                response = await self._litellm.acompletion(messages=messages, **sampling, **self._settings)
            return _merged(attempt, mend(response.model_dump(warnings=False)))
        except _Settled:
            return attempt.answer or Answer("temporary", "LiteLLM could not read the reply.", 200)
        except Exception as error:
            # A reply that we could read is paid for, whatever LiteLLM makes of it.
            return attempt.answer or self._explain(attempt, error)
        finally:
            attempt.over = True
            _attempt.reset(token)

    def _explain(self, attempt: _Attempt, error: Exception) -> Answer:
        said = mend(str(error).partition("Traceback")[0])
        if attempt.sent:
            return Answer("temporary", f"LiteLLM could not read the reply: {said}", 200)
        if attempt.deadline.expired():
            return Answer("timeout", f"No whole reply within {self._endpoint.timeout:g} s (api.timeout).")
        if isinstance(error, ConfigError):
            return Answer("bad_request", f"The request cannot be sent: {error}")
        if "LLM Provider NOT provided" in said or "No module named" in said:
            return Answer("model", said)
        if "credentials" in said.lower():
            return Answer("key", said)
        status = getattr(error, "status_code", None)
        # LiteLLM calls its own failure to build a request a connection error.
        if not isinstance(status, int) or isinstance(error, self._litellm.APIConnectionError):
            return Answer("bad_request", said)
        return Answer(failure(status, said, {}).cause, said)

    async def relay(self, attempt: _Attempt, request: Any) -> tuple[int, bytes, Mapping[str, str]]:
        """Send LiteLLM's request, and hand the response back only if it holds a reply."""
        address = str(request.url)
        attempt.request = request
        if attempt.rehearsal or address in attempt.sent:
            raise _Settled
        attempt.sent.add(address)
        attempt.deadline.reschedule(None)  # the link keeps the time from here, and knows whether anything was sent
        if address not in self._links:
            url = URL(address, encoded=True)
            self._links[address] = url, Link(url, self._endpoint.timeout)
        url, link = self._links[address]
        try:
            status, raw, headers = await link.fetch("POST", url, self.headers_of(request), await request.aread())
        except Broken as broken:
            attempt.answer = broken.answer
            raise _Settled from None
        attempt.limits = self._limits.changed(headers)
        body = attempt.body = decode(raw)
        if status >= 300 or not isinstance(body, dict) or "choices" in body or body.get("error") or is_anthropic(body):
            attempt.answer = interpret(status, body, headers)
            if attempt.answer.cause:
                raise _Settled
        return status, raw, headers

    def headers_of(self, request: Any) -> dict[str, str]:
        """The request's headers, without any credential that LiteLLM found by itself for an address of the user's."""
        key, guarded = self._endpoint.key, self._endpoint.own_url or self._keyless
        return {
            name: value
            for name, value in request.headers.items()
            if name not in _PER_CONNECTION and not (guarded and SECRET_NAME.search(name) and not (key and key in value))
        }

    async def close(self) -> None:
        for _, link in self._links.values():
            await link.close()


def _merged(attempt: _Attempt, response: dict[str, Any]) -> Answer:
    """LiteLLM's reading of the content, which undoes its own translation, with the provider's own figures."""
    translated, own = interpret(200, response, {}), attempt.answer
    if own:
        if translated.cause is None:
            if own.tool_calls and not translated.tool_calls:  # a response format that travelled as a tool
                own.finish_reason = translated.finish_reason
            own.text, own.tool_calls = translated.text, translated.tool_calls
            own.reasoning = own.reasoning or translated.reasoning
        return own
    if isinstance(attempt.body, dict):  # Gemini's fields
        if isinstance(version := attempt.body.get("modelVersion"), str):
            translated.served_model = version
        if isinstance(feedback := attempt.body.get("promptFeedback"), dict) and feedback.get("blockReason"):
            translated.cause, translated.error = "refusal", f"The prompt was blocked ({feedback['blockReason']})."
    return translated
