"""Makes the columns of `calls` that hold the prompts, in memory that does not grow with the square of a conversation.

A plain prompt needs only `messages`, whose dictionary holds each text once. A rich one is also spelled out in
`messages_json`, one bounded row group at a time. A rich one that is too long for that is stored as `prompt_pieces`.
"""

from collections.abc import Iterator
from itertools import compress, pairwise

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import pieces
from episweep.storage.records import PROBE, Asked, Text

LONGEST_SPELLED_BYTES = 1 << 20
PIECE_IDS = pa.list_(pa.string())
_PLACES = pa.list_(pa.int32())
_PLACES_AT_ONCE = 50_000


class PromptColumns:
    """Collects the prompts of the rows of `calls`. `texts` has each play's messages, from the play's origin on.

    Without `spells_out`, every rich prompt is stored as pieces. That is quicker for rows that may never be read.
    """

    def __init__(self, spells_out: bool) -> None:
        self.texts: list[Text] = [PROBE]
        self.images: set[str] = set()  # the ids of the `pieces` that are inline data
        self._longest = LONGEST_SPELLED_BYTES if spells_out else 0
        self._prompts: list[list[int]] = []
        self._origins: list[int] = []
        self._rich: set[int] = set()
        self._long: set[int] = set()
        self._sizes: list[int] = []
        # By place in `texts`: a comma and the message as JSON, and the ids of a comma and the message's pieces.
        self._encoded: list[bytes] = []
        self._piece_ids: dict[int, list[str]] = {}

    def add(self, asked: Asked, origin: int) -> None:
        if asked.rich and asked.prompt and not asked.is_probe:
            self._rich.add(len(self._prompts))
        self._prompts.append([0] if asked.is_probe else asked.prompt)
        self._origins.append(0 if asked.is_probe else origin)

    def pieces(self) -> pa.Table:
        """The pieces of the long prompts. Call it after the last `add`, and before `row_groups`."""
        found: dict[str, memoryview] = {}
        if self._rich:
            self._encoded = [b",%b" % _as_json(text) for text in self.texts]
            self._sizes = self._spelled_sizes()
            self._long = {row for row in self._rich if self._sizes[row] > self._longest}
        for place in sorted({place for row in self._long for place in self._places(row)}):
            parts = pieces.split(memoryview(self._encoded[place])[1:])
            self._piece_ids[place] = [pieces.COMMA, *(id for id, _ in parts)]
            found.update(parts)
            self.images.update(id for id, _ in parts[1::2])
        return pieces.table(found)

    def row_groups(self, calls: pa.Table) -> Iterator[pa.Table]:
        """The rows of `calls` with their prompts filled in."""
        if not self._rich:
            yield _with_columns(calls, messages=self._plain_messages())
            return
        for rows in pieces.ranges(self._sizes, pieces.PROMPT_GROUP_BYTES):
            yield _with_columns(calls[rows.start : rows.stop], **self._columns(rows))

    def _spelled_sizes(self) -> list[int]:
        lengths = pa.array(map(len, self._encoded), pa.int64())
        sizes: list[int] = []
        for rows in pieces.ranges(list(map(len, self._prompts)), _PLACES_AT_ONCE):
            prompts = pa.array(self._prompts[rows.start : rows.stop], _PLACES)
            totals = pc.cumulative_sum(lengths.take(_in_texts(prompts, self._origins[rows.start : rows.stop])))
            ends = pa.concat_arrays([pa.array([0], pa.int64()), totals]).take(prompts.offsets).to_pylist()
            sizes += (end - start + 1 for start, end in pairwise(ends))
        return sizes

    def _places(self, row: int) -> Iterator[int]:
        return map(self._origins[row].__add__, self._prompts[row])

    def _plain_messages(self) -> pa.Array:
        prompts = pa.array(self._prompts, _PLACES)
        return pieces.messages(prompts.offsets, _in_texts(prompts, self._origins), self.texts)

    def _columns(self, rows: range) -> dict[str, pa.Array]:
        prompts = pa.array([None if row in self._long else self._prompts[row] for row in rows], _PLACES)
        used = _in_texts(prompts, self._origins[rows.start : rows.stop]).dictionary_encode()
        shown = {place: _shown(self.texts[place]) for place in used.dictionary.to_pylist()}
        # An image would be stored twice, so it is left to `messages_json`.
        images = {place for place, (_, _, has_image) in shown.items() if has_image}
        texts = [(role, None if has_image else content) for role, content, has_image in shown.values()]
        return {
            "messages": pieces.messages(prompts.offsets, used.indices, texts, prompts.is_null()),
            "messages_json": self._spelled_out(rows),
            "prompt_pieces": pa.array([self._pieces_of(row, images) for row in rows], PIECE_IDS),
        }

    def _spelled_out(self, rows: range) -> pa.Array:
        parts: list[bytes] = []
        sizes = [self._sizes[row] if row in self._rich and row not in self._long else 0 for row in rows]
        for row in compress(rows, sizes):
            first, *others = map(self._encoded.__getitem__, self._places(row))
            parts += b"[", first[1:], *others, b"]"
        return pieces.joined(parts, sizes)

    def _pieces_of(self, row: int, images: set[int]) -> list[str] | None:
        """An empty list says that `messages` lacks an image which `messages_json` has."""
        if row not in self._long:
            return [] if images and not images.isdisjoint(self._places(row)) else None
        ids = [id for place in self._places(row) for id in self._piece_ids[place]]
        return [pieces.OPEN, *ids[1:], pieces.CLOSE]


def _in_texts(prompts: pa.Array, origins: list[int]) -> pa.Array:
    """The place in `texts` of every message of these prompts."""
    return pc.add(prompts.values, pa.array(origins, pa.int32()).take(pc.list_parent_indices(prompts)))


def _as_json(text: Text) -> bytes:
    role, content, whole = text
    return whole.encode() if whole else msgspec.json.encode({"role": role, "content": content})


def _shown(text: Text) -> tuple[str, str | None, bool]:
    """A message's role and content, and whether the content holds an image or other inline data."""
    role, content, whole = text
    if not whole:
        return role, content, False
    message = pieces.decode_message(whole)
    return role, message.shown(), message.has_inline_data()


def _with_columns(calls: pa.Table, **columns: pa.Array) -> pa.Table:
    for name, column in columns.items():
        calls = calls.set_column(calls.schema.get_field_index(name), name, column)
    return calls
