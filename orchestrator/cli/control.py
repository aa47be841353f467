"""The commands that operate a run from outside its driver: `set`, `stop` and `drop`."""

import click

from episweep import operating
from episweep.terminal import inert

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
