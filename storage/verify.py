"""Checks every file of a run, for `episweep verify` and as the first step of a repair. It changes nothing."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from episweep.storage import batch_receipts, checksums, files, judgments, parquet, places, unlisted, views
from episweep.storage.files import DamageError, StoreError
from episweep.storage.folder import has_writer
from episweep.storage.journal import JournalReader
from episweep.storage.manifest import MANIFEST_COPY, Manifest, read_manifest, read_manifest_as_found, serial_of
from episweep.storage.plan import PLAN_COPY, Plan, read_plan


@dataclass
class Findings:
    """What a check of a run found. Files are named by their paths within the run.

    `damaged` says what is wrong with each file, as a predicate. `unknown` files are no part of the run, and do it no
    harm. `manifest` is the newest sound one.
    """

    folder: Path
    manifest: Manifest | None
    damaged: dict[str, str] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    checked: int = 0
    without_checksum: int = 0

    def add(self, error: DamageError) -> None:
        self.damaged.setdefault(str(error.path.relative_to(self.folder)), error.problem)

    @contextmanager
    def checking(self, name: str) -> Iterator[Path]:
        """Count a file, and note the damage that the block finds in it."""
        self.checked += 1
        try:
            yield self.folder / name
        except DamageError as error:
            self.add(error)
        except FileNotFoundError:
            self.damaged[name] = "is missing"


class _Progress(Struct):
    cost_usd: float = 0.0


def verify(folder: Path) -> Findings:
    """It is safe beside a writer: if that has replaced the manifest meanwhile, the check starts again."""
    if mirror := places.mirror_of(folder):
        mirror.fetch()
    while True:
        was_live = has_writer(folder)
        findings = check_files(folder, was_live)
        has_changed = newest_manifest(folder) != findings.manifest or has_writer(folder) != was_live
        if not (findings.damaged and has_changed):
            return findings


def check_files(folder: Path, is_live: bool) -> Findings:
    checksums.forget()
    found = Findings(folder, newest_manifest(folder))
    published_usd = published_cost(folder)
    with found.checking("manifest.json"):
        read_manifest(folder)
    with found.checking("plan.json"):
        read_plan(folder)
    for name, kind in ((MANIFEST_COPY, Manifest), (PLAN_COPY, Plan)):
        if (folder / name).exists():
            with found.checking(name) as path:
                files.read(path, kind)
    _check_listed(found)
    _check_journals(found)
    if not is_live:
        _check_unlisted(found)
    if not found.damaged:
        _check_totals(found, 0.0 if is_live else published_usd)
    _check_others(found)
    return found


def newest_manifest(folder: Path) -> Manifest | None:
    sound = [files.read_if_sound(folder / MANIFEST_COPY, Manifest)]
    with suppress(DamageError):
        sound.insert(0, read_manifest_as_found(folder))
    return max(filter(None, sound), key=lambda manifest: manifest.serial, default=None)


def published_cost(folder: Path) -> float:
    """What the driver last said that the run had cost."""
    return (files.read_if_sound(folder / "live.json", _Progress) or _Progress()).cost_usd


def pending_logs(folder: Path, manifest: Manifest | None) -> list[str]:
    """The journal files that follow the manifest, with those that are missing between them."""
    numbers = [serial_of(name) for name in unlisted.stored_files(folder) if name.endswith(".log")]
    first = manifest.first_journal if manifest else min(numbers, default=0)
    return [f"journal/{number:08}.log" for number in range(first, max(numbers, default=-1) + 1)]


def excess(known_usd: float, counted_usd: float) -> float:
    """How much more the first sum is, apart from rounding."""
    return 0.0 if math.isclose(known_usd, counted_usd, abs_tol=1e-12) else max(0.0, known_usd - counted_usd)


def _check_listed(found: Findings) -> None:
    manifest = found.manifest or Manifest()
    for name in manifest.listed():
        with found.checking(name) as path:
            checksums.check_path(path, manifest.facts.get(name))
            if name not in manifest.facts:
                _check_alone(found, path)


def _check_alone(found: Findings, path: Path, is_last: bool = False) -> None:
    """Check a file by the checksums that it holds itself."""
    if path.suffix == ".parquet":
        found.without_checksum += not parquet.check(path)
        return
    with closing(JournalReader(path, is_last)) as reader:
        for _ in reader:
            pass


def _check_journals(found: Findings) -> None:
    names = pending_logs(found.folder, found.manifest)
    for name in names:
        with found.checking(name) as path:
            _check_alone(found, path, is_last=name == names[-1])


def _check_unlisted(found: Findings) -> None:
    folder, manifest = found.folder, found.manifest or Manifest()
    names = unlisted.find(folder, manifest)
    if not found.damaged:
        for error in unlisted.needed(folder, manifest, names):
            found.add(error)
    is_sound = not found.damaged
    for name in names:
        if is_sound or name.endswith(".log") or serial_of(name) <= manifest.serial:
            if name not in found.damaged:
                found.unknown.append(name)
        else:
            # The manifest may be out of date, and then this file is part of the run.
            with found.checking(name) as path:
                _check_alone(found, path)
    found.unknown += unlisted.strangers(folder, manifest.files)


def _check_totals(found: Findings, published_usd: float) -> None:
    """Find records that are missing without a trace in any one file."""
    try:
        with closing(views.connect(found.folder)) as db:
            [(cost_usd,)] = db.execute("SELECT coalesce(sum(cost_usd), 0) FROM calls").fetchall()
    except DamageError as error:
        found.add(error)
        return
    if missing := excess(published_usd, cost_usd):
        found.damaged["journal"] = f"ends early: live.json counts ${missing:.6f} more than the recorded calls"


def _check_others(found: Findings) -> None:
    folder = found.folder
    for table in (*views.PLAN_TABLES, judgments.TABLE):
        if (folder / (name := f"{table}/{table}.parquet")).exists():
            with found.checking(name) as path:
                _check_alone(found, path)
    for path in checksums.inputs_of(folder):
        with found.checking(f"blobs/{path.name}"):
            checksums.check_input(path)
    for path in sorted(folder.glob("batches/*.json")):
        # A writer removes both files of a batch once it has ended.
        with found.checking(f"batches/{path.name}"), suppress(FileNotFoundError):
            receipt = files.read(path, batch_receipts.BatchReceipt)
            try:
                batch_receipts.read_entries(folder, receipt)
            except StoreError:
                if path.exists():
                    found.damaged[f"batches/{path.stem}.calls"] = "is damaged or missing"
