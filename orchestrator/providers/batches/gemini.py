"""Gemini's batch API, with the requests and their results inside the batch itself."""

from collections.abc import Sequence

from episweep.providers.batches.client import (
    CLOCK_SKEW,
    UNSERVED,
    BatchClient,
    damaged,
    id_of,
    missing,
    seconds,
    segment,
)
from episweep.providers.codecs.base import Json, encode
from episweep.providers.codecs.gemini import resource_of
from episweep.providers.failures import failure
from episweep.providers.untrusted import at, objects
from episweep.providers.wire import Answer, BatchResults

# Inside a batch, an error carries gRPC's code. These are the HTTP statuses that they stand for.
_STATUSES = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}
_CANCELLED = 1


class GeminiBatches(BatchClient):
    most_requests, most_bytes, finds_exactly = 50_000, 19_000_000, True

    def _line(self, custom_id: str, route: str, body: Json) -> Json:
        return {"request": body, "metadata": {"key": custom_id}}

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        form = b'{"batch":{"displayName":%b,"inputConfig":{"requests":{"requests":[%b]}}}}'
        route = f"{resource_of(self._endpoint.name)}:batchGenerateContent"
        return _id(await self._json("POST", route, form % (encode(f"episweep-{name}"), b",".join(lines))))

    async def find(self, name: str, size: int, since: float) -> list[str]:
        query = {"pageSize": "100"}
        while True:
            page = await self._json("GET", "batches", query=query)
            batches = objects(page.get("operations"))
            if found := [_id(each) for each in batches if at(each, "metadata", "displayName") == f"episweep-{name}"]:
                return found
            is_recent = any(seconds(at(each, "metadata", "createTime")) >= since - CLOCK_SKEW for each in batches)
            if not is_recent or page.get("nextPageToken") in (None, "", query.get("pageToken")):
                return []
            query["pageToken"] = str(page["nextPageToken"])

    async def cancel(self, batch_id: str) -> None:
        await self._json("POST", f"batches/{segment(batch_id)}:cancel", b"{}")

    async def collect(self, batch_id: str) -> BatchResults | None:
        batch = await self._json("GET", f"batches/{segment(batch_id)}")
        state = str(at(batch, "metadata", "state")).rpartition("_")[2].lower()
        if state not in ("succeeded", "failed", "expired", "cancelled"):
            return None
        output = at(batch, "metadata", "output") or batch.get("response")
        rows = objects(at(output, "inlinedResponses", "inlinedResponses"))
        if (state == "succeeded" and not rows) or not all(isinstance(at(row, "metadata", "key"), str) for row in rows):
            raise damaged()
        answers = {row["metadata"]["key"]: self._scrub(self._answer(row)) for row in rows}
        if state == "failed":
            return BatchResults(answers, self._scrub(_failure(batch.get("error") or "The batch failed.")))
        return BatchResults(answers, Answer(*UNSERVED[state]) if state in UNSERVED else missing())

    def _answer(self, row: Json) -> Answer:
        return _failure(row["error"]) if row.get("error") else self._codec.interpret(200, row.get("response"), {})


def _id(batch: Json) -> str:
    return id_of(batch, "name").removeprefix("batches/")


def _failure(error: object) -> Answer:
    code = at(error, "code")
    if code == _CANCELLED:
        return Answer(*UNSERVED["cancelled"])
    status = _STATUSES.get(code, code if 400 <= code < 600 else 500) if isinstance(code, int) else 500
    return failure(status, {"error": error}, {})
