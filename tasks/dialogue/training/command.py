"""`episweep train`."""

import shlex
import sys
from typing import Any

import click

from episweep import Session, Stopped
from episweep.tasks.dialogue.planners.checkpoint import require_torch
from episweep.tasks.dialogue.training.recipe import IDENTITY, checked_identity, prepare, write_json

_STAGES = {
    "sft": "Epoch {step}",
    "sft_test": "Test split, with epoch {step}",
    "rl": "Update after {step} episodes",
    "valid": "Validation of round {round}",
}
_FIGURES = {
    "loss": "loss",
    "macro_f1": "macro F1",
    "majority_f1": "majority label's macro F1",
    "success": "success",
    "turns": "turns",
    "sale_to_list": "sale-to-list",
}


@click.command()
@click.argument("settings", nargs=-1, metavar="[FILE.yaml] [OVERRIDE...]")
def train(settings: tuple[str, ...]) -> None:
    """Train a dialogue planner: supervised fine-tuning, then REINFORCE on episodes that the engine plays.

    It takes the settings of `episweep run`, and its own under `task.train`; `episweep tasks tutoring` lists them.
    The same command, or `episweep resume RUN`, goes on after a kill. The planner is left in RUN/artifacts/planner.

    \b
    episweep fetch-dialogues tutoring
    episweep train task=tutoring task.planner=encoder model=openai/gpt-6-luna budget.usd=20 out=runs/tutor
    """
    require_torch()
    # Checked in a session that writes nothing, so that refused settings never become what `resume` runs.
    with Session(*settings) as session:
        recipe, folder = prepare(session), session.folder / "artifacts"
        identity = checked_identity(recipe, session, folder)

    from safetensors import SafetensorError

    from episweep.tasks.dialogue.training.reinforce import best_round
    from episweep.tasks.dialogue.training.stages import stages

    rows = []
    with Session(*settings, resume_with=["train", *settings], out=str(session.folder)) as session:
        try:
            folder.mkdir(exist_ok=True)
            write_json(folder / IDENTITY, identity)
            for row in stages(recipe, session, folder):
                session.record("training", f"{row['stage']}-{row['step']}", [{"planner": recipe.params.planner, **row}])
                click.echo(_describe(row), err=True)
                rows.append(row)
        except (OSError, SafetensorError) as error:
            raise Stopped(f"cannot write to {folder}: {error}. Make room, and resume.") from None

    for row in rows:
        if row["stage"] == "sft_test":
            click.echo(_describe(row))
    if any(row["stage"] == "valid" for row in rows):
        click.echo(f"Kept as the best. {_describe(best_round(rows))}")
    click.echo(f"Planner: {folder / 'planner'}")
    test = recipe.splits["test"].path if "test" in recipe.splits else "FILE"
    words = [f"task={session.task.name}", f"task.planner=standard,{recipe.params.planner}"]
    words += [f"task.domain={recipe.params.domain}"] if recipe.params.domain else []
    words += [f"task.checkpoint={folder / 'planner'}", f"task.cases={test}", "model=MODEL"]
    click.echo(f"To test it: episweep run {shlex.join(words)}", err=True)
    if failed := sum(row.get("failed", 0) for row in rows):
        click.echo(f"{failed} episodes failed and were left out. `episweep status` gives the causes.", err=True)
        sys.exit(1)


def _describe(row: dict[str, Any]) -> str:
    figures = [f"{title} {row[name]:.3f}" for name, title in _FIGURES.items() if row.get(name) is not None]
    figures += [f"{row['failed']} failed"] if row.get("failed") else []
    return f"{_STAGES[row['stage']].format_map(row)}: {', '.join(figures)}"
