"""`episweep verify`."""

import shlex
import sys
from contextlib import closing
from pathlib import Path

import click

from episweep.errors import ConfigError, Stopped
from episweep.results.tables import connect_record, locate
from episweep.storage import repair as repairing
from episweep.storage import verify as verifying
from episweep.storage.files import StoreError, repair_advice
from episweep.storage.folder import JUDGE_RUN, judge_record, runs_in
from episweep.terminal import inert

_COUNTS = """
    SELECT (SELECT count(*) FROM episodes), (SELECT count(*) FROM calls WHERE status IN ('ok', 'reused')),
        (SELECT coalesce(sum(pending), 0) FROM cells),
        (SELECT count(DISTINCT episode_id) FROM calls ANTI JOIN episodes USING (episode_id)
            WHERE status IN ('ok', 'reused'))
"""


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--repair", is_flag=True, help="Rebuild the run from what is sound, and set the rest aside.")
def verify(run: Path, repair: bool) -> None:
    """Check every file of a run, or of a folder of runs, against its checksum. Exits 1 if any is damaged."""
    try:
        # A run's judges come first, since its table `judgments` is made from their record.
        records = [record for each in runs_in(locate(run)) for record in (judge_record(each), each) if record]
        results = [(_repair if repair else _verify)(folder) for folder in records]
    except (StoreError, PermissionError) as error:
        raise ConfigError(str(error)) from error
    except OSError as error:
        raise Stopped(
            f"Cannot {'repair' if repair else 'read'} {run}: {error}. Check the disk, then try again."
        ) from error
    if not all(results):
        sys.exit(1)


def _verify(folder: Path) -> bool:
    findings = verifying.verify(folder)
    _show(findings)
    if findings.damaged:
        _print(repair_advice(folder))
    return not findings.damaged


def _repair(folder: Path) -> bool:
    outcome = repairing.repair(folder)
    _show(outcome.findings)
    if outcome.set_aside:
        _print(f"Set aside in {outcome.place}: {len(outcome.set_aside):,} files. Nothing was deleted.")
    if outcome.findings.damaged:
        for text in outcome.missing:
            _print(f"Missing: {text}")
        with closing(connect_record(folder)) as db:
            [(ended, replies, pending, begun)] = db.execute(_COUNTS).fetchall()
        _print(f"Repaired. The run has {ended:,} ended episodes and {replies:,} replies.")
        if pending:
            _print(f"{pending:,} episodes are pending. {begun:,} of them have replies, which `resume` replays.")
            _print(
                f"To go on: episweep resume {shlex.quote(str(folder.parent if folder.name == JUDGE_RUN else folder))}"
            )
    return True


def _show(findings: verifying.Findings) -> None:
    for name, problem in findings.damaged.items():
        _print(f"{findings.folder / name} {problem}.")
    for name in findings.unknown:
        _print(f"{findings.folder / name} is not part of the run.")
    verdict = f"{len(findings.damaged):,} damaged" if findings.damaged else "all sound"
    _print(f"Checked {findings.checked:,} files in {findings.folder}: {verdict}.")
    if findings.without_checksum:
        _print(f"{findings.without_checksum:,} are from a release without checksums, and were only decoded.")


def _print(text: str) -> None:
    click.echo(inert(text))
