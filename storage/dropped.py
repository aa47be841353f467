"""Takes dropped cells and their episodes out of the views that reports read."""

from collections.abc import Callable, Mapping

import duckdb
import pyarrow as pa

from episweep.storage import ids
from episweep.storage.plan import Plan

_UNRELATED = ("launches", "prices")
# An episode that a dropped cell shares with another stays, under that other.
_SHARED = "FROM ({}) QUALIFY row_number() OVER (PARTITION BY episode_id ORDER BY cell_id) = 1"


def split(
    queries: Mapping[str, str], plan: Plan, as_file: Callable[[pa.Table], str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The queries without what was dropped, and those of the schema `dropped`: its `cells` and its `calls`."""
    if not (gone := [cell for cell in plan.cells.values() if cell.dropped]):
        return dict(queries), {}
    setups = {cell.setup for cell in gone}
    shared = setups & {cell.setup for cell in plan.cells.values() if not cell.dropped}
    cells, whole, partly = (
        as_file(pa.table({"id": pa.array(list(each), pa.string())}))
        for each in ([cell.id for cell in gone], setups - shared, shared)
    )
    kept = {table: f"FROM ({queries[table]}) WHERE cell_id NOT IN ({cells})" for table in ("cells", "cell_episodes")}
    is_gone = f"{ids.setup_sql()} IN ({whole})"
    if shared:
        kept["episodes"] = _SHARED.format(kept["cell_episodes"])
        left = f"SELECT episode_id FROM ({queries['episodes']}) ANTI JOIN ({kept['cell_episodes']}) USING (episode_id)"
        is_gone += f" OR ({ids.setup_sql()} IN ({partly}) AND episode_id IN ({left}))"
    filtered = {table: f"FROM ({query}) WHERE NOT ({is_gone})" for table, query in queries.items()}
    apart = {
        "cells": f"FROM ({queries['cells']}) WHERE cell_id IN ({cells})",
        "calls": f"FROM ({queries['calls']}) WHERE {is_gone}",
    }
    return filtered | kept | {table: queries[table] for table in _UNRELATED}, apart


def has_dropped(db: duckdb.DuckDBPyConnection) -> bool:
    return bool(db.execute("FROM information_schema.schemata WHERE schema_name = 'dropped'").fetchall())
