"""The way to each model: its endpoint, price and quota, and what its calls have shown so far."""

import heapq
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from episweep.errors import ConfigError
from episweep.limits.quota import Charge, Quota
from episweep.providers import endpoints, prices
from episweep.providers.prices import Price
from episweep.providers.wire import Answer, Endpoint
from episweep.storage.folder import Cell
from episweep.storage.records import Asked
from episweep.sweep.cells import recipe_of
from episweep.sweep.project import Project
from episweep.sweep.schema import Api
from episweep.worker import scripted
from episweep.worker.protocol import route_key

if TYPE_CHECKING:
    from episweep.engine.state import Call

_FREE = {"input": 0.0, "output": 0.0}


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
        self._output_limit: int | None = None
        self._tokens_per_byte, self._output_tokens, self._seen = 0.25, 200.0, 0
        self._counts_cap = self._exempts_reads = False
        if not self.is_scripted:
            where = {"base_url": api.base_url, "key_env": api.key_env, "transport": api.transport}
            self.endpoint = endpoints.endpoint(id, timeout=api.timeout, cache=api.cache, **where)
            self._counts_cap = endpoints.counts_max_tokens(self.endpoint)
            self._exempts_reads = endpoints.exempts_cache_reads(self.endpoint)
            if api.batch:
                endpoints.check_batch(self.endpoint)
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
        return endpoints.missing_key(self.id, base_url=self.api.base_url, key_env=self.api.key_env)

    def output_limit(self) -> int:
        """The most tokens that a reply can have without `max_tokens`, or 0 if that is unknown."""
        if self._output_limit is None:
            self._output_limit = prices.output_limit(self.id) or 0
        return self._output_limit

    def bound(self, asked: Asked, batch: bool = False) -> float | None:
        """The most that the call can cost. No token is shorter than a byte."""
        if not self.price:
            return None
        output = asked.max_tokens or 0
        if not output and self.price.bound(0, 1) and not (output := self.output_limit()):
            return None
        # Chat templates add text of their own, and more for tools.
        hidden = 64 + (1024 if '"tools"' in asked.sampling else 0)
        tier = msgspec.json.decode(asked.sampling).get("service_tier") if "service_tier" in asked.sampling else None
        return self.price.bound(asked.size + hidden, output, batch, tier)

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
            for name, player in recipe_of(cell).players.items():
                if (key := route_key(name, player.id)) not in current:
                    old, api = self.by_key.get(key), project.api(name)
                    current[key] = old if old and old.api == api else Route(name, player.id, api)
                routes[name] = current[key]
                if current[key].is_scripted:
                    scripted.baseline(project.tasks[cell.task], player.id)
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


def budget_obstacles(cells: Iterable[Cell], routes: Mapping[str, Mapping[str, Route]]) -> list[str]:
    """Why a budget could not be a cap for these cells."""
    found: dict[str, None] = {}
    for cell in cells:
        for name, route in routes[cell.id].items():
            capped = any(cell.sampling[name].get(key) for key in ("max_tokens", "max_completion_tokens"))
            if not route.price:
                found[f"budget.usd needs the price of {name}. Set api.price.input and api.price.output."] = None
            elif route.price.bound(0, 1) and not capped and not route.output_limit():
                found[f"budget.usd needs an output limit for {name}. Set sampling.max_tokens."] = None
    return list(found)


def check_keys(routes: Iterable[Route]) -> None:
    for route in routes:
        if variable := route.missing_key():
            raise ConfigError(f"{route.name} needs a key, and {variable} is not set. Export it, or set api.key_env.")
