"""Moves journal records into Parquet. Nothing counts until the manifest is replaced, so a crash costs only time."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import checksums, files, parquet, pieces, unlisted
from episweep.storage.journal import Journal, JournalReader, open_all
from episweep.storage.manifest import FORMAT, Manifest, journals, read_manifest, table_of, write_manifest
from episweep.storage.plan import Cell
from episweep.storage.records import Ended, Noted
from episweep.storage.regroup import by_episode
from episweep.storage.rows import TIMES, Rows, outdated, stored_schemas, with_first_times
from episweep.storage.table_writer import facts_of, write_part

# This many files of about one size become one, until they are large.
_MERGE_AT = 8
_LARGE_BYTES = 64 << 20
# Calls keep their row groups in a merge, so beyond this size it would cost much and speed no query up.
_LARGE_CALLS_BYTES = 4 << 20
_TINY_BYTES = 256 << 10
# Prompts that are spelled out compress far better, but merging them costs as much as their decoded size.
_USUAL_COMPRESSION = 4
_GROUP_ROWS = 100_000


def compact_if_needed(folder: Path, before: int, cells: Mapping[str, Cell], everything: bool) -> None:
    """Set unlisted files aside, and compact if there are new records or the run has an older format."""
    unlisted.tidy(folder, manifest := read_manifest(folder))
    is_current = manifest.files and manifest.format == FORMAT and manifest.facts.keys() >= set(manifest.listed())
    if journals(folder, manifest) or not is_current:
        compact(folder, manifest, before, cells, everything)


def compact(folder: Path, old: Manifest, before: int, cells: Mapping[str, Cell], everything: bool) -> None:
    """Compact the journals numbered below `before`.

    Episodes still in play are carried over to a new journal file, so that each one's calls lie together.
    With `everything`, none is in play, and a request without an answer is lost.
    """
    work = _Compaction(folder, old)
    paths = [path for path in journals(folder, old) if path.suffix != ".log" or int(path.stem) < before]
    work.manifest.first_journal = before
    try:
        with ExitStack() as stack, files.naming_run(folder):
            work.run(open_all(paths, stack), cells, everything)
    except Exception:
        # These are copies of what the run still holds, and a full disk needs their room.
        for name in work.created:
            (folder / name).unlink(missing_ok=True)
        raise
    inputs = {*old.listed(), *work.created, *(f"journal/{path.name}" for path in paths)}
    work.manifest.replaced = sorted(inputs - set(work.manifest.listed()))
    write_manifest(folder, work.manifest)
    unlisted.delete_replaced(folder, work.manifest)


class _Compaction:
    """Writes the files of one compaction, and makes the manifest that lists them."""

    def __init__(self, folder: Path, old: Manifest) -> None:
        self.manifest = copy.deepcopy(old)
        self.created: list[str] = []
        self._folder, self._old = folder, old
        self._schemas: dict[str, pa.Schema] = {}
        self._written: dict[str, pa.Schema] = {}
        self._replaced: dict[str, set[str]] = defaultdict(set)

    def run(self, readers: Sequence[JournalReader], cells: Mapping[str, Cell], everything: bool) -> None:
        manifest = self.manifest
        for table, schema in stored_schemas(manifest, cells).items():
            self._written |= dict.fromkeys(manifest.files.get(table, ()), schema)
        # Files with an older schema are written anew below, so this also migrates a run.
        manifest.format = FORMAT
        manifest.run_id = manifest.run_id or os.urandom(8).hex()
        for name in self._written.keys() - manifest.facts.keys():
            parquet.check(self._folder / name)
        earlier = set(self._written)
        manifest.serial += 1
        if self._old.carried:
            self._check(self._old.carried)
        carried = manifest.carried = f"journal/{manifest.serial:08}.carry"
        # Until it is whole it is a draft, so that a crash does not leave a large copy to be set aside.
        draft = carried.replace(".carry", ".tmp")
        self.created.append(draft)
        with closing(Journal(self._folder / draft)) as carry:
            for groups in by_episode(readers):
                rows = Rows(manifest)
                for episode in sorted(groups):
                    records = groups.pop(episode)
                    if everything or isinstance(records[-1], Ended | Noted):
                        rows.add(episode, records, abandoned=True)
                    else:
                        carry.append(records)
                self._store(rows, cells)
        files.publish(carry.path, self._folder / carried)
        self.created[self.created.index(draft)] = carried
        manifest.carried = carried if carry.size else None
        for table, names in manifest.files.items():
            manifest.files[table] = self._merge(table, [self._update(table, name, name in earlier) for name in names])
        manifest.facts = {
            name: manifest.facts.get(name) or facts_of(self._folder / name, table_of(name))
            for name in manifest.listed()
        }

    def _store(self, rows: Rows, cells: Mapping[str, Cell]) -> None:
        for table, ids in rows.replaced.items():
            self._replaced[table] |= ids
        for table, part in rows.tables(cells, self.manifest.fields).items():
            self._schemas[table] = part.schema
            if table == "episodes":
                stored = (parquet.columns(self._folder / name, TIMES) for name in self._old.files.get(table, ()))
                part = with_first_times(part, rows.replayed, stored)
            elif table == pieces.TABLE and part.num_rows:
                part = pieces.unknown(part, map(self._piece_ids, self.manifest.files.get(table, ())))
            # An empty first file lets a reader's glob match from the start.
            if part.num_rows or table not in (*self.manifest.files, pieces.TABLE):
                self.manifest.files.setdefault(table, []).append(self._write(table, rows.row_groups(table, part)))

    def _piece_ids(self, name: str) -> pa.Table:
        return parquet.columns(self._folder / name, ["id"])

    def _write(self, table: str, parts: Iterable[pa.Table]) -> str:
        name = write_part(self._folder, self.manifest, table, self._schemas[table], parts)
        self.created.append(name)
        self._written[name] = self._schemas[table]
        return name

    def _check(self, name: str) -> None:
        """Damage that was copied into a new file would get a checksum of its own, and never be found."""
        checksums.check_path(self._folder / name, self._old.facts.get(name))

    def _read(self, table: str, names: Iterable[str]) -> Iterator[pa.Table]:
        for name in names:
            self._check(name)
            yield from parquet.read(self._folder / name, self._schemas[table])

    def _update(self, table: str, name: str, earlier: bool) -> str:
        """Rewrite a file that holds replaced rows or has an older schema: all files of a table share one."""
        gone = outdated(table, self._replaced, self.manifest) if earlier else set()
        ids = pa.array(list(gone), pa.string())
        if gone and pc.any(pc.is_in(parquet.columns(self._folder / name, ["episode_id"])[0], ids)).as_py():
            parts = self._read(table, [name])
            return self._write(table, (part.filter(pc.invert(pc.is_in(part["episode_id"], ids))) for part in parts))
        return name if self._written[name] == self._schemas[table] else self._write(table, self._read(table, [name]))

    def _merge_cost(self, name: str) -> int:
        """The bytes that a file counts for. The manifest has them, so that a large run's files need not be opened."""
        path, facts = self._folder / name, self.manifest.facts.get(name)
        decoded = (facts and facts.decoded_size) or parquet.decoded_size(path)
        return max(path.stat().st_size, decoded // _USUAL_COMPRESSION)

    def _merge(self, table: str, names: list[str]) -> list[str]:
        tiers: dict[int, list[str]] = defaultdict(list)
        large = _LARGE_CALLS_BYTES if table == "calls" else _LARGE_BYTES
        sizes = {name: self._merge_cost(name) for name in names}
        filled = [name for name in names if sizes[name] >= large or parquet.row_count(self._folder / name)]
        for name in filled or names[-1:]:
            tiers[-1 if sizes[name] >= large else ((sizes[name] // _TINY_BYTES).bit_length() + 2) // 3].append(name)
        for tier, members in tiers.items():
            if tier >= 0 and len(members) >= _MERGE_AT:
                parts = self._read(table, members)
                is_partial = any(facts.is_partial for facts in map(self.manifest.facts.get, members) if facts)
                keeps_groups = is_partial or table in ("calls", pieces.TABLE)
                tiers[tier] = [self._write(table, parts if keeps_groups else _regrouped(parts))]
        return sorted(name for members in tiers.values() for name in members)


def _regrouped(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small row groups, which are slow to query. Those that hold prompts or pieces must stay small."""
    held: list[pa.Table] = []
    for part in parts:
        held.append(part)
        if sum(map(len, held)) >= _GROUP_ROWS or sum(each.nbytes for each in held) >= _LARGE_BYTES // 4:
            yield pa.concat_tables(held).sort_by("episode_id")
            held = []
    if held:
        yield pa.concat_tables(held).sort_by("episode_id")
