"""`episweep status`."""

import json
import shlex
from typing import Any

import click

from episweep.results import status as reading
from episweep.results.tables import locate
from episweep.storage.folder import is_run
from episweep.terminal import inert, money
from episweep.unfinished import needs_its_program


@click.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(run: str, as_json: bool) -> None:
    """Show a run's progress, spend and failures, and what it is waiting for."""
    found = reading.status(run)
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    spend = money(found["cost_usd"] or 0.0, found["unpriced_calls"], found["lost_calls"])
    lines = {
        "State": _state(found),
        "Episodes": ", ".join(f"{found[name]:,} {name}" for name in ("planned", "scored", "failed", "pending")),
        "Dropped": found["dropped_cells"]
        and f"{found['dropped_cells']:,} of the cells, left out of these counts and of reports",
        "Judgments": ", ".join(f"{count:,} {name}" for name, count in (found["judgments"] or {}).items()),
        "Now": found["live"] and f"{found['running']:,} episodes, {found['calls_per_second']:,.1f} calls/s",
        "Calls": f"{found['calls']:,}",
        "Spend": spend + (f" of a ${found['budget_usd']:g} budget" if found["budget_usd"] is not None else ""),
        "Lost calls": found["lost_calls"] and _lost(found["lost_reserved_usd"]),
        "By the bill": found["stated_lost_usd"] is not None
        and f"lost calls cost ${found['stated_lost_usd']:g} (budget.lost_usd)",
        "Batches": found["batches"] and _batches(found["batches"]),
        "Failures": ", ".join(f"{count:,} {cause}" for cause, count in found["failures"].items()),
        "Waiting for": found["waiting_for"],
        "Stopped": found["stopped"],
        "Unfinished": found["unfinished"],
        "To go on": (_has_pending(found) or found["unfinished"]) and not found["live"] and _next(run),
    }
    oldest = [("Oldest", _waiting(**episode)) for episode in found["oldest_episodes"]]
    for name, text in [*lines.items(), *oldest, *(("Warning", text) for text in found["warnings"])]:
        if text:
            click.echo(inert(f"{name:<12}{text}"))


def _state(found: dict[str, Any]) -> str:
    if found["live"]:
        return "running"
    return "stopped" if _has_pending(found) else "unfinished" if found["unfinished"] else "finished"


def _has_pending(found: dict[str, Any]) -> bool:
    return bool(found["pending"] or (found["judgments"] or {}).get("pending"))


def _waiting(episode_id: str, waiting_for: str, seconds: float) -> str:
    return f"{episode_id} has waited {seconds:,.0f} s for {waiting_for}"


def _lost(bound: float | None) -> str:
    if bound is None:
        return "may have cost more. Some had no price or no output limit, so there is no bound."
    return f"may have cost up to ${bound:.4f} more" if bound else ""


def _next(run: str) -> str:
    if needs_its_program(folder := locate(run)):
        return "run the program again; it buys only what is missing"
    if is_run(folder):
        return f"episweep resume {shlex.quote(run)}"
    return f'resume each of: episweep sql {shlex.quote(run)} "SELECT DISTINCT run FROM cells WHERE pending > 0"'


def _batches(batches: dict[str, Any]) -> str:
    held = f", at most ${batches['reserved_usd']:.4f}" if batches["reserved_usd"] else ""
    left = f"about {batches['rounds_left']:,}" if batches["rounds_left"] else "one for each further turn of an episode"
    return (
        f"{batches['open']:,} open with {batches['calls']:,} calls{held}. This is round {batches['round']:,}. "
        f"Rounds left, of up to 24 h each: {left}."
    )
