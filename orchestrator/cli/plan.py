"""This module has `episweep plan`, which prints a sweep's counts and its likely cost and time."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import click

from episweep import terminal
from episweep.planning.evidence import OWN
from episweep.preview import preview
from episweep.reports.grid import grid, terminal_width
from episweep.results.tables import locate
from episweep.terminal import inert, money

_MOST_ROWS = 200
_COUNTS = ("planned", "scored", "failed", "pending")


@click.command()
@click.argument("settings", nargs=-1, metavar="[FILE.yaml] [OVERRIDE]...")
@click.option("--pilot", "pilots", multiple=True, metavar="RUN", help="Also estimate from the episodes of this run.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("-m", "--multirun", is_flag=True, hidden=True, expose_value=False)
def plan(settings: tuple[str, ...], pilots: tuple[str, ...], as_json: bool) -> None:
    """Check and count the sweep that `run` would play, and estimate its calls, cost and time.

    It makes no call and writes nothing. For a narrow range, run a few seeds first, then plan with the same `out`.

    Exit codes: 0, also if keys or prices are missing; 2 bad settings.
    """
    # Importing the modules beside a task file would leave a __pycache__.
    sys.dont_write_bytecode |= terminal.is_command
    found = preview(settings, [locate(pilot) for pilot in pilots])
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    click.echo(_table(found["cells"]) + "\n")
    for name, text in _lines(found):
        click.echo(inert(f"{name:<12}{text}"))


def _table(cells: list[dict[str, Any]]) -> str:
    shown = cells[:_MOST_ROWS]
    columns = [
        ("cell", False, [cell["label"] for cell in shown]),
        *((name, True, [f"{cell[name]:,}" for cell in shown]) for name in _COUNTS),
        ("calls to go", True, [_span(cell["calls"], _count) for cell in shown]),
        ("cost to go", True, [_span(cell["cost_usd"], _dollars) for cell in shown]),
        ("rests on", False, [cell["basis"] or "" for cell in shown]),
    ]
    more = f"\n... and {len(cells) - len(shown):,} more cells, which --json lists." if shown != cells else ""
    return grid(columns, terminal_width()) + more


def _lines(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    counts = ", ".join(f"{found[name]:,} {name}" for name in _COUNTS)
    yield "Run", found["out"] or "a new folder under runs/"
    yield "Episodes", f"{counts}, in {len(found['cells']):,} cell{'s' * (len(found['cells']) > 1)}"
    if found["spent_usd"] or found["unpriced_calls"] or found["lost_calls"]:
        yield "Spent", money(found["spent_usd"], found["unpriced_calls"], found["lost_calls"])
    if found["episodes"]["high"]:
        yield from _estimate(found)
    else:
        yield "To play", "nothing"
    for model, variable in found["missing_keys"].items():
        yield "No key", f"{model} needs {variable}. Export it, or set api.key_env."
    for model in found["unknown_prices"]:
        refusal = " Until then, `run` refuses budget.usd." if found["budget"] else ""
        yield "No price", f"{model} has none. Set api.price.input and api.price.output.{refusal}"
    for pool in found["unknown_quotas"]:
        yield "No quota", f"None is known for {pool}, so it may take longer. For a provider, set api.rpm and api.tpm."
    yield from (("Warning", warning) for warning in found["warnings"])


def _estimate(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    more = f", then up to {extra:,} more" if (extra := found["episodes"]["high"] - found["to_play"]) else ""
    yield "To play", f"{found['to_play']:,} episodes{more and more + ' until the precision is reached'}"
    if reuse := found["reuse"]:
        worth = "an unknown sum" if reuse["saved_usd"] is None else _dollars(reuse["saved_usd"])
        saving = f"{reuse['calls']:,} calls or more, which saves {worth}; the lines below leave those out"
        yield (
            "Reuse",
            f"{reuse['episodes']:,} episodes have a twin" + (f", and take {saving}" if reuse["calls"] else ""),
        )
    yield "Calls", _span(found["calls"], _count)
    cost = _span(found["cost_usd"], _dollars)
    if found["cost_usd"] and found["spent_usd"]:
        cost += f" more, so {_span(found['total_usd'], _dollars)} in all"
    elif not found["cost_usd"] and (priced := [c["cost_usd"] for c in found["cells"] if c["cost_usd"] and c["basis"]]):
        known = {end: sum(each[end] for each in priced) for end in ("low", "high")}
        cost += f"; the cells with a price take {_span(known, _dollars)}"
    yield "Cost", cost
    yield "Time", _span(found["hours"], _duration)
    if found["batch_rounds"]:
        yield "Batches", f"{_span(found['batch_rounds'], '{:,}'.format)} rounds, each of up to 24 hours"
    if budget := found["budget"]:
        verdict = {True: "is enough", None: "may not be enough", False: "is not enough"}[budget["is_enough"]]
        yield "Budget", f"{_dollars(budget['left_usd'])} of {_dollars(budget['usd'])} is left, which {verdict}"
    yield "Limit", found["limit"]
    for each in found["rests_on"]:
        yield "Rests on", f"{each['text']} ({each['cells']:,} cell{'s' * (each['cells'] > 1)})"
    if any(each["basis"] != OWN for each in found["rests_on"]):
        yield "", "That is rough. For a narrow range, run 10 seeds or more, then plan with the same `out`."
    elif (calls := found["calls"])["high"] > 4 * calls["low"] and found["episodes"]["high"] == found["to_play"]:
        yield "", "The range narrows as more seeds end."


def _span(ends: Mapping[str, float] | None, show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(show(ends[end]) for end in ("low", "high"))) if ends else "unknown"


def _count(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}"


def _dollars(value: float) -> str:
    return f"${value:,.{0 if value >= 100 or not value else 2 if value >= 0.1 else 4}f}"


def _duration(hours: float) -> str:
    if hours >= 1.5:
        return f"{hours:,.{int(hours < 10)}f} hours"
    return f"{hours * 60:.0f} minutes" if hours * 60 >= 1.5 else f"{hours * 3600:.0f} s"
