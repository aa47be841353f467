"""This module checks and counts a sweep as `run` would, without its lock, its calls or its writes."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from math import ceil, floor, sqrt
from pathlib import Path
from typing import Any

from episweep import edits, servers
from episweep.core.routes import QuotaPool, Route
from episweep.errors import ConfigError
from episweep.planning import estimate as estimates
from episweep.planning import reuse
from episweep.planning.estimate import PlanEstimate, Work
from episweep.planning.evidence import BASES, OWN, EvidenceFinder
from episweep.planning.ranges import Range, exactly
from episweep.planning.reuse import Saving
from episweep.results.status import status
from episweep.results.tables import locate
from episweep.runner import folder_of, stored_plan
from episweep.runtime import twins
from episweep.runtime.checks import check_budget, check_models
from episweep.runtime.history import History, spend_of
from episweep.runtime.prepare import concurrency_of
from episweep.runtime.ray.connection import require_ray
from episweep.runtime.remaining import FAILED, UNFINISHED, CellWork, divide
from episweep.runtime.routes import Routes, missing_key
from episweep.storage.folder import is_run
from episweep.storage.plan import Cell
from episweep.storage.plan_tables import labels
from episweep.storage.spend import stated_loss
from episweep.sweep import layers
from episweep.sweep.expand import Expansion
from episweep.sweep.layers import Setting
from episweep.sweep.project import Project
from episweep.terminal import with_urls
from episweep.upgrades import Upgrade

_COUNTS = ("planned", "scored", "failed", "pending", "to_play")
# Stopping at a precision seldom takes more further rounds than this.
_CHECKPOINTS = 5


def preview(settings: Sequence[Setting], pilots: Sequence[Path] = ()) -> dict[str, Any]:
    """The plan as `--json` prints it. Episodes of `pilots` inform the estimate, like those of the run itself."""
    chosen = layers.read(settings)
    folder = folder_of(given := chosen.operational())
    project = Project(stored_plan(folder), folder.absolute(), given)
    project.warnings.quiet = True
    project.refuse_if_forks()
    expansion = Expansion(project, chosen)
    edits.check(project, folder, edits.typed_command("run", settings))
    if project.operation.engine.name == "ray":
        require_ray()
    project.add_cells(cells := Upgrade(project, folder).for_plan(expansion.cells()))
    if back := len(project.brought_back):
        project.warnings.add(f"This sweep names {back:,} of the dropped cells. `run` brings them back, so they count.")
    if left := sum(cell.dropped for cell in project.plan.cells.values()):
        project.warnings.add(f"Dropped cells stay out of this plan: {left:,}. The budget still counts what they cost.")
    servers.check(project, folder, cells)
    project.settings.check_named_models(expansion.defined)
    for pilot in pilots:
        if not is_run(pilot):
            raise ConfigError(f"--pilot {pilot} is not a run. Give the folder that was `out` in `run`.")
    reused = [locate(run)] if isinstance(run := project.operation.reuse, str) else []
    runs = {run: stored_plan(run) for run in [folder, *pilots, *reused] if is_run(run)}
    with closing(History(folder if is_run(folder) else None)) as history:
        shares, todo = _divide(project, cells, folder, history)
        totals = history.totals(stated := stated_loss(project.plan, project.operation.budget.lost_usd))
        busy = [cell for cell in cells if todo[cell.id].high]
        alike = twins.find(project, busy, history)
        saved = reuse.savings(project, shares, alike, history)
    routes = Routes().of(project, busy)
    check_models(project, busy, routes)
    # A missing price is listed in the plan, beside the missing keys.
    check_budget(project, busy, {id: {n: r for n, r in each.items() if r.price} for id, each in routes.items()})
    finder = EvidenceFinder(project, runs if busy else {})
    # There may be no time to rehearse every cell, so begin with both ends of the sweep and go on at random.
    evidence = {
        cell.id: finder.of(cell, [twin.setup for twin in alike.get(cell.id, ())])
        for cell in [*busy[:1], *busy[-1:], *sorted(busy, key=lambda c: c.id)]
    }
    works = [Work(cell, routes[cell.id], evidence[cell.id], todo[cell.id], project.cases(cell)) for cell in busy]
    found = estimates.estimate(works)
    found.deduct({id: (saving.calls, saving.usd) for id, saving in saved.items()})
    found.checkpoints = _CHECKPOINTS if found.episodes.high > sum(share.todo for share in shares) else 0
    rows = _rows(shares, works, found)
    used = list(dict.fromkeys(route for each in routes.values() for route in each.values()))
    setups = {cell.setup for cell in cells}
    own = spend_of([row for row in totals if row["setup"] in setups])
    cost = None if found.unpriced else found.totals["usd"]
    return {
        "out": with_urls(str(folder)) if project.operation.out else None,
        **{name: sum(row[name] for row in rows) for name in _COUNTS},
        "episodes": _whole(found.episodes),
        "calls": _whole(found.totals["calls"]),
        "cost_usd": _ends(cost),
        "reuse": _reuse(saved.values()) if project.operation.reuse else None,
        "spent_usd": own.cost_usd,
        "total_usd": _ends(cost and cost + exactly(own.cost_usd)),
        "unpriced_calls": own.unpriced_calls,
        "lost_calls": own.lost_calls,
        **_limits(project, found, used, runs, spend_of(totals, stated).counted_usd),
        "rests_on": _rests_on(works),
        "missing_keys": {route.name: variable for route in used if (variable := missing_key(route))},
        "unknown_prices": [route.name for route in used if not route.price],
        "warnings": [*expansion.warnings, *project.warnings.texts],
        "cells": rows,
    }


def _divide(
    project: Project, cells: Sequence[Cell], folder: Path, history: History
) -> tuple[list[CellWork], dict[str, Range]]:
    """Each cell's counts, and how many of its episodes will be paid for. One that is replayed may cost nothing."""
    least = most = cells
    if (precision := project.operation.precision).metric and precision.half_width:
        from episweep.rounds import apply_decision, check_precision, misspelt

        found = check_precision(project, cells, folder, history)
        if error := misspelt(project, found):
            raise error
        least = [apply_decision(project, cell, found.decisions[cell.id]) for cell in cells]
        most = [now if found.decisions[now.id].stopped else cell for cell, now in zip(cells, least, strict=True)]
    shares = divide(project.plan, least, history, UNFINISHED)
    todo = {}
    for low, high in zip(
        shares, shares if most is least else divide(project.plan, most, history, UNFINISHED), strict=True
    ):
        todo[low.cell.id] = Range(low.counts["new"], sqrt(max(low.todo, 1) * high.todo), high.todo)
    return shares, todo


