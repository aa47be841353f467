"""A stand-in model provider on a real loopback socket, which is as strict as the real ones and keeps its own bill.

    with Server(rpm=600, latency=0.05) as server:
        run("model=openai/m", *server.overrides())          # or anthropic/m, gemini/m, openai/responses/m
        assert server.ledger()["billed"] == 40
        assert server.refusals() == []

It runs in a thread of the test's process, so it serves subprocesses too and outlives their deaths. It speaks Chat
Completions (at Azure's paths too), Responses, Anthropic's Messages and Gemini, whole, streamed and in batches.
`Settings` lists its keywords, and `server.configure(rpm=60)` changes them mid-run. `server.queue(...)` sets the
responses to the next requests. `support.server_shapes` reads a prompt in any format, and writes bodies by hand.

It refuses what a provider would, before it looks at its queue or script. A name from LiteLLM's table, such as
`gpt-6.1-sol` or OpenRouter's `google/gemini-3.8-flash`, brings that model's limits and its habit of thinking. A name
such as `m` is only held to the format. Thoughts use up the output limit, are billed, and must come back signed.
A call is billed on arrival, at $1 and $2 a million input and output tokens; a token is four characters.
"""

import asyncio
import hashlib
import json
import math
import random
import re
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from aiohttp import web

from support import server_anthropic, server_chat, server_faults, server_gemini, server_responses
from support.server_batch import Batches
from support.server_bill import FLAT, PromptCache, flat_cost, table_cost
from support.server_faults import FAULTS, SPOILS, Canned, Spoiled, play, play_stream
from support.server_models import model_named
from support.server_shapes import assistant_turns, prompt_blocks
from support.server_wire import Refused, Request, ToolCalls, Turn, Usage

__all__ = ["Canned", "Server", "Spoiled", "ToolCalls"]

