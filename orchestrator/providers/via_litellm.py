"""This module is the transport for providers that have no codec here.

LiteLLM translates, and its request goes out over our own connections.

Left alone, LiteLLM resends on some failures, follows redirects, caps a host at 500 connections, reports a 529 as a
500 and drops the bodies that tell a spent balance from a rate limit. It has no one setting that reaches every
provider's client, but all of them end in httpx's `AsyncClient.send`. So that method is wrapped, for our calls alone.
"""

import asyncio
import os
import re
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
from msgspec import structs
from yarl import URL

from episweep.authoring.reply import SIGNED, Message
from episweep.errors import ConfigError
from episweep.providers import caching
from episweep.providers.charges import GOOGLE_GROUPS
from episweep.providers.codecs import Codecs
from episweep.providers.codecs.base import encode, merged
from episweep.providers.codecs.chat import ChatCodec
from episweep.providers.codecs.parts import slots_of
from episweep.providers.endpoints import GUARDED, api_url, check_sampling
from episweep.providers.failures import UNSENDABLE, LimitWatch, failure, unsendable
from episweep.providers.http_client import LARGEST_STREAM, HttpClient, NoResponse
from episweep.providers.scrubber import SECRET_NAME, Scrubber, secrets_of
from episweep.providers.traits import wire_format
from episweep.providers.untrusted import mend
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
# Providers known to go through httpx. For any other, a dry run might really be sent.
_SAFE_FOR_DRY_RUN = frozenset({"anthropic", "azure", "gemini", "groq", "openai", "openrouter"})
_importing = Lock()


class _OutcomeKnown(BaseException):
    """This ends LiteLLM's call once the outcome is known.

    It is no `Exception`, so that LiteLLM cannot catch it and try again.
    """


@dataclass
class _Attempt:
    """This follows one call through LiteLLM, so that the wrapped HTTP client knows whose request it sends."""

    transport: "LiteLLMTransport"
    deadline: asyncio.Timeout
    dry_run: bool = False
    stream: bool = False
    over: bool = False  # LiteLLM's background tasks inherit the attempt, and may post to the user's own loggers
    sent: set[str] = field(default_factory=set)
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


def _load_once() -> Any:
    with _importing:
        return _load()


async def open_litellm(endpoint: Endpoint) -> "LiteLLMTransport":
    transport = LiteLLMTransport(structs.replace(endpoint, transport="litellm"), await asyncio.to_thread(_load_once))
    await transport.warm_up()
    return transport


