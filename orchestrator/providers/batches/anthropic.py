"""Anthropic's Message Batches API."""

from collections.abc import Sequence

from episweep.providers.batches.client import UNSERVED, BatchClient, id_of, missing, segment
from episweep.providers.codecs.base import Json
from episweep.providers.failures import failure
from episweep.providers.untrusted import at
from episweep.providers.wire import Answer, BatchResults

_ROOT = "messages/batches"


class AnthropicBatches(BatchClient):
    most_requests, most_bytes, finds_exactly = 100_000, 255_000_000, False

    def _line(self, custom_id: str, route: str, body: Json) -> Json:
        return {"custom_id": custom_id, "params": body}

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        return id_of(await self._json("POST", _ROOT, b'{"requests":[%b]}' % b",".join(lines)))

    async def find(self, name: str, size: int, since: float) -> list[str]:
        def may_be(counts: object) -> bool:
            return not isinstance(counts, dict) or sum(n for n in counts.values() if isinstance(n, int)) == size

        recent = await self._recent(_ROOT, "after_id", since)
        return [id_of(batch) for batch in recent if may_be(at(batch, "request_counts"))]

    async def cancel(self, batch_id: str) -> None:
        await self._json("POST", f"{_ROOT}/{segment(batch_id)}/cancel")

    async def collect(self, batch_id: str) -> BatchResults | None:
        route = f"{_ROOT}/{segment(batch_id)}"
        if (await self._json("GET", route)).get("processing_status") != "ended":
            return None
        # Not its `results_url`: the key goes only to the address that the user named.
        return BatchResults(await self._rows(f"{route}/results", self._answer), missing())

    def _answer(self, row: Json) -> Answer:
        kind = str(at(row, "result", "type")).replace("canceled", "cancelled")
        if kind in UNSERVED:
            return Answer(*UNSERVED[kind])
        if kind != "succeeded":
            return failure(200, at(row, "result", "error") or row, {})
        answer = self._codec.interpret(200, at(row, "result", "message"), {})
        # A batch from a run of format 1 was written by LiteLLM, which may ask for a schema as a call of this tool.
        if at(answer.tool_calls, 0, "function", "name") == "json_tool_call":
            answer.text = at(answer.tool_calls, 0, "function", "arguments")
            answer.tool_calls, answer.finish_reason = None, "stop"
        return answer
