"""This module stores inputs by content: files that parameters name, what tasks load, their cases and their code."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from episweep.errors import ConfigError
from episweep.storage import files, ids, places

# The digests of a folder's files by relative path; a single file has the empty path.
Listing = dict[str, str]
_MAX_FILES = 10_000
_MAX_BYTES = 8 << 30


def fingerprint(value: Any, length: int = ids.LENGTH) -> str:
    """A hash of JSON-like data that ignores the order of keys. Stored ids depend on it, so it can never change."""
    return ids.digest(json.dumps(canonical(value), sort_keys=True).encode(), length)


def canonical(value: Any) -> Any:
    """1.0 and 1 are one value."""
    if isinstance(value, Mapping):
        return {str(key): canonical(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def file_digest(path: Path) -> str:
    status = path.stat()
    # A small file can be edited twice within the clock's tick, and is cheap to read again.
    return (_digest if status.st_size > 1 << 20 else _digest.__wrapped__)(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _digest(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def matches(root: Path, listing: Listing) -> bool:
    try:
        return all(file_digest(root / name) == digest for name, digest in listing.items())
    except OSError:
        return False


def lay_out(root: Path, listing: Listing, read: Callable[[str], bytes]) -> None:
    for name, digest in listing.items():
        if not (path := root / name).resolve().is_relative_to(root.resolve()):
            raise ConfigError(f"The run's plan names a file outside its folder: {name}. Restore plan.json.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(read(digest))


class Blobs:
    """This remembers where new inputs are until `save` copies them into the run."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._new: dict[str, bytes | Path] = {}

    def add(self, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()[:32]
        self._new[digest] = content
        return digest

    def add_path(self, root: Path, key: str) -> Listing:
        paths: list[Path] = []
        size = 0
        try:
            for path in _visible_files(root) if root.is_dir() else [root]:
                paths.append(path)
                size += path.stat().st_size
                if len(paths) > _MAX_FILES or size > _MAX_BYTES or not path.is_file():
                    raise ConfigError(
                        f"{key}: {root} must be plain files, at most {_MAX_FILES:,} and 8 GB, because the run keeps "
                        "a copy. Declare the parameter as `str` to pass only its name."
                    )
            found = {path: file_digest(path) for path in sorted(paths)}
        except OSError as error:
            raise ConfigError(f"{key}: cannot read {error.filename}: {error.strerror}. Check the path.") from error
        self._new |= {digest: path for path, digest in found.items()}
        return {"" if path == root else str(path.relative_to(root)): digest for path, digest in found.items()}

    def take(self, other: "Blobs", digests: Iterable[str]) -> None:
        """Have these inputs of another run copied into this one."""
        for digest in digests:
            self._new[digest] = path = other._path(digest)
            if not path.is_file():
                raise ConfigError(f"The run's copy of an input, {path}, is gone. Restore it from a backup.")

    def _path(self, digest: str) -> Path:
        return places.fetch((self._folder or Path()) / "blobs" / Path(digest).name)

    def read(self, digest: str) -> bytes:
        source = self._new[digest] if digest in self._new else self._path(digest)
        try:
            return source.read_bytes() if isinstance(source, Path) else source
        except OSError as error:
            raise ConfigError(f"The run's copy of an input, {source!s}, is gone. Restore it from a backup.") from error

    def save(self, folder: Path) -> None:
        self._folder = folder
        for digest, source in self._new.items():
            if not (path := folder / "blobs" / digest).exists():
                if isinstance(source, bytes):
                    files.write(path, source)
                else:
                    path.parent.mkdir(exist_ok=True)
                    files.publish(shutil.copyfile(source, path.with_suffix(".tmp")), path)
        self._new.clear()


def _visible_files(root: Path) -> Iterable[Path]:
    for path in root.rglob("*"):
        parts = path.relative_to(root).parts
        if path.is_file() and not any(part.startswith(".") or part == "__pycache__" for part in parts):
            yield path
