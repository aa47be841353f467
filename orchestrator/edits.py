"""This module decides whether a run may go on after its task was edited, by replaying the recorded episodes.

If one goes otherwise, the run would mix the results of two tasks. The user then gets the first difference, and each way
on with its command and its cost.
"""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from episweep import terminal
from episweep.errors import ConfigError
from episweep.reports.values import dollars, plural
from episweep.results.tables import connect_record
from episweep.runtime import dry, scores
from episweep.runtime.dry import Replayable, Replayed
from episweep.runtime.history import History
from episweep.runtime.remaining import divide
from episweep.storage.folder import is_run
from episweep.storage.manifest import Manifest, read_manifest
from episweep.storage.records import Ended
from episweep.sweep.edited_code import EditedCode
from episweep.sweep.layers import Setting
from episweep.sweep.project import Project
from episweep.terminal import say
from episweep.worker import differences
from episweep.worker.dry import Halt

_RECORDED = ("ok", "final", "raised", "failed", "begun")
# An episode that failed for another cause is played again, so its outcome is no result yet.
_RESULTS = (None, "refusal", "context_overflow", "unscorable")


class Effect(Enum):
    """What an edit does to one episode, the gravest first."""

    REQUESTS = "would send other requests"
    ERROR = "would fail"
    SKIPPED = "may differ in work that a replay skips"
    SCORES = "would get other scores"


@dataclass
class _Bill:
    """This sums recorded calls, at what they cost when they were bought."""

    calls: int = 0
    usd: float | None = 0.0

    def add(self, calls: int, usd: float | None) -> None:
        self.calls += calls
        self.usd = None if usd is None or self.usd is None else self.usd + usd

    def __str__(self) -> str:
        if not self.calls:
            return "no call, $0"
        return f"about {plural(self.calls, 'call')}, {'at an unknown price' if self.usd is None else dollars(self.usd)}"


@dataclass
class _EditFindings:
    """This holds what an edit does to all episodes. `first` has an episode and its difference for each effect."""

    episodes: int = 0
    counts: Counter[Effect] = field(default_factory=Counter)
    first: dict[Effect, tuple[str, str]] = field(default_factory=dict)
    afresh: _Bill = field(default_factory=_Bill)
    with_reuse: _Bill = field(default_factory=_Bill)

    @property
    def effects(self) -> list[Effect]:
        return [effect for effect in Effect if effect in self.counts]

    def add(self, replayed: Replayed, found: tuple[Effect, str] | None) -> None:
        self.episodes += 1
        self.afresh.add(len(replies := replayed.replies), dry.cost_of(replies))
        if found:
            self.counts[found[0]] += 1
            self.first.setdefault(found[0], (replayed.source.episode, found[1]))
        if found and found[0] is Effect.REQUESTS:
            # A request that comes after all recorded ones is priced as the last of them.
            again = [row for row in replies if row.key in replayed.episode.unused] or replies[-1:]
            self.with_reuse.add(max(len(again), 1), dry.cost_of(again))


def check(project: Project, folder: Path, command: Sequence[str] | None) -> None:
    """Take the tasks' present code as the run's own, or refuse. `command` is what the user typed, if it is one."""
    for name, files, edited in () if project.operation.accept_changes else project.code.edits():
        found, news = _replay(project, folder, name, edited), f"The task '{name}' was edited since this run began"
        if found.counts:
            ways = _Ways(project, name, folder, command)
            raise ConfigError("\n".join([*_findings(f"{news} ({', '.join(files)}).", found), "", *ways.of(found)]))
        if found.episodes:
            say(f"{news}. A replay of {plural(found.episodes, 'episode')} shows no difference, so the run goes on.")
    project.code.accept(is_forced=project.operation.accept_changes)


def doubt(project: Project, folder: Path) -> str | None:
    """A sentence on what an edit may have changed in work that a replay skips, if there is any such."""
    for name, _, edited in project.code.edits():
        if found := _replay(project, folder, name, edited).first.get(Effect.SKIPPED):
            return found[1]
    return None


def typed_command(name: str, settings: Sequence[Setting]) -> list[str] | None:
    """The command that gave these settings, or None if a program did."""
    words = [each for each in settings if each != {}]
    if not (terminal.is_command and all(isinstance(each, str) for each in words)):
        return None
    return ["episweep", name, *map(str, words)]


def _replay(project: Project, folder: Path, task: str, edited: EditedCode) -> _EditFindings:
    found, version = _EditFindings(), project.tasks[task].version
    cells = [cell for cell in project.plan.cells.values() if (cell.task, cell.spec["version"]) == (task, version)]
    if not (cells and is_run(folder)):
        return found
    manifest = read_manifest(folder)
    # The report already says that episodes from before an accepted edit are of other code.
    since = max(project.stored.edited.get(task, []), default=0.0)
    with closing(History(folder)) as history, closing(connect_record(folder)) as db:
        works = divide(project.plan, cells, history, _RECORDED)
        sources = sorted(
            (Replayable(w.cell, w.cell.episode_id(case, seed)) for w in works for (seed, _, case), _ in w.again),
            key=lambda source: source.episode,
        )
        for chunk in dry.replay(project, history, sources):
            stored = scores.read(db, manifest, [each.source.episode for each in chunk])
            for each in chunk:
                was = stored.get(each.source.episode)
                if not (was and (was.at < since or was.cause == "diverged")):
                    result = was if was and was.cause in _RESULTS else None
                    found.add(each, _effect(each, result, _unseen(each, edited), manifest))
    return found


