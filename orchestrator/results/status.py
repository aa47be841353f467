"""How a run stands, from its tables and from what its driver last published."""

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from episweep import unfinished
from episweep.authoring.report import Results
from episweep.results.tables import connect, connect_judged, locate
from episweep.storage import batch_receipts, spend, warning_log
from episweep.storage.folder import has_writer, judge_record, runs_in
from episweep.storage.judgments import has_judges
from episweep.storage.plan import DROPPED, read_plan

_EPISODES = """
    SELECT count(*) FILTER (status = 'ok') AS scored, count(*) FILTER (status = 'failed') AS failed,
        (SELECT coalesce(sum(pending), 0) FROM cells) AS pending
    FROM episodes
"""
_MONEY = f"SELECT count(*) FILTER (status != 'reused') AS calls, sum(cost_usd) AS cost_usd, {spend.GAPS} FROM calls"
_LONGEST = """
    SELECT max(n) FROM (
        SELECT count(*) AS n FROM calls SEMI JOIN (FROM episodes WHERE status = 'ok') USING (episode_id)
        WHERE status = 'ok' AND batch_id IS NOT NULL GROUP BY episode_id
    )
"""
_JUDGMENTS = """
    SELECT count(*) FILTER (status = 'ok') AS answered, count(*) - answered AS failed,
        (SELECT coalesce(sum(pending), 0) FROM judge.questions) AS pending
    FROM judge.judgments
"""
_FAILURES = "SELECT cause, count(*) AS n FROM episodes WHERE status = 'failed' GROUP BY ALL ORDER BY n DESC, cause"


def episode_counts(results: Results) -> dict[str, int]:
    """An ended episode counts once, however many cells share it."""
    (counts,) = results.rows(_EPISODES)
    return {"planned": sum(counts.values()), **counts}


def status(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """`cost_usd` is None if no call has a known cost, and `lost_reserved_usd` if a lost call has no bound."""
    with closing(connect(folder := locate(folder))) as db:
        found: dict[str, Any] = episode_counts(Results(db)) | Results(db).rows(_MONEY)[0]
        found["dropped_cells"] = Results(db).rows("SELECT count(*) AS n FROM cells WHERE stopped = ?", DROPPED)[0]["n"]
        found["failures"] = _failures(Results(db))
        runs = runs_in(folder)
        found["judgments"] = Results(db).rows(_JUDGMENTS)[0] if has_judges(db) else None
        found["batches"] = _batches(db, runs, found["pending"])
    if found["dropped_cells"]:
        with closing(connect_judged(folder)) as db:
            found |= episode_counts(Results(db)) | {"failures": _failures(Results(db))}
    if not found["calls"]:
        found["cost_usd"] = 0.0
    is_judging = bool(found["judgments"] and found["judgments"]["pending"])
    live = [_reading(next(filter(has_writer, reversed(_records(run))), run)) for run in runs if has_writer(run)]
    last = _reading(_records(runs[0])[-1 if is_judging and not found["pending"] else 0]) if len(runs) == 1 else {}
    operation = read_plan(runs[0]).settings.get("operation", {}) if len(runs) == 1 else {}
    stopped = last.get("stopped") or (None if live else "The run was cut off.")
    reason = " ".join(dict.fromkeys(filter(None, (unfinished.reason(run) for run in runs if not has_writer(run)))))
    return found | {
        "unfinished": reason or None,
        "live": bool(live),
        "budget_usd": operation.get("budget", {}).get("usd"),
        "stated_lost_usd": operation.get("budget", {}).get("lost_usd"),
        **{name: sum(each.get(name, 0) for each in live) for name in ("running", "in_flight", "calls_per_second")},
        "seconds_left": last.get("seconds_left") if live else None,
        "waiting_for": "; ".join(filter(None, (each.get("waiting_for") for each in live))) or None,
        "oldest_episodes": [episode for each in live for episode in each.get("oldest_episodes", ())],
        "stopped": stopped if (found["pending"] or is_judging) and (last or len(runs) == 1) else None,
        "quotas": [quota for each in live or [last] for quota in each.get("quotas", ())],
        "warnings": stored_warnings(folder),
    }


def _failures(results: Results) -> dict[str, int]:
    return {row["cause"]: row["n"] for row in results.rows(_FAILURES)}


def stored_warnings(folder: Path) -> list[str]:
    """The warnings of a run, or of all runs in a folder."""
    records = (record for run in runs_in(folder) for record in _records(run))
    return list(dict.fromkeys(text for record in records for text in warning_log.read(record)))


def _records(run: Path) -> list[Path]:
    """The study's folder, and that of its judges if it has any."""
    return [run, *filter(None, [judge_record(run)])]


def _batches(db: Any, runs: list[Path], pending: int) -> dict[str, Any] | None:
    """The providers' open batches. Their calls have no rows yet. `rounds_left` is None until an episode is scored."""
    if not (found := [receipt for run in runs for each in _records(run) for receipt in batch_receipts.read_all(each)]):
        return None
    [(longest,)] = db.execute(_LONGEST).fetchall() if pending else [(1,)]  # A judgment is one call.
    calls, round = sum(receipt.calls for receipt in found), min(receipt.round for receipt in found)
    later_waves = max(0, pending - 1) // calls
    return {
        "open": len(found),
        "calls": calls,
        "reserved_usd": sum(receipt.reserved_usd for receipt in found),
        "round": round,
        "rounds_left": longest and max(1, longest - round + 1) + later_waves * longest,
    }


def _reading(run: Path) -> dict[str, Any]:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((run / "live.json").read_bytes(), type=dict[str, Any])
    return {}
