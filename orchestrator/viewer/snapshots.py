"""This module keeps a recent snapshot of a run, and does all work on it in a thread of its own."""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from episweep.authoring.report import Results
from episweep.reports.schema import one_run
from episweep.storage.folder import JUDGE_RUN, has_writer

T = TypeVar("T")
_MOST_KEPT = 200
# A snapshot lasts this many times as long as it took to make, so that watching a large run leaves it the CPU.
_REST = 4


class CachedResults:
    """This holds a run's tables at one moment, and what was already worked out from them."""

    def __init__(self, results: Results, opening_s: float) -> None:
        self.results = results
        self.work_s = opening_s
        self._kept: dict[Hashable, Any] = {}

    def keep(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._kept:
            if len(self._kept) >= _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            started, before = time.monotonic(), self.work_s
            self._kept[key] = compute()
            self.work_s = before + time.monotonic() - started
        kept: T = self._kept[key]
        return kept


class SnapshotReader:
    """This runs queries on a recent snapshot of a run, in a thread of its own.

    A DuckDB connection serves one thread at a time, so slow pages and quick ones have a reader each.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "viewer")
        self._held = ExitStack()
        self._snapshot: CachedResults | None = None
        self._taken_at, self._version = 0.0, ""

    async def use(self, work: Callable[[CachedResults], T], *, refresh: bool = True) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: work(self._current(refresh)))

    @property
    def version(self) -> str:
        """The state of the folder that the snapshot shows."""
        return self._version

    def _current(self, refresh: bool) -> CachedResults:
        snapshot = self._snapshot
        if snapshot and (not refresh or time.monotonic() - self._taken_at < _REST * snapshot.work_s):
            return snapshot
        now, started = version(self._folder), time.monotonic()
        if not snapshot or now != self._version:
            with ExitStack() as held:
                results = held.enter_context(one_run(self._folder))
                # Each query would read the footers of all Parquet files again, and a snapshot's files never change.
                results.db.execute("SET parquet_metadata_cache = true")
                self._held.close()
                self._held = held.pop_all()
            self._snapshot = snapshot = CachedResults(results, time.monotonic() - started)
            self._taken_at, self._version = time.monotonic(), now
        return snapshot

    def close(self) -> None:
        if self._snapshot:
            self._snapshot.results.db.interrupt()
        self._thread.shutdown(cancel_futures=True)
        self._held.close()


def version(folder: Path) -> str:
    """Changes whenever the run's tables may have. The death of a driver changes no file, but makes calls lost."""
    marks = [(int(has_writer(folder)), 0)]
    patterns = [f"{inner}{name}" for inner in ("", f"{JUDGE_RUN}/") for name in ("*.json", "journal/*.log")]
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):
            marks.append(((status := path.stat()).st_mtime_ns, status.st_size))
    return format(hash(tuple(marks)) % 2**48, "x")
