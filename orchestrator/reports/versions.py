"""This module shows a task's own report one version of the task, since a report pools cells and versions do not mix."""

from dataclasses import replace

from episweep.authoring.report import Results
from episweep.reports.schema import literal

_BY_EPISODE = "SELECT table_name FROM information_schema.columns WHERE column_name = 'episode_id'"


def outdated(results: Results) -> set[str]:
    """The cells of tasks that have a higher version in the run."""
    query = "SELECT cell_id FROM cells QUALIFY task_version < max(task_version) OVER (PARTITION BY task)"
    return {row["cell_id"] for row in results.rows(query)}


def without(results: Results, cells: set[str]) -> Results:
    """The same tables on a connection of their own, less the rows of these cells and their episodes."""
    if not cells:
        return results
    db, listed = results.db.cursor(), ", ".join(map(literal, cells))
    by_cell = f"cell_id NOT IN ({listed})"
    by_episode = f"episode_id NOT IN (SELECT episode_id FROM memory.main.episodes WHERE cell_id IN ({listed}))"
    filters = {table: by_episode for (table,) in db.sql(_BY_EPISODE).fetchall()}
    for table, kept in (filters | dict.fromkeys(["cells", "episodes", "cell_episodes"], by_cell)).items():
        db.execute(f'CREATE TEMP VIEW "{table}" AS FROM memory.main."{table}" WHERE {kept}')
    return replace(results, db=db)
