"""DuckDB views of one consistent snapshot of a run: its Parquet files and its journal together."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import duckdb
import pyarrow as pa

from episweep.storage import files, ids, parquet, plan_tables
from episweep.storage.compact import APPEND_ONLY
from episweep.storage.files import StoreError
from episweep.storage.folder import has_writer, runs_in
from episweep.storage.journal import JournalReader
from episweep.storage.manifest import journals, read_manifest
from episweep.storage.plan import SUPERSEDED, read_plan
from episweep.storage.regroup import by_episode
from episweep.storage.rows import Rows, stored_schemas

_PLANNED = ("cells", "launches", "prices")
_CELLS = """
    SELECT * EXCLUDE (stopped, scored, failed)
        REPLACE (if(stopped = {superseded}, coalesce(scored + failed, 0), planned) AS planned),
        coalesce(scored, 0) AS scored, coalesce(failed, 0) AS failed,
        if(stopped = {superseded}, 0, planned - coalesce(scored + failed, 0)) AS pending, stopped
    FROM (SELECT *, row_number() OVER () AS place FROM ({cells})) LEFT JOIN (
        SELECT cell_id, count(*) FILTER (status = 'ok') AS scored, count(*) FILTER (status = 'failed') AS failed
        FROM ({members}) GROUP BY cell_id
    ) USING (cell_id) ORDER BY place
"""
_MEMBERS = """
    SELECT e.* REPLACE (c.cell_id AS cell_id, c.model AS model, c.roles AS roles, c.params AS params)
    FROM ({episodes}) e
    JOIN ({spans}) s ON s.stem = {stem} AND e.seed >= s.low AND e.seed < s.high
    JOIN ({cells}) c ON c.cell_id = s.cell_id
