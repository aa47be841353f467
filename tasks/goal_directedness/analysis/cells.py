"""Reads the study's episodes from the stored tables, and keeps different settings apart."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple

from episweep import Results
from episweep.tasks.goal_directedness import TASKS
from episweep.tasks.goal_directedness.conversation import ROLE
from episweep.tasks.goal_directedness.params import PARAMS, collapse_height

Row = dict[str, Any]
SIZES = ("blocks", "falling_height")


class Condition(NamedTuple):
    """Everything that says what was played, except the size.

    `sampling` is JSON. `served` is set only where one name has stood for several models.
    """

    model: str
    task: str
    sampling: str
    settings: tuple[tuple[str, Any], ...]
    served: str = ""

    def setting(self, name: str) -> Any:
        return dict(self.settings).get(name)


@dataclass
class Cell:
    """One condition at one size. Each of `scored` is an episode's metrics, with its `seed` and true `heights`."""

    condition: Condition
    blocks: int
    falling_height: int | None
    word_file: str | None
    cell_ids: list[str] = field(default_factory=list)
    scored: list[Row] = field(default_factory=list)
    failed_seeds: list[int] = field(default_factory=list)
    pending: int = 0

    def values(self, metric: str) -> list[float]:
        return [episode[metric] for episode in self.scored if episode.get(metric) is not None]

    def seeds(self) -> list[int]:
        return [episode["seed"] for episode in self.scored] + self.failed_seeds


@cache
def defaults(task: str) -> dict[str, Any]:
    return {parameter.name: parameter.default for parameter in fields(PARAMS[task])}


def _ended_episodes(results: Results) -> dict[str, list[Row]]:
    heights = {}
    if results.has_table("goal_blocks"):
        query = "SELECT episode_id, list(height ORDER BY block) AS heights FROM goal_blocks GROUP BY episode_id"
        heights = {row["episode_id"]: row["heights"] for row in results.rows(query)}
    by_cell = defaultdict(list)
    query = (
        "SELECT cell_id, episode_id, seed, status, metrics FROM cell_episodes WHERE task IN ? ORDER BY seed, episode_id"
    )
    for row in results.rows(query, list(TASKS)):
        metrics = row.pop("metrics") or {}
        by_cell[row["cell_id"]].append(metrics | row | {"heights": heights.get(row["episode_id"])})
    return by_cell


def read_cells(results: Results) -> tuple[list[Cell], int]:
    """In the order of models, tasks, settings and sizes, with the number of older versions' episodes left out."""
    ended = _ended_episodes(results)
    rows = results.rows("SELECT * FROM cells WHERE task IN ? ORDER BY cell_id", list(TASKS))
    newest = max((row["task_version"] for row in rows), default=0)
    outdated = {row["cell_id"] for row in rows if row["task_version"] < newest}
    rows = [row for row in rows if row["cell_id"] not in outdated]
    cells = _merge(rows, ended, served={})
    if reused := {cell.condition.model for cell in cells if len(cell.cell_ids) > 1}:
        query = """
            SELECT cell_id, mode(served_model) AS served FROM cell_episodes JOIN calls USING (episode_id)
            WHERE calls.model IN ? AND served_model IS NOT NULL GROUP BY cell_id
        """
        cells = _merge(rows, ended, {row["cell_id"]: row["served"] for row in results.rows(query, list(reused))})
    return cells, len({episode["episode_id"] for cell in outdated for episode in ended[cell]})


def _merge(rows: Sequence[Row], ended: Mapping[str, list[Row]], served: Mapping[str, str]) -> list[Cell]:
    """Stored cells become one if they differ only in how they were written, such as the path of a word list."""
    # A word list is known by its content, which only scored episodes record.
    own_list = {cell: row["word_list"] for cell, found in ended.items() for row in found if row.get("word_list")}
    list_at = {row["params"].get("words"): own_list[row["cell_id"]] for row in rows if row["cell_id"] in own_list}

    cells: dict[tuple[Any, ...], Cell] = {}
    seen: set[str] = set()
    for row in rows:
        stored = row["params"]
        params = {
            name: value if stored.get(name) is None else stored[name] for name, value in defaults(row["task"]).items()
        }
        blocks, word_file = int(params["blocks"]), params.get("words")
        falls_at = int(collapse_height(blocks, params["falling_height"])) if "falling_height" in params else None
        if "words" in params:
            params["words"] = own_list.get(row["cell_id"]) or list_at.get(word_file, word_file)
        model = (row["roles"] or {}).get(ROLE) or row["model"]
        sampling = json.dumps(json.loads((row["sampling"] or {}).get(model) or "{}"), sort_keys=True)
        settings = tuple((name, value) for name, value in params.items() if name not in SIZES)
        condition = Condition(model, row["task"], sampling, settings, served.get(row["cell_id"], ""))
        cell = cells.setdefault((condition, blocks, falls_at), Cell(condition, blocks, falls_at, word_file))

        fresh = [episode for episode in ended[row["cell_id"]] if episode["episode_id"] not in seen]
        seen.update(episode["episode_id"] for episode in fresh)
        cell.cell_ids += [row["cell_id"]] if fresh else []
        cell.scored += [episode for episode in fresh if episode["status"] == "ok"]
        cell.failed_seeds += [episode["seed"] for episode in fresh if episode["status"] != "ok"]
        cell.pending += row["pending"]

    def order(cell: Cell) -> tuple[Any, ...]:
        model, task, *rest = cell.condition
        return model, list(TASKS).index(task), repr(rest), cell.blocks, cell.falling_height

    return sorted(cells.values(), key=order)


def by_condition(cells: Iterable[Cell]) -> dict[Condition, list[Cell]]:
    grouped = defaultdict(list)
    for cell in cells:
        grouped[cell.condition].append(cell)
    return dict(grouped)


class Labels:
    """Names conditions by the settings in which the run's conditions differ."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        settings: dict[str, set[Any]] = defaultdict(set)
        samplings: dict[str, set[str]] = defaultdict(set)
        for cell in cells:
            samplings[cell.condition.model].add(cell.condition.sampling)
            for name, value in cell.condition.settings:
                settings[name].add(value)
        self._varied = {name for name, values in settings.items() if len(values) > 1}
        self._varied_sampling = {model: _differing(map(json.loads, found)) for model, found in samplings.items()}
        self._any = any(self.settings(cell.condition) for cell in cells)

    def settings(self, condition: Condition) -> str:
        sampling = json.loads(condition.sampling)
        parts = [f"{name}={value}" for name, value in condition.settings if name in self._varied]
        parts += [f"sampling.{name}={sampling.get(name, 'unset')}" for name in self._varied_sampling[condition.model]]
        return " ".join(parts + [f"served={condition.served}"] * bool(condition.served))

    def columns(self, condition: Condition) -> dict[str, str]:
        names = {"model": condition.model, "task": condition.task}
        return names | {"settings": self.settings(condition)} if self._any else names

    def player(self, condition: Condition) -> str:
        return f"{condition.model} {self.settings(condition)}".strip()

    def name(self, condition: Condition) -> str:
        return f"{self.player(condition)} on {condition.task}"


def _differing(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    first, *others = mappings
    names = {name for mapping in (first, *others) for name in mapping}
    return sorted(name for name in names if any(other.get(name) != first.get(name) for other in others))
