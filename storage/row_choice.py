"""Decides which rows a repair keeps, when files overlap or some are gone, and what their totals show to be missing."""

from collections.abc import Collection, Iterable
from typing import Any

import duckdb
import pyarrow as pa

from episweep.storage import ids, pieces, step_images
from episweep.storage.manifest import serial_of
from episweep.storage.salvage import DAMAGED

# The columns that a choice is made from. Any other table needs only `episode_id`.
KEY_COLUMNS = {
    "calls": [
        *("episode_id", "number", "request_key", "started_at", "cause"),
        *("cost_usd", "reserved_usd", "input_tokens", "output_tokens"),
    ],
    pieces.TABLE: ["id"],
    "steps": ["episode_id", "number", "request_key", "result"],
    "episodes": [
        *("episode_id", "task", "model", "roles", "status", "started_at"),
        *("calls", "cost_usd", "input_tokens", "output_tokens"),
    ],
}
# An earlier repair's row for missing calls. It is worked out anew, since those calls may have been restored.
_IS_STAND_IN = f"(cause IS NOT DISTINCT FROM '{DAMAGED}' AND request_key IS NULL)"
_KEPT = {
    "calls": f"""
        FROM found_calls WHERE NOT {_IS_STAND_IN}
        QUALIFY row_number() OVER (
            PARTITION BY episode_id, started_at, request_key
            ORDER BY coalesce(cause IN ('crash', '{DAMAGED}'), false), origin, serial DESC, place
        ) = 1
    """,
    "prompt_pieces": """
        FROM found_prompt_pieces QUALIFY row_number() OVER (PARTITION BY id ORDER BY origin, serial) = 1
    """,
    # A result that has lost an image must not be replayed.
    "steps": f"""
        FROM found_steps WHERE NOT EXISTS (
            FROM unnest(regexp_extract_all(result, '{step_images.MARKED_ID}', 2)) AS marked(id)
            WHERE id NOT IN (SELECT id FROM found_prompt_pieces)
        )
        QUALIFY dense_rank() OVER (PARTITION BY episode_id, request_key, result ORDER BY origin, serial DESC) = 1
    """,
    "episodes": "FROM found_episodes QUALIFY serial = max(serial) OVER (PARTITION BY episode_id)",
}
_SHORTFALLS = """
    WITH present AS (
        SELECT episode_id, count(*) AS calls, max(number) AS last, sum(cost_usd) AS cost_usd,
            sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens
        FROM kept_calls GROUP BY ALL
    ), steps AS (SELECT episode_id, max(number) AS last FROM kept_steps GROUP BY ALL)
    SELECT episode_id, greatest(p.last, s.last, -1) + 1 AS number, e.started_at,
        if(cardinality(e.roles) = 0, e.model, NULL) AS model, e.calls - coalesce(p.calls, 0) AS missing,
        if(e.cost_usd - coalesce(p.cost_usd, 0) > 1e-12, e.cost_usd - coalesce(p.cost_usd, 0), NULL) AS lost_usd,
        greatest(e.input_tokens - coalesce(p.input_tokens, 0), 0)::BIGINT AS input_tokens,
        greatest(e.output_tokens - coalesce(p.output_tokens, 0), 0)::BIGINT AS output_tokens
    FROM ended e LEFT JOIN present p USING (episode_id) LEFT JOIN steps s USING (episode_id)
    WHERE missing > 0 OR lost_usd > 1e-9 * e.cost_usd ORDER BY episode_id
"""
# Where a file comes from. Of two copies of a call, the one with the lower origin is kept.
LISTED, UNLISTED, SALVAGED, JOURNAL = range(4)


