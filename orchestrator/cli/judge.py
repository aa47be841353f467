"""This module has `episweep judge`, which asks a model questions about a run's transcripts."""

import shlex
import sys

import click

from episweep.cli.report import format_option
from episweep.judging.commands import judge_and_report
from episweep.reports.formats import write
from episweep.terminal import say


@click.command()
@click.argument("run")
@click.argument("questions", metavar="FILE.yaml")
@click.argument("settings", nargs=-1, metavar="model=NAME [OVERRIDE]...")
@click.option("--where", metavar="SQL", help="Judge only the scored episodes that meet this condition.")
@click.option("--labels", metavar="FILE", help="Check the judge against these answers: episode_id, and each question.")
@format_option
def judge(
    run: str, questions: str, settings: tuple[str, ...], where: str | None, labels: str | None, form: str
) -> None:
    """Ask a model questions about RUN's transcripts, under the run's quota and budget. Only missing answers are bought.

    \b
    questions:
      polite: {ask: "Did both sides stay polite?", answer: yes_no}
      pressure: {ask: "From 1 to 10, how hard did the seller push?", answer: number}
      tone: {ask: "What was the tone?", answer: [warm, neutral, hostile]}

    Exit codes: 0 done; 1 some judgments failed; 2 bad settings; 3 stopped early, and can be resumed.
    """
    summary, report = judge_and_report(run, questions, settings, where, labels)
    write(report, form, sys.stdout)
    folder = shlex.quote(str(summary.folder))
    counts = f"{summary.scored:,} answered, {summary.failed:,} failed, {summary.pending:,} pending"
    after = (
        f"Stopped early. To go on: episweep resume {folder}"
        if summary.stopped
        else f"By cell: episweep report {folder}"
    )
    say(f"Judgments: {counts}. {after}")
    sys.exit(summary.exit_code)
