"""Sorts a journal's records by episode, in time that grows in step with the journal and in little memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import ceil
from zlib import crc32

import pyarrow as pa

from episweep.storage.journal import JournalReader, decode, encode
from episweep.storage.records import Record

_PART_BYTES = 12 << 20
# A journal of up to this many parts is sorted in memory, which is a third quicker. The compaction process raises it.
MOST_HELD = 3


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
    for records in _joined_frames(readers):
        shares: list[list[Record]] = [[] for _ in partitions]
        for record in records:
            shares[crc32(record.episode.encode()) % count].append(record)
        for partition, packed in zip(partitions, map(encode, shares), strict=True):
            partition.append((pa.compress(packed, "zstd", asbytes=True), len(packed)))
    while partitions:
        yield (decode(pa.decompress(*chunk, "zstd", asbytes=True)) for chunk in partitions.pop())


def _joined_frames(readers: Sequence[JournalReader]) -> Iterator[list[Record]]:
    """Join frames into longer lists, since a frame can be as small as one record."""
    for reader in readers:
        records: list[Record] = []
        start = 0
        for frame in reader:
            records += frame
            if reader.position - start >= _PART_BYTES:
                yield records
                records, start = [], reader.position
        yield records
