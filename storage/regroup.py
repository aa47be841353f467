"""Sorts a journal's records by episode, in time that grows in step with the journal and in little memory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, cycle
from math import ceil

import msgspec
import pyarrow as pa

from episweep.storage.journal import JournalReader, encode
from episweep.storage.records import Record

_PART_BYTES = 12 << 20
# A journal of up to this many parts is sorted in memory, which is a third quicker. The compaction process raises it.
MOST_HELD = 3
_LARGE_BYTES = 32 << 10


class _LeftInFile(msgspec.Struct, array_like=True, gc=False, tag=0):
    """Stands for a large record, such as one with an image, which would not compress. It is read again when due."""

    descriptor: int
    start: int
    size: int

    def read(self) -> Record:
        record: Record = _decode_record(os.pread(self.descriptor, self.size, self.start))
        return record


class _RecordStart(msgspec.Struct, array_like=True, gc=False):
    """What every record starts with. Decoding only this is far quicker than making the whole record."""

    tag: int
    episode: str


_Waiting = msgspec.Raw | _LeftInFile
_decode_starts = msgspec.msgpack.Decoder(list[_RecordStart]).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode
_decode_waiting = msgspec.msgpack.Decoder(list[Record | _LeftInFile]).decode
_split_records = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


def by_episode(readers: Sequence[JournalReader]) -> Iterator[dict[str, list[Record]]]:
    """The records of each episode, in portions of at most about three times `_PART_BYTES`."""
    count = sum(reader.size for reader in readers) // _PART_BYTES + 1
    if count > MOST_HELD:
        yield from map(_grouped, _partitioned(readers, count))
        return
    groups, portions = _grouped(chain.from_iterable(readers)), ceil(count / 3)
    ids = sorted(groups)
    for at in range(portions):
        yield {id: groups.pop(id) for id in ids[at * len(ids) // portions : (at + 1) * len(ids) // portions]}


def _grouped(frames: Iterable[list[Record]]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in chain.from_iterable(frames):
        groups[record.episode].append(record)
    return groups


def _partitioned(readers: Sequence[JournalReader], count: int) -> Iterator[Iterable[list[Record]]]:
    """Split the episodes into partitions, which wait compressed: as objects, records take ten times the room."""
    partitions: list[list[tuple[bytes, int]]] = [[] for _ in range(count)]
    partition_of: dict[str, int] = defaultdict(cycle(range(count)).__next__)
    for records in _joined_frames(readers):
        shares: list[list[_Waiting]] = [[] for _ in partitions]
        for start, record in records:
            shares[partition_of[start.episode]].append(record)
        for partition, packed in zip(partitions, map(encode, shares), strict=True):
            partition.append((pa.compress(packed, "zstd", asbytes=True), len(packed)))
    while partitions:
        # Large messages leave holes in the heap, which would otherwise stay resident.
        pa.system_memory_pool().release_unused()
        pa.default_memory_pool().release_unused()
        waiting = (_decode_waiting(pa.decompress(*chunk, "zstd", asbytes=True)) for chunk in partitions.pop())
        yield ([each.read() if isinstance(each, _LeftInFile) else each for each in records] for records in waiting)


def _joined_frames(readers: Sequence[JournalReader]) -> Iterator[Iterable[tuple[_RecordStart, _Waiting]]]:
    """Join frames into longer runs of records, since a frame can be as small as one record."""
    for reader in readers:
        starts: list[_RecordStart] = []
        records: list[_Waiting] = []
        position = 0
        for payload in reader.payloads():
            starts += _decode_starts(payload)
            frame = _split_records(payload)
            # An ordinary frame is not worth a look at each record.
            has_large = len(payload) >= max(_LARGE_BYTES, len(frame) * _LARGE_BYTES // 16)
            records += _without_large(frame, reader) if has_large else frame
            if reader.position - position >= _PART_BYTES:
                yield zip(starts, records, strict=True)
                starts, records, position = [], [], reader.position
        yield zip(starts, records, strict=True)


def _without_large(frame: list[msgspec.Raw], reader: JournalReader) -> Iterator[_Waiting]:
    start = reader.position - sum(map(len, frame))
    for record in frame:
        # A copy, because a view would keep the whole frame in memory.
        yield _LeftInFile(reader.file.fileno(), start, len(record)) if len(record) >= _LARGE_BYTES else record.copy()
        start += len(record)