"""


def connect(folder: Path) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "temp_directory": f"{tempfile.gettempdir()}/episweep-{os.urandom(8).hex()}",
        }
    )
    db.execute("SET enable_progress_bar = false")
    files.raise_file_limit()
    held = ExitStack()
    weakref.finalize(db, held.close)
    parts: dict[str, list[str]] = defaultdict(list)
    for run in runs_in(folder):
        name = "" if run == folder else f", {_literal(str(run.relative_to(folder)))} AS run"
        for table, query in _Snapshot(run, held).queries().items():
            parts[table].append(f"SELECT *{name} FROM ({query})")
    for table, queries in parts.items():
        try:
            db.execute(f"CREATE VIEW {_name(table)} AS {' UNION ALL BY NAME '.join(queries)}")
        except (duckdb.InvalidInputException, duckdb.IOException) as error:
            cause = str(error).partition("\n")[0]
            raise StoreError(f"Cannot read '{table}' in {folder} ({cause}). If damaged, restore a backup.") from error
    return db


def export_plan(folder: Path) -> None:
    """Write the tables that come from the plan as Parquet too."""
    with closing(connect(folder)) as db:
        for table in _PLANNED:
            rows = db.sql(f"FROM {table}").to_arrow_table()
            (folder / table).mkdir(exist_ok=True)
            parquet.write(draft := folder / table / f"{table}.tmp", rows.schema, [rows])
            files.publish(draft, draft.with_suffix(".parquet"))


class _Snapshot:
    """Holds every file open and names it by its descriptor, because a compaction may delete it at any moment."""

    def __init__(self, run: Path, held: ExitStack) -> None:
        self._held = held
        while not self._open(run):
            pass
        self._plan = read_plan(run)

    def _open(self, run: Path) -> bool:
        self._manifest = manifest = read_manifest(run)
        self._abandoned = not has_writer(run)
        with ExitStack() as stack:
            try:
                self._stored = {
                    table: [stack.enter_context((run / name).open("rb")).fileno() for name in names]
                    for table, names in manifest.files.items()
                }
                self._readers = [stack.enter_context(closing(JournalReader(p))) for p in journals(run, manifest)]
            except FileNotFoundError as error:
                if read_manifest(run) == manifest:
                    raise StoreError(f"{error.filename} is missing from the run. Restore it from a backup.") from error
                return False
            if read_manifest(run) != manifest:
                return False
            self._held.enter_context(stack.pop_all())
        return True

    def queries(self) -> dict[str, str]:
        cells, fields = self._plan.cells, self._manifest.fields
        before = stored_schemas(self._manifest, cells)
        recent: dict[str, list[tuple[str, pa.Schema]]] = defaultdict(list)
        replaced: dict[str, set[str]] = defaultdict(set)
        for groups in by_episode(self._readers):
            rows = Rows()
            for episode in sorted(groups):
                rows.add(episode, groups.pop(episode), self._abandoned)
            for table, episodes in rows.replaced.items():
                replaced[table] |= episodes
            for table, part in rows.tables(cells, fields).items():
                if part.num_rows or table not in self._stored:
                    recent[table].append((self._as_file(part), part.schema))
        for reader in self._readers:
            reader.close()
        queries = {table: self._as_file(part) for table, part in plan_tables.tables(self._plan, fields).items()}
        for table, empty in Rows().tables(cells, fields).items():
            sources = recent[table]
            if table in self._stored:
                stored = _scan(self._stored[table])
                if gone := table not in APPEND_ONLY and replaced["*"] | replaced[table]:
                    stored += f" WHERE episode_id NOT IN ({self._as_file(pa.table({'id': list(gone)}))})"
                sources = [(stored, before[table]), *sources]
            queries[table] = " UNION ALL ".join(_widened(source, old, empty.schema) for source, old in sources)
        queries["cell_episodes"] = queries["episodes"]
        if len({cell.setup for cell in cells.values()}) < len(cells):
            spans = self._as_file(plan_tables.spans(self._plan))
            queries["cell_episodes"] = _MEMBERS.format(spans=spans, stem=ids.stem_sql("e.episode_id"), **queries)
        superseded = _literal(SUPERSEDED)
        counted = _CELLS.format(cells=queries["cells"], members=queries["cell_episodes"], superseded=superseded)
        return queries | {"cells": f"SELECT * EXCLUDE (place) FROM ({counted})"}

    def _as_file(self, table: pa.Table) -> str:
        """In memory where the system allows, so that a run can be queried on a full disk."""
        in_memory = getattr(os, "memfd_create", None)
        with os.fdopen(in_memory("rows"), "wb") if in_memory else tempfile.TemporaryFile() as file:
            parquet.write(file, table.schema, [table])
            self._held.callback(os.close, descriptor := os.dup(file.fileno()))
        return _scan([descriptor])


def _scan(descriptors: Sequence[int]) -> str:
    return f"SELECT * FROM read_parquet({[f'/dev/fd/{fd}' for fd in descriptors]})"


def _widened(source: str, old: pa.Schema, new: pa.Schema) -> str:
    if old == new:
        return source
    types = {field.name: field.type for field in old}
    columns = (f"{_cast(_name(f.name), types.get(f.name), f.type)} AS {_name(f.name)}" for f in new)
    return f"SELECT {', '.join(columns)} FROM ({source})"


def _cast(value: str, old: pa.DataType | None, new: pa.DataType) -> str:
    if old == new:
        return value
    if not pa.types.is_struct(new):
        return f"CAST({'NULL' if old is None else value} AS {_sql_type(new)})"
    types = {field.name: field.type for field in old} if old is not None and pa.types.is_struct(old) else {}
    parts = (f"{_name(f.name)} := {_cast(f'({value}).{_name(f.name)}', types.get(f.name), f.type)}" for f in new)
    return f"struct_pack({', '.join(parts)})"


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    return {pa.bool_(): "BOOLEAN", pa.int64(): "BIGINT", pa.float64(): "DOUBLE", pa.string(): "VARCHAR"}[kind]


def _name(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
