"""Moves journal records into Parquet. Nothing counts until the manifest is replaced, so a crash costs only time."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import files, parquet
from episweep.storage.journal import Journal, JournalReader
from episweep.storage.manifest import FORMAT, SERIAL, Manifest, journals, read_manifest
from episweep.storage.plan import Cell
from episweep.storage.records import Ended, Noted
from episweep.storage.regroup import by_episode
from episweep.storage.rows import Rows, stored_schemas

# This many files of about one size become one, until they are large.
_MERGE_AT = 8
_LARGE_BYTES = 64 << 20
_TINY_BYTES = 256 << 10
_GROUP_ROWS = 100_000
# A retry replaces an episode's score and its rows, never what was bought for it.
APPEND_ONLY = ("calls", "steps")


def compact_if_needed(folder: Path, before: int, cells: Mapping[str, Cell], everything: bool) -> None:
    """Compact if there is anything to, and leave no file but the manifest's and the later journals."""
    delete_unlisted(folder, manifest := read_manifest(folder))
    if journals(folder, manifest) or not manifest.files or manifest.format < FORMAT:
        try:
            compact(folder, manifest, before, cells, everything)
        finally:
            delete_unlisted(folder, read_manifest(folder))


def compact(folder: Path, old: Manifest, before: int, cells: Mapping[str, Cell], everything: bool) -> None:
    """Compact the journals numbered below `before`.

    Episodes still in play are carried over to a new journal file, so that each one's calls lie together.
    With `everything`, none is in play, and a request without an answer is lost.
    """
    work = _Compaction(folder, old)
    paths = [path for path in journals(folder, old) if path.suffix != ".log" or int(path.stem) < before]
    with ExitStack() as stack:
        work.run([stack.enter_context(closing(JournalReader(path))) for path in paths], cells, everything)
    work.manifest.first_journal = before
    files.write(folder / "manifest.json", msgspec.json.encode(work.manifest))


def delete_unlisted(folder: Path, manifest: Manifest) -> None:
    """Delete the files that a compaction has replaced, or left unfinished."""
    kept = {folder / name for names in manifest.files.values() for name in names}
    kept |= {folder / manifest.carried} if manifest.carried else set()
    for pattern in ("journal/{}.log", "journal/{}.carry", "*/part-{}.parquet", "*/part-{}.tmp"):
        for path in set(folder.glob(pattern.format(SERIAL))) - kept:
            # Judge a journal by its number, never by an earlier listing: the writer may have started one since.
            is_pending = path.suffix == ".log" and int(path.stem) >= manifest.first_journal
            if not is_pending and path.parent.name != "artifacts":
                path.unlink()


class _Compaction:
    def __init__(self, folder: Path, old: Manifest) -> None:
        self.manifest = copy.deepcopy(old)
        self._folder = folder
        self._schemas: dict[str, pa.Schema] = {}
        self._written: dict[str, pa.Schema] = {}
        self._replaced: dict[str, set[str]] = defaultdict(set)

    def run(self, readers: Sequence[JournalReader], cells: Mapping[str, Cell], everything: bool) -> None:
        manifest = self.manifest
        for table, schema in stored_schemas(manifest, cells).items():
            self._written |= dict.fromkeys(manifest.files.get(table, ()), schema)
        # Files with an older schema are written anew below, so this also migrates a run.
        manifest.format = FORMAT
        earlier = set(self._written)
        manifest.serial += 1
        carried = f"journal/{manifest.serial:08}.carry"
        with closing(Journal(self._folder / carried)) as carry:
            for groups in by_episode(readers):
                rows = Rows()
                for episode in sorted(groups):
                    records = groups.pop(episode)
                    if everything or isinstance(records[-1], Ended | Noted):
                        rows.add(episode, records, abandoned=True)
                    else:
                        carry.append(records)
                self._store(rows, cells)
            carry.sync()
        files.sync(carry.path.parent)
        manifest.carried = carried if carry.size else None
        for table, names in manifest.files.items():
            manifest.files[table] = self._merge(table, [self._update(table, name, name in earlier) for name in names])

    def _store(self, rows: Rows, cells: Mapping[str, Cell]) -> None:
        for table, ids in rows.replaced.items():
            self._replaced[table] |= ids
        for table, part in rows.tables(cells, self.manifest.fields).items():
            self._schemas[table] = part.schema
            # An empty first file lets a reader's glob match from the start.
            if part.num_rows or table not in self.manifest.files:
                self.manifest.files.setdefault(table, []).append(self._write(table, [part]))

    def _write(self, table: str, parts: Iterable[pa.Table]) -> str:
        self.manifest.serial += 1
        name = f"{table}/part-{self.manifest.serial:08}.parquet"
        path = self._folder / name
        path.parent.mkdir(exist_ok=True)
        parquet.write(path.with_suffix(".tmp"), self._schemas[table], parts)
        files.publish(path.with_suffix(".tmp"), path)
        self._written[name] = self._schemas[table]
        return name

    def _read(self, table: str, names: Iterable[str]) -> Iterator[pa.Table]:
        for name in names:
            yield from parquet.read(self._folder / name, self._schemas[table])

    def _update(self, table: str, name: str, earlier: bool) -> str:
        """Rewrite a file that holds replaced rows or has an older schema: all files of a table share one."""
        gone = self._replaced["*"] | self._replaced[table] if earlier and table not in APPEND_ONLY else set()
        ids = pa.array(list(gone), pa.string())
        if gone and pc.any(pc.is_in(parquet.ids(self._folder / name), ids)).as_py():
            parts = self._read(table, [name])
            return self._write(table, (part.filter(pc.invert(pc.is_in(part["episode_id"], ids))) for part in parts))
        return name if self._written[name] == self._schemas[table] else self._write(table, self._read(table, [name]))

    def _merge(self, table: str, names: list[str]) -> list[str]:
        tiers: dict[int, list[str]] = defaultdict(list)
        for name in [name for name in names if parquet.row_count(self._folder / name)] or names[-1:]:
            size = (self._folder / name).stat().st_size
            tiers[-1 if size >= _LARGE_BYTES else ((size // _TINY_BYTES).bit_length() + 2) // 3].append(name)
        for tier, members in tiers.items():
            if tier >= 0 and len(members) >= _MERGE_AT:
                parts = self._read(table, members)
                tiers[tier] = [self._write(table, parts if table == "calls" else _regrouped(parts))]
        return sorted(name for members in tiers.values() for name in members)


def _regrouped(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small row groups, which are slow to query. Those of `calls` stay apart, each with its own dictionary."""
    held: list[pa.Table] = []
    for part in parts:
        held.append(part)
        if sum(map(len, held)) >= _GROUP_ROWS or sum(each.nbytes for each in held) >= _LARGE_BYTES // 4:
            yield pa.concat_tables(held).sort_by("episode_id")
            held = []
    if held:
        yield pa.concat_tables(held).sort_by("episode_id")
