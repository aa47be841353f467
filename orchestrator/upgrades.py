"""This module decides what becomes of a run's episodes once an upgrade has raised a built-in study's version.

The old rules are gone, and the new ones give other ids, so going on means buying the ended episodes again. The user
did not ask for that. So finished work stands as it is, and unfinished work waits for `accept_changes=true`.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgspec

from episweep import catalog
from episweep.errors import ConfigError
from episweep.runner import Summary
from episweep.runtime.history import History, spend_of
from episweep.runtime.remaining import FAILED, UNFINISHED, divide
from episweep.runtime.routes import Routes
from episweep.storage import seeds
from episweep.storage.ids import episode_id, split
from episweep.storage.plan import SUPERSEDED, Cell
from episweep.storage.spend import stated_loss
from episweep.sweep.cells import CellMaker
from episweep.sweep.project import Project
from episweep.terminal import say

CONSENT = "accept_changes=true"


@dataclass
class UpgradeChoice:
    """This holds the `cells` to play, and the `counts` by state of the older episodes that are left as they are.

    `offers` say what it would cost to play those anew, where they are not all done.
    """

    cells: list[Cell]
    counts: Counter[str] = field(default_factory=Counter)
    offers: list[str] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return self.counts["new"] + self.counts["begun"]

    def refuse_if_nothing_goes_on(self) -> None:
        if self.pending and not self.cells:
            raise ConfigError("\n".join(self.offers))

    def complete(self, played: Summary) -> Summary:
        """The summary of the cells that were played, together with the episodes that were left."""
        for offer in self.offers:
            say(offer)
        failed = sum(self.counts[state] for state in FAILED)
        return replace(
            played,
            planned=played.planned + self.counts.total(),
            scored=played.scored + self.counts["ok"],
            failed=played.failed + failed,
            pending=played.pending + self.pending,
            stopped=played.stopped or (" ".join(self.offers) if self.pending else None),
            exit_code=max(played.exit_code, 3 if self.pending else int(failed > 0)),
        )


class Upgrade:
    """This decides, for one command, about the cells that a run holds at another version of their built-in task."""

    def __init__(self, project: Project, folder: Path) -> None:
        self._project, self._folder, self._plan = project, folder, project.plan
        self._is_accepted = project.operation.accept_changes
        versions = {name: source.version for name, source in project.sources.items() if source.builtin}
        cells = [cell for cell in self._plan.cells.values() if cell.task in versions]
        self._old = [cell for cell in cells if cell.spec["version"] != versions[cell.task]]
        self._begun_anew = {cell.task for cell in cells if cell.spec["version"] == versions[cell.task]}
        self._live = [cell for cell in self._old if cell.stopped != SUPERSEDED and not cell.dropped]
        self._maker = CellMaker(self._plan, project.blobs, None)

    def for_resume(self, overrides: Sequence[str]) -> UpgradeChoice:
        """All cells of the run. A study is played anew whole or not at all, because its report joins its tasks."""
        choice, left = UpgradeChoice([]), set[str]()
        for old in _by_study(self._live):
            with closing(History(self._folder)) as history:
                counts = self._counts(self._as_needed(old, history), history)
                if not _has_work(counts):
                    say(self._finished(old))
                elif self._is_accepted or not self._recorded(old, history).total():
                    continue
                else:
                    offer = self._offer(old, self._renewed(old), history, self._resume_command(overrides))
                    choice.offers.append(offer)
            choice.counts += counts
            left |= {cell.id for cell in old}
        choice.cells = self._project.stored_cells(but=left)
        return choice

    def for_sweep(self, asked: Sequence[Cell], is_staged: bool) -> UpgradeChoice:
        """The cells of one sweep. If it `is_staged`, it is one stage of a study's command, which `resume` runs."""
        outdated = {cell.task for cell in self._live}
        choice = UpgradeChoice([cell for cell in asked if cell.task not in outdated])
        for cells in _by_study(cell for cell in asked if cell.task in outdated):
            with closing(History(self._folder)) as history:
                counts = self._counts(self._stand_ins(cells, history), history)
                if not self._is_accepted and counts and not _has_work(counts):
                    say(self._finished(self._live_of(cells)))
                    choice.counts += counts
                elif not self._is_accepted and self._would_repeat(cells, history):
                    old = self._live_of(cells)
                    # The later stages are not known yet, but will be what they were.
                    own, cells = cells, [*cells, *self._renewed(old)] if is_staged else cells
                    command = self._resume_command(()) if is_staged else f"add {CONSENT} to this command"
                    choice.offers.append(self._offer(old, cells, history, command))
                    choice.counts += counts or self._counts(own, history)
                else:
                    self._supersede(cells)
                    choice.cells += cells
        place = {cell.id: at for at, cell in enumerate(asked)}
        choice.cells.sort(key=lambda cell: place[cell.id])
        return choice

    def for_plan(self, asked: Sequence[Cell]) -> list[Cell]:
        """The cells to count and price. Where `run` would ask first, they are those that it would then play."""
        outdated = {cell.task for cell in self._live if not self._is_accepted}
        shown = [cell for cell in asked if cell.task not in outdated]
        for cells in _by_study(cell for cell in asked if cell.task in outdated):
            with closing(History(self._folder)) as history:
                stand_ins, old = self._stand_ins(cells, history), self._live_of(cells)
                if stand_ins and not _has_work(self._counts(stand_ins, history)):
                    self._project.warnings.add(self._finished(old))
                    cells = stand_ins
                elif self._would_repeat(cells, history):
                    self._project.warnings.add(f"{self._news(old)} `run` plays this sweep anew only with {CONSENT}.")
            shown += cells
        return shown

    def for_trials(self, cells: Sequence[Cell], ids: Sequence[str], is_staged: bool) -> tuple[list[Cell], list[str]]:
        """The cells to play and the ids to read, for single episodes. One that ended at an older version is read."""
        if not (pairs := self._earlier(cells)) and not self._live_of(cells):
            return list(cells), list(ids)
        with closing(History(self._folder)) as history:
            moved, rest = _ended_before(cells, pairs, history)
            old = self._live_of(rest)
            if self._recorded(old, history).total() and not (self._is_accepted or rest[0].task in self._begun_anew):
                command = self._resume_command(()) if is_staged else f"open the session with {CONSENT}"
                cost = self._cost(rest, history)
                raise ConfigError(
                    f"{self._news(old)} Its ended episodes are kept, but the next ones would follow other rules, "
                    f"starting with {cost}. To go on all the same: {command}"
                )
        if old:
            self._project.warnings.add(f"{self._news(old)} Its later episodes follow other rules than the earlier.")
        for cell in (cell for cell in old if not cell.seeds):
            cell.stopped = SUPERSEDED
        return rest, [moved.get(id, id) for id in ids]

    def earlier_ids(self, cells: Sequence[Cell], ids: Sequence[str]) -> list[str]:
        """The ids under which the run first planned these episodes."""
        pairs = self._earlier(cells)
        stems = {
            cell.stem(case): pairs[cell.id].stem(case) for cell in cells if cell.id in pairs for case in cell.picks
        }
        return [episode_id(stems.get(stem, stem), seed) for stem, seed in map(split, ids)]

    def note_rescoring(self, scored: int, left: int) -> None:
        """`task_version` cannot change, so the run must say by other means which rules gave its scores."""
        for old in _by_study(cell for cell in self._old if cell.task not in self._begun_anew) if scored else ():
            mix = " Episodes that no longer match keep their old scores, so a cell can mix the two." if left else ""
            self._project.warnings.add(f"{self._news(old)} `rescore` has scored those episodes by the new rules.{mix}")

    def _live_of(self, cells: Sequence[Cell]) -> list[Cell]:
        tasks = {cell.task for cell in cells}
        return [cell for cell in self._live if cell.task in tasks]

    def _renewed(self, old: Sequence[Cell]) -> list[Cell]:
        return [self._maker.renewed(self._project.tasks[cell.task], cell, with_new_defaults=True) for cell in old]

    @cached_property
    def _predecessors(self) -> dict[str, Cell]:
        """For a cell's id at the present version, the run's cell with the same settings at the latest older one."""
        old = sorted(self._old, key=lambda cell: cell.spec["version"])
        return {new.id: cell for new, cell in zip(self._renewed(old), old, strict=True)}

    def _earlier(self, cells: Sequence[Cell]) -> dict[str, Cell]:
        return {cell.id: self._predecessors[cell.id] for cell in cells if cell.id in self._predecessors}

    def _stand_ins(self, cells: Sequence[Cell], history: History) -> list[Cell]:
        """The older cells that answer for all of these, with the seeds that are asked for; or none."""
        pairs = self._earlier(cells)
        if len(pairs) < len(cells) or any(cell.task in self._begun_anew for cell in cells):
            return []
        found = []
        for cell, needed in zip(cells, self._as_needed([pairs[cell.id] for cell in cells], history), strict=True):
            chosen = seeds.minus(cell.seeds, needed.spare) if self._project.operation.precision.metric else cell.seeds
            found.append(msgspec.structs.replace(needed, seeds=chosen, picks={}))
        return found

    def _as_needed(self, old: Sequence[Cell], history: History) -> list[Cell]:
        """The cells with as many seeds as their precision takes, since a run can be cut off between two rounds."""
        if not (self._project.operation.precision.metric and self._project.operation.precision.half_width):
            return list(old)
        from episweep.rounds import check_precision

        decisions = check_precision(self._project, old, self._folder, history).decisions
        return [
            msgspec.structs.replace(cell, seeds=found.taken, spare=seeds.minus(found.bound, found.taken))
            if (found := decisions.get(cell.id))
            else cell
            for cell in old
        ]

    def _would_repeat(self, cells: Sequence[Cell], history: History) -> bool:
        """Whether a model that has played the older version is to play episodes that nobody has agreed to yet.

        Equal settings would be too narrow a test: a new version may have other inputs and cases.
        """
        models = {(cell.task, cell.model) for cell in cells if not self._is_planned(cell)}
        return bool(self._recorded([cell for cell in self._live if (cell.task, cell.model) in models], history).total())

    def _is_planned(self, cell: Cell) -> bool:
        stored = self._plan.cells.get(cell.id)
        return stored is not None and not seeds.minus(cell.seeds, seeds.union(stored.seeds, stored.spare))

    def _supersede(self, cells: Sequence[Cell]) -> None:
        pairs = self._earlier(cells)
        for cell in cells:
            if (old := pairs.get(cell.id)) and not seeds.minus(old.seeds, cell.seeds):
                old.stopped = SUPERSEDED
        if not all(map(self._is_planned, cells)):
            say(f"{self._news(self._live_of(cells))} The study's report will use only episodes of the newer one.")

    def _counts(self, cells: Sequence[Cell], history: History) -> Counter[str]:
        return sum((share.counts for share in divide(self._plan, cells, history, ())), Counter[str]())

    def _recorded(self, cells: Sequence[Cell], history: History) -> Counter[str]:
        counts = self._counts(cells, history)
        del counts["new"]
        return counts

    def _news(self, old: Sequence[Cell]) -> str:
        names = ", ".join(sorted({f"'{cell.task}'" for cell in old}))
        then, now = max(cell.spec["version"] for cell in old), self._project.tasks[old[0].task].version
        return f"This run played {names} at version {then}, and this Episweep has version {now}."

    def _finished(self, old: Sequence[Cell]) -> str:
        return f"{self._news(old)} That work is finished, and stays as it is. For the new rules, use a new `out`."

    def _resume_command(self, overrides: Sequence[str]) -> str:
        return shlex.join(["episweep", "resume", str(self._folder), *overrides, CONSENT])

    def _offer(self, old: Sequence[Cell], cells: Sequence[Cell], history: History, command: str) -> str:
        recorded = self._recorded(old, history)
        return (
            f"{self._news(old)} Its {recorded.total() - recorded['begun']:,} ended episodes keep their results, but "
            f"cannot be mixed with new ones. Going on plays the work anew, from the start: "
            f"{self._cost(cells, history)}. To do that: {command}"
        )

    def _cost(self, cells: Sequence[Cell], history: History) -> str:
        """The episodes that these cells lack, priced as `plan` would from the same cells' older episodes."""
        from episweep.planning.estimate import Work, estimate
        from episweep.planning.evidence import OWN, EvidenceFinder
        from episweep.planning.ranges import exactly

        project, pairs = self._project, self._earlier(cells)
        shares = [share for share in divide(self._plan, cells, history, UNFINISHED) if share.todo]
        routes, finder = Routes().of(project, cells), EvidenceFinder(project, {self._folder: self._plan})
        works = []
        for share in shares:
            evidence = finder.of(pairs.get((cell := share.cell).id, cell))
            works.append(Work(cell, routes[cell.id], evidence, exactly(share.todo), project.cases(cell)))
        found, count = estimate(works), f"{sum(share.todo for share in shares):,} episodes"
        if found.unpriced:
            return f"{count}, at a price that is not known"
        usd, digits = found.totals["usd"], 2 if found.totals["usd"].high >= 1 else 4
        basis = "what its episodes took" if all(work.evidence.basis == OWN for work in works) else "a rough estimate"
        text = f"{count}, for ${usd.low:,.{digits}f} to ${usd.high:,.{digits}f} by {basis}"
        if (cap := project.operation.budget.usd) is not None:
            stated = stated_loss(project.plan, project.operation.budget.lost_usd)
            left = max(0, cap - spend_of(history.totals(stated), stated).counted_usd)
            text += f" (budget.usd has ${left:,.{digits}f} left)"
        return text


