"""The address that a task gives to its client, and the key that goes with it."""

import re
import secrets
from dataclasses import dataclass, field

_PREFIX = "sk-episweep-"
_KEY = re.compile(_PREFIX + "[0-9a-f]*")


@dataclass(frozen=True)
class Address:
    """What a client needs to call as an agent. The key expires when the `async with` block ends."""

    base_url: str
    key: str = field(default_factory=lambda: _PREFIX + secrets.token_hex(24), repr=False)


def without_keys(text: str) -> str:
    """The text, with a mark in place of any endpoint's key."""
    return _KEY.sub("[key]", text) if _PREFIX in text else text
