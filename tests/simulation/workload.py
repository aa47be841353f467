"""Builds what the core is to play, from the scenario and the disk alone."""

from collections import deque

from episweep.core.quota import Quota
from episweep.core.routes import QuotaPool, Route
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
    """Each model has one cell, in a lane of its own. The first model is also the judge."""
    routes = {model.name: _route(model) for model in scenario.models}
    judges = [scenario.models[0].name] * ("judge" in scenario.turns)
    lanes, states = [], []
    for name in routes:
        was = [disk.state(episode_id(name, seed)) for seed in range(scenario.episodes)]
        states += was
        if todo := [seed for seed, state in enumerate(was) if state not in ("ok", "final")]:
            used = {each: routes[each] for each in [name, *judges]}
            cell = Cell(name, name, "task", name, {}, {}, {each: {} for each in used}, None, {})
            progress = CellProgress(cell, used, {}, len(todo), scenario.max_calls)
            progress.first_failures = None if "ok" in was else []
            pending = [PendingEpisode(progress, "", seed, was[seed]) for seed in todo]
            begun = deque(each for each in pending if each.was != "new")
            lanes.append(Lane([progress], begun, iter([each for each in pending if each.was == "new"])))
    served = {(row.episode_id.partition("-")[0], row.model): {"v1"} for row in disk.calls if row.status == "ok"}
    failed = sum(state in ("final", "raised", "failed") for state in states)
    counts = len(states), states.count("ok"), failed
    return Workload(lanes, scenario.concurrency, *counts, episode_timeout=scenario.episode_timeout, served=served)


def _route(model):
    endpoint = Endpoint(f"openai/{model.name}", "native", "http://localhost/v1")
    route = Route(model.name, endpoint.model, Api(**model.api), endpoint, _PRICE)
    route.pool = QuotaPool(model.name, Quota(route.stated, route.api.max_in_flight))
    return route
