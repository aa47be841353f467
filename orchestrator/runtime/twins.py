"""Finds, for `reuse`, the set-ups whose replies a cell's episodes may take.

An id cannot tell: it leaves out parameters at their defaults, and holds the task's version. So twins are matched on
the task's name, the whole values of its parameters, and each role's model. The case and the seed are in the id.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from episweep.authoring.task import Task, has_fields
from episweep.core.state import Twin
from episweep.errors import ConfigError
from episweep.results.tables import locate
from episweep.runtime.history import History
from episweep.storage import ids, places, seeds
from episweep.storage.folder import is_run
from episweep.storage.plan import Cell, Plan, read_plan
from episweep.storage.seeds import Seeds
from episweep.sweep import typed
from episweep.sweep.blobs import fingerprint
from episweep.sweep.cells import models_of, spec_of
from episweep.sweep.project import Project


def find(project: Project, cells: Sequence[Cell], history: History) -> dict[str, list[Twin]]:
    """The twins of each cell: first this run's, then the other run's, and in each the latest version first."""
    reuse, found = project.operation.reuse, defaultdict[str, list[Twin]](list)
    if isinstance(reuse, str) and "reuse" in project.settings.given and reuse != places.name_of(project.folder or ""):
        _plan_of(reuse, history)  # A slip must not be stored, even if nothing is left to play.
    if not (reuse and cells) or project.plan.has_forks:
        return {}
    plans: dict[str | None, Plan] = {None: project.plan}
    if isinstance(reuse, str) and reuse != places.name_of(project.folder or ""):
        plans[reuse] = _plan_of(reuse, history)
        _compare_servers(project, plans[reuse], cells)
    for run, plan in plans.items():
        index = _index(project.tasks, plan.cells.values())
        for cell in cells:
            alike = {other.setup: other for key in _keys(project.tasks[cell.task], cell) for other in index[key]}
            for other in sorted(alike.values(), key=lambda other: -other.spec["version"]):
                if run or (other.setup != cell.setup and other.spec["version"] <= cell.spec["version"]):
                    found[cell.id].append(Twin(run, other.setup))
    return found


def played_seeds(twins: Iterable[Twin], case: str, history: History) -> Seeds:
    """The seeds of a case that have a record in any of the twins."""
    states = (history.of_run(twin.run).states.get(ids.stem(twin.setup, case), {}) for twin in twins)
    return seeds.union(*(each for found in states for each in found.values()))


def _plan_of(run: str, history: History) -> Plan:
    if not is_run(folder := locate(run)):
        raise ConfigError(
            f"reuse={run} is not a run. Give the folder that was `out` in `run`, true for this run's own earlier "
            "versions, or false."
        )
    history.of_run(run)  # This refuses a damaged run.
    if (plan := read_plan(folder)).has_forks:
        raise ConfigError(f"reuse={run} holds forks, which are no samples of a sweep. Name their parent run.")
    return plan


def _compare_servers(project: Project, other: Plan, cells: Sequence[Cell]) -> None:
    """A model's address is no part of its name, and two servers may serve different models under one."""
    theirs = Project(other, None, {})
    for name in {name for cell in cells for name in cell.sampling} & theirs.stored.shared_apis.keys():
        if (then := theirs.api(name).base_url) != (now := project.api(name).base_url):
            project.warnings.add(
                f"{name} is at {now or 'its provider'}, but its reused replies came from {then or 'its provider'}. "
                "That is harmless if both serve the same model. If not, use a new `out` without reuse."
            )


def _index(tasks: Mapping[str, Task[Any]], cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    index = defaultdict(list)
    for cell in reversed(list(cells)):
        for key in _keys(tasks[cell.task], cell) if cell.task in tasks else ():
            index[key].append(cell)
    return index


def _keys(task: Task[Any], cell: Cell) -> list[str]:
    """A parameter that names a file is the same if its content is, or if the file at that path was edited."""
    spec, usual = spec_of(cell), typed.dump(typed.defaults(task.params_type), "task")
    by_path = {name: cell.params.get(name) for name in spec.content}
    filled = (_filled(values, usual, task.params_type, task.selectors) for values in (spec.content, by_path))
    return [fingerprint([cell.task, values, models_of(task, cell, spec)], 32) for values in filled]


def _filled(values: Mapping[str, Any], usual: Mapping[str, Any], kind: Any, selectors: Sequence[str]) -> dict[str, Any]:
    """The values with today's default for each parameter that the task has gained since."""
    filled = {name: value for name, value in {**usual, **values}.items() if name not in selectors}
    for name, inner in typed.hints(kind).items():
        if has_fields(inner) and isinstance(filled.get(name), dict) and isinstance(usual.get(name), dict):
            below = [each.removeprefix(f"{name}.") for each in selectors if each.startswith(f"{name}.")]
            filled[name] = _filled(filled[name], usual[name], inner, below)
    return filled
