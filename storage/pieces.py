"""The pieces of long prompts. A run stores each once, under its hash, and a prompt's JSON is its pieces in a row.

A message is one piece, except that each inline image in it is a piece of its own. The brackets and commas of the
list are pieces too, and are their own ids.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

# No table of a task can have a hyphen in its name.
TABLE = "prompt-pieces"
OPEN, COMMA, CLOSE = "[", ",", "]"
SHORTEST_INLINE_BYTES = 4096
# A query holds the prompts of one row group at once, also those that it puts together from pieces.
PROMPT_GROUP_BYTES = 16 << 20
_GROUP_BYTES = 4 << 20
_ID_LENGTH = 24
_INLINE_DATA = re.compile(rb'(;base64,|data":")([^"]{%d,})' % SHORTEST_INLINE_BYTES)
_WORDS = pa.dictionary(pa.int32(), pa.string())
MESSAGES = pa.list_(pa.struct({"role": _WORDS, "content": _WORDS}))


class StoredMessage(msgspec.Struct):
    """The part of a message's JSON that the column `messages` shows."""

    role: str
    content: msgspec.Raw = msgspec.Raw(b"null")

    def shown(self) -> str | None:
        """Content that is not text, such as a list of parts, is shown as JSON."""
        return _decode_text(self.content) if self._is_text() else str(self.content, "utf-8")

    def has_inline_data(self) -> bool:
        return not self._is_text() and bool(_INLINE_DATA.search(self.content))

    def _is_text(self) -> bool:
        return memoryview(self.content)[0] in b'"n'


_decode_text = msgspec.json.Decoder(str | None).decode
decode_message = msgspec.json.Decoder(StoredMessage).decode
decode_prompt = msgspec.json.Decoder(list[StoredMessage]).decode


def split(message: memoryview) -> list[tuple[str, memoryview]]:
    """The id and the text of each piece of a message's JSON."""
    cuts = [0, *(cut for found in _INLINE_DATA.finditer(message) for cut in found.span(2)), len(message)]
    parts = (message[start:end] for start, end in pairwise(cuts))
    return [(id_of(part), part) for part in parts]


def id_of(piece: bytes | memoryview) -> str:
    return sha256(piece).hexdigest()[:_ID_LENGTH]


def table(texts: Mapping[str, bytes | memoryview]) -> pa.Table:
    if texts:
        texts = {**{mark: mark.encode() for mark in (OPEN, COMMA, CLOSE)}, **texts}
    parts, sizes = list(texts.values()), list(map(len, texts.values()))
    chunks = [
        joined(parts[rows.start : rows.stop], sizes[rows.start : rows.stop]) for rows in ranges(sizes, _GROUP_BYTES)
    ]
    return pa.table({"id": pa.array(list(texts), pa.string()), "text": pa.chunked_array(chunks, pa.string())})


def joined(parts: Iterable[bytes | memoryview], sizes: Sequence[int]) -> pa.Array:
    """A column of text that costs one copy of its `parts`. The rows have these `sizes`, and one of size 0 is NULL."""
    valid, ends = pa.array(map(bool, sizes), pa.bool_()), pa.array(accumulate(sizes, initial=0), pa.int32())
    buffers = [valid.buffers()[1], ends.buffers()[1], pa.py_buffer(b"".join(parts))]
    return pa.Array.from_buffers(pa.string(), len(sizes), buffers)


def unknown(found: pa.Table, stored: Iterable[pa.Table]) -> pa.Table:
    """Leave out the pieces whose ids are in the `stored` tables."""
    wanted = found["id"].combine_chunks()
    known = [ids.filter(pc.is_in(ids, wanted)).combine_chunks() for ids in (each["id"] for each in stored)]
    return found.filter(pc.invert(pc.is_in(wanted, pa.concat_arrays(known)))) if any(map(len, known)) else found


def row_groups(found: pa.Table) -> Iterator[pa.Table]:
    """A reader decodes a whole row group to get one piece, so they are small."""
    for rows in ranges(pc.binary_length(found["text"]).to_pylist(), _GROUP_BYTES):
        yield found[rows.start : rows.stop]


def ranges(sizes: Sequence[int], most: int) -> Iterator[range]:
    """Split rows into runs whose sizes add up to at most `most`. A larger row stands alone."""
    start = total = 0
    for row, size in enumerate(sizes):
        if total and total + size > most:
            yield range(start, row)
            start, total = row, 0
        total += size
    yield range(start, len(sizes))


def messages(
    offsets: pa.Array, places: pa.Array, texts: Sequence[Sequence[Any]], is_null: pa.Array | None = None
) -> pa.Array:
    """A column of prompts, whose `places` point at roles and contents. Each text is held once, in a dictionary."""
    parts = [pa.array([text[at] for text in texts], pa.string()).dictionary_encode().take(places) for at in (0, 1)]
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(parts, ["role", "content"]), mask=is_null)
