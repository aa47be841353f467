"""The list of files that make up a run's tables, as `manifest.json` stores it."""

from pathlib import Path

from msgspec import Struct

from episweep.storage.files import StoreError, read

FORMAT = 2
# Matches only the names that the store gives, since users and other tools leave files beside them.
SERIAL = "[0-9]" * 8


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


def read_manifest(folder: Path) -> Manifest:
    if (version := read(folder / "manifest.json", dict).get("format")) not in range(1, FORMAT + 1):
        raise StoreError(f"{folder} has format {version}, and this Episweep reads up to {FORMAT}. Upgrade Episweep.")
    return read(folder / "manifest.json", Manifest)


def journals(folder: Path, manifest: Manifest) -> list[Path]:
    """The journal files whose records are not yet in Parquet, oldest first. One that is missing fails to open."""
    last = max((int(path.stem) for path in folder.glob(f"journal/{SERIAL}.log")), default=-1)
    written = [folder / "journal" / f"{number:08}.log" for number in range(manifest.first_journal, last + 1)]
    return [folder / manifest.carried, *written] if manifest.carried else written
