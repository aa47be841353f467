"""This module turns one mapping of settings into grids.

A grid gives each key its values, and later keys beat earlier ones.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from episweep.errors import ConfigError, unknown
from episweep.sweep import files
from episweep.sweep.overrides import MAX_CELLS, MAX_RANGE, choices
from episweep.sweep.schema import EXPERIMENTAL, OPERATIONAL, Api
from episweep.sweep.typed import hints, plain

Key = tuple[str, ...]
Grid = dict[Key, Sequence[Any]]
# The key `(GROUP, name)` holds the chosen options of a config group, until their files take its place.
GROUP = "@"
# The value of `~key`.
REMOVE = object()
_ENTRY = ("id", "api", "sampling")
# A model's name may hold dots, so it runs up to the first field of an entry.
_MODEL_KEY = re.compile(r"models\.(.+?)(?:\.((?:id|api|sampling)(?:\..*)?))?")
# At this length a key names one setting, whose value may be a mapping. Shorter keys name sections.
_SETTING_LENGTH = {"task": 2, "sampling": 2, "models": 4}
_NAME_LENGTH = {"model": 1, "seed": 1, "roles": 2}
_SHORTHANDS = [*(f"api.{name}" for name in hints(Api)), "budget.usd", "sampling.temperature", "sampling.max_tokens"]


@dataclass(frozen=True)
class Axis:
    """This marks values that are to be swept, as against one value that is a list."""

    values: Sequence[Any]


def grids_of(content: Mapping[str, Any], folders: Sequence[Path]) -> list[Grid]:
    """The grids of a file or an override. `folders` are searched for groups."""
    content = dict(content)
    swept = content.pop("sweep", None) or {}
    swept = [swept] if isinstance(swept, Mapping) else swept
    if not isinstance(swept, list) or not all(isinstance(grid, Mapping) for grid in swept):
        raise ConfigError("`sweep` must map keys to their lists of values, or be a list of such mappings.")
    shared = _sweeper_params(content.pop("hydra", None))
    axes = [grid for given in swept for grid in _grids((), shared | _axes(given), folders)]
    return overlay(_grids((), content, folders), axes)


def overlay(under: list[Grid], over: list[Grid]) -> list[Grid]:
    """Every pair of grids, where a key of `over` replaces that key of `under` and all below it."""
    if len(under) * len(over) > MAX_CELLS:
        raise ConfigError(f"The sweep has more than {MAX_CELLS:,} grids. Split it into several runs.")
    return [
        {key: values for key, values in low.items() if not _is_replaced(key, high)} | high
        for low in under
        for high in over
    ]


def overlay_all(layers: Sequence[list[Grid]]) -> list[Grid]:
    """Lay each layer over those before it. It goes by halves, since one by one would copy every key for each layer."""
    if len(layers) < 2:
        return layers[0] if layers else [{}]
    middle = len(layers) // 2
    return overlay(overlay_all(layers[:middle]), overlay_all(layers[middle:]))


def _is_replaced(key: Key, over: Grid) -> bool:
    return any(key[:length] in over for length in range(1, len(key) + 1))


def _sweeper_params(section: Any) -> dict[str, Axis]:
    """Hydra's own place for axes. The rest of its section is about its launcher, which is not used."""
    for name in ("sweeper", "params"):
        section = section.get(name) if isinstance(section, Mapping) else None
    found = section if isinstance(section, Mapping) else {}
    return {str(key).lstrip("+"): Axis(choices(str(key), str(text))) for key, text in found.items()}


def _axes(grid: Mapping[str, Any]) -> dict[str, Any]:
    """Under `sweep`, a list is an axis."""
    axes: dict[str, Any] = {}
    for key, value in grid.items():
        if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, Mapping):
            axes[key] = _axes(value)
        else:
            axes[key] = Axis(value if isinstance(value, list | tuple | range) else _written_axis(str(key), value))
    return axes


def _written_axis(key: str, value: Any) -> Sequence[Any]:
    """Text such as `range(10)` or `a,b` sweeps, as it does on the command line."""
    return choices(key, value) if isinstance(value, str) and re.search(r"^\w+\(|^[^ ]+,", value) else [value]


