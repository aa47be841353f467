"""This module keeps the scores that a rescore replaces, puts them back, and previews the rescore of one episode."""

import glob
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from episweep import edits
from episweep.authoring.report import Results
from episweep.errors import ConfigError, Stopped
from episweep.reports import transcript
from episweep.results.tables import connect_record
from episweep.runner import Runner
from episweep.runtime import dry, scores
from episweep.runtime.history import History
from episweep.storage import files, ids
from episweep.storage.manifest import Field, Manifest, read_manifest
from episweep.storage.plan import Cell
from episweep.storage.records import Began, Ended, Record
from episweep.sweep.project import Project
from episweep.sweep.sources import TaskSource
from episweep.terminal import say
from episweep.worker import differences

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_FOLDER, _FACTS = "replaced-scores", "rescore.json"
_AT_ONCE = 5000


class _BeforeRescore(Struct):
    """This holds what a run knew of its tables and its tasks' code when a rescore began."""

    at: float
    fields: dict[str, list[Field]]
    sources: dict[str, TaskSource]
    edited: dict[str, list[float]]


def cells_of(project: Project) -> list[Cell]:
    """The cells to rescore. Once a task has been played at its present version, the others keep their own scores."""
    cells = project.plan.cells.values()
    current = [cell for cell in cells if cell.spec["version"] == project.tasks[cell.task].version]
    played_anew = {cell.task for cell in current}
    return current + [cell for cell in cells if cell.task not in played_anew]


def _kept(run: Path) -> list[Path]:
    """The folders of replaced scores, oldest first. One without its facts was cut off before any score changed."""
    return sorted(path.parent for path in (run / _FOLDER).glob(f"*/{_FACTS}"))


def keep(runner: Runner) -> Path:
    """Copy the run's episodes and its tasks' tables, before a rescore replaces them."""
    import duckdb

    run, stored, earlier = runner.folder, runner.project.stored, _kept(runner.folder)
    place, manifest = run / _FOLDER / f"{int(earlier[-1].name) + 1 if earlier else 1:04}", read_manifest(run)
    try:
        place.mkdir(parents=True, exist_ok=True)
        with closing(connect_record(run)) as db:
            for table in ("episodes", *scores.own_tables(manifest)):
                db.sql(f'FROM "{table}"').write_parquet(str(path := place / f"{table}.parquet"), compression="zstd")
                files.sync(path)
        facts = _BeforeRescore(time.time(), manifest.fields, stored.sources, stored.edited)
        files.write(place / _FACTS, msgspec.json.encode(facts))
    except (OSError, duckdb.IOException) as error:
        raise Stopped(f"Cannot keep the present scores in {place}: {error}. Make room, then try again.") from error
    return place


def accept_code(runner: Runner) -> None:
    """Every stored result is now what this code gives, so further episodes can join them.

    That does not hold for work that a replay skips. If the edit may have changed that, the next command will ask.
    """
    project = runner.project
    with closing(connect_record(runner.folder)) as db:
        has_skipped = db.sql("SELECT EXISTS (FROM steps) OR EXISTS (FROM calls WHERE served_model ^@ 'scripted/')")
        is_in_doubt = has_skipped.fetchall()[0][0] and not project.operation.accept_changes
    if is_in_doubt and (doubt := edits.doubt(project, runner.folder)):
        say(f"Warning: the new scores still rest on recorded work. {doubt} `run` and `resume` will ask how to go on.")
        return
    project.code.accept()
    project.stored.edited.clear()
    runner.save()


def count_changes(run: Path, place: Path) -> int:
    """How many episodes a rescore has changed. If none, there is nothing to undo, and the copy goes."""
    if not (count := sum(1 for _ in _changed(run, place))):
        _remove(place)
    return count


