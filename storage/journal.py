"""Append-only files of checksummed frames. A frame is a list of records, and counts whole or not at all."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from zlib import crc32

import msgspec

from episweep.storage.files import DamageError
from episweep.storage.records import Record

# The length has its own checksum, or a damaged length would pass for a torn end and hide all that follows.
_HEADER = struct.Struct("<III")
_SECTOR_BYTES = 512
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(list[Record]).decode


class Journal:
    """Writes one new journal file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def append(self, records: Sequence[Record]) -> bytes:
        """Hand one frame to the kernel, where it survives the process. After an error, append it again or nothing."""
        payload = encode(records)
        frame = _HEADER.pack(len(payload), crc32(len(payload).to_bytes(4, "little")), crc32(payload)) + payload
        written = os.pwrite(self._fd, frame, self.size)
        while written < len(frame):
            written += os.pwrite(self._fd, frame[written:], self.size + written)
        self.size += written
        return frame

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)


class JournalReader:
    """Reads a journal file as it stood when it was opened, even if compaction deletes it.

    Only the last file of a run can end in a torn frame. In any other, records are missing before those that follow.
    """

    def __init__(self, path: Path, is_last: bool = True) -> None:
        self._is_last = is_last
        # Each read from the system gives up the GIL, which a busy coordinator returns only after milliseconds.
        self.file = path.open("rb", buffering=1 << 20)
        self.size = os.fstat(self.file.fileno()).st_size
        self.position = 0

    def __iter__(self) -> Iterator[list[Record]]:
        return map(decode, self.payloads())

    def payloads(self) -> Iterator[bytes]:
        """The frames, not yet decoded. While one is looked at, `position` is its end."""
        yield from self._frames()
        if self.position < self.size and not self._is_last:
            raise DamageError(Path(self.file.name), f"is cut off at byte {self.position}")

    def _frames(self) -> Iterator[bytes]:
        self.position = self.file.seek(0)
        while (start := self.position) + _HEADER.size <= self.size:
            header = self.file.read(_HEADER.size)
            length, length_sum, payload_sum = _HEADER.unpack(header)
            is_torn = True
            if crc32(header[:4]) == length_sum:
                if start + _HEADER.size + length > self.size:
                    return
                if crc32(payload := self.file.read(length)) == payload_sum:
                    self.position += _HEADER.size + length
                    yield payload
                    continue
                is_torn = payload.endswith(b"\0") or bytes(_SECTOR_BYTES) in payload
            # A power cut can leave zeros in place of the last frame, or of a part of it.
            if not is_torn or self.file.read(self.size - self.file.tell()).strip(b"\0"):
                raise DamageError(Path(self.file.name), f"is damaged at byte {start}")
            return

    def close(self) -> None:
        self.file.close()


def open_all(paths: Sequence[Path], stack: ExitStack) -> list[JournalReader]:
    """Open consecutive journal files, which `stack` then closes."""
    return [stack.enter_context(closing(JournalReader(path, is_last=path == paths[-1]))) for path in paths]


def sound_frames(path: Path) -> Iterator[list[Record]]:
    """Every frame that matches its checksums, also after damage."""
    content, start = path.read_bytes(), 0
    while start + _HEADER.size <= len(content):
        length, length_sum, payload_sum = _HEADER.unpack_from(content, start)
        if crc32(content[start : start + 4]) == length_sum:
            payload = content[start + _HEADER.size : start + _HEADER.size + length]
            if payload and crc32(payload) == payload_sum:
                yield decode(payload)
                start += _HEADER.size + length
                continue
        start += 1
