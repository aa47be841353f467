"""This module defines what every codec does: write a request, and read its reply, whole or streamed."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import msgspec
from multidict import CIMultiDict
from yarl import URL

from episweep.authoring.reply import Message
from episweep.providers.answers import split_thoughts
from episweep.providers.endpoints import GUARDED, api_url, check_sampling
from episweep.providers.failures import failure
from episweep.providers.untrusted import decode, mend
from episweep.providers.wire import Answer, Endpoint

Json = dict[str, Any]
_encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(Json).decode
_STREAM_START = re.compile(rb"\s*(?:data|event|id|retry)?:")
_LIMITS = ("max_tokens", "max_completion_tokens")
_EVENT_END = re.compile(rb"\r?\n\r?\n")
# Stands for the `[DONE]` that closes a stream.
DONE: Json = {}
# In the body of a stream that failed, this key says whether the model had begun to write.
BEGUN = "output_began"


def encode(body: Any) -> bytes:
    try:
        return _encode(body)
    except (UnicodeEncodeError, TypeError):
        return _encode(mend(body))


def merged(base: Json, extra: Mapping[str, Any]) -> Json:
    """`extra` laid over `base`, mapping by mapping. Neither is changed."""
    both = {k: merged(base[k], v) for k, v in extra.items() if isinstance(base.get(k), dict) and isinstance(v, Mapping)}
    return {**base, **extra, **both}


class Codec(ABC):
    """This translates requests into one wire format, and replies out of it.

    Messages and sampling come in OpenAI's Chat Completions shape, which is what tasks write.
    """

    name: ClassVar[str]
    route: ClassVar[str]  # how the path of a request ends

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._traits = endpoint, endpoint.traits
        self._model = endpoint.name or endpoint.model

    @cached_property
    def url(self) -> URL:
        return URL(api_url(self._endpoint, self.route))

    @cached_property
    def _headers(self) -> CIMultiDict[str]:
        headers = CIMultiDict({"Content-Type": "application/json", **self._credentials()})
        headers.update(self._endpoint.headers)
        return headers

    def headers(self, sampling: Mapping[str, Any]) -> CIMultiDict[str]:
        """The request's headers. Copy them before you change them."""
        if not (extra := sampling.get("extra_headers")):
            return self._headers
        headers = self._headers.copy()
        headers.update({str(name): str(value) for name, value in extra.items()})
        return headers

    def request(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Json:
        """The request's body. Raises one of `UNSENDABLE` if the task's values make none."""
        if GUARDED.isdisjoint(sampling):
            return self._request(messages, sampling)
        check_sampling(self._endpoint.model, sampling)
        extra = {name: value for name, value in (sampling.get("extra_body") or {}).items() if name not in GUARDED}
        # A limit goes through the codec, or the request could name two.
        limits = {name: extra.pop(name) for name in _LIMITS if name in extra}
        plain = {name: value for name, value in sampling.items() if name not in GUARDED}
        if limits:
            plain = {name: value for name, value in plain.items() if name not in _LIMITS} | limits
        return merged(self._request(messages, plain), extra)

    def streamed(self, url: URL, body: Json) -> tuple[URL, Json]:
        """The same request, asking for a stream."""
        return url, body | {"stream": True}

    def read(self, status: int, raw: bytes, headers: Mapping[str, str]) -> Answer:
        """The answer in an HTTP response."""
        return self.interpret(status, self.body_of(raw), headers)

    def body_of(self, raw: bytes) -> Any:
        """A response's decoded body. A stream gives the body that the same reply would have had whole."""
        try:
            return _decode_object(raw)
        except (ValueError, RecursionError):
            if not _STREAM_START.match(raw):
                return decode(raw)
        events = list(_events(raw))
        try:
            whole = self._assemble(events) if all(isinstance(event, dict) for event in events) else None
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            whole = None
        return whole or {"error": "The stream ended before the reply did."}

    def interpret(self, status: int, body: Any, headers: Mapping[str, str]) -> Answer:
        """The answer in a decoded body."""
        if status >= 300:
            return failure(status, body, headers)
        if not isinstance(body, dict):
            return Answer("temporary", f"The reply is not a JSON object: {body}", status, may_be_billed=True)
        try:
            answer = self._answer(body)
            error = body.get("error") or self._inner_error(body)
            failed = failure(status, mend(error), headers) if error else None
        except (ValueError, RecursionError) as problem:
            return Answer("temporary", f"The reply cannot be read: {problem}", status, may_be_billed=True)
        answer.http_status = status
        if failed:
            answer.cause, answer.error, answer.retry_after = failed.cause, failed.error, failed.retry_after
        # Only an error that turns the request away, before a word is written, is known to be free.
        is_free = failed and failed.cause != "temporary" and not failed.may_be_billed and not _has_begun(answer, body)
        answer.may_be_billed = bool(answer.cause) and not is_free
        split_thoughts(answer)
        return answer

    def _inner_error(self, body: Json) -> Any:
        """An error that the format keeps elsewhere than at the top of the body."""
        return None

    @abstractmethod
    def _credentials(self) -> dict[str, str]: ...

    @abstractmethod
    def _request(self, messages: Sequence[Message], sampling: Mapping[str, Any]) -> Json: ...

    @abstractmethod
    def _answer(self, body: Json) -> Answer:
        """The reply and its usage. If the body holds no reply, the usage still counts."""

    @abstractmethod
    def _assemble(self, events: list[Json]) -> Json | None:
        """The whole body from a stream's events, or None if the stream lacks its end."""


def _has_begun(answer: Answer, body: Json) -> bool:
    return bool(answer.text or answer.reasoning or answer.tool_calls or body.get(BEGUN))


def _events(raw: bytes) -> Iterator[Any]:
    """The data of each server-sent event."""
    for event in _EVENT_END.split(raw):
        data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")).strip()
        if data == b"[DONE]":
            yield DONE
        elif data:
            try:
                yield _decode_object(data)
            except (ValueError, RecursionError):
                yield decode(data)
