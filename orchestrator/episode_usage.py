"""This module describes the calls, tokens and time that one episode took, whether it was played or rehearsed."""

from dataclasses import dataclass


@dataclass
class RoleUsage:
    """This sums the calls of one role in one episode. Tokens are None if the provider reported none."""

    role: str
    calls: int = 0
    input: float | None = 0.0
    output: float | None = 0.0
    latency: float = 0.0
    cache_read: float = 0.0
    cache_write: float = 0.0
    reasoning: float = 0.0
    cost_usd: float | None = None


@dataclass
class EpisodeUsage:
    """This holds what one episode used, role by role.

    It takes `seconds` if no call waits for quota, and at most `depth` calls one after another.
    """

    seed: int
    case: str | None
    uses: list[RoleUsage]
    seconds: float = 0.0
    depth: int = 0
