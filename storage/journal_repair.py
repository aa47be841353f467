"""Turns what is left of a run's journal files into whole records for each episode."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from episweep.storage.journal import encode, sound_frames
from episweep.storage.manifest import serial_of
from episweep.storage.records import Answered, Asked, Began, Ended, Noted, Record, Sent, Stepped, Tally, Text
from episweep.storage.salvage import DAMAGED, REPLY_LOST

UNKNOWN = "(unknown)"
MISSING_TEXT: Text = ("missing", "(This message was in a damaged part of the journal.)", None)


class Found(NamedTuple):
    """A record, and the name of the file that it came from."""

    record: Record
    file: str


@dataclass(frozen=True)
class SoundCall:
    """A call that a sound Parquet file holds too. `started_at` is in microseconds."""

    number: int
    request_key: str | None
    started_at: int
    status: str
    latency_s: float | None
    reply: str | None


def read_episodes(folder: Path, names: Iterable[str]) -> dict[str, list[Found]]:
    """Give each episode's sound records in order. A carried file repeats earlier records, and these count once."""
    names = sorted(names, key=lambda name: (name.endswith(".log"), serial_of(name)))
    # An episode's records are grouped by the time at which it last began.
    groups: dict[str, dict[float, list[Found]]] = defaultdict(lambda: defaultdict(list))
    began_at: dict[str, float] = {}
    carried: Counter[bytes] = Counter()
    repeated: Counter[bytes] = Counter()
    for name in names:
        is_carried = name.endswith(".carry")
        for record in (record for frame in sound_frames(folder / name) for record in frame):
            if isinstance(record, Began):
                began_at[record.episode] = record.at
            if is_carried or carried:
                key = sha256(encode(record)).digest()
                if is_carried or key in carried:
                    repeated[key] += 1
                    if repeated[key] <= carried[key]:
                        continue
            groups[record.episode][began_at.get(record.episode, 0.0)].append(Found(record, name))
        if is_carried:
            carried, repeated = carried | repeated, Counter()
    return {episode: [each for at in sorted(found) for each in found[at]] for episode, found in groups.items()}


class EpisodeRepair:
    """Fills the gaps in one episode's records, so that every call that left a trace gets a row.

    A reply whose request is gone keeps its cost, but cannot be replayed. An end whose start is gone is left out, so
    that the episode is replayed. `has_gaps` says that the journal is known to have lost records.
    """

    def __init__(self, episode: str, stored: Sequence[SoundCall], cells: Collection[str], has_gaps: bool) -> None:
        self._episode, self._stored, self._cells, self._has_gaps = episode, stored, cells, has_gaps
        self._records: list[Record] = []
        self._began: Began | None = None
        self._texts: list[Text] = []
        self._asked: dict[int, Asked] = {}
        self._unsent: set[int] = set()
        self._in_flight: dict[int, Sent] = {}
        self._keys: set[str] = set()
        self._lacks_request = self._has_unknown_call = False
        self._time = 0.0

    def whole(self, records: Sequence[Record]) -> list[Record]:
        last_answer = {each.serial: place for place, each in enumerate(records) if isinstance(each, Answered)}
        self._time = next((each.at for each in records if isinstance(each, Began | Sent | Ended)), 0.0)
        for place, record in enumerate(records):
            if not (self._began or isinstance(record, Began | Noted)):
                self._begin_unknown()
            if isinstance(record, Began):
                self._begin(record)
            elif isinstance(record, Asked):
                self._ask(record)
            elif isinstance(record, Sent):
                self._send(record)
            elif isinstance(record, Answered):
                self._answer(record)
            elif isinstance(record, Stepped | Noted):
                self._records.append(record)
            else:
                self._end(record, [serial for serial in self._in_flight if last_answer.get(serial, -1) < place])
        return self._records

    def _begin(self, began: Began) -> None:
        self._began, self._texts, self._time = began, [], began.at
        # Each worker has serials of its own, and a reply must never be joined to another request.
        self._asked = {serial: self._asked[serial] for serial in self._in_flight}
        self._unsent.clear()
        self._records.append(began)

    def _begin_unknown(self) -> None:
        earlier = Tally(rows=max((call.number + 1 for call in self._stored), default=0))
        self._begin(Began(self._episode, "", None, 0, "", self._time, earlier, False))

    def _ask(self, asked: Asked) -> None:
        needed = max(asked.prompt, default=-1) + 1
        # Each message is journalled once after a start, so the first one again means another start.
        if self._texts and asked.fresh[:1] == self._texts[:1] and needed <= len(asked.fresh):
            self._begin_unknown()
        if (missing := needed - len(self._texts) - len(asked.fresh)) > 0:
            asked = replace(asked, fresh=[MISSING_TEXT] * missing + asked.fresh)
            self._lacks_request = True
        self._texts += asked.fresh
        self._asked[asked.serial] = asked
        self._unsent.add(asked.serial)
        self._keys.add(asked.key)
        self._records.append(asked)

    def _send(self, sent: Sent, key: str | None = None) -> None:
        if sent.serial in self._in_flight:
            self._lose(sent.serial)
        if sent.serial not in self._asked:
            twins = (call.request_key for call in self._stored if call.started_at == int(sent.at * 1e6))
            key = key or next((each for each in twins if each not in self._keys), None) or f"{DAMAGED}-{sent.serial}"
            self._ask(Asked(self._episode, sent.serial, UNKNOWN, UNKNOWN, UNKNOWN, key, [], [], "{}", 0, None, False))
            self._has_unknown_call = True
        self._unsent.discard(sent.serial)
        self._in_flight[sent.serial], self._time = sent, sent.at
        self._records.append(sent)

    def _answer(self, answered: Answered) -> None:
        if answered.serial not in self._in_flight:
            outcome = (answered.status, answered.latency_s, answered.reply)
            twin = next((call for call in self._stored if (call.status, call.latency_s, call.reply) == outcome), None)
            # Half a microsecond keeps the twin's time from being rounded down.
            at = (twin.started_at + 0.5) / 1e6 if twin else self._time + 2e-6
            self._send(Sent(self._episode, answered.serial, at, None, None), twin.request_key if twin else None)
        del self._in_flight[answered.serial]
        self._records.append(answered)

    def _lose(self, serial: int) -> None:
        self._answer(Answered(self._episode, serial, "lost", DAMAGED, REPLY_LOST))

    def _end(self, ended: Ended, unanswered: list[int]) -> None:
        began = self._began
        assert began
        stored = {call.request_key for call in self._stored if call.started_at >= began.at * 1e6}
        if began.cell not in self._cells or ended.at < began.at - 1 or stored - self._keys - {None}:
            return
        if self._has_gaps:
            # The score is sound, but the episode's totals must say that they leave calls out.
            vanished = [-1] if self._lacks_request and not self._has_unknown_call else []
            for serial in [*unanswered, *sorted(() if ended.cause else self._unsent), *vanished]:
                self._lose(serial)
        self._records.append(ended)