def _has_work(counts: Counter[str]) -> bool:
    return any(counts[state] for state in UNFINISHED)


def _by_study(cells: Iterable[Cell]) -> list[list[Cell]]:
    found, entries = defaultdict(list), catalog.entries("TASKS")
    for cell in cells:
        # An entry starts with `episweep.tasks.STUDY`.
        found[entries[cell.task][0].split(".")[2]].append(cell)
    return list(found.values())


def _ended_before(cells: Sequence[Cell], pairs: dict[str, Cell], history: History) -> tuple[dict[str, str], list[Cell]]:
    """The older ids of the picked episodes that ended at an older version only, and the cells with the other picks."""
    moved, rest = dict[str, str](), []
    for cell in cells:
        picks = dict(cell.picks)
        for case, chosen in cell.picks.items() if cell.id in pairs else ():
            stem, older = cell.stem(case), pairs[cell.id].stem(case)
            ended = seeds.union(*(history.states.get(older, {}).get(state, ()) for state in ("ok", "final")))
            ended = seeds.minus(seeds.both(chosen, ended), seeds.union(*history.states.get(stem, {}).values()))
            moved |= {episode_id(stem, seed): episode_id(older, seed) for seed in seeds.each(ended)}
            picks[case] = seeds.minus(chosen, ended)
        if picks := {case: chosen for case, chosen in picks.items() if chosen}:
            rest.append(msgspec.structs.replace(cell, picks=picks))
    return moved, rest
