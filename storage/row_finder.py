"""Finds the calls and steps of a few episodes in a large run, without decoding the rest.

Every row group holds ids from all cells, so Parquet's statistics rule out none, and a query by id reads the whole
table. But episodes that ended at about one time lie together. An index of those times names the rows worth reading.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from episweep.storage import piece_reader, pieces
from episweep.storage.judgments import in_little_memory
from episweep.storage.manifest import read_manifest, table_of
from episweep.storage.views import new_database

_TABLES = ("calls", "steps")
_BLOCK_ROWS = 256
# More ranges than this in one file are read as one.
_MOST_RANGES = 32
_INDEX = f"""
    SELECT filename, file_row_number // {_BLOCK_ROWS} AS block, min(ended) AS low, max(ended) AS high
    FROM read_parquet({{files}}, filename = true, file_row_number = true)
    JOIN (SELECT episode_id, epoch_us(ended_at) AS ended FROM read_parquet({{episodes}})) USING (episode_id)
    GROUP BY ALL
"""
_RANGES = f"""
    SELECT filename, min(block) * {_BLOCK_ROWS} AS low, (max(block) + 1) * {_BLOCK_ROWS} - 1 FROM (
        SELECT filename, block, block - row_number() OVER (PARTITION BY filename ORDER BY block) AS island
        FROM blocks SEMI JOIN (SELECT unnest(?::BIGINT[]) AS ended) ON ended BETWEEN low AND high
    ) GROUP BY filename, island ORDER BY low
"""


class RowFinder:
    """The run must be wholly in Parquet, and stay as it is. So the caller holds its lock."""

    def __init__(self, run: Path) -> None:
        manifest = read_manifest(run)
        partial = {table_of(name) for name, facts in manifest.facts.items() if facts.is_partial}
        self._columns = {table: piece_reader.COLUMNS[table] if table in partial else "*" for table in _TABLES}
        with ExitStack() as stack:
            # By descriptor, since DuckDB would take a folder's name with brackets for a pattern.
            opened = {
                table: [stack.enter_context((run / name).open("rb")) for name in manifest.files.get(table, ())]
                for table in (*_TABLES, "episodes", pieces.TABLE)
            }
            self._files = {table: [f"/dev/fd/{file.fileno()}" for file in each] for table, each in opened.items()}
            self._db = stack.enter_context(closing(new_database()))
            self._db.execute("SET GLOBAL parquet_metadata_cache = true")
            if partial:
                reader = piece_reader.PieceReader()
                reader.files += opened[pieces.TABLE]
                reader.register(self._db)
            self._db.register("found", self._index())
            self._db.execute("CREATE TABLE blocks AS FROM found")
            self._held = stack.pop_all()

    def _index(self) -> pa.Table:
        with closing(new_database()) as db:
            queries = [_INDEX.format(files=self._files[table], episodes=self._files["episodes"]) for table in _TABLES]
            return in_little_memory(db, lambda: db.sql(" UNION ALL ".join(queries)).to_arrow_table())

    @contextmanager
    def near(self, ended: Sequence[int]) -> Iterator[duckdb.DuckDBPyConnection]:
        """A connection whose `calls` and `steps` hold at least the episodes that ended at these microseconds."""
        with closing(self._db.cursor()) as db:
            ranges: dict[str, list[tuple[int, int]]] = {}
            for file, low, high in db.execute(_RANGES, [list(ended)]).fetchall():
                ranges.setdefault(file, []).append((low, high))
            for table, columns in self._columns.items():
                scans = [_scan(file, ranges[file]) for file in self._files[table] if file in ranges]
                rows = " UNION ALL ".join(scans) or _scan(self._files[table][0], [(-1, -1)])
                db.execute(f"CREATE TEMP VIEW {table} AS SELECT {columns} FROM ({rows})")
            yield db

    def close(self) -> None:
        self._held.close()


def _scan(file: str, ranges: Sequence[tuple[int, int]]) -> str:
    ranges = ranges if len(ranges) <= _MOST_RANGES else [(ranges[0][0], ranges[-1][1])]
    wanted = " OR ".join(f"file_row_number BETWEEN {low} AND {high}" for low, high in ranges)
    return f"SELECT * FROM read_parquet('{file}', file_row_number = true) WHERE {wanted}"
