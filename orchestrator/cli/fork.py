"""This module has `episweep fork`, which plays on from a call of recorded episodes."""

import click

from episweep.cli.play import finish
from episweep.forking import command


@click.command()
@click.argument("run")
@click.argument("settings", nargs=-1, metavar="[EPISODE] [OVERRIDE]...")
@click.option("--at", required=True, metavar="N|all", help="The number of the call to draw again, or every call.")
@click.option("--where", metavar="SQL", help="Fork the episodes that meet this condition.")
@click.option("--reply", metavar="TEXT", help="In the changed arm, answer that call with this text.")
@click.option("--samples", type=int, default=20, show_default=True, help="Forks for each parent, call and arm.")
def fork(run: str, settings: tuple[str, ...], at: str, where: str | None, reply: str | None, samples: int) -> None:
    """Replay episodes of RUN up to a call for free, and play on from there into the new run `out`.

    \b
    episweep fork runs/rent 3f2a9c01b7de-4 --at 6 --reply "My last offer is 900." out=runs/what-if
    episweep fork runs/rent --where "metrics.soft = 0" --at 6 model=openai/gpt-6.1-sol out=runs/stronger

    The arm `control` draws that call again. The arm `changed` has --reply, or other models or sampling from that call
    on. Without EPISODE or --where, every scored episode is a parent. The exit codes are those of `run`.
    """
    number = int(at) if at.isascii() and at.isdigit() else at
    finish(command.fork(run, *settings, at=number, where=where, reply=reply, samples=samples))  # type: ignore[arg-type]