class LiteLLMTransport:
    """This sends one endpoint's requests, as LiteLLM translates them."""

    def __init__(self, endpoint: Endpoint, litellm: Any) -> None:
        os.environ.update(endpoint.environment)
        self._endpoint, self._litellm = endpoint, litellm
        self._clients: dict[str, tuple[URL, HttpClient]] = {}
        self._limits = LimitWatch(endpoint.provider)
        secrets = [value for name, value in endpoint.environment.items() if SECRET_NAME.search(name)]
        self._scrub = Scrubber(secrets_of(endpoint))
        # LiteLLM takes and gives Chat Completions, whatever it speaks to the provider.
        self._codecs, self._chat = Codecs(endpoint), ChatCodec(endpoint)
        self._keys = caching.CacheKeys() if caching.takes_cache_keys(endpoint) else None
        self._breakpoints = caching.Breakpoints() if caching.takes_breakpoints(endpoint) else None
        base_url, self._query = endpoint.base_url, URL(endpoint.base_url or "").query
        if base_url and endpoint.provider in ("anthropic", "gemini", "openai", "hosted_vllm"):
            base_url = api_url(endpoint, "messages" if endpoint.provider == "anthropic" else "")
        # LiteLLM would write its path behind the query.
        base_url = base_url and base_url.partition("?")[0].removesuffix("/")
        signs_in_otherwise = not endpoint.own_url and (secrets or endpoint.provider not in ("anthropic", "openai"))
        self._keyless = not endpoint.key and not signs_in_otherwise
        self._usual: dict[str, Any] = {}
        self._settings = {
            "model": f"{endpoint.provider}/{endpoint.name}" if endpoint.name else endpoint.model,
            "api_base": base_url,
            "api_key": _NO_KEY if self._keyless else endpoint.key,
            "timeout": endpoint.timeout,
            "max_retries": 0,
            "num_retries": 0,
            "caching": False,
        }
        if endpoint.provider == "azure" and not endpoint.traits.is_known:  # a deployment's own name says nothing
            self._usual = {"allowed_openai_params": ["reasoning_effort"]}

    async def send(
        self, messages: Sequence[Message], sampling: Mapping[str, Any], thread: str, stream: bool = False
    ) -> Answer:
        receipt = None
        try:
            messages = mend(messages)  # also a copy, which LiteLLM is free to edit
            msgspec.json.encode(sampling := mend(sampling))  # LiteLLM would report this failure as the provider's
            if self._breakpoints:
                messages, receipt = self._breakpoints.mark(messages, thread)
            messages = list(map(_without_empty_text, self._chat.messages(messages)))
        except UNSENDABLE as error:
            return self._scrub(unsendable(error))
        if self._keys and len(str(messages)) >= caching.SHORTEST_KEYED:
            sampling = {"prompt_cache_key": self._keys.key(messages, thread), **sampling}
        attempt = _Attempt(self, asyncio.timeout(self._endpoint.timeout), stream=stream or self._endpoint.stream)
        usual = self._usual if "reasoning_effort" in sampling else {}
        answer = await self._complete(attempt, messages, {**usual, **sampling})
        answer.limits = attempt.limits
        if self._breakpoints:
            self._breakpoints.confirm(receipt, billed=answer.cause is None)
        return self._scrub(answer)

    async def warm_up(self) -> None:
        """LiteLLM loads much of itself during its first call, which would use up a short timeout."""
        if self._endpoint.provider in _SAFE_FOR_DRY_RUN:
            attempt = _Attempt(self, asyncio.timeout(None), dry_run=True)
            await self._complete(attempt, [{"role": "user", "content": "Hello"}], {})

    async def _complete(self, attempt: _Attempt, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Answer:
        token = _attempt.set(attempt)
        try:
            if not GUARDED.isdisjoint(sampling):
                check_sampling(self._endpoint.model, sampling)
                sampling = {name: v for name, v in sampling.items() if name not in GUARDED or name.startswith("extra")}
            if self._endpoint.provider == "gemini":
                sampling = _with_config_in_body(sampling)
            settings, traits = self._settings, self._endpoint.traits
            # At an address of the user's own, LiteLLM would send these tools to Chat Completions, which refuses them.
            if sampling.get("tools") and traits.format != "responses" == wire_format(traits, sampling):
                settings = settings | {"model": f"openai/responses/{self._endpoint.name}"}
            async with attempt.deadline:
                response = await self._litellm.acompletion(messages=messages, **sampling, **settings)
            return _merged(attempt.answer, self._chat.interpret(200, mend(response.model_dump(warnings=False)), {}))
        except _OutcomeKnown:
            return attempt.answer or Answer("temporary", "LiteLLM could not read the reply.", 200, may_be_billed=True)
        except Exception as error:
            # A reply that we could read is paid for, whatever LiteLLM makes of it.
            return attempt.answer or self._explain(attempt, error)
        finally:
            attempt.over = True
            _attempt.reset(token)

    def _explain(self, attempt: _Attempt, error: Exception) -> Answer:
        said = mend(str(error).partition("Traceback")[0])
        if attempt.sent:
            return Answer("temporary", f"LiteLLM could not read the reply: {said}", 200, may_be_billed=True)
        if attempt.deadline.expired():
            return Answer("timeout", f"No whole reply within {self._endpoint.timeout:g} s (api.timeout).")
        if isinstance(error, ConfigError):
            return unsendable(error)
        if re.search(r"No module named|pip install|not installed", said):
            return Answer("package", said)
        if "LLM Provider NOT provided" in said:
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
        if attempt.dry_run or address in attempt.sent:
            raise _OutcomeKnown
        attempt.sent.add(address)
        attempt.deadline.reschedule(
            None
        )  # the HTTP client keeps the time from here, and knows whether anything was sent
        if address not in self._clients:
            url = URL(address, encoded=True)
            url = url.update_query(self._query) if self._query else url
            self._clients[address] = url, HttpClient(url, self._endpoint.timeout, self._endpoint.ca_bundle)
        url, http = self._clients[address]
        codec, data, sent = self._codecs.at_path(url.path), await request.aread(), self._headers_of(request)
        # Amazon's signature covers the body, which therefore cannot be changed.
        if is_streamed := attempt.stream and codec is not None and "x-amz-date" not in sent:
            assert codec
            url, asked = codec.streamed(url, msgspec.json.decode(data))
            data = encode(asked)
        try:
            status, raw, headers = await http.fetch("POST", url, sent, data, LARGEST_STREAM)
        except NoResponse as failed:
            attempt.answer = failed.answer
            raise _OutcomeKnown from None
        attempt.limits = self._limits.changed(headers)
        body = (codec or self._chat).body_of(raw)
        if codec or status >= 300 or not isinstance(body, dict) or "choices" in body or body.get("error"):
            attempt.answer = (codec or self._chat).interpret(status, body, headers)
            if attempt.answer.cause:
                raise _OutcomeKnown
        if is_streamed:
            return status, encode(body), {"content-type": "application/json"}
        return status, raw, headers

    def _headers_of(self, request: Any) -> dict[str, str]:
        """The request's headers, without any credential that LiteLLM found by itself for an address of the user's."""
        key, guarded = self._endpoint.key, self._endpoint.own_url or self._keyless
        written = {
            name: value
            for name, value in request.headers.items()
            if name not in _PER_CONNECTION and not (guarded and SECRET_NAME.search(name) and not (key and key in value))
        }
        return written | {name.lower(): value for name, value in self._endpoint.headers.items()}

    async def close(self) -> None:
        for _, http in self._clients.values():
            await http.close()


def _without_empty_text(message: Message) -> Message:
    """Beside a tool call, LiteLLM would send an empty text as a part of its own, which Gemini refuses."""
    return {**message, "content": None} if message.get("tool_calls") and message.get("content") == "" else message


def _with_config_in_body(sampling: Mapping[str, Any]) -> Mapping[str, Any]:
    """LiteLLM drops Google's group of parameters, and any output limit in it, unless it is in `extra_body`."""
    for name in GOOGLE_GROUPS:
        if isinstance(group := sampling.get(name), Mapping):
            body = merged({"generationConfig": dict(group)}, sampling.get("extra_body") or {})
            sampling = {key: value for key, value in sampling.items() if key != name} | {"extra_body": body}
    return sampling


def _merged(own: Answer | None, translated: Answer) -> Answer:
    """LiteLLM's reading of the content, which undoes its own translation, with the provider's own figures."""
    if not own:
        return translated
    if translated.cause is None:
        if own.tool_calls and not translated.tool_calls:  # a response format that travelled as a tool
            own.finish_reason = translated.finish_reason
        # LiteLLM takes a thought without its end for the answer, and keeps the line breaks behind a whole one.
        if (own.text != "" or own.tool_calls) and own.text != (translated.text or "").lstrip():
            own.text = translated.text
        own.tool_calls = translated.tool_calls
        # LiteLLM loses the fields of Chat Completions that it does not know, such as OpenRouter's signatures.
        if not slots_of({SIGNED: own.signed}, "litellm"):
            own.signed = translated.signed or own.signed
        own.reasoning = own.reasoning or translated.reasoning
    return own
