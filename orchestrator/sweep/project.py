"""This module joins a run's stored plan with what a command adds to it. Nothing here writes to the run."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from episweep.errors import ConfigError
from episweep.storage import ids, seeds
from episweep.storage.plan import SUPERSEDED, Cell, Plan
from episweep.sweep import key_order
from episweep.sweep.blobs import Blobs, fingerprint
from episweep.sweep.cells import Cases, CellMaker, ModelSpec
from episweep.sweep.operation import OperationalSettings
from episweep.sweep.schema import Api, Operation
from episweep.sweep.stored import settings_of
from episweep.sweep.task_code import TaskCode
from episweep.terminal import say
from episweep.warning import Warnings


class Project:
    """This is a command's working copy of a run: its cells, its tasks' `code` and its operational `settings`.

    `given` has the operational settings that the command names.
    """

    def __init__(self, plan: Plan, folder: Path | None, given: Mapping[str, Any]) -> None:
        self.plan, self.folder = plan, folder
        self.blobs = Blobs(folder)
        self.warnings = Warnings()
        self.stored = settings_of(plan)
        self.settings = OperationalSettings(self.stored, self.warnings, given)
        self.code = TaskCode(self.stored, self.blobs)
        self.tasks, self.sources = self.code.tasks, self.code.sources
        # Cells that stay dropped even if this command names them.
        self.dropped: set[str] = set()
        self.brought_back: set[str] = set()
        self._cases: dict[str, Cases] = {}

    @property
    def operation(self) -> Operation:
        return self.settings.operation

    def api(self, model: str) -> Api:
        return self.settings.api(model)

    def drop(self, ids: Iterable[str]) -> None:
        """These cells were dropped after this command began, so asking for them is no wish to have them back."""
        self.dropped |= set(ids)
        for id in self.dropped & self.plan.cells.keys():
            self.plan.cells[id].dropped = True

    def keep_dropped(self) -> None:
        """This command only goes on with what was asked before, so it brings no cell back."""
        self.drop([cell.id for cell in self.plan.cells.values() if cell.dropped])

    def load_stored_tasks(self, trusts_copy: bool = False) -> None:
        names = (cell.task for cell in self.plan.cells.values() if cell.id not in self.dropped)
        self.code.load_stored(names, trusts_copy)

    def refuse_if_forks(self) -> None:
        if self.plan.has_forks:
            raise ConfigError(f"{self.folder} holds forks, and a sweep needs a run of its own. Give another `out`.")

    def refuse_other_versions(self) -> None:
        """Forks repeat their parents' requests, so they cannot be made anew for another version of their task."""
        for cell in self.plan.cells.values():
            if cell.forked and cell.task in self.tasks and cell.spec["version"] != self.tasks[cell.task].version:
                raise ConfigError(
                    f"These forks are of '{cell.task}' at version {cell.spec['version']}, which is now at version "
                    f"{self.tasks[cell.task].version}. Restore that version, or fork into a new `out`."
                )

    def name_twins(self, model_specs: Mapping[str, ModelSpec]) -> None:
        """Two entries of `models` that differ only in `api` are two models: one name on two servers, say."""
        alike, twins = defaultdict(list), set(self.stored.twins)
        for name in sorted(model_specs, key=lambda name: (name not in self.stored.shared_apis, name)):
            if name not in twins:
                alike[fingerprint([model_specs[name].id, model_specs[name].sampling])].append(name)
        self.stored.twins += [name for names in alike.values() for name in names[1:]]
        for name in model_specs.keys() & self.stored.twins:
            model_specs[name].twin = name

    def add_cells(self, cells: Iterable[Cell]) -> None:
        """Add cells to the plan, and give their models this command's `api` settings."""
        models: set[str] = set()
        for cell in cells:
            old = self.plan.cells.get(cell.id, cell)
            if old is not cell and (reordered := key_order.warnings(old, cell, is_stored=True)):
                # The cell keeps its order, or its episodes would mix two prompts.
                cell.params, cell.sampling, cell.spec = old.params, old.sampling, old.spec
                for warning in reordered:
                    self.warnings.add(warning)
            picks = {case: seeds.union(old.picks.get(case, ()), each) for case, each in cell.picks.items()}
            self.plan.cells[cell.id] = merged = msgspec.structs.replace(cell, picks=old.picks | picks, stopped=None)
            merged.dropped = cell.id in self.dropped
            if old.dropped and not merged.dropped:
                self.brought_back.add(cell.id)
            if cell.seeds:
                merged.seeds, merged.spare = seeds.union(old.seeds, old.spare, cell.seeds, cell.spare), ()
            else:
                merged.seeds, merged.spare = old.seeds, old.spare
                # Single episodes do not reopen the decision that left those seeds unplayed.
                merged.stopped = old.stopped if old.spare else None
            models |= cell.sampling.keys()
        self.settings.apply_to(models)
        self.plan.settings = msgspec.to_builtins(self.stored)

    def stored_cells(self, but: Container[str] = ()) -> list[Cell]:
        """The run's cells, `but` those with these ids. One made for another version of its task is made anew."""
        maker, current = CellMaker(self.plan, self.blobs, None), []
        renewed: dict[str, int] = {}
        for cell in [cell for cell in self.plan.cells.values() if cell.id not in but and not cell.dropped]:
            if cell.spec["version"] != (task := self.tasks[cell.task]).version:
                if cell.stopped == SUPERSEDED:
                    continue
                renewed[cell.task] = task.version
                cell.stopped = SUPERSEDED
                cell = maker.renewed(task, cell, with_new_defaults=bool(self.sources[cell.task].builtin))
            current.append(cell)
        for name, version in renewed.items():
            how = "played again for it, and reuse their replies" if self.operation.reuse else "bought again for it"
            say(f"Warning: '{name}' is now at version {version}. Episodes of other versions are {how}.")
        self.add_cells(current)
        return [self.plan.cells[id] for id in dict.fromkeys(cell.id for cell in current)]

    def cases(self, cell: Cell) -> Cases:
        """A cell's cases by key. A fork has its parent's case, whose key begins its fork point."""
        if (digest := cell.spec["cases"]) and digest not in self._cases:
            self._cases[digest] = msgspec.json.decode(self.blobs.read(digest), type=Cases)
        cases = self._cases.get(digest, {})
        if cell.forked and cases:
            if (key := f"{cell.id} {len(cell.picks)}") not in self._cases:
                self._cases[key] = {point: cases[point[: ids.LENGTH]] for point in cell.picks}
            return self._cases[key]
        return cases
