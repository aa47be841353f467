"""This module reads the value of a `KEY=VALUE` override in Hydra's grammar."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from episweep.errors import ConfigError
from episweep.sweep.typed import OverrideValue

MAX_CELLS = 200_000
MAX_RANGE = 100_000_000
_MAX_NESTING = 20
_NAME = re.compile(r"(?:[A-Za-z/]|\.\.?/)[\w./:@+-]*")
_WHOLE = "-?(?:0|[1-9][0-9]{0,17})"
_NUMBER = re.compile(rf"{_WHOLE}(\.[0-9]+)?(e-?[0-9]+)?")
_RANGE = re.compile(rf"range\((?:({_WHOLE}),)?({_WHOLE})\)")
_FOREIGN = re.compile(r"[^\x00-\x7f]|Z(?=x\d+xZ)")
_WORDS = {"true", "false", "null", "inf", "nan"}
_CONSTANTS = {"true": True, "false": False, "null": None}
_STOP_KEYS = ("stop", "stop_sequences", "stopSequences")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def choices(key: str, text: str) -> Sequence[Any]:
    """The values that the text gives the key: several for a sweep, else one."""
    values = _read(key, text)
    if "\\" in text and is_sampling(key):
        return [_with_escapes(value, key.rpartition(".")[2] in _STOP_KEYS) for value in values]
    return values


def is_sampling(key: str) -> bool:
    """Whether an override's key can set a request parameter."""
    return key.lstrip("+").partition(".")[0] in ("sampling", "models")


def _with_escapes(value: Any, is_stop: bool) -> Any:
    r"""Read `\n` in stop sequences, and nowhere else: other text may be a Windows path, a pattern or LaTeX."""
    if isinstance(value, dict):
        return {name: _with_escapes(inner, name in _STOP_KEYS) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_escapes(item, is_stop) for item in value]
    if is_stop and isinstance(value, str):
        return re.sub(r"\\([nrt\\])", lambda found: _ESCAPES[found[1]], value)
    return value


def _read(key: str, text: str) -> Sequence[Any]:
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ConfigError(f"The value of {key} is not UTF-8 text. Check the encoding of the terminal or script.")
    if found := _RANGE.fullmatch(text):
        return range(int(found[1] or 0), int(found[2]))
    values = [_simple(word) for word in text.split(",")]
    return _parsed(key, text) if None in values else values


def _simple(word: str) -> str | OverrideValue | None:
    """A plain name, path, number or constant. Most commands have no others, and so need not import Hydra."""
    if word in _CONSTANTS:
        return OverrideValue(_CONSTANTS[word], word)
    if found := _NUMBER.fullmatch(word):
        return OverrideValue(float(word) if found.lastindex else int(word), word)
    return word if _NAME.fullmatch(word) and word.lower() not in _WORDS else None


def _parsed(key: str, text: str) -> Sequence[Any]:
    if re.search(rf"(?:[\[{{(][^\]}})\[{{(]*){{{_MAX_NESTING}}}", text):
        raise ConfigError(f"The value of {key} nests more than {_MAX_NESTING} levels deep. Flatten it.")
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import ChoiceSweep, QuotedString, RangeSweep
    from hydra.errors import HydraException

    try:
        # Hydra takes letters beyond ASCII only inside quotes, so they travel through it spelled out.
        override = OverridesParser.create().parse_override("key=" + _FOREIGN.sub(_spelled, text))
        value = override.value()
    except (HydraException, ValueError, OverflowError) as error:
        # Hydra takes few signs outside quotes, yet a path or a sentence can mean only one thing.
        if not re.search(r"""[,\[\]{}'"]|^\w+\(""", text):
            return [text]
        cause = str(error).splitlines()[0].partition(" expecting")[0]
        raise ConfigError(
            f"Cannot read the value of {key} ({cause}). Write a sweep as a,b or range(3), a list as [a,b], "
            f"""and text with such signs in quotes that the shell keeps: {key}='"text"'."""
        ) from error
    if isinstance(value, RangeSweep):
        return _span(key, value.start or 0, value.stop or 0, value.step)
    if override.is_sweep_override() and not isinstance(value, ChoiceSweep):
        raise ConfigError(f"{key}={text} names no definite values. List them, or use range().")

    def unquoted(item: Any) -> Any:
        if isinstance(item, dict):
            return {unquoted(name): unquoted(inner) for name, inner in item.items()}
        if isinstance(item, list):
            return [unquoted(inner) for inner in item]
        item = item.text if isinstance(item, QuotedString) else item
        return re.sub(r"Zx(\d+)xZ", lambda found: chr(int(found[1])), item) if isinstance(item, str) else item

    items = [unquoted(item) for item in (value.list if isinstance(value, ChoiceSweep) else [value])]
    words = text.split(",")
    if len(words) != len(items) or "(" in text:
        return items
    return [
        item if isinstance(item, str | list | dict) else OverrideValue(item, word.strip())
        for item, word in zip(items, words, strict=True)
    ]


def _spelled(found: re.Match[str]) -> str:
    return f"Zx{ord(found[0])}xZ"


def _span(key: str, start: float, stop: float, step: float) -> Sequence[Any]:
    if not step or not all(abs(number) < 1e300 for number in (start, stop, step)):
        raise ConfigError(f"The range of {key} needs finite bounds and a step other than 0.")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return range(start, stop, step)
    # In binary floats, range(0,0.4,0.1) would give 0.30000000000000004, and then 0.4.
    first, last, stride = (Decimal(str(number)) for number in (start, stop, step))
    if (count := math.ceil((last - first) / stride)) > MAX_CELLS:
        raise ConfigError(
            f"The range of {key} has {count:,} values, and the limit is {MAX_CELLS:,}. Take larger steps."
        )
    return [float(first + stride * at) for at in range(count)]
