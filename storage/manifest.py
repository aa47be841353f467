"""The list of files that make up a run's tables, as `manifest.json` stores it."""

from pathlib import Path

from msgspec import Struct

from episweep.storage.files import DamageError, StoreError, read, read_if_sound, write_with_copy

FORMAT = 2
MANIFEST_COPY = "manifest.copy"
STANDARD_TABLES = ("calls", "steps", "episodes")
# Matches only the names that the store gives, since users and other tools leave files beside them.
SERIAL = "[0-9]" * 8


class Field(Struct):
    """The column `name` holds the values of one kind that tasks gave under the name `source`."""

    source: str
    name: str
    kind: str
    children: list["Field"] = []


class FileFacts(Struct, omit_defaults=True):
    """A file's size and checksum. For a file of calls, the sums tell what money is missing if the file is lost."""

    size: int
    crc32: int
    cost_usd: float = 0.0
    held_usd: float = 0.0  # reserved for calls whose cost is unknown
    is_partial: bool = False  # some of its prompts or results must be completed for SQL
    decoded_size: int = 0  # of a file of calls


class Manifest(Struct):
    """The files that make up the tables. Replacing it is the one step that commits a compaction."""

    format: int = FORMAT
    serial: int = 0
    files: dict[str, list[str]] = {}
    fields: dict[str, list[Field]] = {}
    carried: str | None = None  # the journal file of episodes that were in play at the last compaction
    first_journal: int = 0
    facts: dict[str, FileFacts] = {}
    replaced: list[str] = []  # the last compaction's inputs, which are the only files that may be deleted
    noted: dict[str, set[str]] = {}  # by table, the episodes whose rows are the session's and not the task's
    unknown_origin: set[str] = set()  # tables of format 1, which did not store who wrote a row
    run_id: str = ""

    def listed(self) -> list[str]:
        return [name for names in self.files.values() for name in names] + ([self.carried] if self.carried else [])


class Footer(Struct):
    """What a Parquet file says of the manifest that it was written for, so that a repair can do without that."""

    run_id: str
    first_journal: int
    tables: list[str]
    fields: dict[str, list[Field]]
    noted: list[str]


def read_manifest(folder: Path) -> Manifest:
    # The copy is written second and read first, so it is newer only if the manifest was put back.
    copy = read_if_sound(folder / MANIFEST_COPY, Manifest)
    manifest = read_manifest_as_found(folder)
    if copy and copy.serial > manifest.serial:
        raise DamageError(folder / "manifest.json", "is older than the run's other files")
    return manifest


def read_manifest_as_found(folder: Path) -> Manifest:
    path = folder / "manifest.json"
    try:
        version = read(path, _Version).format
    except FileNotFoundError as error:
        raise DamageError(path, "is missing") from error
    if version not in range(1, FORMAT + 1):
        raise StoreError(f"{folder} has format {version}, and this Episweep reads up to {FORMAT}. Upgrade Episweep.")
    manifest = read(path, Manifest)
    if version == 1:
        manifest.unknown_origin = set(manifest.files) - set(STANDARD_TABLES)
    return manifest


class _Version(Struct):
    format: int


def serial_of(name: str) -> int:
    """The number in the name of a Parquet or journal file."""
    return int(Path(name).stem.removeprefix("part-"))


def table_of(name: str) -> str:
    return name.partition("/")[0]


def fields_of(table: str, fields: dict[str, list[Field]]) -> dict[str, list[Field]]:
    return {key: each for key, each in fields.items() if key.partition(".")[0] == table}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_with_copy(folder / "manifest.json", folder / MANIFEST_COPY, manifest)


def journals(folder: Path, manifest: Manifest) -> list[Path]:
    """The journal files whose records are not yet in Parquet, oldest first. One that is missing fails to open."""
    last = max((int(path.stem) for path in folder.glob(f"journal/{SERIAL}.log")), default=-1)
    written = [folder / "journal" / f"{number:08}.log" for number in range(manifest.first_journal, last + 1)]
    return [folder / manifest.carried, *written] if manifest.carried else written
