"""Lets Arrow and DuckDB read only those parts of a Parquet file in a bucket that a query needs."""

import io
import os
import weakref
from datetime import UTC, datetime
from typing import Any

import duckdb
from fsspec import AbstractFileSystem

from episweep.storage.bucket.objects import Objects

PROTOCOL = "episweep"
_by_address: "weakref.WeakValueDictionary[str, RemoteFile]" = weakref.WeakValueDictionary()


class RemoteFile(io.RawIOBase):
    """An object as a file. While it lives, DuckDB can read it at its `address`."""

    def __init__(self, objects: Objects, key: str, size: int, name: str) -> None:
        self.name, self.size, self.address = name, size, f"{PROTOCOL}://{os.urandom(8).hex()}"
        self._objects, self._key, self._position = objects, key, 0
        _by_address[self.address] = self

    def again(self) -> "RemoteFile":
        return RemoteFile(self._objects, self._key, self.size, self.name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self.size, self._position + len(buffer))
        content = self._objects.get_range(self._key, self._position, end) if end > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


class RemoteFiles(AbstractFileSystem):  # type: ignore[misc]
    """The file system that DuckDB is given. It knows only the files that a snapshot holds."""

    protocol = PROTOCOL

    def _file(self, path: str) -> RemoteFile:
        return _by_address[f"{PROTOCOL}://{self._strip_protocol(path)}"]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": self._strip_protocol(path), "size": self._file(path).size, "type": "file"}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)  # An address is never used for other content.

    def _open(self, path: str, *_: Any, **__: Any) -> RemoteFile:
        return self._file(path).again()


def register(db: duckdb.DuckDBPyConnection) -> None:
    if not db.filesystem_is_registered(PROTOCOL):
        db.register_filesystem(RemoteFiles())
