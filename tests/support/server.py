"""A stand-in model provider on a real loopback socket, which keeps its own bill.

    with Server(rpm=600, latency=0.05) as server:
        run("model=openai/m", *server.overrides())          # or model=anthropic/m, for the LiteLLM route
        assert server.ledger()["billed"] == 40

It runs in a thread of the test's process, so it serves subprocesses too and outlives their deaths. It speaks
OpenAI's chat completions, Anthropic's messages and both batch APIs. `Settings` lists its keywords, and
`server.configure(rpm=60)` changes them mid-run. `server.queue(...)` sets exact responses for the next requests.
A call is billed on arrival, at $1 and $2 a million input and output tokens; a token is four characters.
"""

import asyncio
import json
import random
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from aiohttp import web

from support.server_batch import Batches
from support.server_shapes import PromptCache, Usage, anthropic_reply, error_body, openai_reply, prompt_blocks

WORDS = ["amber", "bridge", "cedar", "delta", "ember", "field", "grove", "harbor", "inlet", "juniper", "kiln", "lake"]
FAULTS = ("500", "529", "reset", "html", "no-choices", "hang")
COUNTS = (
    *("requests", "billed", "rate_limited", "faults", "in_flight", "peak_in_flight", "first_at", "last_at"),
    *("usd", "input_usd", "tokens", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("batches", "batch_billed"),
)


@dataclass(frozen=True)
class Settings:
    latency: float = 0  # seconds a reply takes
    jitter: float = 0  # the share by which that varies
    rpm: float = 0  # for all models together, with a burst of one second; 0 is no limit
    tpm: float = 0
    headers: bool = True  # whether to advertise the quota
    retry_after: float | None = 1  # the hint on a 429
    faults: float = 0  # the share of requests that meet one of `fault_kinds`, unbilled
    fault_kinds: tuple[str, ...] = FAULTS
    credit: int | None = None  # no credit is left after this many replies
    key: str | None = None  # the key to require; a wrong one is echoed in the error
    # "distinct": every reply differs and starts with "#<serial>". "deterministic": fixed by the model and prompt.
    # A mapping: each model's replies, turn by turn. A function of the request's body: a text, `Canned` or None.
    replies: str | dict[str, list[str]] | Callable = "distinct"
    words: int = 12
    output_tokens: int = 20  # a lower `max_tokens` cuts a reply to that, with finish reason `length`
    version: str = "0001"  # the served model is "<model>-<version>"
    cache: bool = False  # price repeated prefixes: reads at 0.1, and Anthropic's writes at 1.25
    cache_minimum: int = 1024
    batch_seconds: float = 0  # until a batch ends
    batch_errors: float = 0  # the share of a batch's requests that meet a server error
    batch_expired: float = 0  # the share that a batch does not get to
    batch_size: int = 50_000  # a larger batch is refused
    batch_queue: int = 0  # OpenAI fails a batch that would put more requests than this in its queue
    # Called with "upload", "create", "created", "list", "poll", "cancel" or "results". It may give a `Canned`.
    on_batch: Callable | None = None


@dataclass(frozen=True)
class Canned:
    """An exact response. `body` is JSON-like, text or bytes. It is not billed."""

    status: int = 200
    body: object = ""
    headers: dict[str, str] = field(default_factory=dict)
    hang: bool = False  # never answer
    drip: float = 0  # seconds between the body's bytes
    reset: bool = False  # drop the connection: before answering, or half-way through the body if there is one

    @classmethod
    def error(cls, status, code, message="Refused.", headers=None):
        return cls(status, error_body(code, message), headers or {})


@dataclass
class Request:
    path: str
    headers: dict[str, str]  # with lower-case names
    body: dict
    at: float
    reply: str | None = None  # set if it was billed
    usd: float = 0


class Bucket:
    def __init__(self):
        self.level, self.at = float("inf"), time.monotonic()

    def has(self, amount, per_minute):
        now, rate = time.monotonic(), per_minute / 60
        self.level, self.at = min(rate, self.level + (now - self.at) * rate), now
        return self.level >= min(amount, rate)


class Server:
    def __init__(self, host="127.0.0.1", **settings):
        self._host = host
        self.settings = Settings(**settings)
        self.count = Counter()
        self.rng = random.Random(0)
        self._log, self._queued = [], deque()
        self._buckets = {"requests": Bucket(), "tokens": Bucket()}
        self._cache = PromptCache()
        self.batches = Batches(self)

    def __enter__(self):
        self._listener = socket.create_server((self._host, 0))
        self.root = f"http://{self._host}:{self._listener.getsockname()[1]}"
        self.url = f"{self.root}/v1"
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        assert ready.wait(60), "the test server did not start"
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(30)

    def overrides(self):
        """The settings that point a sweep here, at this server's prices."""
        prices = {"input": 1, "output": 2, "cache_read": 0.1, "cache_write": 1.25}
        return [f"api.base_url={self.url}", *(f"api.price.{kind}={usd}" for kind, usd in prices.items())]

    def configure(self, **settings):
        self.settings = replace(self.settings, **settings)

    def queue(self, *responses):
        """Answer the next requests with these: each a `Canned`, a reply's text, or None for the usual."""
        self._queued.extend(responses)

    def ledger(self):
        """The totals named in `COUNTS`. `requests` counts model requests, those inside batches too."""
        return {name: self.count[name] for name in COUNTS}

    def requests(self):
        """Every model request so far, in the order of arrival."""
        return list(self._log)

    def wait_for(self, name, least, timeout=60):
        """Block until a total of the ledger reaches `least`."""
        deadline = time.monotonic() + timeout
        while self.count[name] < least:
            assert time.monotonic() < deadline, f"{name} never reached {least}: {self.ledger()}"
            time.sleep(0.002)

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application(client_max_size=2**28)
        app.add_routes([*self.batches.routes(), web.post("/{path:.*}", self._answer)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=16384).start()
        ready.set()
        await self._stop.wait()
        await runner.cleanup()

    def note(self, path, headers, body):
        self.count["requests"] += 1
        self._log.append(Request(path, {name.lower(): value for name, value in headers.items()}, body, time.time()))
        return self._log[-1]

    def refuse_key(self, headers):
        given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if self.settings.key and given != self.settings.key:
            return Canned.error(401, "invalid_api_key", f"Incorrect API key provided: {given}.")
        return None

    def refuse_credit(self):
        if self.settings.credit is not None and self.count["billed"] >= self.settings.credit:
            return Canned.error(429, "insufficient_quota", "You exceeded your current quota.")
        return None

    async def _answer(self, http):
        request, settings = self.note(http.path_qs, http.headers, json.loads(await http.read())), self.settings
        chosen = self._queued.popleft() if self._queued else None
        if not chosen and not http.path.endswith(("/v1/chat/completions", "/v1/messages")):
            chosen = Canned.error(404, "not_found_error", f"No route {http.path}.")
        if chosen is None:
            chosen = self.refuse_key(http.headers) or self.refuse_credit() or self.scripted(request.body)
        if isinstance(chosen, Canned):
            return await self.play(http, chosen)
        admitted, headers = self._admit(request)
        if not admitted:
            self.count["rate_limited"] += 1
            headers |= {} if settings.retry_after is None else {"retry-after": str(settings.retry_after)}
            return await self.play(http, Canned.error(429, "rate_limit_exceeded", "Rate limit reached.", headers))
        if settings.faults and self.rng.random() < settings.faults:
            self.count["faults"] += 1
            return await self.play(http, _FAULTS[self.rng.choice(settings.fault_kinds)])

        reply = self.bill(request, chosen)
        self.count["in_flight"] += 1
        self.count["peak_in_flight"] = max(self.count["peak_in_flight"], self.count["in_flight"])
        try:
            if settings.latency:
                await asyncio.sleep(settings.latency * self.rng.uniform(1 - settings.jitter, 1 + settings.jitter))
        finally:
            self.count["in_flight"] -= 1
        return web.json_response(reply, headers=headers)

    def _sizes(self, body):
        cap = body.get("max_completion_tokens") or body.get("max_tokens") or self.settings.output_tokens
        return sum(len(text) for _, text, _ in prompt_blocks(body)) // 4 + 1, min(cap, self.settings.output_tokens)

    def _admit(self, request):
        quotas = {"requests": self.settings.rpm, "tokens": self.settings.tpm}
        quotas = {unit: quota for unit, quota in quotas.items() if quota}
        charge = {"requests": 1, "tokens": sum(self._sizes(request.body)) if "tokens" in quotas else 0}
        fits = [self._buckets[unit].has(charge[unit], quota) for unit, quota in quotas.items()]
        name = "anthropic-ratelimit-{1}-{0}" if request.path.endswith("/messages") else "x-ratelimit-{0}-{1}"
        headers = {}
        for unit, quota in quotas.items():
            bucket = self._buckets[unit]
            bucket.level -= charge[unit] * all(fits)
            headers[name.format("limit", unit)] = str(int(quota))
            headers[name.format("remaining", unit)] = str(max(0, int(bucket.level)))
        return all(fits), headers if self.settings.headers else {}

    def scripted(self, body):
        replies = self.settings.replies
        if callable(replies):
            return replies(body)
        if replies == "deterministic":
            rng = random.Random(repr((body["model"], [block[:2] for block in prompt_blocks(body)])))
            return " ".join(rng.choices(WORDS, k=self.settings.words))
        if isinstance(replies, dict) and (script := replies.get(body["model"])):
            return script[min(sum(message["role"] == "assistant" for message in body["messages"]), len(script) - 1)]
        return None

    def bill(self, request, text=None, batch=False):
        """Book one reply, and return its body."""
        body, settings, anthropic = request.body, self.settings, "/messages" in request.path
        usage = Usage(*self._sizes(body))
        if settings.cache:
            usage.read, usage.written = self._cache.use(body, anthropic, settings.cache_minimum, settings.latency)
        scale = 0.5e-6 if batch else 1e-6
        input_usd = (usage.input - 0.9 * usage.read + 0.25 * usage.written) * scale
        request.usd = input_usd + 2 * usage.output * scale
        self.count.update(billed=1, batch_billed=int(batch), usd=request.usd, input_usd=input_usd)
        self.count.update(tokens=usage.input + usage.output, input_tokens=usage.input, output_tokens=usage.output)
        self.count.update(cache_read_tokens=usage.read, cache_write_tokens=usage.written)
        self.count["last_at"] = time.time()
        self.count["first_at"] = self.count["first_at"] or self.count["last_at"]
        if text is None:
            text = f"#{self.count['billed']} " + " ".join(self.rng.choices(WORDS, k=settings.words))
        request.reply = text
        shape = anthropic_reply if anthropic else openai_reply
        return shape(f"{body['model']}-{settings.version}", text, usage, usage.output < settings.output_tokens)

    async def play(self, http, canned):
        if canned.hang:
            await asyncio.Event().wait()
        plain = isinstance(canned.body, str | bytes)
        data = canned.body if plain else json.dumps(canned.body)
        data = data.encode() if isinstance(data, str) else data
        headers = {"Content-Type": "text/html" if plain else "application/json", **canned.headers}
        if not (canned.drip or canned.reset):
            return web.Response(status=canned.status, body=data, headers=headers)
        response = web.StreamResponse(status=canned.status, headers=headers | {"Content-Length": str(len(data))})
        if data:
            await response.prepare(http)
        for start in range(len(data) // 2 if canned.reset else len(data)):
            await response.write(data[start : start + 1])
            await asyncio.sleep(canned.drip)
        if canned.reset:
            http.transport.abort()
        return response


_FAULTS = {
    "500": Canned.error(500, "server_error", "Try again."),
    "529": Canned.error(529, "overloaded_error", "Overloaded."),
    "reset": Canned(reset=True),
    "html": Canned(body="<html>Warming up</html>"),
    "no-choices": Canned(body={"id": "empty", "object": "chat.completion", "choices": []}),
    "hang": Canned(hang=True),
}
