"""The transport for OpenAI-compatible endpoints. Every call of a sweep may pass here, so it does little per call."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from multidict import CIMultiDict
from yarl import URL

from episweep.authoring.reply import Message
from episweep.errors import ConfigError
from episweep.providers import caching
from episweep.providers.answers import Scrubber, mend, read
from episweep.providers.endpoints import GUARDED, api_url, check_sampling, counts_max_tokens
from episweep.providers.failures import LimitWatch
from episweep.providers.link import Broken, Link
from episweep.providers.wire import Answer, Endpoint

_encode = msgspec.json.Encoder().encode
_REFUSES_MAX_TOKENS = re.compile(r"(ft:)?(o\d|gpt-[5-9])")
# Real text has about 4 bytes a token. Far more than that means that the server did not read it all.
_MOST_BYTES_PER_TOKEN = 7


class Dialect:
    """How one OpenAI-compatible endpoint wants its requests written."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._name = endpoint, endpoint.name or endpoint.model
        self._renamed: dict[str, str] = {}
        if counts_max_tokens(endpoint) or (endpoint.provider == "openai" and _REFUSES_MAX_TOKENS.match(self._name)):
            self._renamed = {"max_tokens": "max_completion_tokens"}
        elif endpoint.provider not in ("openai", "litellm_proxy"):  # Ollama ignores the newer name
            self._renamed = {"max_completion_tokens": "max_tokens"}
        self._unusual = GUARDED.union(self._renamed)
        self.headers = CIMultiDict({"Content-Type": "application/json"})
        if endpoint.key:
            self.headers["Authorization"] = f"Bearer {endpoint.key}"
        if endpoint.provider == "openai" and not endpoint.own_url:
            for variable, header in (("ORGANIZATION", "Organization"), ("PROJECT_ID", "Project")):
                if value := endpoint.environment.get(f"OPENAI_{variable}"):
                    self.headers[f"OpenAI-{header}"] = value

    def body(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> dict[str, Any]:
        if not self._unusual.isdisjoint(sampling):
            check_sampling(self._endpoint.model, sampling)
            merged = {**sampling, **(sampling.get("extra_body") or {})}
            sampling = {self._renamed.get(name, name): value for name, value in merged.items() if name not in GUARDED}
        return {"model": self._name, "messages": messages, **sampling}


def encode(body: Mapping[str, Any]) -> bytes:
    try:
        return _encode(body)
    except (UnicodeEncodeError, TypeError):
        return _encode(mend(body))


class NativeTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url = URL(api_url(endpoint, "chat/completions"))
        self._link = Link(self._url, endpoint.timeout)
        self._dialect = Dialect(endpoint)
        self._limits = LimitWatch(endpoint.provider)
        self._scrub = Scrubber([endpoint.key])
        self._keys = caching.CacheKeys() if caching.takes_cache_keys(endpoint) else None
        self._breakpoints = caching.Breakpoints() if caching.takes_breakpoints(endpoint) else None
        self._may_drop_input = endpoint.provider.startswith("ollama") or self._url.port == 11434

    async def send(self, messages: Sequence[Message], sampling: Mapping[str, Any], thread: str) -> Answer:
        visit, headers = None, self._dialect.headers
        try:
            body = self._dialect.body(messages, sampling)
            if self._breakpoints:
                body["messages"], visit = self._breakpoints.mark(mend(messages), thread)
            data = encode(body)
            if self._keys and len(data) >= caching.SHORTEST_KEYED and "prompt_cache_key" not in body:
                data = b'%b,"prompt_cache_key":"%b"}' % (data[:-1], self._keys.key(messages, thread).encode())
            if extra := sampling.get("extra_headers"):
                headers = CIMultiDict({**headers, **{str(name): str(value) for name, value in extra.items()}})
            status, raw, received = await self._link.fetch("POST", self._url, headers, data)
        except Broken as broken:
            answer = broken.answer
        except (ConfigError, TypeError, ValueError, RecursionError) as error:
            answer = Answer("bad_request", f"The request cannot be sent: {error}")
        else:
            answer = read(status, raw, received)
            answer.limits = self._limits.changed(received)
            if self._may_drop_input:
                self._check_input(messages, answer)
        if self._breakpoints:
            self._breakpoints.settle(visit, billed=answer.cause is None)
        return self._scrub(answer)

    def _check_input(self, messages: Sequence[Message], answer: Answer) -> None:
        size = sum(len(text) for message in messages if isinstance(text := message.get("content"), str))
        if answer.input_tokens and size > 8000 and size > _MOST_BYTES_PER_TOKEN * answer.input_tokens:
            self._may_drop_input = False
            logging.getLogger("episweep").warning(
                "Ollama counted only %d tokens in a prompt of %d characters, so it has probably dropped part of it. "
                "Start it with a larger OLLAMA_CONTEXT_LENGTH.",
                answer.input_tokens,
                size,
            )

    async def close(self) -> None:
        await self._link.close()
