"""The providers' batches that a run has open. Each is on disk before it is submitted, and until its rows are."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from episweep.storage import files
from episweep.storage.records import Asked


class BatchReceipt(Struct):
    """`base_url` and the `_env` fields are what it was submitted under. Without a `batch_id` it may not exist."""

    name: str
    model: str
    model_id: str
    base_url: str | None
    key_env: str | None
    at: float = 0.0
    calls: int = 0
    reserved_usd: float = 0.0
    round: int = 0  # how many calls its least advanced episode has asked for
    batch_id: str | None = None
    header_env: dict[str, str] = {}


class BatchEntry(Struct, array_like=True):
    """One request. Its `asked` holds the whole prompt, so that it can become a row without its episode."""

    custom_id: str
    asked: Asked
    reserved_usd: float | None


def _path(folder: Path, receipt: BatchReceipt, suffix: str) -> Path:
    return folder / "batches" / f"{receipt.name}.{suffix}"


def write(folder: Path, receipt: BatchReceipt, entries: list[BatchEntry] | None = None) -> None:
    if entries is not None:
        files.write(_path(folder, receipt, "calls"), msgspec.msgpack.encode(entries))
        files.sync(folder)
    files.write(_path(folder, receipt, "json"), msgspec.json.encode(receipt))


def remove(folder: Path, receipt: BatchReceipt) -> None:
    for suffix in ("json", "calls"):
        _path(folder, receipt, suffix).unlink(missing_ok=True)


def read_all(folder: Path) -> list[BatchReceipt]:
    """Oldest first. It is safe beside a writer."""
    found = []
    for path in folder.glob("batches/*.json"):
        with suppress(FileNotFoundError):
            found.append(files.read(path, BatchReceipt))
    return sorted(found, key=lambda receipt: receipt.at)


def read_entries(folder: Path, receipt: BatchReceipt) -> list[BatchEntry]:
    path = _path(folder, receipt, "calls")
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=list[BatchEntry])
    except (msgspec.DecodeError, FileNotFoundError) as error:
        raise files.StoreError(f"{path} is damaged or missing ({error}). Restore it from a backup.") from error
