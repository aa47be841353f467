"""This module reads sweep files, and has Hydra compose them with the groups on the search path."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import episweep.conf
from episweep.errors import ConfigError, unknown
from episweep.sweep.schema import EXPERIMENTAL, OPERATIONAL

SHIPPED = Path(episweep.conf.__file__).parent
_MAX_BYTES = 1 << 20
_MAX_NODES = 200_000
_MAX_NESTING = 40
_OTHER_BASE = re.compile(r"[-+]?(0+[1-7][0-7]+|[1-9]\d*(:[0-5]?\d)+)")
# Hydra's own words, such as `_group_`, start with an underscore.
_PLAIN_PACKAGE = re.compile(r"(?!hydra\b)[a-z]\w*(\.[a-z]\w*)*")
_SECTIONS = ("api", "budget", "engine", "models", "precision", "roles", "sampling")


def text_of(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"{path} is larger than 1 MB. Put data in a case file.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from error
    except OSError as error:
        raise ConfigError(f"Cannot read the sweep file {path}: {error.strerror}. An override needs `=`.") from error


def read(path: Path) -> dict[str, Any]:
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        _check(text := text_of(path))
        content = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        remedy = "Indent with spaces" if "\\t" in str(error.problem) else "Check its indents, colons and quotes"
        raise ConfigError(f"{path}, line {line}, is not valid YAML: {error.problem}. {remedy}.") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(f"Cannot use {path}: {str(error).splitlines()[0]}.") from error
    assert isinstance(content, dict)
    # A section whose lines are all commented out says nothing.
    return {str(key): value for key, value in content.items() if value is not None or key not in _SECTIONS}


def _check(text: str) -> None:
    """Refuse numbers that YAML would misread. Count the nodes that aliases stand for, before anything expands them."""
    import yaml

    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text):
        if isinstance(event, yaml.NodeEvent) and not opened and not isinstance(event, yaml.MappingStartEvent):
            raise ValueError("it must hold `key: value` lines, with an ordinary space after each colon")
        if isinstance(event, yaml.ScalarEvent) and not event.style and _OTHER_BASE.fullmatch(event.value):
            read_as = yaml.safe_load(event.value)
            raise ValueError(f"YAML reads {event.value} as {read_as}. Quote it, or write a plain number")
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = _MAX_NODES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > _MAX_NODES or len(opened) > _MAX_NESTING:
            raise ValueError(f"it has more than {_MAX_NODES:,} values or {_MAX_NESTING} levels; use range() or cases")


def options(group: str, folders: Sequence[Path]) -> dict[str, Path]:
    """A group's files by name. As in Hydra, the first on the search path wins."""
    roots = [folder / group for folder in [SHIPPED, *folders]] if re.fullmatch(r"\w[\w/-]{0,200}", group) else []
    found = [(root, path) for root in roots if root.is_dir() for path in root.rglob("*.yaml")]
    return {str(path.relative_to(root).with_suffix("")): path for root, path in reversed(found)}


def option(group: str, name: str, known: Mapping[str, Path], folders: Sequence[Path]) -> list[dict[str, Any]]:
    """The parts of one of a group's `known` files. A group that is not named after a key holds whole sweeps."""
    if name not in known:
        raise unknown(group, name, known)
    header = re.search(r"^#\s*@package\s+(\S+)", text_of(known[name]), re.MULTILINE)
    usual = group.replace("/", ".") if group.partition("/")[0] in (*EXPERIMENTAL, *OPERATIONAL) else "_global_"
    return parts(read(known[name]), folders, group, header[1] if header else usual)


def parts(
    content: dict[str, Any], folders: Sequence[Path], group: str | None = None, package: str | None = None
) -> list[dict[str, Any]]:
    """The content with its `defaults` list applied, as mappings of which each beats those before it.

    A plain choice of an option stays `{group: option}`, so that an override can still replace or sweep it.
    """
    if "defaults" not in content and not group:
        return [content]
    if not isinstance(entries := content.get("defaults") or [], list):
        raise ConfigError("`defaults` must be a list, with lines such as `- experiment: demo`.")
    before: list[dict[str, Any]] = []
    after: list[dict[str, Any]] = []
    rest: list[Any] = []
    for entry in entries:
        [(key, name)] = entry.items() if isinstance(entry, dict) and len(entry) == 1 else [("", entry)]
        # Inside a group, a name without a slash is relative to that group.
        found = re.fullmatch(rf"(?:override )?/{'' if group else '?'}([\w/-]+)", str(key))
        if found and isinstance(name, str):
            (after if "_self_" in rest else before).append({found[1]: name})
        else:
            rest.append(entry)
    # With nothing to merge, Hydra would take a tenth of a second to give the content back.
    if rest in ([], ["_self_"]) and (package in (None, "_global_") or _PLAIN_PACKAGE.fullmatch(package or "")):
        return [*before, _placed(content, package), *after]
    own = content | {"defaults": rest if "_self_" in rest else [*rest, "_self_"]}
    return [*before, _compose(own, folders, group, package), *after]


def _placed(content: dict[str, Any], package: str | None) -> dict[str, Any]:
    """The content's own settings, under the keys that its package names."""
    tree = {str(key): value for key, value in content.items() if key not in ("defaults", "hydra")}
    for name in reversed(package.split(".")) if package and package != "_global_" else ():
        tree = {name: tree}
    return tree | {"hydra": content.get("hydra")}


def _compose(
    content: dict[str, Any], folders: Sequence[Path], group: str | None, package: str | None
) -> dict[str, Any]:
    import hydra
    import yaml
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    own, store = {key: value for key, value in content.items() if key != "hydra"}, ConfigStore.instance()
    search = [f"file://{folder.resolve()}" for folder in folders if folder.is_dir()]
    # The caller may be a Hydra application itself.
    outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        if group:
            store.store("episweep_option", own, group, package)
            own = {"defaults": [{group: "episweep_option"}, "_self_"]}
        store.store("episweep_sweep", own | {"hydra": {"searchpath": search}})
        with hydra.initialize_config_module("episweep.conf", version_base="1.3"):
            composed = OmegaConf.to_container(hydra.compose("episweep_sweep"))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("Config search")[0].strip()
        raise ConfigError(f"Hydra cannot compose the sweep: {cause}") from error
    finally:
        GlobalHydra.instance().hydra = outer
    assert isinstance(composed, dict)
    return {str(key): value for key, value in composed.items()} | {"hydra": content.get("hydra")}
