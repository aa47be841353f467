"""The log of a run in a bucket: its entries, and the state of the run's files that they add up to."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from zlib import crc32

import msgspec
from msgspec import Struct

from episweep.storage.bucket.objects import Objects
from episweep.storage.files import MissingObject, StoreError
from episweep.storage.folder import BUCKET_LOG
from episweep.storage.manifest import MANIFEST_COPY, Manifest

ENTRIES = f"{BUCKET_LOG}/entries"
THREADS = 32
_TRIES = 5


class StoredFile(Struct, array_like=True):
    """A file of the run: its `content` if the log holds that, or else the `key` of its object.

    `version` differs whenever the file is replaced. An append only changes its size.
    """

    size: int
    version: str
    content: bytearray | None = None
    key: str | None = None


class LogEntry(Struct, omit_defaults=True):
    """One change. A checkpoint, whose `base` is its own number, has the whole state instead. None deletes a file.

    `writers` are the folders of the run that are open, and none once the driver has left. It writes again within
    `lease` seconds. `spare` has objects that no file needs, or not yet; only those are ever deleted. `fences` are the
    entries that took the run from a driver that may still wake up, so they must stay.
    """

    number: int
    base: int
    driver: str
    lease: float
    writers: list[str]
    files: dict[str, StoredFile | None] = {}
    appends: list[tuple[str, bytes]] = []
    spare: list[str] = []
    deleted: list[str] = []
    fences: list[int] = []


@dataclass
class LogState:
    """The run as of the entry `last`, which was written at `written_at`. Without a log, `last` is None."""

    last: LogEntry | None = None
    written_at: float = 0.0
    files: dict[str, StoredFile] = field(default_factory=dict)
    spare: set[str] = field(default_factory=set)
    fences: list[int] = field(default_factory=list)

    def apply(self, entry: LogEntry) -> None:
        if entry.base == entry.number:
            self.files, self.spare, self.fences = {}, set(), entry.fences
        self.spare = self.spare.union(entry.spare).difference(entry.deleted)
        for name, frame in entry.appends:
            journal = self.files.setdefault(name, StoredFile(0, entry.driver, bytearray()))
            assert journal.content is not None
            journal.content += frame
            journal.size += len(frame)
        for name, new in entry.files.items():
            if (old := self.files.pop(name, None)) and old.key:
                self.spare.add(old.key)
            if new:
                self.files[name] = new
                self.spare.discard(new.key or "")
        self.last = msgspec.structs.replace(entry, files={}, appends=[])


def key_of(number: int) -> str:
    return f"{ENTRIES}/{number:012}"


def numbers_in(objects: Objects) -> dict[int, float]:
    """The entries that exist, each with the time at which it was written."""
    names = ((each.key.rpartition("/")[2], each.written_at) for each in objects.below(ENTRIES))
    return {int(name): at for name, at in names if name.isascii() and name.isdigit()}


def encode(entry: LogEntry) -> bytes:
    payload = msgspec.msgpack.encode(entry)
    return crc32(payload).to_bytes(4) + payload


def _get(objects: Objects, number: int) -> LogEntry:
    content = objects.get(key_of(number))
    if content[:4] != crc32(payload := memoryview(content)[4:]).to_bytes(4) or not payload:
        raise StoreError(f"{objects.url}/{key_of(number)} is damaged. Restore it from a backup or an earlier version.")
    return msgspec.msgpack.decode(payload, type=LogEntry)


def catch_up(objects: Objects, state: LogState) -> LogState:
    """Give the latest state, reading only the entries that `state` lacks."""
    for _ in range(_TRIES - 1):
        try:
            return _catch_up(objects, state)
        except MissingObject:
            continue  # A driver deletes the entries that a checkpoint has replaced.
    return _catch_up(objects, state)


def _catch_up(objects: Objects, state: LogState) -> LogState:
    if not (numbers := numbers_in(objects)):
        return _of_plain_copy(objects)
    known, newest = state.last, max(numbers)
    if known and (known.number, state.written_at) == (newest, numbers[newest]):
        return state
    last = _get(objects, newest)
    is_continued = known and known.driver == last.driver and last.base <= known.number <= newest
    wanted = range(known.number + 1 if known and is_continued else last.base, newest + 1)
    with ThreadPoolExecutor(THREADS, "bucket") as pool:
        entries = list(pool.map(lambda number: last if number == newest else _get(objects, number), wanted))
    for entry in entries:
        state.apply(entry)
    if not last.writers and _is_overwritten(objects, state) and max(numbers_in(objects)) == newest:
        raise StoreError(
            f"Other files were uploaded over {objects.url}, so they and its log disagree. "
            f"To make them the run, delete {objects.url}/{BUCKET_LOG}/. Otherwise upload them to a new prefix."
        )
    state.written_at = numbers[newest]
    return state


def _is_overwritten(objects: Objects, state: LogState) -> bool:
    """A driver that has ended leaves a plain copy of its manifest, unless it failed to. That is then an earlier one."""
    try:
        theirs = msgspec.json.decode(objects.get("manifest.json"), type=Manifest)
    except (MissingObject, ValueError):
        return False
    if not (own := state.files.get("manifest.json")) or own.key == "manifest.json":
        return False
    ours = msgspec.json.decode(own.content or objects.get(own.key or ""), type=Manifest)
    return theirs.serial > ours.serial or (bool(theirs.run_id) and theirs.run_id != ours.run_id)


def _of_plain_copy(objects: Objects) -> LogState:
    """A run's folder that was uploaded as it is has no log yet."""
    if objects.names_at_top().isdisjoint(["manifest.json", MANIFEST_COPY]):
        return LogState()
    found = (each for each in objects.below(None) if not each.key.startswith(f"{BUCKET_LOG}/"))
    return LogState(files={each.key: StoredFile(each.size, str(each.written_at), key=each.key) for each in found})
