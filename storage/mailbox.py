"""How `set`, `stop` and `drop` reach a run's driver: through small files, each written once under a name of its own."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar, get_args

import msgspec
from msgspec import Struct

from episweep.storage import places
from episweep.storage.files import MissingObject

T = TypeVar("T")
# No table can have this name.
FOLDER = "control-requests"
# A driver has `taken` a request before it acts on it, and then `applied` or refused it. A stop is `done` later.
Stage = Literal["taken", "applied", "done"]


class ControlRequest(Struct):
    """`words` has the KEY=VALUE overrides of `set`, or the ids of the cells to `drop`."""

    command: Literal["set", "stop", "drop"]
    words: list[str] = []


class ControlAnswer(Struct):
    """What the command is to print. An `exit_code` other than 0 means that nothing was changed."""

    text: str = ""
    exit_code: int = 0


class Mailbox:
    """A file that is still being written reads as one that is not there yet. In a bucket, the files are objects."""

    def __init__(self, run: Path) -> None:
        self._folder = run / FOLDER
        self._mirror = places.mirror_of(run)

    def put(self, request: ControlRequest) -> str:
        """Gives the request's name. Names sort by time."""
        self._write(f"{(name := f'{time.time_ns():020}-{os.urandom(6).hex()}')}.request", request)
        return name

    def names(self) -> list[str]:
        """Every name that has a request or an answer, oldest first."""
        if mirror := self._mirror:
            # A driver that may have been replaced leaves the requests to the other.
            is_replaced = mirror.uploader and not mirror.uploader.lease.is_fresh
            return [] if is_replaced else sorted({Path(each.key).stem for each in mirror.objects.below(FOLDER)})
        try:
            return sorted({path.stem for path in self._folder.iterdir()})
        except FileNotFoundError:
            return []

    def read(self, name: str) -> ControlRequest | None:
        return self._read(f"{name}.request", ControlRequest)

    def answer(self, name: str, stage: Stage, answer: ControlAnswer) -> None:
        self._write(f"{name}.{stage}", answer)

    def read_answer(self, name: str, stage: Stage) -> ControlAnswer | None:
        return self._read(f"{name}.{stage}", ControlAnswer)

    def withdraw(self, name: str) -> bool:
        """Remove a request and its answers. Gives whether a driver had taken it; if not, none will act on it.

        That holds because a driver reads the request again after it has said `taken`.
        """
        self._remove(f"{name}.request")
        was_taken = self.read_answer(name, "taken") is not None
        for stage in get_args(Stage):
            self._remove(f"{name}.{stage}")
        return was_taken

    def _write(self, file: str, content: Struct) -> None:
        if self._mirror:
            self._mirror.objects.put(f"{FOLDER}/{file}", msgspec.json.encode(content))
        else:
            self._folder.mkdir(exist_ok=True)
            (self._folder / file).write_bytes(msgspec.json.encode(content))

    def _read(self, file: str, kind: type[T]) -> T | None:
        with suppress(FileNotFoundError, MissingObject, msgspec.DecodeError, UnicodeDecodeError):
            content = (
                self._mirror.objects.get(f"{FOLDER}/{file}") if self._mirror else (self._folder / file).read_bytes()
            )
            return msgspec.json.decode(content, type=kind)
        return None

    def _remove(self, file: str) -> None:
        if self._mirror:
            self._mirror.objects.delete([f"{FOLDER}/{file}"])
        else:
            (self._folder / file).unlink(missing_ok=True)
