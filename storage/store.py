"""The one writer of a run's folder."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from episweep.storage import checksums, files, lock, places
from episweep.storage.compaction_process import CompactionProcess
from episweep.storage.files import StoreError
from episweep.storage.folder import BUCKET_LOG, RESERVED, is_run, judge_record
from episweep.storage.journal import Journal
from episweep.storage.manifest import FORMAT, SERIAL, Manifest, journals, read_manifest, write_manifest
from episweep.storage.plan import Plan, read_plan, write_plan
from episweep.storage.records import Record

COMPACT_BYTES = 16 << 20
# Given back when the disk fills, so that the calls then in flight can still be recorded.
_RESERVE_BYTES = 1 << 20


class Store:
    """Writes a run's plan and records, under its lock. Opening finishes whatever a crash left undone.

    `failure` is the first error of the disk. The run should then stop; `append` works for as long as it can.

    A run in a bucket has a `lease`. Its records and files count only once the bucket has them.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.failure: BaseException | None = None
        self._broken = False
        self._journal: Journal | None = None
        self._process: CompactionProcess | None = None
        self._synced = 0
        check_usable(folder)
        self._held = ExitStack()
        self._uploader = self._held.enter_context(places.writing(folder))
        self.lease = self._uploader.lease if self._uploader else None
        try:
            self._lock = lock.acquire(folder)
        except BaseException:
            self._held.close()
            raise
        self._syncer, self._compactor = ThreadPoolExecutor(1, "journal"), ThreadPoolExecutor(1, "compaction")
        self._syncing: Future[None] = self._syncer.submit(lambda: None)
        self._compacting = self._syncing
        try:
            if not is_run(folder):
                write_manifest(folder, Manifest(run_id=os.urandom(8).hex()))
            if (folder / BUCKET_LOG).is_dir():
                # It came with a download. Uploaded again, it would hide all that has been played since.
                from episweep.storage import unlisted

                (place := unlisted.new_place(folder)).mkdir(parents=True)
                (folder / BUCKET_LOG).rename(place / BUCKET_LOG)
            manifest = read_manifest(folder)
            self.plan = read_plan(folder)
            for path in [*(folder / name for name in manifest.listed()), *journals(folder, manifest)]:
                checksums.check_path(path, manifest.facts.get(f"{path.parent.name}/{path.name}"))
            for path in checksums.inputs_of(folder):
                checksums.check_input(path)
            (folder / "journal").mkdir(exist_ok=True)
            numbers = [int(path.stem) + 1 for path in folder.glob(f"journal/{SERIAL}.log")]
            self._next = max([manifest.first_journal, *numbers])
            self._limit = COMPACT_BYTES
            self._reserve = folder / "journal" / "ballast"
            self._reserve.unlink(missing_ok=True)
            self._fresh = not (manifest.files or numbers or any(folder.glob(f"calls/part-{SERIAL}.parquet")))
            if not self._fresh or manifest.format < FORMAT:
                self.compact_all()
        except BaseException:
            self._release()
            raise

    @property
    def is_empty(self) -> bool:
        """Whether nothing was ever recorded, so that there is no history to query."""
        return self._fresh

    @property
    def is_behind(self) -> bool:
        """Whether the journal grows faster than it is compacted. Unchecked, that would slow every query and resume."""
        return self._journal is not None and self._journal.size >= 2 * self._limit

    def compact_apart(self) -> None:
        """Compact in another process from now on. That costs its memory, and leaves this one free for calls."""
        self._process = self._process or CompactionProcess(self.folder, self._lock)

    def save_plan(self, instead: Plan | None = None) -> None:
        """`instead` is the stored plan with a change, if `plan` may hold things that are not to be stored yet."""
        plan = instead or self.plan
        plan.revision = self.plan.revision
        try:
            write_plan(self.folder, plan)
        finally:
            self.plan.revision = plan.revision
        self.commit_files()

    def commit_files(self) -> None:
        """Return once the files that were written into the folder would outlast this machine, if the run can."""
        if self._uploader:
            self._uploader.commit()

    def append(self, records: Sequence[Record]) -> bool:
        """Whether the records are in the journal. After one refusal, all later ones are refused."""
        for _ in range(0 if self._broken else 2):
            try:
                frame = (self._journal or self._start_journal()).append(records)
                if self.lease:
                    self.lease.append(self._journal_name, frame)
                return True
            except OSError as error:
                self.failure = self.failure or error
                self._reserve.unlink(missing_ok=True)
        self._broken = True
        return False

    def _start_journal(self) -> Journal:
        if not self.failure and not self._reserve.exists():
            try:
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))
            except OSError:
                self._reserve.unlink(missing_ok=True)
        path = self.folder / "journal" / f"{self._next:08}.log"
        self._journal_name = self._uploader.follow(path) if self._uploader else ""
        self._journal, self._synced = Journal(path), 0
        self._next += 1
        self._fresh = False
        self._syncer.submit(files.sync, self.folder / "journal")
        return self._journal

    def tend(self) -> None:
        """Call several times a second. Starts a group fsync or a compaction in a thread, if one is due."""
        for job in (self._syncing, self._compacting):
            if job.done() and job.exception():
                self.failure = self.failure or job.exception()
                self._reserve.unlink(missing_ok=True)
        # The open journal would go on taking records that nobody can read.
        self.failure = self.failure or self._moved() or (self.lease.failure if self.lease else None)
        if not (journal := self._journal) or self.failure:
            return
        if journal.size >= self._limit and self._compacting.done():
            self._close_journal()
            self._compacting = self._compactor.submit(self._compact, self._next, everything=False)
        elif journal.size > self._synced and self._syncing.done():
            self._synced, self._syncing = journal.size, self._syncer.submit(journal.sync)

    def _moved(self) -> OSError | None:
        if (self.folder / "writer.lock").exists():
            return None
        return FileNotFoundError("the run's folder or its lock was moved or deleted")

    def sync(self) -> "Future[None]":
        """Done once all that was appended would survive a power cut."""
        if self.lease:
            return self.lease.submit()
        return self._syncer.submit(self._journal.sync if self._journal else lambda: None)

    def _close_journal(self) -> None:
        if journal := self._journal:
            self._journal = None
            self._syncing = self._syncer.submit(journal.sync)
            self._syncer.submit(journal.close)

    def _compact(self, before: int, everything: bool) -> None:
        if error := self._moved():
            raise error
        if not (self._process and self._process.compact(before, everything)):
            from episweep.storage.compact import compact_if_needed

            compact_if_needed(self.folder, before, self.plan.cells, everything)
        self.commit_files()
        # Wait for as much again as is carried, or many long episodes would be copied over and over.
        carried = read_manifest(self.folder).carried
        self._limit = max(COMPACT_BYTES, 2 * (self.folder / carried).stat().st_size if carried else 0)

    def compact_all(self) -> None:
        """Put every record into Parquet. No call may be in flight."""
        self._close_journal()
        self._compactor.submit(self._compact, self._next, everything=True).result()

    def close(self) -> None:
        """Leave plain Parquet behind, or at least a valid journal if the disk has no room for that."""
        try:
            self._reserve.unlink(missing_ok=True)
            self.compact_all()
            from episweep.storage.plan_export import export_plan

            export_plan(self.folder)
            if judge_record(self.folder):
                from episweep.storage.views import export_judgments

                export_judgments(self.folder)
        finally:
            self._release()

    def _release(self) -> None:
        if self.lease and isinstance(sys.exception(), KeyboardInterrupt | SystemExit):
            self.lease.hurry(0)
        self._syncer.shutdown()
        self._compactor.shutdown()
        if self._process:
            self._process.close()
        lock.release(self._lock)
        self._held.close()


def check_usable(folder: Path) -> None:
    """Refuse a folder that holds other things, which compaction could overwrite."""
    if folder.exists() and not folder.is_dir():
        raise StoreError(f"{folder} is a file. Name a folder for the run.")
    if folder.is_dir() and not is_run(folder):
        ours = {*RESERVED, "plan.json", "live.json"}
        if clash := sorted(path.name for path in folder.iterdir() if path.name in ours or is_run(path)):
            raise StoreError(f"{folder} is not a run, and already holds '{clash[0]}'. Name a new folder.")
