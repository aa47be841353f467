"""The transport over aiohttp. Every call of a sweep may pass here, so it does little per call."""

from collections.abc import Mapping, Sequence
from typing import Any

from episweep.authoring.reply import Message
from episweep.providers import caching
from episweep.providers.codecs import Codecs
from episweep.providers.codecs.base import encode
from episweep.providers.endpoints import TRANSLATED, key_for_litellm
from episweep.providers.failures import UNSENDABLE, LimitWatch, unsendable
from episweep.providers.http_client import LARGEST_REPLY, LARGEST_STREAM, HttpClient, NoResponse
from episweep.providers.scrubber import Scrubber, secrets_of
from episweep.providers.via_litellm import LiteLLMTransport, open_litellm
from episweep.providers.wire import Answer, Endpoint

# Real text has about 4 bytes a token. Far more than that means that the server did not read it all.
_MOST_BYTES_PER_TOKEN = 7


class NativeTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._codecs = endpoint, Codecs(endpoint)
        url = self._codecs.choose({}).url
        self._http = HttpClient(url, endpoint.timeout, endpoint.ca_bundle)
        self._limits = LimitWatch(endpoint.provider)
        self._scrub = Scrubber(secrets_of(endpoint))
        self._keys = caching.CacheKeys() if caching.takes_cache_keys(endpoint) else None
        self._breakpoints = caching.Breakpoints() if caching.takes_breakpoints(endpoint) else None
        self._may_drop_input = endpoint.provider.startswith("ollama") or url.port == 11434
        self._is_translated = endpoint.provider in TRANSLATED
        self._litellm: LiteLLMTransport | None = None

    async def send(
        self, messages: Sequence[Message], sampling: Mapping[str, Any], thread: str, stream: bool = False
    ) -> Answer:
        if self._is_translated and key_for_litellm(sampling):
            litellm = self._litellm or await open_litellm(self._endpoint)
            self._litellm = self._litellm or litellm
            return await self._litellm.send(messages, sampling, thread, stream)
        receipt, marked, stream = None, messages, stream or self._endpoint.stream
        try:
            if self._breakpoints:
                marked, receipt = self._breakpoints.mark(messages, thread)
            codec = self._codecs.choose(sampling)
            url, body, headers = codec.url, codec.request(marked, sampling), codec.headers(sampling)
            if stream:
                url, body = codec.streamed(url, body)
            data = encode(body)
            if self._keys and len(data) >= caching.SHORTEST_KEYED and "prompt_cache_key" not in body:
                data = b'%b,"prompt_cache_key":"%b"}' % (data[:-1], self._keys.key(messages, thread).encode())
            largest = LARGEST_STREAM if stream else LARGEST_REPLY
            status, raw, received = await self._http.fetch("POST", url, headers, data, largest)
        except NoResponse as failed:
            answer = failed.answer
        except UNSENDABLE as error:
            answer = unsendable(error)
        else:
            answer = codec.read(status, raw, received)
            answer.limits = self._limits.changed(received)
            if self._may_drop_input:
                _check_input(messages, answer)
        if self._breakpoints:
            self._breakpoints.confirm(receipt, billed=answer.cause is None)
        return self._scrub(answer)

    async def close(self) -> None:
        await self._http.close()
        if self._litellm:
            await self._litellm.close()


def _check_input(messages: Sequence[Message], answer: Answer) -> None:
    size = sum(len(text) for message in messages if isinstance(text := message.get("content"), str))
    if answer.input_tokens and size > 8000 and size > _MOST_BYTES_PER_TOKEN * answer.input_tokens:
        answer.warning = (
            "counted far fewer tokens than a prompt has, so Ollama has probably dropped part of it. "
            "Start it with a larger OLLAMA_CONTEXT_LENGTH."
        )
