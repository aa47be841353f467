"""Lets one user's runs on one machine tell each other of their demand, through small files and without a lock.

A lock would let a frozen run block the others. Each run rewrites only its own file, and stamps it with the machine's
steady clock.
"""

import os
import stat
import time
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec

from episweep.core.shares import SILENCE, ShareNote
from episweep.errors import ConfigError
from episweep.warning import Warnings

# Not `TMPDIR` or `XDG_RUNTIME_DIR`, which differ between a user's shells and jobs, and not a home that machines share.
_ROOT = Path("/tmp")
# The file of a run that was killed is removed by the first run that starts this many seconds later.
_FORGOTTEN = 600.0


class StampedNote(msgspec.Struct):
    at: float
    note: ShareNote


class ShareBoard:
    """The folder of one `api.share`, in which this run has one file."""

    def __init__(self, name: str, warnings: Warnings) -> None:
        self._warnings = warnings
        self.name, self._folder = name, _ROOT / f"episweep-shares-{os.getuid()}"
        self._own = self._folder / f"{name}@{uuid.uuid4().hex}.json"
        try:
            self._make_folder()
            self._remove_forgotten()
            self._own.touch()
        except OSError as error:
            raise ConfigError(f"{self._trouble(error)} Mend or remove that folder, or set api.share=null.") from error

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        found = self._folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
            raise PermissionError("it is not a folder that only you can write to")

    def _trouble(self, error: OSError) -> str:
        return f"api.share={self.name} cannot use {self._folder}: {error.strerror or error}."

    def _warn(self, error: OSError) -> None:
        text = f"{self._trouble(error)} While that lasts, the runs may exceed the quota together."
        self._warnings.add(text, ("share", self.name))

    def read(self) -> list[ShareNote]:
        """The notes of the other runs that are alive."""
        try:
            return self._read()
        except OSError as error:
            self._warn(error)
            return []

    def _read(self) -> list[ShareNote]:
        self._make_folder()  # again, since systems clean /tmp
        others = (path for path in self._folder.glob(f"{self.name}@*.json") if path != self._own)
        return list(filter(None, map(_live_note, others)))

    def _remove_forgotten(self) -> None:
        for path in self._folder.glob("*@*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _FORGOTTEN:
                    path.unlink()

    def write(self, note: ShareNote) -> None:
        try:
            self._make_folder()
            draft = self._own.with_suffix(".tmp")
            draft.write_bytes(msgspec.json.encode(StampedNote(time.monotonic(), note)))
            draft.replace(self._own)
        except OSError as error:
            self._warn(error)

    def leave(self) -> None:
        with suppress(OSError):
            self._own.unlink()


def _live_note(path: Path) -> ShareNote | None:
    try:
        stamped = msgspec.json.decode(path.read_bytes(), type=StampedNote)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    # A stamp from the future is from before the machine was started.
    return stamped.note if abs(time.monotonic() - stamped.at) < SILENCE else None
