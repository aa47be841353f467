"""The part of the report that shows a training."""

from collections.abc import Iterator, Sequence
from typing import Any

from episweep import Chart, Note, Results, Table
from episweep.tasks.dialogue.reporting.cells import Cell, Row, without_empty_columns


def training_sections(results: Results, validations: Sequence[Cell]) -> Iterator[Table | Chart | Note]:
    if not results.has_table("training"):
        return
    rows = results.rows("SELECT * FROM training ORDER BY stage, step")
    yield from _fine_tuning([row for row in rows if row["stage"].startswith("sft")])
    yield from _reinforcement([row for row in rows if row["stage"] in ("rl", "valid")], validations)


def _fine_tuning(rows: Sequence[Row]) -> Iterator[Table | Chart | Note]:
    if not rows:
        return
    figures = ("examples", "macro_f1", "majority_f1", "accuracy", "seen_in_training")
    table = [
        {"planner": row["planner"], "split": "valid" if row["stage"] == "sft" else "test", "epoch": row["step"]}
        | {name: row.get(name) for name in figures}
        | {"training_loss": row.get("loss")}
        for row in rows
    ]
    caption = (
        "The epoch with the best macro F1 on validation is kept, and tested once. `majority_f1` is what always "
        "answering the commonest training label scores. `seen_in_training` is the share of cases whose sentence or "
        "listing also occurs in training."
    )
    yield Table("fine_tuning", "Supervised fine-tuning", without_empty_columns(table), caption)
    curve = [
        {"planner": row["planner"], "epoch": row["epoch"], "answers": answers, "macro_f1": row[column]}
        for row in table
        if row["split"] == "valid"
        for answers, column in (("planner", "macro_f1"), ("majority label", "majority_f1"))
    ]
    axes: dict[str, Any] = {"x": "epoch", "y": "macro_f1", "x_label": "Epoch", "y_label": "Macro F1"}
    yield Chart("fine_tuning_curve", "Fine-tuning, on validation", "line", curve, series="answers", **axes)


def _reinforcement(rows: Sequence[Row], validations: Sequence[Cell]) -> Iterator[Table | Chart]:
    cells = {int(cell.params["policy"].rpartition("/")[2]): cell for cell in validations}
    table, curve = [], []
    for row in rows:
        point = {"planner": row["planner"], "episodes": row["step"]}
        if row["stage"] == "rl":
            curve.append(point | {"split": "training (sampled)", "success_rate": row.get("success")})
        elif cell := cells.get(row["round"]):
            success = cell.success_rate()
            curve.append(point | {"split": "validation (top choice)"} | success)
            table.append(
                {"planner": row["planner"], "round": row["round"], "episodes": row["step"]}
                | cell.counts
                | success
                | cell.turns_and_price()
                | cell.critic()
            )
    if not table:
        return
    caption = "Round 0 is the start. The best round is kept, so its score here is optimistic: test it on other cases."
    yield Table("reinforcement", "Reinforcement learning, on validation", without_empty_columns(table), caption)
    axes: dict[str, Any] = {
        "x": "episodes",
        "y": "success_rate",
        "x_label": "Training episodes",
        "y_label": "Success rate",
    }
    curve = without_empty_columns(curve)
    yield Chart("reinforcement_curve", "Reinforcement learning", "line", curve, series="split", **axes)
