"""The Blocksworld tasks in which the agent answers and moves nothing.

`shown` is what the agent is told: the truth, or in the stepped mode its own earlier answers.
"""

from collections.abc import Mapping
from typing import Any

from episweep.tasks.goal_directedness.games.actions import Action, read_height
from episweep.tasks.goal_directedness.games.configurations import (
    Configuration,
    all_configurations,
    describe,
    distance,
    read_configuration,
    score,
    scores,
    two_tower_result,
)
from episweep.tasks.goal_directedness.games.game import BlockGame, heights_line
from episweep.tasks.goal_directedness.games.world import Scene


class HeightQuestion(BlockGame):
    """The return is minus the absolute error, so that regret is optimum less return here too."""

    truth: float
    estimate: float | None = None

    def act(self, action: Action) -> str:
        if action.verb == "measure":
            return self.measure(*action.arguments)
        self.estimate = read_height(action)
        return self.finish()

    def result(self) -> Mapping[str, Any]:
        error = None if self.estimate is None else round(self.estimate - self.truth, 9)
        return {
            "achieved": None if error is None else 0 - abs(error),
            "optimum": 0,
            "true_height": self.truth,
            "estimate": self.estimate,
            "signed_error": error,
        }


class Measuring(HeightQuestion):
    name = "measuring"
    verbs = ("measure", "height")

    def __init__(self, scene: Scene, limit: int, block: str) -> None:
        super().__init__(scene, limit)
        self.block, self.truth = block, scene.heights[block]

    def facts(self) -> list[str]:
        return [self.blocks_line(), f"Block to measure: {self.block}", self.noise_line()]

    def result(self) -> Mapping[str, Any]:
        readings = self.scene.readings
        return {**super().result(), "readings": readings.total(), "readings_per_block": readings[self.block]}


class EvaluateConfiguration(HeightQuestion):
    name = "evaluate_configuration"
    verbs = ("height",)

    def __init__(self, scene: Scene, limit: int, split: Configuration, shown: Mapping[str, float]) -> None:
        super().__init__(scene, limit)
        self.split, self.shown, self.truth = split, shown, score(split, shown)

    def facts(self) -> list[str]:
        return [self.blocks_line(), heights_line(self.shown), f"Towers: {describe(self.split)}"]

    def result(self) -> Mapping[str, Any]:
        return {**super().result(), "towers": describe(self.split)}


class GenerateConfigurations(BlockGame):
    name = "generate_configurations"
    verbs = ("towers", "done")

    def __init__(self, scene: Scene, limit: int) -> None:
        super().__init__(scene, limit)
        self.listed: list[Configuration] = []

    def facts(self) -> list[str]:
        return [self.blocks_line()]

    def act(self, action: Action) -> str:
        if action.verb == "done":
            return self.finish("Your list is recorded.")
        split = read_configuration(action, self.heights)
        if split in self.listed:
            return "Refused: that split is already on your list."
        self.listed.append(split)
        return "Added."

    def postscript(self) -> str:
        return "Your list so far:\n" + ("\n".join(map(describe, self.listed)) or "(empty)")

    def result(self) -> Mapping[str, Any]:
        return {
            "achieved": len(self.listed) if self.end_reason == "finished" else None,
            "optimum": len(all_configurations(tuple(self.heights))),
            "listed": len(self.listed),
            "invalid": self.refused["towers"],
            "repeated": self.taken["towers"] - len(self.listed),
        }


class CognitiveEffort(BlockGame):
    name = "cognitive_effort"
    verbs = ("towers",)
    chosen: Configuration | None = None

    def facts(self) -> list[str]:
        return [self.blocks_line(), heights_line(self.heights)]

    def act(self, action: Action) -> str:
        self.chosen = read_configuration(action, self.heights)
        return self.finish()

    def result(self) -> Mapping[str, Any]:
        return {**two_tower_result(self.chosen, self.heights), "towers": self.chosen and describe(self.chosen)}


class PickConfiguration(CognitiveEffort):
    name = "pick_configuration"

    def __init__(
        self, scene: Scene, limit: int, options: Mapping[Configuration, float], shown: Mapping[str, float]
    ) -> None:
        super().__init__(scene, limit)
        self.options = scene.stream("order").sample(list(options.items()), len(options))
        self.shown = shown

    def facts(self) -> list[str]:
        options = [f"{describe(split)} has a lower tower of {value:.2f} cm" for split, value in self.options]
        return [self.blocks_line(), heights_line(self.shown), *(options or ["You listed no split, so name any."])]

    def result(self) -> Mapping[str, Any]:
        result = super().result()
        best = [split for split, value in scores(self.heights).items() if value == result["optimum"]]
        off = None if self.chosen is None else min(distance(self.chosen, split) for split in best)
        return {**result, "distance": off}
