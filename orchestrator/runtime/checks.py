"""What `run` and `plan` check of a sweep's models before any spending."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date

import msgspec

from episweep.core.routes import Route
from episweep.errors import ConfigError
from episweep.providers import endpoints, traits
from episweep.rehearsal import models_without_limit
from episweep.runtime.routes import missing_key
from episweep.storage.plan import Cell
from episweep.sweep.project import Project

# For each cell's id, the route of each of its models.
CellRoutes = Mapping[str, Mapping[str, Route]]


def check_access(routes: Iterable[Route]) -> None:
    """Refuse a model whose key or package is missing."""
    for route in routes:
        if variable := missing_key(route):
            remedy = "Export it, put it in .env, or set api.key_env"
            raise ConfigError(f"{route.name} needs a key, and {variable} is not set. {remedy}.")
        if route.endpoint:
            endpoints.check_packages(route.endpoint)


def check_models(project: Project, cells: Sequence[Cell], routes: CellRoutes) -> None:
    """Refuse sampling that a model is known to refuse, and warn of models that are retired or soon will be."""
    for route, sampling in _samplings(cells, routes):
        asked = msgspec.json.decode(sampling)
        if route.is_batched and route.endpoint:
            endpoints.check_batch_sampling(route.endpoint, asked)
        asked |= asked.get("extra_body", {})
        if warning := traits.retirement(route.id, date.today()):
            project.warnings.add(warning)
        # LiteLLM leaves such keys out if it is told to, and OpenRouter does so unasked.
        is_dropped = route.id.startswith("openrouter/") or "drop_params" in asked or "additional_drop_params" in asked
        for key in traits.refused(route.traits, asked):
            refusal = f"{route.name} does not take sampling.{key}={asked[key]}"
            if not is_dropped:
                raise ConfigError(f"{refusal}. {_remedy(route, key)}")
            project.warnings.add(f"{refusal}, so it probably has no effect.")


def _remedy(route: Route, key: str) -> str:
    if key.startswith("max_"):
        return f"Its limit is {route.traits.max_output}."
    unless = " It may take it with sampling.reasoning_effort=none." * route.traits.can_stop_thinking
    return f"Remove it, or set models.NAME.sampling.{key} for the other models alone.{unless}"


def check_budget(project: Project, cells: Sequence[Cell], routes: CellRoutes) -> None:
    """Refuse a budget that could not be a cap for these cells."""
    if project.operation.budget.usd is None:
        return
    found = [route.obstacle(route.terms(sampling)) for route, sampling in _samplings(cells, routes)]
    rehearsed: set[tuple[str, str]] = set()
    for cell in cells:
        for name, route in routes[cell.id].items():
            is_limited = route.output_limit() or route.terms(_sent(cell, name)).max_tokens
            if not is_limited and route.price and route.price.bound(0, 1) and (cell.task, name) not in rehearsed:
                rehearsed.add((cell.task, name))
                # The task may have a default limit, which only its code can tell.
                if name in models_without_limit(project, cell):
                    found.append(f"budget.usd needs an output limit for {name}. Set sampling.max_tokens.")
    if obstacles := dict.fromkeys(filter(None, found)):
        raise ConfigError("\n".join(obstacles))


def _sent(cell: Cell, model: str) -> str:
    return msgspec.json.encode(
        {key: value for key, value in cell.sampling[model].items() if value is not None}
    ).decode()


def _samplings(cells: Sequence[Cell], routes: CellRoutes) -> Iterable[tuple[Route, str]]:
    """Each model with each sampling that the user gave it, as JSON."""
    return dict.fromkeys((route, _sent(cell, name)) for cell in cells for name, route in routes[cell.id].items())