class RowChoice:
    """Holds the keys of all rows that were found. `add` every file, call `choose`, and then ask what is `dropped`."""

    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self._db = db
        self._names: dict[str, str] = {}

    def add(self, table: str, file: str, origin: int, keys: pa.Table) -> None:
        self._db.register("incoming", keys.append_column("place", pa.array(range(len(keys)), pa.int64())))
        rows = f"SELECT *, {serial_of(file)} AS serial, {origin} AS origin FROM incoming"
        if table in self._names:
            self._db.execute(f"INSERT INTO found_{self._names[table]} {rows}")
        else:
            self._names[table] = table.replace("-", "_") if table in KEY_COLUMNS else str(len(self._names))
            self._db.execute(f"CREATE TABLE found_{self._names[table]} AS {rows}")

    def choose(self, outdated: dict[str, set[str]], noted: dict[str, set[str]], incomplete: Collection[str]) -> None:
        """Keep one copy of each call and step, and the newest rows of each episode.

        By table, `outdated` has the ids whose stored rows the journal replaces, and `noted` those whose rows are the
        session's. The `incomplete` tables are known to have lost a file.
        """
        db = self._db
        for table, query in _KEPT.items():
            db.execute(f"CREATE TABLE kept_{table} AS {query}")
        db.execute("CREATE TABLE ended AS FROM kept_episodes")
        own = {table: name for table, name in self._names.items() if table not in KEY_COLUMNS}
        for table, name in own.items():
            db.execute(
                f"""CREATE TABLE kept_{name} AS FROM found_{name}
                WHERE origin = {JOURNAL} OR episode_id NOT IN ({self._listing(outdated.get(table, ()))})
                QUALIFY serial = max(serial) OVER (PARTITION BY episode_id)"""
            )
            # A score without the rows that belong to it would change a study's results. A replay makes both again.
            has_rows = f"episode_id IN (SELECT episode_id FROM kept_{name})"
            is_in_doubt = f"origin = {UNLISTED} AND task IN (SELECT task FROM ended WHERE {has_rows})"
            doubtful = f"origin != {JOURNAL}" if table in incomplete else is_in_doubt
            db.execute(f"DELETE FROM kept_episodes WHERE status = 'ok' AND {doubtful} AND NOT {has_rows}")
        for table, name in own.items():
            query = f"SELECT DISTINCT episode_id FROM kept_{name} ANTI JOIN (FROM kept_episodes WHERE status = 'ok')"
            unscored = {key for (key,) in db.execute(f"{query} USING (episode_id)").fetchall()}
            gone = filter(ids.is_episode_id, unscored - noted.get(table, set()))
            db.execute(f"DELETE FROM kept_{name} WHERE episode_id IN ({self._listing(gone)})")

    def _listing(self, episodes: Iterable[str]) -> str:
        self._db.register("listing", pa.table({"id": pa.array(list(episodes), pa.string())}))
        return "FROM listing"

    def dropped(self, table: str) -> dict[int, list[int]]:
        """The places of the rows that go, by the serial of their file."""
        name = self._names[table]
        query = f"SELECT serial, list(place) FROM found_{name} ANTI JOIN kept_{name} USING (serial, place) GROUP BY ALL"
        return dict(self._db.execute(query).fetchall())

    def shortfalls(self) -> list[dict[str, Any]]:
        """The episodes whose own totals count calls or money that no call has."""
        rows: list[dict[str, Any]] = self._db.sql(_SHORTFALLS).to_arrow_table().to_pylist()
        return rows

    def cost_usd(self) -> float:
        return self._number("SELECT sum(cost_usd) FROM kept_calls")

    def held_usd(self) -> float:
        """What stored calls had reserved while their cost was unknown, also those whose answer has turned up since."""
        return self._number(
            f"""SELECT sum(reserved_usd) FROM (
                SELECT DISTINCT episode_id, started_at, request_key, reserved_usd FROM found_calls
                WHERE cost_usd IS NULL AND origin != {JOURNAL} AND NOT {_IS_STAND_IN}
            )"""
        )

    def stand_in_usd(self) -> tuple[float, float]:
        """The cost that the last repair booked for missing calls, and what it held for them."""
        rows = f"(FROM found_calls WHERE {_IS_STAND_IN} QUALIFY serial = max(serial) OVER ())"
        return self._number(f"SELECT sum(cost_usd) FROM {rows}"), self._number(f"SELECT sum(reserved_usd) FROM {rows}")

    def _number(self, query: str) -> float:
        [(value,)] = self._db.execute(query).fetchall()
        return float(value or 0.0)
