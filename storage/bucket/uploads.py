"""Brings the bucket up to date with the files that a driver has changed in its mirror."""

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from episweep.storage import files
from episweep.storage.bucket import log
from episweep.storage.bucket.lease import Changes, Lease
from episweep.storage.bucket.log import LogState, StoredFile
from episweep.storage.bucket.objects import Objects
from episweep.storage.files import BucketError
from episweep.storage.folder import BUCKET_LOG, JUDGE_RUN, REMOTE_WRITER, SET_ASIDE
from episweep.storage.manifest import Manifest, serial_of

# A reader fetches these only as it needs them.
BULK = re.compile(rf".*\.parquet|({JUDGE_RUN}/)?(blobs|artifacts|{SET_ASIDE}|replaced-scores)/.*", re.DOTALL)
# These never change, so they can lie under their own names. Any other file gets a new key whenever it is written.
_LASTING = re.compile(rf"({JUDGE_RUN}/)?(blobs/\w+|(?!artifacts/)[\w-]+/part-\d{{8}}\.parquet)")
_LOCAL_ONLY = re.compile(rf"(?!artifacts/)(.*/)?(writer\.lock|{REMOTE_WRITER}|running\.marks|journal/ballast|.*\.tmp)")
# These change without a commit, and go with whatever entry comes next.
_WATCHED = [f"{folder}{name}" for folder in ("", f"{JUDGE_RUN}/") for name in ("live.json", "warnings.jsonl")]
_MOST_IN_THE_LOG = 64 << 10
# A replaced object stays this long, for the queries that are reading it.
_KEPT_SECONDS = 600.0
_Signature = tuple[int, int, int]