def _rows(shares: Sequence[CellWork], works: Sequence[Work], found: PlanEstimate) -> list[dict[str, Any]]:
    bases, rows = {work.cell.id: work.evidence.basis for work in works}, []
    for share, label in zip(shares, labels([share.cell for share in shares]), strict=True):
        cell, counts = share.cell, share.counts
        failed, own = sum(counts[state] for state in FAILED), found.cells.get(cell.id, {})
        rows.append(
            {"cell_id": cell.id, "label": label, "task": cell.task, "model": cell.model}
            | {"planned": counts.total(), "scored": counts["ok"], "failed": failed}
            | {"pending": counts.total() - counts["ok"] - failed, "to_play": share.todo}
            | {"calls": _whole(own.get("calls", Range())), "basis": bases.get(cell.id)}
            | {"cost_usd": _ends(None if cell.id in found.unpriced else own.get("usd", Range()))}
        )
    return rows


def _limits(
    project: Project, found: PlanEstimate, routes: Sequence[Route], runs: Iterable[Path], spent: float
) -> dict[str, Any]:
    operation, concurrency = project.operation, concurrency_of(project, routes)
    quotas = _quotas(routes, runs)
    if operation.budget.usd is not None:
        found.left = max(0.0, operation.budget.usd - spent)
    hours, limit = estimates.hours(found, concurrency, operation.engine, quotas) if routes else (Range(), None)
    budget, cost = None, found.totals["usd"]
    if (cap := operation.budget.usd) is not None:
        left = found.left
        is_enough = False if cost.low > left else None if cost.high > left or found.unpriced else True
        budget = {"usd": cap, "left_usd": left, "is_enough": is_enough}
        limit = f"budget.usd={cap:g}" if cost.middle > left else limit
    return {
        "hours": _ends(hours),
        "batch_rounds": (count := estimates.rounds(found, concurrency)) and _whole(count),
        "limit": limit,
        "budget": budget,
        "unknown_quotas": [pool.name for pool, limits in quotas.items() if not any(limits)],
    }


def _quotas(routes: Sequence[Route], runs: Iterable[Path]) -> dict[QuotaPool, list[float | None]]:
    """What the user states, and otherwise what an earlier command learned from the provider's headers."""
    quotas = {route.pool: route.pool.quota.limits[:] for route in routes if route.endpoint and not route.is_batched}
    if unstated := {pool.name: limits for pool, limits in quotas.items() if not all(limits[:2])}:
        for learned in (each for run in runs for each in status(run)["quotas"] if each["pool"] in unstated):
            limits = unstated[learned["pool"]]
            limits[:2] = limits[0] or learned["rpm"], limits[1] or learned["tpm"]
    return quotas


def _reuse(saved: Collection[Saving]) -> dict[str, Any]:
    usd = None if any(each.unpriced for each in saved) else sum(each.usd for each in saved)
    calls = round(sum(each.calls for each in saved))
    return {"episodes": sum(each.episodes for each in saved), "calls": calls, "saved_usd": usd}


def _rests_on(works: Sequence[Work]) -> list[dict[str, Any]]:
    cells = Counter(work.evidence.basis for work in works)
    own = {work.cell.setup: len(work.evidence.groups[0]) for work in works if work.evidence.basis == OWN}
    return [
        {"basis": basis, "cells": cells[basis], "text": f"{sum(own.values()):,} {text}" if basis == OWN else text}
        for basis, text in BASES.items()
        if cells[basis]
    ]


def _ends(found: Range | None) -> dict[str, float] | None:
    return {"low": found.low, "high": found.high} if found else None


def _whole(found: Range) -> dict[str, int]:
    return {"low": floor(found.low), "high": ceil(found.high)}