def _grids(parent: Key, content: Mapping[str, Any], folders: Sequence[Path]) -> list[Grid]:
    groups: list[list[Grid]] = []
    settings: list[list[Grid]] = []
    for name, value in content.items():
        values = _values(key := _key(parent, str(name)), value)
        if len(key) == 1 and (options := _options(key[0], values, folders)):
            chosen = set(map(id, options))
            others = [each for each in values if id(each) not in chosen]
            groups.append([{(GROUP, key[0]): options}, *_branches(key, others, folders)])
        else:
            settings.append(list(_branches(key, values, folders)))
    return overlay_all([*groups, *settings])


def _values(key: Key, value: Any) -> Sequence[Any]:
    if isinstance(value, Axis | range):
        values = value.values if isinstance(value, Axis) else value
    else:
        values = _written_axis(key[0], value) if key in (("seed",), ("model",)) else [value]
    if not values:
        raise ConfigError(f"{'.'.join(key)} sweeps over no values. Give at least one.")
    if values[MAX_RANGE:]:
        raise ConfigError(f"{'.'.join(key)} sweeps over more than {MAX_RANGE:,} values. Give fewer.")
    return values


def _options(group: str, values: Sequence[Any], folders: Sequence[Path]) -> list[Any]:
    """The values that choose a file of a config group. A model's file is no layer, but its entry in `models`."""
    if isinstance(values, range) or group in ("model", "out", "seed") or not (known := files.options(group, folders)):
        return []
    if group in ("task", "engine"):
        return [each for each in values if isinstance(each, str) and each in known]
    if group in (*EXPERIMENTAL, *OPERATIONAL):
        return [each for each in values if isinstance(each, str)]
    return list(values)


def _branches(key: Key, values: Sequence[Any], folders: Sequence[Path]) -> Iterator[Grid]:
    """A section stands for its keys, so that a later layer can override one of them."""
    if len(key) < _SETTING_LENGTH.get(key[0], 3) and not isinstance(values, range):
        for section in (each for each in values if isinstance(each, Mapping)):
            yield from _grids(key, section, folders)
        values = [each for each in values if not isinstance(each, Mapping)]
    if values:
        key = (*key, "name") if key in (("task",), ("engine",)) else key
        yield {key: _checked(key, values)}


def _key(parent: Key, name: str) -> Key:
    if parent in ((), ("models",)) and (found := _MODEL_KEY.fullmatch(".".join([*parent, name]))):
        return ("models", found[1], *(found[2].split(".") if found[2] else ()))
    return (*parent, *name.split("."))


def _checked(key: Key, values: Sequence[Any]) -> Sequence[Any]:
    name = ".".join(key)
    if key[0] not in (*EXPERIMENTAL, *OPERATIONAL):
        raise _unknown_key(key)
    if key in (("roles",), ("sampling",), ("models",)) or (key[0] == "models" and key[2:] in ((), ("sampling",))):
        # A section is emptied by null.
        if all(each is REMOVE or plain(each) is None for each in values):
            return [REMOVE]
        if len(key) != 2:
            raise ConfigError(f"Cannot set {name} to one value. Set its keys, as in {name}.NAME=VALUE.")
    if key[0] == "models" and not (key[2:] and key[2] in _ENTRY):
        model = ".".join(key[:2]) if key[2:] or "." not in key[1] else name.rpartition(".")[0]
        raise unknown("key", name, [f"{model}.{each}" for each in _ENTRY])
    if len(key) > (length := 2 if key[:2] == ("task", "name") else _NAME_LENGTH.get(key[0], len(key))):
        raise ConfigError(f"Cannot set {name}: {'.'.join(key[:length])} takes one value, and has no keys.")
    return values


def _unknown_key(key: Key) -> ConfigError:
    name = ".".join(key)
    if key[0] in ("sweep", "hydra"):
        return ConfigError(f"{name} belongs in a sweep file, under `{key[0]}:`. To sweep a key here, write KEY=a,b.")
    if meant := [each for each in _SHORTHANDS if each.partition(".")[2] == name]:
        return unknown("key", name, meant)
    error = unknown("key", key[0], [*EXPERIMENTAL, *OPERATIONAL, "experiment", "sweep"])
    return ConfigError(f"{error} A task's parameter is written task.{name}.")
