"""A driver's hold on a run in a bucket. It writes the log, one entry at a time, until another driver has taken over.

Safety rests on no clock: a driver that takes over creates the entry that the old one would write next. Clocks only
decide how long the newcomer waits before it does that.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress

from episweep.storage.bucket import log
from episweep.storage.bucket.log import LogEntry, LogState, StoredFile
from episweep.storage.bucket.objects import AccessRefused, Objects
from episweep.storage.files import BucketError, StoreError
from episweep.storage.folder import BUCKET_LOG

_LEASE = 15.0
_BEATS_IN_A_LEASE = 8
# Entries are paid for by number, so they start at least this far apart.
_SHORTEST_GAP = 0.05
_CHECKPOINT_EVERY = 500
_OUTAGE_WAIT, _RETRY_EVERY = 3600.0, 0.5
# The store's clock is read to the second.
_CLOCK_STEP = 1.0
Changes = Mapping[str, StoredFile | None]


class Lease:
    """Making one takes the run, or refuses. `state` is then what the bucket is known to hold.

    `confirmed` counts the appends that the bucket has. `watch` gives further changes for every entry, and
    `on_progress` is called from the log's thread after each. `patience` is how long the bucket may be unreachable.
    """

    def __init__(self, objects: Objects, state: LogState, watch: Callable[[], Changes]) -> None:
        self._objects, self._watch, self._seconds = objects, watch, _lease_seconds()
        self.writers = ["."]
        self.appended = self.confirmed = 0
        self.patience = _OUTAGE_WAIT
        self.failure: BucketError | None = None
        self.on_progress: Callable[[], object] = lambda: None
        self._driver, self._changed = os.urandom(8).hex(), threading.Condition()
        self._next, self._waiting = self._blank(), list[Future[None]]()
        self._confirmed_at = 0.0
        self._writing_since: float | None = None
        self.state = self._take(state)
        self._thread = threading.Thread(target=self._write_all, name="bucket-log", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _blank(self) -> LogEntry:
        return LogEntry(0, 0, self._driver, self._seconds, [], {}, [], [], [])

    def _take(self, state: LogState) -> LogState:
        now, objects = self._probe(), self._objects
        state = log.catch_up(objects, state)
        busy = StoreError(f"Another Episweep process is running in {objects.url}. Wait for it, or `episweep stop` it.")
        if (last := state.last) and last.writers:
            deadline = time.monotonic() + last.lease - max(0.0, now - state.written_at - _CLOCK_STEP)
            while time.monotonic() < deadline:
                time.sleep(last.lease / _BEATS_IN_A_LEASE / 2)
                if max(log.numbers_in(objects)) != last.number:
                    raise busy
        entry = self._blank()
        entry.number, entry.writers = last.number + 1 if last else 0, self.writers
        state.fences += [entry.number] if last and last.writers else []
        began = time.monotonic()
        # The number may be free only because a driver has long passed it, and has deleted its entry.
        if not self._create(self._as_checkpoint(entry, state)) or max(log.numbers_in(objects)) != entry.number:
            raise busy
        state.apply(entry)
        self._confirmed_at = began
        return state

    def _probe(self) -> float:
        """Check that the store creates an object only once. Gives its time."""
        objects, key = self._objects, f"{BUCKET_LOG}/probes/{self._driver}"
        objects.put(key, b"")
        try:
            is_refused = not objects.create(key, b"again")
        except BucketError as error:
            is_refused = False
            if not any(words in str(error).lower() for words in ("not implemented", "notimplemented", "not supported")):
                raise
        now = objects.written_at(key)
        objects.delete([key])
        if not is_refused:
            raise StoreError(
                f"The store of {objects.url} has no conditional writes (If-None-Match), so two drivers could buy the "
                "same calls. Keep the run in a folder, or in a store that has them."
            )
        return now

    @property
    def is_fresh(self) -> bool:
        """Whether the run was this driver's a moment ago, so that nobody can have taken it since."""
        return time.monotonic() - self._confirmed_at < self._seconds / 2

    @property
    def lag(self) -> float:
        """For how many seconds the bucket has not answered."""
        return time.monotonic() - since if (since := self._writing_since) else 0.0

    def be_patient(self) -> None:
        self.patience = _OUTAGE_WAIT

    def hurry(self, seconds: float) -> None:
        """The driver is to end soon, so give up on a bucket that stays silent for so much longer."""
        self.patience = min(self.patience, self.lag + seconds)

    def append(self, journal: str, frame: bytes) -> None:
        with self._changed:
            self._next.appends.append((journal, frame))
            self.appended += 1
            self._changed.notify()

    def submit(
        self, files: Mapping[str, StoredFile | None] = {}, spare: Iterable[str] = (), deleted: Iterable[str] = ()
    ) -> "Future[None]":
        """Done once the bucket has these changes, and all before them. That also proves that the run is still ours."""
        done: Future[None] = Future()
        with self._changed:
            if self.failure:
                done.set_exception(self.failure)
                return done
            self._next.files |= files
            self._next.spare += spare
            self._next.deleted += deleted
            self._waiting.append(done)
            self._changed.notify()
        return done

    def release(self) -> None:
        """Write the last entry, which lets the next driver start at once."""
        self.writers = []
        self.submit().result()
        self._thread.join()

    def write(self, request: Callable[[], bool | None]) -> bool | None:
        """Change an object outside the log. Each attempt waits until the run is known to be still this driver's."""

        def attempt() -> bool | None:
            while not self.is_fresh:
                self.submit().result()
            return request()

        return self._patiently(attempt)

    def _patiently(self, request: Callable[[], bool | None]) -> bool | None:
        """Repeat a request until the bucket answers it."""
        began = time.monotonic()
        while True:
            try:
                return request()
            except BucketError as error:
                if self.failure or isinstance(error, AccessRefused) or time.monotonic() - began > self.patience:
                    raise self.failure or BucketError(f"{error}. Mend that, then resume.") from None
            time.sleep(_RETRY_EVERY)

    def _write_all(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                self._changed.wait_for(lambda: self._next.appends or self._waiting, self._seconds / _BEATS_IN_A_LEASE)
                entry, waiting, appended = self._next, self._waiting, self.appended
                self._next, self._waiting, entry.writers = self._blank(), [], list(self.writers)
            began, is_last = time.monotonic(), not entry.writers
            try:
                self._write(entry, began)
            except Exception as error:
                self._fail(error if isinstance(error, BucketError) else BucketError(repr(error)), waiting)
                return
            self.confirmed, self._confirmed_at, self._writing_since = appended, began, None
            if is_last:
                with self._changed:
                    self.failure = BucketError(f"{self._objects.url} is closed.")
                    waiting += self._waiting
            for done in waiting:
                done.set_result(None)
            self.on_progress()
            if not (waiting or is_last):
                time.sleep(max(0.0, began + _SHORTEST_GAP - time.monotonic()))

    def _write(self, entry: LogEntry, began: float) -> None:
        last, self._writing_since = self.state.last, began
        assert last
        entry.number, entry.base = last.number + 1, last.base
        entry.files |= self._watch()
        self.state.apply(entry)
        is_checkpoint = entry.number - entry.base >= _CHECKPOINT_EVERY or not entry.writers
        if is_checkpoint:
            self.state.apply(entry := self._as_checkpoint(entry, self.state))
        if not self._patiently(lambda: self._create(entry)):
            raise BucketError(f"Another driver has taken over {self._objects.url}, so this one has stopped.")
        if is_checkpoint:
            # While the run goes on, readers get one checkpoint's time to finish.
            sweep = threading.Thread(
                target=self._sweep, args=[last.base if entry.writers else entry.number], daemon=True
            )
            sweep.start()
            sweep.join(0 if entry.writers else None)

    def _as_checkpoint(self, entry: LogEntry, state: LogState) -> LogEntry:
        entry.base, entry.appends, entry.deleted = entry.number, [], []
        entry.files, entry.spare, entry.fences = dict(state.files), sorted(state.spare), state.fences
        return entry

    def _create(self, entry: LogEntry) -> bool:
        """If the entry exists, it may be our own, from an attempt whose answer was lost."""
        key, content = log.key_of(entry.number), log.encode(entry)
        return self._objects.create(key, content) or self._objects.get(key) == content

    def _sweep(self, before: int) -> None:
        with suppress(BucketError):  # The next sweep gets what this one leaves.
            old = (number for number in log.numbers_in(self._objects) if number < before)
            self._objects.delete([log.key_of(number) for number in old if number not in self.state.fences])

    def _fail(self, error: BucketError, waiting: list["Future[None]"]) -> None:
        with self._changed:
            self.failure = error
            for done in waiting + self._waiting:
                done.set_exception(error)
        self.on_progress()


def _lease_seconds() -> float:
    given = os.environ.get("EPISWEEP_LEASE") or _LEASE
    with suppress(ValueError):
        if 1 <= float(given) <= 3600:
            return float(given)
    raise StoreError(f"EPISWEEP_LEASE must be a number of seconds from 1 to 3,600, not {given!r}.")
