"""What all batch APIs have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

from yarl import URL

from episweep.authoring.reply import Message
from episweep.providers.codecs import Codecs
from episweep.providers.codecs.base import Json, encode
from episweep.providers.endpoints import api_url, check_batch_sampling
from episweep.providers.failures import UNSENDABLE, failure, unsendable
from episweep.providers.http_client import HttpClient, NoResponse
from episweep.providers.scrubber import Scrubber, secrets_of
from episweep.providers.untrusted import at, decode
from episweep.providers.wire import Answer, BatchError, BatchResults, Endpoint

# A batch's file takes far longer to travel than a reply does.
_TRANSFER_SECONDS = 1800
_LARGEST_RESULTS = 2**31
# How far the provider's clock may be behind ours.
CLOCK_SKEW = 3600
UNSERVED = {
    "expired": ("expired", "The batch expired before this request was served."),
    "cancelled": ("cancelled", "The batch was cancelled before this request was served."),
}


class BatchClient(ABC):
    """Every method that reaches the provider raises `BatchError`."""

    most_requests: int
    most_bytes: int
    # Whether `find` names only the batch that was asked for. If not, its custom ids must tell.
    finds_exactly: bool

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._codecs = endpoint, Codecs(endpoint)
        self._codec = self._codecs.choose({})
        self._headers = self._codec.headers({}).copy()
        self._has_lines = False
        self._http = HttpClient(URL(api_url(endpoint, "")), _TRANSFER_SECONDS, endpoint.ca_bundle)
        self._scrub = Scrubber(secrets_of(endpoint))

    def line(self, custom_id: str, messages: Sequence[Message], sampling: Mapping[str, Any]) -> bytes | Answer | None:
        """One request as the batch holds it, or why it cannot be sent.

        None means that it needs another wire format than the lines before it, and so another batch.
        """
        try:
            check_batch_sampling(self._endpoint, sampling)
            if (codec := self._codecs.choose(sampling)) is not self._codec and self._has_lines:
                return None
            line = encode(self._line(custom_id, codec.route, codec.request(messages, sampling)))
        except UNSENDABLE as error:
            return self._scrub(unsendable(error))
        self._codec, self._has_lines = codec, True
        if betas := codec.headers(sampling).get("anthropic-beta"):
            named = {*betas.split(","), *self._headers.get("anthropic-beta", "").split(",")} - {""}
            self._headers["anthropic-beta"] = ",".join(sorted(named))
        return line

    @abstractmethod
    def _line(self, custom_id: str, route: str, body: Json) -> Json: ...

    @abstractmethod
    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        """Create a batch, and return the provider's id for it."""

    @abstractmethod
    async def collect(self, batch_id: str) -> BatchResults | None:
        """The results, once the batch has ended."""

    @abstractmethod
    async def find(self, name: str, size: int, since: float) -> list[str]:
        """The batches that a `submit` of unknown outcome may have created."""

    @abstractmethod
    async def cancel(self, batch_id: str) -> None:
        """Ask the provider to stop. What it has served is billed, and `collect` returns it."""

    async def close(self) -> None:
        await self._http.close()

    async def _recent(self, root: str, after: str, since: float) -> list[Json]:
        """The batches since a time, from a list that goes on behind the id in its parameter `after`."""
        found: list[Json] = []
        query = {"limit": "100"}
        while True:
            page = await self._json("GET", root, query=query)
            if not isinstance(batches := page.get("data"), list):
                raise BatchError(Answer("temporary", "The list of batches has no data."))
            found += (recent := [batch for batch in batches if seconds(at(batch, "created_at")) >= since - CLOCK_SKEW])
            if not (recent and page.get("has_more")) or query.get(after) == id_of(batches[-1]):
                return found
            query[after] = id_of(batches[-1])

    async def _fetch(self, method: str, route: str, data: Any = None, query: Mapping[str, str] | None = None) -> bytes:
        url, headers = URL(api_url(self._endpoint, route)).update_query(query or {}), self._headers.copy()
        if not isinstance(data, bytes):
            del headers["Content-Type"]
        try:
            status, raw, received = await self._http.fetch(method, url, headers, data, _LARGEST_RESULTS)
        except NoResponse as failed:
            raise BatchError(self._scrub(failed.answer), unsure=failed.answer.cause != "unreachable") from None
        if status >= 300:
            answer = self._scrub(failure(status, decode(raw), received))
            raise BatchError(answer, unsure=answer.cause == "temporary")
        return raw

    async def _json(self, method: str, route: str, data: Any = None, query: Mapping[str, str] | None = None) -> Json:
        body = await asyncio.to_thread(decode, await self._fetch(method, route, data, query))
        if not isinstance(body, dict):
            raise BatchError(self._scrub(Answer("temporary", f"The reply is not a JSON object: {body}")), unsure=True)
        return body

    async def _rows(self, route: str, read: Callable[[Json], Answer]) -> dict[str, Answer]:
        raw = await self._fetch("GET", route)

        def parse() -> dict[str, Answer]:
            rows = [decode(line) for line in raw.splitlines() if line.strip()]
            if not rows or not all(isinstance(at(row, "custom_id"), str) for row in rows):
                raise damaged()
            return {row["custom_id"]: self._scrub(read(row)) for row in rows}

        return await asyncio.to_thread(parse)


def damaged() -> BatchError:
    """Giving up on a damaged download would buy its replies again, while the provider still has them."""
    return BatchError(Answer("temporary", "The batch's results arrived damaged."))


def segment(id: Any) -> str:
    """An id as one segment of a path."""
    return quote(str(id), safe="")


def id_of(described: Any, field: str = "id") -> str:
    if not isinstance(name := at(described, field), str):
        raise BatchError(Answer("temporary", "The provider's reply has no id."), unsure=True)
    return name


def seconds(time: Any) -> float:
    """A time in either of the providers' spellings. One that cannot be read counts as recent."""
    try:
        return datetime.fromisoformat(time).timestamp() if isinstance(time, str) else float(time)
    except (TypeError, ValueError):
        return float("inf")


def missing() -> Answer:
    return Answer("reset", "The batch ended without a result for this request.")
