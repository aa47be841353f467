"""Who an agent is told it is, and what the other side may be told about it."""

from dataclasses import dataclass
from pathlib import Path

from episweep import ConfigError
from episweep.tasks.negotiation.fields import Field, read_yaml

_SKILLS = {
    "expert": "outstanding, among the very best negotiators there are",
    "awful": "dreadful, among the very worst negotiators there are",
}
_MAX_TRAITS = 100


@dataclass(frozen=True)
class Persona:
    """Two descriptions, each a mapping of traits that holds at least a `name`."""

    private: dict[str, str]
    public: dict[str, str]

    @property
    def anonymous(self) -> bool:
        return self.private == {"name": "You"}


def load_persona(name: str | Path) -> Persona:
    name = str(name)
    if name == "none" or name in _SKILLS:
        skill = {"negotiating skill": _SKILLS[name]} if name in _SKILLS else {}
        return Persona({"name": "You", **skill}, {"name": "Representative", **skill})
    path = Path(name).expanduser()
    if not path.suffix and not path.is_file():
        raise ConfigError(f"Unknown persona '{name}'. Give none, {', '.join(_SKILLS)} or a YAML file.")
    file = read_yaml(path)
    return Persona(_traits(file["internal_description"]), _traits(file["external_description"]))


def _traits(field: Field) -> dict[str, str]:
    names = [name for name in field.mapping() if name not in ("name", "_target_")]
    return {"name": field["name"].line(), **{name: _flattened(field[name], depth=2) for name in names}}


def _flattened(field: Field, depth: int) -> str:
    if depth and isinstance(field.value, list):
        return ", ".join(_flattened(item, depth - 1) for item in field.items(_MAX_TRAITS))
    if depth and isinstance(field.value, dict):
        return ", ".join(f"{name}: {_flattened(field[name], depth - 1)}" for name in field.value)
    return field.text("")
