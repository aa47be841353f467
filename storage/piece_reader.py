"""Completes prompts and steps' results for SQL, in the rows whose files hold only a part of them.

DuckDB calls these functions for one row group at a time, and only if a query uses the column. A join would hold
every prompt of the run at once.
"""

import threading
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from duckdb.func import ARROW

from episweep.storage import parquet, pieces, step_images

# By table, the columns of a view over files in which some rows are partial.
COLUMNS = {
    "calls": """* EXCLUDE (prompt_pieces) REPLACE (
        if(len(prompt_pieces) > 0, episweep_json_of_pieces(prompt_pieces), messages_json) AS messages_json,
        CASE WHEN len(prompt_pieces) > 0 THEN episweep_messages_of_pieces(prompt_pieces)
            WHEN prompt_pieces IS NOT NULL AND messages_json IS NOT NULL THEN episweep_messages_of_json(messages_json)
            ELSE messages END AS messages
    )""",
    "steps": f"* REPLACE (if(contains(result, '{step_images.MARK}'), episweep_whole_result(result), result) AS result)",
}
_MESSAGES = "STRUCT(role VARCHAR, content VARCHAR)[]"
_MISSING = msgspec.json.encode({"role": "missing", "content": "(This message was in a file that is gone.)"})
_KEPT_GROUPS = 8


class PieceReader:
    """Reads the `files` of pieces. One id is one text in any run, so one reader serves a whole folder."""

    def __init__(self) -> None:
        self.files: list[BinaryIO] = []
        self.is_needed = False
        self._ids: list[tuple[BinaryIO, int, pa.ChunkedArray]] | None = None
        self._recent: dict[int, dict[str, bytes]] = {}  # by place in `_ids`, the least recently used first
        self._lock = threading.Lock()

    def register(self, db: duckdb.DuckDBPyConnection) -> None:
        functions: list[tuple[str, Any, str, str]] = [
            ("json_of_pieces", self._json_of_pieces, "VARCHAR[]", "VARCHAR"),
            ("messages_of_pieces", self._messages_of_pieces, "VARCHAR[]", _MESSAGES),
            ("messages_of_json", _messages_of_json, "VARCHAR", _MESSAGES),
            ("whole_result", self._whole_result, "VARCHAR", "VARCHAR"),
        ]
        for name, function, given, result in functions:
            db.create_function(f"episweep_{name}", function, [db.sqltype(given)], db.sqltype(result), type=ARROW)
        # A filter or a join would otherwise gather the rows of many small row groups before it passes them on.
        db.execute("SET GLOBAL enable_caching_operators = false")

    def _json_of_pieces(self, column: pa.ChunkedArray) -> pa.Array:
        prompts, texts = self._read(column)
        return pa.array([b"[%b]" % b",".join(map(texts.__getitem__, prompt)) for prompt in prompts], pa.large_string())

    def _messages_of_pieces(self, column: pa.ChunkedArray) -> pa.Array:
        prompts, texts = self._read(column)
        return _messages(prompts, map(pieces.decode_message, texts))

    def _whole_result(self, column: pa.ChunkedArray) -> pa.Array:
        """Every piece exists, because a repair drops a step that has lost one."""
        results = column.cast(pa.large_binary()).to_pylist()
        with self._lock:
            images = self._find({id for result in results for id in step_images.ids_in(result)})
        return pa.array([step_images.whole(result, images) for result in results], pa.large_string())

    def _read(self, column: pa.ChunkedArray) -> tuple[list[list[int]], list[bytes]]:
        """Each prompt as places in a list of the distinct messages, and the JSON of those."""
        places: dict[str, int] = {}
        prompts = [
            [places.setdefault(message, len(places)) for message in ids[2:-2].split(f" {pieces.COMMA} ")]
            for ids in pc.binary_join(column.cast(pa.list_(pa.string())), " ").to_pylist()
        ]
        messages = [message.split() for message in places]
        with self._lock:
            found = self._find({id for ids in messages for id in ids})
        return prompts, [
            b"".join(map(found.__getitem__, ids)) if found.keys() >= set(ids) else _MISSING for ids in messages
        ]

    def _find(self, wanted: set[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for place in list(self._recent):
            if hits := self._recent[place].keys() & wanted:
                group = self._recent[place] = self._recent.pop(place)
                found |= {id: group[id] for id in hits}
        if others := wanted - found.keys():
            for place in self._groups_with(others):
                group = self._load(place)
                found |= {id: group[id] for id in group.keys() & others}
        return found

    def _groups_with(self, wanted: set[str]) -> list[int]:
        if self._ids is None:
            self._ids = [
                (file, *group) for file in self.files for group in enumerate(parquet.column_by_group(file, "id"))
            ]
        chosen = pa.array(list(wanted), pa.string())
        return [place for place, (_, _, ids) in enumerate(self._ids) if pc.any(pc.is_in(ids, chosen)).as_py()]

    def _load(self, place: int) -> dict[str, bytes]:
        assert self._ids
        file, at, ids = self._ids[place]
        with parquet.opened(file) as opened:
            texts = opened.read_row_group(at, ["text"], use_threads=False)[0].cast(pa.binary())
        group = self._recent[place] = dict(zip(ids.to_pylist(), texts.to_pylist(), strict=True))
        if len(self._recent) > _KEPT_GROUPS:
            del self._recent[next(iter(self._recent))]
        return group


def _messages_of_json(column: pa.ChunkedArray) -> pa.Array:
    prompts = [pieces.decode_prompt(text) for text in column.cast(pa.large_binary()).to_pylist()]
    ends = list(accumulate(map(len, prompts), initial=0))
    places = [range(start, end) for start, end in pairwise(ends)]
    return _messages(places, (message for prompt in prompts for message in prompt))


def _messages(prompts: Sequence[Sequence[int]], messages: Iterable[pieces.StoredMessage]) -> pa.Array:
    places = pa.array(prompts, pa.list_(pa.int32()))
    return pieces.messages(places.offsets, places.values, [(message.role, message.shown()) for message in messages])
