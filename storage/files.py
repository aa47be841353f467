"""Reads and writes single files, so that a crash never leaves half of one."""

import os
import re
import resource
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import msgspec

T = TypeVar("T")
_CHECKSUM = re.compile(rb',"crc32":"([0-9a-f]{8})"}\Z')
_CHECKSUM_BYTES = 20
_AT_TOP = ("manifest.json", "manifest.copy", "plan.json", "plan.copy", "live.json", "journal")


class StoreError(Exception):
    """The folder cannot be used as a run. The message says why."""


class BucketError(OSError):
    """The bucket of a run does not answer, or another driver has taken the run. The message is for the user."""


class MissingObject(BucketError):
    """The store has answered that it has no such object."""


class DamageError(StoreError):
    """A file of a run is damaged, missing or out of date. `problem` is a sentence's predicate, such as "is missing"."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        run = self.path.parent if self.path.name in _AT_TOP else self.path.parent.parent
        return f"{self.path} {self.problem}. {repair_advice(run)}"


@contextmanager
def naming_run(folder: Path) -> Iterator[None]:
    """Complete the path in an error from code that sees only records, and not the run that they came from."""
    try:
        yield
    except DamageError as error:
        if len(error.path.parts) == 1:
            raise DamageError(folder / error.path, error.problem) from error
        raise


def repair_advice(folder: Path) -> str:
    return f"To rebuild the run from what is sound: episweep verify {shlex.quote(str(folder))} --repair"


def read(path: Path, kind: type[T]) -> T:
    """Read a JSON file, and check its checksum if it ends with one."""
    content = path.read_bytes()
    found = _CHECKSUM.match(content[-_CHECKSUM_BYTES:])
    if found and int(found[1], 16) != crc32(memoryview(content)[:-_CHECKSUM_BYTES]):
        raise DamageError(path, "is damaged: it does not match its checksum")
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamageError(path, f"is damaged ({error})") from error


def read_if_sound(path: Path, kind: type[T]) -> T | None:
    try:
        return read(path, kind)
    except (DamageError, FileNotFoundError):
        return None


def write_with_copy(path: Path, copy: Path, value: msgspec.Struct) -> None:
    """Write a JSON object that ends with its own checksum, and then a spare copy for repairs."""
    body = msgspec.json.encode(value)[:-1]
    content = body + b',"crc32":"%08x"}' % crc32(body)
    write(path, content)
    # The copy is not worth an fsync, nor worth stopping for: its checksum shows whether it can be used.
    with suppress(OSError):
        copy.with_suffix(".tmp").write_bytes(content)
        copy.with_suffix(".tmp").replace(copy)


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
