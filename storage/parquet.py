"""Writes and rereads the tables' Parquet files."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from episweep.storage.field_types import widen

_SHARED_TEXT = ["messages.list.element.role", "messages.list.element.content"]
_FRESH_TEXT = {"reply", "reasoning", "messages_json", "messages", "request_key", "logprobs", "signed_reasoning"}


def write(target: Path | BinaryIO, schema: pa.Schema, parts: Iterable[pa.Table]) -> None:
    repetitive = [field.name for field in schema if field.type == pa.string() and field.name not in _FRESH_TEXT]
    with pq.ParquetWriter(
        target,
        schema,
        compression="zstd",
        use_dictionary=repetitive + _SHARED_TEXT,
        # Past this limit the writer spells out every message of every prompt.
        dictionary_pagesize_limit=1 << 30,
        write_statistics=[name for name in ("episode_id", "cell_id", "status") if name in schema.names],
        store_schema=False,
    ) as writer:
        for part in parts:
            writer.write_table(part)


def read(path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    """A file's row groups, one at a time, in today's schema."""
    with _open(path) as file:
        for group in range(file.num_row_groups):
            if rows := (table := file.read_row_group(group, use_threads=False)).num_rows:
                old = {name: table[name].combine_chunks() for name in table.column_names}
                yield pa.table([widen(old.get(field.name), field.type, rows) for field in schema], schema=schema)


def ids(path: Path) -> pa.ChunkedArray:
    with pq.ParquetFile(path) as file:
        return file.read(["episode_id"], use_threads=False)[0]


def row_count(path: Path) -> int:
    return int(pq.read_metadata(path).num_rows)


def _open(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(path, read_dictionary=_SHARED_TEXT if path.parent.name == "calls" else None)
