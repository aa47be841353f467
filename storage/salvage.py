"""Takes what is still sound out of damaged Parquet files, and recovers field types where no manifest has them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from episweep.storage import parquet
from episweep.storage.field_types import PLACEHOLDER
from episweep.storage.files import DamageError
from episweep.storage.manifest import Field, FileFacts

# The cause of a call whose reply was in a damaged file.
DAMAGED = "damaged"
REPLY_LOST = "The reply was in a file that was damaged or missing."
_IDENTITY = {"episode_id", "number", "request_key", "started_at", "agent", "role", "model"}
# A replay does not need these columns of `calls`.
_DISPENSABLE = {
    *("messages", "messages_json", "prompt_pieces", "sampling", "served_model", "fingerprint", "http_status"),
    *("base_url", "batch_id", "cost_usd", "cache_saved_usd", "reserved_usd", "latency_s"),
}
_KINDS = {pa.bool_(): "bool", pa.int64(): "int", pa.float64(): "float", pa.string(): "text"}
_SECOND_FIELD_SUFFIXES = ("number", "text", "bool", "list", "json", "struct")


def has_damaged_pages(path: Path, schema: pa.Schema, facts: FileFacts | None) -> bool:
    """Whether a damaged file has `sound_rows`. If no page fails, the damage is in a header and could be anything."""
    with suppress(DamageError, FileNotFoundError):
        if (not facts or facts.size == path.stat().st_size) and parquet.read_footer(path):
            with parquet.opened(path) as file:
                return min((len(each) for each in _groups(file, schema)), default=len(schema)) < len(schema)
    return False


def sound_rows(path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    """The rows of a damaged file of calls, steps or pieces, as far as the checksums of its pages vouch for them."""
    with parquet.opened(path) as file:
        for columns in _groups(file, schema):
            if (rows := _usable_rows(columns, schema)) is not None:
                yield rows


def _groups(file: pq.ParquetFile, schema: pa.Schema) -> Iterator[dict[str, pa.ChunkedArray]]:
    return (_sound_columns(file, group, schema) for group in range(file.num_row_groups))


def _sound_columns(file: pq.ParquetFile, group: int, schema: pa.Schema) -> dict[str, pa.ChunkedArray]:
    columns = {}
    for field in schema:
        try:
            part = file.read_row_group(group, [field.name], use_threads=False)
            part.validate(full=True)
        except parquet.READ_ERRORS as error:
            if not parquet.is_damage(error):
                raise
        else:
            if part.schema == pa.schema([field]) and part.num_rows == file.metadata.row_group(group).num_rows:
                columns[field.name] = part[0]
    return columns


def _usable_rows(columns: dict[str, pa.ChunkedArray], schema: pa.Schema) -> pa.Table | None:
    lost = set(schema.names) - columns.keys()
    if not lost:
        return pa.table(columns, schema=schema)
    if "reply" not in schema.names or lost & _IDENTITY:
        return None
    count = len(columns["episode_id"])
    if lost & {"messages", "prompt_pieces"}:
        columns["messages"] = no_messages(count, schema)
    if "cost_usd" in lost:
        # The repair books their cost as one sum, which a reservation would count a second time.
        columns.pop("reserved_usd", None)
    if lost - _DISPENSABLE:
        has_cost = columns["cost_usd"].is_valid() if "cost_usd" in columns else pa.repeat(False, count)
        columns["status"] = pc.if_else(has_cost, "error", "lost")
        columns |= {"cause": pa.repeat(DAMAGED, count), "error": pa.repeat(REPLY_LOST, count)}
    return parquet.widened(pa.table(columns), schema)


def no_messages(count: int, schema: pa.Schema) -> pa.Array:
    """A column of empty prompts."""
    kind = schema.field("messages").type
    offsets = pa.repeat(pa.scalar(0, pa.int32()), count + 1)
    return pa.ListArray.from_arrays(offsets, pa.nulls(0, kind.value_type), kind)


def infer_fields(table: str, paths: Sequence[Path], known: dict[str, list[Field]]) -> dict[str, list[Field]]:
    """Work out a table's fields from files of format 1, oldest first. `known` has them as they were earlier."""
    names = ["params", "metrics"] if table == "episodes" else None
    parts = [parquet.columns(path, names) for path in paths]
    if names:
        structs = {f"{table}.{name}": [part[name].combine_chunks() for part in parts] for name in names}
    else:
        structs = {table: [part.to_struct_array().combine_chunks() for part in parts]}
    return {key: list(_fields(arrays, known.get(key, []))) for key, arrays in structs.items()}


def _fields(structs: Sequence[pa.Array], known: Sequence[Field]) -> Iterator[Field]:
    earlier = {field.name: field for field in known}
    sources: dict[str, str] = {}
    for column in structs[-1].type:
        if (name := column.name) == PLACEHOLDER:
            continue
        arrays = [each.field(name) for each in structs if each.type.get_field_index(name) >= 0]
        arrays = [array for array in arrays if array.type == column.type]
        old = earlier.get(name)
        sources[name] = old.source if old else _source(name, sources)
        if pa.types.is_struct(column.type):
            yield Field(sources[name], name, "struct", list(_fields(arrays, old.children if old else [])))
        elif pa.types.is_list(column.type):
            yield Field(sources[name], name, f"list:{_KINDS[column.type.value_type]}")
        else:
            is_json = column.type == pa.string() and (old.kind == "json" if old else _holds_json(arrays))
            yield Field(sources[name], name, "json" if is_json else _KINDS[column.type])


def _source(name: str, earlier: dict[str, str]) -> str:
    """Undo the suffix that a column gets for a second type, or for a name that differs only in case."""
    stem, _, suffix = name.rpartition("_")
    if suffix in _SECOND_FIELD_SUFFIXES and stem in earlier:
        return earlier[stem]
    is_renamed = suffix == "2" and stem not in earlier and stem.lower() in map(str.lower, earlier)
    return stem if is_renamed else name


def _holds_json(arrays: Sequence[pa.Array]) -> bool:
    texts = [text for array in arrays for text in array.drop_null()[:1000].to_pylist()]
    try:
        return bool(texts) and all(isinstance(msgspec.json.decode(text), dict | list) for text in texts)
    except msgspec.DecodeError:
        return False
