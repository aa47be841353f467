"""This module makes the cells of a fork's arms from those of the parents."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from episweep.errors import ConfigError, unknown
from episweep.runtime.inheritance import started_at
from episweep.storage import places
from episweep.storage.plan import Cell, Forked
from episweep.sweep import typed
from episweep.sweep.blobs import fingerprint
from episweep.sweep.cells import ModelSpec, spec_of
from episweep.sweep.expand import model_spec
from episweep.sweep.project import Project

CONTROL, CHANGED = "control", "changed"
# The settings that an arm may change from its call on.
SECTIONS = ("model", "roles", "sampling", "models")


@dataclass(frozen=True)
class Change:
    """This holds what sets the changed arm apart: a `reply` in the place of the model's, and `settings` as a tree."""

    reply: str | None
    settings: Mapping[str, Any]

    def __bool__(self) -> bool:
        return self.reply is not None or bool(self.settings)

    def __str__(self) -> str:
        parts = typed.plain(self.settings) | ({} if self.reply is None else {"reply": self.reply})
        return msgspec.json.encode(parts, order="sorted").decode()


class Arms:
    """This makes the cells for one parent run and one change. `roles` are those that have made calls in that run."""

    def __init__(self, parent: Project, run: Path, change: Change, roles: Collection[str]) -> None:
        self._parent, self._run, self._change, self._roles = parent, run, change, roles
        self._given = {role: typed.convert(name, str, f"roles.{role}") for role, name in self._section("roles").items()}
        for role in self._given.keys() - roles:
            raise unknown("role that made a call in the parent run:", role, roles)
        configs = (launch.config for launch in parent.plan.launches)
        self._named_roles = {role for config in configs for role in _roles_in(config)}
        self._known = {name: each for cell in parent.plan.cells.values() for name, each in spec_of(cell).models.items()}

    def _section(self, name: str) -> Mapping[str, Any]:
        return self._change.settings.get(name) or {}

    def cells(self, points: Mapping[str, Sequence[str]], samples: int) -> list[Cell]:
        """A cell for each arm of each of the parents' cells."""
        made, changes_models = [], False
        for id, own in points.items():
            cell = self._parent.plan.cells[id]
            picks = dict.fromkeys(own, ((0, samples),))
            made.append(replace(self._arm(cell, cell, CONTROL), picks=picks))
            if self._change:
                changed = self._with_other_models(cell)
                changes_models |= _players(changed, self._roles) != _players(cell, self._roles)
                made.append(replace(self._arm(cell, changed, CHANGED), picks=picks))
        played = {name for cell in made for name in cell.sampling}
        for name in self._section("models").keys() - played:
            raise unknown("model in `models`:", name, played)
        if self._change.settings and not changes_models:
            raise ConfigError(
                "The parents already have these models and this sampling, so both arms would be the same. "
                "`model` leaves judges and roles that the parent run named alone; change those with roles.NAME=MODEL."
            )
        return made

    def _arm(self, parent: Cell, played: Cell, arm: str) -> Cell:
        began, is_changed = started_at(self._parent.plan), arm == CHANGED
        change, reply = (str(self._change), self._change.reply) if is_changed else ("", None)
        models = parent.model, parent.roles, parent.sampling
        forked = Forked(places.name_of(self._run), began, parent.setup, arm, change, reply, *models)
        setup = fingerprint([began, parent.setup, arm, forked.change])
        spec = played.spec | {"version": self._parent.tasks[parent.task].version, "groups": []}
        fresh = Cell(fingerprint([setup, parent.id]), setup, parent.task, "", {}, parent.params, {}, None, spec)
        return replace(fresh, model=played.model, roles=played.roles, sampling=played.sampling, forked=forked)

    def _with_other_models(self, cell: Cell) -> Cell:
        """`model` replaces the cell's model, also in the roles that a design gave it."""
        spec, task = spec_of(cell), self._parent.tasks[cell.task]
        model = typed.convert(self._change.settings.get("model", cell.model), str, "model")
        fixed = {*self._named_roles, *task.judges}
        roles = {role: cell.model for role in task.judges if model != cell.model} | cell.roles
        roles = {role: model if name == cell.model and role not in fixed else name for role, name in roles.items()}
        roles |= self._given
        before = {name: cell.roles.get(role, cell.model) for role, name in roles.items()} | {model: cell.model}
        spec.models = {name: self._model(name, spec.models, spec.models[was]) for name, was in before.items()}
        sampling = {name: each.sampling for name, each in spec.models.items()}
        roles = dict(sorted(roles.items()))
        return replace(cell, model=model, roles=roles, sampling=sampling, spec=msgspec.to_builtins(spec))

    def _model(self, name: str, own: Mapping[str, ModelSpec], replaced: ModelSpec) -> ModelSpec:
        """A model that is new to the cell takes over the sampling of the one that it replaces."""
        entry, known = self._section("models").get(name, {}), own.get(name) or self._known.get(name)
        if known and typed.plain(entry.get("id", known.id)) != known.id:
            raise ConfigError(f"The parent run has '{name}' as {known.id}. Give the other model a name of its own.")
        shared = typed.merged(own.get(name, replaced).sampling, self._section("sampling"))
        return model_spec(name, {"id": known.id if known else name, **entry}, shared)


def _players(cell: Cell, roles: Iterable[str]) -> list[object]:
    """Who plays each of the roles, and how."""
    return [(name, cell.sampling[name]) for name in (cell.roles.get(role, cell.model) for role in roles)]


def _roles_in(config: Mapping[str, Any]) -> set[str]:
    swept = (key.removeprefix("roles.") for grid in config.get("sweep", ()) for key in grid if key.startswith("roles."))
    return {*(config.get("roles") or ()), *swept}
