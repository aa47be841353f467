"""This module tells whether a run has work left that its plan does not list yet.

A program that holds a `Session` asks for its episodes as it goes, and a sweep to a precision plans one round at a time.
Cut off between two plays, either leaves no episode pending, so counts alone would call the run finished.
"""

import json
from contextlib import suppress
from pathlib import Path

from episweep.storage import files
from episweep.storage.plan import Plan, read_plan

# The name of any program that is not a study's command.
PYTHON = "python"
_FILE = "unfinished.json"


class ProgramMark:
    """This marks a run as unfinished from a program's first write to its end. Use it under the run's lock."""

    def __init__(self, folder: Path, program: str) -> None:
        self._folder, self._program = folder.absolute(), program
        self._is_set = False

    def set(self) -> None:
        if not self._is_set:
            _write(self._folder, {*programs(self._folder), self._program})
            self._is_set = True

    def end(self, is_finished: bool) -> None:
        """Remove the mark if the program is finished. One that has only read the run leaves an earlier mark alone."""
        was_set, self._is_set = self._is_set, False
        if was_set and is_finished:
            # A mark that stays errs on the safe side, and must not keep the run from closing.
            with suppress(OSError):
                _write(self._folder, {*programs(self._folder)} - {self._program})


def programs(run: Path) -> list[str]:
    """Name the programs that have written to the run and have not reached their end."""
    try:
        return files.read(run / _FILE, list[str])
    except FileNotFoundError:
        return []
    except files.StoreError:
        return [PYTHON]


def _write(run: Path, names: set[str]) -> None:
    if names:
        files.write(run / _FILE, json.dumps(sorted(names)).encode())
    else:
        (run / _FILE).unlink(missing_ok=True)


def reason(run: Path) -> str | None:
    """Say why a run without a driver is unfinished even if no episode is pending, or give None."""
    plan = read_plan(run)
    reasons = [_program_reason(name, plan) for name in programs(run)]
    if any(cell.spare and not (cell.stopped or cell.dropped) for cell in plan.cells.values()):
        reasons.append("The sweep has not reached its precision.")
    return " ".join(reasons) or None


def needs_its_program(run: Path) -> bool:
    """Tell whether the run waits for a program that `episweep resume` cannot start."""
    return bool(names := programs(run)) and names != [_resumed_command(read_plan(run))]


def _resumed_command(plan: Plan) -> str | None:
    return next(iter(plan.settings.get("resume_with") or ()), None)


def _program_reason(name: str, plan: Plan) -> str:
    if name == PYTHON:
        return "A Python program did not reach the end of its Session. Run that program again."
    return f"`episweep {name}` did not finish." + " Run it again." * (name != _resumed_command(plan))
