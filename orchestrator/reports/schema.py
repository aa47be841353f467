"""This module finds the fields that a run's `params` and `metrics` hold, and names them safely in SQL."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from episweep.authoring.report import Results
from episweep.errors import ConfigError
from episweep.results.tables import connect
from episweep.storage.field_types import PLACEHOLDER

Kind = Literal["number", "boolean", "text"]
_KINDS: dict[str, Kind] = {"double": "number", "bigint": "number", "integer": "number", "boolean": "boolean"}


@dataclass(frozen=True)
class EpisodeField:
    """This names a column of `episodes`, or a leaf of one of its structs."""

    path: tuple[str, ...]
    kind: Kind

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def short(self) -> str:
        return ".".join(self.path[1:]) or self.name

    @property
    def sql(self) -> str:
        return self.path[0] + "".join(f"[{literal(part)}]" for part in self.path[1:])


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def fields(results: Results, column: str) -> list[EpisodeField]:
    """The leaves of a struct column of `episodes`, in the order in which the run first saw them."""
    (declared,) = results.db.sql(f"SELECT {column} FROM episodes LIMIT 0").types
    return list(_leaves((column,), declared)) if declared.id == "struct" else []


def numeric_metrics(results: Results) -> list[EpisodeField]:
    return [field for field in fields(results, "metrics") if field.kind == "number"]


def is_fork_run(results: Results) -> bool:
    """Whether `episweep fork` made the run. An earlier release let a task name a table of its own `forks`."""
    columns = results.db.sql("FROM forks LIMIT 0").columns if results.has_table("forks") else []
    return {"parent_run", "parent_id", "at_call", "arm"} <= set(columns)


def _leaves(path: tuple[str, ...], declared: Any) -> Iterator[EpisodeField]:
    if declared.id == "struct":
        for name, child in declared.children:
            if name != PLACEHOLDER:
                yield from _leaves((*path, name), child)
    else:
        yield EpisodeField(path, _KINDS.get(declared.id, "text"))


@contextmanager
def one_run(folder: Path, options: dict[str, str] | None = None) -> Iterator[Results]:
    """A snapshot of a single run. Two runs may hold the same episode, which a mean must not count twice."""
    with closing(connect(folder)) as db:
        results = Results(db, options or {}, folder)
        if "run" in db.sql("FROM cells LIMIT 0").columns:
            runs = [row["run"] for row in results.rows("SELECT DISTINCT run FROM cells ORDER BY run LIMIT 10")]
            raise ConfigError(f"{folder} is a folder of runs. Name one of them: {', '.join(runs)}.")
        yield results
