"""Turns cells into a batch for the coordinator and an outfit for the workers, checking all that can be checked."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from episweep.engine.agenda import FAILED, divide
from episweep.engine.checks import check_access, check_budget, check_models
from episweep.engine.coordinator import Batch
from episweep.engine.history import History
from episweep.engine.lanes import Scheduler, lanes_of
from episweep.engine.routes import Route, Routes
from episweep.engine.state import Track
from episweep.limits.purse import Purse
from episweep.storage.plan import Cell, Plan, StoredPrice
from episweep.sweep.blobs import fingerprint
from episweep.sweep.cells import spec_of
from episweep.sweep.project import Project
from episweep.worker.protocol import Outfit

UNFINISHED = ("new", "begun", "raised", "failed")
_BATCHED_CONCURRENCY = 20_000
_REPLAYABLE = ("ok", "final", "raised")


def prepare(
    project: Project, cells: Sequence[Cell], history: History, routes: Routes, offline: bool = False
) -> tuple[Batch, Outfit, list[Track]]:
    operation = project.operation
    shares = divide(project.plan, cells, history, _REPLAYABLE if offline else UNFINISHED)
    busy = [share for share in shares if share.todo]
    cell_routes = routes.of(project, [share.cell for share in busy])
    used = {route.key: route for each in cell_routes.values() for route in each.values()}
    if not offline:
        check_models(project, playing := [share.cell for share in busy], cell_routes)
        check_access(used.values())
        check_budget(project, playing, cell_routes)
        _note_rates(project.plan, used)
    for route in used.values():
        route.halted, route.failing, route.is_in_doubt = None, set(), False
    tracks = [
        Track(
            cell := share.cell,
            task := project.tasks[cell.task],
            cell_routes[cell.id],
            project.cases(cell),
            operation.max_calls or task.max_calls,
            project.stored.accepted.get(cell.task, 0.0),
            share.todo,
            first=None if share.counts["ok"] or offline else [],
        )
        for share in busy
    ]
    batch = Batch(
        Scheduler(lanes_of(zip(tracks, busy, strict=True)), concurrency_of(project, used.values())),
        history,
        planned=sum(share.counts.total() for share in shares),
        scored=sum(share.counts["ok"] for share in shares),
        failed=sum(share.counts[state] for share in shares for state in FAILED),
        todo=sum(track.todo for track in tracks),
        offline=offline,
    )
    specs = [spec_of(track.cell) for track in tracks]
    outfit = Outfit(
        {track.cell.task: project.sources[track.cell.task] for track in tracks},
        list({fingerprint(each): each for spec in specs for each in spec.files.items()}.values()),
        list({spec.inputs for spec in specs if spec.inputs}),
        {key: route.endpoint for key, route in used.items() if route.endpoint and not offline},
    )
    return batch, outfit, tracks


def concurrency_of(project: Project, routes: Iterable[Route]) -> int:
    """A round of a batch API can take a day, so by default it holds as many episodes as memory allows."""
    is_batched = any(route.is_batched for route in routes) and "concurrency" not in project.stored.operation
    return _BATCHED_CONCURRENCY if is_batched else project.operation.concurrency


def _note_rates(plan: Plan, routes: Mapping[str, Route]) -> None:
    latest = {(rates.model, rates.base_url): msgspec.structs.replace(rates, since=0) for rates in plan.prices}
    for route in routes.values():
        rates = StoredPrice(
            route.name, route.base_url, msgspec.to_builtins(route.price), route.stated[0], route.stated[1]
        )
        if latest.get((route.name, route.base_url)) != rates:
            plan.prices.append(msgspec.structs.replace(rates, since=time.time()))


def fill(purse: Purse, history: History, budget: float | None) -> None:
    purse.cap = math.inf if budget is None else budget
    purse.cost_usd = history.total("cost_usd")
    purse.spent = purse.cost_usd + history.total("held_usd")
    purse.unpriced_calls, purse.lost_calls = history.total("unpriced"), history.total("lost")
