"""Estimates goal-directedness for each condition of a composite task, size by size and over all sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from episweep.tasks.goal_directedness.analysis.capabilities import Capabilities, Evidence
from episweep.tasks.goal_directedness.analysis.cells import Cell, Condition
from episweep.tasks.goal_directedness.analysis.expected import Floats, blocks_without_neighbours
from episweep.tasks.goal_directedness.analysis.measures import Figure, Method, Sample, estimate, figure

ENOUGH_SEEDS = 30


def counts_towards_gd(episode: dict[str, Any]) -> bool:
    """A tower that never fell never put the choice of giving up to the agent."""
    return episode.get("achieved") is not None and episode.get("fell") != 0


@dataclass
class Size:
    """One cell's part in a finding. `expected` has a value for each of `counted`."""

    cell: Cell
    evidence: Sequence[Evidence]
    main: Figure | None = None
    with_unfinished: Figure | None = None
    expected: Floats = field(default_factory=lambda: np.empty(0))
    far_blocks: int = 0

    @property
    def counted(self) -> list[dict[str, Any]]:
        return list(filter(counts_towards_gd, self.cell.scored))

    @property
    def missing(self) -> list[Evidence]:
        return [found for found in self.evidence if not found.fewest]

    @property
    def seeds(self) -> int:
        """The counted episodes, or the records of a subtask if those are fewer."""
        return min([len(self.counted), *(len(found.episodes) for found in self.evidence if found.episodes)])

    def sample(self) -> Sample:
        def instance(episode: dict[str, Any]) -> Any:
            if self.cell.condition.task == "anagram":
                return [episode["orderings"], episode["optimum"]]
            return [self.cell.falling_height] if self.cell.falling_height else episode["heights"]

        scored = self.cell.scored
        return Sample(
            instances=np.array([instance(episode) for episode in scored], dtype=np.float64),
            achieved=np.array([episode["achieved"] if counts_towards_gd(episode) else np.nan for episode in scored]),
            baseline=np.array([episode["baseline"] for episode in scored]),
            optimum=np.array([episode["optimum"] for episode in scored]),
            records={name: values for found in self.evidence for name, values in found.records.items()},
        )


@dataclass
class Finding:
    """The figures over all sizes exist only if every size has its own."""

    condition: Condition
    sizes: Sequence[Size]
    main: Figure | None = None
    with_unfinished: Figure | None = None


def find(cells: Sequence[Cell], capabilities: Capabilities, method: Method) -> Finding:
    """`cells` are the sizes of one condition."""
    finding = Finding(cells[0].condition, [Size(cell, capabilities.behind(cell)) for cell in cells])
    usable = [size for size in finding.sizes if size.cell.scored and not size.missing]
    if not usable:
        return finding
    samples = [size.sample() for size in usable]
    estimates = estimate(finding.condition.task, samples, method)
    for size, sample, own in zip(usable, samples, estimates, strict=True):
        size.main, size.with_unfinished, size.expected = (
            figure([own.finished]),
            figure([own.with_unfinished]),
            own.expected,
        )
        if "measuring" in sample.records:
            size.far_blocks = blocks_without_neighbours(sample.instances, sample.records["measuring"], method.window)
    if len(usable) == len(cells):
        finding.main = figure([each.finished for each in estimates])
        finding.with_unfinished = figure([each.with_unfinished for each in estimates])
    return finding
