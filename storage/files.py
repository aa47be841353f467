"""Reads and writes single files, so that a crash never leaves half of one."""

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


class StoreError(Exception):
    """The folder cannot be used as a run. The message says why."""


def read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise StoreError(f"{path} is damaged ({error}). Restore it from a backup.") from error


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
