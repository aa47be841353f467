"""This module has the commands that play episodes: `run`, `resume` and `rescore`."""

import os
import shlex
import sys
from contextlib import chdir
from typing import NoReturn

import click

from episweep import session
from episweep.results.tables import locate
from episweep.runner import Summary, stored_plan
from episweep.storage import places
from episweep.storage.folder import judge_record
from episweep.terminal import inert, money, say
from episweep.upgrades import CONSENT

_OVERRIDES = click.argument("overrides", nargs=-1, metavar="[OVERRIDE]...")


@click.command()
@click.argument("settings", nargs=-1, metavar="[FILE.yaml] [OVERRIDE]...")
@click.option("-m", "--multirun", is_flag=True, hidden=True, expose_value=False)
def run(settings: tuple[str, ...]) -> None:
    """Run a sweep into the folder `out`. On an existing run, do only what is missing.

    \b
    episweep run task=negotiation model=openai/gpt-6-luna,anthropic/claude-sonnet-5-5 \\
        task.max_rounds=5,10 seed='range(50)' budget.usd=20 out=runs/rounds

    Exit codes: 0 done; 1 some episodes failed; 2 bad settings; 3 stopped early, and can be resumed.
    """
    finish(session.run(*settings))


@click.command()
@click.argument("run")
@_OVERRIDES
@click.option("--trust-code", is_flag=True, help="Run the copy of the task's code that the run holds.")
def resume(run: str, overrides: tuple[str, ...], trust_code: bool) -> None:
    """Finish every sweep in RUN, and retry its temporary failures. Overrides, such as budget.usd=50, persist."""
    if command := session.resume_command(run):
        (name, *arguments), directory = command
        context, out = click.get_current_context().find_root(), places.name_of(run)
        assert isinstance(context.command, click.Group)
        if study := context.command.get_command(context, name):
            arguments += [*overrides, "out='{}'".format(out.replace("'", "\\'"))]
            code = _invoke(study, arguments, context, directory)
            # The command has stored the overrides. Other sweeps may have been run into its folder too.
            if code in (0, 1) and (
                judge_record(folder := locate(out)) or any(cell.seeds for cell in stored_plan(folder).cells.values())
            ):
                finish(session.resume(run, *(word for word in overrides if word.startswith("accept_changes="))))
            sys.exit(code)
    finish(session.resume(run, *overrides, trust_code=trust_code))


def _invoke(study: click.Command, arguments: list[str], parent: click.Context, directory: "chdir[str]") -> str | int:
    """The exit code of a study's command."""
    token = session.is_resuming.set(True)
    try:
        with directory, study.make_context(study.name, arguments, parent=parent) as inner:
            study.invoke(inner)
    except SystemExit as error:
        return error.code or 0
    finally:
        session.is_resuming.reset(token)
    return 0


@click.command()
@click.argument("run")
@_OVERRIDES
@click.option("--dry-run", "episode", metavar="EPISODE", help="Replay only this episode, and store nothing.")
@click.option("--undo", is_flag=True, help="Put back the scores that the last rescore replaced.")
def rescore(run: str, overrides: tuple[str, ...], episode: str | None, undo: bool) -> None:
    """Replay RUN's recorded replies through the current task code, and replace the metrics. No call is made.

    Episodes whose prompts no longer match are listed and left as they were; the exit code is then 1. The scores that
    are replaced are kept, for --undo. In a dry run, breakpoint() works in the task's code.
    """
    if undo and (episode is not None or overrides):
        raise click.UsageError("--undo takes nothing but the run.")
    if undo:
        say(f"Put back the earlier scores of {session.undo_rescore(run):,} episodes.")
        return
    if episode is not None:
        lines, matches = session.preview_rescore(run, episode, *overrides)
        click.echo(inert("\n".join(lines)))
        sys.exit(0 if matches else 1)
    count, left = session.rescore(run, *overrides)
    for ended in sorted(left, key=lambda ended: ended.episode):
        click.echo(inert(f"{ended.episode}\t{ended.error}"))
    say(f"Rescored {count:,} episodes. {len(left):,} no longer match the task, and stay as they were.")
    sys.exit(1 if left else 0)


def finish(summary: Summary) -> NoReturn:
    folder = shlex.quote(str(summary.folder))
    counts = ", ".join(f"{getattr(summary, name):,} {name}" for name in ("planned", "scored", "failed", "pending"))
    line = f"{folder}: {counts}; {money(summary.cost_usd, summary.unpriced_calls, summary.lost_calls)}"
    try:
        click.echo(inert(line))
    except OSError:
        # The exit code tells how the run went, also if its output is a closed pipe or on a full disk.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        say(line)
    if summary.stopped:
        # A study that waits for consent after an upgrade has named its own command.
        say("Stopped early." + ("" if CONSENT in summary.stopped else f" To go on: episweep resume {folder}"))
    elif summary.failed:
        say(f"For the causes: episweep status {folder}. To retry what can be: episweep resume {folder}")
    else:
        say(f"For the results: episweep report {folder}")
    sys.exit(summary.exit_code)
