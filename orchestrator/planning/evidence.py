"""This module chooses, for each cell, the best that is known about its episodes."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from episweep.episode_usage import EpisodeUsage, RoleUsage
from episweep.planning.samples import earlier
from episweep.rehearsal import REPLY_TOKENS, cap_of, latency_of, rehearse, thinks
from episweep.storage.plan import Cell, Plan
from episweep.sweep.cells import spec_of
from episweep.sweep.project import Project
from episweep.worker import scripted

OWN = "own episodes"
BASES = {
    OWN: "ended episodes of the same cells, at today's prices",
    "other models": "ended episodes of other models in the same settings, which may talk for longer or shorter",
    "rehearsal": "a rehearsal of the task with placeholder replies of {} and of {} tokens".format(*REPLY_TOKENS),
    "other cells": "the task's episodes or rehearsals in other settings",
    "guess": "a guess of 2 to 50 calls an episode, as the task has steps or tools, or fails on placeholder replies",
}
_CPU_FOR_REHEARSALS = 1.5
_MOST_STAND_INS = 8
_MOST_OF_EACH = 50


@dataclass(frozen=True, eq=False)
class Evidence:
    """This holds the `groups` of episodes that stand in for a cell's in an estimate.

    Unless they are its own, factors `below` and `above` widen them.
    """

    basis: str
    groups: Sequence[Sequence[EpisodeUsage]]
    below: float = 1.0
    above: float = 1.0


class _StandIns:
    """This gathers groups of episodes that can stand in for others, and picks a few of them."""

    def __init__(self) -> None:
        self.groups: list[list[EpisodeUsage]] = []
        self._picked: list[list[EpisodeUsage]] | None = None

    def add(self, *groups: list[EpisodeUsage]) -> None:
        self.groups += groups
        self._picked = None

    def some(self) -> list[list[EpisodeUsage]]:
        """Give the lightest, the heaviest and a few between. Thousands of cells may ask, so rank only once."""
        if self._picked is None:
            ranked = sorted(self.groups, key=_mean_input)
            self._picked = ranked[:: len(ranked) // _MOST_STAND_INS + 1] + ranked[-1:]
        return self._picked


@dataclass
class _TaskEvidence:
    """This holds what one task has shown. `real` episodes are those that no scripted model played."""

    real_by_settings: dict[str, _StandIns] = field(default_factory=lambda: defaultdict(_StandIns))
    by_settings: dict[str, _StandIns] = field(default_factory=lambda: defaultdict(_StandIns))
    real: _StandIns = field(default_factory=_StandIns)
    rehearsed: _StandIns = field(default_factory=_StandIns)
    is_rehearsable: bool = True


class EvidenceFinder:
    """This finds the best evidence for each cell, in earlier episodes or by a rehearsal.

    `runs` are the folders, with their plans, whose episodes count. Equal cells get the same `Evidence` object.
    """

    def __init__(self, project: Project, runs: Mapping[Path, Plan]) -> None:
        self._project = project
        self._own: dict[str, list[EpisodeUsage]] = {}
        self._known: dict[str, _TaskEvidence] = defaultdict(_TaskEvidence)
        self._made: dict[Hashable, Evidence] = {}
        self._cpu_left = _CPU_FOR_REHEARSALS
        for folder, plan in runs.items():
            cells = {cell.setup: cell for cell in plan.cells.values() if cell.task in project.tasks}
            for setup, samples in (earlier(folder, list(cells)) if cells else {}).items():
                if len(samples) > len(self._own.get(setup, ())):
                    self._own[setup] = samples
                cell, known = cells[setup], self._known[cells[setup].task]
                known.by_settings[_settings(cell)].add(samples := samples[:_MOST_OF_EACH])
                if not _is_scripted(cell):
                    known.real_by_settings[_settings(cell)].add(samples)
                    known.real.add(samples)

    def of(self, cell: Cell, twins: Sequence[str] = ()) -> Evidence:
        """Episodes of the set-ups that are its `twins` count as the cell's own."""
        for setup in (cell.setup, *twins):
            if setup in self._own:
                return Evidence(OWN, [self._own[setup]])
        model_specs = spec_of(cell).models
        caps = [
            (
                role,
                model_specs[name]
                if model_specs[name].id.startswith(scripted.PREFIX)
                else cap_of(model_specs[name].sampling),
            )
            for role, name in [("", cell.model), *cell.roles.items()]
        ]
        caps += [(name, None) for name, model_spec in model_specs.items() if thinks(self._project, name, model_spec)]
        if (key := (cell.task, _settings(cell), cell.cases, repr(caps))) not in self._made:
            self._made[key] = self._stand_in(cell, self._known[cell.task])
        return self._made[key]

    def _stand_in(self, cell: Cell, known: _TaskEvidence) -> Evidence:
        if alike := known.real_by_settings[_settings(cell)].some():
            return self._shared("other models", alike, 3, 3)
        # Dry runs and other settings show how soon episodes can end, which placeholders never make them do.
        others = known.by_settings[_settings(cell)].some() + known.real.some()
        if known.is_rehearsable and (self._cpu_left > 0 or not known.rehearsed.groups):
            began = time.process_time()
            groups = rehearse(self._project, cell)
            self._cpu_left -= time.process_time() - began
            known.rehearsed.add(*groups)
            if groups:
                return Evidence("rehearsal", groups + others, 3, 2)
            known.is_rehearsable = False
        if groups := others + known.rehearsed.some():
            return self._shared("other cells", groups, 3, 10)
        return Evidence("guess", [[_guess(cell, 2, 150, REPLY_TOKENS[0])], [_guess(cell, 50, 4000, REPLY_TOKENS[1])]])

    def _shared(self, basis: str, groups: list[list[EpisodeUsage]], below: float, above: float) -> Evidence:
        """Give one object for the same stand-ins, so that the estimate prices them only once."""
        return self._made.setdefault((basis, *map(id, groups)), Evidence(basis, groups, below, above))


def _mean_input(group: Sequence[EpisodeUsage]) -> float:
    return sum(use.input or 0 for each in group for use in each.uses) / len(group)


def _guess(cell: Cell, calls: int, input_tokens: int, output_tokens: int) -> EpisodeUsage:
    roles = ["", *cell.roles] if spec_of(cell).has_model else list(cell.roles)
    each, uses = max(1, calls // len(roles)), []
    for role in roles:
        output = min(output_tokens, cap_of(cell.sampling[cell.roles.get(role, cell.model)]) or output_tokens)
        uses.append(RoleUsage(role, each, each * input_tokens, each * output, each * latency_of(output)))
    return EpisodeUsage(0, None, uses, sum(use.latency for use in uses), each * len(roles))


def _settings(cell: Cell) -> str:
    return repr((cell.spec["content"], cell.spec["inputs"]))


def _is_scripted(cell: Cell) -> bool:
    return spec_of(cell).models[cell.model].id.startswith(scripted.PREFIX)
