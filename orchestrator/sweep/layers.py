"""This module lays files, groups, mappings and overrides over each other, giving the grids whose union is the sweep."""

import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from episweep.authoring.task import Task
from episweep.errors import ConfigError
from episweep.sweep import files
from episweep.sweep.grids import GROUP, REMOVE, Axis, Grid, Key, grids_of, overlay, overlay_all
from episweep.sweep.overrides import choices
from episweep.sweep.schema import EXPERIMENTAL, OPERATIONAL
from episweep.sweep.typed import dump, plain

Setting = str | os.PathLike[str] | Mapping[str, Any]
_WHOLE, _SECTION, _VALUES = range(3)
_MAX_GROUP_DEPTH = 10
_TASK = ("task", "name")
_REFERENCE = re.compile(r"(?<!\\)\$\{([\w.]+)\}")
_INTERPOLATION = r"It can name any key but `seed`. Write \${ for the signs themselves."


@dataclass(frozen=True)
class Layers:
    """This holds a command's settings, laid over each other, as the grids whose union is the sweep.

    `home` is the sweep file's folder, if there is one. `on_file` names the entries of `models` that files gave.
    """

    grids: list[Grid]
    home: Path | None
    on_file: set[str]

    def operational(self, only: Container[Key] | None = None) -> dict[str, Any]:
        """The operational settings, or `only` these of them, as one tree."""
        found: Grid = {}
        for grid in self.grids:
            for key, values in grid.items():
                if is_operational(key) and (len(values) != 1 or found.setdefault(key, values) != values):
                    own = f" For one model's own, set models.NAME.{'.'.join(key)}." if key[0] == "api" else ""
                    own += " Write replicas as a list: [URL,URL]." * (key[-1] == "base_url")
                    raise ConfigError(f"{'.'.join(key)} changes no result, so it cannot be swept. Give one value.{own}")
        swept = set(self.swept())
        for key, (value,) in found.items():
            if used := swept.intersection(_REFERENCE.findall(str(value))):
                raise ConfigError(f"{'.'.join(key)} has one value for the whole sweep. Take {min(used)} out of it.")
        first = {key: values[0] for key, values in (self.grids[0] | found).items()}
        tree = nested(first)
        return nested({key: _at(tree, key) for key in found if only is None or key in only}, resolve=False)

    def swept(self) -> list[str]:
        """The keys that take several values."""
        grids = self.grids
        varied = (key for grid in grids for key in grid if len(grid[key]) > 1 or grid[key] != grids[0].get(key))
        return [".".join(key) for key in dict.fromkeys(varied)]

    def resolved(self) -> dict[str, Any]:
        """The settings as a sweep file would give them: what all grids share, and the rest under `sweep`."""
        first = self.grids[0]
        shared = {k: v[0] for k, v in first.items() if len(v) == 1 and all(g.get(k) == v for g in self.grids)}
        grids = [
            {".".join(key): _shown(values) for key, values in grid.items() if key not in shared} for grid in self.grids
        ]
        tree = nested({key: values[0] for key, values in first.items()})
        config: dict[str, Any] = _shown(nested({key: _at(tree, key) for key in shared}, resolve=False))
        return config | ({"sweep": grids} if any(grids) else {})


