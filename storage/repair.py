"""Rebuilds a run from the files that are sound. It deletes nothing, and only a new manifest commits its work."""

import copy
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import (
    batch_receipts,
    files,
    ids,
    lock,
    parquet,
    pieces,
    places,
    salvage,
    unlisted,
    views,
    warning_log,
)
from episweep.storage.files import DamageError
from episweep.storage.journal import sound_frames
from episweep.storage.journal_repair import UNKNOWN, EpisodeRepair, Found, SoundCall, read_episodes
from episweep.storage.manifest import (
    FORMAT,
    MANIFEST_COPY,
    Field,
    Footer,
    Manifest,
    fields_of,
    serial_of,
    table_of,
    write_manifest,
)
from episweep.storage.plan import PLAN_COPY, Plan, write_plan
from episweep.storage.records import Answered, Ended, Noted
from episweep.storage.row_choice import JOURNAL, KEY_COLUMNS, LISTED, SALVAGED, UNLISTED, RowChoice
from episweep.storage.rows import APPEND_ONLY, TIMES, Rows, outdated, with_first_times
from episweep.storage.table_writer import facts_of, write_part
from episweep.storage.verify import Findings, check_files, excess, pending_logs, published_cost

# Money that is known to be spent, but not by which episode, is booked under this id.
NO_EPISODE = ids.episode_id("0" * ids.LENGTH, 0)
_BOUGHT_AGAIN = "An unfinished episode that then goes another way buys its later replies again."


@dataclass
class Outcome:
    """What a repair found and did. `missing` has a sentence for each kind of loss."""

    findings: Findings
    place: Path
    set_aside: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


def repair(folder: Path) -> Outcome:
    with places.writing(folder):
        return _repair(folder)


def _repair(folder: Path) -> Outcome:
    held = lock.acquire(folder)
    try:
        outcome = Outcome(check_files(folder, is_live=False), unlisted.new_place(folder))
        if outcome.findings.damaged:
            _Repair(outcome).run()
        else:
            outcome.set_aside = outcome.findings.unknown
            unlisted.set_aside(folder, outcome.set_aside, outcome.place)
        return outcome
    finally:
        lock.release(held)