def _effect(
    replayed: Replayed, was: Ended | None, skipped: str | None, manifest: Manifest
) -> tuple[Effect, str] | None:
    """`was` is None for an episode that is yet to be finished. It only has to ask for its recorded replies again."""
    now, episode = replayed.ended, replayed.episode
    if episode.halt and (was or episode.is_cut_short):
        effect = Effect.REQUESTS if episode.halt is Halt.REQUEST else Effect.SKIPPED
        return effect, differences.without_advice(now.error or "")
    if now.cause == "exception" and (was or episode.is_cut_short):
        return Effect.ERROR, f"It now raises {now.error}"
    if episode.is_cut_short and not was:
        return Effect.REQUESTS, "It now ends before it has made all its recorded calls."
    if skipped:
        return Effect.SKIPPED, skipped
    if was and (change := next(scores.changes(was, now, manifest), None)):
        return Effect.SCORES, change
    return (Effect.SCORES, "It now ends before it has made all its recorded calls.") if episode.is_cut_short else None


def _unseen(replayed: Replayed, edited: EditedCode) -> str | None:
    """What the edit may have changed without the replay showing it."""
    episode, recorded = replayed.episode, {row.step.name for row in replayed.record.values() if row.step}
    if episode.other_baseline:
        return f"{episode.other_baseline} would now say something else."
    for name, function, is_tool in episode.skipped:
        if name in recorded and not (edited.keeps_tool if is_tool else edited.keeps_step)(function):
            return f"The edit may have changed what '{name}' does, whose recorded result a replay takes on trust."
    if (episode.has_timers or recorded) and not edited.keeps_time_limits:
        return "The edit may have changed a time limit, and a replay takes from the record whether that ran out."
    return None


def _findings(news: str, found: _EditFindings) -> Iterator[str]:
    counts = ", ".join(f"{found.counts[effect]:,} {effect.value}" for effect in found.effects)
    yield f"{news} Of {plural(found.episodes, 'recorded episode')}, {counts}."
    episode, difference = found.first[found.effects[0]]
    yield f"The first is {episode}. {difference}"


class _Ways:
    """This writes the ways on after an edit."""

    def __init__(self, project: Project, task: str, folder: Path, command: Sequence[str] | None) -> None:
        self._project, self._source, self._folder, self._command = project, project.sources[task], folder, command

    def of(self, found: _EditFindings) -> Iterator[str]:
        yield "The ways on, each with what it buys for these episodes:"
        effects, run = set(found.counts), str(self._folder)
        if self._source.file:
            yield from self._way(
                "Look at that episode's replay, in which breakpoint() works: no call, $0.",
                shlex.join(["episweep", "rescore", run, "--dry-run", found.first[found.effects[0]][0]]),
            )
        if effects == {Effect.SCORES} and self._source.file:
            rescore = shlex.join(["episweep", "rescore", run])
            yield from self._way("Replace their scores, and then go on: no call, $0.", rescore)
        if not self._project.plan.has_forks:
            yield from self._new_version(found)
        mix = (
            "If that work is the same, go on" if effects == {Effect.SKIPPED} else "Go on, and mix old results with new"
        )
        unfinished = ", except where an unfinished one differs" * (Effect.REQUESTS in effects)
        yield from self._way(f"{mix}: no call, $0{unfinished}.", self._with("accept_changes=true"))

    def _new_version(self, found: _EditFindings) -> Iterator[str]:
        cells = (cell for cell in self._project.plan.cells.values() if cell.task == self._source.name)
        raised = f"Write @task(version={max(cell.spec['version'] for cell in cells) + 1})"
        unless = ", unless that work gives other results" * (Effect.SKIPPED in found.counts)
        reuse = self._with("reuse=true") if self._project.operation.reuse is False else self._with()
        yield from self._way(f"{raised}, and reuse each reply that still fits: {found.with_reuse}{unless}.", reuse)
        afresh = self._with() if self._project.operation.reuse is False else self._with("reuse=false")
        yield from self._way(f"{raised}, and play them afresh: {found.afresh}.", afresh)

    def _with(self, *settings: str) -> str:
        if self._command:
            return shlex.join([*self._command, *settings])
        return "Run your program again" + "".join(f", with the setting '{each}'" for each in settings) + "."

    def _way(self, text: str, command: str) -> list[str]:
        return [f"- {text}", f"    {command}"]