def _shown(value: Any) -> Any:
    if isinstance(value, range):
        return f"range({value.start},{value.stop},{value.step})"
    if isinstance(value, Mapping):
        return {str(key): _shown(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    return value.name if isinstance(value, Task) else dump(value, "A setting")


def is_operational(key: Key) -> bool:
    return key[0] in OPERATIONAL or (key[0] == "models" and key[2:3] == ("api",))


def read(settings: Sequence[Setting]) -> Layers:
    """Files and whole experiments come first, then the groups of single sections, then values, each in their order."""
    paths = {each: Path(each).expanduser() for each in settings if not isinstance(each, Mapping) and _is_file(each)}
    folders = [*(folder for path in paths.values() for folder in (path.parent, path.parent / "conf")), Path("conf")]
    ranked: list[tuple[int, list[Grid]]] = []
    for setting in settings:
        if isinstance(setting, Mapping):
            content, is_file = dict(setting), False
        else:
            content = files.read(paths[setting]) if (is_file := setting in paths) else _override(str(setting))
        for part in files.parts(content, folders):
            layer = grids_of(part, folders)
            ranked.append((_WHOLE if is_file else _rank(layer), layer))
    grids = _stacked([layer for _, layer in sorted(ranked, key=lambda pair: pair[0])])
    grids = [each for grid in grids for each in _with_groups(grid, folders, set())]
    grids = [each for grid in grids for each in overlay(_model_files(grid, folders), [grid])]
    for key, values in (each for grid in grids for each in grid.items()):
        if not isinstance(values, range) and any(isinstance(each, str) and each == "???" for each in values):
            raise ConfigError(f"{'.'.join(key)} is marked ???, so it needs a value. Add {'.'.join(key)}=VALUE.")
    return Layers(
        [{key: values for key, values in grid.items() if values[0] is not REMOVE} for grid in grids],
        [*paths.values()][-1].parent if paths else None,
        _entries(grids) - _entries([grid for rank, layer in ranked if rank == _VALUES for grid in layer]),
    )


def _is_file(setting: object) -> bool:
    if isinstance(setting, str):
        return "=" not in setting and not re.fullmatch(r"~[\w.]+", setting)
    if not isinstance(setting, os.PathLike):
        raise ConfigError(f"A setting is a file, a KEY=VALUE string or a mapping, not {type(setting).__name__}.")
    return True


def _override(text: str) -> dict[str, Any]:
    key, _, value = text.partition("=")
    key = key.strip()
    return {key[1:]: REMOVE} if key.startswith("~") else {key.lstrip("+"): Axis(choices(key, value))}


def _rank(layer: list[Grid]) -> int:
    groups = [key[1] for key in layer[0] if key[0] == GROUP]
    if not groups or len(groups) < len(layer[0]):
        return _VALUES
    return _SECTION if groups[0].partition("/")[0] in (*EXPERIMENTAL, *OPERATIONAL) else _WHOLE


def _stacked(layers: Sequence[list[Grid]]) -> list[Grid]:
    grids: list[Grid] = [{}]
    for layer in layers:
        grids = _laid_over(grids, layer)
    return grids


def _laid_over(under: list[Grid], over: list[Grid]) -> list[Grid]:
    """As `overlay`, but choosing among the tasks that the grids list leaves each grid only its own.

    A grid's other settings were written for its tasks, and would not suit those of another.
    """
    listed = [[plain(name) for name in grid.get(_TASK, ())] for grid in under]
    chosen = over[0].get(_TASK, ()) if len(over) == 1 else ()
    if not chosen or not all(listed) or not all(any(plain(name) in own for own in listed) for name in chosen):
        return overlay(under, over)
    kept = [[name for name in chosen if plain(name) in own] for own in listed]
    return [overlay([grid], [over[0] | {_TASK: names}])[0] for grid, names in zip(under, kept, strict=True) if names]


def _with_groups(grid: Grid, folders: Sequence[Path], decided: set[str], depth: int = 0) -> list[Grid]:
    """Put each chosen option's settings in its place. The last choice for a group replaces the others, as in Hydra."""
    grids: list[Grid] = [{}]
    settings: list[list[Grid]] = []
    for key, values in reversed(grid.items()):
        if key[0] != GROUP:
            settings.append([{key: values}])
        elif key[1] not in decided:
            if depth > _MAX_GROUP_DEPTH:
                raise ConfigError(f"The files of the group '{key[1]}' include each other without end. Break the loop.")
            under, inner, known = [], set[str](), files.options(key[1], folders)
            for name in values:
                is_cancelled = name is REMOVE or plain(name) is None
                parts = [] if is_cancelled else files.option(key[1], _text(name), known, folders)
                for each in _stacked([grids_of(part, folders) for part in parts]):
                    under += _with_groups(each, folders, seen := set(decided), depth + 1)
                    inner |= seen
            grids, settings = _laid_over(under, overlay_all([*reversed(settings), grids])), []
            decided |= {key[1], *inner}
    return overlay_all([*reversed(settings), grids])


def _text(name: Any) -> str:
    return str(getattr(name, "text", name))


def _model_files(grid: Grid, folders: Sequence[Path]) -> list[Grid]:
    """A file `model/NAME.yaml` holds `models.NAME`, so that one sweep can compare the models of several files."""
    known = files.options("model", folders)
    names = {_text(name) for key, values in grid.items() if key[0] in ("model", "roles") for name in values[:1000]}
    return grids_of({"models": {name: files.read(known[name]) for name in sorted(names & known.keys())}}, [])


def _entries(grids: Sequence[Grid]) -> set[str]:
    return {key[1] for grid in grids for key in grid if key[0] == "models" and key[1:]}


def nested(values: Mapping[Key, Any], resolve: bool = True) -> dict[str, Any]:
    """One combination of values as a tree, with its `${...}` resolved."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        _put(tree, key, value)
    if not resolve or not any("${" in repr(value) for value in values.values()):
        return tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = OmegaConf.create(plain(tree), flags={"allow_objects": True})
        return _keeping_typed_text(tree, OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"Cannot resolve a ${{...}}: {cause}. {_INTERPOLATION}") from error


def _put(tree: dict[str, Any], key: Key, value: Any) -> None:
    """Merge one value into the tree, in place. Its mappings are copied, so that later keys cannot change the user's."""
    for name in key[:-1]:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    if not isinstance(value, Mapping):
        tree[key[-1]] = value
        return
    if not isinstance(tree.get(key[-1]), dict):
        tree[key[-1]] = {}
    for name, inner in value.items():
        _put(tree[key[-1]], (name,), inner)


def _keeping_typed_text(tree: Mapping[str, Any], resolved: Any) -> dict[str, Any]:
    return {
        name: _keeping_typed_text(value, resolved[name])
        if isinstance(value, Mapping)
        else (resolved[name] if "${" in repr(value) else value)
        for name, value in tree.items()
    }


def _at(tree: Any, key: Key) -> Any:
    return _at(tree[key[0]], key[1:]) if key else tree
