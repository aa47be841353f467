"""The local folder that stands for a run in a bucket, for one process."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from episweep.storage.bucket import log
from episweep.storage.bucket.log import LogState, StoredFile
from episweep.storage.bucket.objects import Objects
from episweep.storage.bucket.uploads import BULK, Uploader
from episweep.storage.files import MissingObject, StoreError
from episweep.storage.folder import JUDGE_RUN, REMOTE_WRITER, RESERVED

_TRIES = 5


class Mirror:
    """For a reader it holds the run's small files and its journal, and the others stay in the bucket.

    A driver gets every file, and the `uploader`, which takes its changes to the bucket.
    """

    def __init__(self, url: str, root: Path) -> None:
        self.root, self.objects = root, Objects(url)
        self.uploader: Uploader | None = None
        self._state, self._turn = LogState(), threading.RLock()
        self._held: dict[str, tuple[str, int]] = {}
        root.mkdir(parents=True, exist_ok=True)

    def refresh(self) -> None:
        """Catch up with the bucket, unless this process is the one that writes to it."""
        with self._turn:
            for attempt in range(0 if self.uploader else _TRIES):
                self._state = state = log.catch_up(self.objects, self._state)
                try:
                    self._lay_out(name for name in state.files if not BULK.fullmatch(name))
                    break
                except MissingObject:  # A driver that has just ended has deleted what it had replaced.
                    if attempt == _TRIES - 1:
                        raise
            last = None if self.uploader else self._state.last
            self._mark(last.writers if last and time.time() - self._state.written_at < last.lease else [])

    def fetch(self, paths: Iterable[Path] | None = None) -> None:
        """Download these files of the run, or all. One that the run lacks is left out, for its reader to report."""
        with self._turn:
            names = self._state.files if paths is None else [path.relative_to(self.root).as_posix() for path in paths]
            self._download([] if self.uploader else [name for name in names if name in self._state.files])

    def object_of(self, path: Path) -> tuple[str, int] | None:
        """The key and size of a file that has not been downloaded."""
        file = None if self.uploader or path.exists() else self._state.files.get(path.relative_to(self.root).as_posix())
        return (file.key, file.size) if file and file.key else None

    def open(self, folder: Path) -> Uploader:
        """Start to write to the run, or to its judges' run inside it. Each `open` needs a `close`."""
        with self._turn:
            name = folder.relative_to(self.root).as_posix()
            if self.uploader:
                if name in self.uploader.lease.writers:
                    raise StoreError(f"This process has {self.objects.url} open already. Close that session first.")
                self.uploader.lease.writers = [*self.uploader.lease.writers, name]
                return self.uploader
            if not self._state.files and (clash := self.objects.names_at_top() & {*RESERVED, "plan.json"}):
                raise StoreError(f"{self.objects.url} is not a run, and already holds '{min(clash)}'. Name a new one.")
            uploader = Uploader(self.objects, self._state, self.root)
            self._state, uploader.lease.writers = uploader.lease.state, [name]
            try:
                self._mark([])
                self._lay_out(list(self._state.files))
            except BaseException:
                with suppress(OSError):
                    uploader.lease.release()
                raise
            uploader.start()
            self.uploader = uploader
            return uploader

    def close(self, folder: Path) -> None:
        with self._turn:
            uploader = self.uploader
            assert uploader
            name = folder.relative_to(self.root).as_posix()
            if others := [each for each in uploader.lease.writers if each != name]:
                uploader.lease.writers = others
                return
            self.uploader, self._state = None, LogState()
            # Until the bucket says otherwise, no file here is known to be what it has.
            self._held = {path.relative_to(self.root).as_posix(): ("", 0) for path in self._files()}
            uploader.close()
            self._state = uploader.lease.state
            self._held |= {name: (file.version, file.size) for name, file in self._state.files.items()}

    def _files(self) -> list[Path]:
        return [path for path in self.root.rglob("*") if path.is_file()]

    def _mark(self, writers: list[str]) -> None:
        for name in (".", JUDGE_RUN):
            if name in writers and (self.root / name).is_dir():
                (self.root / name / REMOTE_WRITER).touch()
            else:
                (self.root / name / REMOTE_WRITER).unlink(missing_ok=True)

    def _lay_out(self, names: Iterable[str]) -> None:
        """A reader in another thread goes by the manifest, so that comes after its files and before any deletion."""
        names, files = list(names), self._state.files
        self._download([name for name in names if not Path(name).name.startswith("manifest.")])
        for ending in (".json", ".copy"):
            self._download([name for name in names if Path(name).name == f"manifest{ending}"])
        for name, held in list(self._held.items()):
            if name not in files or held != (files[name].version, files[name].size):
                (self.root / name).unlink(missing_ok=True)
                del self._held[name]

    def _download(self, names: Iterable[str]) -> None:
        files = self._state.files
        due = [name for name in names if self._held.get(name) != (files[name].version, files[name].size)]
        with ThreadPoolExecutor(log.THREADS, "bucket") as pool:
            list(pool.map(lambda name: self._write(name, files[name]), due))

    def _write(self, name: str, file: StoredFile) -> None:
        if not (path := self.root / name).resolve().is_relative_to(self.root.resolve()):
            raise StoreError(f"{self.objects.url} names a file outside the run: {name}. Restore it from a backup.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.tmp")
        if file.key is None:
            draft.write_bytes(file.content or b"")
        else:
            try:
                self.objects.download(file.key, draft)
            except MissingObject:
                if BULK.fullmatch(name):
                    return  # The run's own checks name the file, and a repair can do without it.
                raise
        draft.replace(path)
        self._held[name] = file.version, file.size
