"""The small files that say what a run's folder holds: its manifest and its plan."""

import fcntl
import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from episweep.storage.seeds import Seeds

FORMAT = 2
SETUP_LENGTH = 12
# Matches only the names that the store gives, since users and other tools leave files beside them.
SERIAL = "[0-9]" * 8
SUPERSEDED = "The task has a new version."
# Views and folders of Episweep's own, which a task's table cannot be named after.
RESERVED = frozenset(
    {
        "artifacts",
        "batches",
        "blobs",
        "calls",
        "cell_episodes",
        "cells",
        "episodes",
        "journal",
        "launches",
        "prices",
        "steps",
    }
)
T = TypeVar("T")


class StoreError(Exception):
    """The folder cannot be used as a run. The message says why."""


class Field(Struct):
    """The column `name` holds the values of one kind that tasks gave under the name `source`."""

    source: str
    name: str
    kind: str
    children: list["Field"] = []


class Manifest(Struct):
    """The files that make up the tables. Replacing it is the one step that commits a compaction."""

    format: int = FORMAT
    serial: int = 0
    files: dict[str, list[str]] = {}
    fields: dict[str, list[Field]] = {}
    carried: str | None = None
    first_journal: int = 0


class Cell(Struct):
    """One combination of settings. It plays each of its cases with each of `seeds`, and single cases with `picks`."""

    id: str
    setup: str
    task: str
    model: str
    roles: dict[str, str]
    params: dict[str, Any]
    sampling: dict[str, dict[str, Any]]
    cases: str | None
    recipe: dict[str, Any]
    group: str = ""
    seeds: Seeds = ()
    picks: dict[str, Seeds] = {}
    stopped: str | None = None
    spare: Seeds = ()  # asked for, but not taken by a sweep that stops at a precision

    def stem(self, case: str) -> str:
        """An episode's id is its stem, a hyphen and its seed. Without cases, the case's key is empty."""
        return f"{self.setup}-{case}" if case else self.setup


class Launch(Struct):
    started_at: float
    config: dict[str, Any]
    versions: dict[str, str]
    git_commit: str | None
    git_dirty: bool | None


class Rates(Struct):
    model: str
    base_url: str | None
    rates: dict[str, Any] | None
    rpm: float | None
    tpm: float | None
    since: float = 0


class Plan(Struct):
    """All that was ever asked of a run. `case_sets` lists case keys; storage does not look into `settings`."""

    cells: dict[str, Cell] = {}
    case_sets: dict[str, list[str]] = {}
    launches: list[Launch] = []
    prices: list[Rates] = []
    settings: dict[str, Any] = field(default_factory=dict)

    def case_keys(self, cell: Cell) -> list[str]:
        return self.case_sets[cell.cases] if cell.cases else [""]


def is_run(folder: Path) -> bool:
    return (folder / "manifest.json").is_file()


def runs_in(folder: Path) -> list[Path]:
    """The folder itself if it is a run, else the runs up to three levels below it."""
    if is_run(folder):
        return [folder]
    found = (path.parent for depth in ("*", "*/*", "*/*/*") for path in folder.glob(f"{depth}/manifest.json"))
    if runs := sorted(run for run in found if (run / "journal").is_dir()):
        return runs
    raise StoreError(f"{folder} is neither a run nor a folder of runs. Give the folder that was `out` in `run`.")


def read_manifest(folder: Path) -> Manifest:
    if (version := read(folder / "manifest.json", dict).get("format")) not in range(1, FORMAT + 1):
        raise StoreError(f"{folder} has format {version}, and this Episweep reads up to {FORMAT}. Upgrade Episweep.")
    return read(folder / "manifest.json", Manifest)


def read_plan(folder: Path) -> Plan:
    return read(folder / "plan.json", Plan) if (folder / "plan.json").exists() else Plan()


def read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise StoreError(f"{path} is damaged ({error}). Restore it from a backup.") from error


def journals(folder: Path, manifest: Manifest) -> list[Path]:
    """The journal files whose records are not yet in Parquet, oldest first. One that is missing fails to open."""
    last = max((int(path.stem) for path in folder.glob(f"journal/{SERIAL}.log")), default=-1)
    written = [folder / "journal" / f"{number:08}.log" for number in range(manifest.first_journal, last + 1)]
    return [folder / manifest.carried, *written] if manifest.carried else written


def has_writer(folder: Path) -> bool:
    try:
        with (folder / "writer.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def raise_file_limit() -> int:
    """Let the process open as many files as it may. Gives that number."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS refuses its own unlimited hard limit.
    for wanted in (1 << 20, 1 << 16, 10_240):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed := wanted if hard < 0 else min(wanted, hard), hard))
            return allowed
    return soft


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def publish(draft: Path, path: Path) -> None:
    """Give a finished file its name, so that even a power cut leaves the old file or the new one."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_bytes(content)
    publish(draft, path)
