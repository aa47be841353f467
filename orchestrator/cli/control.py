"""The commands that operate a run from outside its driver: `set`, `stop` and `drop`."""

import click

from episweep import operating
from episweep.terminal import inert, say

_MOST_LISTED = 20
_WAIT = click.option(
    "--wait",
    type=click.FloatRange(0, min_open=True),
    default=30.0,
    metavar="SECONDS",
    help="Give up if the driver has not answered by then. Default 30.",
)


@click.command("set")
@click.argument("run")
@click.argument("settings", nargs=-1, required=True, metavar="KEY=VALUE...")
@_WAIT
def set_(run: str, settings: tuple[str, ...], wait: float) -> None:
    """Change budget.usd, concurrency, paused, or a quota such as api.rpm or models.NAME.api.rpm.

    It returns once the driver has stored and applied the change. Without a driver, it stores it for the next one.

    \b
    episweep set runs/rounds budget.usd=80 concurrency=200

    Exit codes: 0 done; 2 refused; 3 the driver did not answer.
    """
    click.echo(inert(operating.set_settings(operating.run_folder(run), settings, wait)))


@click.command()
@click.argument("run")
@_WAIT
def stop(run: str, wait: float) -> None:
    """Have RUN's driver send nothing new, record every call in flight, and end with exit 3.

    It returns once that is done. `episweep resume` goes on later.
    """
    click.echo(inert(operating.stop(operating.run_folder(run), wait)))


@click.command()
@click.argument("run")
@click.argument("settings", nargs=-1, required=True, metavar="KEY=VALUE...")
@click.option("--dry-run", is_flag=True, help="List the cells, and change nothing.")
@_WAIT
def drop(run: str, settings: tuple[str, ...], dry_run: bool, wait: float) -> None:
    """Cancel the cells that have all these settings, and leave them out of `resume` and reports.

    KEY is model, task, task.NAME, roles.NAME, sampling.NAME or cell, and VALUE may be a list: a,b. The cells' rows and
    cost stay in the run. Running them again brings them back.

    \b
    episweep drop runs/rounds model=openai/gpt-6-luna task.max_rounds=10
    """
    from episweep.dropping import chosen_cells
    from episweep.reports.values import plural

    cells = chosen_cells(folder := operating.run_folder(run), settings)
    note = "" if dry_run else operating.drop_cells(folder, [cell["cell_id"] for cell in cells], wait)
    for cell in cells if dry_run else cells[:_MOST_LISTED]:
        click.echo(inert(f"{cell['cell_id']}  {cell['cell']}"))
    scored, pending = (sum(cell[name] for cell in cells) for name in ("scored", "pending"))
    what = f"{plural(len(cells), 'cell')}, with {scored:,} scored and {pending:,} pending episodes"
    say(f"That would drop {what}." if dry_run else f"Dropped {what}. Their rows and cost stay. {note}".rstrip())
