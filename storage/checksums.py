"""Checksums of whole files. DuckDB ignores Parquet's page checksums, so a file is checked before it is queried."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

from episweep.storage.files import DamageError
from episweep.storage.manifest import FileFacts

_CHUNK_BYTES = 1 << 20
_THREADS = 8
# A process reads a large file once, however often it connects. A small one can change twice in one tick of the clock.
_known: dict[tuple[int, ...], int] = {}


def measure(file: BinaryIO) -> FileFacts:
    status = os.fstat(file.fileno())
    key = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    if (checksum := _known.get(key)) is None:
        checksum = 0
        for offset in range(0, status.st_size, _CHUNK_BYTES):
            checksum = crc32(os.pread(file.fileno(), _CHUNK_BYTES, offset), checksum)
        if status.st_size > _CHUNK_BYTES:
            _known[key] = checksum
    return FileFacts(status.st_size, checksum)


def measure_path(path: Path) -> FileFacts:
    with path.open("rb") as file:
        return measure(file)


def forget() -> None:
    """Read every file again at its next check."""
    _known.clear()


def check(file: BinaryIO, expected: FileFacts) -> None:
    found = measure(file)
    if found.size != expected.size:
        raise DamageError(Path(file.name), f"is damaged: it has {found.size:,} bytes instead of {expected.size:,}")
    if found.crc32 != expected.crc32:
        raise DamageError(Path(file.name), "is damaged: it does not match its checksum")


def check_path(path: Path, expected: FileFacts | None) -> None:
    """Check that a file exists, and that it matches its checksum if it has one."""
    try:
        with path.open("rb") as file:
            if expected:
                check(file, expected)
    except FileNotFoundError as error:
        raise DamageError(path, "is missing") from error


def inputs_of(folder: Path) -> list[Path]:
    """The run's copies of its inputs, each named by the start of its SHA-256."""
    return sorted(folder.glob("blobs/" + "[0-9a-f]" * 32))


def check_input(path: Path) -> None:
    with path.open("rb") as file:
        if not hashlib.file_digest(file, "sha256").hexdigest().startswith(path.name):
            raise DamageError(path, "is damaged: it does not match its checksum")


def check_all(expected: Mapping[BinaryIO, FileFacts]) -> None:
    if sum(facts.size for facts in expected.values()) <= _CHUNK_BYTES:  # Starting threads would take longer.
        for file, facts in expected.items():
            check(file, facts)
        return
    with ThreadPoolExecutor(_THREADS, "checksum") as pool:
        list(pool.map(check, expected, expected.values()))
