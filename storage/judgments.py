"""The views of a run's judges, which join their record to the study's, and the Parquet file of `judgments`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import duckdb
import pyarrow as pa

from episweep.storage import files, ids, parquet
from episweep.storage.folder import JUDGE_RUN
from episweep.storage.manifest import Manifest, read_manifest
from episweep.storage.plan import NUMBER, YES_NO, Plan
from episweep.storage.rows import typed
from episweep.storage.step_kinds import ONCE, REWIND, SANDBOX, STEP, TOOL

T = TypeVar("T")
TABLE = "judgments"
_LITTLE_MEMORY = "192MB"
_FILE = f"{TABLE}/{TABLE}.parquet"
_ROWS_AT_ONCE = 20_000
# A judgment's case is such a version of a transcript. A record grows, or is played anew after a repair, perhaps to the
# same counts. A mere replay keeps the time of its end.
VERSIONS = f"""
    SELECT episode_id,
        concat_ws(' ', episode_id, calls, output_tokens, coalesce(steps, 0), epoch_us(ended_at)) AS version,
        calls, input_tokens + output_tokens AS tokens, ended_at
    FROM ({{episodes}}) LEFT JOIN (
        SELECT episode_id, count(*) AS steps FROM ({{steps}})
        WHERE coalesce(kind, '{STEP}') IN {(STEP, TOOL, ONCE, SANDBOX, REWIND)} GROUP BY ALL
    ) USING (episode_id)
    WHERE status = 'ok'
"""
JUDGED_ID = "split_part({}, ' ', 1)"
_QUESTIONS = "SELECT asked.*, pending FROM ({asked}) asked JOIN ({cells}) USING (cell_id) ORDER BY place"
_JUDGMENTS = f"""
    SELECT {JUDGED_ID.format("case_id")} AS episode_id, question, asked.model, status, {{answer}} AS answer,
        CASE kind WHEN '{YES_NO}' THEN ({{answer}} = 'yes')::DOUBLE WHEN '{NUMBER}' THEN try_cast({{answer}} AS DOUBLE)
        END AS value,
        coalesce(error, {{reason}}) AS reason, cause, ended.episode_id AS judgment_id
    FROM ({{episodes}}) ended JOIN ({{asked}}) asked ON setup = {ids.setup_sql("ended.episode_id")}
    WHERE case_id IN (SELECT version FROM ({{versions}}))
"""
PUBLIC = "SELECT * EXCLUDE (cause, judgment_id) FROM ({})"


def queries(
    study: Mapping[str, str],
    judges: Mapping[str, str],
    plan: Plan,
    manifest: Manifest,
    as_file: Callable[[pa.Table], str],
) -> dict[str, str]:
    """The views of the schema `judge`, from the queries of both records and the judges' plan and manifest."""
    asked = as_file(_asked(plan))
    stored = {field.name for field in manifest.fields.get("episodes.metrics", ())}
    said = {name: f"metrics.{name}::VARCHAR" if name in stored else "NULL::VARCHAR" for name in ("answer", "reason")}
    versions = VERSIONS.format(episodes=study["episodes"], steps=study["steps"])
    return {
        "calls": judges["calls"],
        "episodes": judges["episodes"],
        "questions": _QUESTIONS.format(asked=asked, cells=judges["cells"]),
        TABLE: _JUDGMENTS.format(episodes=judges["episodes"], asked=asked, versions=versions, **said),
    }


def _asked(plan: Plan) -> pa.Table:
    """One row for each question, in its present wording, and each of its judges."""
    rows: list[tuple[object, ...]] = []
    for name, question in plan.questions.items():
        kind, choices = (question.answer, []) if isinstance(question.answer, str) else ("choice", question.answer)
        for model, cell in question.cells.items():
            rows.append(
                (name, model, question.ask, kind, question.labels, cell, plan.cells[cell].setup, choices, len(rows))
            )
    texts = dict.fromkeys(["question", "model", "ask", "kind", "labels", "cell_id", "setup"], pa.string())
    return pa.table(typed(rows, texts | {"choices": pa.list_(pa.string()), "place": pa.int64()}))


def has_judges(db: duckdb.DuckDBPyConnection) -> bool:
    return bool(db.execute("FROM information_schema.schemata WHERE schema_name = 'judge'").fetchall())


def in_little_memory(db: duckdb.DuckDBPyConnection, work: Callable[[], T]) -> T:
    """Have joins of a large run's ids go to the disk. If DuckDB cannot do with so little, the work starts again."""
    db.execute(f"SET threads = 1; SET memory_limit = '{_LITTLE_MEMORY}'")
    try:
        return work()
    except duckdb.OutOfMemoryException:
        db.execute("SET memory_limit = '80%'")
        return work()
    finally:
        db.execute("SET memory_limit = '80%'; RESET threads")


def file_of(run: Path, manifest: Manifest) -> Path:
    """Where the table is as plain Parquet. A task's own table of this name keeps its folder."""
    return run / JUDGE_RUN / _FILE if TABLE in manifest.files else run / _FILE


def export(run: Path, db: duckdb.DuckDBPyConnection) -> None:
    path = file_of(run, read_manifest(run))
    path.parent.mkdir(exist_ok=True)
    reader = db.sql(PUBLIC.format(f"FROM judge.{TABLE}")).to_arrow_reader(_ROWS_AT_ONCE)
    parquet.write(draft := path.with_suffix(".tmp"), reader.schema, (pa.table(batch) for batch in reader))
    files.publish(draft, path)
