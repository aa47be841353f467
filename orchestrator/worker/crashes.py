"""Finds the episode whose code kills the process, where that process is the driver and nobody is left to watch."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from episweep.storage import files

# The first slot is the event loop's, and each of the others belongs to a step in a thread.
_SLOTS, _SLOT_BYTES = 65, 128
_EMPTY = bytes(_SLOT_BYTES)
# A kill from outside can hit the same code once or twice by chance.
_DEATHS_OF_A_SUSPECT, _DEATHS_OF_A_KILLER = 2, 3


class _Deaths(msgspec.Struct):
    """`counts` has how often the driver died in each place: an episode's id, followed by its key if it is a step."""

    counts: dict[str, int] = {}
    killers: list[str] = []


class CrashLog:
    """Marks the task code that is running in a mapped file, which outlives the process and costs no system call.

    Without a `folder` it marks nothing. With `forgets`, earlier deaths no longer count.
    """

    def __init__(self, folder: Path | None = None, forgets: bool = False) -> None:
        self.found: list[str] = []  # the episodes whose code was running when the last driver died
        self._deaths = _Deaths()
        self._marks: mmap.mmap | bytearray = bytearray(_SLOTS * _SLOT_BYTES)
        self._free = list(range(1, _SLOTS))
        self._path = folder and folder / "running.marks"
        if self._path:
            with suppress(OSError, ValueError):  # The run can do without, as on a file system that maps no files.
                self._count_death(self._path, self._path.with_name("deaths.json"), forgets)
                self._path.write_bytes(self._marks)
                with self._path.open("r+b") as file:
                    self._marks = mmap.mmap(file.fileno(), 0)

    def _count_death(self, marks: Path, path: Path, forgets: bool) -> None:
        if forgets:
            path.unlink(missing_ok=True)
            return
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self._deaths = msgspec.json.decode(path.read_bytes(), type=_Deaths)
        left = marks.read_bytes() if marks.exists() else b""
        if not (places := [place.decode() for place in left.split(b"\0") if place]):
            return
        counts, self.found = self._deaths.counts, list(dict.fromkeys(place.split()[0] for place in places))
        counts |= {place: counts.get(place, 0) + 1 for place in places}
        # Suspect steps run one at a time, so only the loop's code can share the blame with one. That comes first.
        self._deaths.killers += [place.split()[0] for place in places if counts[place] >= _DEATHS_OF_A_KILLER][:1]
        files.write(path, msgspec.json.encode(self._deaths))

    def is_killer(self, episode: str) -> bool:
        return episode in self._deaths.killers

    def is_suspect(self, step: str) -> bool:
        return self._deaths.counts.get(step, 0) >= _DEATHS_OF_A_SUSPECT

    @staticmethod
    def mark_of(place: str) -> bytes:
        return place.encode()[: _SLOT_BYTES - 1].ljust(_SLOT_BYTES, b"\0")

    def mark_loop(self, mark: bytes = _EMPTY) -> None:
        self._marks[:_SLOT_BYTES] = mark

    @contextmanager
    def marking_step(self, step: str) -> Iterator[None]:
        """Use it in the step's own thread."""
        try:
            slot = self._free.pop()
        except IndexError:  # Steps that hang have taken all.
            yield
            return
        place = slice(slot * _SLOT_BYTES, (slot + 1) * _SLOT_BYTES)
        self._marks[place] = self.mark_of(step)
        try:
            yield
        finally:
            self._marks[place] = _EMPTY
            self._free.append(slot)

    def close(self) -> None:
        """The process ends on purpose, so no code is to blame."""
        if self._path:
            with suppress(OSError):
                self._path.unlink()