class _Repair:
    """Gathers the rows of every sound file, keeps one copy of each, and books what is missing."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._folder, self._damaged = outcome, outcome.findings.folder, outcome.findings.damaged
        self._old = outcome.findings.manifest or Manifest()
        self._manifest = copy.deepcopy(self._old)
        self._names = unlisted.stored_files(self._folder)
        self._logs = pending_logs(self._folder, outcome.findings.manifest)
        self._footers: dict[str, Footer | None] = {}
        self._origins: dict[str, int] = {}
        self._broken: list[str] = []
        self._schemas: dict[str, pa.Schema] = {}
        self._had_missing_calls = False
        plans = (files.read_if_sound(self._folder / name, Plan) for name in ("plan.json", PLAN_COPY))
        self._plan = max(filter(None, plans), key=lambda plan: plan.revision, default=Plan())

    def run(self) -> None:
        self._find_sound_files()
        self._start_manifest()
        rows = self._journal_rows()
        parts = rows.tables(self._plan.cells, self._manifest.fields)
        self._schemas = {table: part.schema for table, part in parts.items()}
        times = (parquet.columns(self._folder / name, TIMES) for name in self._sound("episodes"))
        parts["episodes"] = with_first_times(parts["episodes"], rows.replayed, times)
        self._salvage()
        # Scores come last, so that a repair that is cut off leaves none without its other rows.
        for table in sorted(parts, key="episodes".__eq__):
            self._origins[self._write(table, rows.row_groups(table, parts.pop(table)))] = JOURNAL
        with closing(views.new_database()) as db:
            choice = RowChoice(db)
            for name, origin in self._origins.items():
                keys = parquet.columns(self._folder / name, KEY_COLUMNS.get(table_of(name), ["episode_id"]))
                choice.add(table_of(name), name, origin, keys)
            gone = {table: outdated(table, rows.replaced, self._manifest) for table in self._schemas}
            choice.choose(gone, self._manifest.noted, self._incomplete_tables())
            kept = {table: self._keep(table, choice.dropped(table)) for table in self._schemas}
            self._manifest.files = {table: names for table, names in kept.items() if names}
            stand_ins, self._had_missing_calls = self._stand_ins(choice), any(choice.stand_in_usd())
        if stand_ins:
            self._manifest.files["calls"].append(self._write("calls", [self._calls(stand_ins)]))
        if stand_ins or any(table_of(name) in (*APPEND_ONLY, "journal") for name in [*self._damaged, *self._broken]):
            self._plan.repaired_at = time.time()
        self._commit()

    def _find_sound_files(self) -> None:
        listed = set(self._old.listed())
        self._broken = [name for name in listed if name in self._damaged]
        for name in (name for name in self._names if name.endswith(".parquet") and name not in self._broken):
            is_newer = serial_of(name) > self._old.serial
            # Older scores may have been replaced since. A call is never replaced, so any copy of it is good.
            if not (name in listed or is_newer or table_of(name) in APPEND_ONLY):
                continue
            try:
                if name not in listed:
                    parquet.check(self._folder / name)
                footer = parquet.read_footer(self._folder / name)
            except DamageError:
                self._broken += [name] * is_newer
                continue
            if not unlisted.is_foreign(footer, self._old) and _has_keys(self._folder / name, table_of(name)):
                self._footers[name], self._origins[name] = footer, LISTED if name in listed else UNLISTED

    def _sound(self, table: str) -> list[str]:
        return [name for name in self._footers if table_of(name) == table]

    def _start_manifest(self) -> None:
        """Bring the manifest up to date with what the newer files say of themselves."""
        manifest, footers = self._manifest, list(filter(None, self._footers.values()))
        logs = [serial_of(name) for name in self._names if name.endswith(".log")]
        others = [serial_of(name) for name in self._names if not name.endswith(".log")]
        manifest.format, manifest.carried, manifest.replaced = FORMAT, None, []
        manifest.serial = max([manifest.serial, *others])
        compacted = max((footer.first_journal for footer in footers), default=0)
        manifest.first_journal = max(manifest.first_journal, compacted, max(logs, default=-1) + 1)
        manifest.run_id = manifest.run_id or (footers[0].run_id if footers else os.urandom(8).hex())
        for table in {*map(table_of, [*self._footers, *self._broken])} - {*APPEND_ONLY, "journal"}:
            names = self._sound(table)
            if names and self._origins[names[-1]] == UNLISTED:
                footer, paths = self._footers[names[-1]], [self._folder / name for name in names]
                found = footer.fields if footer else salvage.infer_fields(table, paths, manifest.fields)
                manifest.fields |= copy.deepcopy(found)
            if table != "episodes" and table not in self._old.files:
                manifest.unknown_origin.add(table)
                self._declare(table)
        for name, footer in self._footers.items():
            for table in footer.tables if footer else ():
                self._declare(table)
            if footer and footer.noted:
                manifest.noted.setdefault(table_of(name), set()).update(footer.noted)

    def _declare(self, table: str) -> None:
        self._manifest.fields.setdefault(table, [Field("episode_id", "episode_id", "text")])

    def _incomplete_tables(self) -> set[str]:
        empty = (table for table in self._schemas if table in self._manifest.fields and not self._sound(table))
        is_unknown = not self._outcome.findings.manifest
        return {*map(table_of, self._broken), *(table for table in empty if is_unknown or table in self._old.files)}

    def _journal_rows(self) -> Rows:
        journals = [name for name in self._names if table_of(name) == "journal"]
        carried = [name for name in journals if name.endswith(".carry") and serial_of(name) > self._old.serial]
        current = {*self._logs, *carried, self._old.carried}
        has_gaps = any(table_of(name) == "journal" for name in self._damaged)
        # Journals that were compacted already matter only if what they became is gone.
        needs_old = has_gaps or any(table_of(name) in APPEND_ONLY for name in self._broken)
        episodes = read_episodes(self._folder, [name for name in journals if needs_old or name in current])
        stored, rows = self._stored_calls(episodes), Rows(self._manifest)
        superseded = self._superseded_logs(episodes)

        def is_current(found: Found) -> bool:
            if not isinstance(record := found.record, Ended | Noted):
                return True
            table = record.table if isinstance(record, Noted) else "episodes"
            number = serial_of(found.file) if found.file.endswith(".log") else 0
            return found.file in current and number >= superseded.get((table, record.episode), 0)

        for episode in sorted(episodes):
            records = [found.record for found in episodes.pop(episode) if is_current(found)]
            whole = EpisodeRepair(episode, stored[episode], self._plan.cells, has_gaps).whole(records)
            rows.add(episode, whole, abandoned=True)
        return rows

    def _rows_of(self, name: str, episodes: Iterable[str], columns: list[str]) -> pa.Table:
        wanted = pa.array(list(episodes), pa.string())
        chosen = pc.is_in(parquet.columns(self._folder / name, ["episode_id"])[0], wanted)
        if not pc.any(chosen).as_py():
            return pa.table({column: [] for column in columns})
        return parquet.columns(self._folder / name, columns).filter(chosen)

    def _stored_calls(self, episodes: Iterable[str]) -> dict[str, list[SoundCall]]:
        stored: dict[str, list[SoundCall]] = defaultdict(list)
        columns = ["episode_id", "number", "request_key", "started_at", "status", "latency_s", "reply"]
        for name in self._sound("calls"):
            rows = self._rows_of(name, episodes, columns)
            for row in rows.set_column(3, "started_at", rows["started_at"].cast(pa.int64())).to_pylist():
                stored[row.pop("episode_id")].append(SoundCall(**row))
        return stored

    def _superseded_logs(self, episodes: Iterable[str]) -> dict[tuple[str, str], int]:
        """By table and id, the number of the first journal that is newer than the stored rows.

        It covers only files that were made from a journal that is gone. Any other file holds nothing newer.
        """
        end = serial_of(self._logs[-1]) + 1 if self._logs else self._old.first_journal
        first_gone = min((serial_of(name) for name in self._logs if name in self._damaged), default=end)
        first: dict[tuple[str, str], int] = {}
        for name, footer in self._footers.items():
            if footer and footer.first_journal > first_gone and table_of(name) not in APPEND_ONLY:
                for episode in self._rows_of(name, episodes, ["episode_id"])[0].to_pylist():
                    first[table_of(name), episode] = footer.first_journal
        return first

    def _salvage(self) -> None:
        for name in sorted(self._broken):
            if (table := table_of(name)) in APPEND_ONLY:
                path, schema = self._folder / name, self._schemas[table]
                if salvage.has_damaged_pages(path, schema, self._old.facts.get(name)):
                    self._origins[self._write(table, salvage.sound_rows(path, schema))] = SALVAGED

    def _write(self, table: str, parts: Iterable[pa.Table]) -> str:
        return write_part(self._folder, self._manifest, table, self._schemas[table], parts)

    def _keep(self, table: str, dropped: dict[int, list[int]]) -> list[str]:
        """Give the table's files. One that loses rows, or has an older schema, is written anew."""
        kept = []
        for name in [name for name in self._origins if table_of(name) == table]:
            places = dropped.get(serial_of(name), [])
            if len(places) == parquet.row_count(self._folder / name):
                continue
            if places or not self._has_current_schema(name):
                name = self._write(table, _without(parquet.read(self._folder / name, self._schemas[table]), places))
            kept.append(name)
        return sorted(kept) if kept or table == pieces.TABLE else [self._write(table, [])]

    def _has_current_schema(self, name: str) -> bool:
        table = table_of(name)
        if name not in self._footers:
            return True
        if footer := self._footers[name]:
            return footer.fields == fields_of(table, self._manifest.fields)
        is_same = fields_of(table, self._old.fields) == fields_of(table, self._manifest.fields)
        return is_same and self._origins[name] == LISTED and (table not in APPEND_ONLY or self._old.format == FORMAT)

    def _stand_ins(self, choice: RowChoice) -> list[dict[str, Any]]:
        """Make rows for the calls that are gone, so that their money still counts."""
        rows, say = choice.shortfalls(), self._outcome.missing.append
        counts = [row.pop("missing") for row in rows]
        for row, count in zip(rows, counts, strict=True):
            row["cost_usd"] = row.pop("lost_usd")
            row["error"] = f"This row stands for {count:,} missing calls." if count else "This row holds lost costs."
        booked_usd = sum(row["cost_usd"] or 0.0 for row in rows)
        if rows:
            lost = f"{sum(counts):,} calls" if any(counts) else "The costs of the calls"
            say(f"{lost} of {len(rows):,} ended episodes are gone. Their ${booked_usd:.4f} still counts as spent.")
        facts = [self._old.facts[name] for name in self._old.files.get("calls", ()) if name in self._old.facts]
        known_usd, held_usd = sum(each.cost_usd for each in facts), sum(each.held_usd for each in facts)
        if self._outcome.findings.manifest:
            known_usd += self._journalled_usd()
        else:
            earlier_usd, earlier_held_usd = choice.stand_in_usd()
            known_usd, held_usd = choice.cost_usd() + earlier_usd, choice.held_usd() + earlier_held_usd
        if rest := excess(max(known_usd, published_cost(self._folder)), choice.cost_usd() + booked_usd):
            rows.append({"cost_usd": rest, "error": "This row stands for missing calls of unknown episodes."})
            say(f"Calls of unknown episodes are gone. Their ${rest:.4f} still counts as spent.")
        if rest := excess(held_usd, choice.held_usd()):
            rows.append({"reserved_usd": rest, "error": "This row stands for missing calls of unknown cost."})
            say(f"Calls of unknown cost are gone. The ${rest:.4f} that they had reserved still counts.")
        return rows + list(self._lost_batches())

    def _journalled_usd(self) -> float:
        """The cost of the calls that came after the manifest."""
        names = {*self._logs, self._old.carried}.intersection(self._names)
        records = (record for name in names if name for frame in sound_frames(self._folder / name) for record in frame)
        return sum(record.cost_usd or 0.0 for record in records if isinstance(record, Answered))

    def _lost_batches(self) -> Iterator[dict[str, Any]]:
        for name in (name for name in self._damaged if table_of(name) == "batches"):
            receipt = files.read_if_sound((self._folder / name).with_suffix(".json"), batch_receipts.BatchReceipt)
            label = receipt.batch_id if receipt and receipt.batch_id else Path(name).stem
            self._outcome.missing.append(f"The provider's batch {label} cannot be collected, and is bought again.")
            reserved_usd = receipt.reserved_usd if receipt else None
            yield {"request_key": name, "reserved_usd": reserved_usd, "error": f"This row stands for batch {label}."}

    def _calls(self, stand_ins: list[dict[str, Any]]) -> pa.Table:
        common = {"episode_id": NO_EPISODE, "agent": UNKNOWN, "role": UNKNOWN, "cause": salvage.DAMAGED}
        common |= {"model": UNKNOWN, "sampling": "{}"}
        rows = [
            common
            | {"number": number, "started_at": datetime.now(UTC), "status": "error" if row.get("cost_usd") else "lost"}
            | {name: value for name, value in row.items() if value is not None}
            for number, row in enumerate(stand_ins)
        ]
        schema = self._schemas["calls"]
        plain = pa.Table.from_pylist(rows, schema.remove(schema.get_field_index("messages")))
        return parquet.widened(plain.append_column("messages", salvage.no_messages(len(rows), schema)), schema)

    def _commit(self) -> None:
        folder, manifest, outcome = self._folder, self._manifest, self._outcome
        outcome.missing += self._other_losses()
        replaced = [name for name in ("manifest.json", "plan.json", MANIFEST_COPY, PLAN_COPY) if name in self._damaged]
        outcome.set_aside += unlisted.copy_aside(folder, replaced, outcome.place)
        facts, listed = manifest.facts, manifest.listed()
        manifest.facts = {name: facts.get(name) or facts_of(folder / name, table_of(name)) for name in listed}
        manifest.serial += 1
        if self._had_missing_calls:
            heading = "This run was repaired again, so the earlier count of missing calls no longer holds."
            warning_log.append(folder, " ".join([heading, *(outcome.missing or ["None is missing now."])]))
        elif outcome.missing:
            warning_log.append(folder, " ".join(["This run was repaired after damage.", *outcome.missing]))
        write_plan(folder, self._plan)
        write_manifest(folder, manifest)
        # Files that this repair wrote, and then wrote anew, are copies of those that it sets aside.
        for name in self._origins.keys() - self._footers.keys() - set(listed):
            (folder / name).unlink()
        others = {*self._names, *outcome.findings.unknown}
        for name in self._damaged:
            if table_of(name) == "batches":
                others |= {str(Path(name).with_suffix(suffix)) for suffix in (".json", ".calls")}
            elif table_of(name) in ("blobs", *views.PLAN_TABLES):
                others.add(name)
        moved = sorted(name for name in others - set(listed) if (folder / name).exists())
        unlisted.set_aside(folder, moved, outcome.place)
        outcome.set_aside += moved
        views.export_plan(folder)
        views.export_judgments(folder)

    def _other_losses(self) -> Iterator[str]:
        if not self._plan.cells and "plan.json" in self._damaged:
            yield "The plan is gone. Give the first `run` command again, budget included: it finds what is recorded."
        if any(table_of(name) == "journal" for name in self._damaged):
            yield "Part of the journal is gone. Calls that were only there may be bought again, and may have no row."
        for table in sorted(set(map(table_of, self._broken)) - {"journal"}):
            if table == pieces.TABLE:
                yield (
                    "A file of long prompts was damaged or missing. Some messages may show as `missing`, and steps "
                    "whose images were there may run again. " + _BOUGHT_AGAIN
                )
            elif table in APPEND_ONLY:
                text = f"A file of `{table}` was damaged or missing. Rows that could be read from it were kept."
                yield f"{text} {_BOUGHT_AGAIN}"
            elif table == "episodes":
                yield "A file of scores was damaged or missing. `resume` replays its episodes from their calls."
            else:
                yield (
                    f"A file of `{table}` was damaged or missing. `resume` replays the episodes that have no rows "
                    "there. Rows from `session.record` must be recorded again."
                )
        if any(table_of(name) == "blobs" for name in self._damaged):
            yield "The run's copy of an input is gone. Give the first `run` command again to store it anew."


def _has_keys(path: Path, table: str) -> bool:
    """Whether a Parquet file has the columns of this table, and is not some other file under the same name."""
    with parquet.opened(path) as file:
        return set(KEY_COLUMNS.get(table, ["episode_id"])) <= set(file.schema_arrow.names)


def _without(parts: Iterable[pa.Table], places: list[int]) -> Iterator[pa.Table]:
    dropped, start = pa.array(places, pa.int64()), 0
    for part in parts:
        yield part.filter(pc.invert(pc.is_in(pa.array(range(start, start + len(part)), pa.int64()), dropped)))
        start += len(part)
