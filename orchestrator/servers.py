"""This module warns when a sweep's cells were played on another server than the one that their model goes to now.

The address is no part of an episode's id, so such a sweep would pass off one server's results as another's.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from episweep.errors import ConfigError
from episweep.results.tables import connect_record
from episweep.runtime.history import History
from episweep.runtime.remaining import UNFINISHED, CellWork, divide
from episweep.runtime.routes import Routes
from episweep.storage import ids
from episweep.storage.plan import Cell
from episweep.sweep.project import Project

_ANSWERED = f"SELECT DISTINCT model, {ids.setup_sql()}, base_url FROM calls WHERE status = 'ok'"
_REMEDY = "To compare servers, use a new `out`, or give each its own name under `models`."


def check(project: Project, folder: Path, cells: Sequence[Cell]) -> None:
    """`cells` must have been added to the project, so that their models have this command's `api` settings."""
    if not (moved := _moved(project, cells)):
        return
    answered: dict[tuple[str, str], set[str | None]] = defaultdict(set)
    with closing(connect_record(folder)) as db:
        for model, setup, url in db.execute(_ANSWERED).fetchall():
            answered[model, setup].add(url)
    shares: dict[str, list[CellWork]] = defaultdict(list)
    with closing(History(folder)) as history:
        for share in divide(project.plan, cells, history, UNFINISHED):
            for model in share.cell.sampling:
                shares[model].append(share)
    for model, addresses in moved.items():
        here = ", ".join(filter(None, addresses))
        own = [(share, answered[model, share.cell.setup]) for share in shares[model]]
        # A cell that both servers have answered for was warned of when that began.
        elsewhere = [
            (share, urls) for share, urls in own if urls and not any(_is_among(url, addresses) for url in urls)
        ]
        if not elsewhere:
            continue
        before = ", ".join(sorted({url or "its provider" for _, urls in elsewhere for url in urls}))
        if any(share.todo for share, _ in elsewhere):
            text = f"Cells of {model} that began at {before} go on at {here or 'its provider'}, and so mix two servers."
            project.warnings.add(f"{text} That is harmless if both serve the same model. {_REMEDY}")
        else:
            which = "its cells" if len(elsewhere) == len(own) else f"{len(elsewhere):,} of its {len(own):,} cells"
            text = f"Nothing was played at {here or 'the provider'} by {model} in {which}"
            project.warnings.add(f"{text}: they were finished at {before}. {_REMEDY}")


def _moved(project: Project, cells: Sequence[Cell]) -> dict[str, Sequence[str | None]]:
    """The addresses of each model that has had another in this run. Mostly there is none, and no table is read."""
    known: dict[str, set[str | None]] = defaultdict(set)
    for rates in project.plan.prices:
        known[rates.model].add(rates.base_url)
    found: dict[str, Sequence[str | None]] = {}
    examples = {name: each for each in cells for name in each.sampling if name in known}
    for model, cell in examples.items():
        # A model that cannot be reached is refused later, and only if it has anything to play.
        with suppress(ConfigError):
            route = Routes().of(project, [cell])[cell.id][model]
            # Without an address, a call went to the provider's own by way of LiteLLM.
            earlier = known[model] if route.api.base_url else known[model] - {None}
            addresses = (route.endpoint and route.endpoint.replicas) or [route.base_url]
            if not all(_is_among(url, addresses) for url in earlier):
                found[model] = addresses
    return found


def _is_among(url: str | None, addresses: Sequence[str | None]) -> bool:
    return _bare(url) in map(_bare, addresses)


def _bare(url: str | None) -> str:
    return (url or "").rstrip("/").removesuffix("/v1")
