"""A run's cells with their scored dialogues, as the reports read them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from episweep import Note, Results, stats

Row = dict[str, Any]
Array = Any  # NumPy's, which workers need not load.
FEW_CLUSTERS = 20
_OTHER_ROLES = ("user", "critic", "planner", "reward_critic", "eval_critic")


@dataclass
class Cell:
    """`row` is the cell's own row. Each dialogue has its episode's `metrics`, `case_id` and `seed`.

    `setting` is what sets it apart within its domain, beside the planner and the model.
    """

    row: Row
    setting: str | None = None
    dialogues: list[Row] = field(default_factory=list)

    @property
    def params(self) -> Row:
        params: Row = self.row["params"]
        return params

    @property
    def domain(self) -> str:
        return str(self.dialogues[0]["domain"] if self.dialogues else self.row["task"])

    @property
    def clusters(self) -> list[str]:
        return [dialogue["cluster"] for dialogue in self.dialogues]

    @property
    def counts(self) -> Row:
        return {name: self.row[name] for name in ("planned", "scored", "failed")}

    def model(self, role: str) -> str:
        return str((self.row["roles"] or {}).get(role, self.row["model"]))

    def metric(self, name: str) -> list[Any]:
        return [dialogue["metrics"].get(name) for dialogue in self.dialogues]

    def success_rate(self) -> Row:
        return stats.rate(self.metric("success"), clusters=self.clusters).columns("success_rate")

    def turns_and_price(self) -> Row:
        turns, price = (stats.mean(self.metric(name), clusters=self.clusters) for name in ("turns", "sale_to_list"))
        return turns.columns("average_turns") | price.columns("sale_to_list")

    def critic(self) -> Row:
        """Success depends on how the critic is sampled, so that goes with every result."""
        quorum = self.params["deal_quorum"] if self.has_prices() else None
        return {"critic_samples": int(self.params["critic_samples"]), "deal_quorum": quorum}

    def has_prices(self) -> bool:
        return self.domain == "bargaining" or any(value is not None for value in self.metric("sale_to_list"))


def load_cells(results: Results, tasks: Sequence[str]) -> list[Cell]:
    """Only each task's newest version counts, since an older one was scored by other rules."""
    cells = {}
    for row in results.rows(
        "SELECT * FROM cells WHERE list_contains(?, task) "
        "QUALIFY task_version = max(task_version) OVER (PARTITION BY task) ORDER BY task, label",
        list(tasks),
    ):
        cells[row["cell_id"]] = Cell(row)
    if results.has_table("dialogues"):
        for row in results.rows(
            "SELECT episode_id, cell_id, case_id, seed, metrics, domain, cluster, critic_model, written_by "
            "FROM cell_episodes JOIN dialogues USING (episode_id) WHERE status = 'ok' ORDER BY case_id, seed"
        ):
            if cell := cells.get(row["cell_id"]):
                cell.dialogues.append(row)
    _tell_apart([cell for cell in cells.values() if cell.params.get("phase") not in ("train", "valid")])
    return list(cells.values())


def _tell_apart(cells: Sequence[Cell]) -> None:
    """A setting is shown only if it differs between two cells of one domain that both have it."""
    settings = [_settings(cell) for cell in cells]
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for cell, own in zip(cells, settings, strict=True):
        for key, value in own.items():
            values[cell.domain, key].add(value)
    for cell, own in zip(cells, settings, strict=True):
        shown = [f"{key}={value}" for key, value in own.items() if value and len(values[cell.domain, key]) > 1]
        cell.setting = " ".join(shown) or None


def _settings(cell: Cell) -> dict[str, str]:
    roles, sampling = cell.row["roles"] or {}, cell.row["sampling"] or {}
    named = {f"roles.{role}": roles.get(role) for role in _OTHER_ROLES}
    named |= {"sampling": " ".join(text for _, text in sorted(sampling.items()) if text != "{}")}
    named |= {name: value for name, value in cell.params.items() if name not in ("planner", "train", "checkpoint")}
    if cell.params.get("checkpoint"):
        named["checkpoint"] = cell.params["checkpoint"]
    return {key: "" if value is None else _short(value) for key, value in named.items()}


def _short(value: Any) -> str:
    """Paths lose the working folder."""
    return f"{value:g}" if isinstance(value, float) else str(value).removeprefix(f"{Path.cwd()}/")


def without_empty_columns(rows: Sequence[Row]) -> list[Row]:
    """Such as the sale-to-list ratio outside bargaining. An interval stays or goes with its value."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    filled = {name for row in rows for name, value in row.items() if value is not None}
    kept = [name for name in names if name.removesuffix("_low").removesuffix("_high") in filled]
    return [{name: row.get(name) for name in kept} for row in rows]


def note_on_versions(results: Results, tasks: Sequence[str]) -> Iterator[Note]:
    query = "SELECT 1 FROM cells WHERE list_contains(?, task) GROUP BY task HAVING count(DISTINCT task_version) > 1"
    if results.rows(query, list(tasks)):
        yield Note("Episodes of an older version of the study count in no figure, because its rules differ.")


def notes_on_cases(cells: Sequence[Cell]) -> Iterator[Note]:
    if any(dialogue["written_by"] == "model" for cell in cells for dialogue in cell.dialogues):
        yield Note("Some or all cases are model-written. They show that the study runs, and are no benchmark.")
    if few := [len(set(cell.clusters)) for cell in cells if 0 < len(set(cell.clusters)) < FEW_CLUSTERS]:
        yield Note(
            f"Some figures rest on only {min(few)} distinct cases. Below {FEW_CLUSTERS}, the resampled intervals of "
            "strategies and F1 come out too narrow."
        )
