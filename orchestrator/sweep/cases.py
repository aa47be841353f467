"""This module reads cases for any task from JSON Lines, CSV or Parquet."""

import csv
import io
import os
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from episweep.authoring.episode import Case
from episweep.errors import ConfigError

_MAX_BYTES = 1 << 30


def read_cases(file: str | os.PathLike[str]) -> list[Case]:
    """One case for each row. Its id is the row's `id`, or else its number from 1. CSV values are text."""
    rows = read_rows(Path(file), "case file")
    return [Case(_id(row) or str(number), row) for number, row in enumerate(rows, 1)]


def read_rows(path: Path, kind: str) -> list[dict[str, Any]]:
    """The rows of a table in any of those formats. `kind` names the file in messages."""
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
    if path.suffix.lower() not in readers:
        raise ConfigError(f"Cannot tell the format of the {kind} {path}. End its name in {', '.join(readers)}.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"The {kind} {path} is larger than 1 GB. Split it.")
        return list(readers[path.suffix.lower()](path))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the {kind} {path}: {error}") from error


def _id(row: dict[str, Any]) -> str:
    return next((str(row[name]).strip() for name in ("id", "ID", "Id") if row.get(name) is not None), "")


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                yield msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(
                f"{path}, line {number}: {error}. Each line must be one JSON object, with no NaN."
            ) from error


def _csv(path: Path) -> Iterator[dict[str, Any]]:
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise UnicodeDecodeError("utf-8", b"", 0, 0, "NUL")
    if text[:4].lower() == "sep=":
        text = "\n" + text.partition("\n")[2]
    csv.field_size_limit(_MAX_BYTES)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (cells for cells in reader if any(map(str.strip, cells)))
    try:
        names = [name.strip() for name in next(rows, ())]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise csv.Error(f"two columns are named '{twice[0]}'")
        for cells in rows:
            yield _row(names, cells)
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {reader.line_num}: {error}. The first row names the columns, with no title above it, "
            f"and text that holds {delimiter!r} needs double quotes."
        ) from error


def _row(names: list[str], cells: list[str]) -> dict[str, str]:
    """A first column without a name is the index that pandas and R write. Any other must be empty."""
    row = {}
    for at, (name, cell) in enumerate(zip_longest(names, cells)):
        if name and cell is None:
            raise csv.Error(f"the row ends before the column '{name}'")
        if name:
            row[name] = cell
        elif at and cell and cell.strip():
            raise csv.Error(f"column {at + 1} holds {cell[:40]!r}, but has no name")
    return row


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        yield from msgspec.to_builtins(file.read().to_pylist(maps_as_pydicts="strict"))
