"""Expands a sweep without playing it."""

from episweep.storage import seeds
from episweep.storage.plan import Plan
from episweep.sweep import layers
from episweep.sweep.expand import Expansion
from episweep.sweep.project import Project

KINDS = """
import enum

class Mood(enum.Enum):
    CALM = "calm"
    CROSS = "cross"

@dataclass(frozen=True)
class Buyer:
    limit: int = 3
    title: str = "buyer"

@dataclass(frozen=True)
class Params:
    turns: int = 4
    heat: float = 0.0
    label: str = "plain"
    loud: bool = False
    answer: Literal["yes", "no"] = "yes"
    mood: Mood = Mood.CALM
    topics: tuple[str, ...] = ()
    weights: dict[int, float] = field(default_factory=dict)
    buyer: Buyer = Buyer()
    notes: Path | None = None

    def __post_init__(self):
        if self.turns < 1:
            raise ValueError("turns must be at least 1")
        {"plain": 1}["plain" if self.turns != 13 else "unlucky"]

@task
async def kinds(params: Params, episode: Episode):
    await episode.agent("speaker").reply(params.label)
    return {"turns": params.turns}
"""


class Sweep:
    def __init__(self, *settings, **keywords):
        chosen = layers.read([*settings, keywords])
        self.project = Project(Plan(), None, chosen.operational())
        self.operation = self.project.operation
        expansion = Expansion(self.project, chosen)
        self.cells = expansion.cells()
        self.warnings = list(expansion.warnings)
        self.project.add_cells(self.cells)
        self.project.settings.check_named_models(expansion.defined)
        self.ids = {cell.id for cell in self.cells}

    def values(self, *names):
        """For each cell, these parameters, or its `model`, `sampling` or `seeds`."""
        rows = []
        for cell in self.cells:
            own = {"model": cell.model, "sampling": cell.sampling[cell.model], "seeds": list(seeds.each(cell.seeds))}
            rows.append(tuple((cell.params | own)[name] for name in names))
        return [row[0] for row in rows] if len(names) == 1 else rows