class Uploader:
    """Holds the run's `lease`. The mirror must hold every file of the lease's state before `start`."""

    def __init__(self, objects: Objects, state: LogState, root: Path) -> None:
        self._objects, self._root = objects, root
        self._turn, self._journals = threading.Lock(), set[str]()
        self._known: dict[str, _Signature] = {}
        self._watched: dict[str, _Signature] = {}
        self._spare_since: dict[str, float] = {}
        self.lease = Lease(objects, state, self._watched_changes)
        self.lease.start()

    def start(self) -> None:
        self._known = self._signatures()

    def follow(self, journal: Path) -> str:
        """Name a journal before it is made. Its content then comes only from the lease's `append`."""
        self._journals.add(name := journal.relative_to(self._root).as_posix())
        return name

    def commit(self) -> None:
        """Return once the bucket has every file as it is now. They all count from one entry on."""
        with self._turn:
            is_done = False
            while not is_done:
                with suppress(FileNotFoundError):  # A compaction has just replaced it.
                    is_done = self._try_to_commit()
            self._delete_spare(_KEPT_SECONDS)

    def _try_to_commit(self) -> bool:
        """It fails if a file changes meanwhile, since the others might not fit that one."""
        journals, found = self._journals.intersection(self.lease.state.files.copy()), self._signatures()
        changed = [name for name, signature in found.items() if self._known.get(name) != signature]
        changes: dict[str, StoredFile | None] = dict.fromkeys(self._known.keys() - found.keys())
        changes |= dict.fromkeys(name for name in journals if not (self._root / name).exists())
        self._refuse_losses(changes.keys(), changed)
        new = {name: self._described(name, found[name][0]) for name in changed}
        if uploads := {name: file.key for name, file in new.items() if file.key}:
            # So that an object is never left behind unknown, and a driver that was replaced writes none.
            self.lease.submit(spare=[key for key in uploads.values() if key not in self._known]).result()
            self._in_parallel(partial(self._upload, name, key) for name, key in uploads.items())
        # A study may write its own files without pause.
        if any(not name.startswith("artifacts/") for name, _ in found.items() ^ self._signatures().items()):
            return False
        self.lease.submit(changes | new).result()
        self._known = found
        return True

    def _refuse_losses(self, gone: Set[str], changed: Sequence[str]) -> None:
        """Something other than Episweep may clean the temporary folder. What it takes must stay in the bucket."""
        needed = set()
        for folder in ("", f"{JUDGE_RUN}/") if gone else ():
            if manifest := files.read_if_sound(self._root / folder / "manifest.json", Manifest):
                logs = (name for name in gone if name.startswith(f"{folder}journal/") and name.endswith(".log"))
                needed |= {name for name in logs if serial_of(name) >= manifest.first_journal}
                needed |= {folder + name for name in (*manifest.listed(), "plan.json")}
                needed |= {name for name in gone if name.startswith(f"{folder}blobs/")}
            elif f"{folder}manifest.json" in self._known:
                needed |= gone
        moved = [name for name in changed if f"{SET_ASIDE}/" in name]
        if lost := [name for name in gone & needed if not any(each.endswith(Path(name).name) for each in moved)]:
            raise BucketError(
                f"{min(lost)} was deleted from this machine's copy of {self._objects.url}, in the temporary folder. "
                "The bucket still has it, and all that was recorded. Resume the run."
            )

    def _described(self, name: str, size: int) -> StoredFile:
        version = os.urandom(8).hex()
        if _LASTING.fullmatch(name):
            return StoredFile(size, version, key=name)
        if size > _MOST_IN_THE_LOG or BULK.fullmatch(name):
            return StoredFile(size, version, key=f"{BUCKET_LOG}/files/{version}")
        return StoredFile(len(content := (self._root / name).read_bytes()), version, bytearray(content))

    def _upload(self, name: str, key: str) -> None:
        path = self._root / name
        if name.endswith(".parquet") and _LASTING.fullmatch(name):
            if self.lease.write(lambda: self._objects.create(key, path.read_bytes())):
                return
            # An earlier driver has left that part, or a later one has written it.
            self.lease.submit().result()
        path.stat()
        self.lease.write(lambda: self._objects.put(key, path))

    def close(self) -> None:
        """Leave a plain copy of the run's folder beside the log, and let go of the run."""
        try:
            self.commit()
            with self._turn:
                self._delete_spare(0)
                stored = self.lease.state.files.copy().items()
                copies = [name for name, file in stored if file.key != name and name.isprintable()]
                # They are spare, so the next driver deletes them before they can be out of date for long.
                self.lease.submit(spare=copies).result()
                self._in_parallel(partial(self._upload, name, name) for name in copies)
        except BaseException:
            self.lease.patience = 0
            with suppress(OSError):
                self.lease.release()
            raise
        self.lease.release()

    def _delete_spare(self, age: float) -> None:
        now, spare = time.monotonic(), self.lease.state.spare
        self._spare_since = {key: self._spare_since.get(key, now) for key in spare.copy()}
        if due := [key for key, since in self._spare_since.items() if now - since >= age]:
            self.lease.write(partial(self._objects.delete, due))
            self.lease.submit(deleted=due).result()

    def _in_parallel(self, jobs: Iterable["partial[None]"]) -> None:
        with ThreadPoolExecutor(log.THREADS, "bucket") as pool:
            for done in [pool.submit(job) for job in jobs]:
                done.result()

    def _signatures(self) -> dict[str, _Signature]:
        found = dict(self._stat(path.relative_to(self._root).as_posix() for path in self._root.rglob("*")))
        is_apart = {*self._journals, *_WATCHED}.__contains__
        return {name: each for name, each in found.items() if not (is_apart(name) or _LOCAL_ONLY.fullmatch(name))}

    def _stat(self, names: Iterable[str]) -> Iterator[tuple[str, _Signature]]:
        for name in names:
            with suppress(FileNotFoundError):
                if (path := self._root / name).is_file():
                    yield name, ((status := path.stat()).st_size, status.st_mtime_ns, status.st_ino)

    def _watched_changes(self) -> Changes:
        changes = {}
        for name, signature in self._stat(_WATCHED if self._known else ()):
            if self._watched.get(name) != signature:
                self._watched[name], content = signature, (self._root / name).read_bytes()
                changes[name] = StoredFile(len(content), os.urandom(8).hex(), bytearray(content))
        return changes
