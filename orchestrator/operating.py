"""The commands' side of `set`, `stop` and `drop`: they ask the live driver, or take its place if there is none."""

import shlex
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from episweep.errors import ConfigError, Stopped
from episweep.results.tables import locate
from episweep.storage import places
from episweep.storage.folder import has_writer, is_run, judge_record
from episweep.storage.mailbox import ControlAnswer, ControlRequest, Mailbox
from episweep.sweep.operation import read_change
from episweep.terminal import say

_LOOK_EVERY = 0.05
# After this many seconds without an answer, the user is told what the command waits for.
_SLOW = 3.0


def run_folder(run: str) -> Path:
    """A run's judges are operated through the run."""
    if not is_run(folder := locate(run)):
        raise ConfigError(f"{folder} holds no run. Give the folder that was `out` in `run`.")
    return folder.resolve().parent if judge_record(folder.resolve().parent) == folder.resolve() else folder


def set_settings(folder: Path, words: Sequence[str], wait: float) -> str:
    """Gives what to tell the user."""
    read_change(words)
    notes, is_live = _change(folder, ControlRequest("set", list(words)), wait)
    outcome = "The driver has stored and applied" if is_live else "No driver is running. The next one will use"
    return f"{outcome} {' '.join(words)}. {notes}".rstrip()


def drop_cells(folder: Path, ids: Sequence[str], wait: float) -> str:
    return _change(folder, ControlRequest("drop", list(ids)), wait)[0]


def stop(folder: Path, wait: float) -> str:
    """Returns once no call is in flight, and the driver has let go of the run or has had `wait` seconds for that."""
    if not _has_driver(folder):
        return f"No driver is running in {folder}."
    with closing(_Exchange(folder, ControlRequest("stop"))) as exchange:
        if not (answer := exchange.answer(wait)):
            return "The driver ended before it took the request. `episweep status` shows how the run stands."
        say(answer.text)
        if not exchange.is_done():
            raise Stopped("The driver died before its calls in flight were recorded. `episweep status` counts them.")
    deadline = time.monotonic() + wait
    while _has_driver(folder):
        if time.monotonic() > deadline:
            return "No call is in flight, and the driver will send no more. Its program still holds the run open."
        time.sleep(_LOOK_EVERY)
    return f"The driver has stopped. To go on: episweep resume {shlex.quote(str(folder))}"


def _has_driver(folder: Path) -> bool:
    if mirror := places.mirror_of(folder):
        mirror.refresh()
    return has_writer(folder)


def _change(folder: Path, request: ControlRequest, wait: float) -> tuple[str, bool]:
    """Gives the answer's text, and whether it is a live driver's. Making a change twice does no harm."""
    while True:
        if is_live := _has_driver(folder):
            with closing(_Exchange(folder, request)) as exchange:
                if not (answer := exchange.answer(wait)):
                    say("The driver ended before it answered.")
        else:
            answer = _handle_here(folder, request)
        if answer and answer.exit_code:
            raise ConfigError(answer.text) if answer.exit_code == 2 else Stopped(answer.text)
        if answer:
            return answer.text, is_live


def _handle_here(folder: Path, request: ControlRequest) -> ControlAnswer | None:
    """Gives None if a driver has got the lock first."""
    from episweep.runner import Runner

    try:
        runner = Runner(folder, {})
    except ConfigError:
        if _has_driver(folder):
            return None
        raise
    with closing(runner):
        if not runner.project.plan.settings:
            raise ConfigError(f"{folder} holds no sweep: its first command ended before it stored one. Use `run`.")
        return runner.control.handle(request)


class _Exchange:
    """One request in a run's mailbox. Closing withdraws it."""

    def __init__(self, folder: Path, request: ControlRequest) -> None:
        self._folder, self._request, self._mailbox = folder, request, Mailbox(folder)
        self._name = self._put()

    def _put(self) -> str:
        try:
            return self._mailbox.put(self._request)
        except OSError as error:
            raise ConfigError(
                f"Cannot leave a request in {self._folder}: {error.strerror or error}. That takes room there, and "
                "the right to write. SIGTERM stops a driver without either."
            ) from error

    def answer(self, wait: float) -> ControlAnswer | None:
        """Gives None if the driver ends first."""
        began, is_told = time.monotonic(), False
        while True:
            is_alive = _has_driver(self._folder)
            if (answer := self._mailbox.read_answer(self._name, "applied")) or not is_alive:
                return answer
            if not self._mailbox.read(self._name):  # A driver that starts clears the mailbox.
                self._name = self._put()
            if (waited := time.monotonic() - began) > wait:
                raise Stopped(self._give_up(wait))
            if waited > _SLOW and not is_told:
                say(f"The driver has not answered yet. Waiting up to {wait:g} s for it.")
                is_told = True
            time.sleep(_LOOK_EVERY)

    def _give_up(self, wait: float) -> str:
        if self._mailbox.withdraw(self._name):
            return (
                f"The driver took the request, but did not confirm it within {wait:g} s. It is frozen, or its task's "
                "code blocks it, and it will make the change if it goes on. Give this command again to be sure."
            )
        return (
            f"The process that holds {self._folder} did not answer within {wait:g} s, so the request is withdrawn and "
            "nothing has changed. It is frozen, busy with the run's files, or of an older Episweep. "
            "Try again with a longer --wait, or end that process."
        )

    def is_done(self) -> bool:
        """Wait for a stop to be complete. Gives False if the driver dies first."""
        while True:
            is_alive = _has_driver(self._folder) and self._mailbox.read(self._name)
            if (answer := self._mailbox.read_answer(self._name, "done")) or not is_alive:
                return answer is not None
            time.sleep(_LOOK_EVERY)

    def close(self) -> None:
        self._mailbox.withdraw(self._name)
