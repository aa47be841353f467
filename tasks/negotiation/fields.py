"""Reads a YAML file field by field, so that every complaint names the file and the field."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from episweep import ConfigError

MAX_BYTES = 256 * 1024


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that the options `no` and `1.10` stay as typed. Tags build nothing."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


@dataclass(frozen=True)
class Field:
    """A value, and where it came from."""

    value: Any
    source: str
    path: str = ""

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}: {self.path}: {problem}" if self.path else f"{self.source}: {problem}")

    @property
    def given(self) -> bool:
        return self.value not in (None, "", "~", "null", [], ())

    def __getitem__(self, key: str) -> "Field":
        return Field(self.mapping().get(key), self.source, f"{self.path}.{key}" if self.path else key)

    def mapping(self, known: Sequence[str] = ()) -> dict[str, Any]:
        """Foreign keys pass, since files of other tools carry their own; a near miss of a known key does not."""
        if not isinstance(self.value, dict):
            raise self._expected("a mapping of `key: value` lines")
        for key in self.value if known else ():
            if key not in known and (near := get_close_matches(key.lower(), known, n=1, cutoff=0.7)):
                raise self[key].error(f"unknown field. Did you mean '{near[0]}'?")
        return self.value

    def items(self, limit: int) -> list["Field"]:
        if not isinstance(self.value, list | tuple):
            raise self._expected("a list")
        if len(self.value) > limit:
            raise self.error(f"has {len(self.value)} entries, and the limit is {limit}.")
        return [Field(item, self.source, f"{self.path}[{n}]") for n, item in enumerate(self.value)]

    def pair(self) -> tuple["Field", "Field"]:
        if not isinstance(self.value, list | tuple) or len(self.value) != 2:
            raise self._expected("a list of two entries, for side 0 and side 1")
        first, second = self.items(2)
        return first, second

    def text(self, default: str | None = None) -> str:
        if default is not None and not self.given:
            return default
        if not isinstance(self.value, str) or not self.value.strip():
            raise self._expected("text")
        return self.value.strip()

    def line(self, default: str | None = None) -> str:
        return " ".join(self.text(default).split())

    def number(self) -> float:
        try:
            number = float(self.value)
        except (TypeError, ValueError):
            raise self._expected("a number, such as 2.5") from None
        if not math.isfinite(number) or abs(number) > 1e15:
            raise self._expected("a number between -1e15 and 1e15")
        return number

    def _expected(self, what: str) -> ConfigError:
        found = "nothing" if self.value is None else reprlib.repr(self.value)
        return self.error(f"expected {what}, found {found}.")


def read_yaml(path: Path) -> Field:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path}: is larger than the limit of {MAX_BYTES // 1024} KB.")
        return Field(yaml.load(path.read_text(encoding="utf-8-sig"), _TextLoader), str(path))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path}: is nested hundreds of levels deep; a game needs five.") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        remedy = "Indent with spaces, and put text that holds a colon in quotes."
        raise ConfigError(f"{path}:{line} is not valid YAML: {error.problem}. {remedy}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: is not valid YAML: {str(error).splitlines()[0]}. Save it as UTF-8.") from None