def undo(runner: Runner) -> int:
    """Put back what the last rescore replaced, and give the number of those episodes."""
    run, stored, count = runner.folder, runner.project.stored, 0
    if not (kept := _kept(run)):
        raise ConfigError(f"No rescore has changed a score in {run}, so there is nothing to undo.")
    facts, changed = _facts(kept[-1]), _changed(run, kept[-1])
    with closing(History(run)) as history:
        while chunk := [each for _, each in zip(range(_AT_ONCE), changed, strict=False)]:
            tallies, records = history.recall({was.episode: 0.0 for was, _ in chunk}), list[Record]()
            for was, row in chunk:
                where = row["cell_id"], row["case_id"], row["seed"], row["worker"], was.at
                records += Began(was.episode, *where, tallies[was.episode][0], replaces=True), was
            runner.append(records)
            count += len(chunk)
    with closing(connect_record(run)) as db:
        later = db.execute("SELECT DISTINCT task FROM episodes WHERE epoch(ended_at) > ?", [facts.at]).fetchall()
    # Episodes that were played since have the newer code's scores, and the report must say so.
    stored.edited = facts.edited | {task: [*facts.edited.get(task, []), facts.at] for (task,) in later}
    stored.sources |= {name: old for name, old in facts.sources.items() if old.version == stored.sources[name].version}
    runner.save().compact_all()
    _remove(kept[-1])
    return count


def _remove(place: Path) -> None:
    (place / _FACTS).unlink()
    shutil.rmtree(place.parent if len(list(place.parent.iterdir())) == 1 else place)


def _facts(place: Path) -> _BeforeRescore:
    try:
        return files.read(place / _FACTS, _BeforeRescore)
    except files.StoreError as error:
        raise ConfigError(f"{place / _FACTS} is damaged. Restore it from a backup, or delete its folder.") from error


@contextmanager
def _opened(place: Path, manifest: Manifest) -> Iterator["DuckDBPyConnection"]:
    import duckdb

    from episweep.storage.views import new_database

    with closing(new_database()) as db:
        try:
            for table in ("episodes", *scores.own_tables(manifest)):
                db.read_parquet(glob.escape(str(place / f"{table}.parquet"))).create_view(table)
            yield db
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            raise ConfigError(f"Cannot read the scores in {place}: {error}. Restore them from a backup.") from error


def _changed(run: Path, place: Path) -> Iterator[tuple[Ended, dict[str, Any]]]:
    """The kept outcomes that differ from today's, each with its row, unless the episode has played on since."""
    manifest = read_manifest(run)
    earlier = msgspec.structs.replace(manifest, fields=_facts(place).fields)
    with _opened(place, earlier) as kept, closing(connect_record(run)) as db:
        query = "SELECT episode_id, cell_id, case_id, seed, worker, calls FROM episodes ORDER BY episode_id"
        listing = kept.sql(query).to_arrow_table()
        for rows in (batch.to_pylist() for batch in listing.to_batches(_AT_ONCE) if len(batch)):
            chosen = [row["episode_id"] for row in rows]
            then, now = scores.read(kept, earlier, chosen), scores.read(db, manifest, chosen)
            query = "SELECT episode_id, calls FROM episodes WHERE episode_id BETWEEN ? AND ?"
            calls = dict(db.execute(query, [chosen[0], chosen[-1]]).fetchall())
            for row in rows:
                id = row["episode_id"]
                if calls.get(id) == row["calls"] and any(scores.changes(then[id], now[id], manifest)):
                    yield then[id], row


def preview(project: Project, run: Path, episode: str) -> tuple[list[str], bool]:
    """Replay one episode and store nothing. Gives the lines that tell how it went, and whether it still matches."""
    manifest = read_manifest(run)
    with closing(connect_record(run)) as db, closing(History(run)) as history:
        id = transcript.find(Results(db), episode)
        was = scores.read(db, manifest, [id]).get(id)
        own = (cell for cell in project.plan.cells.values() if cell.setup == ids.setup_of(id))
        cell = next(cell for cell in own if ids.case_of(id) in (project.cases(cell) or ["", *cell.picks]))
        [[replayed]] = dry.replay(project, history, [dry.Replayable(cell, id)], runs_steps=True)
    now, count = replayed.ended, f"{len(replayed.used):,} of its {len(replayed.replies):,} recorded replies"
    lines = [f"Episode {id} asked for {count}. Nothing was stored."]
    if now.cause == "diverged":
        if not was and not replayed.episode.is_cut_short:
            return [*lines, "It is unfinished, and replays to the end of its record."], True
        return [*lines, differences.without_advice(now.error or "")], False
    if now.cause == "exception":
        return [*lines, (now.traceback or now.error or "").rstrip()], False
    changes = list(scores.changes(was or Ended(id, 0.0), now, manifest))
    return [*lines, *(changes or ["Its scores are the same."])], True
