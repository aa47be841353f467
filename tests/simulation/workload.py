"""Builds what the core is to play, from the scenario and the disk alone."""

from collections import defaultdict, deque

from episweep.core.quota import Quota
from episweep.core.routes import QuotaPool, Route
from episweep.core.shares import QuotaShare
from episweep.core.state import CellProgress, Lane, PendingEpisode, Workload
from episweep.providers.prices import price_of
from episweep.providers.wire import Endpoint
from episweep.storage.plan import Cell
from episweep.sweep.schema import Api
from simulation.provider import PRICE

_PRICE = price_of("openai/m", PRICE)


def episode_id(model, seed):
    return f"{model}-{seed}"


def build(scenario, disk):
    """Each model has one cell, and cells with the same quotas share a lane. The first model is also the judge."""
    pools = {}
    routes = {model.name: _route(model, pools) for model in scenario.models}
    judges = [scenario.models[0].name] * ("judge" in scenario.turns)
    pending, states = defaultdict(list), []
    for name in routes:
        was = [disk.state(episode_id(name, seed)) for seed in range(scenario.episodes)]
        states += was
        if todo := [seed for seed, state in enumerate(was) if state not in ("ok", "final")]:
            used = {each: routes[each] for each in [name, *judges]}
            cell = Cell(name, name, "task", name, {}, {}, {each: {} for each in used}, None, {})
            progress = CellProgress(cell, used, {}, len(todo), scenario.max_calls)
            progress.first_failures = None if "ok" in was else []
            quotas = frozenset(route.pool for route in used.values())
            pending[quotas] += [PendingEpisode(progress, "", seed, was[seed]) for seed in todo]
    lanes = [*map(_lane, pending.values())]
    served = {(row.episode_id.partition("-")[0], row.model): {"v1"} for row in disk.calls if row.status == "ok"}
    failed = sum(state in ("final", "raised", "failed") for state in states)
    counts = len(states), states.count("ok"), failed
    return Workload(lanes, scenario.concurrency, *counts, episode_timeout=scenario.episode_timeout, served=served)


def _lane(pending):
    cells = list(dict.fromkeys(each.progress for each in pending))
    pending.sort(key=lambda each: each.seed)
    begun = deque(each for each in pending if each.was != "new")
    return Lane(cells, begun, iter([each for each in pending if each.was == "new"]))


def _route(model, pools):
    urls = model.urls or ["https://provider.test/v1"]
    endpoint = Endpoint(f"openai/{model.name}", "native", urls[0], replicas=tuple(urls) * (len(urls) > 1))
    route = Route(model.name, endpoint.model, Api(**model.api), endpoint, _PRICE)
    name = route.api.share or route.api.pool or model.name
    pool = pools.setdefault(name, QuotaPool(name, Quota(route.stated, route.api.max_in_flight)))
    if route.api.share and not pool.share:
        pool.share = QuotaShare(name, pool.quota, route.api.max_in_flight)
    route.join(pool)
    return route
