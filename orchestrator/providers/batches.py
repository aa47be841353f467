"""Clients for OpenAI's and Anthropic's batch APIs. They keep no state: the engine records what it submits."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from io import BytesIO
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from episweep.authoring.reply import Message
from episweep.errors import ConfigError
from episweep.providers.answers import Scrubber, at, decode, interpret
from episweep.providers.endpoints import api_url
from episweep.providers.failures import failure
from episweep.providers.link import Broken, Link
from episweep.providers.native import Dialect, encode
from episweep.providers.via_litellm import LiteLLMTransport, load
from episweep.providers.wire import Answer, BatchError, Endpoint, Results

# A batch's file takes far longer to travel than a reply does.
_TRANSFER_SECONDS = 1800
_LARGEST_RESULTS = 2**31
# How far the provider's clock may be behind ours.
_CLOCK_SKEW = 3600
_UNSERVED = {
    "expired": ("expired", "The batch expired before this request was served."),
    "cancelled": ("cancelled", "The batch was cancelled before this request was served."),
}


async def open_batches(endpoint: Endpoint) -> "BatchClient":
    if endpoint.provider == "openai":
        return OpenAIBatches(endpoint)
    return AnthropicBatches(endpoint, LiteLLMTransport(endpoint, await asyncio.to_thread(load)))


class BatchClient(ABC):
    """Every method that reaches the provider raises `BatchError`."""

    most_requests: int
    most_bytes: int
    # Whether `find` names only the batch that was asked for. If not, its custom ids must tell.
    finds_exactly: bool
    _root: str
    _after: str

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._link = Link(URL(api_url(endpoint, "")), _TRANSFER_SECONDS)
        self._scrub = Scrubber([endpoint.key, endpoint.environment.get("ANTHROPIC_AUTH_TOKEN")])

    @abstractmethod
    async def line(self, custom_id: str, messages: Sequence[Message], sampling: Mapping[str, Any]) -> bytes | Answer:
        """One request as the batch holds it, or why it cannot be sent."""

    @abstractmethod
    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        """Create a batch, and return the provider's id for it."""

    @abstractmethod
    async def collect(self, batch_id: str) -> Results | None:
        """The results, once the batch has ended."""

    @abstractmethod
    async def _headers(self) -> dict[str, str]: ...

    @abstractmethod
    def _may_be(self, batch: Any, name: str, size: int) -> bool: ...

    async def find(self, name: str, size: int, since: float) -> list[str]:
        """The batches that a `submit` of unknown outcome may have created."""
        found: list[str] = []
        query = {"limit": "100"}
        while True:
            page = await self._json("GET", self._root, query=query)
            if not isinstance(batches := page.get("data"), list):
                raise BatchError(Answer("temporary", "The list of batches has no data."))
            recent = [batch for batch in batches if _created(batch) >= since - _CLOCK_SKEW]
            found += (_id(batch) for batch in recent if self._may_be(batch, name, size))
            if not (recent and page.get("has_more")) or query.get(self._after) == _id(batches[-1]):
                return found
            query[self._after] = _id(batches[-1])

    async def cancel(self, batch_id: str) -> None:
        """Ask the provider to stop. What it has served is billed, and `collect` returns it."""
        await self._json("POST", f"{self._root}/{quote(batch_id, safe='')}/cancel")

    async def close(self) -> None:
        await self._link.close()

    async def _fetch(self, method: str, route: str, data: Any = None, query: Mapping[str, str] | None = None) -> bytes:
        url, headers = URL(api_url(self._endpoint, route)).update_query(query or {}), await self._headers()
        if isinstance(data, bytes):
            headers["Content-Type"] = "application/json"
        try:
            status, raw, received = await self._link.fetch(method, url, headers, data, _LARGEST_RESULTS)
        except Broken as broken:
            raise BatchError(self._scrub(broken.answer), unsure=broken.answer.cause != "unreachable") from None
        if status >= 300:
            answer = self._scrub(failure(status, decode(raw), received))
            raise BatchError(answer, unsure=answer.cause == "temporary")
        return raw

    async def _json(
        self, method: str, route: str, data: Any = None, query: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        if not isinstance(body := decode(await self._fetch(method, route, data, query)), dict):
            raise BatchError(self._scrub(Answer("temporary", f"The reply is not a JSON object: {body}")), unsure=True)
        return body

    async def _rows(self, route: str) -> dict[str, Answer]:
        raw = await self._fetch("GET", route)

        def parse() -> dict[str, Answer]:
            rows = [decode(line) for line in raw.splitlines() if line.strip()]
            # Giving up on a damaged download would buy its replies again, while the provider still has them.
            if not rows or not all(isinstance(at(row, "custom_id"), str) for row in rows):
                raise BatchError(Answer("temporary", "The batch's results arrived damaged."))
            return {row["custom_id"]: self._scrub(self._answer(row)) for row in rows}

        return await asyncio.to_thread(parse)

    @abstractmethod
    def _answer(self, row: dict[str, Any]) -> Answer: ...


def _id(described: Any) -> str:
    if not isinstance(name := at(described, "id"), str):
        raise BatchError(Answer("temporary", "The provider's reply has no id."), unsure=True)
    return name


def _created(batch: Any) -> float:
    try:
        created = batch["created_at"]
        return datetime.fromisoformat(created).timestamp() if isinstance(created, str) else float(created)
    except (KeyError, TypeError, ValueError):
        return float("inf")


def _missing() -> Answer:
    return Answer("reset", "The batch ended without a result for this request.")


class OpenAIBatches(BatchClient):
    most_requests, most_bytes, finds_exactly = 50_000, 199_000_000, True
    _root, _after = "batches", "after"

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._dialect = Dialect(endpoint)

    async def _headers(self) -> dict[str, str]:
        return {name: value for name, value in self._dialect.headers.items() if name != "Content-Type"}

    async def line(self, custom_id: str, messages: Sequence[Message], sampling: Mapping[str, Any]) -> bytes | Answer:
        try:
            body = self._dialect.body(messages, sampling)
            return encode({"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body})
        except (ConfigError, TypeError, ValueError) as error:
            return self._scrub(Answer("bad_request", f"The request cannot be sent: {error}"))

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", BytesIO(b"\n".join([*lines, b""])), filename=f"episweep-{name}.jsonl")
        try:
            file_id = _id(await self._json("POST", "files", form))
        except BatchError as error:  # a file alone runs nothing
            raise BatchError(error.answer) from None
        asked = {"input_file_id": file_id, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
        return _id(await self._json("POST", "batches", encode(asked | {"metadata": {"episweep": name}})))

    def _may_be(self, batch: Any, name: str, size: int) -> bool:
        return bool(at(batch, "metadata", "episweep") == name)

    async def collect(self, batch_id: str) -> Results | None:
        batch = await self._json("GET", f"batches/{quote(batch_id, safe='')}")
        status = str(batch.get("status"))
        if status not in ("completed", "failed", "expired", "cancelled"):
            return None
        answers: dict[str, Answer] = {}
        for kind in ("error_file_id", "output_file_id"):
            if file_id := batch.get(kind):
                answers |= await self._rows(f"files/{quote(str(file_id), safe='')}/content")
        if status != "failed":
            return Results(answers, Answer(*_UNSERVED[status]) if status in _UNSERVED else _missing())
        error = at(batch, "errors", "data", 0) or "The batch failed."
        full = at(error, "code") == "token_limit_exceeded"
        return Results(answers, self._scrub(failure(429 if full else 400, {"error": error}, {})))

    def _answer(self, row: dict[str, Any]) -> Answer:
        if isinstance(status := at(row, "response", "status_code"), int) and 200 <= status < 600:
            return interpret(status, at(row, "response", "body"), {})
        if (ending := str(at(row, "error", "code")).removeprefix("batch_")) in _UNSERVED:
            return Answer(*_UNSERVED[ending])
        return failure(200, row, {})


class AnthropicBatches(BatchClient):
    """LiteLLM writes each request, so that it is the one that the ordinary route would send."""

    most_requests, most_bytes, finds_exactly = 100_000, 255_000_000, False
    _root, _after = "messages/batches", "after_id"

    def __init__(self, endpoint: Endpoint, translator: LiteLLMTransport) -> None:
        super().__init__(endpoint)
        self._translator = translator
        self._signed: dict[str, str] = {}
        self._betas: set[str] = set()

    async def _headers(self) -> dict[str, str]:
        hello = [{"role": "user", "content": "Hello"}]
        if not self._signed and isinstance(line := await self.line("", hello, {}), Answer):
            raise BatchError(line)
        return self._signed | ({"anthropic-beta": ",".join(sorted(self._betas))} if self._betas else {})

    async def line(self, custom_id: str, messages: Sequence[Message], sampling: Mapping[str, Any]) -> bytes | Answer:
        request = await self._translator.translate(messages, sampling)
        if isinstance(request, Answer):
            return request
        self._signed = self._translator.headers_of(request)
        self._signed.pop("content-type", None)
        self._betas.update(filter(None, self._signed.pop("anthropic-beta", "").split(",")))
        params = msgspec.json.decode(await request.aread())
        params.pop("stream", None)
        return encode({"custom_id": custom_id, "params": params})

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        return _id(await self._json("POST", self._root, b'{"requests":[%b]}' % b",".join(lines)))

    def _may_be(self, batch: Any, name: str, size: int) -> bool:
        counts = at(batch, "request_counts")
        return not isinstance(counts, dict) or sum(n for n in counts.values() if isinstance(n, int)) == size

    async def collect(self, batch_id: str) -> Results | None:
        route = f"{self._root}/{quote(batch_id, safe='')}"
        if (await self._json("GET", route)).get("processing_status") != "ended":
            return None
        # Not its `results_url`: the key goes only to the address that the user named.
        return Results(await self._rows(f"{route}/results"), _missing())

    def _answer(self, row: dict[str, Any]) -> Answer:
        kind = str(at(row, "result", "type")).replace("canceled", "cancelled")
        if kind in _UNSERVED:
            return Answer(*_UNSERVED[kind])
        if kind != "succeeded":
            return failure(200, at(row, "result", "error") or row, {})
        answer = interpret(200, at(row, "result", "message"), {})
        # For older models, LiteLLM asks for a response format as a call of this tool.
        if at(answer.tool_calls, 0, "function", "name") == "json_tool_call":
            answer.text = at(answer.tool_calls, 0, "function", "arguments")
            answer.tool_calls, answer.finish_reason = None, "stop"
        return answer
