"""The way to each model: its endpoint, price and quota, and what its calls have shown so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import msgspec

from episweep.core.capacity import Capacity
from episweep.core.health import Health
from episweep.core.quota import Charge, Quota, lowest
from episweep.core.replicas import Replica, ReplicaSet
from episweep.core.shares import QuotaShare
from episweep.providers import endpoints
from episweep.providers.charges import Terms, terms_of
from episweep.providers.fitting import Fitter
from episweep.providers.prices import Price
from episweep.providers.traits import UNKNOWN_CLAUDE_LIMIT
from episweep.providers.wire import Answer, Endpoint, Traits
from episweep.storage.records import Asked
from episweep.sweep.schema import Api
from episweep.worker.prompts import IMAGE_TOKENS
from episweep.worker.protocol import route_key

# The most tokens of one image at full resolution. The small GPT-4o counts 33 times as many as others, at a lower rate.
_MOST_IMAGE_TOKENS, _MOST_IMAGE_TOKENS_4O_MINI = 16_384, 50_000
# xAI's output limit leaves thoughts out, so this many more are reserved.
_UNCAPPED_THOUGHT = 32_768
# After a call that cost more than its bound, later bounds get this much to spare.
_OVERRUN_MARGIN = 1.25


@dataclass(eq=False)
class QuotaPool:
    """One quota, which several models may share. `typical` is what its latest call was charged."""

    name: str
    quota: Quota
    typical: Charge = (1, 0, 0, 0)
    replicas: dict[str, Replica] = field(default_factory=dict)  # by address
    share: QuotaShare | None = None
    sockets: int | None = None  # its part of those that the process can open

    def restate(self, routes: Sequence["Route"], now: float) -> None:
        """Take on the limits that its routes state now."""
        stated, in_flight = limits_of(routes)
        self.quota.change(stated, in_flight, now)
        if self.share:
            self.share.max_in_flight = in_flight
        for route in routes:
            route.join(self)
        self.quota.max_in_flight = lowest([in_flight, self.sockets])


def limits_of(routes: Sequence["Route"]) -> tuple[list[float | None], int | None]:
    """The lowest of the quotas that these routes state, and of their calls in flight."""
    stated = [lowest(each) for each in zip(*(route.stated for route in routes), strict=True)]
    return stated, lowest(route.api.max_in_flight for route in routes if not route.is_scripted)


class Route:
    """One model as the sweep names it. A scripted one has no `endpoint`.

    It has `replicas` if it has several addresses, or if the capacity of its only one is to be found.
    """

    def __init__(self, name: str, id: str, api: Api, endpoint: Endpoint | None, price: Price | None) -> None:
        self.name, self.id, self.api, self.endpoint, self.price = name, id, api, endpoint, price
        self.key = route_key(name, id)
        self.pool: QuotaPool
        self.replicas: ReplicaSet | None = None
        self.health = Health()
        self.is_scripted = endpoint is None
        self.is_batched = api.batch and not self.is_scripted
        self.base_url = endpoint.base_url if endpoint else None
        self.traits = endpoint.traits if endpoint else Traits()
        self.fitter = Fitter(self.traits, id)
        self.terms = lru_cache(256)(self._terms)
        self._margin = 1.0
        self._tokens_per_byte, self._output_tokens, self._seen = 0.25, 200.0, 0
        self._counts_cap = bool(endpoint and endpoints.counts_max_tokens(endpoint))
        self._exempts_reads = bool(endpoint and endpoints.exempts_cache_reads(endpoint))

    @property
    def stated(self) -> tuple[float | None, ...]:
        api = self.api
        return (None,) * 4 if self.is_scripted else (api.rpm, api.tpm, api.input_tpm, api.output_tpm)

    def join(self, pool: QuotaPool) -> None:
        """Draw on this quota. Call it again if the quota's stated limits change; what was learned is kept."""
        self.pool, self.replicas = pool, None
        if not (endpoint := self.endpoint):
            return
        most = pool.quota.max_in_flight
        seeks_capacity = endpoints.is_self_hosted(endpoint) and not (most or any(pool.quota.limits) or self.is_batched)
        if not (endpoint.replicas or seeks_capacity):
            return
        urls = endpoint.replicas or (endpoint.base_url or "",)
        self.replicas = ReplicaSet([pool.replicas.setdefault(url, Replica(url)) for url in urls])
        for replica in self.replicas.members:
            replica.most = math.ceil(most / len(urls)) if most else math.inf
            replica.capacity = (replica.capacity or Capacity(self.api.timeout)) if seeks_capacity else None
            if replica.capacity:
                replica.capacity.timeout = self.api.timeout

    def output_limit(self) -> int:
        """The most tokens that a reply can have without `max_tokens`, or 0 if that is unknown."""
        is_claude = self.traits.format == "anthropic" and self.endpoint and self.endpoint.transport == "native"
        return self.traits.max_output or (UNKNOWN_CLAUDE_LIMIT if is_claude else 0)

    def _terms(self, sampling: str) -> Terms:
        """What bears on the cost of a request with this sampling, as JSON."""
        terms = terms_of(msgspec.json.decode(sampling), self.traits.format)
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

    def max_cost(self, asked: Asked, batch: bool = False) -> float | None:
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
        """What the reported usage costs and what caching saved on it, each None if it is not known."""
        cost, saved, price = answer.reported_usd, None, self.price
        if price and price.source != "estimate" and not price.unpriced_key(terms := self.terms(asked.sampling)):
            saved = price.cache_saving(answer, batch, terms)
            cost = price.cost(answer, batch, terms) if cost is None else cost
        return cost, saved

    def overran(self, asked: Asked, cost: float, batch: bool) -> None:
        """A call cost more than was reserved for it, so later ones reserve more."""
        if (bound := self.max_cost(asked, batch)) and cost > bound:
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
