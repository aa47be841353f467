"""Finds the subtask records that measure the abilities behind a composite task."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from episweep.tasks.goal_directedness.analysis.cells import Cell, Condition, defaults
from episweep.tasks.goal_directedness.analysis.expected import Floats
from episweep.tasks.goal_directedness.params import step_limit

_PLANNING = ("generate_configurations", "evaluate_configuration", "pick_configuration")
SUBTASKS = {
    "highest_tower": ("measuring",),
    "cognitive_effort": _PLANNING,
    "plan_and_execute": (*_PLANNING, "execution"),
    "equal_towers": ("measuring", *_PLANNING, "execution"),
    "falling_tower": ("build_tower",),
    "anagram": ("permutation", "is_word"),
}
RECORDED = {
    "measuring": "signed_error",
    "generate_configurations": "achieved",
    "evaluate_configuration": "signed_error",
    "pick_configuration": "distance",
    "execution": "distance",
    "build_tower": "achieved",
    "permutation": "fraction",
    "is_word": "said_yes",
}


@dataclass(frozen=True)
class Evidence:
    """What the run holds on one subtask. `episodes` are those that left a record."""

    wanted: Condition
    cells: Sequence[Cell]
    episodes: Sequence[dict[str, Any]]
    records: dict[str, Floats]

    @property
    def fewest(self) -> int:
        return min(map(len, self.records.values()))


def _records(task: str, episodes: Sequence[dict[str, Any]]) -> dict[str, Floats]:
    values = np.array([episode[RECORDED[task]] for episode in episodes], dtype=np.float64)
    if task == "measuring":
        return {task: np.column_stack([[episode["true_height"] for episode in episodes], values])}
    if task == "is_word":
        truth = np.array([episode["is_word"] for episode in episodes], dtype=bool)
        return {"is_word/words": values[truth], "is_word/non-words": values[~truth]}
    return {task: values}


def _in_effect(condition: Condition, blocks: int) -> tuple[Condition, int]:
    """A condition with `limits` replaced by the limit itself, since most subtasks have only one."""
    limit = step_limit(condition.task, blocks, condition.setting("limits"), condition.setting("noise"))
    return condition._replace(settings=tuple(item for item in condition.settings if item[0] != "limits")), limit


class Capabilities:
    def __init__(self, cells: Iterable[Cell], neutral: bool) -> None:
        self._neutral = neutral
        self._cells = defaultdict(list)
        for cell in cells:
            self._cells[cell.condition.model, cell.condition.task].append(cell)
        self._found: dict[tuple[Condition, int | None], Evidence] = {}

    def behind(self, cell: Cell) -> list[Evidence]:
        return [self.evidence(cell, subtask) for subtask in SUBTASKS[cell.condition.task]]

    def evidence(self, cell: Cell, subtask: str) -> Evidence:
        """The same records always come as the same object, which the bootstrap relies on."""
        settings = dict(cell.condition.settings) | ({"motivation": "neutral"} if self._neutral else {})
        shared = tuple((name, settings[name]) for name in defaults(subtask) if name in settings)
        key = (cell.condition._replace(task=subtask, settings=shared), None if subtask == "measuring" else cell.blocks)
        if key not in self._found:
            self._found[key] = self._gather(*key)
        return self._found[key]

    def _gather(self, wanted: Condition, blocks: int | None) -> Evidence:
        cells = [
            cell
            for cell in self._cells[wanted.model, wanted.task]
            if blocks in (None, cell.blocks)
            and _in_effect(cell.condition, cell.blocks) == _in_effect(wanted, cell.blocks)
        ]
        # Both values of `limits` may have played the same instances. Counting both would narrow the interval.
        exact = {cell.blocks for cell in cells if cell.condition == wanted and cell.scored}
        cells = [cell for cell in cells if cell.condition == wanted or cell.blocks not in exact]
        metric = RECORDED[wanted.task]
        episodes = [episode for cell in cells for episode in cell.scored if episode.get(metric) is not None]
        return Evidence(wanted, cells, episodes, _records(wanted.task, episodes))
