"""The HTTP server behind all the endpoints of one worker."""

import asyncio
import contextvars
import json
import logging
import socket
import threading
from contextlib import suppress

from aiohttp import web

from episweep.authoring.endpoint import chat, responses
from episweep.authoring.endpoint.relay import WRONG_KEY, HttpAttempt, HttpReply, Relay, error_reply
from episweep.authoring.endpoint.wire import CREATED, Dialect

_MAX_REQUEST_BYTES = 64 << 20
_BACKLOG = 4096
_DIALECTS: dict[str, Dialect] = {"/v1/chat/completions": chat, "/v1/responses": responses}
_SERVED = "It serves POST /v1/chat/completions, POST /v1/responses and GET /v1/models."
# A request has met a deadlock if the worker's loop leaves it for this many looks: the first number while the task that
# opened the endpoint holds the loop, and the second whoever does. Counting looks spares a process that was stopped.
_LOOK_SECONDS, _LOOKS_AT_OWNER, _LOOKS_AT_ANYONE = 0.1, 30, 600
_DEADLOCK = (
    "The event loop is blocked, so the endpoint cannot make the call. "
    "Run a blocking client with asyncio.to_thread, or use an async one."
)
_SIGN_OF_LIFE = b"HTTP/1.1 102 Processing\r\n\r\n"


class EndpointServer:
    """Listens on loopback, and passes each request to the relay of its key.

    It has a thread of its own, so that it can answer a client that blocks the worker's event loop.
    """

    def __init__(self) -> None:
        self.relays: dict[str, Relay] = {}
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.base_url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/v1"
        self._stopping = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run, name="endpoint", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with self._runner:
            self._runner.run(self._serve(), context=contextvars.Context())

    async def _serve(self) -> None:
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # aiohttp would log a malformed request with its headers, which hold the key.
        silent = logging.Logger("endpoint", logging.CRITICAL)
        runner = web.AppRunner(app, access_log=None, logger=silent, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=_BACKLOG).start()
        await self._stopping.wait()
        await runner.cleanup()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _handle(self, request: web.Request) -> web.Response:
        relay = self.relays.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if not relay:
            reply = WRONG_KEY
        elif request.method == "GET":
            reply = _look_up(request.path, relay.model)
        elif request.method == "POST" and request.path in _DIALECTS:
            reply = await _complete(request, relay)
        else:
            reply = relay.fail(ValueError(f"The endpoint cannot take {request.method} {request.path:.80}. {_SERVED}"))
        return web.Response(status=reply.status, text=reply.body, content_type=reply.content_type)


def _look_up(path: str, name: str) -> HttpReply:
    """Clients probe for what a server has, so an unknown path does not fail the episode."""
    model = {"id": name, "object": "model", "created": CREATED, "owned_by": "episweep"}
    if path == "/v1/models":
        return HttpReply(200, json.dumps({"object": "list", "data": [model]}))
    if path.startswith("/v1/models/"):
        return HttpReply(200, json.dumps(model))
    return error_reply(404, "unknown_url", f"The endpoint has no such page. {_SERVED}")


async def _complete(request: web.Request, relay: Relay) -> HttpReply:
    if not (connection := request.transport):
        raise ConnectionResetError
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        return relay.fail(ValueError(f"The endpoint takes requests of up to {_MAX_REQUEST_BYTES >> 20} MB. Send less."))
    except web.RequestPayloadError as error:
        return relay.fail(ValueError(f"The endpoint cannot read a request: {error}"))
    attempt = HttpAttempt(connection, is_retry=request.headers.get("X-Stainless-Retry-Count", "0") != "0")
    reply = asyncio.wrap_future(relay.submit(attempt, _DIALECTS[request.path], body))
    if await _meets_deadlock(reply, attempt, relay):
        return relay.fail(RuntimeError(_DEADLOCK))
    # Unlike `await`, `wait` leaves the call alone if the client hangs up, so that its retry can take it over.
    while not (await asyncio.wait([reply], timeout=_seconds_between_signs(request)))[0]:
        connection.write(_SIGN_OF_LIFE)
    if reply.cancelled():
        return WRONG_KEY
    attempt.is_answered = not connection.is_closing()
    return reply.result()


async def _meets_deadlock(reply: "asyncio.Future[HttpReply]", attempt: HttpAttempt, relay: Relay) -> bool:
    """Wait until the worker's loop has taken the request, or has been blocked for too long."""
    looks = looks_at_owner = 0
    while looks < _LOOKS_AT_ANYONE and looks_at_owner < _LOOKS_AT_OWNER:
        await asyncio.wait([reply], timeout=_LOOK_SECONDS)
        if attempt.is_taken or reply.done():
            return False
        looks, looks_at_owner = looks + 1, looks_at_owner + 1 if relay.is_blocking() else 0
    return True


def _seconds_between_signs(request: web.Request) -> float | None:
    """How often to keep a client from timing out, while its call waits for quota, a batch or the end of an outage.

    Only OpenAI's Python clients state their timeout in this header. They skip interim responses; some others fail.
    """
    with suppress(KeyError, ValueError):
        return min(30.0, max(0.05, float(request.headers["X-Stainless-Read-Timeout"]) / 4))
    return None