WORDS = ["amber", "bridge", "cedar", "delta", "ember", "field", "grove", "harbor", "inlet", "juniper", "kiln", "lake"]
ROUTES = {
    server_chat: r"/(v1|openai/deployments/(?P<model>[^/]+))/chat/completions$",
    server_responses: r"/(v1|openai)/responses$",
    server_anthropic: r"/v1/messages$",
    server_gemini: r"/v1(beta|alpha)?/models/(?P<model>[^/:]+):(generate|streamGenerate)Content$",
}
COUNTS = (
    *("requests", "billed", "rate_limited", "faults", "in_flight", "peak_in_flight", "first_at", "last_at"),
    *("usd", "input_usd", "tokens", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("batches", "batch_billed", "refused", "spoiled", "thinking_tokens"),
)


@dataclass(frozen=True)
class Settings:
    latency: float = 0  # seconds a reply takes
    slots: int = 0  # as on a local server, further whole replies wait their turn; 0 is no limit
    jitter: float = 0  # the share by which that varies
    rpm: float = 0  # for all models together, with a burst of one second; 0 is no limit
    tpm: float = 0
    headers: bool = True  # whether to advertise the quota
    retry_after: float | None = 1  # the hint on a 429
    faults: float = 0  # the share of requests that meet one of `fault_kinds`, unbilled
    fault_kinds: tuple[str, ...] = FAULTS
    spoiled: float = 0  # the share of billed replies that meet one of `spoil_kinds`; see `Spoiled`
    spoil_kinds: tuple[str, ...] = SPOILS
    credit: int | None = None  # no credit is left after this many replies
    key: str | None = None  # the key to require; a wrong one is echoed in the error
    # "distinct": every reply differs and starts with "#<serial>". "deterministic": fixed by the model and prompt.
    # A mapping: each model's replies, turn by turn. A function of the request's body, where "model" is set in every
    # format. A reply is a text, `ToolCalls`, `Spoiled`, `Canned`, or None for the usual. `server_agent.obliging` calls
    # tools and fits schemas.
    replies: str | dict[str, list[str]] | Callable = "distinct"
    words: int = 12
    output_tokens: int = 20  # a lower `max_tokens` cuts a reply to that, with finish reason `length`
    thinking: int | None = None  # tokens of thought for every model; by default, 200 for those known to think
    thoughts: str = "reasoning_content"  # how a local Chat Completions model shows them: "reasoning", "think", "hidden"
    streams: bool = True  # if not, a streamed request gets a whole body
    aliases: dict[str, str] = field(default_factory=dict)  # the real model behind a name, as for an Azure deployment
    prices: str = "flat"  # "table": a known model's own rates, by cache use, batch, service tier and speed
    reports_cost: bool = False  # in `usage.cost`, as OpenRouter does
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


class Bucket:
    def __init__(self):
        self.level, self.at = float("inf"), time.monotonic()

    def has(self, amount, per_minute):
        now, rate = time.monotonic(), per_minute / 60
        self.level, self.at = min(rate, self.level + (now - self.at) * rate), now
        return self.level >= min(amount, rate)


class Server:
    def __init__(self, host="127.0.0.1", port=0, **settings):
        self._host, self.port = host, port
        self.settings = Settings(**settings)
        self.count = Counter()
        self.rng = random.Random(0)
        self._log, self._queued = [], deque()
        self._buckets = {"requests": Bucket(), "tokens": Bucket()}
        self._cache = PromptCache()
        self.batches = Batches(self)

    def __enter__(self):
        self._listener = socket.create_server((self._host, self.port))
        self.port = self._listener.getsockname()[1]
        self.root = f"http://{self._host}:{self.port}"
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
        prices = FLAT if self.settings.prices == "flat" else {}
        return [f"api.base_url={self.url}", *(f"api.price.{kind}={usd}" for kind, usd in prices.items())]

    def configure(self, **settings):
        self.settings = replace(self.settings, **settings)

    def queue(self, *responses):
        """Answer the next requests with these: each a text, `ToolCalls`, `Spoiled`, `Canned` or None."""
        self._queued.extend(responses)

    def ledger(self):
        """The totals named in `COUNTS`. `requests` counts model requests, those inside batches too."""
        return {name: self.count[name] for name in COUNTS}

    def requests(self):
        """Every model request so far, in the order of arrival."""
        return list(self._log)

    def refusals(self):
        """The reason for each request that a provider would not have taken."""
        return [request.refused for request in self._log if request.refused]

    def wait_for(self, name, least, timeout=60):
        """Block until a total of the ledger reaches `least`."""
        deadline = time.monotonic() + timeout
        while self.count[name] < least:
            assert time.monotonic() < deadline, f"{name} never reached {least}: {self.ledger()}"
            time.sleep(0.002)

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._slots = asyncio.Semaphore(self.settings.slots or 2**30)
        app = web.Application(client_max_size=2**28)
        app.add_routes([*self.batches.routes(), web.post("/{path:.*}", self._answer)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=16384).start()
        ready.set()
        await self._stop.wait()
        await runner.cleanup()

    def note(self, path, headers, body, wire, name=None):
        """Log a model request. `name` is the model, where the address gives it."""
        request = Request(path, {key.lower(): value for key, value in headers.items()}, body, time.time(), wire)
        if wire:
            name = name or str(body.get("model", ""))
            request.model = model_named(self.settings.aliases.get(name, name), wire.FAMILIES)
            request.name, request.stream = name, bool(body.get("stream")) or ":streamGenerateContent" in path
        self.count["requests"] += 1
        self._log.append(request)
        return request

    def refuse_key(self, http, wire):
        headers = http.headers
        given = headers.get("authorization", "").removeprefix("Bearer ")
        if wire is server_gemini:
            given = headers.get("x-goog-api-key") or http.query.get("key", "")
        else:
            given = headers.get("x-api-key") or headers.get("api-key") or given
        return server_faults.wrong_key(wire, given) if self.settings.key and given != self.settings.key else None

    def refuse_credit(self, wire):
        spent = self.settings.credit is not None and self.count["billed"] >= self.settings.credit
        return server_faults.no_credit(wire) if spent else None

    def refuse_request(self, request):
        """The provider's answer to a request that it does not take, or None."""
        try:
            self._check(request)
        except Refused as error:
            refusal = error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            refusal = Refused(f"The request body is not valid: {error!r}")
        else:
            return None
        request.refused = refusal.message
        self.count["refused"] += 1
        body = refusal.body or request.wire.error(refusal.status, refusal.code, refusal.message, refusal.param)
        return Canned(refusal.status, body)

    def _check(self, request):
        wire, model, settings = request.wire, request.model, self.settings
        json.dumps(request.body, ensure_ascii=False, allow_nan=False).encode()  # NaN, or half a surrogate pair
        if not request.name:
            raise Refused("you must provide a model parameter")
        allowed = wire.thinking(request)
        usual = 200 if model.thinks_unasked or (allowed and model.has("reasoning")) else 0
        wanted = usual if settings.thinking is None else settings.thinking
        request.thinking = wanted if allowed is None else min(wanted, allowed)
        wire.check(request, settings.thoughts)
        if (most := model.facts.get("max_input_tokens")) and (tokens := self._usage(request).input) > most:
            raise Refused(wire.TOO_LONG.format(tokens=tokens, most=most), code="context_length_exceeded")

    async def _answer(self, http):
        routes = ((wire, found) for wire, route in ROUTES.items() if (found := re.search(route, http.path)))
        wire, found = next(routes, (None, None))
        name = found and found.groupdict().get("model")
        request = self.note(http.path_qs, http.headers, json.loads(await http.read()), wire, name)
        chosen, settings = self._choose(http, request), self.settings
        if isinstance(chosen, Canned):
            return await play(http, chosen, wire)
        admitted, headers = self._admit(request)
        if not admitted:
            self.count["rate_limited"] += 1
            return await play(http, server_faults.rate_limited(wire, headers, settings.retry_after), wire)
        if settings.faults and self.rng.random() < settings.faults:
            self.count["faults"] += 1
            return await play(http, server_faults.fault(wire, self.rng.choice(settings.fault_kinds)), wire)

        streamed = request.stream and settings.streams
        if streamed and wire is server_gemini and http.query.get("alt") != "sse":
            return web.json_response(server_gemini.chunks(self.bill(request, chosen, kinds=())))
        kinds = [kind for kind in SPOILS if server_faults.can_befall(kind, request, streamed)]
        reply = self.bill(request, chosen, kinds)
        self.count["in_flight"] += 1
        self.count["peak_in_flight"] = max(self.count["peak_in_flight"], self.count["in_flight"])
        try:
            seconds = settings.latency and settings.latency * self.rng.uniform(1 - settings.jitter, 1 + settings.jitter)
            if streamed and request.spoiled != "504":
                events = server_faults.spoiled_events(request.spoiled, wire.events(reply, request), wire)
                return await play_stream(http, events, headers, seconds, request.spoiled == "reset")
            if seconds:
                async with self._slots:
                    await asyncio.sleep(seconds)
        finally:
            self.count["in_flight"] -= 1
        return await play(http, server_faults.spoiled_body(request.spoiled, reply, headers), wire)

    def _choose(self, http, request):
        wire, queued = request.wire, self._queued
        if wire is None:
            chosen = queued.popleft() if queued else None
            return (
                chosen if isinstance(chosen, Canned) else Canned.error(404, "not_found_error", f"No route {http.path}.")
            )
        wrong_key = None if queued and queued[0] is not None else self.refuse_key(http, wire)
        if not wrong_key and (refusal := self.refuse_request(request)):
            return refusal
        chosen = queued.popleft() if queued else None
        return (wrong_key or self.refuse_credit(wire) or self.scripted(request)) if chosen is None else chosen

    def _usage(self, request):
        body, wire = request.body, request.wire
        characters = sum(len(text) for _, text, _ in wire.blocks(body))
        characters += len(json.dumps(body["tools"])) if body.get("tools") else 0
        output = min(wire.limit(body) or math.inf, request.thinking + self.settings.output_tokens)
        return Usage(characters // 4 + 1, output, thinking=min(output, request.thinking))

    def _admit(self, request):
        quotas = {"requests": self.settings.rpm, "tokens": self.settings.tpm}
        quotas = {unit: quota for unit, quota in quotas.items() if quota}
        usage = self._usage(request) if "tokens" in quotas else Usage(0, 0)
        charge = {"requests": 1, "tokens": usage.input + usage.output}
        fits = [self._buckets[unit].has(charge[unit], quota) for unit, quota in quotas.items()]
        name = "anthropic-ratelimit-{1}-{0}" if request.wire is server_anthropic else "x-ratelimit-{0}-{1}"
        headers = {}
        for unit, quota in quotas.items():
            bucket = self._buckets[unit]
            bucket.level -= charge[unit] * all(fits)
            headers[name.format("limit", unit)] = str(int(quota))
            headers[name.format("remaining", unit)] = str(max(0, int(bucket.level)))
        return all(fits), headers if self.settings.headers and request.wire is not server_gemini else {}

    def scripted(self, request):
        replies, body = self.settings.replies, request.body | {"model": request.name}
        if callable(replies):
            return replies(body)
        if replies == "deterministic":
            rng = random.Random(repr((body["model"], [block[:2] for block in prompt_blocks(body)])))
            return " ".join(rng.choices(WORDS, k=self.settings.words))
        if isinstance(replies, dict) and (script := replies.get(body["model"])):
            return script[min(assistant_turns(body), len(script) - 1)]
        return None

    def bill(self, request, said, kinds, batch=False):
        """Book one reply, and return its body. `kinds` are the ways in which it can be spoiled."""
        body, settings, wire = request.body, self.settings, request.wire
        tier = "batch" if batch else wire.tier(body)
        usage = self._charge(request, tier)
        if not isinstance(said, Spoiled) and settings.spoiled and self.rng.random() < settings.spoiled:
            said = Spoiled(self.rng.choice([kind for kind in settings.spoil_kinds if kind in kinds] or ["reset"]), said)
        if isinstance(said, Spoiled):
            assert said.kind in SPOILS, said
            request.spoiled = said.kind if said.kind in kinds else "reset" if "reset" in kinds else None
            self.count["spoiled"] += bool(request.spoiled)
            said = said.reply
        if said is None:
            said = f"#{self.count['billed']} " + " ".join(self.rng.choices(WORDS, k=settings.words))
        turn = Turn(f"{request.name}-{settings.version}", said, usage, asked=body, known=request.model)
        turn.truncated = usage.output < request.thinking + settings.output_tokens
        turn.said = request.reply = "" if turn.mute else said
        # The same reply to the same prompt has the same ids, so that a run can be compared with another.
        turn.serial = hashlib.sha256(repr((usage.input, wire.blocks(body)[-1:], said)).encode()).hexdigest()[:12]
        family = request.model.family if wire is server_chat else wire.FAMILIES[0]
        turn.thought = request.thought = f"Private {family} thought {turn.serial}." if usage.thinking else ""
        turn.failed, turn.style = request.spoiled == "finish-reason", settings.thoughts
        turn.tier = "default" if batch and wire is not server_anthropic else tier
        turn.usd = request.usd if settings.reports_cost else None
        return wire.reply(turn)

    def _charge(self, request, tier):
        body, settings, facts = request.body, self.settings, request.model.facts
        usage, anthropic = self._usage(request), request.wire is server_anthropic
        if settings.cache:
            owner, blocks = (request.name, body.get("prompt_cache_key")), request.wire.blocks(body)
            usage.read, written = self._cache.use(owner, blocks, anthropic, settings.cache_minimum, settings.latency)
            if anthropic or (request.model.family == "openai" and "cache_creation_input_token_cost" in facts):
                usage.written = written
            usage.for_an_hour = anthropic and any(
                mark.get("ttl") == "1h" for mark in server_anthropic.breakpoints(body)
            )
        listed = settings.prices == "table" and "input_cost_per_token" in facts
        input_usd, output_usd = table_cost(usage, tier, facts, body) if listed else flat_cost(usage, tier)
        request.usd = input_usd + output_usd
        self.count.update(billed=1, batch_billed=int(tier == "batch"), usd=request.usd, input_usd=input_usd)
        self.count.update(tokens=usage.input + usage.output, input_tokens=usage.input, output_tokens=usage.output)
        self.count.update(
            cache_read_tokens=usage.read, cache_write_tokens=usage.written, thinking_tokens=usage.thinking
        )
        self.count["last_at"] = time.time()
        self.count["first_at"] = self.count["first_at"] or self.count["last_at"]
        return usage
