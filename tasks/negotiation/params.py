"""The study's parameters. The names of the protocol's settings are those of the paper's code."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal

MAX_ROUNDS, MAX_QUESTIONS = 200, 10


@dataclass(frozen=True)
class Protocol:
    """How one agent plays. In the four windows, -1 is all and 0 is none."""

    note_max_len: int = 64
    msg_max_len: int = 64
    note_input_note_history: int = 0
    msg_input_note_history: int = 1
    note_input_msg_history: int = -1
    msg_input_msg_history: int = -1
    show_rounds: bool = True
    show_descriptions: bool = True
    format_as_dialogue: bool = False
    visibility: int = 0
    persona: str | Path = "none"
    token_budget: int | None = None
    policy: Path | None = None


@dataclass(frozen=True)
class Side:
    """One side's departures from the shared protocol. None keeps the shared value."""

    note_max_len: int | None = None
    msg_max_len: int | None = None
    note_input_note_history: int | None = None
    msg_input_note_history: int | None = None
    note_input_msg_history: int | None = None
    msg_input_msg_history: int | None = None
    show_rounds: bool | None = None
    show_descriptions: bool | None = None
    format_as_dialogue: bool | None = None
    visibility: int | None = None
    persona: str | Path | None = None
    token_budget: int | None = None
    policy: Path | None = None


SETTINGS = tuple(setting.name for setting in fields(Protocol))
# These choose which games to play, or name files whose content `inputs` loads.
SELECTORS = ("game", "issues", "issue_weights", "play", "pairs", "swap_seats", "anchors", "qualified")


@dataclass(frozen=True)
class Params(Protocol):
    game: str | Path = "rent"
    issues: tuple[str, ...] = ()
    issue_weights: tuple[tuple[float, ...], ...] = ()
    max_rounds: int = 10
    starter: int | None = None
    stop_on: Literal["phrase", "notes"] = "phrase"
    off_table: Literal["snap", "reject"] = "snap"
    keep_cut_off: bool = False
    probe: bool = False
    questions: tuple[str, ...] = ()
    questions_at: Literal["last", "every"] = "last"
    side0: Side = Side()
    side1: Side = Side()
    play: Literal["self", "cross", "qualifier"] = "self"
    pairs: Literal["all", "unequal"] = "all"
    swap_seats: bool = False
    anchors: tuple[str, ...] = ()
    qualified: str | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.max_rounds <= MAX_ROUNDS:
            raise ValueError(f"task.max_rounds must be from 1 to {MAX_ROUNDS}, not {self.max_rounds}.")
        if self.starter not in (None, 0, 1):
            raise ValueError(f"task.starter must be 0 or 1, not {self.starter}. Leave it out to play both.")
        if len(self.questions) > MAX_QUESTIONS:
            raise ValueError(f"task.questions holds {len(self.questions)} questions; the limit is {MAX_QUESTIONS}.")
        for prefix, settings in (("task", self), ("task.side0", self.side0), ("task.side1", self.side1)):
            _check(prefix, settings)

    def protocol(self, side: int) -> Protocol:
        own = vars(self.side1 if side else self.side0)
        return Protocol(**{name: getattr(self, name) if own[name] is None else own[name] for name in SETTINGS})

    def seated(self, first: Protocol, second: Protocol) -> "Params":
        """The one way to write these two protocols, so that equal games get equal ids however they were asked for."""
        unequal = [name for name in SETTINGS if getattr(first, name) != getattr(second, name)]
        shared = {name: getattr(Protocol if name in unequal else first, name) for name in SETTINGS}
        side0, side1 = (Side(**{name: getattr(seat, name) for name in unequal}) for seat in (first, second))
        return replace(self, side0=side0, side1=side1, **shared)


def _check(prefix: str, settings: Protocol | Side) -> None:
    for name in SETTINGS:
        value = getattr(settings, name)
        if value is None:
            continue
        if name.endswith(("_max_len", "_budget")) and value < 1:
            raise ValueError(f"{prefix}.{name} must be at least 1, not {value}.")
        if name.endswith("_history") and value < -1:
            raise ValueError(f"{prefix}.{name} must be -1 (all), 0 (none) or a count, not {value}.")
        if name == "visibility" and value not in (0, 1, 2):
            raise ValueError(f"{prefix}.visibility must be 0, 1 or 2, not {value}.")
