"""Sorts a journal's records by episode, in time that grows in step with the journal and in little memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import ceil
from zlib import crc32

import pyarrow as pa

from episweep.storage.journal import Segment, decode, encode
from episweep.storage.records import Record

_PART_BYTES = 12 << 20
# A journal of up to this many parts is sorted in memory, which is a third quicker. The sidecar raises it.
MOST_HELD = 3


def by_episode(segments: Sequence[Segment]) -> Iterator[dict[str, list[Record]]]:
    """The records of each episode, in portions of at most about three times `_PART_BYTES`."""
    count = sum(segment.size for segment in segments) // _PART_BYTES + 1
    if count > MOST_HELD:
        yield from map(_grouped, _dealt(segments, count))
        return
    groups, portions = _grouped(chain.from_iterable(segments)), ceil(count / 3)
    ids = sorted(groups)
    for at in range(portions):
        yield {id: groups.pop(id) for id in ids[at * len(ids) // portions : (at + 1) * len(ids) // portions]}


def _grouped(frames: Iterable[list[Record]]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in chain.from_iterable(frames):
        groups[record.episode].append(record)
    return groups


def _dealt(segments: Sequence[Segment], count: int) -> Iterator[Iterable[list[Record]]]:
    """Deal the episodes into piles, which wait compressed: as objects, records take ten times the room."""
    piles: list[list[tuple[bytes, int]]] = [[] for _ in range(count)]
    for records in _stretches(segments):
        hands: list[list[Record]] = [[] for _ in piles]
        for record in records:
            hands[crc32(record.episode.encode()) % count].append(record)
        for pile, packed in zip(piles, map(encode, hands), strict=True):
            pile.append((pa.compress(packed, "zstd", asbytes=True), len(packed)))
    while piles:
        yield (decode(pa.decompress(*hand, "zstd", asbytes=True)) for hand in piles.pop())


def _stretches(segments: Sequence[Segment]) -> Iterator[list[Record]]:
    """Frames joined, since a frame can be as small as one record."""
    for segment in segments:
        records: list[Record] = []
        start = 0
        for frame in segment:
            records += frame
            if segment.position - start >= _PART_BYTES:
                yield records
                records, start = [], segment.position
        yield records
