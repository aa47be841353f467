"""Append-only files of checksummed frames. A frame is a list of records, and counts whole or not at all."""

import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from zlib import crc32

import msgspec

from episweep.storage.files import StoreError
from episweep.storage.records import Record

# The length has its own checksum, or a damaged length would pass for a torn end and hide all that follows.
_HEADER = struct.Struct("<III")
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(list[Record]).decode


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def append(self, records: Sequence[Record]) -> None:
        """Hand one frame to the kernel, where it survives the process. After an error, append it again or nothing."""
        payload = encode(records)
        frame = _HEADER.pack(len(payload), crc32(len(payload).to_bytes(4, "little")), crc32(payload)) + payload
        written = os.pwrite(self._fd, frame, self.size)
        while written < len(frame):
            written += os.pwrite(self._fd, frame[written:], self.size + written)
        self.size += written

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)


class JournalReader:
    """A journal file as it stood when it was opened. It stays readable if compaction deletes it."""

    def __init__(self, path: Path) -> None:
        # Each read from the system gives up the GIL, which a busy coordinator returns only after milliseconds.
        self._file = path.open("rb", buffering=1 << 20)
        self.size = os.fstat(self._file.fileno()).st_size
        self.position = 0

    def __iter__(self) -> Iterator[list[Record]]:
        self.position = self._file.seek(0)
        while (start := self.position) + _HEADER.size <= self.size:
            header = self._file.read(_HEADER.size)
            length, length_sum, payload_sum = _HEADER.unpack(header)
            if crc32(header[:4]) == length_sum:
                if start + _HEADER.size + length > self.size:
                    return
                if crc32(payload := self._file.read(length)) == payload_sum:
                    self.position += _HEADER.size + length
                    yield decode(payload)
                    continue
            # A power cut can leave the last frame unwritten, or zeros in its place.
            if self._file.read(self.size - self._file.tell()).strip(b"\0"):
                raise StoreError(
                    f"{self._file.name} is damaged at byte {start}, and records follow the damage. Restore it from "
                    f"a backup, or give up those records: keep a copy, then cut the file to {start} bytes."
                )
            return

    def close(self) -> None:
        self._file.close()
