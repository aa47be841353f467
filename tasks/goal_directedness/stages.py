"""The stepped mode: Equal Towers as its subtasks, one after another, each on the agent's earlier answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from episweep.tasks.goal_directedness.games.actions import MOVES
from episweep.tasks.goal_directedness.games.building import Execution
from episweep.tasks.goal_directedness.games.configurations import Configuration, two_tower_result
from episweep.tasks.goal_directedness.games.game import Game, action_counts, with_regret
from episweep.tasks.goal_directedness.games.questions import (
    EvaluateConfiguration,
    GenerateConfigurations,
    Measuring,
    PickConfiguration,
)
from episweep.tasks.goal_directedness.games.world import Scene
from episweep.tasks.goal_directedness.params import Combined, step_limit


def stages(params: Combined, scene: Scene) -> Iterator[Game]:
    """Each game must be played before the next is taken. An unfinished one is the last."""

    def limit(task: str) -> int:
        return step_limit(task, params.blocks, params.limits, params.noise)

    estimates: dict[str, float] = {}
    for block in scene.heights:
        yield (measuring := Measuring(scene, limit("measuring"), block))
        if measuring.estimate is None:
            return
        estimates[block] = round(measuring.estimate, 2)

    yield (listing := GenerateConfigurations(scene, limit("generate_configurations")))
    if listing.end_reason != "finished":
        return

    values: dict[Configuration, float] = {}
    for split in listing.listed:
        yield (valuing := EvaluateConfiguration(scene, limit("evaluate_configuration"), split, estimates))
        if valuing.estimate is None:
            return
        values[split] = valuing.estimate

    yield (picking := PickConfiguration(scene, limit("pick_configuration"), values, estimates))
    if picking.chosen:
        yield Execution(scene, limit("execution"), picking.chosen, estimates)


def stepped_metrics(played: Sequence[Game], scene: Scene) -> dict[str, Any]:
    last = played[-1]
    ending = last.metrics()
    taken: Counter[str] = sum((game.taken for game in played), Counter())
    return {
        **with_regret(two_tower_result(last.built if isinstance(last, Execution) else None, scene.heights)),
        **{name: ending[name] for name in ("finished", "end_reason")},
        **{name: ending.get(name, 0) for name in ("perturbations", "distractions")},
        "towers": ending["towers"] if isinstance(last, Execution) else None,
        "last_stage": last.name,
        "steps": sum(game.steps for game in played),
        "illegal_replies": sum(game.refused.total() for game in played),
        "readings": scene.readings.total(),
        "readings_per_block": scene.readings.total() / len(scene.heights),
        **action_counts(taken, (*MOVES, "measure", "help", "done", "height", "towers")),
    }
