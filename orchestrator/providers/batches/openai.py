"""OpenAI's batch API: a file of requests goes up, and two files of results come down."""

from collections.abc import Sequence
from functools import partial
from io import BytesIO

import aiohttp

from episweep.providers.batches.client import UNSERVED, BatchClient, id_of, missing, segment
from episweep.providers.codecs.base import Codec, Json, encode
from episweep.providers.failures import failure
from episweep.providers.untrusted import at
from episweep.providers.wire import Answer, BatchError, BatchResults


class OpenAIBatches(BatchClient):
    most_requests, most_bytes, finds_exactly = 50_000, 199_000_000, True

    def _line(self, custom_id: str, route: str, body: Json) -> Json:
        return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{route}", "body": body}

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", BytesIO(b"\n".join([*lines, b""])), filename=f"episweep-{name}.jsonl")
        try:
            file_id = id_of(await self._json("POST", "files", form))
        except BatchError as error:  # a file alone runs nothing
            raise BatchError(error.answer) from None
        asked = {"input_file_id": file_id, "endpoint": f"/v1/{self._codec.route}", "completion_window": "24h"}
        return id_of(await self._json("POST", "batches", encode(asked | {"metadata": {"episweep": name}})))

    async def find(self, name: str, size: int, since: float) -> list[str]:
        recent = await self._recent("batches", "after", since)
        return [id_of(batch) for batch in recent if at(batch, "metadata", "episweep") == name]

    async def cancel(self, batch_id: str) -> None:
        await self._json("POST", f"batches/{segment(batch_id)}/cancel")

    async def collect(self, batch_id: str) -> BatchResults | None:
        batch = await self._json("GET", f"batches/{segment(batch_id)}")
        status = str(batch.get("status"))
        if status not in ("completed", "failed", "expired", "cancelled"):
            return None
        read = partial(_answer, self._codecs.at_path(str(batch.get("endpoint"))) or self._codec)
        answers: dict[str, Answer] = {}
        for kind in ("error_file_id", "output_file_id"):
            if file_id := batch.get(kind):
                answers |= await self._rows(f"files/{segment(file_id)}/content", read)
        if status != "failed":
            return BatchResults(answers, Answer(*UNSERVED[status]) if status in UNSERVED else missing())
        error = at(batch, "errors", "data", 0) or "The batch failed."
        full = at(error, "code") == "token_limit_exceeded"
        return BatchResults(answers, self._scrub(failure(429 if full else 400, {"error": error}, {})))


def _answer(codec: Codec, row: Json) -> Answer:
    if isinstance(status := at(row, "response", "status_code"), int) and 200 <= status < 600:
        return codec.interpret(status, at(row, "response", "body"), {})
    if (ending := str(at(row, "error", "code")).removeprefix("batch_")) in UNSERVED:
        return Answer(*UNSERVED[ending])
    return failure(200, row, {})
