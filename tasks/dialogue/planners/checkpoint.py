"""What can be known about a trained planner without loading torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec

from episweep import ConfigError
from episweep.tasks.dialogue.domain import Domain

CARD = "planner.json"


@dataclass(frozen=True)
class Card:
    """Saved beside the weights: all that is needed to rebuild the planner, and to refuse it for another domain."""

    planner: str
    domain: str
    base_model: str
    strategies: dict[str, str]
    input_tokens: int


@dataclass(frozen=True)
class Choice:
    """`label` is None if a generated instruction is no strategy's own."""

    label: str | None
    instruction: str
    action: list[int]


def require_torch() -> None:
    if missing := [name for name in ("torch", "transformers", "safetensors") if find_spec(name) is None]:
        raise ConfigError(
            f"Trained planners need {' and '.join(missing)}. Install the `train` extra: "
            'run `pip install ".[train]"` in your clone of Episweep.'
        )


def read_card(folder: Path) -> Card:
    try:
        return msgspec.json.decode((folder / CARD).read_bytes(), type=Card)
    except (OSError, msgspec.DecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(
            f"{folder} is not a planner checkpoint ({CARD}: {reason}). "
            "`episweep train` leaves one in RUN/artifacts/planner."
        ) from None


def check_checkpoint(folder: Path, planner: str, domain: Domain) -> None:
    card = read_card(folder)
    if card.planner != planner:
        raise ConfigError(f"{folder} holds planner {card.planner}, not {planner}. Set task.planner={card.planner}.")
    if sorted(card.strategies) != domain.labels:
        raise ConfigError(f"{folder} was trained for {card.domain}, whose strategies are not those of {domain.name}.")
    if not any(folder.glob("model*.safetensors")):
        raise ConfigError(f"{folder} has no weights (model.safetensors). Copy the whole folder.")
