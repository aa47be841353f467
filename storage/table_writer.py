"""Adds Parquet files to a run, for a compaction or a repair."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from episweep.storage import checksums, files, parquet, pieces, step_images
from episweep.storage.manifest import FileFacts, Footer, Manifest, fields_of


def write_part(folder: Path, manifest: Manifest, table: str, schema: pa.Schema, parts: Iterable[pa.Table]) -> str:
    """Write a table's next file, note its checksum in the manifest that is being made, and give its name."""
    manifest.serial += 1
    name = f"{table}/part-{manifest.serial:08}.parquet"
    path, draft = folder / name, (folder / name).with_suffix(".tmp")
    footer = Footer(
        manifest.run_id,
        manifest.first_journal,
        tables=[key for key in manifest.fields if "." not in key],
        fields=fields_of(table, manifest.fields),
        noted=sorted(manifest.noted.get(table, ())),
    )
    path.parent.mkdir(exist_ok=True)
    try:
        parquet.write(draft, schema, parts, footer)
        manifest.facts[name] = facts_of(draft, table)
        files.publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    return name


def facts_of(path: Path, table: str) -> FileFacts:
    facts = checksums.measure_path(path)
    if table == "calls":
        cost, reserved = parquet.columns(path, ["cost_usd", "reserved_usd"]).columns
        facts.is_partial = any(ids.null_count < len(ids) for ids in parquet.column_by_group(path, "prompt_pieces"))
        facts.decoded_size = parquet.decoded_size(path)
        facts.cost_usd = pc.sum(cost).as_py() or 0.0
        facts.held_usd = pc.sum(reserved.filter(cost.is_null())).as_py() or 0.0
    elif table == "steps" and (path.parents[1] / pieces.TABLE).is_dir():
        facts.is_partial = any(map(step_images.has_marks, parquet.column_by_group(path, "result")))
    return facts
