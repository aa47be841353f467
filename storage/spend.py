"""The one rule for what a call counts as in a total of money, for Python and for SQL.

A call with a cost is priced. One without is lost if its status says so, and otherwise unpriced. A total never counts
either as free: it gives their number, and a budget holds what was reserved for them.
"""

import time
from typing import NamedTuple, Protocol

from episweep.storage.plan import Plan

# Every connection to a run has these.
MACROS = """
    CREATE MACRO is_lost(status, cost_usd) AS cost_usd IS NULL AND status = 'lost';
    CREATE MACRO is_unpriced(status, cost_usd) AS cost_usd IS NULL AND status != 'lost';
"""
# Columns for a query of `calls`. The bound on lost calls is NULL if one of them has none.
GAPS = """
    count(*) FILTER (is_unpriced(status, cost_usd)) AS unpriced_calls,
    count(*) FILTER (is_lost(status, cost_usd)) AS lost_calls,
    if(bool_or(is_lost(status, cost_usd) AND reserved_usd IS NULL), NULL,
        coalesce(sum(reserved_usd) FILTER (is_lost(status, cost_usd)), 0)) AS lost_reserved_usd
"""
# Whether the budget holds a call's reservation. The parameter is the `at` of a `StatedLoss`.
IS_HELD = "is_unpriced(status, cost_usd) OR (is_lost(status, cost_usd) AND epoch(started_at) >= $1)"


class Gaps(Protocol):
    """A total's count of the calls that it leaves out."""

    unpriced_calls: int
    lost_calls: int


def count_gap(total: Gaps, status: str) -> None:
    """Count a call that has no cost."""
    if status == "lost":
        total.lost_calls += 1
    else:
        total.unpriced_calls += 1


class StatedLoss(NamedTuple):
    """What the calls that were lost before the time `at` really cost, as the user has it from the provider's bill."""

    usd: float = 0.0
    at: float = 0.0


NOT_STATED = StatedLoss()


def stated_loss(plan: Plan, lost_usd: float | None) -> StatedLoss:
    """A figure counts from the command that first gave it. A script that repeats it must not forgive later losses."""
    if lost_usd is None:
        return NOT_STATED
    at = time.time()
    for launch in reversed(plan.launches):
        if launch.config.get("budget", {}).get("lost_usd") != lost_usd:
            break
        at = launch.started_at
    return StatedLoss(lost_usd, at)
