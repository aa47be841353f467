"""Reads the offer in a text's last JSON object. The time is linear in the text's length."""

import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from episweep.tasks.negotiation.values import Value, match, plain

Source = Literal["json", "extractor", "failed", "none"]
Options = Mapping[str, tuple[str, ...]]

_DEPTH = 4
_STRING = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
_SCALAR = rf"{_STRING}|-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?|true|false|null|True|False|None"


def _object_pattern(depth: int) -> str:
    """A grammar of bounded depth that never backtracks.

    An attempt from one brace overlaps only attempts at another depth or in another state of quoting,
    so no character is read more than a fixed number of times. Of a deeper object, the inner part matches.
    """
    value, mapping = _SCALAR, ""
    for _ in range(depth):
        mapping = rf"\{{\s*+(?:{_STRING}\s*+:\s*+(?>{value})\s*+(?:,\s*+|(?=\}})))*+\}}"
        sequence = rf"\[\s*+(?:(?>{value})\s*+(?:,\s*+|(?=\])))*+\]"
        value = f"{_SCALAR}|{mapping}|{sequence}"
    return mapping


_OBJECT = re.compile(_object_pattern(_DEPTH), re.DOTALL)
_LOOSE = re.compile(rf"{_STRING}|,\s*+(?=[}}\]])|True|False|None|\s++", re.DOTALL)
_ESCAPE = re.compile(r"""(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\(.)|(")""", re.DOTALL)
# Numbers stay text, so that 1.10 and a thousand digits both arrive as they were written.
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


@dataclass(frozen=True, slots=True)
class Offer:
    """What a text proposes. `options` holds what counts for scoring, and `values` all that was stated."""

    source: Source
    options: Mapping[str, str] = field(default_factory=dict)
    values: Mapping[str, Value] = field(default_factory=dict)
    unknown_issues: tuple[str, ...] = ()

    @property
    def off_table(self) -> dict[str, Value]:
        return {name: value for name, value in self.values.items() if not value.listed}


def last_object(text: str) -> dict[str, Any] | None:
    """The last JSON object in a text. Single quotes and trailing commas are accepted."""
    for found in deque(_OBJECT.finditer(text), maxlen=1):
        try:
            parsed = _DECODER.decode(found.group())
        except ValueError:
            parsed = _DECODER.decode(_LOOSE.sub(_tighten, found.group()))
        return cast(dict[str, Any], parsed)
    return None


def _tighten(token: re.Match[str]) -> str:
    text = token.group()
    if text[0] in "\"'":
        return '"' + _ESCAPE.sub(lambda part: part[1] or part[2] or '\\"', text[1:-1]) + '"'
    return {"True": "true", "False": "false", "None": "null"}.get(text, "")


def read_offer(text: str, issues: Options, *, snap: bool = True, source: Source = "json") -> Offer | None:
    """None if the text holds no JSON object."""
    stated = last_object(text)
    if stated is None:
        return None
    names = {plain(name): name for name in issues}
    values, unknown = {}, []
    for key, value in _unwrapped(stated, names).items():
        name = key if key in issues else names.get(plain(key))
        if name is None:
            unknown.append(_storable(key))
        elif value is not None:
            values[name] = match(_storable(value if isinstance(value, str) else json.dumps(value)), issues[name])
    options = {name: value.option for name, value in values.items() if value.option and (value.listed or snap)}
    return Offer(source, options, values, tuple(sorted(unknown)))


def _unwrapped(stated: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Models often answer {"offer": {...}}. The last inner object that names an issue is then the offer."""

    def names_an_issue(value: Any) -> bool:
        return isinstance(value, dict) and any(plain(key) in names for key in value)

    if names_an_issue(stated):
        return stated
    inner = (_unwrapped(value, names) for value in reversed(stated.values()) if isinstance(value, dict))
    return next(filter(names_an_issue, inner), stated)


def _storable(text: str) -> str:
    """A JSON escape can spell half a character, which no file can hold."""
    return text.encode(errors="replace").decode()
