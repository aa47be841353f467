"""This module says each warning once, and keeps it with the run, so that `status` and `report` can show it later."""

from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from episweep.storage import warning_log
from episweep.terminal import say

# Past this many, a run's further warnings are only printed.
_MOST_STORED = 200


class Warnings:
    """This gives the warnings of one command or session, each only once.

    `texts` has those given so far. A `quiet` one prints nothing.
    """

    def __init__(self) -> None:
        self.quiet = False
        self._given: dict[Hashable, str] = {}
        self._folder: Path | None = None
        self._stored: set[str] = set()

    @property
    def texts(self) -> list[str]:
        return list(self._given.values())

    def add(self, text: str, key: Hashable = None) -> None:
        """Warn, unless a warning with this `key` (by default, its text) was given before."""
        if (key := key or text) not in self._given:
            self._given[key] = text = text.encode(errors="replace").decode()
            if not self.quiet:
                say(f"Warning: {text}")
            self._store(text)

    def keep_in(self, folder: Path) -> None:
        """Store the warnings so far, and all later ones. Call it only while holding the run's lock."""
        if not self._folder:
            self._folder, self._stored = folder, set(warning_log.read(folder))
            for text in self.texts:
                self._store(text)

    def _store(self, text: str) -> None:
        if self._folder and text not in self._stored and len(self._stored) < _MOST_STORED:
            self._stored.add(text)
            with suppress(OSError):  # A full disk stops the run by itself, with its own message.
                warning_log.append(self._folder, text)
