"""The report's charts. Games and settings get their own panels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from episweep import Chart, Results
from episweep.tasks.negotiation.matchups import Matchup, Row, episode_key, run_column
from episweep.tasks.negotiation.report import tables

_MAX_PANELS = 12
_FRONTIER = "Pareto frontier"


def _panel(matchup: Matchup) -> str:
    return f"{matchup.game} {matchup.settings}".strip()


def _first_panels(rows: Sequence[Row]) -> tuple[list[Row], str]:
    panels = list(dict.fromkeys(row["panel"] for row in rows))
    shown = set(panels[:_MAX_PANELS])
    remark = f" Only the first {_MAX_PANELS} of {len(panels)} panels are shown." if len(panels) > len(shown) else ""
    return [row for row in rows if row["panel"] in shown], remark


def offers(results: Results, matchups: Sequence[Matchup]) -> Iterator[Chart]:
    if not any(matchup.games for matchup in matchups):
        return
    run = run_column(results)
    matchup_of = {cell: matchup for matchup in matchups for cell in matchup.cells}
    totals: dict[tuple[str, str, int], list[float]] = defaultdict(lambda: [0, 0])
    # A column that never held a value may be absent, so it is read by name through a union.
    for row in results.rows(
        f"SELECT {run} AS run_name, cell_id, side, round, sum(message_u) AS total, count(message_u) AS offers "
        "FROM (FROM turns UNION ALL BY NAME SELECT NULL::DOUBLE AS message_u WHERE false) "
        f"JOIN episodes USING ({episode_key(run)}) WHERE task = 'negotiation' AND message_u IS NOT NULL GROUP BY ALL"
    ):
        if matchup := matchup_of.get((row["run_name"], row["cell_id"])):
            total = totals[_panel(matchup), matchup.players[int(row["side"])], int(row["round"])]
            total[:] = total[0] + row["total"], total[1] + row["offers"]
    rows, remark = _first_panels(
        [
            {"panel": panel, "model": model, "round": round, "asked": total / count, "offers": count}
            for (panel, model, round), (total, count) in sorted(totals.items())
        ]
    )
    if rows:
        yield Chart(
            "offers_over_rounds",
            "What each model asks for, round by round",
            "line",
            rows,
            x="round",
            y="asked",
            series="model",
            panel="panel",
            x_label="Round",
            y_label="Worth of own public offer",
            caption=f"Complete offers against all opponents. Late rounds hold only the games still going.{remark}",
        )


def deals(matchups: Sequence[Matchup]) -> Iterator[Chart]:
    points: dict[tuple[str, str, float, float], int] = defaultdict(int)
    for matchup in matchups:
        for u0, u1 in matchup.frontier:
            points[_panel(matchup), _FRONTIER, u0, u1] = 0
        for game in matchup.games:
            if game["soft"]:
                kind = "optimal deal" if game["pareto_optimal"] else "dominated deal"
                points[_panel(matchup), kind, round(game["u0"], 4), round(game["u1"], 4)] += 1
    rows, remark = _first_panels(
        [dict(zip(("panel", "kind", "u0", "u1"), point, strict=True), deals=n) for point, n in sorted(points.items())]
    )
    if any(row["deals"] for row in rows):
        yield Chart(
            "deals_and_frontier",
            "Deals against the Pareto frontier",
            "scatter",
            rows,
            x="u0",
            y="u1",
            series="kind",
            panel="panel",
            joined=[_FRONTIER],
            x_label="Payoff of side 0",
            y_label="Payoff of side 1",
            caption=f"One point for each deal that any pair reached, however often.{remark}",
        )


def head_to_head(found: tables.Estimates) -> Iterator[Chart]:
    rows, remark = _first_panels(
        [
            {"panel": row["settings"], "model": row["model"], "opponent": row["opponent"], "U": row["U"]}
            for row in tables.rows(found, "head_to_head", ["U"])
            if row["U"] is not None
        ]
    )
    if rows:
        yield Chart(
            "head_to_head_payoff",
            "Head to head: mean payoff",
            "heatmap",
            rows,
            x="opponent",
            y="model",
            value="U",
            panel="panel" if rows[0]["panel"] else None,
            x_label="Opponent",
            y_label="Model",
            caption=f"U of the row's model against the column's, with no deal as 0.{remark}",
        )
