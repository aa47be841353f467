"""The way to each model: its endpoint, price and quota, and what its calls have shown so far."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec

from episweep.limits.quota import Charge, Quota
from episweep.providers import endpoints, prices
from episweep.providers.charges import Terms, terms_of
from episweep.providers.fitting import Fitted, Fitter
from episweep.providers.prices import Price
from episweep.providers.traits import UNKNOWN_CLAUDE_LIMIT
from episweep.providers.wire import LOST, Answer, Endpoint, Traits
from episweep.storage.plan import Cell
from episweep.storage.records import Asked
from episweep.sweep.cells import spec_of
from episweep.sweep.project import Project
from episweep.sweep.schema import Api
from episweep.worker import scripted
from episweep.worker.prompts import IMAGE_TOKENS
from episweep.worker.protocol import route_key

if TYPE_CHECKING:
    from episweep.engine.state import Call

_FREE = {"input": 0.0, "output": 0.0}
# The most tokens of one image at full resolution. The small GPT-4o counts 33 times as many as others, at a lower rate.
_MOST_IMAGE_TOKENS, _MOST_IMAGE_TOKENS_4O_MINI = 16_384, 50_000
# xAI's output limit leaves thoughts out, so this many more are reserved.
_UNCAPPED_THOUGHT = 32_768
# After a call that cost more than its bound, later bounds get this much to spare.
_OVERRUN_MARGIN = 1.25


@dataclass(eq=False)
class Pool:
    """The models that share one quota, and their calls that wait for it, oldest episode first."""

    name: str
    quota: Quota
    queue: list[tuple[int, int, "Call"]] = field(default_factory=list)
    typical: Charge = (1, 0, 0, 0)

    def add(self, call: "Call") -> None:
        heapq.heappush(self.queue, (call.play.order, call.asked.serial, call))

    def room(self) -> int:
        """How many more episodes to start: enough that the quota never idles, and no more."""
        wanted = min(self.quota.calls_per_second(self.typical) / 2, (self.quota.max_in_flight or math.inf) / 2, 256)
        return max(2, int(wanted)) - len(self.queue)


class Route:
    def __init__(self, name: str, id: str, api: Api) -> None:
        self.name, self.id, self.api = name, id, api
        self.key = route_key(name, id)
        self.pool: Pool
        self.endpoint: Endpoint | None = None
        self.price: Price | None = prices.price_of(id, api.price.given() if not self.is_scripted else _FREE)
        self.halted: str | None = None
        self.served_at = -math.inf
        self.failing: set[str] = set()
        self.resting = 0
        self.is_in_doubt = False  # many calls were forbidden, and it is not yet known why
        self.terms = lru_cache(256)(self._terms)
        self._margin = 1.0
        self._tokens_per_byte, self._output_tokens, self._seen = 0.25, 200.0, 0
        self._counts_cap = self._exempts_reads = False
        if not self.is_scripted:
            where = {"base_url": api.base_url, "key_env": api.key_env, "transport": api.transport}
            self.endpoint = endpoints.endpoint(
                id, timeout=api.timeout, cache=api.cache, stream=api.stream, header_env=api.header_env, **where
            )
            self._counts_cap = endpoints.counts_max_tokens(self.endpoint)
            self._exempts_reads = endpoints.exempts_cache_reads(self.endpoint)
            if api.batch:
                endpoints.check_batch(self.endpoint)
        self.traits = self.endpoint.traits if self.endpoint else Traits()
        self.fitter = Fitter(self.traits)
        self.last_fitted: Fitted | None = None
        self.is_batched = api.batch and not self.is_scripted
        self.base_url = self.endpoint.base_url if self.endpoint else None

    @property
    def is_scripted(self) -> bool:
        return self.id.startswith(scripted.PREFIX)

    @property
    def stated(self) -> tuple[float | None, ...]:
        api = self.api
        return (None,) * 4 if self.is_scripted else (api.rpm, api.tpm, api.input_tpm, api.output_tpm)

    def missing_key(self) -> str | None:
        if self.is_scripted:
            return None
        return endpoints.missing_key(
            self.id, base_url=self.api.base_url, key_env=self.api.key_env, header_env=self.api.header_env
        )

    def output_limit(self) -> int:
        """The most tokens that a reply can have without `max_tokens`, or 0 if that is unknown."""
        is_claude = self.traits.format == "anthropic" and self.endpoint and self.endpoint.transport == "native"
        return self.traits.max_output or (UNKNOWN_CLAUDE_LIMIT if is_claude else 0)

    def _terms(self, sampling: str) -> Terms:
        """What bears on the cost of a request with this sampling, as JSON."""
        terms = terms_of(msgspec.json.decode(sampling))
        if not self.endpoint:
            return Terms(terms.max_tokens)
        if (host := endpoints.host(self.endpoint)).endswith(".api.openai.com"):
            terms = replace(terms, region=host.partition(".")[0])
        return replace(terms, unbounded="model") if self.id.endswith(":online") else terms

    def obstacle(self, terms: Terms, has_documents: bool = False) -> str | None:
        """Why nothing bounds the cost of such a call, and the remedy. A missing output limit is not among these."""
        if not self.price:
            return f"budget.usd needs the price of {self.name}. Set api.price.input and api.price.output."
        if not self.price.bound(1, 1):
            return None
        if key := self.price.unpriced_key(terms):
            remedy = "Set api.price.input and api.price.output to its rates"
            return f"budget.usd needs the price of {self.name} with this sampling.{key}. {remedy}."
        if key := terms.unbounded:
            what = "its name" if key == "model" else f"sampling.{key}"
            return f"budget.usd cannot cap {self.name}, as {what} asks for work that is billed apart. Remove either."
        if (has_documents or terms.has_stored_input) and not self.traits.max_input:
            return f"budget.usd cannot cap files or stored input for {self.name}, whose context size is unknown."
        return None

    def bound(self, asked: Asked, batch: bool = False) -> float | None:
        """The most that the call can cost. No token is shorter than a byte."""
        terms, price = self.terms(asked.sampling), self.price
        is_unusual = terms.tier or terms.speed or terms.unbounded or terms.has_stored_input or asked.has_documents
        if not price or (is_unusual and self.obstacle(terms, asked.has_documents)):
            return None
        output = asked.max_tokens or 0
        if not output and price.bound(0, 1) and not (output := self.output_limit()):
            return None
        if self.traits.can_think and self.id.startswith(("xai/", "openrouter/x-ai/")):
            output += _UNCAPPED_THOUGHT
        tokens = asked.size + terms.extra_input
        if asked.images:
            most = _MOST_IMAGE_TOKENS_4O_MINI if "gpt-4o-mini" in self.id else _MOST_IMAGE_TOKENS
            tokens += asked.images * (most - IMAGE_TOKENS)
        if asked.has_documents or terms.has_stored_input:
            tokens = self.traits.max_input or tokens
        return self._margin * price.bound(tokens, output + terms.extra_output, batch, terms)

    def cost(self, asked: Asked, answer: Answer, batch: bool) -> tuple[float | None, float | None]:
        """What the call cost and what caching saved on it, each None if it is not known."""
        cost, saved, price = answer.reported_usd, None, self.price
        if price and price.source != "estimate" and not price.unpriced_key(terms := self.terms(asked.sampling)):
            saved = price.cache_saving(answer, batch, terms)
            cost = price.cost(answer, batch, terms) if cost is None else cost
        was_turned_away = answer.cause and not (answer.cause in LOST or answer.may_be_billed or answer.input_tokens)
        return 0.0 if cost is None and was_turned_away else cost, saved

    def overran(self, asked: Asked, cost: float, batch: bool) -> None:
        """A call cost more than was reserved for it, so later ones reserve more."""
        if (bound := self.bound(asked, batch)) and cost > bound:
            self._margin *= _OVERRUN_MARGIN * cost / bound

    def charge(self, asked: Asked) -> Charge:
        """What the call is likely to take of the quota."""
        tokens, cap = asked.size * self._tokens_per_byte, asked.max_tokens
        output = self._output_tokens if not cap or (cap > self._output_tokens and not self._counts_cap) else cap
        return 1, tokens + output, tokens, output

    def observe(self, asked: Asked, answer: Answer, charged: Charge) -> Charge:
        """What the call did take."""
        if (tokens := answer.input_tokens) is None or (output := answer.output_tokens) is None:
            return charged
        if self._exempts_reads:
            tokens -= answer.cache_read_tokens
        self._seen += 1
        weight = 1 / self._seen if self._seen < 20 else 0.05
        self._tokens_per_byte += weight * (tokens / asked.size - self._tokens_per_byte)
        self._output_tokens += weight * (output - self._output_tokens)
        if self._counts_cap and asked.max_tokens:
            output = asked.max_tokens
        return 1, tokens + output, tokens, output


class Routes:
    """Lives as long as a session, so that what a quota has learned carries over from batch to batch."""

    def __init__(self) -> None:
        self.by_key: dict[str, Route] = {}
        self.pools: dict[str, Pool] = {}

    def of(self, project: Project, cells: Iterable[Cell]) -> dict[str, dict[str, Route]]:
        """For each cell, the route of each of its models."""
        current: dict[str, Route] = {}
        found: dict[str, dict[str, Route]] = {}
        for cell in cells:
            routes = found[cell.id] = {}
            for name, model_spec in spec_of(cell).models.items():
                if (key := route_key(name, model_spec.id)) not in current:
                    old, api = self.by_key.get(key), project.api(name)
                    current[key] = old if old and old.api == api else Route(name, model_spec.id, api)
                routes[name] = current[key]
                if current[key].is_scripted:
                    scripted.baseline(project.tasks[cell.task], model_spec.id)
        self.by_key |= current
        self._pool()
        return found

    def fit(self, sockets: int) -> None:
        """Share out the sockets that the process can open, since one episode may make many calls at once."""
        pools = {route.pool for route in self.by_key.values() if not route.is_scripted}
        share = max(1, sockets // max(1, len(pools)))
        for quota in (pool.quota for pool in pools):
            quota.max_in_flight = min(quota.max_in_flight or share, share)

    def _pool(self) -> None:
        members: dict[str, list[Route]] = {}
        for route in self.by_key.values():
            # Two entries of `models` for one model on one server draw on one quota.
            own = " ".join(filter(None, [route.id, route.api.base_url and f"at {route.base_url}", route.api.key_env]))
            members.setdefault("scripted" if route.is_scripted else route.api.pool or own, []).append(route)
        for name, routes in members.items():
            limits = zip(*(route.stated for route in routes), strict=True)
            stated = [min(filter(None, each), default=None) for each in limits]
            caps = (route.api.max_in_flight for route in routes if not route.is_scripted)
            in_flight = min(filter(None, caps), default=None)
            if name not in self.pools:
                self.pools[name] = Pool(name, Quota(stated, in_flight, ramp=not routes[0].is_scripted))
            self.pools[name].quota.state(stated, in_flight)
            for route in routes:
                route.pool = self.pools[name]
