"""This module has `episweep.fork`, which plans a run of forks and plays it."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from episweep import edits
from episweep.errors import ConfigError
from episweep.forking import arms, points
from episweep.forking.arms import Arms, Change
from episweep.forking.points import At, ForkPoints
from episweep.reports.values import dollars, plural
from episweep.results.tables import locate
from episweep.runner import Runner, Summary, folder_of, stored_plan
from episweep.runtime.history import History
from episweep.runtime.ray.connection import require_ray
from episweep.storage import places
from episweep.storage.folder import is_run
from episweep.storage.manifest import read_manifest
from episweep.storage.plan import Cell, Plan
from episweep.sweep import layers
from episweep.sweep.cells import spec_of
from episweep.sweep.layers import Layers, Setting
from episweep.sweep.project import Project
from episweep.sweep.stored import StoredSettings
from episweep.terminal import say

_MOST_FORKS = 1_000_000
_INHERITED = ("api", "concurrency", "max_calls", "episode_timeout", "grace")
_TASK = ("task", "name")


def fork(
    run: str | os.PathLike[str],
    /,
    *settings: Setting,
    at: At,
    episode: str | None = None,
    where: str | None = None,
    reply: str | None = None,
    samples: int = 20,
    **keywords: Any,
) -> Summary:
    """Replay a run's episodes up to the call numbered `at`, and play `samples` continuations of each into `out`.

    The parents are one `episode`, those that meet `where`, or else all that were scored. There is a second arm if
    `reply` replaces that call's answer, or if the settings change a model or its sampling.
    """
    episode, settings = _split_episode(episode, settings)
    _check_arguments(at, samples, reply)
    run, chosen = locate(run).resolve(), layers.read([*settings, keywords])
    change, given = Change(reply, _changed_settings(chosen)), chosen.operational()
    parent = Project(_parent_plan(run), run, {})
    sources = points.parents(parent, run, episode, where)
    if (folder := folder_of(given)).resolve().is_relative_to(run):
        raise ConfigError("Forks go into a run of their own, outside the parent's folder. Give another `out`.")
    if given.get("engine", {}).get("name") == "ray":
        require_ray()
    with Runner(folder, given, _inherited_settings(parent.stored)) as runner:
        project = runner.project
        if project.plan.cells and not project.plan.has_forks:
            raise ConfigError(f"{folder} holds a sweep, and forks go into a run of their own. Give another `out`.")
        for reference in chosen.grids[0].get(_TASK, ()):
            project.code.relocate(reference, chosen.home)
        project.code.load_stored(source.cell.task for source in sources)
        edits.check(project, folder, None)
        parent.code.adopt(project.code)
        with closing(History(run)) as history:
            maker = Arms(parent, run, change, history.roles())
            found = points.find(parent, history, sources, at)
        cells = maker.cells(found.by_cell, samples)
        _add(project, parent, cells)
        for warning in found.warnings:
            project.warnings.add(warning)
        _announce(found, samples, 2 if change else 1)
        asked = {
            "run": places.name_of(run),
            "episode": episode,
            "where": where,
            "at": at,
            "reply": reply,
            "samples": samples,
        }
        with runner.watching_state():
            return runner.play(cells, chosen.resolved() | runner.operation() | {"fork": asked})[0]


def _split_episode(episode: str | None, settings: Sequence[Setting]) -> tuple[str | None, tuple[Setting, ...]]:
    """As on the command line, the episode may come first among the settings."""
    if settings and isinstance(first := settings[0], str) and not (episode or set(first) & set("=./~")):
        return first, tuple(settings[1:])
    return episode, tuple(settings)


def _check_arguments(at: object, samples: object, reply: object) -> None:
    if at != "all" and not (type(at) is int and at >= 0):
        raise ConfigError(f"--at takes the number of a call, as `episweep show` prints it, or 'all'; not {at!r}.")
    if not (type(samples) is int and samples > 0):
        raise ConfigError(f"--samples must be a whole number above 0, not {samples!r}.")
    if not isinstance(reply, str | None) or (reply and reply.encode(errors="replace").decode() != reply):
        raise ConfigError("--reply must be text, in UTF-8.")


def _changed_settings(chosen: Layers) -> dict[str, Any]:
    """The settings of the changed arm. Anything else that is not operational would change the parent's part too."""
    for name in chosen.swept():
        raise ConfigError(f"A fork measures one change, so {name} takes one value. Fork again for each other one.")
    for key in chosen.grids[0]:
        if key[0] in ("reuse", "precision"):
            raise ConfigError(f"{key[0]} does not apply to forks. Leave it out; --samples sets their number.")
        if not (layers.is_operational(key) or key[0] in arms.SECTIONS or key == _TASK):
            raise ConfigError(
                f"A fork repeats its parent, so it cannot change {'.'.join(key)}. It can change model, roles, "
                "sampling and models, or give a reply with --reply."
            )
    own = {key: values[0] for key, values in chosen.grids[0].items() if key[0] in arms.SECTIONS}
    return layers.nested({key: value for key, value in own.items() if not layers.is_operational(key)})


def _parent_plan(run: Path) -> Plan:
    if not is_run(run):
        raise ConfigError(f"{run} is not a run. Give the folder that was `out` in `run`.")
    if (plan := stored_plan(run)).has_forks:
        raise ConfigError(f"{run} holds forks, which cannot be forked again. Fork their parents at another call.")
    if "forks" in read_manifest(run).fields:
        raise ConfigError("The task records a table named 'forks', which a run of forks needs itself. Rename it.")
    return plan


def _inherited_settings(parent: StoredSettings) -> dict[str, Any]:
    operation = {key: value for key, value in parent.operation.items() if key in _INHERITED}
    stored = StoredSettings(operation, parent.shared_apis, parent.own_apis, parent.sources, twins=parent.twins)
    inherited: dict[str, Any] = msgspec.to_builtins(stored)
    return inherited


def _add(project: Project, parent: Project, cells: Sequence[Cell]) -> None:
    """Put the cells into the plan, with copies of the inputs that they need."""
    new = {cell.forked.arm: cell.forked for cell in cells if cell.forked}
    for old in (cell.forked for cell in project.plan.cells.values() if cell.forked):
        if old.parent_started_at != new[arms.CONTROL].parent_started_at:
            raise ConfigError(f"{project.folder} holds forks of another run, {old.parent_run}. Give another `out`.")
        if old.change != new.get(old.arm, old).change:
            raise ConfigError(f"{project.folder} measures another change, {old.change:.200}. Give another `out`.")
        old.parent_run = new[arms.CONTROL].parent_run
    project.refuse_other_versions()
    if (count := sum(picks[0][1] for cell in cells for picks in cell.picks.values())) > _MOST_FORKS:
        raise ConfigError(f"That is {count:,} forks, and the limit is {_MOST_FORKS:,}. Narrow --where or --samples.")
    for spec in map(spec_of, cells):
        listed = (digest for listing in spec.files.values() for digest in listing.values())
        project.blobs.take(parent.blobs, filter(None, [spec.inputs, spec.cases, *listed]))
    project.add_cells(cells)
    project.settings.check_named_models(())


def _announce(found: ForkPoints, samples: int, arm_count: int) -> None:
    each = samples * arm_count
    cost = "an unknown price" if found.cost_usd is None else dollars(each * found.cost_usd)
    say(
        f"{plural(each * len(found), 'fork')} of {plural(found.parents, 'parent')}. If they go on as their parents "
        f"did, they take {plural(each * found.calls, 'call')} in all, for {cost}."
    )
