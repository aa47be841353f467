"""What a run was asked to do: its cells, launches and prices, as `plan.json` stores them."""

from pathlib import Path
from typing import Any

from msgspec import Struct, field

from episweep.storage import files, ids
from episweep.storage.seeds import Seeds

PLAN_COPY = "plan.copy"
SUPERSEDED = "The task has a new version."
DROPPED = "It was dropped."
# A cell that has stopped for one of these reasons has no pending episodes.
CANCELLED = (SUPERSEDED, DROPPED)
YES_NO, NUMBER = "yes_no", "number"


class Forked(Struct):
    """Where a cell's episodes branch off: from those of `parent_setup`, with its `model`, `roles` and `sampling`.

    `change` describes what sets the arm apart, and `reply` replaces the answer to the call at which they branch off.
    """

    parent_run: str
    parent_started_at: float
    parent_setup: str
    arm: str
    change: str
    reply: str | None
    model: str
    roles: dict[str, str]
    sampling: dict[str, dict[str, Any]]


class Cell(Struct):
    """One combination of settings. It plays each of its cases with each of `seeds`, and single cases with `picks`.

    In a cell of forks, each key of `picks` is a `fork_point`, and its seeds number the samples.
    """

    id: str
    setup: str
    task: str
    model: str
    roles: dict[str, str]
    params: dict[str, Any]
    sampling: dict[str, dict[str, Any]]
    cases: str | None
    spec: dict[str, Any] = field(name="recipe")
    group: str = ""
    seeds: Seeds = ()
    picks: dict[str, Seeds] = {}
    stopped: str | None = None
    spare: Seeds = ()  # asked for, but not taken by a sweep that stops at a precision
    forked: Forked | None = None
    dropped: bool = False

    def stem(self, case: str) -> str:
        return ids.stem(self.setup, case)

    def episode_id(self, case: str, seed: int) -> str:
        return ids.episode_id(self.stem(case), seed)


class Launch(Struct):
    """One start of `run` or `resume`, with the settings and the code that it used."""

    started_at: float
    config: dict[str, Any]
    versions: dict[str, str]
    git_commit: str | None
    git_dirty: bool | None


class StoredPrice(Struct):
    """The price and quota that applied to a model from the time `since`."""

    model: str
    base_url: str | None
    rates: dict[str, Any] | None
    rpm: float | None
    tpm: float | None
    since: float = 0


class Question(Struct):
    """A question for judges, whose `answer` is `YES_NO`, `NUMBER` or a list of choices.

    `cells` has the cell in which each model answers it. `labels` names the input that holds trusted answers.
    """

    ask: str
    answer: str | list[str]
    cells: dict[str, str] = {}
    labels: str | None = None


class TranscriptList(Struct):
    """An input that says which transcript each of the next `size` seeds of a judge's set-up stands for."""

    digest: str
    size: int


class Plan(Struct):
    """All that was ever asked of a run. `case_sets` lists case keys; storage does not look into `settings`."""

    cells: dict[str, Cell] = {}
    case_sets: dict[str, list[str]] = {}
    launches: list[Launch] = []
    prices: list[StoredPrice] = []
    settings: dict[str, Any] = field(default_factory=dict)
    revision: int = 0
    repaired_at: float = 0.0  # Earlier replies may follow one that is gone, so a replay need not ask for them.

    @property
    def has_forks(self) -> bool:
        """A run holds either forks or the episodes of sweeps, never both."""
        return any(cell.forked for cell in self.cells.values())

    questions: dict[str, Question] = {}  # These two are filled only in the plan of a run's judges.
    transcript_lists: dict[str, list[TranscriptList]] = {}

    def case_keys(self, cell: Cell) -> list[str]:
        return self.case_sets[cell.cases] if cell.cases else [""]


class _Revision(Struct):
    revision: int = 0


def read_plan(folder: Path) -> Plan:
    """The plan is empty if the run has not stored one yet."""
    path = folder / "plan.json"
    # The copy is written second and read first, so it is newer only if the plan was put back.
    copy = files.read_if_sound(folder / PLAN_COPY, _Revision)
    was_stored = copy or (folder / "live.json").exists()
    if not path.exists():
        if was_stored:
            raise files.DamageError(path, "is missing")
        return Plan()
    plan = files.read(path, Plan)
    if copy and copy.revision > plan.revision:
        raise files.DamageError(path, "is older than the run's other files")
    return plan


def write_plan(folder: Path, plan: Plan) -> None:
    plan.revision += 1
    files.write_with_copy(folder / "plan.json", folder / PLAN_COPY, plan)
