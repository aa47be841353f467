"""Deals with files that the manifest does not list, so that none that holds a paid call is ever deleted or ignored."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import parquet, pieces
from episweep.storage.files import DamageError
from episweep.storage.folder import SET_ASIDE
from episweep.storage.journal import JournalReader
from episweep.storage.manifest import SERIAL, Footer, Manifest, journals, serial_of, table_of
from episweep.storage.records import Answered, Sent

# A call's episode, the microsecond at which it was sent, and whether this counts its answer or its request.
_Calls = Counter[tuple[str, int, bool]]


def stored_files(folder: Path) -> list[str]:
    """Every Parquet or journal file that bears a name which the store gives."""
    patterns = (f"journal/{SERIAL}.log", f"journal/{SERIAL}.carry", f"*/part-{SERIAL}.parquet")
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.parent.name != "artifacts")
    return sorted(f"{path.parent.name}/{path.name}" for path in found)


def find(folder: Path, manifest: Manifest) -> list[str]:
    known = {*manifest.listed(), *manifest.replaced}
    # Judge a journal by its number, never by an earlier listing: the writer may have started one since.
    return [
        name
        for name in stored_files(folder)
        if name not in known and not (name.endswith(".log") and serial_of(name) >= manifest.first_journal)
    ]


def strangers(folder: Path, tables: Iterable[str]) -> list[str]:
    """Parquet files that others have put into a table's folder, where a plain reader would take them for rows."""
    found = (path for table in tables for path in (folder / table).rglob("*.parquet") if path.is_file())
    return sorted({str(path.relative_to(folder)) for path in found} - set(stored_files(folder)))


def check(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for error in needed(folder, manifest, names):
        raise error


def needed(folder: Path, manifest: Manifest, names: Iterable[str]) -> Iterator[DamageError]:
    """Find the unlisted files that hold what the run lacks. Those that a crash leaves are only copies."""
    pending = journals(folder, manifest)
    calls_by_file: dict[str, _Calls] = {}
    for name in names:
        # A file that cannot be read is evidence of nothing.
        with suppress(DamageError):
            footer = parquet.read_footer(folder / name) if name.endswith(".parquet") else None
            if is_foreign(footer, manifest):
                continue
            if name.endswith(".parquet") and _is_later(name, footer, manifest, pending):
                yield DamageError(folder / name, "is newer than manifest.json, so the manifest is out of date")
            elif table_of(name) == pieces.TABLE and _has_unknown_pieces(folder, manifest, name):
                yield DamageError(folder / name, "holds prompts that the run lacks, so the manifest is out of date")
            elif name.startswith(("calls/", "journal/")):
                calls_by_file[name] = _calls_in(folder / name)
    if episodes := {episode for calls in calls_by_file.values() for episode, _, _ in calls}:
        known = _journalled(pending)
        for name in manifest.files.get("calls", ()):
            known += _stored(folder / name, episodes)
        for name, calls in calls_by_file.items():
            if calls - known:
                yield DamageError(folder / name, "holds calls that the run lacks, so the manifest is out of date")


def _has_unknown_pieces(folder: Path, manifest: Manifest, name: str) -> bool:
    """Those of a compaction that was cut off do not count, since they are still in the journal."""
    stored = (parquet.columns(folder / each, ["id"]) for each in manifest.files.get(pieces.TABLE, ()))
    return (
        serial_of(name) <= manifest.serial and len(pieces.unknown(parquet.columns(folder / name, ["id"]), stored)) > 0
    )


def is_foreign(footer: Footer | None, manifest: Manifest) -> bool:
    """Whether a Parquet file was written for another run."""
    return bool(footer and manifest.run_id and footer.run_id != manifest.run_id)


def _is_later(name: str, footer: Footer | None, manifest: Manifest, pending: list[Path]) -> bool:
    """Whether the file comes from a compaction that was committed, as its journals are then gone."""
    logs = [path for path in pending if path.suffix == ".log"]
    if footer:
        return footer.first_journal > manifest.first_journal + len(logs)
    return manifest.format == 1 and serial_of(name) > manifest.serial and bool(manifest.files) and not pending


def tidy(folder: Path, manifest: Manifest) -> None:
    """Delete what a compaction has replaced or left half written, and set the other unlisted files aside."""
    names = find(folder, manifest)
    check(folder, manifest, names)
    set_aside(folder, names)
    delete_replaced(folder, manifest)
    for draft in [*folder.glob(f"*/part-{SERIAL}.tmp"), *folder.glob(f"journal/{SERIAL}.tmp")]:
        if draft.parent.name != "artifacts":
            draft.unlink()


def delete_replaced(folder: Path, manifest: Manifest) -> None:
    for name in set(manifest.replaced).intersection(stored_files(folder)):
        (folder / name).unlink()


def new_place(folder: Path) -> Path:
    """Name a folder for files that are set aside together."""
    return folder / SET_ASIDE / (time.strftime("%Y-%m-%d_%H%M%S_") + os.urandom(2).hex())


def set_aside(folder: Path, names: Iterable[str], place: Path | None = None) -> None:
    place = place or new_place(folder)
    for name in names:
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(place / name)


def copy_aside(folder: Path, names: Iterable[str], place: Path) -> list[str]:
    """Keep a copy of those of the files that exist, before they are overwritten."""
    found = [name for name in names if (folder / name).exists()]
    for name in found:
        place.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, place / name)
    return found


def _calls_in(path: Path) -> _Calls:
    return _stored(path) if path.suffix == ".parquet" else _journalled([path])


def _stored(path: Path, episodes: set[str] | None = None) -> _Calls:
    rows = parquet.columns(path, ["episode_id", "started_at", "cause"])
    if episodes is not None:
        rows = rows.filter(pc.is_in(rows["episode_id"], pa.array(list(episodes), pa.string())))
    calls: _Calls = Counter()
    times = rows["started_at"].cast(pa.int64()).to_pylist()
    for episode, at, cause in zip(rows["episode_id"].to_pylist(), times, rows["cause"].to_pylist(), strict=True):
        calls[episode, at, False] += 1
        calls[episode, at, True] += cause != "crash"
    return calls


def _journalled(paths: Iterable[Path]) -> _Calls:
    calls: _Calls = Counter()
    sent_at: dict[tuple[str, int], int] = {}
    for path in paths:
        with closing(JournalReader(path)) as reader:
            for record in (record for frame in reader for record in frame):
                if isinstance(record, Sent):
                    at = sent_at[record.episode, record.serial] = int(record.at * 1e6)
                    calls[record.episode, at, False] += 1
                elif isinstance(record, Answered) and (record.episode, record.serial) in sent_at:
                    calls[record.episode, sent_at.pop((record.episode, record.serial)), True] += record.cause != "crash"
    return calls
