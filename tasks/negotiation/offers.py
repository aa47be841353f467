"""Reads the offer in a text's last JSON object. The time is linear in the text's length."""

import json
import re
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, cast

from episweep.tasks.negotiation.values import Value, match, plain

Source = Literal["json", "extractor", "failed", "none"]
Options = Mapping[str, tuple[str, ...]]

_DEPTH = 4
_STRING = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
# A comment holds no brace, and no quote but an apostrophe. Otherwise attempts in two states of quoting could merge.
_REMARK = r"""(?:[^\n{}"'*]++|\*(?!/)|(?<=\w)'(?=\w))*+"""
_GAP = rf"\s*+(?:(?:(?://|\#){_REMARK}(?=[\n}}])|/\*{_REMARK}\*/)\s*+)*+"
_SCALAR = rf"{_STRING}|-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?|true|false|null|True|False|None"


def _object_pattern(depth: int) -> str:
    """A grammar of bounded depth that never backtracks.

    An attempt from one brace overlaps only attempts at another depth or in another state of quoting,
    so no character is read more than a fixed number of times. Of a deeper object, the inner part matches.
    """
    value, mapping = _SCALAR, ""
    for _ in range(depth):
        mapping = rf"\{{{_GAP}(?:{_STRING}\s*+:{_GAP}(?>{value}){_GAP}(?:,{_GAP}|(?=\}})))*+\}}"
        sequence = rf"\[{_GAP}(?:(?>{value}){_GAP}(?:,{_GAP}|(?=\])))*+\]"
        value = f"{_SCALAR}|{mapping}|{sequence}"
    return mapping


_OBJECT = re.compile(_object_pattern(_DEPTH), re.DOTALL)
_LOOSE = re.compile(rf"{_STRING}|,{_GAP}(?=[}}\]])|True|False|None|(?=[\s/\#]){_GAP}", re.DOTALL)
_JOINTS = re.compile(r"[ *`:\u2010-]")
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
    """The last JSON object in a text. Single quotes, trailing commas and comments are accepted."""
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
    """None if the text holds no JSON object, or one that leaves open which offer is meant."""
    stated = last_object(text)
    if stated is None:
        return None
    names = _spellings(tuple(issues))
    offer, *rivals = _offers_in(stated, names) or [stated]
    if any(rival != offer for rival in rivals):
        return None
    values: dict[str, Value] = {}
    unknown = []
    for key, value in offer.items():
        name = _issue_named(key, names)
        if name is None:
            unknown.append(_storable(key))
        elif value is not None:
            said = match(_storable(value if isinstance(value, str) else json.dumps(value)), issues[name])
            if isinstance(value, dict) or values.setdefault(name, said) != said:
                return None
    options = {name: value.option for name, value in values.items() if value.option and (value.listed or snap)}
    return Offer(source, options, values, tuple(sorted(unknown)))


def _offers_in(stated: dict[str, Any], names: Mapping[str, str]) -> list[dict[str, Any]]:
    """The outermost objects that name an issue, since models often answer {"offer": {...}}."""
    if any(_issue_named(key, names) for key in stated):
        return [stated]
    return [offer for value in stated.values() if isinstance(value, dict) for offer in _offers_in(value, names)]


@lru_cache(maxsize=256)
def _spellings(issues: tuple[str, ...]) -> dict[str, str]:
    """Each issue by its plain name, and by its name run together unless another issue shares that."""
    shared = Counter(_JOINTS.sub("", plain(name)) for name in issues)
    joined = {spelling: name for name in issues if shared[spelling := _JOINTS.sub("", plain(name))] == 1}
    return joined | {plain(name): name for name in issues}


def _issue_named(key: str, names: Mapping[str, str]) -> str | None:
    return names.get(key := plain(key)) or names.get(_JOINTS.sub("", key))


def _storable(text: str) -> str:
    """A JSON escape can spell half a character, which no file can hold."""
    return text.encode(errors="replace").decode()
