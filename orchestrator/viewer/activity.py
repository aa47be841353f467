"""This module makes the overview's charts of a run over time."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import accumulate
from typing import Any

from episweep.authoring.report import Chart, Results
from episweep.reports.costs import Totals
from episweep.storage.dropped import has_dropped
from episweep.storage.judgments import has_judges

_STEPS = 60
_SENT = "SELECT model, started_at, cost_usd FROM calls WHERE status != 'reused'"
_OF_DROPPED = "SELECT model, started_at, cost_usd FROM dropped.calls WHERE status != 'reused'"
_OF_JUDGES = "SELECT model || ' (judge)', started_at, cost_usd FROM judge.calls"


def activity(results: Results, totals: Totals) -> Iterator[Chart]:
    sent = _SENT + (f" UNION ALL {_OF_JUDGES}" if has_judges(results.db) else "")
    sent += f" UNION ALL {_OF_DROPPED}" if has_dropped(results.db) else ""
    (span,) = results.rows(f"SELECT min(started_at) AS first, max(started_at) AS last FROM ({sent})")
    if span["first"] is None:
        return
    # A step under a second would turn even pacing into spikes.
    step = max((span["last"] - span["first"]).total_seconds() / _STEPS, 1.0) * 1.000001
    found: dict[str, dict[int, dict[str, Any]]] = {}
    for row in results.rows(
        f"""
        SELECT model, floor((epoch_us(started_at) - epoch_us(?::TIMESTAMP)) / ?)::INTEGER AS step,
               count(*) AS calls, sum(cost_usd) AS cost_usd
        FROM ({sent}) GROUP BY ALL ORDER BY ALL
        """,
        span["first"],
        step * 1e6,
    ):
        found.setdefault(row["model"], {})[row["step"]] = row
    steps = range(max(max(own) for own in found.values()) + 1)
    times = [span["first"] + timedelta(seconds=step * index) for index in range(len(steps) + 1)]
    if totals.cost_usd:
        spend = [
            {"model": model, "time": time, "spent_usd": spent}
            for model, own in found.items()
            if any(row["cost_usd"] is not None for row in own.values())
            for time, spent in zip(
                times, accumulate((own.get(i, {}).get("cost_usd") or 0 for i in steps), initial=0), strict=True
            )
        ]
        caption = f"Leaves out {totals.unpriced_calls:,} unpriced and {totals.lost_calls:,} lost calls."
        yield _over_time("spend_over_time", "Spend over time", spend, "spent_usd", "USD", caption)
    if len(steps) > 10:
        # The last step has only begun, and would read as a collapse of the rate.
        rates = [
            {"model": model, "time": times[index], "rpm": own.get(index, {}).get("calls", 0) * 60 / step}
            for model, own in found.items()
            for index in steps[:-1]
        ]
        yield _over_time("calls_over_time", "Requests over time", rates, "rpm", "requests a minute", _quotas(results))


def _over_time(name: str, title: str, rows: list[dict[str, Any]], y: str, label: str, caption: str) -> Chart:
    return Chart(
        name,
        title,
        "line",
        rows,
        "time",
        y,
        "model",
        x_label=f"UTC, from {rows[0]['time']:%Y-%m-%d}",
        y_label=label,
        caption=caption,
    )


def _quotas(results: Results) -> str:
    latest = "SELECT model, arg_max(rpm, since) AS rpm FROM prices WHERE rpm IS NOT NULL GROUP BY ALL ORDER BY ALL"
    stated = [f"{row['rpm']:,.0f} for {row['model']}" for row in results.rows(latest)]
    return f"The stated quota is {', '.join(stated)}." if stated else ""
