"""Finds each model's endpoint, price and quota."""

from collections.abc import Iterable

from episweep.core.quota import Quota
from episweep.core.routes import QuotaPool, Route, limits_of
from episweep.core.shares import QuotaShare
from episweep.providers import endpoints, prices
from episweep.storage.plan import Cell
from episweep.sweep.cells import spec_of
from episweep.sweep.project import Project
from episweep.sweep.schema import Api
from episweep.worker import scripted
from episweep.worker.protocol import route_key

_FREE = {"input": 0.0, "output": 0.0}


def route_of(name: str, id: str, api: Api) -> Route:
    """Resolve a model against this process's environment."""
    if id.startswith(scripted.PREFIX):
        return Route(name, id, api, None, prices.price_of(id, _FREE))
    where = {"base_url": api.url, "key_env": api.key_env, "transport": api.transport}
    endpoint = endpoints.endpoint(
        id,
        timeout=api.timeout,
        cache=api.cache,
        stream=api.stream,
        header_env=api.header_env,
        replicas=api.urls,
        **where,
    )
    if api.batch:
        endpoints.check_batch(endpoint)
    return Route(name, id, api, endpoint, prices.price_of(id, api.price.given()))


def missing_key(route: Route) -> str | None:
    """The variable that must hold the model's key, if it is unset."""
    api = route.api
    if route.is_scripted:
        return None
    return endpoints.missing_key(route.id, base_url=api.url, key_env=api.key_env, header_env=api.header_env)


class Routes:
    """The routes of a session, so that what a quota has learned carries over from workload to workload."""

    def __init__(self) -> None:
        self.by_key: dict[str, Route] = {}
        self.pools: dict[str, QuotaPool] = {}

    def of(self, project: Project, cells: Iterable[Cell]) -> dict[str, dict[str, Route]]:
        """For each cell, the route of each of its models."""
        current: dict[str, Route] = {}
        found: dict[str, dict[str, Route]] = {}
        for cell in cells:
            routes = found[cell.id] = {}
            for name, model in spec_of(cell).models.items():
                if (key := route_key(name, model.id)) not in current:
                    old, api = self.by_key.get(key), project.api(name)
                    current[key] = old if old and old.api == api else route_of(name, model.id, api)
                routes[name] = current[key]
                if current[key].is_scripted and not cell.dropped:
                    scripted.baseline(project.tasks[cell.task], model.id)
        self.by_key |= current
        self._pool()
        return found

    def fit(self, sockets: int) -> None:
        """Share out the sockets that the process can open, since one episode may make many calls at once."""
        pools = {route.pool for route in self.by_key.values() if not route.is_scripted}
        share = max(1, sockets // max(1, len(pools)))
        for pool in pools:
            pool.sockets, pool.quota.max_in_flight = share, min(pool.quota.max_in_flight or share, share)

    def _pool(self) -> None:
        members: dict[str, list[Route]] = {}
        # A pool is one quota, so all of its models are in the share of any.
        shares = {each.api.pool: each.api.share for each in self.by_key.values() if each.api.pool and each.api.share}
        for route in self.by_key.values():
            # Two entries of `models` for one model on one server draw on one quota.
            where = route.api.base_url and f"at {', '.join(url.strip() for url in route.api.urls)}"
            own = " ".join(filter(None, [route.id, where or None, route.api.key_env]))
            name = shares.get(route.api.pool or "") or route.api.share
            own = f"share {name}" if name else route.api.pool or own
            members.setdefault("scripted" if route.is_scripted else own, []).append(route)
        for name, routes in members.items():
            stated, in_flight = limits_of(routes)
            if name not in self.pools:
                self.pools[name] = QuotaPool(name, Quota(stated, in_flight, ramp=not routes[0].is_scripted))
            pool = self.pools[name]
            pool.quota.state(stated, in_flight)
            if share := next((each.api.share for each in routes if each.api.share and not each.is_scripted), None):
                pool.share = pool.share or QuotaShare(share, pool.quota, in_flight)
                pool.share.max_in_flight = in_flight
            for route in routes:
                route.join(pool)
