"""The warnings that a run keeps, one JSON text a line, for whoever reads its results later."""

from contextlib import suppress
from pathlib import Path

import msgspec

_FILE = "warnings.jsonl"


def append(folder: Path, text: str) -> None:
    with (folder / _FILE).open("ab") as file:
        # A line break comes first, so that a line torn by a crash cannot spoil the next one.
        file.write(b"\n" + msgspec.json.encode(text))


def read(folder: Path) -> list[str]:
    """Oldest first. A torn line is left out."""
    found = []
    with suppress(FileNotFoundError):
        for line in (folder / _FILE).read_bytes().splitlines():
            with suppress(ValueError):
                found.append(msgspec.json.decode(line, type=str))
    return list(dict.fromkeys(found))
