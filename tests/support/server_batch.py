"""The test server's batch APIs: OpenAI's, Anthropic's and Gemini's. Only replies are billed.

Results come shuffled, except Gemini's inline ones, which keep the order of their requests.
"""

import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from support import server_anthropic, server_chat, server_gemini, server_responses
from support.server_faults import Canned, can_befall, play
from support.server_shapes import error_body

ENDPOINTS = {"/v1/chat/completions": server_chat, "/v1/responses": server_responses}
PREFIXES = {server_chat: "batch_", server_anthropic: "msgbatch_", server_gemini: "job"}
RPC_CODES = {400: 3, 404: 5, 429: 8, 503: 14}


@dataclass
class Batch:
    id: str
    requests: dict  # by custom id
    created: float
    file_id: str | None = None  # OpenAI's only
    endpoint: str | None = None
    metadata: dict | None = None
    labels: dict | None = None  # Gemini's only: each request's own metadata, by its place
    cancelled: bool = False
    failure: str | None = None
    ended: float | None = None
    outcomes: dict = field(default_factory=dict)  # by custom id: (kind, status, body)

    def counted(self, *kinds):
        return sum(kind in kinds for kind, _, _ in self.outcomes.values())


def refusal(status, message):
    return web.json_response(
        error_body("not_found_error" if status == 404 else "invalid_request_error", message), status=status
    )


def google_refusal(status, message):
    return web.json_response(server_gemini.error(status, None, message), status=status)


