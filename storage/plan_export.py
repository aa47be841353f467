"""Writes the tables that come from a run's plan as Parquet, when its writer closes.

The files equal the views of the same names. Most runs get them without DuckDB, whose start would double the cost of
a short command's work on the store.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import parquet, plan_tables
from episweep.storage.manifest import journals, read_manifest
from episweep.storage.plan import CANCELLED, read_plan
from episweep.storage.rows import typed

_COUNTS = dict.fromkeys(["planned", "scored", "failed", "pending"], pa.int64())


def export_plan(folder: Path) -> None:
    plan, manifest = read_plan(folder), read_manifest(folder)
    may_share_episodes = len({cell.setup for cell in plan.cells.values()}) < len(plan.cells)
    if may_share_episodes or journals(folder, manifest):
        # Only the views know which episodes count for which cell then.
        from episweep.storage import views

        views.export_plan(folder)
        return
    tables = plan_tables.tables(plan, manifest.fields)
    tables["cells"] = _with_counts(tables["cells"], [folder / name for name in manifest.files.get("episodes", [])])
    for name, table in tables.items():
        plan_tables.write(folder, name, table)


def _with_counts(cells: pa.Table, episode_files: list[Path]) -> pa.Table:
    scored, failed = _count_outcomes(episode_files)
    rows = []
    for cell in cells.select(["cell_id", "planned", "stopped"]).to_pylist():
        ended = scored[id := cell["cell_id"]] + failed[id]
        planned = ended if cell["stopped"] in CANCELLED else cell["planned"]
        rows.append((planned, scored[id], failed[id], planned - ended))
    columns = {name: cells[name] for name in cells.column_names if name != "stopped"}
    return pa.table(columns | typed(rows, _COUNTS) | {"stopped": cells["stopped"]})


def _count_outcomes(episode_files: Iterable[Path]) -> tuple[Counter[str], Counter[str]]:
    """The scored and the failed episodes of each cell."""
    counts: dict[str, Counter[str]] = {"ok": Counter(), "failed": Counter()}
    for path in episode_files:
        episodes = parquet.columns(path, ["cell_id", "status"])
        for status, by_cell in counts.items():
            ids = episodes["cell_id"].filter(pc.equal(episodes["status"], status))
            by_cell.update({each["values"]: each["counts"] for each in ids.value_counts().to_pylist()})
    return counts["ok"], counts["failed"]
