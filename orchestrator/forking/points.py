"""This module chooses the parents of forks and the calls at which they branch off, and checks that both will do."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from episweep.authoring.report import Results
from episweep.errors import ConfigError
from episweep.reports import transcript
from episweep.reports.values import plural
from episweep.results.tables import connect
from episweep.runtime import dry, scores
from episweep.runtime.dry import Replayable, Replayed
from episweep.runtime.history import History
from episweep.storage import ids
from episweep.storage.manifest import read_manifest
from episweep.sweep.project import Project
from episweep.worker import differences
from episweep.worker.protocol import Recorded
from episweep.worker.replay import sort_record

At = int | Literal["all"]
_SHARED_ID = (
    "The task reads episode.id, which all forks of one parent share. If it names a file or anything else outside the "
    "episode by that, forks that run at once will get in each other's way: give concurrency=1."
)


@dataclass
class ForkPoints:
    """This holds the fork points `by_cell` of the parents, and what one fork from each would buy if it went alike.

    `agents` made the calls at those points.
    """

    by_cell: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    parents: int = 0
    calls: int = 0
    cost_usd: float | None = 0.0
    agents: set[str] = field(default_factory=set)
    warnings: dict[str, None] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.by_cell.values()))


class _NoSuchCall(ConfigError):
    """A parent has no call with that number."""


def parents(parent: Project, run: Path, episode: str | None, where: str | None) -> list[Replayable]:
    """One episode, or those that meet a condition, or all that were scored. Only one can be of an older version."""
    import duckdb

    if episode and where:
        raise ConfigError("Name one episode or give --where, not both.")
    with closing(connect(run)) as db:
        if episode:
            query = "SELECT episode_id, cell_id FROM episodes WHERE episode_id = ?"
            if not (rows := db.execute(query, [id := transcript.find(Results(db), episode)]).fetchall()):
                raise ConfigError(f"Episode {id} has not ended. Finish it first, with: episweep resume {run}")
            return [Replayable(parent.plan.cells[cell], id) for id, cell in rows]
        try:
            chosen = db.view("episodes").filter(where or "status = 'ok'")
            rows = chosen.select("episode_id", "cell_id").order("episode_id").fetchall()
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f'--where is a condition on `episodes`, such as "metrics.won = 0". {cause}') from error
    found = [Replayable(parent.plan.cells[cell], id) for id, cell in rows]
    found = [each for each in found if not each.cell.dropped]
    if not found:
        raise ConfigError(f"No episode of {run} " + (f"meets --where {where!r}." if where else "has been scored."))
    latest = {each.cell.task: each.cell.spec["version"] for each in sorted(found, key=lambda e: e.cell.spec["version"])}
    return [each for each in found if each.cell.spec["version"] == latest[each.cell.task]]


def find(parent: Project, history: History, sources: Sequence[Replayable], at: At) -> ForkPoints:
    """Replay the parents, which is free, so that no fork is paid for that could not reach its call."""
    points, lacking, retried = ForkPoints(), list[_NoSuchCall](), 0
    edited_tasks = {name for name, *_ in parent.code.edits()}
    for name in edited_tasks:
        text = f"The task '{name}' was edited since the parents were played, and the forks follow the new code."
        points.warnings[f"{text} Compare them with each other, and not with the parents' own outcomes."] = None
    edited_tasks |= {name for name, source in parent.sources.items() if source.builtin}
    for chunk in dry.replay(parent, history, sources):
        attempts = history.failed_attempts([each.source.episode for each in chunk])
        if edited := [each for each in chunk if each.source.cell.task in edited_tasks]:
            _check_scores(parent, edited)
        for replayed in chunk:
            if replayed.episode.has_read_its_id:
                points.warnings[_SHARED_ID] = None
            failed = attempts.get(replayed.source.episode, {})
            try:
                numbers = _add(points, replayed, failed, at)
            except _NoSuchCall as error:
                lacking.append(error)
            else:
                retried += any(number < max(numbers) for number in failed)
    if lacking and not points.parents:
        raise ConfigError(str(lacking[0]) + f" Nor will any other of the {len(lacking):,} do." * (len(lacking) > 1))
    if lacking:
        points.warnings[f"{len(lacking):,} of {len(sources):,} parents are left out. {lacking[0]}"] = None
    if retried and points.parents > 1:
        text = f"Failed attempts have numbers too, so in {plural(retried, 'parent')} a call's number stands for an"
        points.warnings[f"{text} earlier turn than in the others."] = None
    if at != "all" and len(points.agents) > 1:
        text = f"Call {at} is not the same agent's in every parent: {', '.join(sorted(points.agents))}."
        points.warnings[f"{text} To fork one agent's turn, narrow the parents with --where."] = None
    return points


def _check_scores(parent: Project, replays: Sequence[Replayed]) -> None:
    """The report sets the forks' metrics beside their parents', so both must be scored alike."""
    assert parent.folder
    manifest = read_manifest(parent.folder)
    with closing(connect(parent.folder)) as db:
        stored = scores.read(db, manifest, [each.source.episode for each in replays])
    for each in (each for each in replays if not each.ended.cause):
        was, now = stored[each.source.episode], each.ended
        if not was.cause and (difference := differences.of_metrics(was.metrics, now.metrics)):
            raise ConfigError(
                f"The task now scores episode {each.source.episode} otherwise. {difference} Restore the task, or "
                f"bring the parents up to date for free: episweep rescore {shlex.quote(str(parent.folder))}"
            )


def _add(points: ForkPoints, replayed: Replayed, failed: dict[int, str], at: At) -> list[int]:
    id, cell, record = replayed.source.episode, replayed.source.cell, replayed.record
    replies = [row for row in sort_record(list(record.values()))[0].values() if not row.step]
    places = {row.key: place for place, row in enumerate(replies)}
    keys = {number: row.key for number, row in record.items() if not row.step and row.key in places}
    if not keys:
        raise _NoSuchCall(f"Episode {id} has no reply, so there is no call to fork it at.")
    numbers = list(keys) if at == "all" else [at]
    if at != "all" and at not in keys:
        if failed.get(at) not in places:
            raise _NoSuchCall(f"{_why_not(id, record, failed, at)} {_nearest(list(keys), at)}")
        keys[at] = failed[at]
    needed = replies[: max(places[keys[number]] for number in numbers) + 1]
    if any(row.key in replayed.episode.unused for row in needed):
        difference = differences.without_advice(replayed.ended.error or "It now ends sooner.")
        raise ConfigError(
            f"Episode {id} does not replay as far as the fork. {difference} "
            "If the task was edited, restore it, or name a copy of the old file with task=FILE."
        )
    points.parents += 1
    for number in numbers:
        points.by_cell[cell.id].append(ids.fork_point(id, number))
        _count(points, replies[places[keys[number]] :])
    return numbers


def _count(points: ForkPoints, later: Sequence[Recorded]) -> None:
    cost, origin = dry.cost_of(later), later[0].origin
    points.calls += len(later)
    points.cost_usd = None if cost is None or points.cost_usd is None else points.cost_usd + cost
    points.agents.add(later[0].agent)
    sampling = json.loads(origin.sampling) if origin and origin.sampling else {}
    if sampling.get("seed") is not None or sampling.get("temperature") == 0:
        text = f"'{later[0].agent}' is sampled with a seed or at temperature 0, so its forks may all be the same."
        points.warnings[f"{text} An interval over them then says little."] = None


def _why_not(id: str, record: dict[int, Recorded], failed: dict[int, str], at: int) -> str:
    if at in record and (step := record[at].step):
        return f"Number {at} of episode {id} is the {step.kind} '{step.name}', and a fork begins at a model's call."
    if at in record or at in failed:
        return f"Call {at} of episode {id} has no reply that the episode used."
    return f"Episode {id} ends before call {at}."


def _nearest(numbers: Sequence[int], at: int) -> str:
    before, after = [n for n in numbers if n < at][-1:], [n for n in numbers if n > at][:1]
    if before and after:
        return f"The nearest calls are {before[0]} and {after[0]}."
    return f"Its last call is {before[0]}." if before else f"Its first call is {after[0]}."