def wire_of(http):
    """OpenAI and Google both have /v1/batches, and are told apart by the key's header."""
    if http.path.startswith("/v1beta") or ":" in http.path or "x-goog-api-key" in http.headers:
        return server_gemini
    return server_anthropic if "/messages/" in http.path else server_chat


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def stamp(seconds):
    return seconds and datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Batches:
    def __init__(self, server):
        self.server, self.all, self.files = server, {}, {}

    def routes(self):
        table = [
            ("POST", "files", "upload", self.upload),
            ("GET", "files/{id}/content", "results", self.download),
            ("POST", "batches", "create", self.create_openai),
            ("POST", "messages/batches", "create", self.create_anthropic),
            ("GET", "messages/batches/{id}/results", "results", self.results),
        ]
        table += [
            ("POST", "models/{model}:batchGenerateContent", "create", self.create_gemini),
            ("POST", "batches/{id}:cancel", "cancel", self.cancel),
        ]
        for root in ("batches", "messages/batches"):
            table += [
                ("GET", root, "list", self.page),
                ("GET", root + "/{id}", "poll", self.retrieve),
                ("POST", root + "/{id}/cancel", "cancel", self.cancel),
            ]
        return [
            web.route(method, f"/{version}/{path}", self._guarded(event, handle))
            for method, path, event, handle in table
            for version in ("v1", "v1beta")
        ]

    def _guarded(self, event, handle):
        async def handler(http):
            hook, wire = self.server.settings.on_batch or (lambda _: None), wire_of(http)
            if http.content_type != "multipart/form-data":
                await http.read()
            canned = self.server.refuse_key(http, wire) or hook(event)
            if canned := canned or (event == "create" and self.server.refuse_credit(wire)):
                return await play(http, canned, wire)
            if wire is server_anthropic and "anthropic-version" not in http.headers:
                return refusal(400, "The anthropic-version header is required.")
            if "id" in http.match_info and http.match_info["id"] not in self.all | self.files:
                return (google_refusal if wire is server_gemini else refusal)(404, "No such object.")
            response = await handle(http)
            if event == "create" and response.status == 200 and (canned := hook("created")):
                return await play(http, canned, wire)
            return response

        return handler

    def _file(self, content):
        name = f"file-{self.server.rng.getrandbits(64):x}"
        self.files[name] = content
        return name

    async def upload(self, http):
        form = await http.post()
        if form["purpose"] != "batch" or not form["file"].filename.endswith(".jsonl"):
            return refusal(400, "A batch file is JSONL with the purpose `batch`.")
        content = form["file"].file.read()
        about = {"id": self._file(content), "object": "file", "bytes": len(content), "created_at": int(time.time())}
        return web.json_response(about | {"filename": form["file"].filename, "purpose": "batch", "status": "processed"})

    async def download(self, http):
        return web.Response(body=self.files[http.match_info["id"]])

    async def create_openai(self, http):
        asked = await http.json()
        rows = [json.loads(line) for line in self.files[asked["input_file_id"]].splitlines()]
        addressed = all((row["method"], row["url"]) == ("POST", asked["endpoint"]) for row in rows)
        if asked["completion_window"] != "24h" or not addressed or len({row["body"]["model"] for row in rows}) != 1:
            return refusal(400, "A batch has one endpoint, one model and a window of 24h.")
        if asked["endpoint"] not in ENDPOINTS:
            return refusal(400, f"Invalid value: '{asked['endpoint']}'.")
        about = {"file_id": asked["input_file_id"], "endpoint": asked["endpoint"], "metadata": asked.get("metadata")}
        return self._create(
            http, [(row["custom_id"], row["body"]) for row in rows], ENDPOINTS[asked["endpoint"]], **about
        )

    async def create_anthropic(self, http):
        rows = (await http.json())["requests"]
        if not all(re.fullmatch(r"[\w-]{1,64}", row["custom_id"]) and "max_tokens" in row["params"] for row in rows):
            return refusal(400, "Each request needs a valid custom_id and max_tokens.")
        return self._create(http, [(row["custom_id"], row["params"]) for row in rows], server_anthropic)

    async def create_gemini(self, http):
        asked, model = server_gemini.camel((await http.json()).get("batch")), f"models/{http.match_info['model']}"
        rows = asked.get("inputConfig", {}).get("requests", {})
        rows = rows.get("requests") if isinstance(rows, dict) else None
        if not rows or any("request" not in row or row.keys() - {"request", "metadata"} for row in rows):
            return google_refusal(400, "batch.input_config.requests.requests must list a request and its metadata.")
        if any(row["request"].get("model", model) != model for row in rows):
            return google_refusal(400, "Every request must name the batch's model, or none.")
        if len(await http.read()) > 20 * 2**20:
            return google_refusal(400, "Request payload size exceeds the limit: 20971520 bytes.")
        labels = {place: row.get("metadata") for place, row in enumerate(rows)}
        about = {"labels": labels, "metadata": {"model": model, "displayName": asked.get("displayName", "")}}
        return self._create(http, list(enumerate(row["request"] for row in rows)), server_gemini, **about)

    def _create(self, http, rows, wire, **extra):
        settings, model = self.server.settings, http.match_info.get("model")
        if not 0 < len(rows) <= settings.batch_size or len(dict(rows)) < len(rows):
            return (google_refusal if model else refusal)(400, "Too many requests, or a repeated custom_id.")
        queued = sum(len(batch.requests) for batch in self.all.values() if not self._advance(batch).ended)
        requests = {name: self.server.note(http.path, http.headers, body, wire, model) for name, body in rows}
        batch = Batch(f"{PREFIXES[wire_of(http)]}{len(self.all) + 1}", requests, time.time(), **extra)
        if batch.file_id and settings.batch_queue and queued + len(rows) > settings.batch_queue:
            batch.failure = "token_limit_exceeded"
        self.all[batch.id] = batch
        self.server.count["batches"] += 1
        return web.json_response(self._described(batch))

    def finish(self):
        """End every batch now, as the passing of a day would, whether or not anyone asks for it."""
        for batch in list(self.all.values()):
            self._advance(batch, force=True)

    def _advance(self, batch, force=False):
        server, settings = self.server, self.server.settings
        due = force or batch.cancelled or batch.failure or time.time() >= batch.created + settings.batch_seconds
        if batch.ended or not due:
            return batch
        names = [] if batch.failure else server.rng.sample(list(batch.requests), len(batch.requests))
        # Gemini gives no results at all for a batch that expires.
        lapsed = (
            batch.labels and not batch.cancelled and any(server.rng.random() < settings.batch_expired for _ in names)
        )
        for place, name in enumerate(names):
            request = batch.requests[name]
            chosen = server.refuse_request(request) or server.scripted(request)
            if batch.cancelled and place >= len(names) // 2:
                batch.outcomes[name] = "canceled", None, None
            elif lapsed or (not batch.labels and server.rng.random() < settings.batch_expired):
                batch.outcomes[name] = "expired", None, None
            elif server.rng.random() < settings.batch_errors:
                batch.outcomes[name] = "errored", 500, request.wire.error(500, "api_error", "Try again.")
            elif isinstance(chosen, Canned):
                batch.outcomes[name] = "succeeded" if chosen.status == 200 else "errored", chosen.status, chosen.body
            else:
                kinds = ["finish-reason"] if can_befall("finish-reason", request, False) else []
                batch.outcomes[name] = "succeeded", 200, server.bill(request, chosen, kinds, batch=True)
        if batch.file_id:
            self._write_files(batch)
        batch.ended = time.time()
        return batch

    def _write_files(self, batch):
        for name, (kind, status, body) in batch.outcomes.items():
            row = {"id": f"batch_req_{name}", "custom_id": name, "response": None, "error": None}
            if status:
                row["response"] = {"status_code": status, "request_id": "req", "body": body}
            else:
                code = "batch_expired" if kind == "expired" else "batch_cancelled"
                row["error"] = {"code": code, "message": "This request was not executed."}
            file = f"file-{batch.id}-{'output' if kind == 'succeeded' else 'error'}"
            self.files.setdefault(file, bytearray()).extend(lines([row]))

    def _described(self, batch):
        return (self._openai if batch.file_id else self._gemini if batch.labels else self._anthropic)(batch)

    def _openai(self, batch):
        status = "cancelling" if batch.cancelled else "in_progress"
        if batch.ended:
            status = "expired" if batch.counted("expired") else "completed"
            status = "failed" if batch.failure else "cancelled" if batch.cancelled else status
        files = {kind: f"file-{batch.id}-{kind}" for kind in ("output", "error")}
        errors = {"object": "list", "data": [{"code": batch.failure, "message": "The batch cannot be run."}]}
        return {
            "id": batch.id,
            "object": "batch",
            "endpoint": batch.endpoint,
            "completion_window": "24h",
            "created_at": int(batch.created),
            "input_file_id": batch.file_id,
            "metadata": batch.metadata,
            "status": status,
            "errors": errors if batch.failure and batch.ended else None,
            "request_counts": {
                "total": len(batch.requests),
                "completed": batch.counted("succeeded"),
                "failed": batch.counted("errored", "expired", "canceled"),
            },
        } | {f"{kind}_file_id": name if name in self.files else None for kind, name in files.items()}

    def _anthropic(self, batch):
        counts = {kind: batch.counted(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if batch.ended else "canceling" if batch.cancelled else "in_progress",
            "request_counts": counts | {"processing": len(batch.requests) - len(batch.outcomes)},
            "created_at": stamp(batch.created),
            "expires_at": stamp(batch.created + 86400),
            "ended_at": stamp(batch.ended),
            "archived_at": None,
            "cancel_initiated_at": None,
            "results_url": batch.ended and f"{self.server.url}/messages/batches/{batch.id}/results",
        }

    def _gemini(self, batch):
        """A long-running operation, which holds its results twice."""
        state = "CANCELLED" if batch.cancelled else "EXPIRED" if batch.counted("expired") else "SUCCEEDED"
        counts = {
            "requestCount": len(batch.requests),
            "pendingRequestCount": len(batch.requests) - len(batch.outcomes),
            "successfulRequestCount": batch.counted("succeeded"),
            "failedRequestCount": batch.counted("errored"),
        }
        kind, name = (
            "type.googleapis.com/google.ai.generativelanguage.v1main.GenerateContentBatch",
            f"batches/{batch.id}",
        )
        about = {"@type": kind, "name": name, **batch.metadata, "createTime": stamp(batch.created)}
        about["state"] = f"BATCH_STATE_{state if batch.ended else 'RUNNING'}"
        about["batchStats"] = {key: str(count) for key, count in counts.items() if count}
        if not batch.ended:
            return {"name": name, "metadata": about}
        ended = {"name": name, "metadata": about | {"endTime": stamp(batch.ended)}, "done": True}
        if state == "EXPIRED":
            return ended | {"error": {"code": 4, "message": "The batch expired."}}
        output = {"inlinedResponses": {"inlinedResponses": [self._inlined(batch, place) for place in batch.requests]}}
        ended["metadata"]["output"] = output
        if state == "CANCELLED":
            return ended | {"error": {"code": 1, "message": "The batch was cancelled."}}
        return ended | {"response": {"@type": f"{kind}Output", **output}}

    def _inlined(self, batch, place):
        kind, status, body = batch.outcomes[place]
        label = {"metadata": batch.labels[place]} if batch.labels[place] else {}
        if kind == "succeeded":
            return {"response": body, **label}
        if kind == "canceled":
            return {"error": {"code": 1, "message": "The operation was cancelled."}, **label}
        message = body["error"]["message"] if isinstance(body, dict) else str(body)
        return {"error": {"code": RPC_CODES.get(status, 13), "message": message}, **label}

    async def retrieve(self, http):
        return web.json_response(self._described(self._advance(self.all[http.match_info["id"]])))

    async def cancel(self, http):
        batch = self._advance(self.all[http.match_info["id"]])
        if batch.labels:
            batch.cancelled = batch.cancelled or not batch.ended
            return web.json_response({})
        if batch.ended:
            return refusal(409 if batch.file_id else 400, "The batch has ended.")
        batch.cancelled = True
        return web.json_response(self._described(batch))

    async def page(self, http):
        wire = wire_of(http)
        names = [name for name in reversed(self.all) if name.startswith(PREFIXES[wire])]
        if after := http.query.get({server_anthropic: "after_id", server_gemini: "pageToken"}.get(wire, "after")):
            names = names[names.index(after) + 1 :]
        shown = names[: int(http.query.get("pageSize" if wire is server_gemini else "limit", 20))]
        data = [self._described(self._advance(self.all[name])) for name in shown]
        if wire is server_gemini:
            more = {"nextPageToken": shown[-1]} if len(names) > len(shown) else {}
            return web.json_response({"operations": data, **more} if data else {})
        ends = {"first_id": shown[0], "last_id": shown[-1]} if shown else {"first_id": None, "last_id": None}
        return web.json_response({"object": "list", "data": data, "has_more": len(names) > len(shown)} | ends)

    async def results(self, http):
        batch, rows = self.all[http.match_info["id"]], []
        if not batch.ended:
            return refusal(400, "The batch has not ended.")
        for name, (kind, _, body) in batch.outcomes.items():
            detail = {"succeeded": {"message": body}, "errored": {"error": body}}.get(kind, {})
            rows.append({"custom_id": name, "result": {"type": kind, **detail}})
        return web.Response(body=lines(rows), content_type="application/binary")
