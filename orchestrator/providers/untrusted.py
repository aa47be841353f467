"""This module reads JSON that a provider sent, in which any value can be missing, mistyped or absurd."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

# Far above any real call. A larger count is a fault, and would empty the budget on paper.
MOST_TOKENS = 100_000_000
_MOST_USD = 10_000
_DEEPEST = 100
# OpenAI writes this for a log-probability of minus infinity.
_NO_CHANCE = -9999.0
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode(raw: bytes) -> Any:
    """JSON as plain values without lone surrogates, or the text if it is not JSON."""
    text = raw.decode("utf-8-sig", errors="replace")
    try:
        return mend(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return text


def mend(value: Any, secrets: Iterable[str] = (), depth: int = 0) -> Any:
    """A copy in which every text is valid Unicode and holds none of the secrets."""
    if depth > _DEEPEST:
        raise ValueError(f"nested more than {_DEEPEST} levels deep")
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        for secret in secrets:
            value = value.replace(secret, "[key]")
        return value
    if isinstance(value, dict | Mapping):
        return {mend(name, secrets): mend(item, secrets, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mend(item, secrets, depth + 1) for item in value]
    if type(value) is float and not math.isfinite(value):  # which JSON cannot store
        return _NO_CHANCE if value < 0 else None
    return float(value) if type(value) is int and 2**63 <= abs(value) < 2**1000 else value  # the journal's range


def at(value: Any, *path: str | int) -> Any:
    """What lies at a path through decoded JSON, or None."""
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and step < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value <= MOST_TOKENS and value % 1 == 0 else None


def usd(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value <= _MOST_USD else None
