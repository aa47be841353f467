"""This module plays a planner that is still in training, from the weights that training last published."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open

from episweep.tasks.dialogue.planners.checkpoint import Choice
from episweep.tasks.dialogue.planners.networks import load

LIVE_WEIGHTS = "current.safetensors"


class LivePolicy:
    """A worker's copy of the planner in training. It loads once, and takes over the weights of each update."""

    def __init__(self, folder: Path) -> None:
        self._file, self._network, self._update = folder / LIVE_WEIGHTS, load(folder), None

    def choose(self, histories: Sequence[Sequence[str]], seeds: Sequence[int | None]) -> list[Choice]:
        with safe_open(self._file, "pt") as file:
            if (update := file.metadata()["notes"]) != self._update:
                self._network.set_weights({name: file.get_tensor(name) for name in self._network.weights()})
                self._update = update
        return self._network.choose(histories, seeds)
