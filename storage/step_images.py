"""Keeps an image out of a step's result when a long prompt already holds it as a piece, as with a screenshot.

The stored result is still JSON, and reads as `<piece:ID>` in the image's place. No encoder writes `<` as an escape,
so a task's own text is never taken for that mark.
"""

import re
from collections.abc import Container, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import pieces

MARK = r"\u003cpiece:"
# For Python and for SQL. The character before the mark shows that its backslash starts an escape.
MARKED_ID = r'([",])\\u003cpiece:([0-9a-f]+)>'
_MARKED_ID = re.compile(MARKED_ID.encode())
_BASE64 = re.compile(rb'([",])([A-Za-z0-9+/=]{%d,})' % pieces.SHORTEST_INLINE_BYTES)


def row_groups(steps: pa.Table, images: Container[str]) -> Iterator[pa.Table]:
    """The rows of `steps` without the images that have these ids. Row groups are bounded by the whole results."""

    def marked(found: re.Match[bytes]) -> bytes:
        id = pieces.id_of(found[2])
        return found[1] + f"{MARK}{id}>".encode() if id in images else found[0]

    for rows in pieces.ranges(pc.binary_length(steps["result"]).fill_null(0).to_pylist(), pieces.PROMPT_GROUP_BYTES):
        part = steps[rows.start : rows.stop]
        results = [result and _BASE64.sub(marked, result) for result in part["result"].cast(pa.binary()).to_pylist()]
        yield part.set_column(part.schema.get_field_index("result"), "result", pa.array(results, pa.string()))


def has_marks(results: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.match_substring(results, MARK)).as_py())


def ids_in(result: bytes) -> list[str]:
    return [id.decode() for _, id in _MARKED_ID.findall(result)]


def whole(result: bytes, images: Mapping[str, bytes]) -> bytes:
    return _MARKED_ID.sub(lambda found: found[1] + images[found[2].decode()], result)
