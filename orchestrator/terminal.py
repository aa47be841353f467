"""This module prints text to a terminal, where control codes from a model or a provider must do nothing."""

import re
import sys

# Whether this process is the `episweep` command, and not a program that uses the library.
is_command = False
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# The start of the name of a process's temporary folder for runs in buckets.
MIRRORS = "episweep-mirrors-"
_IN_MIRRORS = re.compile(rf"(?:/[^\s'\"/]+)*/{MIRRORS}\w+/\w+/(\w+):/")


def inert(text: str) -> str:
    """Spell out every control code but newline and tab."""
    return _CONTROL.sub(lambda found: ascii(found.group())[1:-1], with_urls(text).replace("\r\n", "\n"))


def with_urls(text: str) -> str:
    """Name runs in buckets by their addresses, and not by the paths of their local mirrors."""
    return _IN_MIRRORS.sub(r"\1://", text) if MIRRORS in text else text


def say(message: str) -> None:
    """Print a message on standard error, which may be closed or on a full disk."""
    try:
        print(inert(message), file=sys.stderr, flush=True)
    except OSError:
        return


def money(cost_usd: float, unpriced_calls: int, lost_calls: int) -> str:
    """A total never stands without the calls that it leaves out."""
    gaps = [f"{count:,} {kind}" for kind, count in [("unpriced", unpriced_calls), ("lost", lost_calls)] if count]
    known = "cost unknown" if unpriced_calls and not cost_usd else f"${cost_usd:,.{2 if cost_usd >= 10 else 4}f}"
    return f"{known} (calls left out: {', '.join(gaps)})" if gaps else known
